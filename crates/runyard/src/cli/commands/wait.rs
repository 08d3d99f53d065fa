use super::Subject;
use crate::Result;
use crate::cli::{Context, print, summary};

/// Wait for a run to end, and exit with its status
#[derive(clap::Args)]
#[command(after_help = "Example:\n  runyard wait \"$(runyard run -d train.py)\"")]
pub struct Args {
    #[command(flatten)]
    subject: Subject,
}

pub fn run(args: &Args, context: &Context) -> Result<u8> {
    let status = args.subject.find(context)?.wait()?;
    if args.subject.json {
        // The run's status matters more than whether anyone still reads.
        let _ = print::json(&status);
    }
    Ok(summary::conclude(&status, context.terminal.as_ref()))
}
