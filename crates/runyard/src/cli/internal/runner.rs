use crate::Result;

/// Start one node's tasks. Its agent starts this
#[derive(clap::Args)]
pub struct Args {}

pub fn run() -> Result<u8> {
    Ok(runyard_agent::tasks::runner::run()?)
}
