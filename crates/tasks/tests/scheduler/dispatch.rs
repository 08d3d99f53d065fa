//! One test for each rule of dispatch.

use std::time::Duration;

use runyard_tasks::protocol::AttemptResult;
use runyard_tasks::{Capacity, NewTask, ResourceRequest, StageSpec, TaskEnd, TaskSpec, WHOLE};

use crate::cluster::{Cluster, GIB, cpus, needing, node};

const SECOND: Duration = Duration::from_secs(1);

fn gpus(thousandths: u32) -> TaskSpec {
    needing(ResourceRequest { gpus: thousandths, ..ResourceRequest::default() })
}

fn memory(bytes: u64) -> TaskSpec {
    needing(ResourceRequest { memory: Some(bytes), ..ResourceRequest::default() })
}

#[test]
fn stages_are_served_in_turn() {
    let mut cluster = Cluster::of(&[node(1)]);
    [4, 2, 1].into_iter().for_each(|count| _ = cluster.stage(count, TaskSpec::default()));
    cluster.run(|_| AttemptResult::Succeeded);
    assert_eq!(cluster.order(), [0, 4, 6, 1, 5, 2, 3]);
}

fn order_when_the_first_fails_once(prioritize_retry: bool) -> Vec<u32> {
    let mut cluster = Cluster::of(&[node(1)]);
    cluster.stage_with(
        &StageSpec { prioritize_retry, ..StageSpec::default() },
        5,
        TaskSpec { retries: 1, ..cpus(1) },
    );
    cluster.run(|start| {
        if (start.task, start.attempt) == (0, 0) { AttemptResult::Failed } else { AttemptResult::Succeeded }
    });
    cluster.order()
}

#[test]
fn first_tries_go_before_retries() {
    assert_eq!(order_when_the_first_fails_once(false), [0, 1, 2, 3, 4, 0]);
}

#[test]
fn retries_go_first_when_prioritized() {
    // Task 1 was in the node's queue already.
    assert_eq!(order_when_the_first_fails_once(true), [0, 1, 0, 2, 3, 4]);
}

#[test]
fn tasks_go_by_id_whatever_the_order_in_which_they_became_ready() {
    let mut cluster = Cluster::of(&[node(3)]);
    let stage = cluster.stage(3, TaskSpec::default());
    [2, 0, 1].into_iter().for_each(|earlier| _ = cluster.add_after(stage, &[earlier]));
    cluster.dispatch();
    (0..3).for_each(|task| cluster.report(task, AttemptResult::Succeeded));
    cluster.dispatch();
    assert_eq!(cluster.order()[3..], [3, 4, 5]);
}

#[test]
fn a_task_goes_to_the_least_loaded_node() {
    let mut cluster = Cluster::of(&[node(2), node(8)]);
    cluster.stage(6, TaskSpec::default());
    cluster.dispatch();
    // The small node is half full after one task, and the large one after four.
    assert_eq!([0, 1, 2, 3, 4, 5].map(|task| cluster.start_of(task).node), [0, 1, 1, 1, 1, 0]);
}

#[test]
fn a_task_goes_only_where_its_cpus_gpus_and_memory_fit() {
    let nodes = [node(1), node(4), Capacity { gpus: 1, ..node(1) }, Capacity { memory: 99 * GIB, ..node(1) }];
    for (spec, expected) in [(cpus(3), 1), (gpus(WHOLE), 2), (memory(50 * GIB), 3)] {
        let mut cluster = Cluster::of(&nodes);
        cluster.stage(2, spec);
        cluster.dispatch();
        assert_eq!((cluster.running(), cluster.start_of(0).node), (vec![0], expected));
    }
}

#[test]
fn a_node_keeps_to_its_cap_on_running_tasks() {
    let mut cluster = Cluster::of(&[Capacity { slots: 2, ..node(16) }]);
    cluster.stage(9, TaskSpec::default());
    cluster.dispatch();
    assert_eq!(cluster.running(), [0, 1]);
}

#[test]
fn fractions_of_a_gpu_pack_onto_one_device() {
    let mut cluster = Cluster::of(&[Capacity { gpus: 4, ..node(16) }]);
    let stage = cluster.stage(0, TaskSpec::default());
    for part in [500, 600, 400, 500, 2 * WHOLE] {
        cluster.scheduler.add(NewTask::new(stage, gpus(part)));
    }
    cluster.stage(1, TaskSpec::default());
    cluster.dispatch();
    let devices = [0, 1, 2, 3, 4, 5].map(|task| Vec::from_iter(cluster.start_of(task).grant.device_places()));
    assert_eq!(devices, [vec![0], vec![1], vec![1], vec![0], vec![2, 3], vec![]]);
}

#[test]
fn a_fraction_of_a_gpu_is_never_split_between_devices() {
    let mut cluster = Cluster::of(&[Capacity { gpus: 2, ..node(16) }]);
    cluster.stage(3, gpus(600));
    cluster.dispatch();
    assert_eq!(cluster.running(), [0, 1]);
}

#[test]
fn memory_that_is_not_asked_for_follows_the_cpus_on_each_node() {
    let mut cluster =
        Cluster::of(&[Capacity { memory: 8_000, ..node(4) }, Capacity { memory: 80_000, ..node(8) }]);
    cluster.stage(2, cpus(2));
    cluster.dispatch();
    let memory = [0, 1].map(|task| (cluster.start_of(task).node, cluster.start_of(task).grant.memory));
    assert_eq!(memory, [(0, 4_000), (1, 20_000)]);
}

/// Task 0 holds half of the node, task 1 needs all of it, and small ones follow.
fn crowd_behind_a_large_task() -> Cluster {
    let mut cluster = Cluster::of(&[node(4)]);
    [(1, 2), (1, 4), (100, 1)].into_iter().for_each(|(count, size)| _ = cluster.stage(count, cpus(size)));
    cluster.dispatch();
    cluster
}

#[test]
fn smaller_tasks_pass_one_that_does_not_fit_yet() {
    let mut cluster = crowd_behind_a_large_task();
    (2..50).for_each(|task| cluster.succeed(task));
    assert_eq!(cluster.running(), [0, 50, 51]);
}

#[test]
fn smaller_tasks_cannot_starve_a_large_one() {
    let mut cluster = crowd_behind_a_large_task();
    [0, 2, 3].into_iter().for_each(|task| cluster.succeed(task));
    assert_eq!(cluster.running(), [1]);
}

#[test]
fn a_large_task_is_not_starved_by_a_stream_of_short_ones() {
    let mut cluster = Cluster::of(&[node(4), node(4)]);
    cluster.stage(5_000, TaskSpec::default());
    cluster.dispatch();
    (0..20).for_each(|_| cluster.succeed(cluster.oldest().unwrap().task));
    cluster.stage(1, cpus(4));
    while !cluster.order().ends_with(&[5_000]) {
        cluster.succeed(cluster.oldest().unwrap().task);
    }
    // No more than the nodes had in their queues.
    assert!(cluster.starts.len() < 1_100, "{}", cluster.starts.len());
}

#[test]
fn a_task_that_can_never_fit_is_refused() {
    let mut cluster = Cluster::of(&[node(8), Capacity { gpus: 1, ..node(2) }]);
    let both = needing(ResourceRequest { gpus: WHOLE, ..cpus(4).need });
    let stage = cluster.stage(1, both);
    cluster.add_after(stage, &[0]);
    assert!(!cluster.scheduler.could_hold(both.need) && cluster.scheduler.could_hold(cpus(4).need));
    assert_eq!(cluster.end_of(0), None, "a larger node may still come");
    cluster.scheduler.settle();
    cluster.stage(1, cpus(9));
    assert_eq!([0, 2].map(|task| cluster.end_of(task)), [Some(TaskEnd::Refused); 2]);
    assert!(matches!(cluster.end_of(1), Some(TaskEnd::HeldBack(_))));
}

#[test]
fn a_task_that_has_succeeded_is_skipped_and_releases_its_dependents() {
    let mut cluster = Cluster::of(&[node(4)]);
    let first = cluster.stage(0, TaskSpec::default());
    let second =
        cluster.stage_with(&StageSpec { after: vec![first], ..StageSpec::default() }, 0, TaskSpec::default());
    cluster.scheduler.add_ended(NewTask::new(first, TaskSpec::default()), TaskEnd::Succeeded);
    cluster.add_after(second, &[0]);
    cluster.scheduler.seal(first);
    cluster.dispatch();
    assert_eq!(cluster.order(), [1]);
}

/// Tasks 0 and 1 succeed after a second, and task 2 goes on.
fn straggler(nodes: &[Capacity], speculate: bool) -> Cluster {
    let mut cluster = Cluster::of(nodes);
    cluster.stage(3, TaskSpec { speculate, ..TaskSpec::default() });
    cluster.dispatch();
    cluster.wait(SECOND);
    (0..2).for_each(|task| cluster.succeed(task));
    cluster
}

#[test]
fn a_straggler_gets_a_second_copy_elsewhere_and_the_first_to_finish_wins() {
    let mut cluster = straggler(&[node(4), node(4)], true);
    let first = cluster.start_of(2).node;
    cluster.wait(SECOND / 2);
    assert_eq!(cluster.running(), [2], "it is not slow yet");
    assert!(cluster.scheduler.deadline().is_some());
    cluster.wait(SECOND);
    assert_eq!(cluster.running(), [2, 2]);
    assert_ne!(cluster.start_of(2).node, first);
    cluster.succeed(2);
    assert_eq!((cluster.running(), cluster.end_of(2)), (vec![], Some(TaskEnd::Succeeded)));
}

#[test]
fn a_copy_that_fails_leaves_the_task_to_the_other() {
    let mut cluster = straggler(&[node(4), node(4)], true);
    cluster.wait(9 * SECOND);
    cluster.end(2, AttemptResult::Failed);
    assert_eq!((cluster.running(), cluster.end_of(2)), (vec![2], None));
}

#[test]
fn a_task_never_runs_twice_on_one_node() {
    let mut cluster = straggler(&[node(8)], true);
    cluster.wait(99 * SECOND);
    assert_eq!(cluster.running(), [2]);
}

#[test]
fn only_marked_tasks_in_the_final_phase_get_a_second_copy() {
    let mut unmarked = straggler(&[node(4), node(4)], false);
    let mut early = straggler(&[node(4), node(4)], true);
    let stage = early.stage(0, TaskSpec::default());
    (0..5).for_each(|_| _ = early.add_after(stage, &[2]));
    for cluster in [&mut unmarked, &mut early] {
        cluster.wait(99 * SECOND);
        assert_eq!(cluster.running(), [2]);
    }
}

#[test]
fn boosted_tasks_get_idle_cpus_and_memory_up_to_their_factor() {
    let need = ResourceRequest { memory: Some(GIB), ..cpus(1).need };
    for (boost, blocked, expected) in [(Some(4), 1, 4), (Some(99), 1, 16), (None, 1, 1), (Some(4), 2, 1)] {
        let mut cluster = Cluster::of(&[Capacity { memory: 16 * GIB, ..node(16) }]);
        cluster.stage(1, TaskSpec { boost, ..needing(need) });
        // With the task itself, more than twice the nodes is no final phase.
        let later = cluster.stage(0, TaskSpec::default());
        (0..blocked).for_each(|_| _ = cluster.add_after(later, &[0]));
        cluster.dispatch();
        let grant = cluster.start_of(0).grant;
        assert_eq!(
            (grant.cpus, grant.memory),
            (expected * WHOLE, u64::from(expected) * GIB),
            "{boost:?} {blocked}"
        );
    }
}

#[test]
fn boosted_tasks_share_what_is_idle() {
    let mut cluster = Cluster::of(&[node(8)]);
    cluster.stage(2, TaskSpec { boost: Some(99), ..TaskSpec::default() });
    cluster.dispatch();
    assert_eq!([0, 1].map(|task| cluster.start_of(task).grant.cpus), [4 * WHOLE; 2]);
}

#[test]
fn a_node_starts_its_next_task_without_a_round_trip() {
    let mut cluster = Cluster::of(&[node(2)]);
    cluster.stage(9, TaskSpec::default());
    cluster.dispatch();
    assert_eq!((cluster.running(), &cluster.batches), (vec![0, 1], &vec![3]), "queued tasks hold nothing");
    cluster.report(0, AttemptResult::Succeeded);
    assert_eq!(cluster.running(), [1, 2]);
}

#[test]
fn queues_are_deep_for_short_tasks_only() {
    let depths = [Duration::from_micros(50), Duration::from_millis(5), SECOND].map(|took| {
        let mut cluster = Cluster::of(&[node(2)]);
        cluster.stage(9_999, TaskSpec::default());
        cluster.dispatch();
        cluster.wait(took);
        (0..2).for_each(|task| cluster.succeed(task));
        cluster.nodes[&0].queued().len()
    });
    assert!(matches!(depths, [512, 8..=9, 1]), "{depths:?}");
}

#[test]
fn a_queued_task_is_taken_back_for_an_idle_node() {
    let mut cluster = Cluster::of(&[node(1), node(1)]);
    cluster.stage(3, TaskSpec::default());
    cluster.dispatch();
    assert_eq!(cluster.nodes[&0].queued().len(), 1);
    cluster.succeed(1);
    assert_eq!(
        (cluster.running(), cluster.start_of(2).node, cluster.start_of(2).attempt),
        (vec![0, 2], 1, 0)
    );
}
