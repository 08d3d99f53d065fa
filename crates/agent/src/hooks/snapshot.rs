//! Tells workers of their snapshot, and keeps their writes from following its links.

use std::io;

use runyard_core::job::Env;
use runyard_core::plan::Placement;

use super::copy_on_write;

/// Call it before the agent starts any thread, and so before any other hook exists. `env` is the node's.
pub(crate) fn start(placement: &Placement, env: &mut Env) -> io::Result<()> {
    if let Some(links) = &placement.links {
        copy_on_write::start(links)?;
        env.insert(copy_on_write::VARIABLE.into(), "1".into());
    }
    if let Some(origin) = &placement.origin {
        let folders = format!("{}\n{}", origin.project.display(), origin.snapshot.display());
        env.insert("RUNYARD_SNAPSHOT".into(), folders);
    }
    Ok(())
}
