//! Lost nodes, on the local backend. Other backends' tests share what is public here.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use runyard::core::record::Record;
use runyard::core::state::{Lease, Store};
use serde_json::{Value, json};

use crate::harness::{Sandbox, eventually, processes_with};

/// Writes `survivor.py`, and starts it detached with these arguments to `runyard`.
pub fn survivor(sandbox: &Sandbox, arguments: &[&str], workers: usize, last_attempt: u32) -> String {
    sandbox.write("survivor.py", include_str!("survivor.py"));
    let id = sandbox.run(&[arguments, &["-d", "survivor.py", &last_attempt.to_string()]].concat()).id();
    sandbox.wait_for_log(&id, "attempt 0 of", workers);
    id
}

/// Waits for success, and returns the logs.
pub fn survives(sandbox: &Sandbox, id: &str, restarts: u32) -> String {
    let status: Value = sandbox.run(&["wait", id, "--json"]).json();
    let why = sandbox.run(&["why", id]).stdout;
    assert_eq!((&status["state"], &status["restarts"]), (&json!("succeeded"), &json!(restarts)), "{why}");
    sandbox.run(&["logs", id]).expect(0).stdout
}

pub fn lease(sandbox: &Sandbox, id: &str) -> Lease {
    Record::at(sandbox.home.join("runs").join(id)).store().load().unwrap().state.lease.unwrap()
}

/// The processes of this run's agent that have `mark` in their command line or variables, the outermost first.
pub fn agent(id: &str, mark: &str) -> Vec<Pid> {
    let mut pids = processes_with(&format!("{id}\0--launch"));
    for text in ["\0agent\0", mark] {
        let marked = processes_with(text);
        pids.retain(|pid| marked.contains(pid));
    }
    pids.sort_by_key(|pid| {
        procfs::process::Process::new(*pid)
            .and_then(|process| process.stat())
            .map(|stat| (stat.starttime, stat.pid))
            .ok()
    });
    assert!(!pids.is_empty(), "no agent has {mark:?}");
    pids.into_iter().map(Pid::from_raw).collect()
}

pub fn node(id: &str, number: u32) -> Vec<Pid> {
    agent(id, &format!("--node\0{number}\0"))
}

pub fn kill_all(pids: &[Pid]) {
    // Stopped first, so that none reacts to another's death.
    for signal in [Signal::SIGSTOP, Signal::SIGKILL] {
        pids.iter().for_each(|pid| _ = kill(*pid, signal));
    }
}

#[test]
fn a_spare_takes_the_ranks_of_a_lost_node_leader_or_not() {
    for loses_leader in [false, true] {
        let sandbox = Sandbox::new();
        let id = survivor(&sandbox, &["run", "-j", "2x2", "--spares", "1"], 4, 1);
        let leader = lease(&sandbox, &id).node;
        let lost = if loses_leader { leader } else { u32::from(leader == 0) };
        kill_all(&node(&id, lost));
        assert_eq!(survives(&sandbox, &id, 0).matches("attempt 1 of 4").count(), 4);
        assert!(sandbox.run(&["why", &id]).stdout.contains(&format!("node{lost} was lost")));
    }
}

#[test]
fn a_range_goes_on_with_the_nodes_left_and_grows_when_one_returns() {
    let sandbox = Sandbox::new();
    let id = survivor(&sandbox, &["run", "-j", "2:3x2", "--signal", "USR1"], 6, 2);
    let lost = u32::from(lease(&sandbox, &id).node == 0);
    kill_all(&node(&id, lost));
    sandbox.wait_for_log(&id, "attempt 1 of 4", 4);
    let record = sandbox.home.join("runs").join(&id);
    let back =
        ["agent", "--record", record.to_str().unwrap(), "--node", &lost.to_string(), "--listen=127.0.0.1:0"];
    sandbox.run(&back).expect(0);
    let logs = survives(&sandbox, &id, 0);
    assert_eq!(
        ["attempt 1 saved on SIGUSR1", "attempt 2 of 6"].map(|text| logs.matches(text).count()),
        [4, 6]
    );
}

#[test]
fn an_agent_that_is_killed_is_replaced_for_a_restart() {
    // Its watchdog, and then its inner process.
    for (leader, half) in [(false, 1), (false, 2), (true, 1), (true, 2)] {
        let sandbox = Sandbox::new();
        let id = survivor(&sandbox, &["run", "-j", "2x1", "--restarts", "1"], 2, 1);
        let lost = lease(&sandbox, &id).node ^ u32::from(!leader);
        kill(node(&id, lost)[half], Signal::SIGKILL).unwrap();
        survives(&sandbox, &id, 1);
    }
}

#[test]
fn a_stalled_agent_loses_its_workers_before_another_starts_them() {
    // Its inner process, then its watchdog as well, and then all three.
    let runs = [2, 1, 0].map(|first| {
        let sandbox = Sandbox::new();
        let id = survivor(&sandbox, &["run", "-j", "1x1", "--spares", "1"], 1, 1);
        node(&id, 0)[first..].iter().for_each(|pid| kill(*pid, Signal::SIGSTOP).unwrap());
        (sandbox, id)
    });
    for (sandbox, id) in runs {
        survives(&sandbox, &id, 0);
    }
}

/// Its worker has a child in a session of its own, as torchrun has. Returns the run, and the ids of both.
fn with_a_child(sandbox: &Sandbox, flags: &[&str]) -> (String, [Pid; 2]) {
    let script = "[ $RUNYARD_ATTEMPT = 0 ] || exit 0; setsid sh -c 'echo pids $PPID $$; until [ -e go ]; do sleep 0.1; done'; :";
    let id = sandbox.run(&[&["run", "-d"], flags, &["sh", "-c", script]].concat()).id();
    let logs = sandbox.wait_for_log(&id, "pids ", 1);
    let mut pids = logs.split_whitespace().filter_map(|word| word.parse().ok()).map(Pid::from_raw);
    (id, [(); 2].map(|()| pids.next().unwrap()))
}

fn is_in_state(pid: Pid, states: &str) -> Option<()> {
    let stat = procfs::process::Process::new(pid.as_raw()).and_then(|process| process.stat());
    states.contains(stat.map_or('Z', |stat| stat.state)).then_some(())
}

#[test]
fn a_suspended_node_loses_nothing_and_its_workers_never_go_on_without_their_agent() {
    let runs = ["--restarts=1", "--spares=1"].map(|flag| {
        let sandbox = Sandbox::new();
        let (id, [worker, child]) = with_a_child(&sandbox, &[flag]);
        let stopped = [node(&id, 0), vec![worker]].concat();
        stopped.iter().for_each(|pid| kill(*pid, Signal::SIGSTOP).unwrap());
        (sandbox, id, stopped, child, flag == "--spares=1")
    });
    for (sandbox, id, stopped, child, is_replaced) in runs {
        eventually("the child's stop", || is_in_state(child, "T"));
        kill(child, Signal::SIGCONT).unwrap();
        eventually("its second stop", || is_in_state(child, "T"));
        if is_replaced {
            eventually("the takeover", || (sandbox.status(&id)["state"] == "succeeded").then_some(()));
        } else {
            sandbox.write("go", "");
        }
        stopped.iter().for_each(|pid| _ = kill(*pid, Signal::SIGCONT));
        eventually("the child's end", || is_in_state(child, "Z"));
        survives(&sandbox, &id, 0);
        assert_eq!(sandbox.run(&["why", &id]).stdout.contains("was lost"), is_replaced);
    }
}

#[test]
fn a_workers_children_die_when_all_of_the_agents_processes_are_killed_at_once() {
    let sandbox = Sandbox::new();
    let script = "sleep 999 & own=$!; setsid sleep 999 & sleep 0.2; echo step 7; echo $own $! are up; wait";
    let id =
        sandbox.run(&["run", "-d", "--restarts=1", r"--metric=step=step (\d+)", "sh", "-c", script]).id();
    let logs = sandbox.wait_for_log(&id, "are up", 1);
    eventually("its step", || (sandbox.status(&id)["step"] == 7).then_some(()));
    kill_all(&node(&id, 0));
    for child in logs.split_whitespace().rev().skip(2).take(2) {
        eventually("the child's end", || is_in_state(Pid::from_raw(child.parse().unwrap()), "Z"));
    }
}

#[test]
fn a_leader_that_thaws_after_it_was_replaced_lets_its_workers_write_nothing() {
    let sandbox = Sandbox::new();
    let script = "trap 'echo stale checkpoint; exit' TERM; echo attempt $RUNYARD_ATTEMPT is $$; until [ -e go ]; do sleep 0.1; done";
    let id = sandbox.run(&["run", "-d", "-j", "1:2x1", "sh", "-c", script]).id();
    let logs = sandbox.wait_for_log(&id, "attempt 0 is", 2);
    let leader = lease(&sandbox, &id).node;
    let worker =
        logs.lines().find_map(|line| line.strip_prefix(&format!("[{leader}] attempt 0 is "))?.parse().ok());
    let frozen = [node(&id, leader), vec![Pid::from_raw(worker.unwrap())]].concat();
    frozen.iter().for_each(|pid| kill(*pid, Signal::SIGSTOP).unwrap());
    sandbox.wait_for_log(&id, "attempt 1 is", 1);
    frozen.iter().rev().for_each(|pid| kill(*pid, Signal::SIGCONT).unwrap());
    eventually("the old worker's end", || kill(frozen[3], None).is_err().then_some(()));
    assert!(!sandbox.run(&["logs", &id, "--attempt", "0"]).stdout.contains("stale"));
    sandbox.write("go", "");
    survives(&sandbox, &id, 0);
}

#[test]
fn a_node_that_nothing_replaces_ends_the_run() {
    let sandbox = Sandbox::new();
    let id = survivor(&sandbox, &["run", "-j", "2x1", "--restarts", "1"], 2, 1);
    let lost = lease(&sandbox, &id).node ^ 1;
    kill_all(&node(&id, lost));
    sandbox
        .run(&["wait", &id])
        .expect(125)
        .says(&format!("node{lost} was lost"))
        .says("no node took its place within 20s");
}

#[test]
fn a_node_that_keeps_failing_is_left_out() {
    let sandbox = Sandbox::new();
    let script = "grep -qz '^node1$' /proc/$PPID/cmdline && echo ECC error >&2 && exit 1; sleep 0.5";
    let finished = sandbox.run(&["run", "-j", "2x1", "--spares", "1", "--restarts", "5", "sh", "-c", script]);
    finished
        .expect(0)
        .says("node1 keeps causing failures, so it is left out")
        .says("node2 takes the ranks of node1");
    assert_eq!(sandbox.status("last")["restarts"], 2);
}

#[test]
fn the_health_command_runs_before_each_attempt_and_a_sick_node_is_left_out() {
    let sandbox = Sandbox::new();
    let health = "echo $RUNYARD_ROLE $GREETING >> checks; ! grep -qz '^node0$' /proc/$PPID/cmdline || { echo GPU 3 is lost; exit 9; }";
    let run = |flags: &[&str]| {
        let command = [
            "--setup",
            "export GREETING=hello",
            "--health",
            health,
            "sh",
            "-c",
            "exit $((RUNYARD_ATTEMPT < 1))",
        ];
        sandbox.run(&[&["run"], flags, &command].concat())
    };
    let error = "the health command failed on node0: exited with status 9: GPU 3 is lost";
    run(&["--spares", "1", "--restarts", "1"]).expect(0).says(error);
    assert_eq!(sandbox.read("checks"), "default hello\n".repeat(3));
    run(&[]).expect(125).says(&format!("cause: {error}"));
}

#[test]
fn the_step_that_a_lost_leader_wrote_down_is_told_as_the_least() {
    let sandbox = Sandbox::new();
    let script = "for step in 1 2 3 4 5; do echo step $step; done; exec sleep 999";
    let id =
        sandbox.run(&["run", "-d", "--restarts=1", r"--metric=step=step (\d+)", "sh", "-c", script]).id();
    eventually("its step", || (sandbox.status(&id)["step"] == 5).then_some(()));
    kill_all(&node(&id, 0)[1..]);
    let is_told = || sandbox.run(&["why", &id]).stdout.contains("went back from step 5 or later to step 0");
    eventually("the lost steps", || is_told().then_some(()));
    sandbox.run(&["cancel", &id]).expect(0);
}
