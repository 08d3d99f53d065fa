//! What this process's cgroup says of memory.

use std::fs;
use std::path::Path;

use procfs::process::Process;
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
    let groups = Process::myself().and_then(|own| own.cgroups()).map(|groups| groups.0).unwrap_or_default();
    let of_v1 = groups.iter().find(|group| group.controllers.iter().any(|name| name == "memory"));
    let (mount, group, file) = match (of_v1, groups.iter().find(|group| group.hierarchy == 0)) {
        (Some(group), _) => ("/sys/fs/cgroup/memory", group, v1),
        (None, Some(group)) => ("/sys/fs/cgroup", group, v2),
        (None, None) => return Vec::new(),
    };
    // A container may see its own group mounted as the root, and a leaf may have no memory controller.
    Path::new(group.pathname.trim_start_matches('/'))
        .ancestors()
        .flat_map(|group| fs::read_to_string(Path::new(mount).join(group).join(file)))
        .collect()
}
