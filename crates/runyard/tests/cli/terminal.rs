//! Job control, in an interactive shell on a real terminal.

use crate::harness::Sandbox;

/// Types each odd argument, and waits for the one after it to appear. Prints the screen's bytes.
const TYPIST: &str = r#"
import os, pty, signal, sys
pid, terminal = pty.fork()
if pid == 0:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Tests that run in the background inherit it ignored.
    os.execvpe("bash", ["bash", "--norc", "-i"], {**os.environ, "PS1": "$ ", "HISTFILE": ""})
for keys, awaited in zip(sys.argv[1::2], sys.argv[2::2]):
    os.write(terminal, keys.encode())
    seen = b""
    while awaited.encode() not in seen:
        seen += os.read(terminal, 1000)
    sys.stdout.buffer.write(seen)
"#;

pub fn converse(sandbox: &Sandbox, turns: &[[&str; 2]]) -> String {
    let mut typist = sandbox.program("python3");
    crate::harness::Running::start(typist.args(["-c", TYPIST]).args(turns.as_flattened()))
        .finish()
        .expect(0)
        .stdout
}

#[test]
fn after_ctrl_z_the_shell_gets_what_is_typed_and_after_fg_the_worker() {
    let sandbox = Sandbox::new();
    sandbox.write("read.sh", "#!/bin/sh\necho ready; read line; echo \"worker got $line\"");
    let screen = converse(
        &sandbox,
        &[
            ["$RUNYARD run ./read.sh\n", "ready"],
            ["\x1a", "Stopped"],
            ["bg\n", "read.sh &"],
            ["echo $((6 * 7)) for the shell\n", "42 for"],
            ["fg\n", "read.sh"],
            ["this\n", "succeeded"],
        ],
    );
    assert!(screen.contains("worker got this"), "{screen}");
}

#[test]
fn ctrl_c_also_stops_the_script_that_called() {
    let sandbox = Sandbox::new();
    sandbox.write("loop.sh", "#!/bin/bash\nfor _ in 1 2; do $RUNYARD run sh -c 'echo ready; [ -e ran ] || { touch ran; sleep 1000; }'; done");
    let screen =
        converse(&sandbox, &[["./loop.sh\n", "ready"], ["\x03", "$ "], ["echo $? $((6 * 7))\n", " 42"]]);
    assert!(screen.contains("130 42"), "{screen}");
    assert_eq!(sandbox.run(&["list", "--json"]).json().as_array().unwrap().len(), 1);
}

#[test]
fn the_progress_bars_of_all_ranks_share_one_line() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "bar.sh",
        "#!/bin/sh\nfor step in $(seq 20); do printf '\\rstep %s' $step; sleep 0.02; done; echo",
    );
    let screen = converse(&sandbox, &[["$RUNYARD run -j 2 ./bar.sh\n", "succeeded"]]);
    let has_ended = |rank| screen.contains(&format!("[{rank}] step 20\r\n"));
    assert!(has_ended(0) && has_ended(1) && screen.lines().count() < 12, "{screen}");
}

#[test]
fn nested_bars_leave_only_the_last_state_of_the_outer_one() {
    let sandbox = Sandbox::new();
    let program = r#"
import os
frames = "".join(f"\repoch {n}\n\rbatch\x1b[A\n\r     \x1b[A\r       \rloss {n}\n" for n in (1, 2))
os.write(2, f"{frames}\repoch 2\repoch 3\n".encode())
"#;
    sandbox.write("bars.py", program);
    let screen = converse(&sandbox, &[["$RUNYARD run -j 2 bars.py\n", "succeeded"]]);
    assert!(screen.contains("[1] loss 2") && !screen.contains("batch"), "{screen:?}");
    let logs = sandbox.run(&["logs", "last", "--rank", "1"]).expect(0);
    assert_eq!(logs.stderr, "[1] loss 1\n[1] loss 2\n[1] epoch 3\n");
}

#[test]
fn a_worker_has_a_terminal_for_each_stream_that_runyard_has_one_for() {
    let sandbox = Sandbox::new();
    let program = r#"
import os, sys
print([os.isatty(n) and os.get_terminal_size(n).columns for n in (1, 2)], os.environ["PAGER"])
print("x" * 200_000)
sys.exit("\x1b[31mred\x1b[0m words")
"#;
    sandbox.write("show.py", program);
    let turns = [
        ["stty cols 90; export PAGER=less; $RUNYARD run show.py >out; echo $((6 * 7))\n", "42\r"],
        ["$RUNYARD run -j 2 sh -c 'python3 show.py || true'\n", "succeeded"],
    ];
    let screen = converse(&sandbox, &turns);
    assert!(screen.contains("\x1b[31mred") && screen.contains("[1] [86, 86] cat"), "{screen}");
    let (out, long) = (std::fs::read_to_string(sandbox.dir.join("out")).unwrap(), "x".repeat(200_000));
    assert_eq!(out, format!("[False, 90] cat\n{long}\n"));
    let runs = sandbox.run(&["list", "--json"]).json();
    assert_eq!(runs[1]["cause"]["message"], "exited with status 1: red words");

    let logs = sandbox.run(&["logs", "last", "--rank", "1"]).expect(0);
    assert_eq!(logs.stdout, format!("[1] [86, 86] cat\n[1] {long}\n"));
    assert_eq!(logs.stderr, "[1] red words\n");
    sandbox.run(&["logs", "last", "--rank", "1", "--raw"]).says("\x1b[31mred");
}
