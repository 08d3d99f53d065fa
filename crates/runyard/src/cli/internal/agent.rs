use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use runyard_agent::{Access, AgentStdin, Config, Listen, Replacement};
use runyard_core::Invalid;
use runyard_core::secret::Secret;
use runyard_core::terminal::Size;
use runyard_core::units::Span;
use runyard_record::{Record, read_json};

use crate::Result;
use crate::cli::commands::key_value;

/// Be one node of a run. Backends start this
#[derive(clap::Args)]
#[command(after_help = "Example:\n  runyard agent --join node0:7000 --secret-file secret")]
pub struct Args {
    /// The run's record, on a folder that this node shares
    #[arg(long, value_name = "DIR", group = "access", required_unless_present = "access")]
    record: Option<PathBuf>,

    /// Join the leader at this endpoint, with no record. Output goes to stdout
    #[arg(long, value_name = "HOST:PORT", group = "access", requires = "secret_file")]
    join: Option<String>,

    /// Take the plan, the secret and the store from the Kubernetes pod that this runs in
    #[arg(long, group = "access", hide = true)]
    pub pod: bool,

    /// A file that holds the run's secret
    #[arg(long, value_name = "FILE")]
    secret_file: Option<PathBuf>,

    /// The launch that this agent belongs to
    #[arg(long, value_name = "N", default_value_t = 0)]
    launch: u32,

    /// The launch's tag
    #[arg(long, default_value = "agent")]
    tag: String,

    /// This node's place in the run [default: any that is free]
    #[arg(long, value_name = "N")]
    node: Option<u32>,

    /// A variable whose value is added to --node
    #[arg(long, value_name = "NAME")]
    node_variable: Option<String>,

    /// What to call this node [default: its host name]
    #[arg(long)]
    name: Option<String>,

    /// An ADDRESS:PORT to listen on, or the interface whose addresses to publish
    #[arg(long, value_name = "WHERE")]
    listen: Option<Listen>,

    /// Set a variable for this node's workers, over the job's
    #[arg(long, value_name = "KEY=VALUE", value_parser = key_value)]
    env: Vec<(String, String)>,

    /// Stay this long once the run has ended
    #[arg(long, value_name = "DURATION")]
    linger: Option<Span>,

    /// Start another agent this long after one is killed
    #[arg(long, value_name = "DURATION")]
    replace_after: Option<Span>,

    /// When this allocation began, in seconds since 1970. If the agents leave, the backend queues for another
    #[arg(long, value_name = "TIME")]
    queued_since: Option<i64>,

    /// Cancel the run when the reader of stdout goes away
    #[arg(long)]
    tethered: bool,

    /// Where others reach this node's workers [default: where they reach the agent]
    #[arg(long, value_name = "IP")]
    address: Option<std::net::IpAddr>,

    /// A file that says what this node runs, in place of the plan's command
    #[arg(long, hide = true, requires = "join")]
    command_override: Option<PathBuf>,

    /// On SIGTERM, leave the run to the other nodes and do not cancel it
    #[arg(long, requires = "join")]
    may_leave: bool,

    /// Where the stdin of a run's only worker comes from
    #[arg(long)]
    stdin: Option<StdinKind>,

    /// Give each worker a terminal of this size as its stdout
    #[arg(long, value_name = "COLUMNSxROWS")]
    stdout_terminal: Option<Size>,

    /// The same for its stderr
    #[arg(long, value_name = "COLUMNSxROWS")]
    stderr_terminal: Option<Size>,

    /// What goes in the diagnostic log [default: $RUNYARD_LOG]
    #[arg(long, value_name = "FILTER")]
    pub log: Option<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum StdinKind {
    Inherit,
    Terminal,
    Framed,
    Record,
    /// The client has input that no worker gets, so one that reads is stopped
    Withheld,
}

/// # Safety
///
/// The process must have one thread.
pub unsafe fn run(args: Args) -> Result<u8> {
    let stdin = args.stdin()?;
    let container = args.pod.then(runyard_kubernetes::pod::Container::open).transpose()?;
    // SAFETY: the caller promises that.
    let guarded =
        unsafe { runyard_agent::guard_and_replace(&args.tag, args.replace_after.map(|pause| pause.0)) }?;
    // Elsewhere than on the user's own machine, the cache would be a container's, or on a shared folder.
    if matches!(args.listen, Some(Listen::At(address)) if address.ip().is_loopback()) {
        guarded.cache_python();
    }
    let number = args.number()?;
    let mut departure = None;
    let mut config = match (&args.record, container) {
        (Some(dir), _) => args.with_record(&Record::at(dir), number)?,
        (None, Some(container)) => {
            let (pod, later) = runyard_kubernetes::pod::prepare(
                container,
                args.launch,
                number.unwrap_or(0),
                guarded.is_replacement,
            )?;
            departure = Some(later);
            let (plan, launch, listen) = (Arc::new(pod.plan), args.launch, args.listen());
            let mut config =
                Config::new(Access::Store { store: pod.store, plan, launch, listen }, pod.secret);
            (config.streams, config.tasks_dir, config.replacement) =
                (Some(pod.streams), pod.tasks_dir, Replacement::PerNode);
            config.env.extend(pod.env);
            config.webhook = pod.webhook;
            config
        }
        (None, None) => Config::new(Access::Endpoint(args.join.clone().unwrap_or_default()), args.secret()?),
    };
    config.number = number;
    config.stdin = stdin;
    config.terminals = [args.stdout_terminal, args.stderr_terminal];
    if args.node_variable.as_deref() == Some("SLURM_NODEID") {
        config.slurm_name = Some(std::env::var("SLURMD_NODENAME").unwrap_or_else(|_| config.name.clone()));
    }
    config.name = args.name.unwrap_or(config.name);
    config.env.extend(args.env);
    (config.tethered, config.address) = (args.tethered, args.address);
    config.command_override = args.command_override.as_deref().map(read_json).transpose()?;
    if args.may_leave {
        config.replacement = Replacement::PerNode;
    }
    if let Some(since) = args.queued_since.and_then(|since| jiff::Timestamp::from_second(since).ok()) {
        config.replacement = Replacement::Requeue { since };
    }
    let status = runyard_agent::run(guarded, config)?;
    departure.map(|departure| departure.leave(status)).transpose()?;
    args.linger.inspect(|linger| std::thread::sleep(linger.0));
    Ok(status)
}

impl Args {
    fn number(&self) -> Result<Option<u32>> {
        let Some(name) = &self.node_variable else { return Ok(self.node) };
        let value = std::env::var(name).ok().and_then(|value| value.parse::<u32>().ok());
        let value = value.ok_or_else(|| Invalid::new(format!("{name} does not hold this node's number")))?;
        Ok(Some(self.node.unwrap_or(0).saturating_add(value)))
    }

    fn listen(&self) -> Listen {
        self.listen.clone().unwrap_or(Listen::Everywhere)
    }

    fn secret(&self) -> io::Result<Secret> {
        let path = self.secret_file.clone().unwrap_or_default();
        runyard_record::read_secret(&path)
    }

    fn with_record(&self, record: &Record, number: Option<u32>) -> io::Result<Config> {
        let (store, plan) = (Box::new(record.store().with_quick_start()?), Arc::new(record.plan()?));
        let mut config = Config::new(
            Access::Store { store, plan, launch: self.launch, listen: self.listen() },
            record.secret()?,
        );
        config.record = Some((record.clone(), Record::journal_name(self.launch, number.unwrap_or(0))));
        config.tasks_dir = Some(record.tasks_dir());
        config.webhook = record.webhook()?;
        Ok(config)
    }

    fn stdin(&self) -> io::Result<Option<AgentStdin>> {
        match self.stdin {
            Some(StdinKind::Inherit) => AgentStdin::inherited().map(Some),
            Some(StdinKind::Terminal) => AgentStdin::terminal().map(Some),
            Some(StdinKind::Framed) => AgentStdin::framed().map(Some),
            Some(StdinKind::Record) => {
                Ok(self.record.as_ref().map(|dir| AgentStdin::relayed(Record::at(dir).stdin(self.launch))))
            }
            Some(StdinKind::Withheld) => Ok(Some(AgentStdin::withheld())),
            None => Ok(None),
        }
    }
}
