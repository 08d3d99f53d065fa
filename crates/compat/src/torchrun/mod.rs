//! torchrun's command line, as a job.

mod arguments;
mod logs;
mod rendezvous;

use std::time::Duration;

use runyard_core::job::{Env, Nodes, Procs, Restarts, Signal};
use runyard_core::runtime::Definition;
use runyard_core::units::Span;
use runyard_core::{Invalid, Job};

pub use self::arguments::Arguments;
pub use self::logs::{StreamRoute, TorchrunLogs};
pub use self::rendezvous::Rendezvous;
use crate::argparse::{Flags, Whole, value};
use crate::process::Process;
use crate::text::Text;

/// The flags that say how nodes find each other.
pub(crate) const RENDEZVOUS_FLAGS: [&str; 8] = [
    "standalone",
    "rdzv-backend",
    "rdzv-endpoint",
    "rdzv-conf",
    "node-rank",
    "master-addr",
    "master-port",
    "local-addr",
];
/// Flags that make no difference here, each with torchrun's default and the reason.
const WITHOUT_EFFECT: [(&str, &str, &str); 3] = [
    ("monitor-interval", "0.1", "a worker's end is noticed at once"),
    ("start-method", "spawn", "each worker is a new process; --preload MODULE forks them"),
    ("event-log-handler", "null", "events go to the run's record, and `runyard why` shows them"),
];
/// These stop a run whether or not they are listed.
const STOPS: [&str; 4] = ["TERM", "INT", "HUP", "QUIT"];
/// Shows a worker only its own GPU, as number 0.
const OWN_GPU: &str = r#"if [ "${CUDA_VISIBLE_DEVICES+set}" ]; then
  own=$(echo "$CUDA_VISIBLE_DEVICES," | cut -d, -f$((LOCAL_RANK + 1)) | tr -d ' ')
  [ "$own" ] || { echo "local rank $LOCAL_RANK has no GPU in CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES" >&2; exit 1; }
else own=$LOCAL_RANK; fi
CUDA_VISIBLE_DEVICES=$own LOCAL_RANK=0 exec "$@""#;

/// Who starts the nodes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NodeLauncher {
    /// The user runs the command on each.
    User,
    Backend,
}

#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Translated {
    pub job: Job,
    /// How the commands on several hosts find each other.
    pub rendezvous: Option<Rendezvous>,
    pub logs: TorchrunLogs,
    /// Each flag that has no effect, with the reason.
    pub notes: Vec<String>,
}

/// `variable` reads the command's own environment.
pub fn translate(
    arguments: &Arguments<'_, String>,
    launcher: NodeLauncher,
    variable: &dyn Fn(&str) -> Option<String>,
) -> Result<Translated, Invalid> {
    let (flags, mut job, mut notes) = (&arguments.flags, Job::default(), Vec::new());
    let (nodes, procs) = shape(flags)?;
    (job.nodes, job.procs) = (Some(nodes), Some(procs));
    job.restarts = value::<Restarts>(flags, "max-restarts")?;
    job.numa_binding = value(flags, "numa-binding")?;
    job.signal = checkpoint_signal(flags)?;
    job.grace = grace(flags, variable)?;
    if let Some(name) = flags.get("logs-specs").filter(|name| *name != "default") {
        return Err(Invalid::new(format!(
            "--logs-specs={name} is a Python class, and runyard keeps logs itself"
        ))
        .help("use --log-dir, --redirects and --tee, or `runyard logs`"));
    }
    for (flag, default, reason) in WITHOUT_EFFECT {
        notes.extend(
            flags
                .get(flag)
                .filter(|given| *given != default)
                .map(|_| format!("--{flag} has no effect: {reason}")),
        );
    }
    let rendezvous = Rendezvous::of(flags, nodes, launcher, &mut notes)?;

    let mut variables = named_variables(flags)?;
    if rendezvous.is_none() {
        variables.extend(flags.get("local-addr").map(|address| ("MASTER_ADDR".to_owned(), address.clone())));
    }
    job.runtime = Some("torch".to_owned());
    job.runtimes.extend((!variables.is_empty()).then(|| ("torch".to_owned(), definition(&[], variables))));
    let python =
        variable("PYTHON_EXEC").filter(|python| !python.is_empty() && !flags.contains_key("run-path"));
    let script = arguments.script.iter().map(Text::literal);
    job.command = Some(
        Process { words: words(arguments, script, python.as_deref()), ..Process::default() }.finish()?.0,
    );
    let program = std::path::Path::new(&arguments.script[0]);
    let name = if flags.contains_key("module") { program.file_name() } else { program.file_stem() };
    job.name =
        name.map(|name| name.to_string_lossy().chars().take(runyard_core::limits::NAME_CHARS).collect());
    Ok(Translated { job, rendezvous, logs: TorchrunLogs::of(flags, variable)?, notes })
}

/// If these words run torchrun: its workers' Python, and how many words come before its arguments.
pub(crate) fn called_by(words: &[String]) -> Option<(&str, usize)> {
    let is_python = |word: &str| word.rsplit('/').next().is_some_and(|name| name.starts_with("python"));
    match Vec::from_iter(words.iter().take(3).map(String::as_str))[..] {
        ["torchrun", ..] => Some(("python3", 1)),
        [python, "-m", "torch.distributed.run"] if is_python(python) => Some((python, 3)),
        _ => None,
    }
}

pub(crate) fn shape(flags: &Flags) -> Result<(Nodes, Procs), Invalid> {
    if flags.get("nproc-per-node").is_some_and(|procs| procs == "xpu") {
        return Err(Invalid::new("--nproc-per-node=xpu: runyard counts only NVIDIA's and AMD's GPUs")
            .help("give the number"));
    }
    let nodes = value(flags, "nnodes")?.map_or_else(|| "1".parse().map_err(Invalid::new), Ok)?;
    Ok((nodes, value(flags, "nproc-per-node")?.unwrap_or(Procs::Count(1))))
}

/// What goes on top of the `torch` runtime's variables.
pub(crate) fn named_variables(flags: &Flags) -> Result<Env, Invalid> {
    let named = [
        ("role", "ROLE_NAME"),
        ("rdzv-id", "TORCHELASTIC_RUN_ID"),
        ("signals-to-handle", "TORCHELASTIC_SIGNALS_TO_HANDLE"),
    ];
    let mut variables = Env::new();
    for (flag, name) in
        named.into_iter().filter(|(flag, _)| *flag != "rdzv-id" || !flags.contains_key("standalone"))
    {
        match flags.get(flag) {
            Some(value) if value.contains('{') => {
                return Err(
                    Invalid::new(format!("--{flag} cannot be `{value}`")).help("leave out the braces")
                );
            }
            value => variables.extend(value.map(|value| (name.to_owned(), value.clone()))),
        }
    }
    Ok(variables)
}

pub(crate) fn definition(depends: &[&str], variables: Env) -> Definition {
    let mut definition = Definition::default();
    (definition.depends, definition.env) = (depends.iter().map(ToString::to_string).collect(), variables);
    definition
}

/// A worker's command. Without `python`, it is the node's own.
pub(crate) fn words<W: ToString>(
    arguments: &Arguments<'_, W>,
    script: impl Iterator<Item = Text>,
    python: Option<&str>,
) -> Vec<Text> {
    let mut script =
        Vec::from_iter(script.map(|word| word.replace("${local_rank}", &Text::variable("LOCAL_RANK"))));
    // argparse drops it.
    if script.get(1).and_then(Text::known).is_some_and(|word| word == "--") {
        script.remove(1);
    }
    let mut before = arguments.interpreter(python.unwrap_or("python3"));
    let is_native = before.len() == 3 || script[0].to_string().ends_with(".py");
    if arguments.flags.contains_key("virtual-local-rank") {
        before.splice(0..0, ["sh", "-c", OWN_GPU, "sh"].map(String::from));
    } else if python.is_none() && is_native && script.iter().all(|word| word.known().is_some()) {
        // runyard then checks the script before it starts, and can preload for it.
        before.drain(..before.len().min(2));
    }
    before.into_iter().map(Text::literal).chain(script).collect()
}

/// For a shell, which does not know that a script or a module runs under Python.
pub(crate) fn with_interpreter(words: Vec<Text>) -> Vec<Text> {
    let is_native =
        words.first().map(Text::to_string).is_some_and(|first| first == "-m" || first.ends_with(".py"));
    ["python3", "-u"].into_iter().filter(|_| is_native).map(Text::literal).chain(words).collect()
}

fn grace(flags: &Flags, variable: &dyn Fn(&str) -> Option<String>) -> Result<Option<Span>, Invalid> {
    const NAME: &str = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT";
    let inherited = || {
        let parse = |typed: String| {
            typed.trim().parse().map_err(|_| {
                Invalid::new(format!("{NAME} is `{typed}`")).help("set it to a number of seconds")
            })
        };
        variable(NAME).map(parse).transpose()
    };
    let seconds: Option<Whole<u32>> =
        value(flags, "shutdown-timeout")?.map_or_else(inherited, |given| Ok(Some(given)))?;
    Ok(seconds.map(|Whole(seconds)| Span(Duration::from_secs(seconds.into()))))
}

fn checkpoint_signal(flags: &Flags) -> Result<Option<Signal>, Invalid> {
    let listed = flags.get("signals-to-handle").into_iter().flat_map(|list| list.split(','));
    let names =
        listed.map(|name| name.trim().to_uppercase()).map(|name| name.trim_start_matches("SIG").to_owned());
    let mut chosen = None;
    for name in names.filter(|name| !name.is_empty() && !STOPS.contains(&name.as_str())) {
        let signal = name.parse().map_err(|_| {
            Invalid::new(format!("--signals-to-handle cannot have SIG{name}"))
                .help("use SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1 or SIGUSR2")
        })?;
        chosen.get_or_insert(signal);
    }
    Ok(chosen)
}
