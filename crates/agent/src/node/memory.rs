//! Tells the kernel's out-of-memory kills from other SIGKILLs.

use std::fs;
use std::path::Path;

/// How many processes of this cgroup the kernel has killed for memory.
pub fn oom_kills() -> Option<u64> {
    let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
    let group = |controller: &str| {
        groups.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
            controllers.split(',').any(|name| name == controller).then_some(path)
        })
    };
    let (mount, path, file) = match group("memory") {
        Some(path) => ("/sys/fs/cgroup/memory", path, "memory.oom_control"),
        None => ("/sys/fs/cgroup", group("")?, "memory.events"),
    };
    // A container may see its own group mounted as the root, and a leaf may have no memory controller.
    let counters = Path::new(path)
        .ancestors()
        .find_map(|group| fs::read_to_string(Path::new(mount).join(group).join(file)).ok())?;
    counters.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}
