//! Pods that are deleted, evicted or lost, on a real cluster.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::cgroup::Cgroup;
use crate::harness::processes_with;
use crate::kubernetes::{by_default, kubectl, pod, target, wait_for_pod_log, without_claim};
use crate::survival::{kill_all, lease, survives, survivor};
use crate::task_faults::Held;

#[test]
#[ignore = "needs Kubernetes"]
fn a_deleted_or_evicted_pod_is_replaced_and_uses_no_restart() {
    let target = target();
    let id = survivor(&target.sandbox, &target.arguments(&["-j", "2x1", "--signal", "USR1"]), 2, 2);
    kubectl(&["delete", "pod", &pod(&id, 0)], "");
    target.sandbox.wait_for_log(&id, "attempt 1 of", 2);
    let name = pod(&id, 1);
    let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}});
    let path = format!("/api/v1/namespaces/runyard-test/pods/{name}/eviction");
    kubectl(&["create", "--raw", &path, "-f", "-"], &eviction.to_string());
    assert_eq!(survives(&target.sandbox, &id, 0).matches("saved on SIGUSR1").count(), 4);
    target.expect_nothing_left();
}

#[test]
#[ignore = "needs Kubernetes"]
fn the_log_of_a_pod_that_came_and_went_unseen_is_on_the_claim_or_marked_as_missing() {
    for (target, has_claim) in [(target(), true), (without_claim(), false)] {
        target.sandbox.write("survivor.py", include_str!("survivor.py"));
        let id = target.start(&["-d", "survivor.py", "1"]).finish().id();
        wait_for_pod_log(&id, 0, "attempt 0 of");
        kubectl(&["delete", "pod", &pod(&id, 0)], "");
        kubectl(&["wait", "--for=condition=complete", "--timeout=200s", &format!("job/{id}")], "");
        assert_eq!(survives(&target.sandbox, &id, 0).contains("attempt 0 saved on SIGTERM"), has_claim);
        let notes = target.sandbox.run(&["logs", &id]).stderr;
        assert_eq!(notes.contains("may be missing: its pod is gone"), !has_claim, "{notes}");
    }
}

#[test]
#[ignore = "needs Kubernetes"]
fn a_leader_whose_container_ran_out_of_memory_is_known_to_be_dead() {
    let target = target();
    let script = r#"echo attempt $RUNYARD_ATTEMPT; [ $RUNYARD_ATTEMPT = 1 ] || { python3 -c "b'x' * 2**30"; echo spent; sleep 999; }"#;
    let id = target.start(&["-d", "--restarts", "1", "--memory", "200M", "sh", "-c", script]).finish().id();
    // Version 2 of cgroups kills the whole container by itself.
    if !std::fs::exists("/sys/fs/cgroup/cgroup.controllers").unwrap() {
        target.sandbox.wait_for_log(&id, "spent", 1);
        kill_all(&Vec::from_iter(
            processes_with(&format!("RUNYARD_POD={}", pod(&id, 0))).into_iter().map(Pid::from_raw),
        ));
    }
    survives(&target.sandbox, &id, 1);
    assert!(target.sandbox.run(&["why", &id]).stdout.contains("ran out of memory (OOMKilled)"));
}

#[test]
#[ignore = "needs Kubernetes"]
fn a_sidecar_reports_the_end_of_its_leaders_container_with_no_client() {
    let target = by_default();
    let script = "echo ready; [ $RUNYARD_ATTEMPT = 1 ] || sleep 999";
    let id = crate::kubernetes::files::abandon(&target, &["--restarts", "1", "sh", "-c", script], 1);
    let mut agent = processes_with(&format!("RUNYARD_POD={}", pod(&id, 0)));
    agent.retain(|pid| processes_with("\0agent\0").contains(pid));
    kill_all(&Vec::from_iter(agent.into_iter().map(Pid::from_raw)));
    kubectl(&["wait", "--for=condition=complete", "--timeout=200s", &format!("job/{id}")], "");
    survives(&target.sandbox, &id, 1);
    assert!(
        target.sandbox.run(&["why", &id]).stdout.contains("its container, which had the leader, has ended")
    );
}

#[test]
#[ignore = "needs Kubernetes"]
fn a_task_whose_container_is_killed_whole_starts_again_with_twice_the_memory() {
    let target = by_default();
    let command =
        "echo $((RUNYARD_TASK_MEMORY >> 20)) MiB; [ $RUNYARD_TASK_MEMORY -gt 150000000 ] || sleep 999";
    let job = format!("tasks: {{grow: {{command: '{command}', resources: {{memory: 100M}}}}}}");
    target.sandbox.write("job.yaml", &job);
    let running = target.start(&["-f", "job.yaml"]);
    running.wait_for("100 MiB", 1);
    let id = target.sandbox.status("last")["id"].as_str().unwrap().to_owned();
    let mut agent = processes_with(&format!("RUNYARD_POD={}", pod(&id, 0)));
    agent.retain(|pid| processes_with("\0agent\0").contains(pid));
    kill_all(&Vec::from_iter(agent.into_iter().map(Pid::from_raw)));
    running.finish().expect(0).prints("200 MiB");
}

/// A frozen agent neither ends nor says a word, like one on a dead machine. A watchdog that was only stopped would wake up.
#[test]
#[ignore = "needs Kubernetes"]
fn a_pod_that_stays_terminating_is_replaced_once_it_is_fenced() {
    let target = target();
    target.sandbox.shorten_node_timeout();
    let flags = ["-j", "2x1", "--restarts", "1", "--grace", "1h"];
    let id = survivor(&target.sandbox, &target.arguments(&flags), 2, 1);
    let name = pod(&id, 1 - lease(&target.sandbox, &id).node);
    let (processes, workers) =
        (processes_with(&format!("RUNYARD_POD={name}")), processes_with("survivor.py\0"));
    let (workers, agent): (Vec<i32>, Vec<i32>) = processes.into_iter().partition(|pid| workers.contains(pid));
    let signal = |pids: &[i32], signal| pids.iter().for_each(|pid| _ = kill(Pid::from_raw(*pid), signal));
    let group = Cgroup::new("freezer");
    agent.iter().for_each(|pid| _ = std::fs::write(group.path().join("cgroup.procs"), pid.to_string()));
    std::fs::write(group.path().join("freezer.state"), "FROZEN").unwrap();
    signal(&workers, Signal::SIGKILL);
    kubectl(&["delete", "pod", "--wait=false", &name], "");
    survives(&target.sandbox, &id, 1);
    signal(&agent, Signal::SIGKILL);
    target.sandbox.run(&["why", &id]).prints("nothing has been heard from it for 12s");
}

#[test]
#[ignore = "needs Kubernetes"]
fn a_run_that_fails_unwatched_fails_its_job_and_gets_no_more_pods() {
    let target = without_claim();
    let id = target.start(&["-d", "-j", "2x1", "sh", "-c", "echo last words >&2; exit 3"]).finish().id();
    kubectl(&["wait", "--for=condition=failed", "--timeout=200s", &format!("job/{id}")], "");
    let job: Value = serde_json::from_str(&kubectl(&["get", "job", &id, "-o", "json"], "")).unwrap();
    assert_eq!(job["status"]["failed"], 2);
    target.sandbox.run(&["wait", &id]).expect(3).says("last words");
}

#[test]
#[ignore = "needs Kubernetes"]
fn deleting_the_job_ends_the_run() {
    let target = target();
    let id = survivor(&target.sandbox, &target.arguments(&["-j", "2x1", "--restarts", "3"]), 2, 1);
    kubectl(&["delete", "job", &id], "");
    target.sandbox.run(&["wait", &id]).expect(130);
    target.expect_nothing_left();
}

#[test]
#[ignore = "needs Kubernetes"]
fn deleting_a_later_roles_job_ends_the_run_with_no_client() {
    let target = without_claim();
    let role = json!({"command": "echo ready; exec sleep 1000"});
    target.sandbox.write("job.json", &json!({"roles": {"a": role, "b": role}}).to_string());
    let id = target.start(&["-d", "-f", "job.json"]).finish().id();
    target.sandbox.wait_for_log(&id, "ready", 2);
    kubectl(&["delete", "job", &format!("{id}-role1")], "");
    kubectl(&["wait", "--for=condition=failed", "--timeout=200s", &format!("job/{id}")], "");
    target.sandbox.run(&["wait", &id]).expect(130);
}

#[test]
#[ignore = "needs Kubernetes"]
fn the_next_leader_of_tasks_finds_the_journal_on_the_claim_or_says_that_there_is_none() {
    for (target, has_claim) in [(target(), true), (without_claim(), false)] {
        let held = Held::start(&target.sandbox, &target.arguments(&["-j", "2x1"])[1..], 2);
        kubectl(&["delete", "pod", &pod(&held.id, lease(&target.sandbox, &held.id).node)], "");
        if has_claim {
            held.expect_repeats(2);
        } else {
            target.sandbox.wait_for_log(&held.id, "began", Held::QUICK + 4);
            assert!(target.sandbox.run(&["why", &held.id]).stdout.contains("so all its tasks start again"));
            target.sandbox.run(&["cancel", &held.id]).expect(0);
        }
        target.expect_nothing_left();
    }
}

#[test]
#[ignore = "needs Kubernetes"]
fn kept_state_outlives_a_deleted_pod() {
    let target = target();
    let id = target.hold_at_a_kept_step(&["-j", "2x1"]);
    kubectl(&["delete", "pod", &pod(&id, 1)], "");
    target.expect_no_step_lost(&id, 2, "memory");
}

#[test]
#[ignore = "needs Kubernetes"]
fn an_agent_that_holds_kept_state_is_replaced_in_its_pod() {
    for target in [by_default(), target()] {
        target.sandbox.write("counter.py", include_str!("kept_counter.py"));
        target.sandbox.write("notes", "sent\n");
        let line = "echo $HOSTNAME >>notes; exec python3 counter.py 9 3:agent";
        let finished = target.start(&["--keep-every=1", "sh", "-c", line]).finish().expect(0);
        finished.says("going on from step 3, which was kept in memory").prints("the state is right");
        target.sandbox.run(&["cp", "last:notes", "written"]).expect(0);
        let notes = target.sandbox.read("written");
        assert!(
            matches!(Vec::from_iter(notes.lines())[..], ["sent", first, second] if first == second),
            "{notes}"
        );
    }
}
