//! Requeues and lost nodes, on a real Slurm.

use std::process::Command;

use serde_json::json;

use crate::conformance::Target;
use crate::harness::{eventually, repository};
use crate::slurm::{FragileNodes, job_of, slurm, target, wrap};
use crate::survival::{agent, kill_all, lease, survives, survivor};
use crate::task_faults::Held;

const FRAGILE: [&str; 2] = ["-o", "partition=scavenge"];

fn start(target: &Target, flags: &[&str], workers: usize) -> String {
    survivor(&target.sandbox, &target.arguments(flags), workers, 1)
}

fn fragile(target: &Target, flags: &[&str], workers: usize) -> String {
    start(target, &[&FRAGILE, flags].concat(), workers)
}

fn kill_node(nodes: &FragileNodes, id: &str, node: &str) {
    kill_all(&agent(id, &format!("SLURMD_NODENAME={node}")));
    nodes.fail(node);
}

/// Slurm signals the workers as well as their agents, so one may save twice.
fn expect_all_saved(target: &Target, id: &str, workers: u32) {
    let logs = survives(&target.sandbox, id, 0);
    assert!((0..workers).all(|rank| logs.contains(&format!("[{rank}] attempt 0 saved"))), "{logs}");
}

#[test]
#[ignore = "needs Slurm"]
fn scontrol_requeue_gives_the_grace_and_uses_no_restart() {
    let target = target();
    let id = start(&target, &["-j", "2x1"], 2);
    let job = job_of(&target, &id);
    slurm("scontrol", &["requeuehold", &job]);
    let reason = eventually("the run to be pending", || {
        let status = target.sandbox.status(&id);
        status["reason"]
            .as_str()
            .filter(|reason| status["state"] == "pending" && reason.contains("eld"))
            .map(String::from)
    });
    assert!(reason.starts_with("requeued because the scheduler"), "{reason}");
    slurm("scontrol", &["release", &job]);
    expect_all_saved(&target, &id, 2);
    assert_eq!(job_of(&target, &id), job);
}

#[test]
#[ignore = "needs Slurm"]
fn the_jobs_signal_sent_through_slurm_asks_for_a_checkpoint_and_a_requeue() {
    let target = target();
    let id = start(&target, &["-j", "2x1", "--signal", "USR1"], 2);
    slurm("scancel", &["--signal=USR1", &job_of(&target, &id)]);
    let logs = survives(&target.sandbox, &id, 0);
    assert!(logs.contains("[1] attempt 0 saved on SIGUSR1") && logs.contains("[1] attempt 1 of 2"), "{logs}");
}

#[test]
#[ignore = "needs Slurm"]
fn a_suspended_job_says_so_and_can_be_cancelled() {
    let target = target();
    let id = start(&target, &[], 1);
    slurm("scontrol", &["suspend", &job_of(&target, &id)]);
    assert_eq!(target.sandbox.status(&id)["reason"], "Slurm has suspended the job");
    target.sandbox.run(&["cancel", &id]).expect(0).says("was cancelled");
    target.expect_nothing_left();
}

#[test]
#[ignore = "needs Slurm"]
fn a_requeued_run_is_ended_by_cancel_and_by_scancel() {
    let target = target();
    for by_runyard in [true, false] {
        let id = start(&target, &[], 1);
        slurm("scontrol", &["requeuehold", &job_of(&target, &id)]);
        eventually("the run to be pending", || {
            (target.sandbox.status(&id)["state"] == "pending").then_some(())
        });
        if by_runyard {
            target.sandbox.run(&["cancel", &id]).expect(0);
        } else {
            slurm("scancel", &[&job_of(&target, &id)]);
        }
        target.sandbox.run(&["wait", &id]).expect(130);
        target.expect_nothing_left();
    }
}

#[test]
#[ignore = "needs Slurm"]
fn a_preempted_run_is_requeued_though_its_workers_exit_with_0() {
    let target = target();
    let nodes = FragileNodes::take();
    let id = fragile(&target, &["-j", "3x1"], 3);
    nodes.preempt("node5");
    expect_all_saved(&target, &id, 3);
}

#[test]
#[ignore = "needs Slurm"]
fn where_a_job_cannot_be_requeued_a_follow_up_is_submitted_or_the_reason_given() {
    let mut target = target();
    let flags = ["--allocation-time", "15s", "--grace", "5s", "-o", "flags=--no-requeue"];
    let id = start(&target, &flags, 1);
    let first = job_of(&target, &id);
    survives(&target.sandbox, &id, 0);
    assert_ne!(job_of(&target, &id), first);

    wrap(
        &mut target,
        "sbatch",
        r#"case $(hostname) in node?) echo no submissions from here >&2; exit 1; esac; exec "$real" "$@""#,
    );
    let id = start(&target, &flags, 1);
    target.sandbox.run(&["wait", &id]).expect(124).says("could not be requeued: no submissions from here");
}

#[test]
#[ignore = "needs Slurm"]
fn a_spare_takes_over_from_a_killed_node() {
    let target = target();
    let nodes = FragileNodes::take();
    let id = fragile(&target, &["-j", "2x1", "--spares", "1"], 2);
    kill_node(&nodes, &id, "node5");
    assert!(survives(&target.sandbox, &id, 0).contains("[1] attempt 1 of 2 on node6"));
    assert_eq!(target.sandbox.status(&id)["requeues"], 0);
    target.expect_nothing_left();
}

#[test]
#[ignore = "needs Slurm"]
fn the_loss_of_the_batch_host_is_survived_by_a_requeue() {
    let target = target();
    let nodes = FragileNodes::take();
    let id = fragile(&target, &["-j", "2x1", "--restarts", "1"], 2);
    let host = slurm("squeue", &["--noheader", "--jobs", &job_of(&target, &id), "--format=%B"]);
    kill_node(&nodes, &id, host.trim());
    target.sandbox.run(&["wait", &id]).expect(0);
    assert_eq!(target.sandbox.run(&["logs", &id]).stdout.matches("attempt 1 of 2").count(), 2);
}

#[test]
#[ignore = "needs Slurm"]
fn a_node_that_slurm_finds_failed_requeues_the_job() {
    let target = target();
    let nodes = FragileNodes::take();
    let id = fragile(&target, &["-j", "3x1"], 3);
    nodes.fail("node5");
    eventually("the requeue", || (target.sandbox.status(&id)["requeues"] == 1).then_some(()));
    slurm("scontrol", &["update", "nodename=node5", "state=resume"]);
    assert_eq!(survives(&target.sandbox, &id, 0).matches("attempt 1 of 3").count(), 3);
}

#[test]
#[ignore = "needs Slurm"]
fn when_every_agent_is_killed_a_restart_requeues_the_job() {
    let target = target();
    let id = start(&target, &["--restarts", "1"], 1);
    kill_all(&agent(&id, "--tag"));
    survives(&target.sandbox, &id, 1);
}

#[test]
#[ignore = "needs Slurm"]
fn a_sick_node_is_excluded_from_the_next_allocation() {
    let target = target();
    let health = r#"cd "$RUNYARD_OUTPUT_DIR"; test -e sick || hostname > sick; ! grep -x $(hostname) sick"#;
    target
        .start(&["--restarts", "1", "--health", health, "true"])
        .finish()
        .expect(0)
        .says("the health command failed");
    let status = target.sandbox.status("last");
    assert_eq!((&status["restarts"], &status["requeues"]), (&json!(1), &json!(1)));
}

struct Cut(&'static str);

impl Cut {
    fn set(&self, state: &str) {
        let mut command = Command::new(repository().join("testbed/slurm.sh"));
        assert!(
            command.args(["exec", self.0, "ip", "link", "set", "eth0", state]).status().unwrap().success()
        );
    }
}

impl Drop for Cut {
    fn drop(&mut self) {
        self.set("up");
    }
}

/// The workers' locks show that no rank runs twice.
#[test]
#[ignore = "needs Slurm"]
fn a_node_that_is_cut_off_stops_its_workers_and_is_taken_back() {
    let target = target();
    target.sandbox.shorten_node_timeout();
    let _nodes = FragileNodes::take();
    let id = survivor(&target.sandbox, &target.arguments(&[&FRAGILE[..], &["-j", "2:3x1"]].concat()), 3, 2);
    let cut = Cut(if lease(&target.sandbox, &id).name == "node5" { "node6" } else { "node5" });
    cut.set("down");
    target.sandbox.wait_for_log(&id, "attempt 1 of 2", 2);
    drop(cut);
    assert_eq!(survives(&target.sandbox, &id, 0).matches("attempt 2 of 3").count(), 3);
}

#[test]
#[ignore = "needs Slurm"]
fn tasks_go_on_when_a_node_is_killed() {
    let target = target();
    let nodes = FragileNodes::take();
    let held =
        Held::start(&target.sandbox, &target.arguments(&[&FRAGILE[..], &["-j", "3x1"]].concat())[1..], 3);
    let lost = if lease(&target.sandbox, &held.id).name == "node5" { "node6" } else { "node5" };
    kill_node(&nodes, &held.id, lost);
    // The nodes that are left must let go of their tasks to take another.
    eventually("the loss", || {
        target.sandbox.run(&["why", &held.id]).stdout.contains("was lost").then_some(())
    });
    std::fs::write(target.sandbox.home.join("output").join(&held.id).join("go"), "").unwrap();
    held.expect_repeats(1);
    assert_eq!(target.sandbox.status("last")["requeues"], 0);
    target.expect_nothing_left();
}

#[test]
#[ignore = "needs Slurm"]
fn preempted_tasks_start_again_after_the_requeue_and_ended_ones_do_not() {
    let target = target();
    let nodes = FragileNodes::take();
    let held =
        Held::start(&target.sandbox, &target.arguments(&[&FRAGILE[..], &["-j", "3x1"]].concat())[1..], 3);
    // This waits for nothing: the end of a younger task gets less time to be explained by Slurm's signal.
    std::thread::sleep(std::time::Duration::from_secs(5));
    nodes.preempt("node5");
    held.expect_repeats(3);
}

/// As when Slurm signals the deepest process first, and is then kept from the CPU.
#[test]
#[ignore = "needs Slurm"]
fn an_exit_just_before_the_agents_signal_is_no_success() {
    let target = target();
    // Once the script is reaped, each runyard above it gets the signal. Five seconds earn a task the longest wait.
    target.sandbox.write(
        "saves.sh",
        r#"above=$PPID
           [ -z "$RUNYARD_TASK" ] || above="$above $(cut -d ' ' -f 4 /proc/$PPID/stat)"
           setsid sh -c "while kill -0 $$; do sleep 0.01; done; kill $above" >/dev/null 2>&1 &
           sleep 5"#,
    );
    for command in [&["run"][..], &["map", "--range", "1-1"]] {
        let words = target.arguments(&["-d", "sh", "saves.sh", "{}"]);
        let id = target.sandbox.run(&[command, &words[1..]].concat()).id();
        target.sandbox.run(&["wait", &id]).expect(130);
    }
}

#[test]
#[ignore = "needs Slurm"]
fn kept_state_outlives_a_lost_node_and_a_preemption() {
    let target = target();
    let nodes = FragileNodes::take();
    let id = target.hold_at_a_kept_step(&[&FRAGILE[..], &["-j", "3x1"]].concat());
    nodes.preempt("node5");
    target.expect_no_step_lost(&id, 3, "the output folder");
    let id = target.hold_at_a_kept_step(&[&FRAGILE[..], &["-j", "3x1"]].concat());
    kill_node(&nodes, &id, "node5");
    eventually("the requeue", || (target.sandbox.status(&id)["state"] == "pending").then_some(()));
    slurm("scontrol", &["update", "nodename=node5", "state=resume"]);
    target.expect_no_step_lost(&id, 3, "the output folder");
}
