//! The quick times, which hold by default while something can take over from a silent node.

use std::time::Duration;

use runyard_core::event::EventKind;
use runyard_core::node_timeout::NodeTimeout;
use runyard_core::state::Outcome;
use runyard_seeds::seeds;

use super::faults::{Fault, Target};
use super::world::World;
use super::{GANG, QUEUED, SPARE, attempts, cut, seconds};
use crate::Replacement;
use crate::timing::{
    KILL, STALLED_HANDOVER, STANDBY_AUTHORITY, STANDBY_HANDOVER, STANDBY_LEASE, STORE_STALL, Timing,
};

const BACKENDS: [Replacement; 3] = [Replacement::None, Replacement::PerNode, QUEUED];

/// A world at any moment between two renewals, and the working nodes that do not lead.
fn begun(job: &str, replacement: Replacement, seed: u64) -> (World, Vec<Target>) {
    let mut world = World::new(job, replacement, seed, seconds(200));
    world.run_until(Duration::from_millis(fastrand::Rng::with_seed(seed).u64(10_000..22_000)));
    let leader = world.state().lease.as_ref().unwrap().node;
    let others = (0..world.plan.roles[0].working_nodes()).filter(|node| *node != leader);
    (world, others.map(Target::Node).collect())
}

#[test]
fn under_the_quick_times_workers_die_before_their_ranks_move() {
    let Timing { ping, gap, fence, stall, silence, renewal, .. } =
        Timing::new(NodeTimeout::default()).quickened(true);
    assert!(fence + KILL < silence && stall + ping + KILL < silence);
    assert!(STANDBY_AUTHORITY + KILL < STANDBY_HANDOVER && STORE_STALL + silence <= STALLED_HANDOVER);
    // A suspension of the whole job, or one late write, costs nothing.
    assert!(gap + 2 * ping < fence && renewal + 2 * ping < STANDBY_LEASE && 2 * renewal < STANDBY_AUTHORITY);
}

#[test]
fn a_silent_node_is_replaced_within_10_s_and_a_silent_leader_within_25() {
    for seed in seeds(100) {
        let nodes = ["2, spares: 1", "7, spares: 2", "'2:4'"][seed as usize % 3];
        for (is_leader, from_store, limit) in
            [(false, true, 10), (false, false, 10), (true, true, 25), (true, false, 25)]
        {
            let (mut world, others) =
                begun(&format!("{{command: x, grace: 0s, nodes: {nodes}}}"), Replacement::None, seed);
            let (target, time) = (if is_leader { Target::Leader } else { others[0] }, world.time);
            world.schedule(time, Fault::Cut { target, companion: None, from_store, seconds: 9_000 });
            world.run_until(time + seconds(limit));
            let story = format!("{target:?} {from_store} at {time:?}: {:#?}", world.events);
            assert_eq!(attempts(&world).len(), 2, "{story}");
            assert_eq!((world.run(), attempts(&world).len()), (Some(Outcome::Succeeded), 2), "{story}");
        }
    }
}

#[test]
fn a_restart_is_used_as_soon() {
    for seed in seeds(30) {
        for (is_leader, limit) in [(false, 10), (true, 25)] {
            let (mut world, others) = begun(GANG, BACKENDS[seed as usize % 3], seed);
            let time = world.time;
            world.schedule(time, cut(if is_leader { Target::Leader } else { others[0] }, 40));
            world.run_until(time + seconds(limit));
            assert!(world.events.iter().any(|(_, event)| matches!(event, EventKind::Restarting { .. })));
            assert_eq!(world.run(), Some(Outcome::Succeeded));
        }
    }
}

#[test]
fn slow_messages_and_a_store_that_stalls_for_a_minute_cost_nothing() {
    let jobs = [GANG, SPARE, "{command: x, restarts: 1}", "{command: x, nodes: 2, spares: 2}"];
    for seed in seeds(120) {
        let (mut world, _) = begun(jobs[seed as usize % 4], BACKENDS[seed as usize % 3], seed);
        let time = world.time;
        // A node that is missing cannot back the leader.
        if world.plan.nodes() == 4 && world.state().lease.as_ref().unwrap().node != 3 {
            world.schedule(time, cut(Target::Node(3), 9_000));
        }
        world.schedule(time + seconds(15), Fault::StoreStall { seconds: 60 });
        world.schedule(time + seconds(if seed % 5 < 2 { 15 } else { 90 }), Fault::Delays { seconds: 60 });
        assert_eq!(
            (world.run(), attempts(&world).len()),
            (Some(Outcome::Succeeded), 1),
            "{:#?}",
            world.events
        );
    }
}

#[test]
fn once_nothing_can_take_over_a_cut_of_12_s_is_sat_out() {
    for seed in seeds(60) {
        for job in ["{command: x, nodes: 3}", "{command: x, nodes: 3, restarts: 1}", SPARE] {
            let (mut world, others) = begun(job, Replacement::None, seed);
            let (time, is_spent) = (world.time, world.plan.may_lose_a_node());
            match world.plan.restarts {
                _ if !is_spent => {}
                0 => world.schedule(time, Fault::Kill { target: others[0], replaced: false }),
                _ => world.schedule(time, Fault::Crash(0)),
            }
            let target = if seed % 2 == 0 { Target::Leader } else { Target::Node(2) };
            world.schedule(time + seconds(10), cut(target, 12));
            let end = (world.run(), attempts(&world).len());
            assert_eq!(end, (Some(Outcome::Succeeded), 1 + usize::from(is_spent)), "{job} {target:?}");
        }
    }
}

#[test]
fn a_short_cut_of_more_nodes_than_there_are_spares_ends_no_run() {
    for seed in seeds(60) {
        let (mut world, others) =
            begun("{command: x, nodes: 4, spares: 1}", BACKENDS[seed as usize % 3], seed);
        for target in &others[..2 + seed as usize % 2] {
            world.schedule(world.time, cut(*target, 5 + seed % 15));
        }
        assert_eq!(world.run(), Some(Outcome::Succeeded), "{:#?}", world.events);
    }
}
