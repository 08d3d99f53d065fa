//! What a TrainJob needs next, given what is seen of it. Nothing here does I/O.

use k8s_openapi::jiff::Timestamp;
use runyard_backend::Nodes;
use runyard_core::cause::{Cause, CauseKind};
use runyard_core::state::{Outcome, State};
use runyard_kubernetes::in_cluster;

use crate::seen::Observation;
use crate::status::Reason;
use crate::train_job::TrainJob;

#[derive(Debug, Clone, PartialEq)]
pub enum Next {
    /// Make a launch with this state.
    Start(Box<State>),
    /// Make what the latest launch still lacks. No worker of it has run.
    Supplement,
    /// Leave it to its agents. Its nodes may be waiting, for this reason.
    Watch(Option<String>),
    /// Tell its agents to stop, since it has lost a Job.
    Cancel,
    /// Mark the launch as suspended.
    Retire,
    /// Remove a retired launch's Jobs, and wait for its pods to go.
    Drain,
    /// It is suspended, and has no pods.
    Hold,
    End(Reason),
}

impl Next {
    /// Whether a cache that lags could make it wrong for good.
    pub fn needs_certainty(&self) -> bool {
        match self {
            // The first launch's objects have names of their own, and its status is written only if it has not changed.
            Self::Start(state) => state.launch > 0,
            Self::Supplement | Self::Cancel | Self::Drain | Self::End(_) => true,
            Self::Watch(_) | Self::Retire | Self::Hold => false,
        }
    }
}

/// For a TrainJob that has not ended.
pub fn decide(train_job: TrainJob<'_>, seen: &Observation, now: Timestamp) -> Next {
    let next = without_deadline(train_job, seen, now);
    let is_decided = seen
        .launch
        .as_ref()
        .is_some_and(|launch| !launch.is_retired && launch.state.progress.outcome.is_some());
    if !is_decided
        && !matches!(next, Next::End(_))
        && train_job.deadline().is_some_and(|deadline| deadline <= now)
    {
        return Next::End(Reason::new(
            "DeadlineExceeded",
            "the TrainJob was active for longer than its activeDeadlineSeconds",
        ));
    }
    next
}

fn without_deadline(train_job: TrainJob<'_>, seen: &Observation, now: Timestamp) -> Next {
    let is_to_be_suspended = train_job.is_to_be_suspended();
    let lost = |what: &str| {
        Next::End(Reason::new(
            "Lost",
            format!("the ConfigMap with the run's {what} was deleted, and the run is not started again"),
        ))
    };
    let Some(launch) = &seen.launch else {
        return match (train_job.status().is_launched(), is_to_be_suspended) {
            (true, _) => lost("state"),
            (false, _) if !seen.jobs.is_empty() || seen.has_live_pods(now) => Next::Drain,
            (false, true) => Next::Hold,
            (false, false) => Next::Start(Box::default()),
        };
    };
    let (state, progress) = (&launch.state, &launch.state.progress);
    if launch.is_retired {
        return if !seen.jobs.is_empty() || seen.has_live_pods(now) {
            Next::Drain
        } else if progress.outcome == Some(Outcome::Succeeded) {
            // Any failure since it was retired is the suspension's doing.
            Next::End(Reason::of(&Outcome::Succeeded))
        } else if is_to_be_suspended {
            Next::Hold
        } else {
            Next::Start(Box::new(state.resumed()))
        };
    }
    let goes_on = progress.outcome.is_none() && !state.cancel;
    if goes_on && is_to_be_suspended {
        return Next::Retire;
    }
    if goes_on && progress.started.is_none() && seen.lacks_a_job() {
        return Next::Supplement;
    }
    let Some(plan) = &launch.plan else {
        return state.outcome().map_or_else(|| lost("plan"), |outcome| Next::End(Reason::of(outcome)));
    };
    match in_cluster::judge(plan, state, &seen.jobs, &seen.pods, now) {
        Nodes::Gone(theirs) => Next::End(Reason::of(&outcome(state, theirs))),
        _ if goes_on && seen.lacks_a_job() => Next::Cancel,
        Nodes::Pending(reason) => Next::Watch(reason),
        _ => Next::Watch(None),
    }
}

/// What the agents wrote stands, unless it blames no worker and the cluster knows better.
fn outcome(state: &State, theirs: Option<Outcome>) -> Outcome {
    let is_vague = |ours: &Outcome| matches!(ours, Outcome::Failed(cause) if cause.rank.is_none() && matches!(cause.kind, CauseKind::NodeLost | CauseKind::Start));
    match (state.progress.outcome.clone(), theirs) {
        (Some(ours), Some(theirs)) if is_vague(&ours) => theirs,
        (Some(ours), _) => ours,
        (None, _) if state.cancel => Outcome::Cancelled,
        (None, theirs) => theirs.unwrap_or(Outcome::Lost(Cause::new(
            CauseKind::NodeLost,
            "every agent has gone without recording an end",
        ))),
    }
}

#[cfg(test)]
mod tests {
    use kube::api::DynamicObject;
    use serde_json::{Value, json};

    use super::*;
    use crate::seen::SeenLaunch;

    const MADE: &str = "2030-01-01T00:00:00Z";

    /// A minute after the TrainJob was made.
    fn next(spec: Value, status: Value, seen: &Observation) -> Next {
        let object = json!({"metadata": {"name": "a", "uid": "1", "creationTimestamp": MADE}, "spec": spec, "status": status});
        let object: DynamicObject = serde_json::from_value(object).unwrap();
        decide(TrainJob(&object), seen, "2030-01-01T00:01:00Z".parse().unwrap())
    }

    fn launched() -> Value {
        json!({"jobsStatus": [{"name": "node", "active": 1}]})
    }

    fn seen(is_retired: bool, outcome: Option<Outcome>) -> Observation {
        let mut state = State::default();
        outcome.into_iter().for_each(|outcome| state.close(outcome));
        let launch =
            SeenLaunch { name: "a".into(), version: "1".into(), state, is_retired, stop: None, plan: None };
        Observation { launch: Some(launch), ..Observation::default() }
    }

    fn reason(next: Next) -> &'static str {
        let Next::End(reason) = next else { panic!("{next:?}") };
        reason.name
    }

    #[test]
    fn only_a_train_job_that_was_never_launched_is_started_from_nothing() {
        assert_eq!(next(json!({}), Value::Null, &Observation::default()), Next::Start(Box::default()));
        assert_eq!(reason(next(json!({}), launched(), &Observation::default())), "Lost");
        assert_eq!(next(json!({}), launched(), &seen(false, None)), Next::Supplement);
    }

    #[test]
    fn an_end_that_the_agents_wrote_beats_suspension_and_the_deadline() {
        let ended = seen(false, Some(Outcome::Succeeded));
        for spec in [json!({"suspend": true}), json!({"activeDeadlineSeconds": 1})] {
            assert_eq!(reason(next(spec, launched(), &ended)), Reason::COMPLETED);
        }
        assert_eq!(
            reason(next(json!({"activeDeadlineSeconds": 60}), launched(), &seen(false, None))),
            "DeadlineExceeded"
        );
        assert_eq!(
            next(json!({"activeDeadlineSeconds": 1, "suspend": true}), launched(), &seen(false, None)),
            Next::Retire
        );
    }

    #[test]
    fn the_next_launch_waits_for_the_last_ones_pods() {
        let mut retired = seen(true, Some(Outcome::Cancelled));
        assert!(matches!(next(json!({}), launched(), &retired), Next::Start(state) if state.launch == 1));
        retired.pods.push(Default::default());
        assert_eq!(next(json!({}), launched(), &retired), Next::Drain);
        assert_eq!(
            reason(next(json!({}), launched(), &seen(true, Some(Outcome::Succeeded)))),
            Reason::COMPLETED
        );
    }
}
