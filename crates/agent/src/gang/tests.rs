//! Seeded fault schedules, run on the shipped state machine.

mod world;

use std::time::Duration;

use runyard_core::cause::CauseKind;
use runyard_core::state::Outcome;
use runyard_wire::control::{Directive, Order, Urgency};

use self::world::{Fault, World};
use super::timing::{LEASE, SILENCE};
use super::{Action, Input};

const GANG: &str = "{command: x, nodes: 3, procs: 2, restarts: 2}";
const ROLES: &str = "
restarts: 2
roles:
  fetch: {command: x}
  learner: {command: x, after: [fetch], nodes: 2, restart_scope: role}
  actor: {command: x, after: [fetch], procs: 3, service: true, restart_scope: worker}";

const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// The world itself checks that no rank runs twice at once, that no attempt number is used twice, that no worker
/// runs once the end is written, and that every agent leaves.
#[test]
fn any_schedule_of_faults_ends_with_an_injected_cause() {
    let mut outcomes = [0; 4];
    for seed in 0..1_500 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut world = World::new(if rng.bool() { GANG } else { ROLES }, seed, seconds(100));
        let mut faults = Vec::new();
        for _ in 0..rng.usize(..5) {
            let node = rng.usize(..3);
            let fault = match rng.u8(..10) {
                0 => Fault::KillAgent(node),
                1 => Fault::CutOff(node),
                2 => Fault::Cancel(node, if rng.bool() { Urgency::Graceful } else { Urgency::Immediate }),
                3 => Fault::DiskFull(rng.bool()),
                _ => Fault::Crash(rng.u32(..6)),
            };
            // Half of them land in the middle of the start.
            let latest = if rng.bool() { 200 } else { 150_000 };
            world.schedule(Duration::from_millis(rng.u64(..latest)), fault);
            faults.push(fault);
        }
        let lost_a_node = faults.iter().any(|fault| matches!(fault, Fault::KillAgent(_) | Fault::CutOff(_)));
        let is_explained = match world.run() {
            Some(Outcome::Succeeded) => {
                outcomes[0] += 1;
                true
            }
            Some(Outcome::Cancelled) => {
                outcomes[1] += 1;
                faults.iter().any(|fault| matches!(fault, Fault::Cancel(..)))
            }
            Some(Outcome::Failed(cause)) if cause.rank.is_some() => {
                outcomes[2] += 1;
                cause.message == "injected"
            }
            Some(Outcome::Failed(_) | Outcome::Lost(_)) => {
                outcomes[3] += 1;
                lost_a_node
                    || faults.iter().any(|fault| matches!(fault, Fault::DiskFull(true) | Fault::Cancel(..)))
            }
            // A client then finds that the agents have gone.
            None => faults.iter().any(|fault| !matches!(fault, Fault::Crash(_))),
        };
        assert!(is_explained, "seed {seed}: {faults:?} led to {:?}", world.state());
    }
    assert!(outcomes.iter().all(|count| *count > 5), "{outcomes:?}");
}

#[test]
fn one_crash_uses_one_restart_however_many_ranks_die_of_it() {
    for seed in 0..50 {
        let mut world = World::new(GANG, seed, seconds(100));
        world.schedule(seconds(10), Fault::Crash(4));
        assert_eq!(world.run(), Some(Outcome::Succeeded));
        assert_eq!((world.state().progress.restarts, &world.state().progress.starts), (1, &vec![2; 6]));
    }
}

#[test]
fn a_node_that_is_cut_off_has_no_workers_by_the_time_it_is_given_up() {
    for node in 0..3 {
        let mut world = World::new(GANG, 1, seconds(1_000));
        world.schedule(seconds(10), Fault::CutOff(node));
        let cause = world.run().unwrap().cause().cloned().unwrap();
        assert_eq!((cause.kind, cause.node), (CauseKind::NodeLost, Some(format!("node{node}"))));
        assert!(world.ended_at().unwrap() < seconds(10) + LEASE + 2 * SILENCE);
    }
}

#[test]
fn hours_with_a_full_disk_end_no_run() {
    let mut world = World::new(GANG, 1, seconds(7_200));
    world.schedule(seconds(10), Fault::DiskFull(true));
    world.schedule(seconds(3_000), Fault::Crash(0));
    assert_eq!(world.run(), Some(Outcome::Succeeded));
}

#[test]
fn nodes_may_finish_hours_apart() {
    let mut world = World::new(GANG, 1, seconds(7_200));
    for rank in 0..4 {
        world.schedule(seconds(10), Fault::Finish(rank));
    }
    assert_eq!(world.run(), Some(Outcome::Succeeded));
    assert!(world.ended_at().unwrap() > seconds(7_200));
}

#[test]
fn an_order_from_an_older_epoch_is_refused() {
    let mut world = World::new(GANG, 1, seconds(100));
    world.run_until(seconds(10));
    let member = (world.state().lease.as_ref().unwrap().node as usize + 1) % 3;
    let actions =
        world.tell(member, Input::Order(Order { epoch: 0, directive: Directive::PickPort { ticket: 9 } }));
    assert!(
        matches!(actions[..], [Action::HangUp, Action::Stop { grace: Duration::ZERO, .. }]),
        "{actions:?}"
    );
}
