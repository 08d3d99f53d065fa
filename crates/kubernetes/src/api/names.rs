//! What objects, labels and a pod's folders are called.

use std::path::{Path, PathBuf};

use runyard_core::Plan;

pub const KUEUE_QUEUE: &str = "kueue.x-k8s.io/queue-name";
pub const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
pub const RUN: &str = "runyard/run";
/// The launch's tag, on all that belongs to one launch.
pub const TAG: &str = "runyard/tag";
/// What an object is for, where its kind does not say.
pub const PART: &str = "runyard/part";
pub const BUNDLE: &str = "runyard/bundle";
/// The number of a Job's first node.
pub const FIRST_NODE: &str = "runyard/first-node";

pub const CONTAINER: &str = "main";
/// An annotation that names the agent's container, where that is not [`CONTAINER`].
pub const RENAMED: &str = "runyard/container";

/// Workers reach it as `../`.
pub const ROOT_DIR: &str = "/runyard";
/// Starts the names of runyard's own files beside a working folder, so that workers can use any ordinary name there.
pub const OWN_PREFIX: &str = ".runyard-";
pub const BIN_DIR: &str = "/runyard/.runyard-bin";
pub const CALL_FILE: &str = "/runyard/.runyard-call.zip";
pub const CODE_DIR: &str = "/runyard/code";
pub const HOME_DIR: &str = "/runyard/.runyard-home";
/// Holds the plan, the run's secret, and the pieces of the binary and the code.
pub const INPUT_DIR: &str = "/runyard/.runyard-input";
/// Where the output claim is mounted.
pub const CLAIM_DIR: &str = "/runyard/output";

/// Holds the pod's own name.
pub const POD_VARIABLE: &str = "RUNYARD_POD";

pub const PLAN_KEY: &str = "plan.json";
pub const SECRET_KEY: &str = "secret";
pub const WEBHOOK_KEY: &str = "notify";

pub fn output_dir(run_id: &str) -> String {
    format!("{CLAIM_DIR}/{run_id}")
}

/// Holds copies of the pods' logs, on the output claim.
pub fn logs_dir(run_id: &str) -> String {
    format!("{CLAIM_DIR}/.logs/{run_id}")
}

/// Holds the working folder, and what tells the code in it from the workers' files, on the output claim.
pub fn work_root(run_id: &str) -> String {
    format!("{CLAIM_DIR}/.work/{run_id}")
}

pub fn work_dir(run_id: &str) -> PathBuf {
    Path::new(&work_root(run_id)).join("code")
}

/// Starts the names of the files about one node's pods, which end in the pod's name.
pub fn log_prefix(launch: u32, node: u32) -> String {
    format!("launch{launch}.node{node}.")
}

pub fn log_copy(run_id: &str, launch: u32, node: u32, pod: &str) -> String {
    format!("{}/{}{pod}", logs_dir(run_id), log_prefix(launch, node))
}

/// The name of most of a launch's objects. A run's id is a DNS label, with room for what is added here.
pub fn launch(run_id: &str, number: u32) -> String {
    if number == 0 { run_id.to_owned() } else { format!("{run_id}-r{number}") }
}

/// The Secret that holds the plan.
pub fn plan(launch: &str) -> String {
    format!("{launch}-plan")
}

/// The ConfigMap that keeps the outcome when all else has expired.
pub fn outcome(launch: &str) -> String {
    format!("{launch}-end")
}

/// The Job whose pod holds files until a client fetches them.
pub fn holder(launch: &str) -> String {
    format!("{launch}-files")
}

/// The Job of the role at that place in the plan.
pub fn job(launch: &str, role: usize) -> String {
    if role == 0 { launch.to_owned() } else { format!("{launch}-role{role}") }
}

/// Where one of the run's nodes is among the Jobs.
pub struct NodeSlot {
    pub node: u32,
    pub job: String,
    pub index: u32,
}

impl NodeSlot {
    pub fn all(launch: &str, plan: &Plan) -> Vec<Self> {
        let mut slots = Vec::new();
        for (role, (_, nodes)) in plan.node_ranges().enumerate() {
            slots.extend(nodes.zip(0..).map(|(node, index)| Self { node, job: job(launch, role), index }));
        }
        slots
    }

    /// The pod's host name, which is what its agent calls the node.
    pub fn host(&self) -> String {
        format!("{}-{}", self.job, self.index)
    }
}
