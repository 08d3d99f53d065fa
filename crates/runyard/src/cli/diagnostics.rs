//! The diagnostic log, which `-v` and RUNYARD_LOG turn on. Warnings are always on.

use std::fmt;
use std::io;

use clap::{Arg, ArgAction, ArgMatches};
use runyard_backend::request::LOG_VARIABLE;
use runyard_core::Invalid;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::writer::MakeWriterExt;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::registry::LookupSpan;

use super::links::TOOLS;

/// Starts the name of each of our crates. Libraries log URLs, headers and bodies, so theirs cannot be turned on.
const OURS: &str = "runyard";
const BEFORE_COMMAND: &str = "verbose_before";
const AFTER_COMMAND: &str = "verbose_after";

/// Adds `-v`. The commands that have another tool's flags take it only before their name.
pub(super) fn with_flag(program: clap::Command) -> clap::Command {
    let flag = |id: &'static str| {
        let help = "Log what runyard does to stderr, and what a run's agents do to its record. -vv logs more";
        Arg::new(id).short('v').long("verbose").action(ArgAction::Count).help(help).help_heading(None::<&str>)
    };
    program.arg(flag(BEFORE_COMMAND)).mut_subcommands(|command| {
        if command.is_hide_set() || TOOLS.contains(&command.get_name()) {
            command
        } else {
            command.arg(flag(AFTER_COMMAND).global(true))
        }
    })
}

/// The filter that `-v` stands for.
pub(super) fn filter_of(matches: &ArgMatches) -> Option<String> {
    let after = matches.subcommand().and_then(|(_, own)| own.try_get_one::<u8>(AFTER_COMMAND).ok()?.copied());
    match matches.get_count(BEFORE_COMMAND).saturating_add(after.unwrap_or(0)) {
        0 => None,
        1 => Some("debug".to_owned()),
        _ => Some("trace".to_owned()),
    }
}

/// Whose log it is.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum LogOwner {
    Client,
    Agent,
    /// A pod's log joins both streams, so a line on stderr could land within a long line of the transcript.
    AgentInPod,
    /// Its stderr is a worker's log.
    Worker,
}

/// `flag` wins over the variable. It starts no thread.
///
/// # Safety
///
/// The process must have one thread.
pub(super) unsafe fn start(process: LogOwner, flag: Option<String>) -> Result<(), Invalid> {
    let filter = flag.or_else(|| std::env::var(LOG_VARIABLE).ok()).filter(|_| process != LogOwner::Worker);
    let filter = filter.filter(|filter| !filter.is_empty());
    let targets = targets(filter.as_deref().unwrap_or("warn"))?;
    match (process, filter) {
        // SAFETY: the caller promises one thread. From there it reaches launches, and runyard's own children.
        (LogOwner::Client, Some(filter)) => unsafe { std::env::set_var(LOG_VARIABLE, filter) },
        // SAFETY: the same. Workers would inherit it.
        (LogOwner::Agent | LogOwner::AgentInPod, _) => unsafe { std::env::remove_var(LOG_VARIABLE) },
        _ => {}
    }
    let is_for_stderr =
        move |line: &tracing::Metadata<'_>| process != LogOwner::AgentInPod || *line.level() <= Level::WARN;
    let writer = io::stderr.with_filter(is_for_stderr).or_else(io::stdout);
    let lines = tracing_subscriber::fmt::layer().event_format(LogFormat).with_writer(writer);
    // A program that has a subscriber of its own keeps it.
    let _ = tracing::subscriber::set_global_default(tracing_subscriber::registry().with(lines).with(targets));
    Ok(())
}

fn targets(filter: &str) -> Result<Targets, Invalid> {
    let refusal = || {
        Invalid::new(format!("{LOG_VARIABLE} cannot be `{filter}`"))
            .help("set it to `debug` or `trace`, or name runyard's own crates, as in `runyard_gang=debug`")
    };
    let asked: Targets = filter.parse().map_err(|_| refusal())?;
    let default = (OURS, asked.default_level().unwrap_or(LevelFilter::WARN));
    let levels = Vec::from_iter([default].into_iter().chain(&asked));
    if levels.iter().any(|(target, _)| !target.starts_with(OURS)) {
        return Err(refusal());
    }
    Ok(levels.into_iter().map(|(target, level)| (target, level.max(LevelFilter::WARN))).collect())
}

struct LogFormat;

impl<S, N> FormatEvent<S, N> for LogFormat
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut to: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let mut text = String::new();
        context.format_fields(Writer::new(&mut text), event)?;
        let (level, target) = (event.metadata().level(), event.metadata().target());
        if *level <= Level::WARN {
            return writeln!(to, "runyard: {text}");
        }
        let (now, host, pid) = (jiff::Timestamp::now(), runyard_host::host_name(), std::process::id());
        // A second line could pass for one of a transcript.
        writeln!(to, "{now:.6} {host}[{pid}] {level} {target}: {}", text.replace('\n', "\\n"))
    }
}
