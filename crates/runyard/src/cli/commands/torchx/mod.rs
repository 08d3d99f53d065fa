//! TorchX's commands, on runyard's runs.

mod component;
mod log;
mod replicas;
mod reports;
mod run;

use std::path::PathBuf;

use clap::Parser;
use runyard_compat::torchx::{AppHandle, TorchxConfig};
use runyard_core::Invalid;
use runyard_core::yaml::Source;

use crate::cli::{Context, print, summary};
use crate::{Result, Urgency};

/// Run a TorchX command line, with causes, restarts and no TorchX
#[derive(clap::Args)]
pub struct Args {
    /// torchx's own
    words: Vec<String>,
}

/// Take TorchX's own commands, components and .torchxconfig
#[derive(Parser)]
#[command(
    name = "runyard torchx",
    version,
    after_help = "Example:\n  runyard torchx run -s local_cwd dist.ddp -j 2x4 --script train.py"
)]
struct TorchxCli {
    /// No effect: runyard says little, and has no levels
    #[arg(long = "log_level", value_name = "LEVEL")]
    log_level: Option<String>,

    #[command(subcommand)]
    command: TorchxCommand,
}

#[derive(clap::Subcommand)]
enum TorchxCommand {
    /// Start a component, and print its handle
    Run { words: Vec<String> },
    /// Show the state of an application and its replicas
    #[command(after_help = "Example:\n  runyard torchx status last")]
    Status {
        app_handle: AppHandle,
        /// Only these roles
        #[arg(long, value_delimiter = ',')]
        roles: Vec<String>,
    },
    /// Print an application's roles, as JSON
    #[command(after_help = "Example:\n  runyard torchx describe last")]
    Describe { app_handle: AppHandle },
    /// Show the replicas' output
    #[command(after_help = "Example:\n  runyard torchx log --regex loss last")]
    Log(log::Args),
    /// List handles and their states
    #[command(after_help = "Example:\n  runyard torchx list -s local_cwd")]
    List {
        /// Only this scheduler's [default: all]
        #[arg(short, long)]
        scheduler: Option<String>,
    },
    /// Stop an application
    #[command(after_help = "Example:\n  runyard torchx cancel last")]
    Cancel { app_handle: AppHandle },
    /// List what -cfg takes
    #[command(after_help = "Example:\n  runyard torchx runopts slurm")]
    Runopts {
        scheduler: Option<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// List the components that need no TorchX
    #[command(after_help = "Example:\n  runyard torchx builtins")]
    Builtins {
        #[arg(long, hide = true)]
        print: Option<String>,
    },
    #[command(hide = true)]
    Configure { words: Vec<String> },
    #[command(hide = true)]
    Tracker { words: Vec<String> },
}

pub fn run(args: &Args, context: &Context) -> Result<u8> {
    // clap would take some of these words for its own, and `-cfg` for three flags.
    let mut words = args.words.clone();
    let command = words
        .iter()
        .enumerate()
        .position(|(at, word)| !word.starts_with('-') && (at == 0 || words[at - 1] != "--log_level"));
    if let Some(at) = command.filter(|at| ["run", "configure", "tracker"].contains(&words[*at].as_str())) {
        words.insert(at + 1, "--".to_owned());
    }
    let cli = TorchxCli::parse_from(["runyard torchx".to_owned()].into_iter().chain(words));
    cli.log_level.inspect(|_| print::note("--log_level has no effect: runyard has no levels"));
    let refuse =
        |what: &str, help: &str| Err(Invalid::new(format!("`{what}` is not supported")).help(help).into());
    match cli.command {
        TorchxCommand::Run { words } => return run::run(&words, context),
        TorchxCommand::Status { app_handle, roles } => {
            reports::status(&mut context.client()?.find(&app_handle.run)?, &roles)
        }
        TorchxCommand::Describe { app_handle } => {
            reports::describe(&context.client()?.find(&app_handle.run)?)
        }
        TorchxCommand::Log(args) => log::run(&args, context),
        TorchxCommand::List { scheduler } => reports::list(scheduler.as_deref(), context),
        TorchxCommand::Cancel { app_handle } => {
            let mut run = context.client()?.find(&app_handle.run)?;
            run.cancel(Urgency::Graceful)?;
            run.wait().map(|status| print::note(&summary::headline(&status)))
        }
        TorchxCommand::Runopts { scheduler, json } => reports::options(scheduler.as_deref(), json, context),
        TorchxCommand::Builtins { print: None } => reports::built_ins(),
        TorchxCommand::Builtins { .. } => refuse(
            "builtins --print",
            "these are not written in Python; `run --print-job` shows what one becomes",
        ),
        TorchxCommand::Configure { .. } => {
            refuse("configure", "write .torchxconfig with the keys that `runyard torchx runopts` lists")
        }
        TorchxCommand::Tracker { .. } => refuse(
            "tracker",
            "TorchX's own reads what these runs track; `runyard report` plots what `runyard.log` is given",
        ),
    }
    .map(|()| 0)
}

/// `TORCHXCONFIG`, else the home folder's and then the current one's.
fn config() -> Result<TorchxConfig> {
    let usual = || {
        let folders = std::env::var_os("HOME").map(PathBuf::from).into_iter().chain([PathBuf::new()]);
        folders.map(|folder| folder.join(".torchxconfig")).filter(|file| file.exists()).collect()
    };
    let files: Vec<PathBuf> = std::env::var_os("TORCHXCONFIG").map_or_else(usual, |file| vec![file.into()]);
    Ok(TorchxConfig::parse(&files.iter().map(|file| Source::read(file)).collect::<Result<Vec<_>, _>>()?)?)
}
