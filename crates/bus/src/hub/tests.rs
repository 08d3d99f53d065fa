mod world;

use std::iter::repeat_n;

use bytes::Bytes;
use runyard_proto::directory::{RankState, RoleEntry};

use self::world::Step::{self, Barrier, Consume, Emit, Fetch, Subscribe};
use self::world::{World, id_of, request};
use super::AttachPeer;
use super::credit::LARGEST_BUDGET;
use super::links::{TIMEOUT_TICKS, TIMEOUT_TICKS_IN_RUN};
use crate::frames::{BusFrame, MESSAGE_BYTES};
use crate::requests::{Attachment, Topology, WorkerHello, WorkerNotice, WorkerRequest};

const ALL: Step = Subscribe { latest: false };
const LARGE: usize = 400_000;

/// Two to five workers on up to three hubs.
fn random_world(seed: u64) -> World {
    let mut rng = fastrand::Rng::with_seed(seed);
    let places = Vec::from_iter((0..rng.usize(2..=5)).map(|_| rng.usize(..3)));
    let mut world = World::new(seed, &places);
    world.faults = [0.0, 0.02, 0.15][rng.usize(..3)];
    world
}

fn flood(world: &mut World, count: usize) -> Vec<Step> {
    let mut size = || [9, 100, 20_000, LARGE][world.rng.usize(..4)];
    (0..count).map(|_| Emit { bytes: size(), node: None }).collect()
}

fn large(count: usize, node: i64) -> impl Iterator<Item = Step> {
    repeat_n(Emit { bytes: LARGE, node: Some(node) }, count)
}

fn assert_all_heard_all(world: &World, seed: u64) {
    for (rank, worker) in world.workers.iter().enumerate() {
        assert!(worker.steps.is_empty(), "seed {seed}: rank {rank} is stuck at {:?}", worker.steps[0]);
        for sender in world.workers.iter().filter(|sender| sender.member != worker.member) {
            let taken = worker.taken.get(&sender.member.unwrap()).cloned().unwrap_or_default();
            assert_eq!(taken, Vec::from_iter(0..sender.emitted), "seed {seed}, rank {rank}");
        }
    }
}

fn assert_bounded(world: &World) {
    let most = world.workers.iter().flat_map(|worker| worker.queued_bytes().into_values()).max();
    assert!(most.unwrap_or(0) <= LARGEST_BUDGET + LARGE as u64 + 128, "{most:?}");
}

fn is_overdraft(notice: &WorkerNotice) -> bool {
    matches!(notice, WorkerNotice::Overdraft { .. })
}

fn has_passed(world: &World, rank: usize) -> bool {
    world.workers[rank].count(|notice| matches!(notice, WorkerNotice::Passed { .. })) > 0
}

#[test]
fn after_a_barrier_each_message_arrives_once_and_in_order() {
    for seed in runyard_seeds::seeds(60) {
        let mut world = random_world(seed);
        for rank in 0..world.workers.len() {
            let steps = [ALL, Consume, Barrier].into_iter().chain(flood(&mut world, 50));
            world.connect(rank, WorkerHello::default(), steps);
            (0..world.rng.usize(..20)).for_each(|_| _ = world.step());
        }
        world.run(assert_bounded);
        assert_all_heard_all(&world, seed);
    }
}

#[test]
fn once_any_worker_has_passed_every_hub_has_every_subscription() {
    for seed in runyard_seeds::seeds(500) {
        let mut world = random_world(seed);
        for rank in 0..world.workers.len() {
            world.connect(rank, WorkerHello::default(), [Barrier, ALL, Barrier]);
            (0..world.rng.usize(..6)).for_each(|_| _ = world.step());
        }
        world.run(|world| {
            if world.workers.iter().any(|worker| worker.steps.is_empty()) {
                for hub in world.hubs.iter().filter(|hub| !hub.locals.is_empty()) {
                    let subscribed = hub.members.values().filter(|member| !member.topics.is_empty());
                    assert_eq!(subscribed.count(), world.workers.len(), "seed {seed}");
                }
            }
        });
        assert_all_heard_all(&world, seed);
    }
}

#[test]
fn workers_that_emit_all_before_they_receive_do_not_deadlock() {
    for seed in runyard_seeds::seeds(8) {
        let mut world = random_world(seed);
        for rank in 0..world.workers.len() {
            // One that is done early waits in the barrier, with its queue full.
            let count = if rank == 0 { 90 } else { world.rng.usize(..90) };
            let steps = [ALL, Barrier].into_iter().chain(flood(&mut world, count)).chain([Barrier, Consume]);
            world.connect(rank, WorkerHello::default(), steps);
        }
        world.run(|_| {});
        assert_all_heard_all(&world, seed);
        assert!(world.workers[0].count(is_overdraft) > 0, "seed {seed}");
    }
}

#[test]
fn a_chain_behind_a_slow_receiver_waits_in_bounded_memory_and_a_ring_goes_on() {
    for is_ring in [false, true] {
        let mut world = World::new(0, &[0, 1, 2]);
        for rank in 0..3 {
            let count = if rank < 2 || is_ring { 40 } else { 0 };
            let steps = [ALL, Barrier].into_iter().chain(large(count, (rank as i64 + 1) % 3));
            world.connect(rank, WorkerHello::default(), steps);
        }
        world.run(if is_ring { |_: &World| {} } else { assert_bounded });
        assert_eq!(world.workers[0].steps.is_empty(), is_ring);
        assert_eq!(world.workers.iter().any(|worker| worker.count(is_overdraft) > 0), is_ring);
        if !is_ring {
            assert_eq!(
                world.hubs[1].explain(world.workers[1].member.unwrap()),
                "node 2 to take its messages"
            );
        }

        world.workers.iter_mut().for_each(|worker| worker.steps.push_back(Consume));
        world.run(|_| {});
        assert_eq!(world.workers[1].taken.values().next(), Some(&Vec::from_iter(0..40)));
    }
}

#[test]
fn an_overdraft_has_a_limit() {
    let mut world = World::new(0, &[0, 0]);
    let members = [0, 1].map(|rank| world.connect(rank, WorkerHello::default(), [ALL, Barrier]));
    world.run(|_| {});
    let (hub, body) = (&mut world.hubs[0], Bytes::from(vec![0; MESSAGE_BYTES / 64]));
    for (from, other) in [(members[0], members[1]), (members[1], members[0])] {
        let message = || BusFrame { form: 0, head: r#"{"topic":"data"}"#.into(), body: body.clone() };
        (0..128).for_each(|_| hub.on_frame(from, message()).unwrap());
        hub.on_frame(from, request(&WorkerRequest::Credit)).unwrap();
        *hub.outbox(from).unwrap() = Default::default();
        hub.on_frame(from, request(&WorkerRequest::Stalled { held: vec![(other, 1 << 32)], in_emit: true }))
            .unwrap();
    }
    let outbox = hub.outbox(members[0]).unwrap();
    let last = std::iter::from_fn(|| Some(outbox.pop(usize::MAX)).filter(|piece| !piece.is_empty())).last();
    assert!(last.unwrap().ends_with(br#"{"overdraft":{"bytes":null}}"#));
}

#[test]
fn a_restarted_worker_rejoins_and_its_peers_are_told_after_its_last_message() {
    for seed in runyard_seeds::seeds(60) {
        let mut world = random_world(seed);
        for rank in 0..world.workers.len() {
            let steps = [ALL, Consume, Barrier].into_iter().chain(flood(&mut world, 30));
            world.connect(rank, WorkerHello::default(), steps);
        }
        while !(0..world.workers.len()).all(|rank| has_passed(&world, rank)) {
            world.hubs.iter_mut().for_each(super::Hub::tick);
            (0..30).for_each(|_| _ = world.step());
        }
        let (old, emitted) = (world.workers[0].member.unwrap(), world.workers[0].emitted);
        world.kill(0);
        let steps = [ALL, Consume, Barrier].into_iter().chain(flood(&mut world, 10));
        let new = world.connect(0, WorkerHello::default(), steps);
        world.run(|world| {
            for worker in world.workers[1..]
                .iter()
                .filter(|it| it.notices.contains(&WorkerNotice::Left { member: old }))
            {
                let queued = worker.queue.iter().filter(|(from, _)| *from == old).count();
                assert_eq!(
                    worker.taken.get(&old).map_or(0, Vec::len) + queued,
                    emitted as usize,
                    "seed {seed}"
                );
            }
        });
        for worker in &world.workers[1..] {
            assert!(worker.steps.is_empty(), "seed {seed}");
            assert_eq!(
                worker.count(|notice| *notice == WorkerNotice::Left { member: old }),
                1,
                "seed {seed}"
            );
            assert_eq!(worker.count(|notice| matches!(notice, WorkerNotice::Joined { node_id: 0, .. })), 2);
            assert_eq!(worker.taken[&new], Vec::from_iter(0..10), "seed {seed}");
        }
    }
}

#[test]
fn an_earlier_attempt_lets_nobody_through_a_barrier() {
    let mut world = World::new(0, &[0, 1]);
    (0..2).for_each(|rank| _ = world.connect(rank, WorkerHello::default(), [Barrier, Barrier]));
    world.run(|_| {});
    assert!(!world.hubs[0].expects(0, 1));
    (0..2).for_each(|rank| world.kill(rank));
    let member = world.connect(0, WorkerHello::default(), [Barrier]);
    world.run(|_| {});
    assert_eq!(world.hubs[0].explain(member), "rank 1 of role default to connect");
    world.connect(1, WorkerHello::default(), []);
    world.run(|_| {});
    assert_eq!(world.hubs[0].explain(member), "rank 1 to call barrier()");
    assert!(!has_passed(&world, 0));

    world.directory.roles[0].workers[1] = RankState::Succeeded;
    world.publish_directory();
    world.run(|_| {});
    assert!(has_passed(&world, 0));
}

#[test]
fn a_barrier_waits_for_the_roles_that_are_due_and_asked_for() {
    for (is_due, roles, passes) in [(true, None, false), (false, None, true), (true, Some("default"), true)] {
        let mut world = World::new(0, &[0]);
        world.directory.roles.push(RoleEntry {
            name: "later".into(),
            is_due,
            first_rank: 1,
            workers: vec![],
        });
        world.publish_directory();
        let roles = roles.map(|role| vec![role.to_owned()]);
        world.connect(0, WorkerHello { roles, ..WorkerHello::default() }, [Barrier]);
        world.run(|_| {});
        assert_eq!(has_passed(&world, 0), passes);
    }
}

#[test]
fn a_latest_subscription_gets_the_newest_and_slows_nobody() {
    let mut world = World::new(0, &[0, 1]);
    let sender = world.connect(0, WorkerHello::default(), [Barrier].into_iter().chain(large(60, 1)));
    world.connect(1, WorkerHello::default(), [Subscribe { latest: true }, Barrier]);
    world.run(|world| assert!(world.workers[1].queue.is_empty()));
    assert_eq!(world.workers[0].emitted, 60);
    world.workers[1].steps.extend([Consume, Fetch, Fetch]);
    world.run(|_| {});
    world.workers[0].steps.extend(large(3, 1));
    world.run(|_| {});
    assert_eq!(world.workers[1].taken[&sender], [59, 60]);
}

#[test]
fn workers_are_peers_if_either_attaches_to_the_other() {
    let peers = |topology, attach_to: &[Attachment]| {
        let mut world = World::new(0, &[0, 0, 1, 1]);
        for rank in 0..4 {
            let attach_to = if rank == 3 { attach_to.to_vec() } else { Vec::new() };
            world.connect(rank, WorkerHello { topology, attach_to, ..WorkerHello::default() }, [Barrier]);
        }
        world.run(|_| {});
        assert!((0..4).all(|rank| has_passed(&world, rank)));
        Vec::from_iter(
            world.workers.iter().map(|it| it.count(|notice| matches!(notice, WorkerNotice::Joined { .. }))),
        )
    };
    assert_eq!(peers(Topology::Mesh, &[]), [3, 3, 3, 3]);
    assert_eq!(peers(Topology::Star, &[]), [3, 1, 1, 1]);
    assert_eq!(peers(Topology::Star, &[Attachment::Node(1)]), [3, 2, 1, 2]);
    assert_eq!(peers(Topology::Alone, &[]), [0, 0, 0, 0]);
    assert_eq!(peers(Topology::Alone, &[Attachment::Ranks(1, 3)]), [0, 1, 1, 2]);
    assert_eq!(peers(Topology::Alone, &[Attachment::Role("default".into())]), [1, 1, 1, 3]);
}

#[test]
fn a_silent_hub_of_the_run_is_waited_for_and_then_fails_the_workers() {
    let mut world = World::new(0, &[0, 1]);
    (0..2).for_each(|rank| _ = world.connect(rank, WorkerHello::default(), [ALL, Consume, Barrier]));
    world.run(|_| {});
    world.workers[0].steps.extend(large(30, 1));
    (0..3).for_each(|_| _ = world.step());
    world.partition(TIMEOUT_TICKS_IN_RUN - 5, &[0, 1]);
    world.run(assert_bounded);
    assert_all_heard_all(&world, 0);

    world.partition(TIMEOUT_TICKS_IN_RUN + 1, &[0]);
    world.step();
    assert_eq!(world.workers[0].count(|notice| matches!(notice, WorkerNotice::Failed { .. })), 1);
}

#[test]
fn a_hub_of_another_run_is_given_up_on_aloud_and_can_come_back() {
    let mut world = World::new(0, &[0, 1]);
    world.directory.endpoints.clear();
    for (hub, run) in ["ours", "theirs"].into_iter().enumerate() {
        (world.directory.run, world.directory.roles[0].is_due) = (run.into(), false);
        world.hubs[hub].set_directory(world.directory.clone());
    }
    let attach_to = vec![Attachment::Address("tcp://other:1".into())];
    let sender = world.connect(
        0,
        WorkerHello { attach_to, ..WorkerHello::default() },
        [Barrier].into_iter().chain(large(2, 1)),
    );
    world.connect(1, WorkerHello::default(), [ALL, Consume]);
    world.run(|_| {});
    assert_eq!(world.hubs[0].explain(sender), "tcp://other:1 to answer");
    world.hubs[0].on_reach("tcp://other:1", AttachPeer::Worker(id_of(1), 1));
    world.hubs[0].on_carrier(id_of(1));
    world.run(|_| {});
    assert_eq!(world.hubs[0].explain(sender), "node 1 of run theirs to call barrier()");
    world.workers[1].steps.push_back(Barrier);
    world.run(|_| {});

    // Only one end times out, and both must start afresh.
    world.partition(TIMEOUT_TICKS + 1, &[0]);
    world.run(|_| {});
    world.workers[0].steps.extend(large(2, 1));
    world.run(|_| {});
    assert_eq!(world.workers[1].taken[&sender], [0, 1, 2, 3]);
    assert_eq!(world.workers[0].count(|notice| matches!(notice, WorkerNotice::Warning { .. })), 1);
    for worker in &world.workers {
        assert_eq!(worker.count(|notice| matches!(notice, WorkerNotice::Left { .. })), 1);
        assert_eq!(worker.count(|notice| matches!(notice, WorkerNotice::Joined { .. })), 2);
    }
}

#[test]
fn a_clean_exit_waits_for_the_hubs_that_still_have_workers() {
    let mut world = World::new(0, &[0, 0, 1]);
    let members = [0, 1, 2].map(|rank| world.connect(rank, WorkerHello::default(), [Barrier]));
    world.run(|_| {});
    (world.workers[0].member, world.workers[2].member) = (None, None);
    let marks = world.hubs[0].leave(members[0]);
    assert!(!world.hubs[0].has_reached(&marks));
    world.hubs[1].leave(members[2]);
    world.run(|_| {});
    assert!(world.hubs[0].has_reached(&marks));
    let marks = world.hubs[0].leave(members[1]);
    assert!(world.hubs[0].has_reached(&marks));
}
