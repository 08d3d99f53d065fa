use crate::cli::print;
use crate::{Job, Result};

/// Print the JSON Schema of a job file, for editors
#[derive(clap::Args)]
#[command(after_help = "Example:\n  runyard schema > job.schema.json")]
pub struct Args {
    /// It is JSON either way
    #[arg(long)]
    json: bool,
}

pub fn run() -> Result<u8> {
    print::out(&format!("{:#}", Job::schema()))?;
    Ok(0)
}
