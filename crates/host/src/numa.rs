//! Chooses each worker's CPUs from what the kernel says of this machine's layout.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;
use runyard_core::job::NumaBinding;

use crate::gpus::Gpus;

type Cpus = BTreeSet<usize>;

/// One set for each of the node's workers, or why there can be none.
pub fn bind(binding: NumaBinding, workers: usize, gpus: &Gpus) -> Result<Vec<CpuSet>, String> {
    let own = sched_getaffinity(Pid::this())
        .map_err(|error| format!("cannot read the CPUs that it may use: {error}"))?;
    let allowed = (0..CpuSet::count()).filter(|cpu| own.is_set(*cpu) == Ok(true)).collect();
    let root = Path::new("/");
    let chosen = Hardware { root, allowed }.choose(binding, workers, &gpus.numa_nodes(root)?)?;
    let as_set = |cpus: &Cpus| {
        let mut set = CpuSet::new();
        cpus.iter().try_for_each(|cpu| set.set(*cpu)).map(|()| set).map_err(|error| error.to_string())
    };
    chosen.iter().map(as_set).collect()
}

pub struct Hardware<'a> {
    pub root: &'a Path,
    pub allowed: Cpus,
}

impl Hardware<'_> {
    /// Worker N is beside GPU N. With no GPU, workers are spread evenly over the NUMA nodes.
    pub fn choose(
        &self,
        binding: NumaBinding,
        workers: usize,
        gpu_homes: &[usize],
    ) -> Result<Vec<Cpus>, String> {
        let mut nodes = BTreeMap::new();
        for node in self.list("node/online")? {
            let cpus = &self.list(&format!("node/node{node}/cpulist"))? & &self.allowed;
            nodes.extend((!cpus.is_empty()).then_some((node, cpus)));
        }
        let homes: Vec<usize> = match gpu_homes {
            [] => (0..workers)
                .filter_map(|worker| nodes.keys().nth(worker * nodes.len() / workers))
                .copied()
                .collect(),
            homes => homes.iter().copied().cycle().take(workers).collect(),
        };
        let of_worker = |worker: usize| {
            let home = *homes.get(worker).ok_or("it may use no CPU of any NUMA node")?;
            let cpus = nodes.get(&home).ok_or_else(|| format!("it may use no CPU of NUMA node {home}"))?;
            let beside = |others: &[usize]| others.iter().filter(|other| **other == home).count();
            let (place, neighbours) = (beside(&homes[..worker]), beside(&homes));
            match binding {
                NumaBinding::Socket => {
                    let sockets =
                        self.groups(&self.allowed, |cpu| self.first(cpu, "topology/physical_package_id"))?;
                    Ok(sockets.into_iter().filter(|socket| !socket.is_disjoint(cpus)).flatten().collect())
                }
                NumaBinding::Exclusive => {
                    let cores = self.groups(cpus, |cpu| self.first(cpu, "topology/thread_siblings_list"))?;
                    let (share, extra) = (cores.len() / neighbours, cores.len() % neighbours);
                    if share == 0 {
                        return Err(format!(
                            "NUMA node {home} has {} core(s) for {neighbours} workers",
                            cores.len()
                        ));
                    }
                    let start = |place: usize| place * share + place.min(extra);
                    Ok(cores[start(place)..start(place + 1)].iter().flatten().copied().collect())
                }
                NumaBinding::CoreComplex => {
                    let mut complexes = self.groups(cpus, |cpu| self.first_of_last_cache(cpu))?;
                    complexes.sort_by_key(|complex| std::cmp::Reverse(complex.len()));
                    Ok(complexes.swap_remove(place % complexes.len()))
                }
                _ => Ok(cpus.clone()),
            }
        };
        (0..workers).map(of_worker).collect()
    }

    /// In the order of their keys.
    fn groups(&self, cpus: &Cpus, key: impl Fn(usize) -> Result<usize, String>) -> Result<Vec<Cpus>, String> {
        let mut groups = BTreeMap::<usize, Cpus>::new();
        for cpu in cpus {
            groups.entry(key(*cpu)?).or_default().insert(*cpu);
        }
        Ok(groups.into_values().collect())
    }

    fn first_of_last_cache(&self, cpu: usize) -> Result<usize, String> {
        let level = |index| Some((self.first(cpu, &format!("cache/index{index}/level")).ok()?, index));
        let (_, last) = (0..).map_while(level).max().unwrap_or_default();
        self.first(cpu, &format!("cache/index{last}/shared_cpu_list"))
    }

    fn first(&self, cpu: usize, file: &str) -> Result<usize, String> {
        Ok(self.list(&format!("cpu/cpu{cpu}/{file}"))?.first().copied().unwrap_or_default())
    }

    /// Such as `0-3,8`.
    fn list(&self, file: &str) -> Result<BTreeSet<usize>, String> {
        let path = self.root.join("sys/devices/system").join(file);
        let text =
            fs::read_to_string(&path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            Some(first.parse::<usize>().ok()?..=last.parse().ok()?)
        };
        Ok(text.trim().split(',').filter_map(range).flatten().take(CpuSet::count()).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One socket with NUMA nodes 0 and 1, and one with node 2. A node has 4 cores in 2 complexes, and CPU N + 12 is
    /// the second thread of CPU N.
    fn chosen(binding: &str, workers: usize, gpu_homes: &[usize], allowed: Cpus) -> Result<String, String> {
        let root = tempfile::tempdir().unwrap();
        let write = |file: String, text: String| {
            let path = root.path().join("sys/devices/system").join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text + "\n").unwrap();
        };
        let cores = |first: usize, count: usize| {
            format!("{first}-{},{}-{}", first + count - 1, first + 12, first + count + 11)
        };
        write("node/online".into(), "0-2".into());
        (0..3).for_each(|node| write(format!("node/node{node}/cpulist"), cores(node * 4, 4)));
        for (cpu, core) in (0..24).map(|cpu| (cpu, cpu % 12)) {
            write(format!("cpu/cpu{cpu}/topology/physical_package_id"), (core / 8).to_string());
            write(format!("cpu/cpu{cpu}/topology/thread_siblings_list"), cores(core, 1));
            for (index, level, shared) in [(0, 1, cores(core, 1)), (1, 3, cores(core / 2 * 2, 2))] {
                write(format!("cpu/cpu{cpu}/cache/index{index}/level"), level.to_string());
                write(format!("cpu/cpu{cpu}/cache/index{index}/shared_cpu_list"), shared);
            }
        }
        let sets =
            Hardware { root: root.path(), allowed }.choose(binding.parse().unwrap(), workers, gpu_homes)?;
        Ok(Vec::from_iter(sets.iter().map(|set| format!("{set:?}"))).join(" "))
    }

    #[test]
    fn each_binding_starts_from_the_numa_node_of_the_workers_gpu() {
        let first_threads = || Cpus::from_iter(0..12);
        for (binding, gpu_homes, expected) in [
            ("node", &[2, 0][..], "{8, 9, 10, 11} {0, 1, 2, 3}"),
            ("socket", &[1, 2], "{0, 1, 2, 3, 4, 5, 6, 7} {8, 9, 10, 11}"),
            ("exclusive", &[1, 1, 0, 1], "{4, 5} {6} {0, 1, 2, 3} {7}"),
            ("core-complex", &[1, 1, 1], "{4, 5} {6, 7} {4, 5}"),
        ] {
            assert_eq!(chosen(binding, gpu_homes.len(), gpu_homes, first_threads()).unwrap(), expected);
        }
    }

    #[test]
    fn without_gpus_workers_are_spread_and_a_core_is_never_split() {
        let allowed = Cpus::from([0, 1, 12, 13, 8, 9, 20]);
        assert_eq!(chosen("exclusive", 4, &[], allowed).unwrap(), "{0, 12} {1, 13} {8, 20} {9}");
    }

    #[test]
    fn what_cannot_be_bound_says_why() {
        let one_core = || Cpus::from([0, 12]);
        assert_eq!(
            chosen("exclusive", 2, &[], one_core()).unwrap_err(),
            "NUMA node 0 has 1 core(s) for 2 workers"
        );
        assert_eq!(chosen("node", 1, &[2], one_core()).unwrap_err(), "it may use no CPU of NUMA node 2");
    }
}
