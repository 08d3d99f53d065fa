//! Random jobs under random faults.

use std::time::Duration;

use runyard_core::cause::{Cause, CauseKind};
use runyard_core::event::EventKind;
use runyard_core::node_timeout::NodeTimeout;
use runyard_core::state::Outcome;
use runyard_proto::control::Urgency;
use runyard_seeds::{are_usual, seeds};

use super::QUEUED;
use super::faults::{Blow, Fault, Target};
use super::world::World;
use crate::Replacement;

const SCHEDULES: u64 = 10_000;
const JOBS: [&str; 6] = [
    "{command: x, nodes: 3, procs: 2, hang_timeout: 20s}",
    "{command: x, nodes: 3, procs: 2, restarts: 2, hang_timeout: 20s}",
    "{command: x, nodes: 2, spares: 1, procs: 3, restarts: 1, health: x, preload: x}",
    "{command: x, nodes: '1:3', procs: 2, restarts: 1, hang_timeout: 20s}",
    "{command: x, nodes: 1, procs: 6, restarts: 3, allocation_time: 150s}",
    "
restarts: 2
roles:
  fetch: {command: x}
  learner: {command: x, after: [fetch], nodes: 2, restart_scope: role}
  actor: {command: x, after: [fetch], procs: 3, service: true, restart_scope: worker}",
];
const TASK_JOBS: [&str; 2] = [
    "{tasks: {a: {command: x}}, nodes: 3}",
    "{tasks: {a: {command: x}}, nodes: '1:2', allocation_time: 150s}",
];

pub(super) fn random_fault(rng: &mut fastrand::Rng, scale: f64) -> Fault {
    let target = if rng.u8(..3) == 0 { Target::Leader } else { Target::Node(rng.u32(..4)) };
    let seconds = ([5.0, 8.0, 15.0, 25.0, 50.0, 300.0, 300.0][rng.usize(..7)] * scale) as u64;
    match rng.u8(..17) {
        0..=2 => Fault::Kill { target, replaced: rng.bool() },
        3..=5 => Fault::Cut { target, companion: Some(rng.u32(..9)), from_store: rng.bool(), seconds },
        6 => Fault::Reset(rng.u32(..3)),
        7 => Fault::Delays { seconds },
        8 => Fault::Preempt(target),
        9 => Fault::DiskFull { seconds },
        10 => Fault::Hang(rng.u32(..6)),
        11 => Fault::StoreStall { seconds: seconds.min(60) },
        _ => Fault::Crash(rng.u32(..6)),
    }
}

/// Faults and work take longer or shorter with the time-out, so that they meet the same rules.
fn random_world(seed: u64, jobs: &[&str], explicit: Option<NodeTimeout>) -> World {
    let timeout = explicit.unwrap_or_default();
    let scale = timeout.get().div_duration_f64(NodeTimeout::default().get());
    let mut rng = fastrand::Rng::with_seed(seed);
    let replacement = [Replacement::None, Replacement::PerNode, QUEUED][rng.usize(..3)];
    // An allocation stays long enough for the work.
    let job =
        &jobs[rng.usize(..jobs.len())].replace("150s", &format!("{}s", 90 + 2 * timeout.get().as_secs()));
    let mut world = World::with_timeout(job, replacement, seed, 2 * timeout.get(), explicit);
    let mut time = Duration::ZERO;
    for _ in 0..rng.usize(1..5) {
        // Many land in the middle of the start, or of the recovery from the last.
        let most = [200, 4_000, 55_000, 55_000][rng.usize(..4)];
        time += Duration::from_millis(rng.u64(..most)).mul_f64(scale);
        world.schedule(time, random_fault(&mut rng, scale));
    }
    if rng.u8(..8) == 0 {
        let urgency = if rng.bool() { Urgency::Graceful } else { Urgency::Immediate };
        world
            .schedule(time + Duration::from_millis(rng.u64(..4_000)), Fault::Cancel(Target::Leader, urgency));
    }
    world
}

/// Returns whether the first fault was far enough from the next to have to be the first cause.
fn check_causes(seed: u64, world: &World, outcome: Option<&Outcome>) -> bool {
    let told = world.events.iter().filter_map(|(_, event)| match event {
        EventKind::Failed { cause, consequence: false } => Some(cause),
        _ => None,
    });
    let causes: Vec<&Cause> = told.chain(outcome.and_then(Outcome::cause)).collect();
    let story = || format!("seed {seed}: {:?} led to {causes:#?}", world.blows);
    for cause in &causes {
        // One fault may cost a second node, as when the leader is lost just as a node joins.
        let may_cost_nodes =
            |blow: &Blow| matches!(blow, Blow::Kill(_) | Blow::Cut) && Blow::Other.is_named_by(cause);
        assert!(
            world.blows.iter().any(|(_, blow)| blow.is_named_by(cause) || may_cost_nodes(blow)),
            "{}",
            story()
        );
    }
    let Some((time, first)) = world.blows.first().filter(|(_, first)| *first != Blow::Other) else {
        return false;
    };
    let horizon = *time + first.detection_time();
    // A run may also finish before a node is missed.
    let is_alone = world.blows.get(1).is_none_or(|(next, _)| *next > horizon) && !world.was_cancelled;
    if is_alone && (!causes.is_empty() || outcome.is_some_and(|outcome| *outcome != Outcome::Succeeded)) {
        assert!(causes.first().is_some_and(|cause| first.is_named_by(cause)), "{}", story());
        return true;
    }
    false
}

/// The world itself checks that no rank runs twice at once, that no attempt number is used twice, that no worker
/// runs once the end is written, and that every agent leaves.
#[test]
fn any_schedule_of_faults_ends_with_an_injected_cause() {
    let run = |seed| {
        let mut world = random_world(seed, &JOBS, None);
        let outcome = world.run();
        let was_first = check_causes(seed, &world, outcome.as_ref());
        let has_lost_agents =
            world.blows.iter().any(|(_, blow)| !matches!(blow, Blow::Crash(_) | Blow::Hang(_)));
        let end = match outcome {
            Some(Outcome::Succeeded) if world.state().progress.requeues > 0 => "requeued",
            Some(Outcome::Succeeded) if world.state().epoch > 1 => "taken over",
            Some(Outcome::Succeeded) => "succeeded",
            Some(Outcome::Cancelled) if world.was_cancelled => "cancelled",
            Some(Outcome::Failed(cause)) if cause.kind == CauseKind::Hang => "hung",
            Some(Outcome::Failed(cause)) if cause.rank.is_some() => "crashed",
            Some(Outcome::Failed(_)) => "lost a node",
            None if has_lost_agents => "left no agent",
            other => panic!("seed {seed}: {:?} led to {other:?}", world.blows),
        };
        (end, was_first)
    };
    let ends = Vec::from_iter(seeds(SCHEDULES).map(run));
    if !are_usual() {
        return;
    }
    for end in ["succeeded", "requeued", "taken over", "cancelled", "hung", "crashed", "lost a node"] {
        assert!(ends.iter().filter(|(theirs, _)| *theirs == end).count() > 20, "few runs ended as `{end}`");
    }
    assert!(ends.iter().filter(|(_, was_first)| *was_first).count() > 1_000);
}

/// The world's dispatchers check that a node's tasks go to others only once its runner is dead.
#[test]
fn under_any_schedule_of_faults_a_task_runs_in_one_place_and_its_run_ends() {
    let (mut succeeded, mut taken_over) = (0, 0);
    for seed in seeds(SCHEDULES / 5) {
        let mut world = random_world(seed, &TASK_JOBS, None);
        let outcome = world.run();
        let is_explained = match &outcome {
            Some(Outcome::Succeeded) => true,
            Some(Outcome::Cancelled) => world.was_cancelled,
            _ => world.blows.iter().any(|(_, blow)| !matches!(blow, Blow::Crash(_) | Blow::Hang(_))),
        };
        assert!(is_explained, "seed {seed}: {:?} led to {outcome:?}", world.blows);
        succeeded += u64::from(outcome == Some(Outcome::Succeeded));
        taken_over += u64::from(outcome == Some(Outcome::Succeeded) && world.state().epoch > 1);
    }
    assert!(
        !are_usual() || (succeeded > SCHEDULES / 5 * 3 / 4 && taken_over > 100),
        "{succeeded} {taken_over}"
    );
}

/// The world's own checks, at both ends of the range and between them.
#[test]
fn under_any_schedule_and_node_timeout_no_rank_runs_twice() {
    let (jobs, mut taken_over) = ([&JOBS[..], &TASK_JOBS].concat(), [0; 3]);
    for seed in seeds(SCHEDULES / 5) {
        let between = format!("{}ms", fastrand::Rng::with_seed(!seed).u32(12_000..90_000)).parse().unwrap();
        let kind = (seed % 3) as usize;
        let mut world =
            random_world(seed, &jobs, Some([NodeTimeout::SHORTEST, between, NodeTimeout::LONGEST][kind]));
        let has_succeeded = world.run() == Some(Outcome::Succeeded);
        assert!(
            has_succeeded || world.was_cancelled || !world.blows.is_empty(),
            "seed {seed}: no fault, and no success"
        );
        taken_over[kind] += u32::from(has_succeeded && world.state().epoch > 1);
    }
    assert!(!are_usual() || taken_over.iter().all(|count| *count > 20), "{taken_over:?}");
}
