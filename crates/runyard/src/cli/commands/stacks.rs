use super::Subject;
use crate::Result;
use crate::cli::remote::{self, StdinUse};
use crate::cli::{Context, print, summary};

/// Show where each worker of a live run is, with workers in the same place grouped together
#[derive(clap::Args)]
#[command(after_help = "Example:\n  runyard stacks last")]
pub struct Args {
    #[command(flatten)]
    subject: Subject,
}

pub fn run(args: &Args, context: &Context) -> Result<u8> {
    if let Some(status) = remote::relay(context, Some(&args.subject.name), StdinUse::None)? {
        return Ok(status);
    }
    let mut run = args.subject.find(context)?;
    let groups = run.stacks()?;
    if run.last_status().state.has_ended() {
        print::note(&format!("{} has ended; these are the last stacks that were taken", run.id()));
    }
    if args.subject.json {
        print::json(&groups)?;
    } else if groups.is_empty() {
        print::note(&format!("{} has no running worker at the moment", run.id()));
    } else {
        print::out(&summary::stacks(&groups).join("\n"))?;
    }
    Ok(0)
}
