//! A run with no claim goes on from the files of a pod that is taken away, or else ends and says why.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;

use super::files::{AWAIT, abandon, folders, last_id, let_go, read};
use super::{by_default, expect_cause, kubectl, pod};
use crate::harness::{eventually, processes_with};

const UNTIL_STOPPED: &str = "echo ready; while :; do sleep 0.2; done";

#[test]
#[ignore = "needs Kubernetes"]
fn the_successor_of_an_evicted_pod_starts_with_its_files() {
    let target = by_default();
    let script = format!(
        r#"out=$RUNYARD_OUTPUT_DIR; echo $RUNYARD_ATTEMPT | tee -a history ../above
        if test -e $out/old; then cmp $out/old weights && mv $out/old $out/new; exit; fi
        head -c 3000000 /dev/urandom >weights; echo kept >$out/config
        trap 'cp weights $out/old; exit' TERM; {UNTIL_STOPPED}"#
    );
    let running = target.start(&["--no-stdin", "sh", "-c", &script]);
    running.wait_for("ready", 1);
    let id = last_id(&target);
    kubectl(&["delete", "pod", &pod(&id, 0)], "");
    running.finish().expect(0);
    let (output, work) = folders(&target, &id);
    assert_eq!(
        [read(&work, "history"), read(&output, "parent-folder/above"), read(&output, "config")],
        ["0\n1\n", "0\n1\n", "kept\n"]
    );
    assert!(output.join("new").exists() && !output.join("old").exists());
    target.expect_nothing_left();
}

#[test]
#[ignore = "needs Kubernetes"]
fn an_eviction_ends_a_run_of_several_pods_with_a_checkpoint_that_a_resume_sends_to_all() {
    let target = by_default();
    let script =
        format!("cat model && exit; trap 'test $RANK = 1 || echo saved >model; exit' USR1; {UNTIL_STOPPED}");
    let running = target.start(&["-j", "2x1", "--signal", "USR1", "sh", "-c", &script]);
    running.wait_for("ready", 2);
    let id = last_id(&target);
    kubectl(&["delete", "pod", "--wait=false", &pod(&id, 0)], "");
    running.finish().expect(125).says("-o output_claim=NAME");
    expect_cause(&target, "preempted", &format!("runyard resume {id}"));
    assert_eq!(target.sandbox.run(&["resume", &id]).expect(0).sorted_lines(), ["[0] saved", "[1] saved"]);
}

#[test]
#[ignore = "needs Kubernetes"]
fn a_successor_that_cannot_have_the_files_starts_no_worker() {
    let target = by_default();
    let script = format!("echo saved >model; {UNTIL_STOPPED}");
    let id = abandon(&target, &["--restarts", "1", "sh", "-c", &script], 1);
    let (name, job) = (pod(&id, 0), format!("job/{id}"));
    let suspend = |is_suspended: bool| {
        kubectl(&["patch", &job, "-p", &json!({"spec": {"suspend": is_suspended}}).to_string()], "");
    };
    // The pod hands its files over, and the pod that then holds them is lost before a successor comes.
    suspend(true);
    kubectl(&["wait", "--for=delete", "--timeout=200s", &format!("pod/{name}")], "");
    let holders = processes_with("\0files\0hold\0");
    let own =
        processes_with(&format!("RUNYARD_POD={id}-files")).into_iter().find(|pid| holders.contains(pid));
    kill(Pid::from_raw(own.unwrap()), Signal::SIGKILL).unwrap();
    suspend(false);
    target.sandbox.run(&["wait", &id]).expect(125).says("-o output_claim=NAME");
    expect_cause(&target, "node-lost", &format!("the files of the pod {name} are lost"));
    assert_eq!(target.sandbox.run(&["logs", &id]).stdout, "ready\n");
}

#[test]
#[ignore = "needs Kubernetes"]
fn a_run_whose_files_were_lost_before_they_came_home_has_not_succeeded() {
    let target = by_default();
    let id = abandon(&target, &["sh", "-c", &format!("echo saved >model; {AWAIT}")], 1);
    let name = pod(&id, 0);
    eventually("the sidecar to be killed", || {
        let all = processes_with("\0files\0keep\0");
        let pid = processes_with(&format!("RUNYARD_POD={name}")).into_iter().find(|pid| all.contains(pid))?;
        kill(Pid::from_raw(pid), Signal::SIGKILL).ok()
    });
    let_go(&id, 0);
    target.sandbox.run(&["wait", &id]).expect(125).says("-o output_claim=NAME");
    expect_cause(&target, "node-lost", &format!("the files of the pod {name} were lost"));
}
