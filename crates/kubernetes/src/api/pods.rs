//! What a pod's status says, or its Job's.

use std::collections::BTreeMap;

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{ContainerState, ContainerStateTerminated, Pod, PodCondition};
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;

use super::names;

const INDEX: &str = "batch.kubernetes.io/job-completion-index";
const FAILURES: &str = "batch.kubernetes.io/job-index-failure-count";
/// A pod that is still there this long after its grace ended is on a machine that no longer answers.
const OVERDUE: SignedDuration = SignedDuration::from_secs(30);

/// The pod's place among the run's nodes.
pub fn node(pod: &Pod) -> Option<u32> {
    let first: u32 = pod.labels().get(names::FIRST_NODE)?.parse().ok()?;
    first.checked_add(pod.annotations().get(INDEX)?.parse().ok()?)
}

/// Each node's newest pod, and the pods that those have replaced, the newest first.
pub fn by_node(mut pods: Vec<Pod>) -> (BTreeMap<u32, Pod>, Vec<Pod>) {
    pods.sort_by_key(|pod| (pod.creation_timestamp(), predecessors(pod)));
    let mut newest = BTreeMap::new();
    let mut replaced: Vec<Pod> = pods.into_iter().filter_map(|pod| newest.insert(node(&pod)?, pod)).collect();
    replaced.reverse();
    (newest, replaced)
}

/// How many pods of its node have failed before it.
pub fn predecessors(pod: &Pod) -> usize {
    pod.annotations().get(FAILURES).and_then(|count| count.parse().ok()).unwrap_or(0)
}

pub fn host(pod: &Pod) -> String {
    pod.spec.as_ref().and_then(|spec| spec.hostname.clone()).unwrap_or_else(|| pod.name_any())
}

pub fn condition<'a>(pod: &'a Pod, kind: &str, status: &str) -> Option<&'a PodCondition> {
    let conditions = pod.status.as_ref()?.conditions.as_ref()?;
    conditions.iter().find(|condition| condition.type_ == kind && condition.status == status)
}

/// The name of the agent's container.
pub fn container(pod: &Pod) -> &str {
    pod.annotations().get(names::RENAMED).map_or(names::CONTAINER, String::as_str)
}

fn main_state(pod: &Pod) -> Option<&ContainerState> {
    let containers = pod.status.as_ref()?.container_statuses.as_ref()?;
    containers.iter().find(|status| status.name == container(pod))?.state.as_ref()
}

/// Those of the init containers, and then the agent's.
fn states(pod: &Pod) -> impl Iterator<Item = &ContainerState> {
    let first = pod.status.iter().flat_map(|status| status.init_container_statuses.iter().flatten());
    first.filter_map(|container| container.state.as_ref()).chain(main_state(pod))
}

pub fn is_running(pod: &Pod) -> bool {
    main_state(pod).is_some_and(|state| state.running.is_some())
}

/// Whether it has a log.
pub fn has_started(pod: &Pod) -> bool {
    is_running(pod) || main_state(pod).is_some_and(|state| state.terminated.is_some())
}

/// It has a machine and nothing to wait for, so it may be running already, ahead of its status.
pub fn is_about_to_start(pod: &Pod) -> bool {
    pod.spec.as_ref().is_some_and(|spec| spec.node_name.is_some())
        && waiting_reason(pod).is_none()
        && is_intact(pod)
}

/// How an init container failed, or else how the agent ended.
pub fn termination(pod: &Pod) -> Option<&ContainerStateTerminated> {
    let failed = states(pod).filter_map(|state| state.terminated.as_ref()).find(|end| end.exit_code != 0);
    failed.filter(|_| !is_running(pod)).or(main_state(pod).and_then(|state| state.terminated.as_ref()))
}

pub fn has_ended(pod: &Pod, now: Timestamp) -> bool {
    is_over(pod)
        || main_state(pod).is_some_and(|state| state.terminated.is_some())
        || pod.metadata.deletion_timestamp.as_ref().is_some_and(|due| now.duration_since(due.0) > OVERDUE)
}

/// All its containers have ended, and its own volumes with them.
pub fn is_over(pod: &Pod) -> bool {
    matches!(pod.status.as_ref().and_then(|status| status.phase.as_deref()), Some("Succeeded" | "Failed"))
}

/// When a machine goes silent, the cluster takes back its pods' readiness, and leaves their containers as they were.
pub fn is_reachable(pod: &Pod) -> bool {
    condition(pod, "Ready", "False").is_none() || condition(pod, "ContainersReady", "True").is_none()
}

/// What keeps a pod from starting, in the cluster's words.
pub struct WaitingReason {
    pub reason: String,
    pub message: String,
}

impl std::fmt::Display for WaitingReason {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}: {}", self.reason, self.message)
    }
}

pub fn waiting_reason(pod: &Pod) -> Option<WaitingReason> {
    let unscheduled =
        condition(pod, "PodScheduled", "False").map(|condition| (&condition.reason, &condition.message));
    let mut waits =
        states(pod).filter_map(|state| state.waiting.as_ref()).map(|wait| (&wait.reason, &wait.message));
    let is_trouble = |(reason, _): &(&Option<String>, _)| {
        !matches!(reason.as_deref(), None | Some("ContainerCreating" | "PodInitializing"))
    };
    let (reason, message) = unscheduled.or_else(|| waits.find(is_trouble))?;
    Some(WaitingReason { reason: reason.clone()?, message: message.clone().unwrap_or_default() })
}

/// Whether its machine should still have its log.
pub fn is_intact(pod: &Pod) -> bool {
    pod.metadata.deletion_timestamp.is_none()
        && pod.status.as_ref().is_some_and(|status| status.reason.is_none())
}

pub fn is_finished(job: &Job) -> bool {
    let mut conditions = job.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions
        .any(|condition| ["Complete", "Failed"].contains(&&*condition.type_) && condition.status == "True")
}
