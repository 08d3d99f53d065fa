use runyard_record::Filter;

use crate::Result;
use crate::cli::foreground::FollowArgs;
use crate::cli::{Context, points};

/// Start an ended run again, under the same id and output folder; or a sweep's points that did not succeed
#[derive(clap::Args)]
#[command(after_help = "Example:\n  runyard resume last")]
pub struct Args {
    /// A run's id, the start of one, or `last`
    #[arg(value_name = "RUN")]
    name: String,

    /// Take a new snapshot of the run's folder. A run with no snapshot always uses the code as it is now
    #[arg(long)]
    new_code: bool,

    #[command(flatten)]
    following: FollowArgs,
}

pub fn run(args: &Args, context: &Context) -> Result<u8> {
    let client = context.client()?;
    if let Some(mut sweep) = client.find_sweep(&args.name)? {
        return points::start_and_follow(&args.following, None, context, || {
            sweep.resume(args.new_code, !args.following.detach).map(|()| sweep)
        });
    }
    let mut run = client.find(&args.name)?;
    run.reconcile()?;
    let mut filter = Filter::default();
    filter.first_attempts = run.record().state()?.progress.starts;
    filter.skipped_journals = run.record().journals()?;
    args.following.start_and_follow(context, filter, || {
        run.resume(args.new_code, &args.following.submission()).map(|()| run)
    })
}
