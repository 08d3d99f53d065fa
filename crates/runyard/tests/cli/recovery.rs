//! Causes, restarts and limits.

use std::collections::HashSet;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::cgroup::Cgroup;
use crate::harness::Sandbox;

#[test]
fn a_failure_ends_with_a_summary() {
    let sandbox = Sandbox::new();
    let script = "if [ $RANK = 3 ]; then echo 'loss is nan' >&2; exit 7; fi; sleep 1000";
    let finished = sandbox.run(&["run", "--name", "train", "-j", "2x2", "sh", "-c", script]).expect(7);
    insta::with_settings!({filters => vec![("train-\\w{6}", "ID"), ("after \\S+", "after TIME")]}, {
        insta::assert_snapshot!(finished.stderr, @"
        runyard: ID is on local
        [3] loss is nan
        runyard: ID failed after TIME
          cause: rank 3 on node1 exited with status 7: loss is nan
            | loss is nan
          more: runyard logs ID --rank 3 --attempt 0, or runyard why ID
        ");
    });
    assert!(
        sandbox
            .run(&["why", "last"])
            .expect(0)
            .stdout
            .contains("cause: rank 3 on node1 exited with status 7")
    );
}

#[test]
fn a_signal_is_named() {
    let sandbox = Sandbox::new();
    sandbox
        .run(&["run", "-j", "2", "sh", "-c", "[ $RANK = 0 ] || kill -SEGV $$; sleep 1000"])
        .expect(139)
        .says("killed by SIGSEGV");
    let cause = &sandbox.status("last")["cause"];
    assert_eq!(
        (&cause["kind"], &cause["rank"], &cause["signal"]),
        (&json!("signal"), &json!(1), &json!("SIGSEGV"))
    );
}

#[test]
fn a_culprit_that_exits_after_its_victim_is_still_the_cause() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "slow.py",
        r#"
import os, time
if os.environ["RANK"] == "0":
    os.symlink(f"/proc/{os.getpid()}", "victim")
    raise ConnectionResetError("Connection reset by peer")
while not os.path.islink("victim") or os.path.exists("victim"):
    time.sleep(0.01)
raise ValueError("bad batch")
"#,
    );
    sandbox
        .run(&["run", "-j", "2x1", "slow.py"])
        .expect(1)
        .says("cause: rank 1 on node1 exited with status 1: ValueError: bad batch");
    assert!(sandbox.run(&["why", "last"]).stdout.contains("as a result, rank 0"));
}

#[test]
fn restarts_run_out_and_each_attempt_has_a_new_port() {
    let sandbox = Sandbox::new();
    let script = "echo $RUNYARD_ATTEMPT $TORCHELASTIC_RESTART_COUNT/$TORCHELASTIC_MAX_RESTARTS on $MASTER_PORT; exit 4";
    let finished = sandbox.run(&["run", "--restarts", "2", "sh", "-c", script]).expect(4);
    let (attempts, ports): (Vec<&str>, Vec<&str>) =
        finished.stdout.lines().map(|line| line.split_once(" on ").unwrap()).unzip();
    assert_eq!(attempts, ["0 0/2", "1 1/2", "2 2/2"]);
    assert!(ports[0] != ports[1] && ports[1] != ports[2]);
    assert_eq!(sandbox.status("last")["restarts"], 2);
}

#[test]
fn a_crash_loop_is_slowed_and_named_and_a_final_status_ends_the_run() {
    let sandbox = Sandbox::new();
    let finished = sandbox
        .run(&["run", "--restarts", "2", "sh", "-c", "echo bad port $MASTER_PORT >&2; exit 4"])
        .expect(4);
    assert_eq!(finished.stderr.matches("so the next waits").count(), 1, "{}", finished.stderr);
    finished.says("the next waits 1s").says("3 attempts in a row have died the same way");

    let script = "exit $((RUNYARD_ATTEMPT + 1))";
    sandbox
        .run(&["run", "--restarts", "9", "--final-status", "2,42", "sh", "-c", script])
        .expect(2)
        .says("status 2 is final");
    assert_eq!(sandbox.status("last")["restarts"], 1);
}

#[test]
fn a_checkpoint_that_fails_or_overruns_is_reported() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "a.py",
        r#"
import os, signal, time
full = lambda *_: open("/dev/full", "wb", 0).write(b"x")
signal.signal(signal.SIGUSR1, full if os.environ["RANK"] == "0" else signal.SIG_IGN)
print(os.getppid(), "is ready")
time.sleep(1000 * (os.environ["RUNYARD_ATTEMPT"] == "0"))
"#,
    );
    let running = sandbox.start(&["run", "-j", "2", "--signal", "USR1", "--grace", "5s", "a.py"]);
    let agent = running.wait_for("is ready", 2).split(' ').nth(1).unwrap().parse().unwrap();
    nix::sys::signal::kill(nix::unistd::Pid::from_raw(agent), Signal::SIGUSR1).unwrap();
    let finished = running.finish().expect(0).says("SIGUSR1 has asked for a checkpoint");
    finished
        .says("rank 0 failed after SIGUSR1")
        .says("a disk is full")
        .says("rank 1 had not exited when its grace");
}

#[test]
fn allocations_that_start_no_worker_come_to_an_end() {
    let arguments = ["run", "--setup", "sleep 1000", "--allocation-time", "1s", "--grace", "800ms", "true"];
    Sandbox::new().run(&arguments).expect(124).says("3 allocations in a row have started no worker");
}

#[test]
fn a_full_disk_comes_with_advice() {
    let sandbox = Sandbox::new();
    sandbox
        .run(&["run", "python3", "-c", "open('/dev/full', 'wb', 0).write(b'x')"])
        .expect(1)
        .says("help: a disk is full");
    assert!(sandbox.status("last")["advice"].as_str().unwrap().starts_with("a disk is full"));
}

#[test]
fn only_the_scope_that_failed_is_restarted() {
    let script = r#"#!/bin/sh
echo $RUNYARD_ATTEMPT
touch $RUNYARD_RANK.$RUNYARD_ATTEMPT
await() { for file; do until [ -e $file ]; do sleep 0.02; done; done; }
case $RUNYARD_RANK.$RUNYARD_ATTEMPT in
  0.*) ;;
  3.0) await 1.0 2.0; exit 1 ;;
  1.*) await 3.1 $LAST ;;
  *) sleep 1000 ;;
esac
"#;
    let roles = "roles:\n  fetch: {command: [w.sh]}\n  learner: {command: [w.sh], after: [fetch]}\n  \
                 actor: {command: [w.sh], after: [fetch], procs: 2, service: true, restart_scope: ";
    for (scope, last, again) in [
        ("worker", "3.1", &["[3] 1"][..]),
        ("role", "2.1", &["[2] 1", "[3] 1"]),
        ("job", "2.1", &["[1] 1", "[2] 1", "[3] 1"]),
    ] {
        let sandbox = Sandbox::new();
        sandbox.write("w.sh", script);
        sandbox.write("job.yaml", &format!("restarts: 1\nenv: {{LAST: {last}}}\n{roles}{scope}}}"));
        let finished = sandbox.run(&["run", "-f", "job.yaml"]).expect(0);
        let expected: HashSet<&str> =
            ["[0] 0", "[1] 0", "[2] 0", "[3] 0"].iter().chain(again).copied().collect();
        assert_eq!(finished.stdout.lines().collect::<HashSet<_>>(), expected, "{scope}");
    }
}

#[test]
fn a_failed_role_holds_back_those_after_it_and_resume_goes_on_from_there() {
    let sandbox = Sandbox::new();
    let job = "roles:\n  a: {command: echo a}\n  b: {command: echo b; test -e mended, after: [a]}\n  c: {command: echo c, after: [b]}";
    sandbox.write("job.yaml", job);
    assert_eq!(sandbox.run(&["run", "-f", "job.yaml"]).expect(1).stdout, "[0] a\n[1] b\n");
    sandbox.write("mended", "");
    assert_eq!(sandbox.run(&["resume", "last"]).expect(0).stdout, "[1] b\n[2] c\n");
    assert_eq!(sandbox.status("last")["cause"], json!(null));
}

#[test]
fn a_port_clash_uses_no_restart() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "bind.py",
        r#"
import os, socket, time
print(os.environ["MASTER_PORT"], "is the port")
while not os.path.exists("taken"):
    time.sleep(0.01)
socket.create_server(("127.0.0.1", int(os.environ["MASTER_PORT"])))
"#,
    );
    let running = sandbox.start(&["run", "bind.py"]);
    let port: u16 = running.wait_for(" is the port", 1).split(' ').next().unwrap().parse().unwrap();
    let _squatter = std::net::TcpListener::bind(("127.0.0.1", port)).unwrap();
    sandbox.write("taken", "");
    running.finish().expect(0).says(&format!("another program took port {port}"));
    assert_eq!(sandbox.status("last")["restarts"], 0);
}

#[test]
fn the_time_limit_spans_attempts_and_grace_ends_in_sigkill() {
    let sandbox = Sandbox::new();
    sandbox
        .run(&["run", "--time", "1s", "--restarts", "1000", "sh", "-c", "sleep 0.2; exit 1"])
        .expect(124)
        .says("time limit of 1s");

    let stubborn = "trap 'echo refused' TERM; echo ready; while :; do sleep 0.1; done";
    let running = sandbox.start(&["run", "--grace", "2s", "sh", "-c", stubborn]);
    running.wait_for("ready", 1);
    running.signal(Signal::SIGTERM);
    assert_eq!(running.finish().expect(130).stdout, "ready\nrefused\n");
}

#[test]
fn a_workers_children_outlive_the_signal_until_it_has_saved() {
    let sandbox = Sandbox::new();
    let script =
        "sleep 1000 & trap 'sleep 0.3; kill -0 $! && echo loader lives; exit' TERM; echo ready; wait";
    let running = sandbox.start(&["run", "sh", "-c", script]);
    running.wait_for("ready", 1);
    running.signal(Signal::SIGINT);
    assert_eq!(running.finish().expect(130).stdout, "ready\nloader lives\n");
}

#[test]
fn a_program_below_a_shell_keeps_its_children_and_its_pipe_for_the_grace() {
    let sandbox = Sandbox::new();
    sandbox.write("inner.sh", "#!/bin/sh\nsleep 1000 >/dev/null & trap 'sleep 0.5; kill -0 $! && echo saved; sleep 0.5; exit' TERM; echo ready; wait");
    sandbox.write("job.yaml", "command: ./inner.sh | tee copy; echo never");
    let running = sandbox.start(&["run", "-f", "job.yaml"]);
    running.wait_for("ready", 1);
    running.signal(Signal::SIGINT);
    assert_eq!(running.finish().expect(130).stdout, "ready\nsaved\n");
}

#[test]
fn a_rank_that_left_early_is_pointed_out() {
    let script = "[ $RANK = 1 ] && exit; echo Connection closed by peer >&2; exit 1";
    let finished = Sandbox::new().run(&["run", "-j", "2", "sh", "-c", script]);
    finished.expect(1).says("rank 0 only lost a connection; rank 1 had exited with status 0");
}

#[test]
fn a_service_that_loses_its_finished_peers_fails_nothing_and_is_on_record() {
    let sandbox = Sandbox::new();
    // A service that fails before any other worker has started has nobody else to blame.
    let service =
        "until [ -e up ]; do sleep 0.05; done; echo $$ > pid; echo Connection reset by peer >&2; exit 3";
    let main = "touch up; until [ -s pid ] && [ ! -e /proc/$(cat pid) ]; do sleep 0.05; done; sleep 0.5";
    sandbox.write(
        "job.json",
        &json!({"roles": {"actor": {"command": service, "service": true}, "learner": {"command": main}}})
            .to_string(),
    );
    sandbox.run(&["run", "-f", "job.json"]).expect(0);
    assert!(sandbox.run(&["why", "last"]).stdout.contains("rank 0 (actor) on node0 exited with status 3"));
}

#[test]
fn a_program_that_cannot_start_is_not_restarted() {
    let sandbox = Sandbox::new();
    sandbox.write("dos.sh", "#!/bin/sh\r\necho\r\n");
    sandbox.run(&["run", "--restarts", "3", "./dos.sh"]).expect(127).says("CRLF");
    let status = sandbox.status("last");
    assert_eq!((&status["cause"]["kind"], &status["restarts"]), (&json!("start"), &json!(0)));
}

#[test]
#[ignore = "needs cgroup v1"]
fn an_out_of_memory_kill_is_told_from_other_kills() {
    let group = Cgroup::new("memory");
    std::fs::write(group.path().join("memory.limit_in_bytes"), "200M").unwrap();
    let sandbox = Sandbox::new();
    let run = |code: &str| {
        let line = format!(
            r#"echo $$ > {}/cgroup.procs; exec "$RUNYARD" run python3 -c '{code}'"#,
            group.path().display()
        );
        sandbox.shell(&line).finish().expect(137);
        sandbox.status("last")["cause"]["kind"].clone()
    };
    assert_eq!(run("b\"x\" * (1 << 30)"), "oom");
    assert_eq!(run("import os; os.kill(os.getpid(), 9)"), "signal");
}

#[test]
fn a_resume_takes_new_settings_and_the_next_keeps_them() {
    let sandbox = Sandbox::new();
    sandbox.write("go.sh", "echo $RUNYARD_ATTEMPT of $WORLD_SIZE $A $*; [ $A = new ] || sleep 999");
    sandbox.run(&["run", "--time", "1s", "-e", "A=old", "sh", "go.sh", "a"]).says("add --time");
    let resumed = sandbox.run(&["resume", "last", "--time", "1h", "-j", "2x1", "-e", "A=new", "--", "b c"]);
    resumed.expect(0).prints("[1] 1 of 2 new a b c");
    sandbox.run(&["resume", "last", "-o", "nonsense=1"]).expect(2).says("nonsense");
    let logs = sandbox.run(&["resume", "last", "-j", "1x1"]).expect(0).stdout;
    assert_eq!(logs, "2 of 1 new a b c\n");
    assert_eq!(sandbox.status("last")["command"], "sh go.sh a 'b c'");
    sandbox.run(&["logs", "last", "--attempt", "1"]).expect(0).prints("[1] 1 of 2");
}

#[test]
fn a_resumed_point_takes_new_limits_but_nothing_that_would_change_its_result() {
    let sandbox = Sandbox::new();
    sandbox.write("go.sh", "[ $RUNYARD_ATTEMPT = 2 ]");
    let status = sandbox.run(&["sweep", "--json", "--grid", "x=1", "sh", "go.sh", "{x}"]).expect(1).json();
    for name in [&status["id"], &status["points"][0]["id"]].map(|id| id.as_str().unwrap()) {
        for change in [["-e", "A=1"], ["-j", "2"], ["--", "b"]] {
            sandbox.run(&[&["resume", name], &change[..]].concat()).expect(2).says("would not belong");
        }
    }
    sandbox.run(&["resume", status["id"].as_str().unwrap(), "--restarts", "1"]).expect(0);
}
