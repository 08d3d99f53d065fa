use super::Subject;
use crate::cli::{Context, print, summary};
use crate::{Result, Urgency};

/// Stop a run, and wait until its workers have gone
#[derive(clap::Args)]
#[command(after_help = "Example:\n  runyard cancel last")]
pub struct Args {
    #[command(flatten)]
    subject: Subject,

    /// Kill the workers at once, with no grace period
    #[arg(long)]
    force: bool,
}

pub fn run(args: &Args, context: &Context) -> Result<u8> {
    let mut run = args.subject.find(context)?;
    let had_ended = run.status()?.state.has_ended();
    run.cancel(if args.force { Urgency::Immediate } else { Urgency::Graceful })?;
    let status = run.wait()?;
    print::note(&format!(
        "{}{}",
        if had_ended { "nothing to cancel: " } else { "" },
        summary::headline(&status)
    ));
    if args.subject.json {
        print::json(&status)?;
    }
    Ok(0)
}
