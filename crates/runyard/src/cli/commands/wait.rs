use super::Subject;
use crate::Result;
use crate::cli::remote::{self, StdinUse};
use crate::cli::{Context, points, print, summary};

/// Wait for a run or a sweep to end, and exit with its status
#[derive(clap::Args)]
#[command(after_help = "Example:\n  runyard wait \"$(runyard run -d train.py)\"")]
pub struct Args {
    #[command(flatten)]
    subject: Subject,
}

pub fn run(args: &Args, context: &Context) -> Result<u8> {
    if let Some(status) = remote::relay(context, Some(&args.subject.name), StdinUse::None)? {
        return Ok(status);
    }
    if let Some(mut sweep) = args.subject.find_sweep(context)? {
        let status = sweep.wait(points::tell)?;
        let _ = args.subject.json.then(|| print::json(&status));
        return Ok(points::conclude(&status));
    }
    let status = args.subject.find(context)?.wait()?;
    if args.subject.json {
        // The run's status matters more than whether anyone still reads.
        let _ = print::json(&status);
    }
    Ok(summary::conclude(&status, context.terminal.as_ref()))
}
