//! Who may enter a home, add runs to it, and change a run.

use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::Path;

use nix::unistd::{Uid, User, geteuid};
use runyard_core::Invalid;
use runyard_core::log_failure;
use serde_json::Value;

use crate::files::FILE_MODE;
use crate::with_path;

const DIR_MODE: u32 = 0o755;
const GROUP_WRITES: u32 = 0o020;
const OTHERS_WRITE: u32 = 0o002;
/// Only an entry's owner may remove or rename it.
const STICKY: u32 = 0o1000;

/// A variable whose name has one of these words holds a credential.
const CREDENTIAL_WORDS: [&str; 8] =
    ["TOKEN", "SECRET", "PASSWORD", "PASSWD", "PASS", "KEY", "APIKEY", "CREDENTIALS"];

/// A plan that declares a credential among its variables is for its owner alone, whatever the umask.
pub(super) fn mode_for(plan: &Value) -> u32 {
    fn has_credential(value: &Value, is_env: bool) -> bool {
        let is_credential =
            |name: &str| name.to_uppercase().split('_').any(|word| CREDENTIAL_WORDS.contains(&word));
        match value {
            Value::Object(map) => map
                .iter()
                .any(|(key, value)| (is_env && is_credential(key)) || has_credential(value, key == "env")),
            // A pod's variables are a list of names with values.
            Value::Array(values) => values.iter().any(|item| {
                (is_env && item["value"].is_string() && item["name"].as_str().is_some_and(is_credential))
                    || has_credential(item, false)
            }),
            _ => false,
        }
    }
    if has_credential(plan, false) { 0o600 } else { FILE_MODE }
}

pub(super) fn user() -> u32 {
    geteuid().as_raw()
}

/// Makes a folder that only this user can write to. It must be new, and its parent must exist.
pub fn create_own_dir(dir: &Path) -> io::Result<()> {
    DirBuilder::new().mode(DIR_MODE).create(dir).map_err(with_path(dir))
}

/// The same, but it returns false if the name is taken.
pub(super) fn create_new_dir(dir: &Path) -> io::Result<bool> {
    match create_own_dir(dir) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
        created => created.map(|()| true),
    }
}

/// Makes a folder if need be, and lets whoever may write to its parent add entries of their own to it.
pub fn create_shared_dir(dir: &Path) -> io::Result<()> {
    let parent = dir.parent().unwrap_or(dir);
    let above = fs_err::metadata(parent)?;
    create_new_dir(dir)?;
    if above.mode() & (GROUP_WRITES | OTHERS_WRITE) == 0 {
        return Ok(());
    }
    let (found, wanted) = (fs_err::symlink_metadata(dir)?, above.mode() & 0o2777 | STICKY);
    if !found.is_dir() || found.uid() != user() || found.mode() & (wanted & 0o1777) == wanted & 0o1777 {
        return Ok(());
    }
    let has_group =
        found.gid() == above.gid() || std::os::unix::fs::chown(dir, None, Some(above.gid())).is_ok();
    // Some file systems have no modes, and then keep nobody out.
    if has_group || above.mode() & OTHERS_WRITE != 0 {
        log_failure!(
            fs_err::set_permissions(dir, Permissions::from_mode(wanted | 0o700)),
            "cannot share a folder"
        );
    }
    Ok(())
}

/// Makes a `runs_dir` or a `RUNYARD_HOME`. One that is new, right in a team's folder, is the team's too.
pub(super) fn create_runs_dir(dir: &Path, is_readable: bool) -> io::Result<()> {
    let is_a_teams = |above: fs::Metadata| above.mode() & (GROUP_WRITES | OTHERS_WRITE) == GROUP_WRITES;
    if !dir.exists() && dir.parent().is_some_and(|parent| parent.metadata().is_ok_and(is_a_teams)) {
        return create_shared_dir(dir);
    }
    DirBuilder::new()
        .recursive(true)
        .mode(if is_readable { DIR_MODE } else { 0o700 })
        .create(dir)
        .map_err(with_path(dir))
}

/// Makes a folder that only this user can enter, as the XDG specification asks.
pub(super) fn create_private_dir(dir: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir).map_err(with_path(dir))?;
    make_private(dir);
    Ok(())
}

/// A folder that is read-only, or on a file system with no modes, stays as it is.
pub(super) fn make_private(dir: &Path) {
    if let Ok(found) = fs::metadata(dir)
        && found.uid() == user()
        && found.mode() & 0o077 != 0
    {
        log_failure!(
            fs_err::set_permissions(dir, Permissions::from_mode(found.mode() & 0o700)),
            "it stays open to others"
        );
    }
}

/// Who has `dir`, if not this user. Where a file server maps users, only what `submitter` gives can tell.
pub(super) fn other_owner(dir: &Path, submitter: impl FnOnce() -> Option<u32>) -> Option<u32> {
    let owner = fs::metadata(dir).ok()?.uid();
    (owner != user() && submitter() != Some(user())).then_some(owner)
}

/// Root may change anything.
pub(super) fn refuse_other(id: &str, owner: Option<u32>) -> Result<(), Invalid> {
    let Some(owner) = owner.filter(|_| user() != 0) else { return Ok(()) };
    let name = User::from_uid(Uid::from_raw(owner)).ok().flatten().map(|user| user.name);
    Err(Invalid::new(format!("{id} belongs to another user, and is left as it is"))
        .help(format!("ask {} to do this", name.unwrap_or_else(|| format!("user {owner}")))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_credential_in_a_pod_patch_makes_the_plan_private() {
        let mode =
            |variable| mode_for(&serde_json::json!({"pod_patch": {"containers": [{"env": [variable]}]}}));
        assert_eq!(mode(serde_json::json!({"name": "HF_TOKEN", "value": "a"})), 0o600);
        assert_eq!(mode(serde_json::json!({"name": "HF_TOKEN", "valueFrom": {}})), FILE_MODE);
    }
}
