use std::ffi::OsString;
use std::path::PathBuf;

use runyard_backend::output::AS_LINKS_VARIABLE;
use runyard_client::Landing;
use runyard_core::paths::normal;

use crate::cli::remote::{Attention, Located};
use crate::cli::{Context, print};
use crate::{Environment, Result};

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

fn download(args: &Args, Located { remote, name, .. }: Located<'_>) -> Result<u8> {
    let (path, mut source) = (normal(&args.source.1), OsString::from(format!("{name}:")));
    source.push(&args.source.1);
    let landing = Landing::new(path.file_name(), &Environment::current().resolve(&args.destination))?;
    let mut call = remote.call([OsString::from("cp"), "--".into(), source, "copy".into()]);
    call.variables.push((AS_LINKS_VARIABLE.into(), "1".into()));
    call.download = Some(landing.folder().to_owned());
    let status = remote.attend(call, Attention { is_quiet: true, ..Attention::default() })?;
    if status == 0 {
        let copy = landing.finish("copy".as_ref())?;
        args.json
            .then(|| print::json(&serde_json::json!({"id": name, "path": copy.to_string_lossy()})))
            .transpose()?;
    }
    Ok(status)
}

pub fn run(args: &Args, context: &Context) -> Result<u8> {
    if let Some(located) = Located::find(context, &args.source.0)? {
        return download(args, located);
    }
    let (client, began) = (context.client()?, jiff::Timestamp::now());
    let mut run = client.find(&args.source.0)?;
    let copy = run.copy(&args.source.1, &args.destination)?;
    client.note_export(&copy, began);
    if args.json {
        print::json(&serde_json::json!({"id": run.id(), "path": copy.to_string_lossy()}))?;
    }
    Ok(0)
}
