use std::collections::BTreeMap;

use crate::cli::remote::{Attention, Located};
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
    let (mut sweeps, mut records, mut hosts) = (BTreeMap::new(), BTreeMap::new(), BTreeMap::new());
    for name in &args.names {
        if let Some(Located { remote, name, .. }) = Located::find(context, name)? {
            hosts.entry(remote.host.name().to_owned()).or_insert((remote, Vec::new())).1.push(name);
        } else if let Some(sweep) = client.find_sweep(name)? {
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
    for (remote, names) in hosts.into_values() {
        let flags = [args.output.then_some("--output"), args.json.then_some("--json"), Some("--")];
        let words =
            ["rm"].into_iter().chain(flags.into_iter().flatten()).chain(names.iter().map(String::as_str));
        match remote.attend(remote.call(words), Attention::default())? {
            0 => names.iter().for_each(|id| context.known().iter().for_each(|known| known.remove(id))),
            status => return Ok(status),
        }
    }
    Ok(0)
}
