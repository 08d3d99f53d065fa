//! Reads CPU and memory use from /proc.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::path::Path;
use std::time::Instant;

use procfs::process::Stat;
use procfs::{Current, CurrentSI, KernelStats, Meminfo};
use runyard_core::usage::{NodeUsage, WorkerUsage};
use runyard_host::processes::{self, family_of, stat};

use super::Watched;
use super::nvidia_smi::GpuReadings;

struct WorkerCounters {
    worker: Watched,
    ticks: u64,
    read: Instant,
}

pub(super) struct ProcStats {
    accounts: BTreeMap<u32, WorkerCounters>,
    /// The machine's busy ticks, and all of them.
    ticks: (u64, u64),
}

impl ProcStats {
    pub fn new() -> Self {
        Self { accounts: BTreeMap::new(), ticks: machine_ticks().0 }
    }

    pub fn watch(&mut self, worker: Watched) {
        self.accounts.insert(worker.rank, WorkerCounters { worker, ticks: 0, read: Instant::now() });
    }

    pub fn machine(&mut self) -> NodeUsage {
        let ((busy, all), cpus) = machine_ticks();
        let (busy_before, all_before) = std::mem::replace(&mut self.ticks, (busy, all));
        let cpu = (busy.saturating_sub(busy_before) * 100 * u64::from(cpus))
            .checked_div(all.saturating_sub(all_before));
        let (total, free) = Meminfo::current()
            .map_or((0, 0), |memory| (memory.mem_total, memory.mem_available.unwrap_or(memory.mem_free)));
        NodeUsage {
            cpu: cpu.unwrap_or(0) as u32,
            cpus,
            mib: mib(total.saturating_sub(free)),
            total_mib: mib(total),
        }
    }

    /// Those that have gone are forgotten.
    pub fn workers(&mut self, readings: &GpuReadings) -> Vec<WorkerUsage> {
        let (mut workers, table) = (Vec::new(), OnceCell::new());
        self.accounts.retain(|_, account| {
            let root = stat(account.worker.pid).filter(|root| root.ppid == processes::own_pid());
            root.map(|root| workers.push(account.read(&family_of(root, &table), readings))).is_some()
        });
        workers
    }
}

impl WorkerCounters {
    fn read(&mut self, family: &[Stat], readings: &GpuReadings) -> WorkerUsage {
        // The time of a child that has ended has passed to its parent.
        let ticks =
            |process: &Stat| process.utime + process.stime + (process.cutime + process.cstime).unsigned_abs();
        let ticks: u64 = family.iter().map(ticks).sum();
        let used = ticks.saturating_sub(std::mem::replace(&mut self.ticks, ticks));
        let passed = std::mem::replace(&mut self.read, Instant::now()).elapsed();
        let held =
            || readings.holdings.iter().filter(|held| family.iter().any(|process| process.pid == held.pid));
        WorkerUsage {
            rank: self.worker.rank,
            attempt: self.worker.attempt,
            cpu: (used as f64 * 100.0 / (passed.as_secs_f64() * procfs::ticks_per_second() as f64).max(10.0))
                .round() as u32,
            mib: mib(family.iter().map(|process| process.rss).sum::<u64>() * procfs::page_size()),
            gpu: held().max_by_key(|held| held.mib).map(|held| held.gpu),
            gpu_mib: held().filter_map(|held| held.mib).reduce(u32::saturating_add),
            beats: self.worker.heartbeat.as_deref().is_some_and(Path::exists),
        }
    }
}

fn mib(bytes: u64) -> u32 {
    bytes.div_ceil(1 << 20) as u32
}

/// Busy ticks and all ticks, and the number of CPUs.
fn machine_ticks() -> ((u64, u64), u32) {
    let Ok(KernelStats { total, cpu_time, .. }) = KernelStats::current() else { return ((0, 0), 0) };
    let busy = total.user + total.nice + total.system + total.irq.unwrap_or(0) + total.softirq.unwrap_or(0);
    let idle = total.idle + total.iowait.unwrap_or(0) + total.steal.unwrap_or(0);
    ((busy, busy + idle), cpu_time.len() as u32)
}
