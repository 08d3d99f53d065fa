//! The shipped state machine in a simulated world: first rule by rule, and in `schedules` at random.

mod dispatchers;
mod faults;
mod kept_state;
mod network;
mod schedules;
mod takeovers;
mod world;

use std::time::Duration;

use runyard_core::cause::CauseKind;
use runyard_core::event::EventKind;
use runyard_core::node_timeout::NodeTimeout;
use runyard_core::state::Outcome;
use runyard_proto::control::{Blame, LeaderCommand, LeaderMessage, NodeCommand, Stop};

use self::faults::{Fault, Target};
use self::world::{Happening, World};
use crate::timing::{KILL, LATE, SIGNAL_RACE, Timing};
use crate::{Action, Input, Replacement};

const GANG: &str = "{command: x, nodes: 3, procs: 2, restarts: 2}";
const SPARE: &str = "{command: x, nodes: 2, spares: 1, procs: 2}";
const QUEUED: Replacement = Replacement::Requeue { since: jiff::Timestamp::UNIX_EPOCH };

const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn cut(target: Target, seconds: u64) -> Fault {
    Fault::Cut { target, companion: None, from_store: true, seconds }
}

/// A world in which `job` has run for ten of its thousand seconds, and a node that works and does not lead.
fn under_way(job: &str, replacement: Replacement) -> (World, u32) {
    let mut world = World::new(job, replacement, 1, seconds(1_000));
    world.run_until(seconds(10));
    let follower = u32::from(world.state().lease.as_ref().unwrap().node == 0);
    (world, follower)
}

/// When each attempt began, and on which nodes.
fn attempts(world: &World) -> Vec<(Duration, String)> {
    let attempt = |(time, event): &(Duration, EventKind)| match event {
        EventKind::Started { nodes, .. } => Some((*time, nodes.iter().map(|(name, _)| &name[4..]).collect())),
        _ => None,
    };
    world.events.iter().filter_map(attempt).collect()
}

#[test]
fn one_crash_uses_one_restart_however_many_ranks_die_of_it() {
    for seed in runyard_seeds::seeds(50) {
        let mut world = World::new(GANG, Replacement::None, seed, seconds(100));
        world.schedule(seconds(10), Fault::Crash(4));
        assert_eq!(world.run(), Some(Outcome::Succeeded));
        assert_eq!((world.state().progress.restarts, &world.state().progress.starts), (1, &vec![2; 6]));
    }
}

#[test]
fn without_restarts_a_cut_off_node_is_the_cause_and_not_the_peers_that_died_of_it() {
    for node in 0..3 {
        let (mut world, _) = under_way("{command: x, nodes: 3}", Replacement::None);
        world.schedule(seconds(10), cut(Target::Node(node), 9_000));
        let cause = world.run().unwrap().cause().cloned().unwrap();
        assert_eq!((cause.kind, cause.node), (CauseKind::NodeLost, Some(format!("node{node}"))));
    }
}

#[test]
fn with_any_node_timeout_workers_die_before_their_ranks_move() {
    let [least, most] = [NodeTimeout::SHORTEST, NodeTimeout::LONGEST].map(|time| time.get().as_millis());
    for millis in least..=most {
        let Timing { ping, fence, stall, silence, renewal, authority, lease, .. } =
            Timing::new(format!("{millis}ms").parse().unwrap());
        assert!(fence + KILL < stall && stall + ping + KILL < silence && authority < lease, "{millis} ms");
        // One lost ping or write costs nothing.
        assert!(ping < LATE && 3 * ping < fence && 2 * renewal < authority, "{millis} ms");
    }
}

#[test]
fn the_default_times_are_those_of_the_manual() {
    let it = Timing::new(NodeTimeout::default());
    let times = [it.ping, it.fence, it.stall, it.silence, it.renewal, it.authority, it.lease, it.handover()];
    assert_eq!(times, [3, 20, 24, 30, 10, 25, 30, 55].map(seconds));
}

#[test]
fn a_spare_takes_over_in_the_stated_time_and_uses_no_restart() {
    let kill = |target| Fault::Kill { target, replaced: false };
    for timeout in [NodeTimeout::SHORTEST, NodeTimeout::default(), NodeTimeout::LONGEST] {
        let timing = Timing::new(timeout);
        let (_, follower) = under_way(SPARE, Replacement::None);
        for (fault, time) in [
            (kill(Target::Node(follower)), Duration::ZERO),
            (cut(Target::Node(follower), 9_000), timing.silence),
            (kill(Target::Leader), seconds(3)),
            (cut(Target::Leader, 9_000), timing.fence + timing.lease + timing.handover() + seconds(12)),
        ] {
            let mut world = World::with_timeout(SPARE, Replacement::None, 1, seconds(1_000), Some(timeout));
            world.schedule(seconds(10), fault);
            let end = (world.run(), world.state().progress.restarts);
            assert_eq!(end, (Some(Outcome::Succeeded), 0), "{timeout} {fault:?}");
            let (attempts, latest) = (attempts(&world), seconds(10) + time + seconds(9));
            assert!(attempts.len() == 2 && attempts[1].0 < latest, "{timeout} {fault:?}: {attempts:?}");
        }
    }
}

#[test]
fn a_leader_that_is_cut_off_from_all_but_the_store_gives_way() {
    let (mut world, _) = under_way(SPARE, Replacement::None);
    world.schedule(
        seconds(10),
        Fault::Cut { target: Target::Leader, companion: None, from_store: false, seconds: 9_000 },
    );
    assert_eq!(world.run(), Some(Outcome::Succeeded));
}

#[test]
fn a_whole_gang_that_is_cut_off_from_the_store_stops_before_its_replacement_starts() {
    let (mut world, _) = under_way("{command: x, nodes: 2, restarts: 1}", Replacement::PerNode);
    let both = Fault::Cut { target: Target::Node(0), companion: Some(1), from_store: true, seconds: 9_000 };
    world.schedule(seconds(10), both);
    assert_eq!((world.run(), attempts(&world).len()), (Some(Outcome::Succeeded), 2));
}

#[test]
fn a_range_shrinks_and_grows_again() {
    let (mut world, follower) = under_way("{command: x, nodes: '2:3', procs: 2}", Replacement::None);
    world.schedule(seconds(10), cut(Target::Node(follower), 500));
    for (time, size) in [(100, 4), (600, 6)] {
        world.run_until(seconds(time));
        assert_eq!(
            Vec::from_iter(world.workers.values().map(|worker| worker.world_size)),
            vec![size; size as usize]
        );
    }
    assert_eq!((world.run(), world.state().progress.restarts), (Some(Outcome::Succeeded), 0));
    assert_eq!(world.state().progress.starts, [3; 6]);
}

#[test]
fn a_lost_node_that_cannot_be_spared_uses_one_restart_on_any_backend() {
    for (replacement, requeues) in [(Replacement::None, 0), (Replacement::PerNode, 0), (QUEUED, 1)] {
        // The loss of a batch host comes as a preemption.
        for node in requeues..3 {
            let (mut world, _) = under_way(GANG, replacement);
            world.schedule(
                seconds(10),
                Fault::Kill { target: Target::Node(node), replaced: replacement == Replacement::None },
            );
            assert_eq!(world.run(), Some(Outcome::Succeeded), "{replacement:?} {node}");
            let progress = &world.state().progress;
            assert_eq!((progress.restarts, progress.requeues), (1, requeues), "{replacement:?} {node}");
        }
    }
}

#[test]
fn preemption_uses_no_restart() {
    for (replacement, node) in [Replacement::PerNode, QUEUED]
        .into_iter()
        .flat_map(|replacement| (0..3).map(move |node| (replacement, node)))
    {
        let (mut world, _) = under_way("{command: x, nodes: 3}", replacement);
        (1..=4).for_each(|round| world.schedule(seconds(200 * round), Fault::Preempt(Target::Node(node))));
        assert_eq!((world.run(), &world.state().progress.starts), (Some(Outcome::Succeeded), &vec![5; 3]));
    }
}

#[test]
fn a_worker_that_answers_a_queues_signal_before_its_agent_gets_it_starts_again() {
    for failure in [None, Some(("saved, and left with status 1", Blame::Itself))] {
        let (mut world, _) = under_way("{command: x}", QUEUED);
        world.at(seconds(20), Happening::Exit { rank: 0, serial: world.workers[&0].serial, failure });
        world.schedule(seconds(20) + SIGNAL_RACE / 2, Fault::Preempt(Target::Leader));
        assert_eq!((world.run(), attempts(&world).len()), (Some(Outcome::Succeeded), 2), "{failure:?}");
    }
}

#[test]
fn a_service_that_fails_because_the_others_have_finished_is_no_failure() {
    let job = "{roles: {learner: {command: x}, actor: {command: x, service: true}}}";
    for (replacement, blame) in
        [(Replacement::None, Blame::Itself), (QUEUED, Blame::Itself), (QUEUED, Blame::Peer)]
    {
        let (mut world, _) = under_way(job, replacement);
        let (serial, failure) = (world.workers[&1].serial, Some(("the learner has gone", blame)));
        world.schedule(seconds(20), Fault::Finish(0));
        world.at(seconds(20) + SIGNAL_RACE / 5, Happening::Exit { rank: 1, serial, failure });
        assert_eq!(world.run(), Some(Outcome::Succeeded), "{replacement:?} {blame:?}");
    }
}

#[test]
fn three_allocations_make_up_the_time_limit_and_queueing_does_not_count() {
    for replacement in [Replacement::None, Replacement::PerNode, QUEUED] {
        let mut world = World::new(
            "{command: x, nodes: 2, time: 170m, allocation_time: 1h}",
            replacement,
            1,
            seconds(40_000),
        );
        let cause = world.run().unwrap().cause().cloned().unwrap();
        assert_eq!(cause.message, "the time limit of 2h50m was reached");
        let progress = &world.state().progress;
        assert_eq!(
            (progress.restarts, &progress.starts, progress.ran.as_secs() / 10),
            (0, &vec![3; 2], 1_020)
        );
    }
}

#[test]
fn a_node_that_keeps_failing_or_is_sick_is_left_out() {
    let (mut world, _) = under_way("{command: x, nodes: 2, spares: 1, restarts: 5}", Replacement::None);
    [20, 40].into_iter().for_each(|time| world.schedule(seconds(time), Fault::Crash(1)));
    assert_eq!(world.run(), Some(Outcome::Succeeded));
    assert_eq!(Vec::from_iter(attempts(&world).into_iter().map(|(_, nodes)| nodes)), ["01", "01", "02"]);

    let mut world =
        World::new("{command: x, nodes: 2, spares: 1, health: x}", Replacement::None, 1, seconds(9));
    world.sick.insert(0);
    assert_eq!((world.run(), &*attempts(&world)[0].1), (Some(Outcome::Succeeded), "21"));
}

#[test]
fn a_hang_names_the_odd_rank_and_ends_with_124() {
    let (mut world, _) = under_way("{command: x, nodes: 3, procs: 2, hang_timeout: 1m}", Replacement::None);
    world.schedule(seconds(100), Fault::Hang(4));
    let cause = world.run().unwrap().cause().cloned().unwrap();
    assert_eq!((cause.kind, cause.rank, cause.exit_code), (CauseKind::Hang, Some(4), 124));
    assert_eq!(world.ended_at.unwrap().as_secs(), 160);
}

#[test]
fn young_deaths_are_spaced_out_but_for_the_first_restart() {
    let mut world = World::new("{command: x, restarts: 6}", Replacement::None, 1, seconds(100));
    (0..900).for_each(|tenth| world.schedule(Duration::from_millis(100 * tenth), Fault::Crash(0)));
    assert!(matches!(world.run(), Some(Outcome::Failed(_))));
    let restarts = world.events.iter().filter(|(_, event)| matches!(event, EventKind::Restarting { .. }));
    let pauses: Vec<Duration> =
        restarts.zip(&attempts(&world)[1..]).map(|((died, _), (began, _))| *began - *died).collect();
    // Stopping takes up to three seconds, and is part of the pause.
    assert!(pauses[0] < seconds(4) && pauses[3] >= seconds(4) && pauses[5].as_secs() == 16, "{pauses:?}");
    assert!(world.state().progress.warnings[0].starts_with("7 attempts in a row have died the same way"));
}

#[test]
fn two_thousand_nodes_restart_with_work_linear_in_their_number() {
    let effort_per_node = |nodes: usize| {
        let mut world = World::new(
            &format!("{{command: x, nodes: {nodes}, restarts: 1}}"),
            Replacement::None,
            1,
            seconds(99),
        );
        world.schedule(seconds(4), Fault::Crash(7));
        world.run_until(seconds(4));
        let before = world.effort;
        world.run_until(seconds(10));
        assert_eq!((world.workers.len(), &world.state().progress.starts), (nodes, &vec![2; nodes]));
        (world.effort - before) / nodes
    };
    let (few, many) = (effort_per_node(100), effort_per_node(2_000));
    assert!(many <= few + few / 5, "{few} steps for each of 100 nodes, {many} for each of 2,000");
}

#[test]
fn hours_with_a_full_disk_end_no_run() {
    for replacement in [Replacement::None, QUEUED] {
        let mut world = World::new(GANG, replacement, 1, seconds(7_200));
        world.schedule(seconds(10), Fault::DiskFull { seconds: 99_000 });
        world.schedule(seconds(3_000), Fault::Crash(0));
        assert_eq!(world.run(), Some(Outcome::Succeeded));
    }
}

#[test]
fn nodes_may_finish_hours_apart() {
    let mut world = World::new(GANG, Replacement::None, 1, seconds(7_200));
    for rank in 0..4 {
        world.schedule(seconds(10), Fault::Finish(rank));
    }
    assert_eq!(world.run(), Some(Outcome::Succeeded));
    assert!(world.ended_at.unwrap() > seconds(7_200));
}

#[test]
fn an_order_from_an_older_epoch_is_refused() {
    let (mut world, follower) = under_way(GANG, Replacement::None);
    let order =
        LeaderMessage { epoch: 0, command: LeaderCommand::Node(NodeCommand::PickPort { request_id: 9 }) };
    let actions = world.tell(follower as usize, Input::FromLeader(order));
    assert!(
        matches!(
            actions[..],
            [Action::HangUp, Action::Node(NodeCommand::Stop(Stop { grace: Duration::ZERO, .. }))]
        ),
        "{actions:?}"
    );
}
