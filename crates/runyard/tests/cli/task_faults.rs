//! Tasks under killed nodes and leaders, limits and cancels. Other backends' tests share what is public here.

use std::path::Path;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::cgroup::Cgroup;
use crate::harness::{Sandbox, eventually, processes_with};
use crate::survival::{kill_all, lease, node, survives};

/// A detached run whose quick tasks have ended, and in which each node holds a task that waits.
pub struct Held<'a> {
    sandbox: &'a Sandbox,
    pub id: String,
    nodes: usize,
}

impl<'a> Held<'a> {
    pub const QUICK: usize = 20;

    /// `flags` give that many nodes with one slot each.
    pub fn start(sandbox: &'a Sandbox, flags: &[&str], nodes: usize) -> Self {
        // Whichever task comes to run a second time lets all go. SIGTERM gets a status of 0, as after a checkpoint.
        let wait = "trap 'exit 0' TERM; echo began; cd {output_dir}; ! [ -e {} ] || touch go; touch {}; \
                    until [ -e go ]; do sleep 0.05; done; echo went with $RUNYARD_TASK_MEMORY bytes";
        let job = json!({"tasks": {
            "quick": {"command": ["echo", "began"], "range": format!("1-{}", Self::QUICK)},
            "slow": {"command": wait, "range": format!("1-{nodes}"), "after": "quick", "resources": {"memory": "100M"}},
        }});
        sandbox.write("held.json", &job.to_string());
        let id = sandbox.run(&[&["run", "-d", "-f", "held.json"], flags].concat()).id();
        sandbox.wait_for_log(&id, "began", Self::QUICK + nodes);
        Self { sandbox, id, nodes }
    }

    /// The run succeeds with no restart and no retry, and that many tasks began twice.
    pub fn expect_repeats(&self, repeats: usize) {
        let logs = survives(self.sandbox, &self.id, 0);
        let counts = ["] began", "] went"].map(|text| logs.matches(text).count());
        assert_eq!(counts, [Self::QUICK + self.nodes + repeats, self.nodes], "{logs}");
        let tasks = self.sandbox.status(&self.id)["tasks"].take();
        assert_eq!((&tasks["succeeded"], &tasks["retried"]), (&json!(Self::QUICK + self.nodes), &json!(0)));
    }
}

/// How many of the tasks of [`Held`] ended with twice the memory that they had asked for.
fn enlarged(sandbox: &Sandbox) -> usize {
    sandbox.run(&["logs", "last"]).expect(0).stdout.matches(&format!("with {} bytes", 200 << 20)).count()
}

fn journal(sandbox: &Sandbox) -> Vec<Value> {
    let files =
        std::fs::read_dir(Path::new(sandbox.status("last")["dir"].as_str().unwrap()).join("tasks")).unwrap();
    let files =
        files.map(|entry| entry.unwrap().path()).filter(|path| path.file_stem().unwrap() == "journal");
    let text: String = files.map(|path| std::fs::read_to_string(path).unwrap()).collect();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn a_lost_nodes_task_goes_elsewhere_and_the_others_run_on() {
    let sandbox = Sandbox::new();
    let held = Held::start(&sandbox, &["-j", "3x1"], 3);
    let lost = u32::from(lease(&sandbox, &held.id).node == 0);
    kill_all(&node(&held.id, lost));
    // Every node is busy, so the task waits for one that joins late.
    let record = sandbox.home.join("runs").join(&held.id);
    let late =
        ["agent", "--record", record.to_str().unwrap(), "--node", &lost.to_string(), "--listen=127.0.0.1:0"];
    sandbox.run(&late).expect(0);
    held.expect_repeats(1);
    assert_eq!(enlarged(&sandbox), 1);
    assert!(sandbox.run(&["why", &held.id]).stdout.contains(&format!("node{lost} was lost")));
    let attempts = sandbox.run(&["report", &held.id, "--json"]).json()["attempts"].take();
    assert_eq!(
        attempts.as_array().unwrap().iter().filter(|it| it["ending"] == "finished").count(),
        3,
        "{attempts}"
    );
}

#[test]
fn a_killed_leader_repeats_only_what_had_not_been_recorded() {
    let sandbox = Sandbox::new();
    let held = Held::start(&sandbox, &["-j", "2x1"], 2);
    kill_all(&node(&held.id, lease(&sandbox, &held.id).node));
    held.expect_repeats(2);
    assert_eq!(enlarged(&sandbox), 1, "only the task on the leader's node was killed with it");
    let mut tasks: Vec<String> = journal(&sandbox).iter().map(|entry| entry["task"].to_string()).collect();
    tasks.sort_unstable();
    assert!(tasks.len() == Held::QUICK + 2 && tasks.windows(2).all(|pair| pair[0] != pair[1]), "{tasks:?}");
}

#[test]
fn a_killed_runner_is_replaced_and_takes_its_tasks_with_it() {
    let sandbox = Sandbox::new();
    let held = Held::start(&sandbox, &["-j", "1x1"], 1);
    let ours = processes_with(&format!("RUNYARD_RUN_ID={}", held.id));
    let runner = processes_with("\0runner\0").into_iter().find(|pid| ours.contains(pid)).unwrap();
    kill(Pid::from_raw(runner), Signal::SIGKILL).unwrap();
    held.expect_repeats(1);
}

#[test]
fn a_task_that_keeps_killing_its_runner_ends_the_run() {
    let sandbox = Sandbox::new();
    sandbox
        .run(&["map", "--range", "0-0", "sh", "-c", "kill -9 $PPID"])
        .expect(137)
        .says("a task may be the cause");
}

#[test]
fn a_cancel_leaves_nothing_and_a_resume_goes_on_from_there() {
    let sandbox = Sandbox::new();
    let held = Held::start(&sandbox, &["-j", "2x1"], 2);
    sandbox.run(&["cancel", &held.id]).expect(0);
    sandbox.run(&["wait", &held.id]).expect(130).says("20 of 22 succeeded\n");
    assert_eq!(processes_with(&format!("RUNYARD_RUN_ID={}", held.id)), [0; 0]);
    sandbox.run(&["resume", &held.id]).expect(0);
    held.expect_repeats(2);
}

#[test]
fn no_task_outlives_a_killed_client_or_its_own_end() {
    let sandbox = Sandbox::new();
    sandbox.write("job.yaml", r#"
tasks:
  leaves: {command: 'sleep 1000 & echo $! >left; setsid sleep 1000 &'}
  stays: {command: 'while grep -qs sleep /proc/$(cat left)/cmdline; do sleep 0.05; done; echo ready; sleep 1000', after: leaves}
"#);
    let running = sandbox.start(&["run", "-f", "job.yaml"]);
    running.wait_for("ready", 1);
    running.signal(Signal::SIGKILL);
    let id = sandbox.run(&["wait", "last", "--json"]).expect(130).json()["id"].take();
    assert_eq!(processes_with(&format!("RUNYARD_RUN_ID={}", id.as_str().unwrap())), [0; 0]);
}

#[test]
fn a_time_out_uses_a_retry_and_kills_a_task_that_ignores_it() {
    let sandbox = Sandbox::new();
    let flags = ["map", "--range", "0-0", "--task-timeout", "300ms", "--grace", "100ms", "--retries", "1"];
    sandbox
        .run(&[&flags[..], &["sh", "-c", "trap '' TERM; sleep 1000"]].concat())
        .expect(1)
        .says("1 failed: timed out after 300ms");
    assert_eq!(Vec::from_iter(journal(&sandbox).iter().map(|entry| &entry["state"])), ["retried", "failed"]);
}

/// Holds 150 MiB until it is killed, unless it has been given more.
const GREEDY: &str = "import os, time\ngiven = int(os.environ['RUNYARD_TASK_MEMORY']) >> 20\nprint(given)\n\
                      held = b'x' * (150 << 20)\ntime.sleep(1000 if given < 170 else 0)";

#[test]
fn a_task_over_its_memory_is_killed_and_retried_with_more() {
    let sandbox = Sandbox::new();
    sandbox.write("greedy.py", GREEDY);
    let run = |flags: &[&str]| sandbox.run(&[&["map", "--range", "0-0"], flags, &["greedy.py"]].concat());
    assert_eq!(run(&["--task-memory", "60M"]).expect(0).stdout, "[map/0] 60\n[map/0] 120\n[map/0] 240\n");
    // With no request, it is held to its share once the node runs short.
    let failed =
        run(&["--cpus", "2", "--memory", "128M"]).expect(1).says("1 failed: ran out of memory with 128MiB");
    assert_eq!(failed.stdout.lines().last(), Some("[map/0] 128"));
}

#[test]
#[ignore = "needs cgroup v1"]
fn a_task_that_the_kernel_kills_for_memory_is_retried_with_more() {
    let group = Cgroup::new("memory");
    std::fs::write(group.path().join("memory.limit_in_bytes"), "300M").unwrap();
    let sandbox = Sandbox::new();
    // The node claims far more than it has, so the runner sees no reason to step in.
    let script = "import os; print(os.environ['RUNYARD_TASK_MEMORY']); os.environ['RUNYARD_ATTEMPT'] == '0' and b'x' * (900 << 20)";
    sandbox.write("burst.py", script);
    let line = format!(
        "echo $$ >{}/cgroup.procs; $RUNYARD map --range 0-0 --memory 9G --task-memory 1G burst.py",
        group.path().display()
    );
    assert_eq!(sandbox.shell(&line).finish().expect(0).stdout, "[map/0] 1073741824\n[map/0] 2147483648\n");
}

#[test]
fn a_node_that_fails_everything_is_set_aside() {
    let sandbox = Sandbox::new();
    // The good node holds its first task until the bad one has failed five.
    let script = "if [ $RUNYARD_RANK = 1 ]; then echo >>failures; exit 9; fi; \
                  until [ $(cat failures | wc -l) -ge 5 ]; do sleep 0.05; done";
    sandbox.write("failures", "");
    let flags = ["map", "-j", "2x1", "--range", "1-200", "--retries", "1", "sh", "-c", script];
    sandbox.run(&flags).expect(0).says("node1 fails task after task");
    assert!(sandbox.read("failures").len() < 10);
}

#[test]
fn a_node_whose_setup_fails_is_left_out_unless_all_do() {
    let sandbox = Sandbox::new();
    let map = |setup| sandbox.run(&["map", "-j", "2x1", "--range", "1-9", "--setup", setup, "true"]);
    map("mkdir first").expect(0).says("9 of 9 succeeded");
    map("mkdir first").expect(1).says("cannot run tasks: the setup line `mkdir first`");
}

#[test]
fn a_straggler_loses_to_its_second_copy() {
    let sandbox = Sandbox::new();
    let script = "if [ {}$RUNYARD_ATTEMPT = 30 ]; then echo $$ >slow; exec sleep 1000; fi";
    sandbox.run(&["map", "-j", "2x1", "--range", "0-3", "--speculate", "sh", "-c", script]).expect(0);
    let ends = Vec::from_iter(journal(&sandbox).into_iter().filter(|entry| entry["task"] == "map/3"));
    assert_eq!((ends.len(), &ends[0]["attempts"]), (1, &json!(2)));
    eventually("the loser's end", || {
        (!Path::new("/proc").join(sandbox.read("slow").trim()).exists()).then_some(())
    });
}

#[test]
fn a_task_with_a_time_limit_waits_for_the_next_allocation() {
    let sandbox = Sandbox::new();
    // Only in the first six seconds of an allocation can a task start, and the first task outlasts them.
    let limits = ["--allocation-time", "1h7s", "--grace", "1s", "--task-timeout", "1h"];
    let script = ["sh", "-c", "[ {} = 1 ] || sleep 6; echo $RUNYARD_ATTEMPT"];
    let finished = sandbox.run(&[&["map", "-j", "1", "--range", "0-1"], &limits[..], &script].concat());
    assert_eq!(finished.expect(0).says("could outlast this allocation").stdout, "[map/0] 0\n[map/1] 0\n");
}

#[test]
fn tasks_past_the_limit_on_open_files_wait_their_turn() {
    let map = r#"ulimit -n 128 && "$RUNYARD" map -j 1x100 --range 1-120 sh -c 'sleep 0.3 # {}'"#;
    Sandbox::new().shell(map).finish().expect(0).says("120 of 120 succeeded");
}

#[test]
fn what_a_task_left_running_ends_before_the_next_stage_starts() {
    let sandbox = Sandbox::new();
    // It writes only once the task's main process is gone.
    let upload = "(while kill -0 $$ 2>/dev/null; do sleep 0.05; done; echo whole >uploaded) &";
    let job = serde_json::json!({"tasks": {
        "first": {"command": upload},
        "second": {"command": "cat uploaded", "after": "first"},
    }});
    sandbox.write("job.json", &job.to_string());
    assert_eq!(sandbox.run(&["run", "-f", "job.json"]).expect(0).stdout, "[second] whole\n");
    let endless = ["map", "--range", "1-1", "--grace", "200ms", "sh", "-c", "while sleep 1; do :; done &"];
    sandbox.run(&endless).expect(0).says("was cut short");
}

#[test]
fn an_upload_in_a_session_of_its_own_has_the_grace_at_the_end() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "upload",
        "#!/bin/sh\ntouch begun; until [ -e go ]; do sleep 0.05; done; echo whole >uploaded",
    );
    let task = "setsid ./upload & until [ -e begun ]; do sleep 0.02; done";
    let running = sandbox.start(&["map", "--range", "1-1", "--grace", "1h", "sh", "-c", task]);
    running.wait_for("waiting up to 1h for process", 1);
    sandbox.write("go", "");
    running.finish().expect(0);
    assert_eq!(sandbox.read("uploaded"), "whole\n");
}
