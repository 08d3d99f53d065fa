use std::io::{self, Write};
use std::path::{Path, PathBuf};

use runyard_core::Invalid;

use super::Subject;
use crate::Result;
use crate::cli::{Context, print, report};

/// Write a page on a run: its timeline, productive time, failures, metrics and resource use
#[derive(clap::Args)]
#[command(after_help = "Example:\n  runyard report last --output report.html")]
pub struct Args {
    #[command(flatten)]
    subject: Subject,

    /// The file to write, or - for stdout [default: ID.html, or stdout with --json]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub fn run(args: &Args, context: &Context) -> Result<u8> {
    let mut run = args.subject.find(context)?;
    run.fetch_logs()?;
    let history = run.history()?;
    let (text, suffix) = match args.subject.json {
        true => (serde_json::to_string(&history).map_err(io::Error::from)? + "\n", "json"),
        false => (report::page(&history), "html"),
    };
    let name = format!("{}.{suffix}", history.status.id);
    let path = match &args.output {
        Some(path) if path == Path::new("-") => None,
        Some(path) if path.is_dir() => Some(path.join(name)),
        Some(path) => Some(path.clone()),
        None => (!args.subject.json).then(|| name.into()),
    };
    let Some(path) = path else { return Ok(io::stdout().write_all(text.as_bytes()).map(|()| 0)?) };
    std::fs::write(&path, text).map_err(|error| {
        Invalid::new(format!("cannot write {}: {error}", path.display()))
            .help("give --output a file in a folder that exists and that you can write to")
    })?;
    context.client()?.note_export(&path, jiff::Timestamp::now());
    print::out(&path.display().to_string())?;
    Ok(0)
}
