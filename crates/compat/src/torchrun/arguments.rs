//! Reads torchrun's command line.

use runyard_core::Invalid;

use crate::argparse::{Flags, Grammar, OwnFlags, Parsed};

const WITH_VALUES: [&str; 25] = [
    "nnodes",
    "nproc-per-node",
    "rdzv-backend",
    "rdzv-endpoint",
    "rdzv-id",
    "rdzv-conf",
    "max-restarts",
    "monitor-interval",
    "start-method",
    "event-log-handler",
    "role",
    "log-dir",
    "redirects",
    "tee",
    "local-ranks-filter",
    "duplicate-stdout-filters",
    "duplicate-stderr-filters",
    "node-rank",
    "master-addr",
    "master-port",
    "local-addr",
    "logs-specs",
    "numa-binding",
    "signals-to-handle",
    "shutdown-timeout",
];
const SWITCHES: [&str; 5] = ["standalone", "module", "no-python", "run-path", "virtual-local-rank"];
const SHORT: [(&str, &str); 3] = [("-m", "module"), ("-r", "redirects"), ("-t", "tee")];
/// torchrun reads every other flag from a PET_ variable too.
const WITHOUT_VARIABLES: [&str; 2] = ["logs-specs", "numa-binding"];
const GRAMMAR: Grammar<'_> =
    Grammar { tool: "torchrun", with_values: &WITH_VALUES, switches: &SWITCHES, short: &SHORT };

/// What follows `torchrun`. `W` is a word, which for some callers is not all known yet.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Arguments<'a, W> {
    /// By their long names with dashes, such as `nproc-per-node`. A switch has an empty value.
    pub flags: Flags,
    /// The flags that are runyard's own, with their values.
    pub own: Vec<String>,
    /// The script and its own arguments. Never empty.
    pub script: &'a [W],
}

impl<'a, W: ToString> Arguments<'a, W> {
    pub fn parse(words: &'a [W]) -> Result<Self, Invalid> {
        Self::parse_among(words, &|_| None)
    }

    pub fn parse_among(words: &'a [W], own: OwnFlags<'_>) -> Result<Self, Invalid> {
        let Parsed { flags, own, rest } = GRAMMAR.parse(words, own)?;
        if rest.is_empty() {
            return Err(Invalid::new("torchrun is given no script").help("name one after its flags"));
        }
        Self { flags, own, script: rest }.checked()
    }

    /// Adds the flags that only a PET_ variable gives.
    pub fn with_variables(mut self, variable: &dyn Fn(&str) -> Option<String>) -> Result<Self, Invalid> {
        for flag in WITH_VALUES.into_iter().chain(SWITCHES).filter(|flag| !WITHOUT_VARIABLES.contains(flag)) {
            let name = format!("PET_{}", flag.replace('-', "_").to_uppercase());
            let Some(value) = variable(&name).filter(|_| !self.flags.contains_key(flag)) else { continue };
            if !SWITCHES.contains(&flag) {
                self.flags.insert(flag, value);
            } else if value
                .trim()
                .parse::<i64>()
                .map_err(|_| Invalid::new(format!("{name} is `{value}`")).help("set it to 0 or 1"))?
                != 0
            {
                self.flags.insert(flag, String::new());
            }
        }
        self.checked()
    }

    fn checked(self) -> Result<Self, Invalid> {
        if self.flags.contains_key("module") && self.flags.contains_key("no-python") {
            return Err(Invalid::new("a module cannot run with --no-python").help("leave one of them out"));
        }
        Ok(self)
    }

    /// What goes before the script in a worker's command.
    pub fn interpreter(&self, python: &str) -> Vec<String> {
        let has = |switch| self.flags.contains_key(switch);
        let words: &[&str] = match (has("run-path"), has("no-python"), has("module")) {
            (false, true, _) => &[],
            (false, _, true) => &[python, "-u", "-m"],
            _ => &[python, "-u"],
        };
        words.iter().map(ToString::to_string).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn worker(line: &str) -> Result<(String, String), String> {
        let words: Vec<&str> = line.split(' ').collect();
        let arguments = Arguments::parse(&words).map_err(|invalid| invalid.message)?;
        let flags: Vec<String> =
            arguments.flags.iter().map(|(name, value)| format!("{name}={value}")).collect();
        let mut command = arguments.interpreter("python");
        command.extend(arguments.script.iter().map(ToString::to_string));
        Ok((flags.join(" "), command.join(" ")))
    }

    #[test]
    fn flags_end_at_the_script() {
        for (line, flags, command) in [
            ("--nproc_per_node 2 a.py --nnodes 3", "nproc-per-node=2", "python -u a.py --nnodes 3"),
            ("--nproc=2 --nproc-per-node=4 -t3 -m a.b", "nproc-per-node=4 tee=3 module=", "python -u -m a.b"),
            ("--no_python --rdzv-conf=a=b -- -x", "no-python= rdzv-conf=a=b", "-x"),
        ] {
            assert_eq!(worker(line), Ok((flags.to_owned(), command.to_owned())));
        }
    }

    #[test]
    fn what_torchrun_would_refuse_is_refused() {
        for (line, message) in [
            ("--rdzv a.py", "unknown torchrun flag `rdzv`"),
            ("--nnodes", "--nnodes needs a value"),
            ("--nnodes 2", "torchrun is given no script"),
            ("--standalone=1 a.py", "--standalone takes no value"),
            ("-m --no-python a", "a module cannot run with --no-python"),
        ] {
            assert_eq!(worker(line), Err(message.to_owned()));
        }
    }
}
