//! Reads torchrun's command line.

use indexmap::IndexMap;
use runyard_core::Invalid;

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

/// What follows `torchrun`. `W` is a word, which for some callers is not all known yet.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Arguments<'a, W> {
    /// By their long names with dashes, such as `nproc-per-node`. A switch has an empty value.
    pub flags: IndexMap<&'static str, String>,
    /// The script and its own arguments. Never empty.
    pub script: &'a [W],
}

impl<'a, W: ToString> Arguments<'a, W> {
    /// As argparse does: a flag may be spelt with underscores, or cut short, and the last of two wins.
    pub fn parse(mut words: &'a [W]) -> Result<Self, Invalid> {
        let mut flags = IndexMap::new();
        while let Some((word, rest)) = words.split_first() {
            let word = word.to_string();
            if !word.starts_with('-') {
                break;
            }
            words = rest;
            if word == "--" {
                break;
            }
            let (typed, joined) =
                word.split_once('=').map_or((&*word, None), |(flag, value)| (flag, Some(value)));
            let name = long_name(typed)?;
            let value = match (SWITCHES.contains(&name), joined) {
                (true, None) => String::new(),
                (true, Some(_)) => {
                    return Err(Invalid::new(format!("--{name} takes no value")).help("leave it out"));
                }
                (false, Some(value)) => value.to_owned(),
                (false, None) => {
                    let lacking = || Invalid::new(format!("--{name} needs a value")).help("give it one");
                    words.split_off_first().ok_or_else(lacking)?.to_string()
                }
            };
            flags.insert(name, value);
        }
        if words.is_empty() {
            return Err(Invalid::new("torchrun is given no script").help("name one after its flags"));
        }
        if flags.contains_key("module") && flags.contains_key("no-python") {
            return Err(Invalid::new("a module cannot run with --no-python").help("leave one of them out"));
        }
        Ok(Self { flags, script: words })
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

fn long_name(typed: &str) -> Result<&'static str, Invalid> {
    if let Some((_, name)) = SHORT.iter().find(|(short, _)| *short == typed) {
        return Ok(name);
    }
    let known = || WITH_VALUES.into_iter().chain(SWITCHES);
    let start = typed.strip_prefix("--").unwrap_or(typed).replace('_', "-");
    let matches: Vec<&str> = known().filter(|name| name.starts_with(&start)).collect();
    match matches[..] {
        [name] => Ok(name),
        _ => known()
            .find(|name| *name == start)
            .ok_or_else(|| Invalid::unknown("torchrun flag", &start, known())),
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
            (
                "--nproc=2 --nproc-per-node=4 -t 3 -m a.b",
                "nproc-per-node=4 tee=3 module=",
                "python -u -m a.b",
            ),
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
