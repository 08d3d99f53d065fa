//! How a framework's processes find each other.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::Invalid;
use crate::job::Env;

/// Names the path to which a worker appends its metrics.
pub const METRICS_VARIABLE: &str = "RUNYARD_METRICS";
/// Names the file that a worker touches as a sign of progress.
pub const HEARTBEAT_VARIABLE: &str = "RUNYARD_HEARTBEAT";
/// Names the file to which a worker's Python writes its stack when asked.
pub const STACKS_VARIABLE: &str = "RUNYARD_STACKS";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Runtime {
    /// Every variable that torchrun sets.
    Torch,
    /// The `RUNYARD_` variables alone.
    Plain,
}

/// Where one worker stands in its role, in one attempt.
#[derive(Debug, Clone)]
pub struct Position<'a> {
    pub run_id: &'a str,
    pub role: &'a str,
    /// Counted within the role, like everything here.
    pub rank: u32,
    pub world_size: u32,
    pub local_rank: u32,
    pub local_world_size: u32,
    pub node_rank: u32,
    pub nodes: u32,
    pub master_address: IpAddr,
    pub master_port: u16,
    pub restarts: u32,
    pub max_restarts: u32,
}

impl Runtime {
    pub fn named(name: &str) -> Result<Self, Invalid> {
        match name.to_lowercase().as_str() {
            "torch" => Ok(Self::Torch),
            "plain" => Ok(Self::Plain),
            _ => Err(Invalid::unknown("runtime", name, ["torch", "plain"])),
        }
    }

    /// Variables that replace any of the same name.
    pub fn variables(self, at: &Position<'_>) -> Env {
        match self {
            Self::Plain => Env::new(),
            Self::Torch => env([
                ("RANK", &at.rank),
                ("WORLD_SIZE", &at.world_size),
                ("LOCAL_RANK", &at.local_rank),
                ("LOCAL_WORLD_SIZE", &at.local_world_size),
                ("GROUP_RANK", &at.node_rank),
                ("GROUP_WORLD_SIZE", &at.nodes),
                ("ROLE_NAME", &at.role),
                ("ROLE_RANK", &at.rank),
                ("ROLE_WORLD_SIZE", &at.world_size),
                ("MASTER_ADDR", &at.master_address),
                ("MASTER_PORT", &at.master_port),
                ("TORCHELASTIC_RUN_ID", &at.run_id),
                ("TORCHELASTIC_RESTART_COUNT", &at.restarts),
                ("TORCHELASTIC_MAX_RESTARTS", &at.max_restarts),
                // Rank 0 hosts a new store each attempt. With True, every rank would wait for the agent's.
                ("TORCHELASTIC_USE_AGENT_STORE", &"False"),
            ]),
        }
    }

    /// Whether a job's own value for this variable gives way to runyard's.
    pub fn decides(self, name: &str) -> bool {
        let anywhere = Position {
            run_id: "",
            role: "",
            rank: 0,
            world_size: 1,
            local_rank: 0,
            local_world_size: 1,
            node_rank: 0,
            nodes: 1,
            master_address: [0; 4].into(),
            master_port: 0,
            restarts: 0,
            max_restarts: 0,
        };
        let own = ["RUN_ID", "ROLE", "RANK", "ATTEMPT", "OUTPUT_DIR", "METRICS"];
        name.strip_prefix("RUNYARD_").is_some_and(|name| own.contains(&name))
            || self.scratch_files().contains(&name)
            || self.variables(&anywhere).contains_key(name)
    }

    /// Variables that are set only where the user has not set them.
    pub fn defaults(self, local_world_size: u32) -> Env {
        // Python holds back what it writes to a pipe, and a killed worker would take it to the grave.
        let mut defaults = env([("PYTHONUNBUFFERED", &1)]);
        if self == Self::Torch {
            defaults.extend(env([
                ("TORCH_NCCL_ASYNC_ERROR_HANDLING", &1),
                ("TORCHELASTIC_SIGNALS_TO_HANDLE", &"SIGTERM,SIGINT,SIGHUP,SIGQUIT"),
            ]));
            if local_world_size > 1 {
                defaults.extend(env([("OMP_NUM_THREADS", &1)]));
            }
        }
        defaults
    }

    /// Variables that each name a file of the worker's own, in the node's scratch folder.
    pub fn scratch_files(self) -> &'static [&'static str] {
        match self {
            Self::Plain => &[HEARTBEAT_VARIABLE, STACKS_VARIABLE],
            Self::Torch => &[HEARTBEAT_VARIABLE, STACKS_VARIABLE, "TORCHELASTIC_ERROR_FILE"],
        }
    }
}

pub fn env<const N: usize>(pairs: [(&str, &dyn ToString); N]) -> Env {
    pairs.into_iter().map(|(name, value)| (name.to_owned(), value.to_string())).collect()
}
