use std::path::PathBuf;

use crate::Result;
use crate::cli::Context;

/// Let a sweep's runs start in turn. `runyard sweep` starts this
#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct Args {
    /// The file that lists the runs, on this machine
    #[arg(long, value_name = "FILE")]
    queue: Option<PathBuf>,

    /// The ConfigMap that holds the orders, in the Kubernetes pod that this runs in
    #[arg(long, value_name = "NAME")]
    gate: Option<String>,
}

pub fn run(args: &Args, context: &Context) -> Result<u8> {
    match &args.queue {
        Some(queue) => context.client()?.throttle(queue),
        None => runyard_kubernetes::submit::throttle::keep(args.gate.as_deref().unwrap_or_default()),
    }?;
    Ok(0)
}
