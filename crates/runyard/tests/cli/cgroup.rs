//! A real control group, for tests of limits.

use std::path::{Path, PathBuf};

use crate::harness::eventually;

pub struct Cgroup(PathBuf);

impl Cgroup {
    /// A new group below this process's own.
    pub fn new(controller: &str) -> Self {
        let create = || {
            let groups = std::fs::read_to_string("/proc/self/cgroup").ok()?;
            let line = groups.lines().find(|line| line.split([':', ',']).any(|word| word == controller))?;
            tempfile::tempdir_in(format!("/sys/fs/cgroup/{controller}{}", line.rsplit(':').next()?)).ok()
        };
        create().map(|dir| Self(dir.keep())).expect("root and cgroup v1")
    }

    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = std::fs::write(self.0.join("freezer.state"), "THAWED");
        eventually("the cgroup to empty", || std::fs::remove_dir(&self.0).ok());
    }
}
