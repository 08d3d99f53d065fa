use super::Subject;
use crate::cli::remote::{self, StdinUse};
use crate::cli::{Context, points, print, summary};
use crate::{Result, Urgency};

/// Stop a run or a sweep, and wait until its workers have gone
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
    if let Some(status) = remote::relay(context, Some(&args.subject.name), StdinUse::None)? {
        return Ok(status);
    }
    let urgency = if args.force { Urgency::Immediate } else { Urgency::Graceful };
    if let Some(mut sweep) = args.subject.find_sweep(context)? {
        let nothing = if sweep.cancel(urgency)? == 0 { "nothing to cancel: " } else { "" };
        let status = sweep.wait(|_| {})?;
        print::note(&format!("{nothing}{}", points::headline(&status)));
        args.subject.json.then(|| print::json(&status)).transpose()?;
        return Ok(0);
    }
    let mut run = args.subject.find(context)?;
    let had_ended = run.reconcile()?.state.has_ended();
    run.cancel(urgency)?;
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
