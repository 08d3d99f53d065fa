use std::path::PathBuf;

use runyard_record::Record;

use crate::Result;

/// Wait for a Slurm job's steps, and requeue the job if its run is to go on. The batch script ends with this
#[derive(clap::Args)]
#[command(after_help = "Example:\n  runyard requeue --record DIR --launch 0 4711")]
pub struct Args {
    /// The run's record
    #[arg(long, value_name = "DIR")]
    record: PathBuf,

    /// The launch that this job is
    #[arg(long, value_name = "N")]
    launch: u32,

    /// The sruns, which must be children of this process
    #[arg(value_name = "PID")]
    steps: Vec<i32>,
}

pub fn run(args: Args) -> Result<u8> {
    runyard_backends::requeue::run(
        crate::Environment::current(),
        Record::at(args.record),
        args.launch,
        args.steps,
    )
}
