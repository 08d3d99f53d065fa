//! Tasks that fail, and nodes that do.

use std::time::Duration;

use runyard_tasks::protocol::AttemptResult;
use runyard_tasks::{Capacity, Notice, ResourceRequest, StageSpec, TaskEnd, TaskId, TaskSpec, WHOLE};

use crate::cluster::{Cluster, GIB, needing, node};

const MINUTE: Duration = Duration::from_secs(60);

fn retries(retries: u16) -> TaskSpec {
    TaskSpec { retries, ..TaskSpec::default() }
}

#[test]
fn failures_and_time_outs_use_retries() {
    for verdict in [AttemptResult::Failed, AttemptResult::TimedOut] {
        let mut cluster = Cluster::of(&[node(1)]);
        cluster.stage(1, retries(2));
        cluster.run(|_| verdict);
        assert_eq!(Vec::from_iter(cluster.starts.iter().map(|start| start.attempt)), [0, 1, 2]);
        assert_eq!(cluster.end_of(0), Some(TaskEnd::Failed(verdict)));
    }
}

#[test]
fn a_task_killed_for_memory_gets_more_until_it_has_had_a_whole_node() {
    let mut cluster = Cluster::of(&[node(2)]);
    cluster.stage(1, needing(ResourceRequest { memory: Some(3 * GIB), ..ResourceRequest::default() }));
    cluster.run(|_| AttemptResult::OutOfMemory);
    assert_eq!(Vec::from_iter(cluster.starts.iter().map(|start| start.grant.memory / GIB)), [3, 6, 8]);
    assert_eq!(cluster.end_of(0), Some(TaskEnd::Failed(AttemptResult::OutOfMemory)));
}

#[test]
fn a_lost_nodes_tasks_go_elsewhere_without_using_retries() {
    let mut cluster = Cluster::of(&[node(1), node(1)]);
    let stage = cluster.stage(4, retries(0));
    cluster.dispatch();
    cluster.scheduler.drain(0);
    cluster.succeed(1);
    cluster.succeed(3);
    assert_eq!(cluster.running(), [0], "while it may still run there, it starts nowhere else");
    cluster.lose(0);
    cluster.run(|_| AttemptResult::Succeeded);
    assert_eq!((cluster.order(), cluster.scheduler.counts(stage).succeeded), (vec![0, 1, 3, 0, 2], 4));
}

#[test]
fn tasks_that_were_killed_with_their_runner_get_twice_the_memory_and_those_in_its_queue_do_not() {
    let mut cluster = Cluster::of(&[node(2)]);
    cluster.stage(3, needing(ResourceRequest { memory: Some(3 * GIB), ..ResourceRequest::default() }));
    cluster.dispatch();
    for (task, memory) in cluster.scheduler.running_on(0) {
        cluster.scheduler.note_killed(task, memory);
    }
    cluster.lose(0);
    cluster.join(0, node(2));
    cluster.run(|_| AttemptResult::Succeeded);
    let mut starts =
        Vec::from_iter(cluster.starts.iter().map(|start| (start.task, start.grant.memory / GIB)));
    starts.sort_unstable();
    assert_eq!(starts, [(0, 3), (0, 6), (1, 3), (1, 6), (2, 3)]);
}

#[test]
fn a_node_may_join_late() {
    let mut cluster = Cluster::of(&[node(1)]);
    cluster.stage(2, TaskSpec::default());
    cluster.dispatch();
    cluster.join(7, node(1));
    cluster.dispatch();
    assert_eq!(cluster.start_of(1).node, 7);
}

#[test]
fn a_node_that_fails_everything_is_set_aside_and_tried_again_later() {
    let mut cluster = Cluster::of(&[node(1), node(1)]);
    let stage = cluster.stage(100, retries(1));
    cluster.run(|start| if start.node == 0 { AttemptResult::Failed } else { AttemptResult::Succeeded });
    assert_eq!(cluster.scheduler.counts(stage).succeeded, 100);
    assert_eq!(cluster.starts.iter().filter(|start| start.node == 0).count(), 5);
    assert!(cluster.notices.contains(&Notice::SetAside(0)));

    assert_eq!(cluster.scheduler.deadline(), Some(MINUTE));
    cluster.stage(2, TaskSpec::default());
    cluster.wait(MINUTE);
    assert_eq!(cluster.start_of(100).node, 0);
}

#[test]
fn no_node_is_set_aside_when_it_is_the_tasks_that_fail() {
    let mut cluster = Cluster::of(&[node(1), node(1)]);
    cluster.stage(100, retries(0));
    cluster.run(|_| AttemptResult::Failed);
    assert_eq!(cluster.starts.iter().filter(|start| start.node == 0).count(), 50);
    assert!(!cluster.notices.iter().any(|notice| matches!(notice, Notice::SetAside(_))));
}

#[test]
fn a_node_that_is_set_aside_still_gets_what_only_it_can_run() {
    let mut cluster = Cluster::of(&[Capacity { gpus: 1, ..node(1) }, node(1)]);
    let stage = cluster.stage(20, needing(ResourceRequest { gpus: WHOLE, ..ResourceRequest::default() }));
    cluster.run(|_| AttemptResult::Failed);
    assert_eq!(cluster.scheduler.counts(stage).failed, 20);
}

#[test]
fn a_task_with_a_time_limit_does_not_start_when_the_allocation_would_end_first() {
    let mut cluster = Cluster::of(&[node(1)]);
    cluster.scheduler.set_allocation_end(Some(10 * MINUTE));
    cluster.stage(3, TaskSpec { timeout: Some(6 * MINUTE), ..TaskSpec::default() });
    cluster.dispatch();
    assert_eq!((cluster.nodes[&0].queued().len(), cluster.scheduler.deadline()), (1, Some(4 * MINUTE)));
    cluster.wait(4 * MINUTE);
    cluster.stage(1, TaskSpec::default());
    cluster.run(|_| AttemptResult::Succeeded);
    assert_eq!(cluster.order(), [0, 3]);
    assert!(cluster.scheduler.is_stalled());

    cluster.scheduler.set_allocation_end(Some(20 * MINUTE));
    cluster.run(|_| AttemptResult::Succeeded);
    assert_eq!(cluster.order(), [0, 3, 1, 2]);
    assert!(!cluster.scheduler.is_stalled());
}

#[test]
fn a_failed_task_holds_back_only_its_dependents() {
    let mut cluster = Cluster::of(&[node(1)]);
    let stage = cluster.stage(2, TaskSpec::default());
    [0, 1, 2].into_iter().for_each(|earlier| _ = cluster.add_after(stage, &[earlier]));
    cluster.run(|start| if start.task == 0 { AttemptResult::Failed } else { AttemptResult::Succeeded });
    let held_by = |task| Some(TaskEnd::HeldBack(Some(TaskId(task))));
    assert_eq!(
        [2, 3, 4].map(|task| cluster.end_of(task)),
        [held_by(0), Some(TaskEnd::Succeeded), held_by(2)]
    );
}

#[test]
fn a_failure_holds_back_a_chain_of_any_length() {
    let mut cluster = Cluster::of(&[node(1)]);
    let stage = cluster.stage(1, TaskSpec::default());
    (0..200_000).for_each(|earlier| _ = cluster.add_after(stage, &[earlier]));
    cluster.run(|_| AttemptResult::Failed);
    assert_eq!(cluster.scheduler.counts(stage).held_back, 200_000);
}

#[test]
fn after_needs_a_stage_to_succeed_and_after_any_only_to_end() {
    let mut cluster = Cluster::of(&[node(4)]);
    let first = cluster.stage(2, TaskSpec::default());
    cluster.scheduler.seal(first);
    cluster.stage_with(&StageSpec { after: vec![first], ..StageSpec::default() }, 1, TaskSpec::default());
    cluster.stage_with(&StageSpec { after_any: vec![first], ..StageSpec::default() }, 1, TaskSpec::default());
    cluster.dispatch();
    cluster.end(0, AttemptResult::Failed);
    assert_eq!(cluster.running(), [1]);
    cluster.succeed(1);
    assert_eq!((cluster.running(), cluster.end_of(2)), (vec![3], Some(TaskEnd::HeldBack(None))));
}
