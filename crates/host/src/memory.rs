//! What this process's cgroup says of memory, and memory that outlasts a fork.

use std::num::NonZeroUsize;
use std::path::Path;
use std::{fs, io};

use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous};
use procfs::process::Process;
use procfs::{Current, Meminfo};

/// Puts atomics where the processes that are forked from now on share them.
pub fn share_with_forks<T: Sync>(value: T) -> io::Result<&'static T> {
    let length = NonZeroUsize::MIN.saturating_add(size_of::<T>());
    let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
    // SAFETY: a new mapping is aligned to a page, and this one is never unmapped.
    unsafe {
        let place = mmap_anonymous(None, length, access, MapFlags::MAP_SHARED)?.cast::<T>();
        place.write(value);
        Ok(place.as_ref())
    }
}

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

/// The bytes of [`limit`] that are free, or that only cache files.
pub fn available() -> u64 {
    let limits = cgroup_files("memory.limit_in_bytes", "memory.max");
    let left = |(limit, counters): (&String, String)| {
        let kinds = ["total_rss ", "total_shmem ", "anon ", "shmem "];
        let is_v1 = counters.contains(kinds[0]);
        let count =
            |name: &&str| counters.lines().find_map(|line| line.strip_prefix(name)?.parse::<u64>().ok());
        let used = kinds[if is_v1 { 0..2 } else { 2..4 }].iter().filter_map(count).sum();
        Some(limit.trim().parse::<u64>().ok()?.saturating_sub(used))
    };
    let groups = limits.iter().zip(cgroup_files("memory.stat", "memory.stat")).filter_map(left);
    groups.chain(Meminfo::current().ok().and_then(|machine| machine.mem_available)).min().unwrap_or(0)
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
