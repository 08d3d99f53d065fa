//! The runtimes that come with runyard.

use super::{Bootstrap, ERROR_FILE_VARIABLE, Runtime};
use crate::job::Env;

/// A name, what it depends on, a summary, and what builds it.
type BuiltIn = (&'static str, &'static [&'static str], &'static str, fn() -> Runtime);

pub(super) const ALL: [BuiltIn; 10] = [
    ("plain", &[], "The RUNYARD_ variables alone", Runtime::default),
    ("torch", &[], "Every variable that torchrun sets", torch),
    ("torchrun", &[], "For a command that calls torchrun itself", torchrun),
    ("deepspeed", &["torch"], "What DeepSpeed's launcher adds", deepspeed),
    ("jax", &[], "For jax.distributed.initialize", jax),
    ("tensorflow", &[], "TF_CONFIG, for multi-worker strategies", tensorflow),
    ("dmlc", &[], "XGBoost's variables, for a program that starts the tracker", dmlc),
    ("xgboost", &["dmlc"], "XGBoost's tracker, on the first node", xgboost),
    ("mpi", &[], "Each worker is a rank of Open MPI, with no sshd", mpi),
    ("mpirun", &[], "For a command that calls mpirun itself", mpirun),
];

/// These describe the agents, which are Slurm's tasks. The agent gives each worker its own, but for those of MPI.
const SLURM_TASK: [&str; 13] = [
    // Pyxis and enroot make these of Slurm's.
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "SLURM_PROCID",
    "SLURM_LOCALID",
    "SLURM_GTIDS",
    "SLURM_NTASKS",
    "SLURM_NPROCS",
    "SLURM_NTASKS_PER_NODE",
    "SLURM_TASKS_PER_NODE",
    "SLURM_STEP_NUM_TASKS",
    "SLURM_STEP_TASKS_PER_NODE",
    "SLURM_TASK_PID",
];

fn pairs<const N: usize>(pairs: [(&str, &str); N]) -> Env {
    pairs.into_iter().map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
}

fn framework() -> Runtime {
    Runtime { hidden: SLURM_TASK.map(String::from).into(), ..Runtime::default() }
}

fn torch() -> Runtime {
    Runtime {
        fixed: pairs([
            ("RANK", "{rank}"),
            ("WORLD_SIZE", "{world_size}"),
            ("LOCAL_RANK", "{local_rank}"),
            ("LOCAL_WORLD_SIZE", "{procs}"),
            ("GROUP_RANK", "{node_rank}"),
            ("GROUP_WORLD_SIZE", "{nodes}"),
            ("ROLE_NAME", "{role}"),
            ("ROLE_RANK", "{rank}"),
            ("ROLE_WORLD_SIZE", "{world_size}"),
            ("MASTER_ADDR", "{master_addr}"),
            ("MASTER_PORT", "{master_port}"),
            ("TORCHELASTIC_RUN_ID", "{run_id}"),
            ("TORCHELASTIC_RESTART_COUNT", "{restarts}"),
            ("TORCHELASTIC_MAX_RESTARTS", "{max_restarts}"),
            // Rank 0 hosts a new store each attempt. With True, every rank would wait for the agent's.
            ("TORCHELASTIC_USE_AGENT_STORE", "False"),
        ]),
        defaults: pairs([
            ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"),
            ("TORCHELASTIC_SIGNALS_TO_HANDLE", "SIGTERM,SIGINT,SIGHUP,SIGQUIT"),
        ]),
        crowded_defaults: pairs([("OMP_NUM_THREADS", "1")]),
        scratch_files: vec![ERROR_FILE_VARIABLE.to_owned()],
        ..framework()
    }
}

fn torchrun() -> Runtime {
    Runtime {
        fixed: pairs([
            ("PET_NNODES", "{nodes}"),
            ("PET_NPROC_PER_NODE", "{procs}"),
            ("PET_NODE_RANK", "{node_rank}"),
            ("PET_MASTER_ADDR", "{master_addr}"),
            ("PET_MASTER_PORT", "{master_port}"),
        ]),
        starts_processes: true,
        ..framework()
    }
}

fn deepspeed() -> Runtime {
    Runtime {
        fixed: pairs([("CROSS_RANK", "{node_rank}"), ("CROSS_SIZE", "{nodes}"), ("LOCAL_SIZE", "{procs}")]),
        ..Runtime::default()
    }
}

fn jax() -> Runtime {
    Runtime {
        fixed: pairs([
            ("JAX_COORDINATOR_ADDRESS", "{master_endpoint}"),
            ("JAX_NUM_PROCESSES", "{world_size}"),
            ("JAX_PROCESS_ID", "{rank}"),
        ]),
        // JAX itself reads only the first of those. `python/startup` passes it the others.
        defaults: pairs([("RUNYARD_ADAPT_JAX", "1")]),
        // Each process would take most of the memory of every GPU.
        crowded_defaults: pairs([("JAX_LOCAL_DEVICE_IDS", "{local_rank}")]),
        ..framework()
    }
}

fn tensorflow() -> Runtime {
    Runtime { bootstrap: Some(Bootstrap::Tensorflow), ..framework() }
}

fn dmlc() -> Runtime {
    Runtime {
        fixed: pairs([
            ("DMLC_TRACKER_URI", "{master_addr}"),
            ("DMLC_TRACKER_PORT", "{master_port}"),
            ("DMLC_TASK_ID", "{rank}"),
            ("DMLC_NUM_WORKER", "{world_size}"),
        ]),
        ..framework()
    }
}

fn xgboost() -> Runtime {
    Runtime { bootstrap: Some(Bootstrap::Tracker), ..Runtime::default() }
}

fn mpi() -> Runtime {
    Runtime { bootstrap: Some(Bootstrap::Mpi), ..framework() }
}

fn mpirun() -> Runtime {
    Runtime { bootstrap: Some(Bootstrap::Mpirun), starts_processes: true, ..framework() }
}
