//! XGBoost's tracker, which is part of its Python package.

use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;

use runyard_core::runtime::env;

use super::context::BootstrapContext;
use super::gathering::Gathering;

/// Leaves the tracker running in the first worker's session, with that worker's stdout and stderr.
pub(super) async fn host(
    context: &BootstrapContext,
    gathering: &mut Gathering,
    program: &OsStr,
) -> io::Result<()> {
    let (workers, address) = (context.spec.world_size, context.spec.server.ip());
    let is_python =
        Path::new(program).file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"python"));
    let python = if is_python { program } else { OsStr::new("python3") };
    let failed = |reason: &str| {
        let python = python.display();
        io::Error::other(format!(
            "XGBoost's tracker needs xgboost 2.1 or later in {python}, and did not start: {reason}"
        ))
    };
    let (mut ours, theirs) = UnixStream::pair()?;
    let arguments = ["-m", "_runyard_tracker", &address.to_string(), &workers.to_string()];
    let started = Command::new(python).args(arguments).stdin(OwnedFd::from(theirs)).spawn();
    started.map_err(|error| failed(&error.to_string()))?;
    let mut said = String::new();
    ours.read_to_string(&mut said)?;
    let port: u16 = said.parse().map_err(|_| failed(&said))?;

    tracing::debug!(port, "the tracker listens");
    // The tracker sorts ids as text, and its ranks are to be runyard's.
    let width = (workers - 1).to_string().len();
    gathering
        .release(|rank| env([("DMLC_TRACKER_PORT", &port), ("DMLC_TASK_ID", &format!("{rank:0width$}"))]))
        .await;
    Ok(())
}
