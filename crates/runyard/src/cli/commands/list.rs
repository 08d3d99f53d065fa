use std::io;

use jiff::Timestamp;
use runyard_remote::caller;
use serde::Deserialize;
use serde_json::Value;

use crate::cli::remote::{self, StdinUse};
use crate::cli::{Context, print};
use crate::{Reporter, Result};

const CAUSE_CHARS: usize = 60;

/// List runs, the newest first
#[derive(clap::Args)]
#[command(visible_alias = "ls", after_help = "Example:\n  runyard list -n 10")]
pub struct Args {
    /// Show only this many
    #[arg(short = 'n', long, value_name = "N")]
    limit: Option<usize>,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// What the table shows of a status, which may be another machine's.
#[derive(Deserialize)]
struct Row {
    id: String,
    sweep: Option<String>,
    state: String,
    backend: String,
    submitted: Timestamp,
    started: Option<Timestamp>,
    ended: Option<Timestamp>,
    restarts: u32,
    cause: Option<Message>,
    reason: Option<String>,
}

#[derive(Deserialize)]
struct Message {
    message: String,
}

/// Each status as JSON, with the host that has it.
fn statuses(context: &Context) -> Result<Vec<(String, Option<String>)>> {
    let listing = context.client()?.reconcile()?;
    listing.unreadable.iter().for_each(|error| context.terminal.warn(&error.to_string()));
    let own = listing.runs.iter().map(|run| serde_json::to_string(run).map(|json| (json, None)));
    let mut all = own.collect::<serde_json::Result<Vec<_>>>().map_err(io::Error::from)?;
    for host in context.known().iter().filter(|_| !caller::is_remote()).flat_map(|known| known.hosts()) {
        // A list must not ask for a password.
        let remote = context.remote(&host).ok().filter(|remote| remote.host.is_connected());
        match remote.map(|remote| remote.ask_json::<Vec<Value>>(&["list", "--json"])) {
            Some(Ok(runs)) => all.extend(runs.into_iter().map(|mut run| {
                run["on"] = host.clone().into();
                (run.to_string(), Some(host.clone()))
            })),
            Some(Err(error)) => context.terminal.warn(&error.to_string()),
            None if context.known()?.find("").iter().all(|run| run.host != host) => {}
            None => context
                .terminal
                .warn(&format!("you are not logged in to {host}; `runyard list --on {host}` lists its runs")),
        }
    }
    Ok(all)
}

pub fn run(args: &Args, context: &Context) -> Result<u8> {
    if let Some(status) = remote::relay(context, None, StdinUse::None)? {
        return Ok(status);
    }
    let parse = |(json, host): (String, _)| Ok((serde_json::from_str::<Row>(&json)?, json, host));
    let mut runs = statuses(context)?.into_iter().map(parse).collect::<io::Result<Vec<_>>>()?;
    runs.sort_by(|(a, ..), (b, ..)| (b.submitted, &a.id).cmp(&(a.submitted, &b.id)));
    // Two names may lead to one cluster.
    runs.dedup_by(|(a, ..), (b, ..)| a.id == b.id);
    let has_runs = !runs.is_empty();
    runs.truncate(args.limit.unwrap_or(usize::MAX));
    if args.json {
        print::out(&format!("[{}]", Vec::from_iter(runs.into_iter().map(|(_, json, _)| json)).join(",")))?;
    } else if !has_runs {
        print::note("there are no runs; start one with `runyard run`");
    } else {
        let header = ["ID", "SWEEP", "STATE", "BACKEND", "ON", "SUBMITTED", "TIME", "RESTARTS", "CAUSE"]
            .map(String::from);
        let rows = Vec::from_iter(runs.into_iter().map(|(run, _, host)| cells(run, host)));
        let is_shown = |column: usize| {
            !["SWEEP", "ON"].contains(&&*header[column]) || rows.iter().any(|row| !row[column].is_empty())
        };
        let columns = Vec::from_iter((0..header.len()).filter(|column| is_shown(*column)));
        print::table(
            [&header]
                .into_iter()
                .chain(&rows)
                .map(|row| Vec::from_iter(columns.iter().map(|at| row[*at].clone()))),
        )?;
    }
    Ok(0)
}

fn cells(run: Row, host: Option<String>) -> [String; 9] {
    let cause = run.cause.map(|cause| cause.message).or(run.reason).unwrap_or_default();
    let elapsed = run.started.map(|started| run.ended.unwrap_or_else(Timestamp::now).duration_since(started));
    [
        run.id,
        run.sweep.unwrap_or_default(),
        run.state,
        run.backend,
        host.unwrap_or_default(),
        print::local_time(run.submitted),
        elapsed.map(print::duration).unwrap_or_default(),
        run.restarts.to_string(),
        cause.chars().take(CAUSE_CHARS).collect(),
    ]
}
