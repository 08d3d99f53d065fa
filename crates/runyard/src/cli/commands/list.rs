use crate::cli::{Context, print};
use crate::{Reporter, Result, Status};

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

pub fn run(args: &Args, context: &Context) -> Result<u8> {
    let mut listing = context.client()?.reconcile()?;
    let has_runs = !listing.runs.is_empty();
    listing.runs.truncate(args.limit.unwrap_or(usize::MAX));
    listing.unreadable.iter().for_each(|error| context.terminal.warn(&error.to_string()));
    if args.json {
        print::json(&listing.runs)?;
    } else if !has_runs {
        print::note("there are no runs; start one with `runyard run`");
    } else {
        let header = ["ID", "STATE", "BACKEND", "SUBMITTED", "TIME", "RESTARTS", "CAUSE"].map(String::from);
        let has_sweeps = listing.runs.iter().any(|run| run.sweep.is_some());
        let rows = listing.runs.iter().map(|run| (row(run), run.sweep.as_deref().unwrap_or_default()));
        print::table([(header, "SWEEP")].into_iter().chain(rows).map(|(row, sweep)| {
            let mut row = Vec::from(row);
            row.splice(1..1, has_sweeps.then(|| sweep.to_owned()));
            row
        }))?;
    }
    Ok(0)
}

fn row(run: &Status) -> [String; 7] {
    let cause = run.cause.as_ref().map(|cause| &cause.message).or(run.reason.as_ref());
    [
        run.id.clone(),
        run.state.to_string(),
        run.backend.clone(),
        print::local_time(run.submitted),
        run.elapsed().map(print::duration).unwrap_or_default(),
        run.restarts.to_string(),
        cause.map(|cause| cause.chars().take(CAUSE_CHARS).collect()).unwrap_or_default(),
    ]
}
