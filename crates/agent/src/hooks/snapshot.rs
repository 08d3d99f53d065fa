//! Tells workers of their snapshot, and keeps their writes from following its links.

use std::io;
use std::path::PathBuf;

use runyard_core::job::Env;
use runyard_core::links;
use runyard_core::paths::normal;
use runyard_core::plan::Placement;
use runyard_record::Record;

use super::copy_on_write;
pub(crate) use super::copy_on_write::finish;

const SUBMIT_DIR: &str = "SLURM_SUBMIT_DIR";

/// Call it before the agent starts any thread, and so before any other hook exists. `env` is the node's.
pub(crate) fn start(
    placement: &Placement,
    record: Option<&(Record, String)>,
    env: &mut Env,
) -> io::Result<()> {
    if let Some(links) = &placement.links {
        copy_on_write::start(links, record.cloned(), placement.output_dir.as_ref())?;
        let unreadable = links.are_unreadable.then(|| links::target_for(links::UNREADABLE.as_ref()));
        env.insert(
            copy_on_write::VARIABLE.into(),
            unreadable.unwrap_or_default().to_string_lossy().into_owned(),
        );
    }
    if let Some(origin) = &placement.origin {
        let folders = format!("{}\n{}", origin.project.display(), origin.snapshot.display());
        env.insert("RUNYARD_SNAPSHOT".into(), folders);
        // Many scripts start by changing to this folder.
        let submitted = std::env::var_os(SUBMIT_DIR).map(PathBuf::from);
        if let Some(inner) = submitted.as_deref().and_then(|folder| folder.strip_prefix(&origin.project).ok())
        {
            env.insert(
                SUBMIT_DIR.into(),
                normal(&origin.snapshot.join(inner)).to_string_lossy().into_owned(),
            );
        }
    }
    Ok(())
}
