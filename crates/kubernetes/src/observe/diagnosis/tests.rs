use std::path::Path;

use runyard_core::plan::Placement;
use serde_json::{Value, json};

use super::*;

const NOON: &str = "2026-01-01T12:00:00Z";

fn pod(index: u32, mut pod: Value) -> (u32, Pod) {
    pod["spec"] = json!({"hostname": format!("run-{index}"), "nodeName": "machine", "containers": []});
    (index, serde_json::from_value(pod).unwrap())
}

fn container(state: Value) -> Value {
    let main = json!({"name": "main", "image": "", "imageID": "", "ready": false, "restartCount": 0, "state": state});
    json!({"status": {"startTime": NOON, "containerStatuses": [main]}})
}

fn exited(code: i32, reason: &str) -> Value {
    container(json!({"terminated": {"exitCode": code, "reason": reason}}))
}

/// The state after the leader has lost a node.
fn bereft() -> State {
    let mut state = State::default();
    state.progress.started = Some(jiff::Timestamp::UNIX_EPOCH);
    state.close(Outcome::Failed(Cause::new(CauseKind::NodeLost, "lost")));
    state
}

/// Judges a run of two nodes, a minute after noon.
fn judge(state: &State, pods: [Value; 2]) -> Nodes {
    let job: runyard_core::Job = serde_json::from_value(json!({"command": ["a"], "nodes": 2})).unwrap();
    let plan = Plan::new(&job, "run", Placement::new(Path::new("."), Path::new("/out")).unwrap()).unwrap();
    let observed = Observed {
        plan: &plan,
        slots: &NodeSlot::all("run", &plan),
        jobs: &[serde_json::from_value(json!({"metadata": {"name": "run"}})).unwrap()],
        pods: &(0..).zip(pods).map(|(index, status)| pod(index, status)).collect(),
        replaced: &[],
        may_have_expired: false,
        state,
        noted_removal: &|_| None,
        now: "2026-01-01T12:01:00Z".parse().unwrap(),
    };
    observed.judge()
}

#[track_caller]
fn expect(nodes: Nodes, kind: CauseKind, words: &str) {
    let Nodes::Gone(Some(Outcome::Failed(cause))) = nodes else { panic!("{nodes:?}") };
    assert!(cause.kind == kind && cause.message.contains(words), "{cause:?}");
    assert_eq!(cause.node.as_deref(), Some("run-1"));
}

#[test]
fn the_lost_pod_is_blamed_and_not_those_that_left_because_of_it() {
    let after = |lost| judge(&bereft(), [exited(125, "Error"), lost]);
    expect(after(exited(137, "OOMKilled")), CauseKind::Oom, "OOMKilled");
    expect(after(exited(137, "Error")), CauseKind::NodeLost, "status 137");
    let evicted = json!({"status": {"phase": "Failed", "reason": "Evicted", "message": "low on memory"}});
    expect(after(evicted), CauseKind::Preempted, "low on memory");
    assert_eq!(after(exited(125, "Error")), Nodes::Gone(None));
}

#[test]
fn a_leader_that_is_ahead_of_its_pods_status_is_alive() {
    let left =
        container(json!({"terminated": {"exitCode": exit::REQUEUED, "finishedAt": "2026-01-01T12:00:10Z"}}));
    let mut starting = container(json!({"waiting": {"reason": "ContainerCreating"}}));
    let annotations = json!({"batch.kubernetes.io/job-index-failure-count": "1"});
    starting["metadata"] = json!({"creationTimestamp": "2026-01-01T12:00:20Z", "annotations": annotations});
    for pod in [left, starting] {
        let is_alive = |renewed: &str| {
            let mut state = State::default();
            state.progress.started = Some(jiff::Timestamp::UNIX_EPOCH);
            let lease = json!({"node": 0, "name": "run-0", "addresses": [], "renewed": format!("2026-01-01T12:00:{renewed}Z")});
            state.lease = Some(serde_json::from_value(lease).unwrap());
            judge(&state, [pod.clone(), pod.clone()]) == Nodes::Alive
        };
        assert_eq!(["09", "25", "55"].map(is_alive), [false, false, true], "{pod}");
    }
}

#[test]
fn a_pod_that_stays_terminating_counts_as_gone() {
    let terminating = |due: &str| {
        let mut pod = container(json!({"running": {}}));
        pod["metadata"] = json!({"deletionTimestamp": due});
        pod["status"]["conditions"] =
            json!([{"type": "DisruptionTarget", "status": "True", "reason": "DeletionByTaintManager"}]);
        judge(&bereft(), [exited(125, "Error"), pod])
    };
    assert_eq!(terminating("2026-01-01T12:00:50Z"), Nodes::Alive);
    expect(terminating(NOON), CauseKind::NodeLost, "with its machine");
}

#[test]
fn a_pull_is_given_up_early_only_if_the_registry_has_refused_it() {
    let pulling = |message: &str| {
        let waiting = container(json!({"waiting": {"reason": "ImagePullBackOff", "message": message}}));
        judge(&State::default(), [container(json!({"running": {}})), waiting])
    };
    assert!(
        matches!(pulling("i/o timeout"), Nodes::Pending(Some(reason)) if reason.contains("ImagePullBackOff"))
    );
    expect(pulling("pull access denied"), CauseKind::Start, "pull_secrets");
}
