//! What a node and its workers were using at one moment.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// An agent writes a sample about this often, however little has changed.
pub const LONGEST_GAP: Duration = Duration::from_secs(60);

/// CPU is in percent of one CPU, since the agent last looked. Memory is in MiB.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Usage {
    pub time: Timestamp,
    pub node: String,
    pub machine: NodeUsage,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub gpus: Vec<Gpu>,
    pub workers: Vec<WorkerUsage>,
}

/// The whole machine, with whatever else runs on it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeUsage {
    pub cpu: u32,
    pub cpus: u32,
    pub mib: u32,
    pub total_mib: u32,
}

/// A figure is missing where the device does not give it, as with MIG.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Gpu {
    pub index: u32,
    /// The percentage of time in which a kernel ran.
    pub busy: Option<u32>,
    pub mib: Option<u32>,
    pub total_mib: Option<u32>,
}

/// A worker with all its descendants.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct WorkerUsage {
    pub rank: u32,
    pub attempt: u32,
    pub cpu: u32,
    /// The sum of the resident sets, which counts shared pages more than once.
    pub mib: u32,
    /// The GPU on which it holds most memory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu_mib: Option<u32>,
    /// It has sent a heartbeat.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub beats: bool,
}

/// What the workers of one or more nodes use together.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
pub struct Total {
    pub cpu: u64,
    pub mib: u64,
    /// The mean over the GPUs.
    pub gpu_busy: Option<u64>,
    pub gpu_mib: Option<u64>,
}

impl Total {
    pub fn of<'a>(nodes: impl IntoIterator<Item = &'a Usage, IntoIter: Clone>) -> Self {
        let nodes = nodes.into_iter();
        let workers = || nodes.clone().flat_map(|node| &node.workers);
        let gpus = || nodes.clone().flat_map(|node| &node.gpus);
        let busy = || gpus().filter_map(|gpu| gpu.busy.map(u64::from));
        Self {
            cpu: workers().map(|worker| u64::from(worker.cpu)).sum(),
            mib: workers().map(|worker| u64::from(worker.mib)).sum(),
            gpu_busy: busy().sum::<u64>().checked_div(busy().count() as u64),
            gpu_mib: gpus().filter_map(|gpu| gpu.mib.map(u64::from)).reduce(|sum, mib| sum + mib),
        }
    }
}
