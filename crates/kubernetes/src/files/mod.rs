//! Keeps what workers write, since a pod's own files end with it.
//!
//! With an output claim, the output folder and the working folder are on the claim. With none, a [`sidecar`] keeps
//! the pod alive until a client [fetches](fetch) them. Kubernetes counts a pod's GPUs for as long as any of its
//! containers runs, so a sidecar that no client comes to gives its files to a [`holder`], a small pod, and exits.

pub(super) mod copy;
mod download;
pub(super) mod fetch;
pub(super) mod helper_pod;
pub mod holder;
mod image_folder;
mod links;
mod locations;
pub(super) mod pods;
pub mod sidecar;
pub(super) mod successor;
pub(crate) mod tree;
pub(super) mod work;

use std::path::Path;

use runyard_backend::{Folders, Request};
use runyard_core::cause::{Cause, CauseKind};
use runyard_core::{Invalid, Plan};
use runyard_record::{Home, Record};

use crate::api::names;
use crate::options::KubernetesOptions;

/// In an output folder that has come home, or a copy of one: what workers wrote to `../`.
const PARENT_FOLDER: &str = "parent-folder";
/// Starts the message of a [`loss`].
const LOSS: &str = "the files of the pod";

/// Whether a file beside the working folder is runyard's, or is that folder.
fn is_own(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    // The agent's lock on the snapshot's links holds nothing.
    let is_lock = name == "code.lock" && path.metadata().is_ok_and(|file| file.is_file() && file.len() == 0);
    name == "code" || name.starts_with(names::OWN_PREFIX) || is_lock
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Keeping {
    /// The job has said `output_dir: none`.
    Nothing,
    OnClaim,
    /// They go to the client's machine when the run ends.
    AtHome,
}

impl Keeping {
    pub fn of(plan: &Plan) -> Self {
        match (plan.keeps_files, has_claim(plan)) {
            (false, _) => Self::Nothing,
            (true, true) => Self::OnClaim,
            (true, false) => Self::AtHome,
        }
    }
}

pub(super) fn has_claim(plan: &Plan) -> bool {
    KubernetesOptions::of(&plan.options).output_claim.is_some()
}

/// Workers start in the image's own working folder.
fn is_in_place(plan: &Plan) -> bool {
    plan.placement.work_dir != names::CODE_DIR
}

pub(super) fn folders(plan: &Plan, record: &Record) -> Folders {
    match Keeping::of(plan) {
        Keeping::Nothing => Folders::on_nodes(plan),
        Keeping::OnClaim => Folders { work_dir: names::work_dir(&plan.run_id), ..Folders::on_nodes(plan) },
        Keeping::AtHome => {
            Folders { output_dir: Home::of(record).output_dir(&plan.run_id), work_dir: record.code_dir() }
        }
    }
}

/// An Executor's caller stays until the end, and makes again whatever a lost pod held.
fn needs_its_pods_files(plan: &Plan) -> bool {
    Keeping::of(plan) == Keeping::AtHome && !plan.tasks.as_ref().is_some_and(|tasks| tasks.takes_calls)
}

/// Whether each pod starts with all the files of the one that it replaces.
fn is_handed_on(plan: &Plan) -> bool {
    needs_its_pods_files(plan) && plan.nodes() == 1
}

/// Why the run cannot go on in another pod, if it cannot.
pub(super) fn why_pods_must_stay(plan: &Plan) -> Option<String> {
    (needs_its_pods_files(plan) && plan.nodes() > 1).then(|| {
        format!(
            "the run's pods share no folder, so most would not find the checkpoint; `runyard resume {}` sends it to \
             all of them, and a run with `-o output_claim=NAME` goes on by itself",
            plan.run_id
        )
    })
}

/// The cause of a run that ends because of what became of one pod's files.
fn loss(pod: &str, what: &str) -> Cause {
    let message = format!(
        "{LOSS} {pod} {what}; keep them on a claim with `-o output_claim=NAME`, or say that none need be \
         kept with `--output-dir none`"
    );
    Cause::new(CauseKind::NodeLost, message)
}

/// Such a cause says more than the cluster can.
pub(super) fn is_loss(cause: &Cause) -> bool {
    cause.message.starts_with(LOSS)
}

/// Refuses a run that could lose its files.
pub(super) fn check(Request { plan, foreground, .. }: &Request<'_>) -> Result<(), Invalid> {
    if !needs_its_pods_files(plan) {
        return Ok(());
    }
    let danger = if plan.nodes() > 1 && plan.tasks.is_some() {
        "its tasks go on when one of its pods is lost, without the files that were in that pod"
    } else if plan.nodes() > 1 && plan.may_lose_a_node() {
        "its pods share no folder, so after a restart most would not find the checkpoint"
    } else if plan.recovery.allocation_time.is_some() {
        "each allocation has new pods, which would not find the last one's checkpoint"
    } else if !foreground {
        "it is detached, so no command would be there to fetch them from its pods"
    } else {
        return Ok(());
    };
    Err(Invalid::new(format!("with no output claim, this run could lose the files that it writes: {danger}"))
        .help(
            "keep them on a PersistentVolumeClaim with `-o output_claim=NAME`, or say that none need be kept with \
             `--output-dir none` (in a job file or in Python, `output_dir` is \"none\")",
        ))
}

/// Where files go, for the user who submits.
pub(super) fn notice(plan: &Plan) -> &'static str {
    match (Keeping::of(plan), has_claim(plan)) {
        (Keeping::AtHome, _) => "the files that workers write are copied to this machine when the run ends",
        (Keeping::OnClaim, _) => "the files that workers write are kept on the output claim",
        (Keeping::Nothing, true) => "of the files that workers write, only RUNYARD_OUTPUT_DIR is kept",
        (Keeping::Nothing, false) => "files outside the job's own volumes end with their pods",
    }
}
