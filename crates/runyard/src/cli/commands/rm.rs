use std::collections::BTreeMap;

use crate::cli::{Context, print};
use crate::{Removed, Result};

/// Remove the records of runs or sweeps that have ended, and keep their output folders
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
    let (mut sweeps, mut records) = (BTreeMap::new(), BTreeMap::new());
    for name in &args.names {
        if let Some(sweep) = client.find_sweep(name)? {
            sweeps.insert(sweep.id().to_owned(), sweep);
        } else {
            let record = client.home().find(name, client.environment())?;
            records.insert(record.id().to_owned(), record);
        }
    }
    let tell = |removed: Removed| {
        match &removed.output_dir {
            Some(kept) => print::note(&format!("removed {}, and kept {}", removed.id, kept.display())),
            None => print::note(&format!("removed {} and its output", removed.id)),
        }
        if let Some(rescued) = &removed.rescued {
            print::note(&format!("files that it wrote to relative paths are now in {}", rescued.display()));
        }
        if args.json { print::json(&removed) } else { Ok(()) }
    };
    for id in records.keys() {
        tell(client.remove(id, args.output)?)?;
    }
    for (id, sweep) in sweeps {
        sweep.remove(args.output, tell)?;
        print::note(&format!("removed {id}"));
    }
    Ok(0)
}
