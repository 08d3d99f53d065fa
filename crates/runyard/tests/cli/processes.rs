//! No process outlives its run.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use runyard::core::record::Record;
use runyard::core::state::Store;

use crate::cgroup::Cgroup;
use crate::harness::{Running, Sandbox, eventually, processes_with};

/// Leaves children that have their own session, no variables or a deaf ear, and then runs its arguments.
const LITTER: &str = r#"#!/bin/bash
mark="$RUNYARD_OUTPUT_DIR/stray"
(setsid bash -c 'exec -a "$0" sleep 1000' "$mark" &)
(setsid bash -c 'trap "" TERM; exec -a "$0" sleep 1000' "$mark" &)
[ -n "$KEEP_VARIABLES" ] || (setsid env -i bash -c 'exec -a "$0" sleep 1000' "$mark" &)
echo ready
exec "$@"
"#;

fn littered() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("litter.sh", LITTER);
    sandbox
}

fn start(sandbox: &Sandbox) -> Running {
    let running = sandbox.start(&["run", "-j", "2x1", "--grace", "1s", "./litter.sh", "sleep", "1000"]);
    running.wait_for("ready", 2);
    running
}

/// Agents, workers and strays all name the home.
fn survivors(sandbox: &Sandbox) -> Vec<i32> {
    processes_with(&sandbox.home.to_string_lossy())
}

/// The outer and the inner process of the leader's agent, or of the other one.
fn agent(sandbox: &Sandbox, leader: bool) -> [Pid; 2] {
    let dir = sandbox.status("last")["dir"].as_str().unwrap().to_owned();
    let leads = Record::at(&dir).store().load().unwrap().state.lease.unwrap().node;
    let node = processes_with(&format!("--node\0{}\0", if leader { leads } else { 1 - leads }));
    let pids: Vec<i32> =
        processes_with(&format!("--record\0{dir}\0")).into_iter().filter(|pid| node.contains(pid)).collect();
    let [a, b] = pids[..] else { panic!("an agent is two processes, not {pids:?}") };
    let a_is_outer =
        std::fs::read_to_string(format!("/proc/{b}/status")).unwrap().contains(&format!("PPid:\t{a}\n"));
    if a_is_outer { [a, b] } else { [b, a] }.map(Pid::from_raw)
}

#[test]
fn after_success_and_failure() {
    let sandbox = littered();
    for (program, code) in [("true", 0), ("false", 1)] {
        sandbox.run(&["run", "-j", "2x2", "--grace", "1s", "./litter.sh", program]).expect(code);
        assert_eq!(survivors(&sandbox), [0; 0]);
    }
}

#[test]
fn an_upload_in_the_background_has_the_whole_grace() {
    let sandbox = Sandbox::new();
    let worker = "(until [ -e go ]; do sleep 0.05; done; echo uploaded) | cat &";
    let running = sandbox.start(&["run", "--grace", "1h", "sh", "-c", worker]);
    running.wait_for("waiting up to 1h for process", 1);
    sandbox.write("go", "");
    let finished = running.finish().expect(0);
    assert_eq!((finished.stdout.as_str(), finished.stderr.contains("warning")), ("uploaded\n", false));
}

#[test]
fn an_upload_that_outlasts_the_grace_is_named() {
    let sandbox = Sandbox::new();
    sandbox.write("upload", "#!/bin/sh\ntouch begun; sleep 1000");
    let worker = "./upload & until [ -e begun ]; do sleep 0.02; done";
    sandbox
        .run(&["run", "--grace", "1s", "sh", "-c", worker])
        .expect(0)
        .says("(upload), which rank 0 left running");
    assert!(sandbox.status("last")["warnings"][0].as_str().unwrap().contains("was cut short"));
}

#[test]
fn idle_servers_and_pythons_resource_tracker_are_not_waited_for() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "worker.py",
        r#"
import multiprocessing.resource_tracker as tracker, subprocess, sys
server = "import socket; door = socket.create_server(('127.0.0.1', 0)); print(); door.accept()"
subprocess.Popen(["sleep", "10000"])
subprocess.Popen([sys.executable, "-uc", server], stdout=-1, pass_fds=[tracker.getfd()]).stdout.readline()
"#,
    );
    let finished =
        sandbox.run(&["run", "--grace", "1h", "worker.py"]).expect(0).says("is idle and is stopped");
    assert!(!finished.stderr.contains("warning"), "{}", finished.stderr);
}

#[test]
fn after_ctrl_c_sigterm_and_sighup() {
    let sandbox = littered();
    for signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP] {
        let running = start(&sandbox);
        running.signal(signal);
        running.finish().expect(130);
        assert_eq!(survivors(&sandbox), [0; 0]);
        assert_eq!(sandbox.status("last")["state"], "cancelled");
    }
}

#[test]
fn after_the_terminal_is_closed() {
    let sandbox = littered();
    sandbox.write(
        "terminal.py",
        r#"
import os, pty
pid, terminal = pty.fork()
if pid == 0:
    os.execv(os.environ["RUNYARD"], ["runyard", "run", "-j", "2x1", "--grace", "1s", "./litter.sh", "sleep", "1000"])
seen = b""
while seen.count(b"ready") < 2:
    seen += os.read(terminal, 1000)
os.close(terminal)
print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
"#,
    );
    assert_eq!(sandbox.shell("python3 terminal.py").finish().expect(0).stdout, "130\n");
    assert_eq!(survivors(&sandbox), [0; 0]);
}

#[test]
fn after_the_client_is_killed() {
    let sandbox = littered();
    start(&sandbox).signal(Signal::SIGKILL);
    eventually("all to end unasked", || survivors(&sandbox).is_empty().then_some(()));
    assert_eq!(sandbox.status("last")["state"], "cancelled");
}

#[test]
fn after_either_half_of_either_agent_is_killed() {
    let sandbox = littered();
    for (leader, half) in [(true, 0), (true, 1), (false, 0), (false, 1)] {
        let id =
            sandbox.run(&["run", "-d", "-j", "2x1", "--grace", "1s", "./litter.sh", "sleep", "1000"]).id();
        sandbox.wait_for_log(&id, "ready", 2);
        kill(agent(&sandbox, leader)[half], Signal::SIGKILL).unwrap();
        eventually("all to end unasked", || survivors(&sandbox).is_empty().then_some(()));
        let status = sandbox.status(&id);
        assert_eq!(
            (status["state"].as_str(), status["cause"]["kind"].as_str()),
            (Some("failed"), Some("node-lost"))
        );
        sandbox.run(&["wait", &id]).expect(125).says("was lost").says("with --restarts, --spares");
    }
}

#[test]
fn after_every_agent_is_killed_outright() {
    let mut sandbox = littered();
    sandbox.set("KEEP_VARIABLES", "1");
    let running = start(&sandbox);
    let pids = [agent(&sandbox, true), agent(&sandbox, false)].concat();
    for signal in [Signal::SIGSTOP, Signal::SIGKILL] {
        pids.iter().for_each(|pid| kill(*pid, signal).unwrap());
    }
    running.finish().expect(125).says("was lost").says("starts it again, with the same output folder");
    assert_eq!(survivors(&sandbox), [0; 0]);
    assert_eq!(sandbox.status("last")["state"], "lost");
}

#[test]
fn a_restarted_workers_children_go_and_its_neighbours_stay() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "w.sh",
        r#"#!/bin/bash
if [ $RUNYARD_ATTEMPT = 1 ]; then
  for rank in 0 1; do kill -0 $(cat child$rank) 2>/dev/null && echo child of $rank lives; done
  exec touch done
fi
(setsid sleep 1000 & echo $! > child$RANK)
until [ -s child0 ] && [ $RANK = 1 -o -e done ]; do sleep 0.02; done
exit $RANK
"#,
    );
    sandbox.write("job.yaml", "{command: [w.sh], procs: 2, restarts: 1, restart_scope: worker}");
    assert_eq!(sandbox.run(&["run", "-f", "job.yaml"]).expect(0).stdout, "[1] child of 0 lives\n");
}

#[test]
fn a_second_ctrl_c_skips_the_grace() {
    let sandbox = Sandbox::new();
    let running = sandbox.start(&[
        "run",
        "--grace",
        "1h",
        "sh",
        "-c",
        "trap 'echo refused' TERM; echo ready; while :; do sleep 0.1; done",
    ]);
    running.wait_for("ready", 1);
    running.signal(Signal::SIGINT);
    running.wait_for("refused", 1);
    running.signal(Signal::SIGINT);
    running.finish().expect(130);
}

#[test]
fn a_run_under_nohup_survives_sighup() {
    let sandbox = Sandbox::new();
    let running = sandbox.shell(r#"exec nohup "$RUNYARD" run sh -c 'echo ready; until [ -e go ]; do sleep 0.05; done; kill -HUP $$ $PPID; sleep 0.5'"#);
    running.wait_for("ready", 1);
    running.signal(Signal::SIGHUP);
    sandbox.write("go", "");
    running.finish().expect(0);
}

#[test]
#[ignore = "needs cgroup v1"]
fn a_worker_that_survives_sigkill_is_named_and_left() {
    // A frozen process takes no signal, like one that is stuck in a driver.
    let group = Cgroup::new("freezer");
    let sandbox = Sandbox::new();
    let script = format!(
        "[ $RANK = 0 ] && echo $$ > {}/cgroup.procs; echo ready; until [ -e go ]; do sleep 0.05; done; exit 1",
        group.path().display()
    );
    let running = sandbox.start(&["run", "-j", "2", "--restarts", "1", "--grace", "0s", "sh", "-c", &script]);
    running.wait_for("ready", 2);
    std::fs::write(group.path().join("freezer.state"), "FROZEN").unwrap();
    sandbox.write("go", "");
    running.finish().expect(125).says("(sh) of rank 0 has survived SIGKILL");
    assert_eq!(sandbox.status("last")["cause"]["kind"], "node-lost");
}

#[test]
fn after_the_record_is_deleted() {
    let sandbox = littered();
    sandbox.shorten_node_timeout();
    let id = sandbox.run(&["run", "-d", "--grace", "1s", "./litter.sh", "sleep", "1000"]).id();
    sandbox.wait_for_log(&id, "ready", 1);
    std::fs::remove_dir_all(&sandbox.home).unwrap();
    eventually("all to end unasked", || survivors(&sandbox).is_empty().then_some(()));
}
