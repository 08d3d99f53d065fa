//! Where a run stands, and why, given its objects. Nothing here does I/O.

use std::collections::BTreeMap;

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use runyard_backend::Nodes;
use runyard_core::Plan;
use runyard_core::cause::{Cause, CauseKind, exit};
use runyard_core::state::{Lease, Outcome, State};

use crate::api::names::{self, NodeSlot};
use crate::api::pods::{self, WaitingReason};
use crate::files;
use crate::render::template::ARCHITECTURE;

/// Words of a registry that will say the same at every try.
const FINAL_ANSWERS: [&str; 4] = ["not found", "denied", "unauthorized", "manifest unknown"];
/// Three renewals.
const FRESH_LEASE_SECONDS: i64 = 30;

pub struct Observed<'a> {
    pub plan: &'a Plan,
    pub slots: &'a [NodeSlot],
    pub jobs: &'a [Job],
    /// Each node's newest.
    pub pods: &'a BTreeMap<u32, Pod>,
    pub replaced: &'a [Pod],
    /// Read after the pods, so it holds all that ended pods have written.
    pub state: &'a State,
    /// What was seen of a node's pod while it was being removed.
    pub noted_removal: &'a (dyn Fn(u32) -> Option<Cause> + Sync),
    pub now: Timestamp,
    /// The run is old enough for the cluster to have cleared its Job away.
    pub may_have_expired: bool,
}

impl Observed<'_> {
    /// `Gone` for a run that has not begun may leave agents waiting for the others. The caller sends them away.
    pub fn judge(&self) -> Nodes {
        let has_begun = self.state.progress.started.is_some();
        let is_deleted = self.slots.first().and_then(|slot| self.job(slot)).is_none();
        // A short run can begin before the cluster has noticed that its pods started.
        let is_alive = |pod: &Pod| {
            !pods::has_ended(pod, self.now)
                && (pods::has_started(pod) || (pods::predecessors(pod) == 0 && pods::is_about_to_start(pod)))
        };
        if has_begun && (self.all_pods().any(is_alive) || self.has_unseen_leader()) {
            let is_short = self.state.progress.waiting.is_some();
            return self
                .reason()
                .filter(|_| is_short)
                .map_or(Nodes::Alive, |reason| Nodes::Pending(Some(reason)));
        }
        if is_deleted {
            return Nodes::Gone(self.deletion());
        }
        if has_begun {
            return if self.awaits_new_pods() {
                Nodes::Pending(self.reason())
            } else {
                Nodes::Gone(self.loss().map(Outcome::Failed))
            };
        }
        match self.state.outcome() {
            Some(Outcome::Failed(cause)) => Nodes::Gone(self.with_waiting_reason(cause).map(Outcome::Failed)),
            _ => match self.false_start().or_else(|| self.dead_end()) {
                Some(cause) => Nodes::Gone(Some(Outcome::Failed(cause))),
                None if self.state.ended.is_some() => Nodes::Gone(None),
                None => Nodes::Pending(self.reason()),
            },
        }
    }

    /// The name of a Job or pod whose events may say why the run waits.
    pub fn laggard(&self) -> Option<String> {
        self.slots.iter().find_map(|slot| match self.pods.get(&slot.node) {
            Some(pod) => (!pods::has_started(pod)).then(|| pod.name_any()),
            None => Some(slot.job.clone()),
        })
    }

    /// The lease, if the kernel has killed its holder's container, with the words for that.
    pub fn dead_leader(&self) -> Option<(&Lease, String)> {
        let is_unexplained =
            |it: &&Lease| it.holder_end.as_ref().is_none_or(|end| end == crate::api::store::CONTAINER_ENDED);
        let lease =
            self.state.lease.as_ref().filter(is_unexplained).filter(|_| self.state.ended.is_none())?;
        let has_held_it = |pod: &&Pod| {
            // A later pod may have the same address, but it writes later. The cluster's times are whole seconds.
            let address = pod.status.as_ref().and_then(|status| status.pod_ip.as_ref());
            let ended = pods::termination(pod).and_then(|end| end.finished_at.as_ref());
            pods::node(pod) == Some(lease.node)
                && lease.addresses.iter().any(|it| Some(&it.ip().to_string()) == address)
                && ended.is_some_and(|time| lease.renewed.as_second() <= time.0.as_second())
        };
        Some((lease, self.all_pods().filter(has_held_it).find_map(out_of_memory)?.message))
    }

    /// Whether the lease is held from a new pod that was not listed, or whose status does not yet say that it runs.
    fn has_unseen_leader(&self) -> bool {
        let State { lease: Some(lease), ended: None, .. } = self.state else { return false };
        let (Some(pod), renewed) = (self.pods.get(&lease.node), lease.renewed.as_second()) else {
            return false;
        };
        let is_later = match pods::termination(pod).and_then(|end| end.finished_at.as_ref()) {
            Some(ended) => ended.0.as_second() < renewed,
            None => {
                let was_made = pod.creation_timestamp().is_some_and(|made| made.0.as_second() <= renewed);
                was_made && !pods::has_started(pod) && pods::is_about_to_start(pod)
            }
        };
        is_later && lease.holder_end.is_none() && self.now.as_second() - renewed < FRESH_LEASE_SECONDS
    }

    fn all_pods(&self) -> impl Iterator<Item = &Pod> {
        self.pods.values().chain(self.replaced)
    }

    /// Whether the run goes on once the Jobs have replaced its pods.
    fn awaits_new_pods(&self) -> bool {
        let State { progress, cancel, .. } = self.state;
        let may_go_on =
            progress.waiting.is_some() || progress.has_restart(self.plan) || self.plan.can_spare_a_node();
        let has_given_up = |job: &Job| {
            job.status.as_ref().is_some_and(|status| {
                status.failed_indexes.as_ref().is_some_and(|indexes| !indexes.is_empty())
            })
        };
        may_go_on && !cancel && progress.outcome.is_none() && !self.jobs.iter().any(has_given_up)
    }

    fn job(&self, slot: &NodeSlot) -> Option<&Job> {
        self.jobs.iter().find(|job| job.metadata.name.as_ref() == Some(&slot.job))
    }

    fn deletion(&self) -> Option<Outcome> {
        // It ended before that. Another client may just have explained it, and cleared it away.
        if self.state.outcome().is_some() {
            return None;
        }
        if !self.may_have_expired {
            return Some(Outcome::Cancelled);
        }
        let name = self.slots.first().map_or("", |slot| &slot.job);
        let message = format!(
            "the Job {name} is gone: it was deleted, or it ended longer ago than the `keep` option allows"
        );
        Some(Outcome::Lost(Cause::new(CauseKind::NodeLost, message)))
    }

    /// The lost pod that best explains the end. What the cluster did comes before how agents took it.
    fn loss(&self) -> Option<Cause> {
        // Other losses may have been recovered from.
        let named = match self.state.outcome().and_then(Outcome::cause) {
            Some(cause) if cause.kind != CauseKind::NodeLost || files::is_loss(cause) => return None,
            cause => cause.and_then(|cause| cause.node.as_ref()),
        };
        let slots = || self.slots.iter().filter(|slot| named.is_none_or(|named| *named == slot.host()));
        let pods_of = |slot: &NodeSlot| {
            let node = slot.node;
            self.pods
                .get(&node)
                .into_iter()
                .chain(self.replaced.iter().find(move |pod| pods::node(pod) == Some(node)))
        };
        let taken = |slot: &NodeSlot| {
            let is_gone = match self.pods.get(&slot.node) {
                Some(pod) => pods::predecessors(pod) > 0 && pods_of(slot).count() == 1,
                None => true,
            };
            let unseen = || {
                let message = format!("the pod {} was evicted or deleted", slot.host());
                (self.noted_removal)(slot.node)
                    .unwrap_or(Cause::new(CauseKind::Preempted, message).on(slot.host()))
            };
            pods_of(slot)
                .find_map(|pod| removal(pod).or_else(|| out_of_memory(pod)))
                .or_else(|| is_gone.then(unseen))
        };
        slots().find_map(taken).or_else(|| slots().flat_map(pods_of).find_map(|pod| self.crash(pod)))
    }

    /// A pod that failed before the run began, as the next would. One that was taken away is only replaced.
    fn false_start(&self) -> Option<Cause> {
        self.all_pods()
            .filter(|pod| removal(pod).is_none())
            .find_map(|pod| out_of_memory(pod).or_else(|| self.crash(pod)))
    }

    /// An agent that ended by itself, and not with the run's own status.
    fn crash(&self, pod: &Pod) -> Option<Cause> {
        let host = pods::host(pod);
        let kind = if self.state.progress.started.is_some() { CauseKind::NodeLost } else { CauseKind::Start };
        let Some(end) = pods::termination(pod) else {
            // The kubelet has turned it away.
            let status = pod.status.as_ref().filter(|status| status.phase.as_deref() == Some("Failed"))?;
            let words = words(&status.reason, &status.message);
            return Some(Cause::new(kind, format!("the pod {host} failed: {words}")).on(host));
        };
        let in_good_order = self.state.outcome().map(Outcome::exit_code).into_iter().chain([exit::REQUEUED]);
        if in_good_order.map(i32::from).any(|code| code == end.exit_code) {
            return None;
        }
        let words = words(&end.reason, &end.message);
        let advice = match end.exit_code {
            _ if kind != CauseKind::Start => "",
            _ if words.contains("exec format error") => {
                "; the image or the agent is for another CPU architecture, and `-o agent=PATH` supplies another agent"
            }
            code if matches!(code, 126 | 127) || words.contains("executable file not found") => {
                "; an image without gzip needs `-o compress=false`, and one without sh, cat or chmod needs `-o helper_image=IMAGE`"
            }
            _ => "",
        };
        let message = format!("the pod {host} ended with status {} ({words}){advice}", end.exit_code);
        Some(Cause::new(kind, message).on(host))
    }

    /// A pod that has a machine and will never start on it. One that waits for a machine is only queueing.
    fn dead_end(&self) -> Option<Cause> {
        self.pods.values().find_map(|pod| {
            let (waiting, placed) = (pods::waiting_reason(pod)?, pod.status.as_ref()?.start_time.as_ref()?);
            let is_final = match waiting.reason.as_str() {
                "InvalidImageName" | "ErrImageNeverPull" => true,
                "ImagePullBackOff" => {
                    FINAL_ANSWERS.iter().any(|words| waiting.message.to_lowercase().contains(words))
                }
                _ => false,
            };
            let waited = self.now.duration_since(placed.0).try_into().unwrap_or_default();
            (is_final || self.plan.placement.gather_timeout.0 < waited)
                .then(|| Cause::new(CauseKind::Start, explain(pod, &waiting)).on(pods::host(pod)))
        })
    }

    /// The leader knows which nodes did not come, and the cluster knows why.
    fn with_waiting_reason(&self, cause: &Cause) -> Option<Cause> {
        let reason = self.reason().filter(|_| cause.kind == CauseKind::Start && cause.node.is_none())?;
        Some(Cause::new(CauseKind::Start, format!("{}; {reason}", cause.message)))
    }

    fn reason(&self) -> Option<String> {
        let suspended =
            self.jobs.iter().find(|job| job.spec.as_ref().is_some_and(|spec| spec.suspend == Some(true)));
        match (suspended, suspended.and_then(|job| job.labels().get(names::KUEUE_QUEUE))) {
            (Some(job), _) if job.labels().contains_key(crate::submit::throttle::HELD) => {
                Some("it waits for its turn in the sweep".to_owned())
            }
            (Some(job), Some(queue)) => {
                Some(format!("the Job {} waits in the queue {queue}", job.name_any()))
            }
            (Some(job), None) => Some(format!("the Job {} is suspended", job.name_any())),
            (None, _) => self.pods.values().find_map(|pod| Some(explain(pod, &pods::waiting_reason(pod)?))),
        }
    }
}

fn explain(pod: &Pod, waiting: &WaitingReason) -> String {
    let selector = pod.spec.as_ref().and_then(|spec| spec.node_selector.as_ref());
    let advice = match selector.and_then(|labels| labels.get(ARCHITECTURE)) {
        _ if waiting.reason.contains("Image") => {
            "; check the image's name, and `-o pull_secrets=NAME`".to_owned()
        }
        Some(ours) if waiting.message.contains("affinity/selector") => {
            format!(
                "; the agent needs an {ours} node, and `-o agent=PATH` supplies one for another CPU architecture"
            )
        }
        _ => String::new(),
    };
    format!("the pod {} cannot start: {}{advice}", pods::host(pod), waiting.to_string().trim_end_matches('.'))
}

/// Why the cluster is taking this pod away, if it is.
pub fn removal(pod: &Pod) -> Option<Cause> {
    let (host, status) = (pods::host(pod), pod.status.as_ref()?);
    let (kind, what) = if status.reason.as_deref() == Some("Evicted") {
        (CauseKind::Preempted, format!("was evicted ({})", words(&status.reason, &status.message)))
    } else if let Some(disruption) = pods::condition(pod, "DisruptionTarget", "True") {
        let words = words(&disruption.reason, &disruption.message);
        match disruption.reason.as_deref() {
            Some("DeletionByTaintManager" | "DeletionByPodGC") => {
                (CauseKind::NodeLost, format!("was lost with its machine ({words})"))
            }
            _ => (CauseKind::Preempted, format!("was evicted ({words})")),
        }
    } else {
        pod.metadata.deletion_timestamp.as_ref()?;
        (CauseKind::NodeLost, "was deleted".to_owned())
    };
    Some(Cause::new(kind, format!("the pod {host} {what}")).on(host))
}

fn out_of_memory(pod: &Pod) -> Option<Cause> {
    pods::termination(pod).filter(|end| end.reason.as_deref() == Some("OOMKilled"))?;
    let host = pods::host(pod);
    let message = format!("the pod {host} ran out of memory (OOMKilled); ask for more with --memory");
    Some(Cause::new(CauseKind::Oom, message).on(host))
}

fn words(reason: &Option<String>, message: &Option<String>) -> String {
    reason.iter().chain(message).map(|text| text.trim()).collect::<Vec<_>>().join(": ")
}

#[cfg(test)]
mod tests;
