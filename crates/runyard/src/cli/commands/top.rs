use std::io::{self, IsTerminal};

use serde::Serialize;

use crate::cli::remote::{self, StdinUse};
use crate::cli::top::{self, rows};
use crate::cli::{Context, print, tasks};
use crate::{Activity, Reporter, Result, Status};

const SNAPSHOT_LINES: usize = 10;

/// Watch runs, their nodes and workers, what these use, and the latest output
#[derive(clap::Args)]
#[command(after_help = "Where stdout is no terminal, it prints one snapshot.\n\nExample:\n  runyard top")]
pub struct Args {
    /// The run to show first, or alone in a snapshot [default: those that have not ended]
    #[arg(value_name = "RUN")]
    name: Option<String>,

    /// Print one snapshot as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct RunSample {
    #[serde(flatten)]
    status: Status,
    #[serde(flatten)]
    activity: Activity,
}

pub fn run(args: &Args, context: &Context) -> Result<u8> {
    let keys = if !args.json && io::stdout().is_terminal() { StdinUse::Keys } else { StdinUse::None };
    if let Some(status) = remote::relay(context, args.name.as_deref(), keys)? {
        return Ok(status);
    }
    let client = context.client()?;
    let chosen = args.name.as_deref().map(|name| client.find(name)).transpose()?;
    let is_dumb = std::env::var_os("TERM").is_some_and(|kind| kind == "dumb");
    if !args.json && io::stdout().is_terminal() && !is_dumb {
        return Ok(top::show(client, chosen.map(|run| run.id().to_owned()))?);
    }
    let runs = match chosen {
        Some(mut run) => vec![run.reconcile()?],
        None => {
            let listing = client.reconcile()?;
            listing.unreadable.iter().for_each(|error| context.terminal.warn(&error.to_string()));
            listing.runs.into_iter().filter(|run| !run.state.has_ended()).collect()
        }
    };
    let snapshot = |status: Status| {
        let warn = |error: &dyn std::fmt::Display| context.terminal.warn(&format!("{}: {error}", status.id));
        client.fetch_logs_of(&status).unwrap_or_else(|error| warn(&error));
        let activity =
            Activity::of(&status, SNAPSHOT_LINES).inspect_err(|error| warn(error)).unwrap_or_default();
        RunSample { status, activity }
    };
    let snapshots: Vec<RunSample> = runs.into_iter().map(snapshot).collect();
    if args.json {
        print::json(&snapshots)?;
    } else if snapshots.is_empty() {
        print::note("no run is pending or running; `runyard list` shows those that have ended");
    } else {
        print_tables(&snapshots)?;
    }
    Ok(0)
}

fn print_tables(snapshots: &[RunSample]) -> io::Result<()> {
    let runs = snapshots.iter().map(|run| rows::run(&run.status, run.activity.total));
    print::table([rows::RUNS.map(String::from)].into_iter().chain(runs))?;
    for RunSample { status, activity } in snapshots {
        if !activity.nodes.is_empty() || !activity.output.is_empty() || status.tasks.is_some() {
            print::out(&format!("\n{}", status.id))?;
        }
        status.tasks.iter().try_for_each(tasks::print_stages)?;
        if !activity.nodes.is_empty() {
            print::table([rows::NODES.map(String::from)].into_iter().chain(rows::nodes(activity)))?;
        }
        activity.output.iter().try_for_each(|line| print::out(&rows::output(line)))?;
    }
    Ok(())
}
