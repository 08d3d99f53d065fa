//! Output in the foreground.

use std::io::Write;
use std::process::Stdio;

use nix::sys::signal::Signal;

use crate::harness::{Running, Sandbox, eventually};

const MANY_LINES: &str = "seq 200000; touch done$RANK";

#[test]
fn lines_of_different_workers_never_mix() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "pieces.py",
        r#"
import os
mark = os.environ["RANK"].encode()
for number in range(300):
    for piece in range(3):
        os.write(1 + number % 2, mark * 3000)
    os.write(1 + number % 2, b"\n")
"#,
    );
    sandbox.shell(r#""$RUNYARD" run -j 2x2 pieces.py >all 2>&1"#).finish().expect(0);
    let all = sandbox.read("all");
    for rank in ["0", "1", "2", "3"] {
        let prefix = format!("[{rank}] ");
        let text: String = all.lines().filter_map(|line| line.strip_prefix(&prefix)).collect();
        assert!(text == rank.repeat(300 * 9000), "rank {rank}'s lines hold other text");
    }
    assert!(all.lines().all(|line| line.starts_with('[') || line.starts_with("runyard: ")));
}

#[test]
fn a_progress_bar_and_a_prompt_appear_while_workers_wait() {
    let sandbox = Sandbox::new();
    let script =
        r"[ $RANK = 0 ] && printf '\r10%%' >&2 || printf 'go on? '; until [ -e go ]; do sleep 0.05; done";
    let running = sandbox.start(&["run", "-j", "2", "sh", "-c", script]);
    running.wait_for("\r[0] 10%", 1);
    running.wait_for("[1] go on? ", 1);
    sandbox.write("go", "");
    assert_eq!(running.finish().expect(0).stdout, "[1] go on? \n");
}

#[test]
fn a_closed_console_loses_nothing_from_the_record() {
    let sandbox = Sandbox::new();
    let line = format!(r#"set -o pipefail; "$RUNYARD" run -j 2 sh -c '{MANY_LINES}' 2>&1 | head -2"#);
    sandbox.shell(&line).finish().expect(0);
    assert_eq!(sandbox.run(&["logs", "last"]).expect(0).stdout.lines().count(), 400_000);
    let cut_short =
        sandbox.shell(r#"set -o pipefail; "$RUNYARD" logs last --rank 1 | head -1"#).finish().expect(0);
    assert_eq!((cut_short.stdout.as_str(), cut_short.stderr.as_str()), ("[1] 1\n", ""));
}

#[test]
fn a_console_that_is_never_read_holds_up_no_worker_and_no_cancel() {
    let sandbox = Sandbox::new();
    let (_unread, console) = std::io::pipe().unwrap();
    let script = format!("{MANY_LINES}; sleep 1000");
    let running = Running::start(sandbox.command(&["run", "-j", "2", "sh", "-c", &script]).stdout(console));
    eventually("both workers to finish printing", || {
        ["done0", "done1"].iter().all(|name| sandbox.dir.join(name).exists()).then_some(())
    });
    running.signal(Signal::SIGINT);
    running.finish().expect(130);
    assert_eq!(sandbox.run(&["logs", "last"]).expect(0).stdout.lines().count(), 400_000);
}

#[test]
fn breakpoint_works_in_a_lone_worker() {
    let sandbox = Sandbox::new();
    sandbox.write("debug.py", "answer = 41\nbreakpoint()\nprint('went on')");
    let mut running = Running::start(sandbox.command(&["run", "debug.py"]).stdin(Stdio::piped()));
    running.wait_for("(Pdb) ", 1);
    running.child.stdin.as_mut().unwrap().write_all(b"p answer + 1\nc\n").unwrap();
    assert!(running.finish().expect(0).stdout.ends_with("(Pdb) 42\n(Pdb) went on\n"));
}

#[test]
#[ignore = "needs namespaces"]
fn a_full_disk_gives_one_message_and_stops_nothing() {
    let sandbox = Sandbox::new();
    sandbox.write("job.yaml", "{command: [w.sh], nodes: 2, restarts: 1}");
    sandbox.write(
        "w.sh",
        r#"#!/bin/sh
cat /dev/zero > "$RUNYARD_OUTPUT_DIR/filler$RANK.$RUNYARD_ATTEMPT" 2>/dev/null
[ $RUNYARD_ATTEMPT = 1 ] || exit 1
seq 50000
"#,
    );
    sandbox.write(
        "full.sh",
        r#"#!/bin/sh -e
mkdir "$RUNYARD_HOME"
mount -t tmpfs -o size=512k tmpfs "$RUNYARD_HOME"
"$RUNYARD" run -f job.yaml
"$RUNYARD" status last --json > status.json
"$RUNYARD" rm last --output
"#,
    );
    let finished = sandbox.shell("unshare --map-root-user --mount ./full.sh").finish().expect(0);
    assert_eq!(finished.stderr.matches("warning").count(), 1, "{}", finished.stderr);
    assert_eq!(finished.says("is full; workers go on").stdout.lines().count(), 100_000);
    let status: serde_json::Value = serde_json::from_str(&sandbox.read("status.json")).unwrap();
    assert_eq!((status["state"].as_str(), status["restarts"].as_u64()), (Some("succeeded"), Some(1)));
    assert!(status["warnings"][0].as_str().unwrap().contains("is full"));
}

#[test]
fn a_limit_on_file_size_stops_nothing() {
    let finished = Sandbox::new().shell(r#"ulimit -f 100; "$RUNYARD" run seq 100000"#).finish();
    assert_eq!(finished.expect(0).says("file too large").stdout.lines().count(), 100_000);
}

#[test]
fn a_console_that_cannot_be_written_is_reported() {
    Sandbox::new()
        .shell(r#""$RUNYARD" run echo result >/dev/full"#)
        .finish()
        .expect(0)
        .says("`runyard logs` has the output");
}

#[test]
fn no_stdin_leaves_it_to_the_caller() {
    let line =
        r#"printf 'a\nb\n' | while read item; do "$RUNYARD" run --no-stdin sh -c "cat; echo $item"; done"#;
    assert_eq!(Sandbox::new().shell(line).finish().expect(0).stdout, "a\nb\n");
}
