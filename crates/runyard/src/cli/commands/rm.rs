use crate::Result;
use crate::cli::{Context, print};

/// Remove the records of runs that have ended, and keep their output folders
#[derive(clap::Args)]
#[command(after_help = "Example:\n  runyard rm last --output")]
pub struct Args {
    /// A run's id, the start of one, or `last`
    #[arg(value_name = "RUN", required = true)]
    names: Vec<String>,

    /// Remove the output folder too, with its checkpoints
    #[arg(long)]
    output: bool,

    /// Print a JSON object for each run
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args, context: &Context) -> Result<u8> {
    let client = context.client()?;
    // Names are settled first: once a run is gone, `last` or a prefix may mean another.
    let mut records =
        args.names.iter().map(|name| client.home().find(name)).collect::<std::result::Result<Vec<_>, _>>()?;
    records.sort_by(|a, b| a.id().cmp(b.id()));
    records.dedup();
    for record in records {
        let removed = client.remove(record.id(), args.output)?;
        match &removed.output_dir {
            Some(kept) => print::note(&format!("removed {}, and kept {}", removed.id, kept.display())),
            None => print::note(&format!("removed {} and its output", removed.id)),
        }
        if let Some(rescued) = &removed.rescued {
            print::note(&format!("files that it wrote to relative paths are now in {}", rescued.display()));
        }
        if args.json {
            print::json(&removed)?;
        }
    }
    Ok(0)
}
