use super::Subject;
use crate::Result;
use crate::cli::{Context, print};

/// Show how a run stands
#[derive(clap::Args)]
#[command(after_help = "Example:\n  runyard status last --json")]
pub struct Args {
    #[command(flatten)]
    subject: Subject,
}

pub fn run(args: &Args, context: &Context) -> Result<u8> {
    let status = args.subject.find(context)?.status()?;
    if args.subject.json {
        print::json(&status)?;
        return Ok(0);
    }
    let fields = [
        ("id", Some(status.id.clone())),
        ("name", Some(status.name.clone())),
        ("state", Some(status.state.to_string())),
        ("reason", status.reason.clone()),
        ("exit status", status.exit_code.map(|code| code.to_string())),
        ("cause", status.cause.as_ref().map(ToString::to_string)),
        ("restarts", Some(status.restarts.to_string())),
        ("backend", Some(status.backend.clone())),
        ("backend id", status.backend_id.clone()),
        ("submitted", Some(print::local_time(status.submitted))),
        ("time", status.elapsed().map(print::duration)),
        ("record", Some(status.dir.display().to_string())),
        ("output", Some(status.output_dir.display().to_string())),
    ];
    let warnings = status.warnings.iter().map(|warning| ("warning", Some(warning.clone())));
    print::table(
        fields.into_iter().chain(warnings).filter_map(|(name, value)| Some([name.to_owned(), value?])),
    )?;
    Ok(0)
}
