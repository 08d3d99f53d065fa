//! Gives each task's workers their ids, ports and attachments, as DI-engine 0.5.3 does.

use std::hash::Hash;
use std::ops::Range;

use itertools::Itertools;
use runyard_core::{At, Invalid, limits};

use super::flags::{FlagValue, Flags};
use super::{Ditask, LaunchScope, Platform};

const PORT: u16 = 50_515;
const SLURM_PORT: u16 = 15_151;

/// Workers are numbered through all tasks.
#[derive(Debug, Clone, PartialEq)]
pub(super) enum AttachTarget {
    Workers(Range<usize>),
    Address(String),
}

#[derive(Debug)]
pub(super) struct DitaskTask {
    /// Its own, from the spec.
    pub flags: Flags,
    pub ids: Vec<i64>,
    /// None where nothing needs it to listen.
    pub ports: Option<Vec<u16>>,
    /// Where others reach it, if that is known before it starts.
    pub host: Option<String>,
}

impl Ditask {
    pub(super) fn tasks(&self) -> Result<Vec<DitaskTask>, Invalid> {
        let count = match &self.scope {
            LaunchScope::Task(position) => position.hosts.len(),
            LaunchScope::All { nodes, .. } => {
                nodes.map(|nodes| nodes as usize).or(self.spec_length()).unwrap_or(1)
            }
        };
        if let Some(given) =
            self.spec_length().filter(|given| *given < count || (*given > count && self.starts_all()))
        {
            return Err(Invalid::new(format!("the spec has {given} task(s), and {count} are being started"))
                .help("give it one task for each")
                .at("tasks"));
        }
        if count * self.procs() > limits::WORKERS as usize {
            let (workers, limit) = (count * self.procs(), limits::WORKERS);
            return Err(Invalid::new(format!("{workers} workers pass the limit of {limit} in a run"))
                .help("use fewer nodes, or fewer parallel workers"));
        }
        let tasks: Vec<DitaskTask> =
            (0..count).map(|task| self.task(task, count)).collect::<Result<_, _>>()?;
        // Under k8s, ditask gives every task the flag's ids.
        if self.starts_all() || self.flags.node_ids.is_none() {
            ensure_distinct("node id", "--node-ids", tasks.iter().flat_map(|task| &task.ids))?;
        }
        if matches!(self.scope, LaunchScope::All { is_remote: false, .. }) {
            let ports = tasks.iter().flat_map(|task| task.ports.iter().flatten());
            ensure_distinct("port", "--ports", ports.filter(|port| **port != 0))?;
        }
        Ok(tasks)
    }

    fn spec_length(&self) -> Option<usize> {
        self.spec.as_ref().map(|spec| spec.tasks.len())
    }

    fn task(&self, task: usize, count: usize) -> Result<DitaskTask, Invalid> {
        let own = self.spec.as_ref().map(|spec| spec.tasks[task].clone()).unwrap_or_default();
        let (procs, is_slurm) = (self.procs(), self.platform == Some(Platform::Slurm));
        let in_spec = |key| move |invalid: Invalid| invalid.at(key).at(&task.to_string()).at("tasks");
        // This task's share of numbers that are meant for that many tasks.
        let share = |place: usize, of: usize| (place * procs..(place + 1) * procs, of * procs);

        let ids = match (&own.node_ids, &self.flags.node_ids, &self.scope) {
            (Some(ids), ..) => ids_from(ids, share(0, 1)).map_err(in_spec("node_ids"))?,
            (None, Some(ids), LaunchScope::All { .. }) => ids_from(ids, share(task, count))?,
            (None, Some(ids), LaunchScope::Task(_)) if !is_slurm => ids_from(ids, share(0, 1))?,
            _ => share(task, count).0.map(|id| id as i64).collect(),
        };
        let default = FlagValue(if is_slurm { SLURM_PORT } else { PORT }.to_string());
        let flagged = self.flags.ports.as_ref().unwrap_or(&default);
        let ports = match (&own.ports, &self.scope) {
            _ if !self.uses_ports(&own)? => None,
            (Some(ports), _) => Some(ports_from(ports, share(0, 1)).map_err(in_spec("ports"))?),
            // Only other commands need a port, and runs that share a node would fight for the default.
            (None, LaunchScope::All { is_remote: true, .. }) if self.flags.ports.is_none() => None,
            (None, LaunchScope::All { is_remote: false, .. }) => {
                Some(ports_from(flagged, share(task, count))?)
            }
            (None, LaunchScope::Task(position)) if is_slurm => {
                let beside =
                    |hosts: &[String]| hosts.iter().filter(|host| **host == position.hosts[task]).count();
                Some(ports_from(flagged, share(beside(&position.hosts[..task]), beside(&position.hosts)))?)
            }
            _ => Some(ports_from(flagged, share(0, 1))?),
        };
        let derived = match &self.scope {
            LaunchScope::Task(position) => Some(position.hosts[task].clone()),
            LaunchScope::All { .. } => None,
        };
        Ok(DitaskTask { host: own.address.clone().or(derived), flags: own, ids, ports })
    }

    /// What all workers of one task attach to, outside it.
    pub(super) fn targets(&self, tasks: &[DitaskTask], task: usize) -> Result<Vec<AttachTarget>, Invalid> {
        let parse = |list: &FlagValue| {
            list.items().map(|item| self.target(tasks, item)).collect::<Result<Vec<_>, _>>()
        };
        let flagged = self.flags.attach_to.as_ref().map(parse).transpose()?;
        let own = tasks[task].flags.attach_to.as_ref().map(parse).transpose();
        let own = own.at("attach_to").at(&task.to_string()).at("tasks")?;
        let own = own.unwrap_or_else(|| self.earlier(0, task, self.procs()).into_iter().collect());
        Ok(match (flagged, &self.scope) {
            (Some(flagged), LaunchScope::All { .. }) => [own, flagged].concat(),
            (Some(flagged), _) if self.platform == Some(Platform::Kubernetes) => flagged,
            _ => own,
        })
    }

    /// Those that the topology attaches one of a row of groups to. Each group has `size` workers.
    pub(super) fn earlier(&self, first: usize, place: usize, size: usize) -> Option<AttachTarget> {
        let groups = match self.flags.topology.as_deref() {
            Some("mesh") => place,
            Some("star") => place.min(1),
            _ => 0,
        };
        (groups > 0).then(|| AttachTarget::Workers(first..first + groups * size))
    }

    fn target(&self, tasks: &[DitaskTask], text: &str) -> Result<AttachTarget, Invalid> {
        let worker = |found: usize| AttachTarget::Workers(found..found + 1);
        if let Some(id) = text.strip_prefix("$node.") {
            let ids = || tasks.iter().flat_map(|task| &task.ids);
            return ids().position(|known| known.to_string() == id).map(worker).ok_or_else(|| {
                let known = Vec::from_iter(ids().take(16).map(i64::to_string)).join(", ");
                Invalid::new(format!("no worker has the node id of `{text}`"))
                    .help(format!("the first are {known}"))
            });
        }
        let has_port = |rest: &str| {
            rest.rsplit_once(':').is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok())
        };
        if !text.strip_prefix("tcp://").is_some_and(has_port)
            && text.strip_prefix("ipc://").is_none_or(str::is_empty)
        {
            return Err(Invalid::new(format!("cannot attach to `{text}`"))
                .help("write tcp://HOST:PORT or ipc://PATH, or in a spec $node.ID"));
        }
        let is_theirs = |worker: &usize| self.address_of(tasks, *worker).as_deref() == Some(text);
        Ok((0..tasks.len() * self.procs())
            .find(is_theirs)
            .map_or(AttachTarget::Address(text.to_owned()), worker))
    }

    pub(super) fn address_of(&self, tasks: &[DitaskTask], worker: usize) -> Option<String> {
        let task = &tasks[worker / self.procs()];
        Some(tcp(task.host.as_ref()?, task.ports.as_ref()?[worker % self.procs()]))
    }
}

pub(super) fn authority(host: &str, port: u16) -> String {
    if host.contains(':') && !host.starts_with('[') {
        format!("[{host}]:{port}")
    } else {
        format!("{host}:{port}")
    }
}

pub(super) fn tcp(host: &str, port: u16) -> String {
    format!("tcp://{}", authority(host, port))
}

/// One number is counted up from. A list has one for each of `total` workers.
fn pick(numbers: &[i64], (places, total): (Range<usize>, usize), what: &str) -> Result<Vec<i64>, Invalid> {
    match numbers {
        [first] => Ok(places.map(|place| first.saturating_add(place as i64)).collect()),
        _ if numbers.len() >= total => Ok(numbers[places].to_vec()),
        _ => Err(Invalid::new(format!("{} {what} are too few for {total} workers", numbers.len()))
            .help("give one for each worker, or one to count up from")),
    }
}

fn ids_from(list: &FlagValue, share: (Range<usize>, usize)) -> Result<Vec<i64>, Invalid> {
    pick(&list.numbers("a node id")?, share, "node ids")
}

fn ports_from(list: &FlagValue, share: (Range<usize>, usize)) -> Result<Vec<u16>, Invalid> {
    let numbers = Vec::from_iter(list.numbers::<u16>("a port")?.into_iter().map(i64::from));
    if numbers == [0] {
        return Ok(vec![0; share.0.len()]);
    }
    let too_high =
        |port| Invalid::new(format!("counting up reaches port {port}")).help("start from a lower one");
    pick(&numbers, share, "ports")?
        .into_iter()
        .map(|port| port.try_into().map_err(|_| too_high(port)))
        .collect()
}

fn ensure_distinct<T: Copy + Eq + Hash + std::fmt::Display>(
    what: &str,
    flag: &str,
    values: impl Iterator<Item = T>,
) -> Result<(), Invalid> {
    values.duplicates().next().map_or(Ok(()), |twice| {
        Err(Invalid::new(format!("two workers would have {what} {twice}"))
            .help(format!("change {flag} or the spec; each task takes one for each of its workers")))
    })
}
