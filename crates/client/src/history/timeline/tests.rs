use jiff::Timestamp;
use runyard_core::event::Event;
use runyard_core::plan::Placement;
use runyard_core::{Job, Plan};
use serde_json::{Value, json};

use super::*;

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

fn gathered() -> Value {
    json!({"event": "gathered", "nodes": ["a", "b", "spare"], "workers": 2})
}

fn started(role: &str, first_rank: u32, attempt: u32, nodes: &[&str]) -> Value {
    json!({"event": "started", "role": role, "first_rank": first_rank, "workers": nodes.len(), "master": "",
        "attempt": attempt, "nodes": Vec::from_iter(nodes.iter().map(|node| json!([node, 1])))})
}

fn caused(event: &str, kind: &str, rank: Option<u32>, node: Option<&str>) -> Value {
    let cause = json!({"kind": kind, "rank": rank, "node": node, "message": kind, "exit_code": 1});
    json!({"event": event, "cause": cause, "consequence": false, "reason": ""})
}

fn launch(seconds: Range<i64>, events: Vec<(i64, Value)>) -> LaunchSpan {
    let event = |(second, kind)| Event { time: at(second), kind: serde_json::from_value(kind).unwrap() };
    let events = events.into_iter().map(event).collect();
    LaunchSpan { began: at(seconds.start), ended: at(seconds.end), has_known_end: true, events }
}

/// The run's line and then each node's. `output` has the attempt, the rank and the second.
fn drawn(job: Value, launches: &[LaunchSpan], output: &[(u32, u32, i64)]) -> Vec<String> {
    let job: Job = serde_json::from_value(job).unwrap();
    let plan = Plan::new(&job, "id", Placement::new("/".as_ref(), "/".as_ref()).unwrap()).unwrap();
    let mut liveness = Liveness::default();
    output.iter().for_each(|(attempt, rank, second)| liveness.note(*attempt, *rank, at(*second), true));
    let Timeline { run, nodes, .. } = draw(&HistoryClock(launches), Some(&plan), &liveness, RunState::Failed);
    let words = |stretch: &Stretch| format!("{:?} {}-{}", stretch.phase, stretch.from, stretch.to);
    let lanes = [run].into_iter().chain(nodes.into_iter().map(|lane| lane.timeline));
    lanes.map(|lane| Vec::from_iter(lane.iter().map(words)).join(", ")).collect()
}

fn plain() -> Value {
    json!({"command": ["true"], "nodes": 2})
}

#[test]
fn the_queue_start_up_silence_and_back_off_are_not_productive() {
    let events = vec![
        (10, gathered()),
        (11, started("default", 0, 0, &["a", "b"])),
        (50, json!({"event": "stacks", "groups": [], "quiet_for": "20s"})),
        (50, caused("failed", "hang", None, None)),
        (55, started("default", 0, 1, &["a", "b"])),
        (70, caused("interrupted", "timeout", None, None)),
        (72, caused("requeued", "timeout", None, None)),
    ];
    assert_eq!(
        drawn(plain(), &[launch(0..90, events)], &[(0, 1, 15), (0, 0, 17), (1, 0, 60)])[0],
        "Queued 0-10, Starting 10-15, Productive 15-30, Silent 30-50, Stopping 50-55, Starting 55-60, \
         Productive 60-70, Stopping 70-72, Queued 72-90"
    );
}

#[test]
fn a_lost_node_is_silent_from_its_last_sign_and_a_spare_idle_until_then() {
    let events = vec![
        (0, gathered()),
        (0, started("default", 0, 0, &["a", "b"])),
        (50, caused("failed", "node-lost", None, Some("b"))),
        (50, caused("interrupted", "node-lost", None, Some("b"))),
        (52, started("default", 0, 1, &["a", "spare"])),
        (60, json!({"event": "finished", "role": "default"})),
    ];
    let lanes = drawn(plain(), &[launch(0..60, events)], &[(0, 1, 0), (0, 1, 20), (0, 0, 49)]);
    assert_eq!(lanes[2..], ["Productive 0-20, Silent 20-50, Stopping 50-52", "Productive 52-60"]);
}

#[test]
fn a_node_whose_log_was_lost_with_it_does_not_make_the_whole_attempt_silent() {
    let lost = caused("failed", "node-lost", None, Some("b"));
    let events = vec![(0, gathered()), (0, started("default", 0, 0, &["a", "b"])), (900, lost)];
    let lanes = drawn(plain(), &[launch(0..900, events)], &[(0, 0, 0), (0, 0, 890)]);
    assert_eq!(lanes[0], "Productive 0-830, Silent 830-900");
}

#[test]
fn neither_a_wait_after_a_kill_nor_one_for_a_resume_is_productive() {
    let start =
        |second, attempt| [(second, gathered()), (second, started("default", 0, attempt, &["a", "b"]))];
    let launches =
        [launch(0..110, [start(0, 0), start(100, 1)].concat()), launch(900..920, start(905, 2).into())];
    assert_eq!(
        drawn(plain(), &launches, &[(0, 0, 0), (0, 0, 10), (1, 0, 100), (2, 0, 905)])[0],
        "Productive 0-10, Queued 10-100, Productive 100-110, Queued 110-115, Productive 115-130"
    );
}

#[test]
fn workers_that_restart_alone_are_productive_while_any_of_them_is() {
    let job = json!({"roles": {"actor": {"command": ["true"], "nodes": 2, "restart_scope": "worker"}}});
    let events = vec![
        (0, gathered()),
        (0, started("actor", 0, 0, &["a", "b"])),
        (10, caused("failed", "exit", Some(1), Some("b"))),
        (15, caused("failed", "exit", Some(0), Some("a"))),
        (20, started("actor", 1, 1, &["b"])),
    ];
    let lanes = drawn(job, &[launch(0..30, events)], &[(0, 0, 0), (1, 1, 20)]);
    assert_eq!(lanes[0], "Productive 0-15, Stopping 15-20, Productive 20-30");
    assert_eq!(lanes[1], "Productive 0-15, Stopping 15-30");
    assert_eq!(lanes[2], "Productive 0-10, Stopping 10-20, Productive 20-30");
}

#[test]
fn a_service_is_not_the_work_and_its_restarts_cost_none() {
    let job = json!({"roles": {
        "learner": {"command": ["true"], "restart_scope": "role"},
        "actor": {"command": ["true"], "service": true, "restart_scope": "worker"},
    }});
    let events = vec![
        (0, gathered()),
        (0, started("learner", 0, 0, &["a"])),
        (0, started("actor", 1, 0, &["b"])),
        (10, caused("failed", "exit", Some(1), Some("b"))),
        (12, started("actor", 1, 1, &["b"])),
        (20, caused("failed", "exit", Some(0), Some("a"))),
    ];
    let lanes = drawn(job, &[launch(0..30, events)], &[(0, 0, 0), (0, 1, 0), (1, 1, 12)]);
    assert_eq!(lanes[0], "Productive 0-20, Stopping 20-30");
    assert_eq!(lanes[2], "Productive 0-10, Stopping 10-12, Productive 12-30");
}

/// Rank 0 makes a step each second.
fn mark(attempt: u32, from: u64, began: i64, step: u64, second: i64, held: f64) -> (i64, Value) {
    let series = json!({"from": from, "began": at(began), "step": step, "at": at(second), "seconds": 1, "is_single": true});
    (
        second,
        json!({"event": "steps", "role": "default", "attempt": attempt, "counted": series, "held": held}),
    )
}

#[test]
fn an_agents_suspension_is_a_stall_only_if_the_steps_stopped_too() {
    for (step, phases) in [(50, "Productive 0-50"), (20, "Productive 0-20, Stalled 20-50")] {
        let (start, marks) = (
            started("default", 0, 0, &["a", "b"]),
            [mark(0, 0, 0, 10, 10, 0.0), mark(0, 0, 0, step, 50, 30.0)],
        );
        let events = [(0, gathered()), (0, start)].into_iter().chain(marks).collect();
        assert_eq!(drawn(plain(), &[launch(0..50, events)], &[])[0], phases);
    }
}

#[test]
fn steps_that_went_unheard_count_as_far_as_they_were_kept_and_the_redone_are_unknown() {
    for (lost, from, kept_until, redone) in [("a", 30, 30.0, None), ("b", 5, 5.0, Some(5))] {
        let events = vec![
            (0, gathered()),
            (0, started("default", 0, 0, &["a", "b"])),
            mark(0, 0, 0, 10, 10, 0.0),
            (40, caused("failed", "node-lost", None, Some(lost))),
            (40, started("default", 0, 1, &["a", "b"])),
            mark(1, from, 40, from + 10, 50, 0.0),
        ];
        let launches = [launch(0..50, events)];
        let drawn = draw(&HistoryClock(&launches), None, &Liveness::default(), RunState::Failed);
        let first = drawn.attempts[0].steps.as_ref().unwrap();
        assert_eq!((drawn.is_proven, first.kept_until, drawn.redone_steps), (true, kept_until, redone));
    }
}
