use std::io::{self, Write};
use std::path::{Path, PathBuf};

use runyard_core::Invalid;

use super::Subject;
use crate::Result;
use crate::cli::remote::Located;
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
    let (id, text) = match Located::find(context, &args.subject.name)? {
        Some(Located { remote, name, .. }) => {
            let status: serde_json::Value = remote.ask_json(&["status", "--json", "--", &name])?;
            let id = status["id"].as_str().unwrap_or_default().replace('/', "-");
            let words =
                ["report", "--output=-", &id].into_iter().chain(args.subject.json.then_some("--json"));
            let text = remote.ask(remote.call(words))?;
            (id, String::from_utf8_lossy(&text).into_owned())
        }
        None => {
            let mut run = args.subject.find(context)?;
            run.fetch_logs()?;
            let history = run.history()?;
            let json = || serde_json::to_string(&history).map(|text| text + "\n").map_err(io::Error::from);
            (history.status.id.clone(), if args.subject.json { json()? } else { report::page(&history) })
        }
    };
    let name = format!("{id}.{}", if args.subject.json { "json" } else { "html" });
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
