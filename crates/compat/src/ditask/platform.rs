//! Finds out, from a platform's variables, which of its tasks this command is and where the others are.

use std::iter::repeat_n;

use itertools::Itertools;
use runyard_core::{Invalid, limits};

use super::flags::choice;

const HOST_NAME_BYTES: usize = 255;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Platform {
    Slurm,
    Kubernetes,
}

/// This command's place among those that a platform has started.
#[derive(Debug, Clone, PartialEq)]
pub struct PlatformPosition {
    pub(super) task: usize,
    /// Of each task.
    pub(super) hosts: Vec<String>,
    /// The same for all of them, and for no other job.
    pub job: String,
}

impl Platform {
    pub fn named(name: &str) -> Result<Self, Invalid> {
        let is_slurm = choice("platform", Some(name), &["slurm", "k8s"])? == "slurm";
        Ok(if is_slurm { Self::Slurm } else { Self::Kubernetes })
    }

    pub fn position(self, variable: impl Fn(&str) -> Option<String>) -> Result<PlatformPosition, Invalid> {
        let help = match self {
            Self::Slurm => "start this command with srun, or add `-b slurm` to have it start all nodes",
            Self::Kubernetes => {
                "run this command in a DIJob's pod, or add `-b kubernetes` to have it start all nodes"
            }
        };
        let text =
            |name: &str| variable(name).ok_or_else(|| Invalid::new(format!("{name} is not set")).help(help));
        let unreadable = |name: &str| Invalid::new(format!("cannot make sense of {name}")).help(help);
        let number = |name: &str| text(name)?.trim().parse::<usize>().map_err(|_| unreadable(name));

        let (rank, position) = if self == Self::Kubernetes {
            let (task, job) = (number("DI_RANK")?, text("DI_NODES")?);
            let hosts = job.split(',').map(|host| host.trim().to_owned()).collect();
            ("DI_RANK", PlatformPosition { task, hosts, job })
        } else {
            let (task, tasks) = (number("SLURM_PROCID")?, number("SLURM_NTASKS")?);
            let nodes = expand_hosts(&text("SLURM_NODELIST")?).ok_or_else(|| unreadable("SLURM_NODELIST"))?;
            let counts = match variable("SLURM_TASKS_PER_NODE") {
                Some(counts) => expand_counts(&counts).ok_or_else(|| unreadable("SLURM_TASKS_PER_NODE"))?,
                None => vec![number("SLURM_NTASKS_PER_NODE")?; nodes.len()],
            };
            let hosts = nodes.into_iter().zip(counts).flat_map(|(node, count)| repeat_n(node, count));
            let hosts = Vec::from_iter(hosts.take(tasks.min(limits::WORKERS as usize)));
            if let (Some(expected), Some(actual)) = (hosts.get(task), variable("SLURMD_NODENAME"))
                && *expected != actual
            {
                return Err(Invalid::new(format!(
                    "task {task} is on {actual}, where the others expect {expected}"
                ))
                .help("give srun all of the job's nodes, and --distribution=block"));
            }
            let job =
                ["SLURM_JOB_ID", "SLURM_STEP_ID"].map(|name| variable(name).unwrap_or_default()).join(".");
            ("SLURM_PROCID", PlatformPosition { task, hosts, job })
        };
        if position.task >= position.hosts.len() {
            let (task, count) = (position.task, position.hosts.len());
            return Err(
                Invalid::new(format!("{rank} is {task}, but there are only {count} task(s)")).help(help)
            );
        }
        Ok(position)
    }
}

/// Slurm's `gpu[08-10,12],rack[1-2]-n[1-4]`.
fn expand_hosts(mut list: &str) -> Option<Vec<String>> {
    let (mut hosts, mut starts) = (Vec::new(), vec![String::new()]);
    loop {
        let (plain, rest) = list.split_at(list.find(['[', ',']).unwrap_or(list.len()));
        if starts.first()?.len() + plain.len() > HOST_NAME_BYTES {
            return None;
        }
        starts.iter_mut().for_each(|start| start.push_str(plain));
        let Some(rest) = rest.strip_prefix('[') else {
            hosts.extend(std::mem::replace(&mut starts, vec![String::new()]));
            match rest.strip_prefix(',') {
                Some(rest) => list = rest,
                None => return Some(hosts),
            }
            continue;
        };
        let (ranges, rest) = rest.split_once(']')?;
        let mut numbers = Vec::new();
        for range in ranges.split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let (width, range) = (first.len(), first.parse::<u32>().ok()?..=last.parse().ok()?);
            let count = hosts.len() + starts.len() * (numbers.len() + range.size_hint().0);
            if count > limits::WORKERS as usize || width > HOST_NAME_BYTES {
                return None;
            }
            numbers.extend(range.map(|number| format!("{number:0width$}")));
        }
        starts =
            starts.iter().cartesian_product(&numbers).map(|(start, end)| format!("{start}{end}")).collect();
        list = rest;
    }
}

/// Slurm's `2(x3),1`.
fn expand_counts(list: &str) -> Option<Vec<usize>> {
    let mut counts = Vec::new();
    for item in list.split(',') {
        let (count, times) = item.trim_end_matches(')').split_once("(x").unwrap_or((item, "1"));
        counts.extend(repeat_n(count.parse::<usize>().ok()?, times.parse::<u16>().ok()?.into()));
        counts.truncate(limits::WORKERS as usize);
    }
    Some(counts)
}
