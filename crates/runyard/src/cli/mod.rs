//! The command line. Doc comments on its types are the help text.

mod commands;
mod console;
mod context;
mod diagnostics;
mod foreground;
mod hangup;
mod internal;
mod lines;
mod links;
mod plain_text;
mod points;
mod print;
mod raw_stdio;
mod recovery;
mod region;
mod remote;
mod report;
mod reporter;
mod routes;
mod session;
mod settings;
mod summary;
mod tasks;
mod top;

use std::ffi::OsString;
use std::io::ErrorKind;
use std::process::ExitCode;
use std::sync::{Arc, OnceLock};

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use runyard_core::runtime;

use self::commands::{
    backends, cancel, completions, cp, doctor, list, logs, resume, rm, run, schema, site, stacks, status,
    sweep, wait, why,
};
use self::context::Context;
use self::diagnostics::LogOwner;
use self::internal::{agent, requeue, throttle};
use self::remote::Invocation;
use crate::{Error, Registry};

/// Runs one distributed ML job, unchanged, on a laptop or a cluster, and says why when it fails
#[derive(Parser)]
#[command(name = "runyard", version, after_help = "Example:\n  runyard run -j 2x4 train.py --lr 0.1")]
struct Cli {
    #[command(subcommand)]
    command: CliCommand,
}

#[derive(Subcommand)]
enum CliCommand {
    Run(Box<run::Args>),
    Map(Box<commands::map::Args>),
    Sweep(Box<sweep::Args>),
    List(list::Args),
    Status(status::Args),
    Wait(wait::Args),
    Logs(logs::Args),
    Why(why::Args),
    Stacks(stacks::Args),
    Exec(commands::exec::Args),
    Attach(commands::attach::Args),
    Forward(commands::forward::Args),
    Top(commands::top::Args),
    Report(commands::report::Args),
    Cancel(cancel::Args),
    Resume(Box<resume::Args>),
    Rm(rm::Args),
    Cp(cp::Args),
    Backends(backends::Args),
    Runtimes(commands::runtimes::Args),
    Site(site::Args),
    Doctor(doctor::Args),
    Torchrun(commands::torchrun::Args),
    Torchx(commands::torchx::Args),
    Ditask(Box<commands::ditask::Args>),
    Controller(commands::controller::Args),
    Schema(schema::Args),
    Completions(completions::Args),
    #[command(hide = true)]
    Agent(Box<agent::Args>),
    #[command(hide = true, subcommand)]
    Meet(internal::meet::MeetCommand),
    #[command(hide = true, subcommand)]
    Files(internal::files::FilesCommand),
    #[command(hide = true)]
    Throttle(throttle::Args),
    #[command(hide = true)]
    Runner(internal::runner::Args),
    #[command(hide = true)]
    Executor(Box<internal::executor::Args>),
    #[command(hide = true)]
    Relay(internal::relay::Args),
    #[command(hide = true)]
    Remote(internal::remote::Args),
    #[command(hide = true)]
    Requeue(requeue::Args),
}

#[derive(Parser)]
#[command(bin_name = "runyard agent")]
struct AgentAlone {
    #[command(flatten)]
    args: Box<agent::Args>,
}

fn command_line() -> clap::Command {
    diagnostics::with_flag(remote::with_flag(Cli::command()))
}

/// Also returns the filter that the flags give for the diagnostic log.
fn parse(words: &[OsString]) -> (CliCommand, Option<String>, Invocation) {
    // Describing every other command would cost each agent time at its start, and memory for as long as it lives.
    if words.get(1).is_some_and(|command| command == "agent") {
        let args = AgentAlone::parse_from(&words[1..]).args;
        let filter = args.log.clone();
        return (CliCommand::Agent(args), filter, Invocation::default());
    }
    let matches = command_line().get_matches_from(words);
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    (cli.command, diagnostics::filter_of(&matches), Invocation::new(words, &matches))
}

/// The whole `runyard` program. One that adds backends or runtimes of its own calls this with them.
///
/// # Safety
///
/// The process must have one thread, because an agent forks.
pub unsafe fn main(registry: Registry, runtimes: runtime::Registry) -> ExitCode {
    // SAFETY: it only reads what the kernel passed. The loader's base is 0 if this is static, or has brought its own.
    if unsafe { nix::libc::getauxval(nix::libc::AT_BASE) } == 0 {
        runyard_agent::use_built_in_name_lookups();
    }
    // SAFETY: the caller promises one thread.
    unsafe { runyard_remote::caller::adopt() };
    let (command, filter, invocation) = parse(&links::arguments(Cli::command));
    let context = Context { registry, runtimes, terminal: Arc::default(), invocation, used: OnceLock::new() };
    let process = match &command {
        CliCommand::Agent(args) if args.pod => LogOwner::AgentInPod,
        CliCommand::Agent(_) => LogOwner::Agent,
        CliCommand::Runner(_) | CliCommand::Meet(_) => LogOwner::Worker,
        _ => LogOwner::Client,
    };
    // SAFETY: the caller promises one thread, and none has been started since.
    if let Err(invalid) = unsafe { diagnostics::start(process, filter) } {
        return ExitCode::from(report_error(&invalid.into()));
    }
    let status = match command {
        CliCommand::Run(args) => run::run(&args, &context),
        CliCommand::Map(args) => commands::map::run(&args, &context),
        CliCommand::Runner(_) => internal::runner::run(),
        CliCommand::Sweep(args) => sweep::run(&args, &context),
        CliCommand::Files(part) => internal::files::run(&part),
        CliCommand::Throttle(args) => throttle::run(&args, &context),
        CliCommand::List(args) => list::run(&args, &context),
        CliCommand::Status(args) => status::run(&args, &context),
        CliCommand::Wait(args) => wait::run(&args, &context),
        CliCommand::Logs(args) => logs::run(args, &context),
        CliCommand::Why(args) => why::run(&args, &context),
        CliCommand::Stacks(args) => stacks::run(&args, &context),
        CliCommand::Exec(args) => commands::exec::run(&args, &context),
        CliCommand::Attach(args) => commands::attach::run(&args, &context),
        CliCommand::Forward(args) => commands::forward::run(&args, &context),
        CliCommand::Top(args) => commands::top::run(&args, &context),
        CliCommand::Report(args) => commands::report::run(&args, &context),
        CliCommand::Executor(args) => internal::executor::run(&args, &context),
        CliCommand::Relay(args) => internal::relay::run(&args),
        CliCommand::Remote(args) => internal::remote::run(&args),
        CliCommand::Requeue(args) => requeue::run(args),
        CliCommand::Cancel(args) => cancel::run(&args, &context),
        CliCommand::Resume(args) => resume::run(&args, &context),
        CliCommand::Rm(args) => rm::run(&args, &context),
        CliCommand::Cp(args) => cp::run(&args, &context),
        CliCommand::Backends(args) => backends::run(&args, &context),
        CliCommand::Runtimes(args) => commands::runtimes::run(&args, &context),
        CliCommand::Site(args) => site::run(&args, &context),
        CliCommand::Doctor(args) => doctor::run(&args, &context),
        CliCommand::Controller(args) => commands::controller::run(args, &context),
        CliCommand::Torchx(args) => commands::torchx::run(&args, &context),
        CliCommand::Ditask(args) => commands::ditask::run(*args, &context),
        CliCommand::Schema(_) => schema::run(),
        CliCommand::Completions(args) => completions::run(&args),
        // SAFETY: the caller promises one thread, and none has been started since.
        CliCommand::Agent(args) => unsafe { agent::run(*args) },
        // SAFETY: the same.
        CliCommand::Torchrun(args) => unsafe { commands::torchrun::run(&args, &context) },
        // SAFETY: the same.
        CliCommand::Meet(part) => Ok(unsafe { internal::meet::run(part) }),
    };
    let status = match status {
        Ok(status) => status,
        // The reader has seen enough, as with `| head`.
        Err(Error::Io(error)) if error.kind() == ErrorKind::BrokenPipe => 0,
        Err(error) => report_error(&error),
    };
    context.used.get().inspect(|client| client.note_redirections());
    ExitCode::from(status)
}

/// Returns the status to exit with.
fn report_error(error: &Error) -> u8 {
    print::err(&format!("error: {error}"));
    error.exit_code()
}
