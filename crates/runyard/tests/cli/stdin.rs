//! A worker gets all of stdin, or its run fails. And a closed terminal ends no run on a cluster.

use std::io::Write;
use std::process::Stdio;

use nix::sys::signal::Signal;

use crate::conformance::Target;
use crate::harness::{Running, Sandbox};

/// Its first attempt reads a line and fails.
const RETRIED: &str = r#"sh -c '[ $RUNYARD_ATTEMPT = 1 ] || { read line; exit 1; }; wc -l'"#;

/// It has been sent a line, and its stdin stays open.
fn start(Target { sandbox, flags, .. }: &Target, worker: &str) -> Running {
    let mut command = sandbox.command(&["run"]);
    let mut running = Running::start(command.args(flags).args(["sh", "-c", worker]).stdin(Stdio::piped()));
    running.child.stdin.as_mut().unwrap().write_all(b"a line\n").unwrap();
    running.wait_for("ready", 1);
    running
}

fn expect_a_cut(target: &Target, signal: Signal) {
    let running = start(target, "read line; echo ready; cat; echo whole");
    running.signal(signal);
    running.finish();
    target.sandbox.run(&["wait", "last"]).expect(125).says("its stdin is incomplete");
    assert_eq!(target.sandbox.status("last")["cause"]["kind"], "stdin");
    assert_eq!(target.sandbox.run(&["logs", "last"]).stdout, "ready\n");
}

#[test]
fn each_attempt_gets_all_of_a_file_or_a_pipe() {
    let sandbox = Sandbox::new();
    let run = format!(r#""$RUNYARD" run --restarts 1 {RETRIED}"#);
    let line =
        format!("seq 100000 > input; {{ read skipped; {run}; }} < input; cat input | {run}; echo a | {run}");
    assert_eq!(sandbox.shell(&line).finish().expect(0).stdout, "99999\n100000\n1\n");
}

#[test]
fn each_attempt_that_is_forked_from_a_preload_gets_all_of_a_pipe() {
    let sandbox = Sandbox::new();
    let worker =
        "import os, sys\nprint(len(sys.stdin.read()))\nsys.exit(os.environ['RUNYARD_ATTEMPT'] == '0')";
    sandbox.write("count.py", worker);
    let finished =
        sandbox.shell(r#"echo abc | "$RUNYARD" run --restarts 1 --preload json count.py"#).finish();
    assert_eq!(finished.expect(0).stdout, "4\n4\n");
}

#[test]
fn a_pipe_too_long_to_give_again_fails_the_restart() {
    let line = r#"head -c 20M /dev/zero | "$RUNYARD" run --restarts 5 sh -c 'wc -c; exit 1'"#;
    let finished = Sandbox::new().shell(line).finish().expect(125).says("give it a file");
    assert_eq!(finished.stdout, format!("{}\n", 20 << 20));
}

#[test]
fn a_local_worker_that_reads_nothing_leaves_a_pipe_to_the_caller() {
    let line = r#"printf 'a\nb\n' | while read item; do "$RUNYARD" run --restarts 1 echo $item; done"#;
    assert_eq!(Sandbox::new().shell(line).finish().expect(0).stdout, "a\nb\n");
}

#[test]
fn input_that_no_worker_can_get_does_not_pass_for_an_empty_one() {
    let sandbox = Sandbox::new();
    sandbox.write("input", "a\n");
    let run = |line: &str| sandbox.shell(&format!(r#"run() {{ "$RUNYARD" run "$@"; }}; {line}"#)).finish();
    run("cat input | run -j 2 cat").expect(125).says("only a run's one worker gets that");
    run(r#""$RUNYARD" wait "$(run -d cat < input)""#).expect(125).says("only a run's one worker gets that");
    run(r#"cat input | "$RUNYARD" sweep --grid x=- cat {x}"#).expect(1).says("only a run's one worker");
    // A shell takes a read that fails for the end.
    let read = run("run -j 2 sh -c 'while read item; do echo got; done; echo all' < input");
    assert_eq!(read.expect(125).stdout, "");
    run("run -j 2 --no-stdin cat < input && run -j 2 cat").expect(0);
    assert_eq!(run("run -j 2 true < input; { run -j 2 true; cat; } < input").expect(0).stdout, "a\n");
}

#[test]
#[ignore = "needs Slurm"]
fn on_slurm_each_attempt_gets_all_and_none_gets_a_part() {
    let target = crate::slurm::target();
    let run = |input: &str, rest: &str| {
        target.sandbox.shell(&format!(r#"{input} | "$RUNYARD" run -b slurm {rest}"#)).finish()
    };
    assert_eq!(run("seq 100000", &format!("--restarts 1 {RETRIED}")).expect(0).stdout, "100000\n");
    assert_eq!(run("head -c 65M /dev/zero", "wc -c").expect(125).says("limit of 64 MiB").stdout, "");
    run("yes", "echo unread").expect(0);
}

#[test]
#[ignore = "needs Slurm"]
fn on_slurm_a_shells_loop_keeps_its_input() {
    let Target { sandbox, .. } = crate::slurm::target();
    let each = r#"while read item; do "$RUNYARD" run -b slurm sh -c "echo $item \$(wc -l)"; done"#;
    let ended_pipe = "{ seq 2; exec >&-; touch ../closed; } | { until [ -e ../closed ]; do sleep 0.02; done";
    let line = format!("seq 2 > items; {each} < items; {ended_pipe}; {each}; }}");
    assert_eq!(sandbox.shell(&line).finish().expect(0).stdout, "1 1\n2 0\n".repeat(2));
}

#[test]
#[ignore = "needs Slurm"]
fn on_slurm_stdin_that_breaks_off_fails_the_run() {
    let target = crate::slurm::target();
    [Signal::SIGHUP, Signal::SIGKILL].into_iter().for_each(|signal| expect_a_cut(&target, signal));
}

#[test]
#[ignore = "needs Kubernetes"]
fn on_kubernetes_stdin_that_breaks_off_fails_the_run() {
    let target = crate::kubernetes::target();
    expect_a_cut(&target, Signal::SIGKILL);
}

#[test]
#[ignore = "needs Slurm"]
fn on_slurm_a_worker_that_reads_no_stdin_outlives_a_hangup() {
    let target = crate::slurm::target();
    let running = start(&target, r#"echo ready; until [ -e "$RUNYARD_OUTPUT_DIR/go" ]; do sleep 0.1; done"#);
    running.signal(Signal::SIGHUP);
    running.finish().expect(129).says("goes on");
    release(&target.sandbox, &target.sandbox.status("last"));
    target.sandbox.run(&["wait", "last"]).expect(0);
}

fn release(sandbox: &Sandbox, status: &serde_json::Value) {
    assert_eq!(status["state"], "running");
    sandbox.write(&format!("{}/go", status["output_dir"].as_str().unwrap()), "");
}

/// Closes the terminal of runyard, with these arguments, once a worker has made the file `$READY`.
const CLOSER: &str = r#"
import os, pty, select, sys
pid, terminal = pty.fork()
if pid == 0:
    os.execv(os.environ["RUNYARD"], ["runyard", *sys.argv[1:]])
while not os.path.exists(os.environ["READY"]):
    if select.select([terminal], [], [], 0.05)[0]:
        os.write(2, os.read(terminal, 4096))
os.close(terminal)
print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
"#;

/// It goes on printing to a terminal that has closed.
const CHATTY: &str = r#"#!/bin/sh
[ -n "$READY" ] || exit 3
touch "$READY"
until [ -e "$RUNYARD_OUTPUT_DIR/go" ]; do echo step; sleep 0.1; done
cat
"#;

#[test]
#[ignore = "needs Slurm"]
fn on_slurm_every_command_leaves_its_run_going_when_the_terminal_closes() {
    for command in [
        "run -b slurm ./train.sh",
        "map -b slurm --range 1-1 ./train.sh {}",
        "sweep -b slurm --grid a=1 ./train.sh {a}",
        "torchrun -b slurm --no-python ./train.sh",
        "torchx run -s slurm --log utils.binary --entrypoint ./train.sh",
        "resume last",
    ] {
        let Target { mut sandbox, .. } = crate::slurm::target();
        sandbox.write("train.sh", CHATTY);
        if command.starts_with("resume") {
            sandbox.run(&["run", "-b", "slurm", "./train.sh"]).expect(3);
        }
        sandbox.set("READY", &sandbox.dir.with_file_name("ready").display().to_string());
        let mut closer = sandbox.program("python3");
        closer.args(["-c", CLOSER]).args(command.split(' '));
        assert_eq!(Running::start(&mut closer).finish().expect(0).stdout, "129\n", "{command}");
        release(&sandbox, &sandbox.run(&["list", "--json"]).json()[0]);
        sandbox.run(&["wait", "last"]).expect(0);
    }
}
