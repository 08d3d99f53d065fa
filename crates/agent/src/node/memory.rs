//! What this process's cgroup says of memory.

use std::fs;
use std::path::Path;

use procfs::{Current, Meminfo};

/// How many processes of this cgroup the kernel has killed for memory, which tells those from other SIGKILLs.
pub fn oom_kills() -> Option<u64> {
    let counters = cgroup_files("memory.oom_control", "memory.events").into_iter().next()?;
    counters.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}

/// The bytes that this process and its children may use.
pub fn limit() -> u64 {
    let limits =
        cgroup_files("memory.limit_in_bytes", "memory.max").into_iter().flat_map(|text| text.trim().parse());
    limits.chain(Meminfo::current().map(|machine| machine.mem_total)).min().unwrap_or(1 << 60)
}

/// The text of a file of this cgroup and of those above it, by its names in version 1 and 2.
fn cgroup_files(v1: &str, v2: &str) -> Vec<String> {
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let group = |controller: &str| {
        groups.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
            controllers.split(',').any(|name| name == controller).then_some(path)
        })
    };
    let (mount, path, file) = match (group("memory"), group("")) {
        (Some(path), _) => ("/sys/fs/cgroup/memory", path, v1),
        (None, Some(path)) => ("/sys/fs/cgroup", path, v2),
        (None, None) => return Vec::new(),
    };
    // A container may see its own group mounted as the root, and a leaf may have no memory controller.
    Path::new(path)
        .ancestors()
        .flat_map(|group| fs::read_to_string(Path::new(mount).join(group).join(file)))
        .collect()
}
