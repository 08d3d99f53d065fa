//! A graph that grows while it runs, as a Python executor's does.

use std::time::Duration;

use runyard_tasks::protocol::{AttemptResult, FromRunner};
use runyard_tasks::{Cancellation, Notice, TaskEnd, TaskId, TaskSpec};

use crate::cluster::{Cluster, ended, node};

#[test]
fn an_idle_graph_takes_tasks_that_depend_on_ended_ones() {
    let mut cluster = Cluster::of(&[node(1), node(1)]);
    let stage = cluster.stage(2, TaskSpec::default());
    cluster.run(|start| if start.task == 0 { AttemptResult::Failed } else { AttemptResult::Succeeded });
    assert!(cluster.notices.contains(&Notice::Ended {
        task: TaskId(1),
        end: TaskEnd::Succeeded,
        node: Some(1)
    }));
    assert!(cluster.scheduler.unfinished() == 0 && !cluster.scheduler.is_stalled());

    let (spoilt, free) = (cluster.add_after(stage, &[0, 1]), cluster.add_after(stage, &[1, 1]));
    cluster.dispatch();
    assert_eq!(
        (cluster.end_of(spoilt), cluster.running()),
        (Some(TaskEnd::HeldBack(Some(TaskId(0)))), vec![free])
    );
    assert!(!cluster.notices.iter().any(|notice| matches!(notice, Notice::StageEnded { .. })));
}

#[test]
fn only_a_task_that_has_not_started_is_cancelled() {
    let mut cluster = Cluster::of(&[node(1)]);
    let stage = cluster.stage(4, TaskSpec::default());
    let dependent = cluster.add_after(stage, &[2]);
    cluster.dispatch();
    let answers = [0, 1, 2].map(|task| cluster.scheduler.cancel(TaskId(task)));
    assert_eq!(answers, [Cancellation::TooLate, Cancellation::Asked, Cancellation::Done]);
    cluster.run(|_| AttemptResult::Succeeded);
    assert_eq!(cluster.order(), [0, 3]);
    let ends = [1, 2, dependent].map(|task| cluster.end_of(task).unwrap());
    assert_eq!(ends, [TaskEnd::Cancelled, TaskEnd::Cancelled, TaskEnd::HeldBack(Some(TaskId(2)))]);
}

#[test]
fn a_cancel_that_crosses_the_start_is_withdrawn() {
    let mut cluster = Cluster::of(&[node(1)]);
    cluster.stage(2, TaskSpec::default());
    cluster.dispatch();
    let (scheduler, task) = (&mut cluster.scheduler, TaskId(1));
    assert_eq!(scheduler.cancel(task), Cancellation::Asked);
    scheduler.report(Duration::ZERO, 0, &FromRunner::Kept(task));
    assert_eq!(scheduler.next_notice(), Some(Notice::Uncancelled(task)));
    assert_eq!(scheduler.cancel(task), Cancellation::TooLate);
    scheduler.report(Duration::ZERO, 0, &ended(task, AttemptResult::Succeeded, Duration::ZERO));
    assert_eq!(scheduler.end_of(task), Some(TaskEnd::Succeeded));
}

#[test]
fn a_task_that_is_interrupted_starts_again_without_a_retry() {
    let mut cluster = Cluster::of(&[node(1)]);
    cluster.stage(1, TaskSpec::default());
    cluster
        .run(|start| if start.attempt == 0 { AttemptResult::Interrupted } else { AttemptResult::Succeeded });
    assert_eq!((cluster.order(), cluster.end_of(0)), (vec![0, 0], Some(TaskEnd::Succeeded)));
}
