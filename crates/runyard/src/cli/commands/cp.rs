use std::path::PathBuf;

use crate::Result;
use crate::cli::{Context, print};

/// Copy a file or folder out of a run's output folder, or that it wrote to a relative path
#[derive(clap::Args)]
#[command(after_help = "Example:\n  runyard cp last:checkpoint.pt .")]
pub struct Args {
    /// A run and a path in its output folder or working folder. `RUN:` is all that it wrote
    #[arg(value_name = "RUN:PATH", value_parser = run_and_path)]
    source: (String, PathBuf),

    /// A new name, or a folder to copy into
    #[arg(value_name = "DEST")]
    destination: PathBuf,

    /// Print where the copy is, as JSON
    #[arg(long)]
    json: bool,
}

fn run_and_path(text: &str) -> Result<(String, PathBuf), &'static str> {
    let (run, path) = text.split_once(':').ok_or("write it as RUN:PATH, such as last:checkpoint.pt")?;
    Ok((run.to_owned(), path.into()))
}

pub fn run(args: &Args, context: &Context) -> Result<u8> {
    let (client, began) = (context.client()?, jiff::Timestamp::now());
    let mut run = client.find(&args.source.0)?;
    let copy = run.copy(&args.source.1, &args.destination)?;
    client.note_export(&copy, began);
    if args.json {
        print::json(&serde_json::json!({"id": run.id(), "path": copy.to_string_lossy()}))?;
    }
    Ok(0)
}
