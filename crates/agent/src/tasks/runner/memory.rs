//! Finds the tasks that hold more memory than they may, before the kernel kills something else for it.

use std::cell::OnceCell;

use procfs::process::Stat;
use runyard_host::processes;

/// Tasks that asked for no memory are held to their share once all together use this much of the node's, in percent.
const PRESSURE: u64 = 90;

pub(super) struct MemoryUser {
    pub pid: i32,
    pub granted: u64,
    /// It asked for its memory.
    pub is_strict: bool,
}

/// The main processes of the tasks to kill.
pub(super) fn greedy(holders: impl Iterator<Item = MemoryUser>, node_memory: u64) -> Vec<i32> {
    let table = OnceCell::new();
    let families: Vec<(MemoryUser, Vec<Stat>)> = holders
        .filter_map(|holder| Some((processes::family_of(processes::stat(holder.pid)?, &table), holder)))
        .map(|(family, holder)| (holder, family))
        .collect();
    let resident =
        |family: &[Stat]| family.iter().map(|process| process.rss).sum::<u64>() * procfs::page_size();
    let limit = node_memory / 100 * PRESSURE;
    let may_be_pressed = families.iter().map(|(_, family)| resident(family)).sum::<u64>() > limit;

    let targets = families
        .iter()
        .filter(|(holder, family)| may_be_pressed || (holder.is_strict && resident(family) > holder.granted));
    let used: Vec<(&MemoryUser, u64)> =
        targets.map(|(holder, family)| (holder, family.iter().map(own_memory).sum())).collect();
    let over = || used.iter().filter(|(holder, used)| *used > holder.granted);
    let mut greedy: Vec<i32> =
        over().filter(|(holder, _)| holder.is_strict).map(|(holder, _)| holder.pid).collect();
    if greedy.is_empty() && used.iter().map(|(_, used)| used).sum::<u64>() > limit {
        greedy
            .extend(over().max_by_key(|(holder, used)| used - holder.granted).map(|(holder, _)| holder.pid));
    }
    greedy
}

/// Slow to read, but unlike the resident set it has no mapped files, and only a part of what is shared with forks.
fn own_memory(process: &Stat) -> u64 {
    let kibibytes = |file: &str, names: [&str; 2]| {
        let text = std::fs::read_to_string(format!("/proc/{}/{file}", process.pid)).ok()?;
        let field = |name| {
            text.lines()
                .find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse::<u64>().ok())
        };
        names.into_iter().map(field).sum::<Option<u64>>()
    };
    let own = kibibytes("smaps_rollup", ["Pss_Anon:", "Pss_Shmem:"])
        .or_else(|| kibibytes("status", ["RssAnon:", "RssShmem:"]));
    own.unwrap_or(0) << 10
}
