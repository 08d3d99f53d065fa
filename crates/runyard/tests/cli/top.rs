//! Samples of resource use, and `runyard top`.

use serde_json::{Value, json};

use crate::harness::{Running, Sandbox, eventually, processes_with};

/// Runs `top` on a terminal. Each step is `type KEYS`, `see TEXT`, `drawn`, `size ROWS COLUMNS` or `signal NAME`.
/// Prints all that was sent to the terminal, the exit status, and whether the terminal's settings are as before.
const VIEWER: &str = r#"
import fcntl, json, os, re, select, signal, struct, subprocess, sys, termios
ours, theirs = os.openpty()
def size(rows, columns):
    fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", int(rows), int(columns), 0, 0))
size(30, 140)
before = termios.tcgetattr(theirs)
top = subprocess.Popen([os.environ["RUNYARD"], "top"], stdin=theirs, stdout=theirs, start_new_session=True,
    env={**os.environ, "TERM": "xterm"}, preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0))
sent = b""
def read(seconds):
    global sent
    ready = select.select([ours], [], [], seconds)[0]
    sent += os.read(ours, 65536) if ready else b""
    return ready
for verb, _, rest in (step.partition(" ") for step in sys.argv[1:]):
    if verb == "type":
        os.write(ours, rest.encode())
    elif verb == "size":
        size(*rest.split())
    elif verb == "signal":
        top.send_signal(getattr(signal, rest))
    elif verb == "drawn":
        while read(0):
            pass
        mark = len(sent)
        while sent[mark:].count(b"\x1b[?25l") < 2:
            assert read(0.2) or top.poll() is None
    else:
        # Only changes are drawn, and blanks are skipped, so it asks for the whole screen and ignores blanks.
        mark, wanted = len(sent), rest.replace(" ", "").encode()
        while wanted not in re.sub(rb"\x1b\[[0-9;?]*[a-zA-Z]| ", b"", sent[mark:]):
            assert top.poll() is None, sent[mark:]
            if not read(0.2) and sent:
                os.write(ours, b"\x0c")
while read(0.1) or top.poll() is None:
    pass
while read(0):
    pass
print(json.dumps({"sent": sent.decode(), "code": top.returncode, "same": termios.tcgetattr(theirs) == before}))
"#;

/// Returns all that was drawn, having checked the exit status and that the terminal was restored.
pub fn view(sandbox: &Sandbox, steps: &[&str], code: i32) -> String {
    let seen =
        Running::start(sandbox.program("python3").args(["-c", VIEWER]).args(steps)).finish().expect(0).json();
    let sent = seen["sent"].as_str().unwrap().to_owned();
    assert_eq!((&seen["code"], &seen["same"]), (&json!(code), &json!(true)), "{sent}");
    assert!(sent.ends_with("\x1b[?1049l\x1b[?25h"), "{sent:?}");
    sent
}

/// The first node's sample, once it satisfies `is_awaited`.
fn sample(sandbox: &Sandbox, is_awaited: impl Fn(&Value) -> bool) -> Value {
    eventually("a sample", || {
        Some(sandbox.run(&["top", "--json"]).expect(0).json()[0]["nodes"][0]["usage"].clone())
            .filter(&is_awaited)
    })
}

fn with_nvidia_smi(script: &str) -> Sandbox {
    let mut sandbox = Sandbox::new();
    let tool = sandbox.write("tools/nvidia-smi", script);
    sandbox.set("PATH", &format!("{}:{}", tool.parent().unwrap().display(), std::env::var("PATH").unwrap()));
    sandbox.set("CUDA_VISIBLE_DEVICES", "1");
    sandbox
}

#[test]
fn a_workers_children_and_its_gpu_are_counted() {
    let sandbox = with_nvidia_smi(
        r#"#!/bin/sh
case $1 in
  --query-gpu=*) printf '0, GPU-a, 3, 5, 81920\n1, GPU-b, 97, 4096, 81920\n' ;;
  *) echo "$(cat pid), GPU-b, 4000" ;;
esac"#,
    );
    let child =
        "import os; held = b'x' * (200 << 20); open('pid', 'w').write(str(os.getpid()))\nwhile True: pass";
    let id = sandbox.run(&["run", "-d", "sh", "-c", "echo hello; python3 -c \"$0\"; true", child]).id();
    let usage = sample(&sandbox, |usage| {
        usage["workers"][0]["gpu_mib"] == 4000 && usage["workers"][0]["mib"].as_u64() > Some(200)
    });
    assert!(
        usage["workers"][0]["cpu"].as_u64() > Some(0) && usage["machine"]["total_mib"].as_u64() > Some(200)
    );
    assert_eq!(usage["gpus"], json!([{"index": 1, "busy": 97, "mib": 4096, "total_mib": 81920}]));
    let table = sandbox.run(&["top"]).expect(0).stdout;
    for text in [&id, "rank 0", "97%", "4.0 GiB of 80.0 GiB", "[0] hello"] {
        assert!(table.contains(text), "{text} is not in:\n{table}");
    }
}

#[test]
fn a_hung_nvidia_smi_holds_up_neither_samples_nor_a_restart_nor_the_end() {
    let sandbox = with_nvidia_smi("#!/bin/sh\ntrap '' TERM; echo $$ >>asked; exec sleep 1000");
    let script =
        "[ $RUNYARD_ATTEMPT = 1 ] && exec sleep 1000; until [ -s asked ]; do sleep 0.1; done; exit 1";
    let id = sandbox.run(&["run", "-d", "--restarts", "1", "--grace", "1h", "sh", "-c", script]).id();
    assert_eq!(sample(&sandbox, |usage| usage["workers"][0]["attempt"] == 1)["gpus"], Value::Null);
    sandbox.run(&["cancel", &id]).expect(0);
    sandbox.run(&["wait", &id]).expect(130);
    assert_eq!(sandbox.read("asked").lines().count(), 1);
    eventually("the tool to go", || processes_with(&sandbox.dir.to_string_lossy()).is_empty().then_some(()));
}

#[test]
fn keys_choose_a_run_and_scroll_its_workers_whose_escape_codes_steer_nothing() {
    let sandbox = Sandbox::new();
    sandbox.run(&["run", "--name", "ended", "sh", "-c", "echo last words; exit 3"]).expect(3);
    let script = r"printf '\033]0;title\007\033[31mred\033[5;5H\033c and\302\233 plain\n'; exec sleep 1000";
    sandbox.run(&["run", "-d", "-j", "2x30", "sh", "-c", script]).id();
    let steps = [
        "see red and plain",
        "see of 62",
        "type     ",
        "see rank 59",
        "size 1 1",
        "drawn",
        "size 3 200",
        "drawn",
        "size 24 80",
        "type \x1b[B",
        "see [0] last words",
        "see exited with status 3",
        "type q",
    ];
    let sent = view(&sandbox, &steps, 0);
    assert!(["\x1b]", "\x1bc", "\x07", "\u{9b}"].iter().all(|code| !sent.contains(code)), "{sent:?}");
}

#[test]
fn every_way_out_restores_the_terminal() {
    let sandbox = Sandbox::new();
    for (way, code) in
        [("type \x03", 0), ("signal SIGTERM", 143), ("signal SIGHUP", 129), ("signal SIGQUIT", 131)]
    {
        view(&sandbox, &["see There are no runs", way], code);
    }
    assert_eq!(sandbox.run(&["top", "--json"]).expect(0).json(), json!([]));
    sandbox.run(&["top"]).expect(0).says("no run is pending or running");
}
