//! `runyard map` and `tasks:`, on the local backend.

use serde_json::json;

use crate::harness::{Sandbox, eventually};
use crate::terminal::converse;
use crate::top::view;

const ODD: [&str; 7] = [
    "a  b",
    "$(touch hacked)",
    "`touch hacked`; touch hacked",
    "it's \"x\" \\",
    "*",
    "{} {run_id}",
    "é\t$HOME",
];

fn raw_lines(sandbox: &Sandbox) -> Vec<String> {
    sandbox.run(&["logs", "last", "--raw"]).expect(0).sorted_lines().into_iter().map(String::from).collect()
}

#[test]
fn items_stay_text_in_arguments_variables_and_shell_lines() {
    let sandbox = Sandbox::new();
    sandbox.write("items", &ODD.join("\n"));
    let mut expected = ODD.map(|item| format!("<{item}>"));
    expected.sort_unstable();
    for (batch, command) in [
        ("1", &["printf", "%s\n", "<{}>"][..]),
        ("3", &["printf", "%s\n", "<{}>"]),
        ("1", &["-e", "X=<{}>", "printenv", "X"]),
        ("1", &["sh", "-c", r#"printf '<%s>\n' "$RUNYARD_ITEM""#]),
        ("1", &["sh", "-c", r#"printf '%s\n' '<{}>'"#]),
        ("1", &["env", "bash", "-ec", r#"printf '%s\n' "<$(printf %s {})>""#]),
        ("4", &["sh", "-c", r"printf '<%s>\n' {}"]),
    ] {
        sandbox.run(&[&["map", "--lines", "items", "--batch", batch], command].concat()).expect(0);
        assert_eq!(raw_lines(&sandbox), expected, "{command:?}");
    }
    assert!(!sandbox.dir.join("hacked").exists());
}

#[test]
fn a_pattern_gives_any_files_name_and_a_pipe_gives_lines() {
    let sandbox = Sandbox::new();
    for (name, text) in
        [("-n.txt", "1\n"), ("two\nlines.txt", "2\n"), ("$(x) [a].txt", "3\n"), ("skipped.csv", "4\n")]
    {
        sandbox.write(name, text);
    }
    sandbox.run(&["map", "--glob", "*.txt", "cat", "{}"]).expect(0);
    assert_eq!(raw_lines(&sandbox), ["1", "2", "3"]);
    let piped =
        sandbox.shell(r#"printf 'caf\xe9 \n' | "$RUNYARD" map --lines - printf %s {}"#).finish().expect(0);
    assert_eq!(piped.bytes, b"[map/0] caf\xe9 \n");
    piped.says("ends with a space, which is kept");
}

#[test]
fn a_progress_bar_keeps_its_tasks_name() {
    let shown = Sandbox::new().run(&["map", "--range", "0-0", "printf", r"1\r2\r\n\n"]).expect(0);
    assert_eq!(shown.stdout, "[map/0] 1\r[map/0] 2\n[map/0] \n");
}

#[test]
fn each_task_sees_only_its_own_gpus_and_threads_match_its_cpus() {
    let mut sandbox = Sandbox::new();
    sandbox.set("CUDA_VISIBLE_DEVICES", "GPU-a,GPU-b");
    sandbox.set("OMP_NUM_THREADS", "64");
    let show = "echo $CUDA_VISIBLE_DEVICES/$OMP_NUM_THREADS/$MKL_NUM_THREADS";
    let together = format!("touch {{}}; until [ -e 0 -a -e 1 -a -e 2 -a -e 3 ]; do sleep 0.05; done; {show}");
    let job = json!({"resources": {"cpus": 8}, "env": {"MKL_NUM_THREADS": "7"}, "tasks": {
        "half": {"command": together, "range": "0-3", "resources": {"gpus": 0.5, "cpus": 2}},
        "both": {"command": show, "after": "half", "resources": {"gpus": 2, "cpus": 0.5}},
        "last": {"command": show, "after": "both", "boost": 3},
    }});
    sandbox.write("job.json", &job.to_string());
    assert_eq!(
        sandbox.run(&["run", "-f", "job.json"]).expect(0).sorted_lines(),
        [
            "[both] GPU-a,GPU-b/1/7",
            "[half/0] GPU-a/2/7",
            "[half/1] GPU-a/2/7",
            "[half/2] GPU-b/2/7",
            "[half/3] GPU-b/2/7",
            "[last] /3/7"
        ]
    );
}

#[test]
fn a_node_runs_as_many_tasks_at_once_as_its_cap_says_and_no_more() {
    let sandbox = Sandbox::new();
    // The first five wait for each other, though the node has one CPU.
    let script = "echo + >>log; until [ $(grep -c + log) -ge 5 ]; do sleep 0.05; done; echo - >>log";
    sandbox.run(&["map", "-j", "5", "--cpus", "1", "--range", "1-30", "sh", "-c", script]).expect(0);
    let log = sandbox.read("log");
    let at_once = log
        .lines()
        .scan(0, |count, sign| Some(*count + if sign == "+" { 1 } else { -1 }).inspect(|now| *count = *now));
    assert_eq!(at_once.max(), Some(5));
}

#[test]
fn an_item_waits_only_for_its_like_and_a_failure_holds_back_only_its_dependents() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "job.yaml",
        r#"
procs: 4
tasks:
  # Item 0 ends only once item 1 has got through the next stage.
  encode: {range: 0-2, command: 'until [ {} != 0 -o -e 1.checked ]; do sleep 0.05; done; [ {} != 2 ]'}
  check: {command: [touch, "{}.checked"], after_each: encode}
  merge: {command: [touch, merged], after: check}
  list: {command: [echo, "{}"], glob: "*.checked", after_any: check}
  missing: {command: [echo, "{}"], glob: "*.wav", after: list}
"#,
    );
    let finished = sandbox
        .run(&["run", "-f", "job.yaml"])
        .expect(1)
        .says("`missing` has no tasks: nothing matches *.wav");
    assert_eq!(finished.sorted_lines(), ["[list/0] 0.checked", "[list/1] 1.checked"]);
    let tasks = sandbox.status("last")["tasks"].take();
    assert_eq!(
        ["total", "succeeded", "failed", "held_back"].map(|key| tasks[key].as_u64().unwrap()),
        [9, 6, 1, 2]
    );
}

#[test]
fn failures_are_grouped_by_message_wherever_a_run_is_shown() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "step.py",
        "import sys\nn = int(sys.argv[1])\nif n > 4: raise ValueError(f'<bad> shard {n}')\nprint(1 // n)",
    );
    let groups = ["7 failed: ValueError: <bad> shard {}", "1 failed: ZeroDivisionError"];
    let finished = sandbox.run(&["map", "--range", "0-11", "--retries", "1", "step.py", "{}"]).expect(1);
    finished
        .says("4 of 12 succeeded, 8 failed, 8 retried")
        .says(groups[0])
        .says(groups[1])
        .says(" and 2 more");
    for command in ["status", "why"] {
        let shown = sandbox.run(&[command, "last"]).expect(0).stdout;
        assert!(groups.iter().all(|group| shown.contains(group)), "{shown}");
    }
    assert_eq!(sandbox.status("last")["tasks"]["failures"][1]["tasks"], json!(["map/0"]));
    view(&sandbox, &[&format!("see {}", groups[0]), "see 12/12", "type q"], 0);
    sandbox.run(&["report", "last", "--output", "page.html"]).expect(0);
    assert!(sandbox.read("page.html").contains("7 failed: ValueError: &lt;bad&gt; shard {}"));
    let history = sandbox.run(&["report", "last", "--json"]).json();
    assert_eq!(history["tasks_ended"][0]["pieces"][0].as_array().unwrap().last().unwrap()[1], 12.0);
}

#[test]
fn all_tasks_share_a_few_files_from_which_logs_picks_one() {
    let sandbox = Sandbox::new();
    let script = "echo out {}; printf 'err %s' $RUNYARD_ATTEMPT >&2; [ {}$RUNYARD_ATTEMPT != 170 ]";
    sandbox.run(&["map", "-j", "2x2", "--range", "1-300", "--retries", "1", "sh", "-c", script]).expect(0);
    let files = sandbox.shell(r#"find "$RUNYARD_HOME" -type f -not -path '*/state/*'"#).finish().stdout;
    assert!(files.lines().count() < 20, "{files}");

    let logs = |flags: &[&str]| sandbox.run(&[&["logs", "last"], flags].concat());
    let both = logs(&["--task", "map/17"]).expect(0);
    assert_eq!(
        (&*both.stdout, &*both.stderr),
        ("[map/17] out 17\n[map/17] out 17\n", "[map/17] err 0\n[map/17] err 1\n")
    );
    assert_eq!(logs(&["--task", "17", "--attempt", "1", "--raw"]).stderr, "err 1");
    assert_eq!(logs(&["--task", "map"]).stdout.lines().count(), 301);
    let last = logs(&["--task", "map/1", "--tail", "1", "--json"]).json();
    assert_eq!((&last["task"], &last["attempt"]), (&json!("map/1"), &json!(0)));
    logs(&["--task", "map/301"]).expect(2).says("its items are 1-300");
    logs(&["--task", "mpa/1"]).expect(2).says("unknown stage `mpa`");
}

#[test]
fn a_live_run_shows_its_counts_in_status_and_top() {
    let sandbox = Sandbox::new();
    let id = sandbox
        .run(&["map", "-d", "-j", "2", "--range", "1-9", "sh", "-c", "[ {} -le 3 ] || sleep 1000"])
        .id();
    eventually("the counts", || {
        let tasks = sandbox.status(&id)["tasks"].take();
        (["succeeded", "running", "waiting"].map(|key| tasks[key].clone()) == [3, 2, 4]).then_some(())
    });
    let top = sandbox.run(&["top"]).expect(0).stdout;
    assert!(top.contains(" 3/9 ") && top.contains("HELD BACK"), "{top}");
    sandbox.run(&["cancel", &id]).expect(0);
}

#[test]
fn a_terminal_gets_a_bar_with_counts_rate_and_time_left() {
    let sandbox = Sandbox::new();
    let line = "stty cols 120 rows 24; TERM=xterm $RUNYARD map -j 1 --range 1-9999 sleep 0.05\n";
    let screen = converse(&sandbox, &[[line, "s left"], ["\x03", "was cancelled"]]);
    assert!(
        screen.contains('░') && screen.contains(" of 9999 succeeded, 1 running, ") && screen.contains("/s, "),
        "{screen}"
    );
}

#[test]
fn bad_input_is_refused_with_its_fix_before_anything_starts() {
    let sandbox = Sandbox::new();
    for name in ["empty", "a.wav", "b.wav"] {
        sandbox.write(name, "\r\n");
    }
    for (arguments, message) in [
        ("echo", "--range"),
        ("--range 10 echo", "write 0-9"),
        ("--range 0-9 --glob x echo", "cannot be used with"),
        ("--range 0-99999999 echo", "limit of 10000000 items"),
        ("--lines nowhere echo", "cannot read nowhere"),
        ("--lines empty echo", "empty has no items"),
        ("--lines /bin/sh echo", "/bin/sh:1: an item cannot hold a NUL"),
        ("--glob *.mp3 echo", "nothing matches *.mp3"),
        ("--glob a.wav b.wav echo", "put it in quotes"),
        ("--range 0-9 ehco", "no program `ehco`"),
        ("--range 0-9 --cpus 2 --task-cpus 3 echo", "needs 3 CPU(s) and can never fit, since a node has 2"),
        ("--range 0-9 --task-gpus 1.5 echo", "ask for 2"),
        ("--range 0-9 --hang-timeout 1m echo", "--task-timeout"),
        ("--range 0-9 --runtime mpi echo", "each task runs alone"),
        ("--range 0-9 --task-timeout 1h --allocation-time 1h echo", "would never start"),
    ] {
        sandbox.run(&Vec::from_iter(["map"].into_iter().chain(arguments.split(' ')))).expect(2).says(message);
    }
    for (stages, message) in [
        ("a: {command: x, after: b}\n  b: {command: x, after_any: a}", "a -> b -> a"),
        ("encode: {command: x}\n  b: {command: x, after: encod}", "did you mean `encode`?"),
        ("a: {command: x, range: 0-4}\n  b: {command: x, range: 0-9, after_each: a}", "which has 0-4"),
        ("a: {command: x}\n  b: {command: x, retry: 2}", "did you mean `retries`?"),
        ("a: {command: x}\n  b: {command: [echo, '{}']}", "no items to put there"),
    ] {
        sandbox.write("job.yaml", &format!("tasks:\n  {stages}\n"));
        sandbox.run(&["run", "-f", "job.yaml"]).expect(2).says(message).says("job.yaml:3:");
    }
    assert!(sandbox.has_no_runs());
}

#[test]
fn a_task_that_fits_no_node_that_came_is_refused_before_any_other_starts() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "job.yaml",
        "tasks: {a: {command: [touch, ran]}, b: {command: x, after: a, resources: {cpus: 9999}}}",
    );
    sandbox
        .run(&["run", "-f", "job.yaml"])
        .expect(2)
        .says("a task of `b` needs 9999 CPU(s) and can never fit");
    assert!(!sandbox.dir.join("ran").exists());
}

#[test]
fn the_example_counts_the_primes_below_100000() {
    let sandbox = Sandbox::new();
    sandbox.copy_example("tasks.yaml");
    assert_eq!(sandbox.run(&["run", "-f", "tasks.yaml"]).expect(0).stdout, "[merge] 9592 primes\n");
}
