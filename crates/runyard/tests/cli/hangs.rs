//! Hangs and stacks, on the local backend.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;

use crate::harness::Sandbox;
use crate::torch::with_torch;

/// Rank 2 blocks in a C call that holds the interpreter's lock. Rank 0 speaks once all are in place.
pub const STUCK: &str = r#"
import ctypes, os, time
def load_batch():
    while True: ctypes.PyDLL(None).sleep(1000)
def exchange():
    time.sleep(1000)
print("ready")
load_batch() if os.environ["RANK"] == "2" else exchange()
"#;

#[test]
fn the_odd_rank_is_named_with_its_function_and_line() {
    let sandbox = Sandbox::new();
    sandbox.write("stuck.py", STUCK);
    // Below a shell, as many are.
    let finished =
        sandbox.run(&["run", "-j", "2x2", "--hang-timeout", "3s", "sh", "-c", "python3 stuck.py; true"]);
    finished.expect(124).says(
        "rank 2 on node1 hung the run: no output for 3s; rank 2 is in load_batch (stuck.py:4), while ranks 0-1, 3 are \
         in exchange (stuck.py:6)",
    );
    let cause = &sandbox.status("last")["cause"];
    assert_eq!((&cause["kind"], &cause["rank"]), (&json!("hang"), &json!(2)));
    for command in ["why", "stacks"] {
        let shown = sandbox.run(&[command, "last"]).expect(0).stdout;
        assert!(shown.contains("the odd one out: rank 2") && shown.contains("stuck.py:8)"), "{shown}");
    }
}

#[test]
fn once_there_are_heartbeats_output_is_no_progress() {
    let sandbox = Sandbox::new();
    let script = "touch $RUNYARD_HEARTBEAT; while [ $RUNYARD_ATTEMPT = 0 ]; do echo chatter; sleep 0.1; done";
    let finished = sandbox.run(&["run", "--hang-timeout", "1s", "--restarts", "1", "sh", "-c", script]);
    finished.expect(0).says("no heartbeat for 1s").says("restart 1 of 1");
}

#[test]
fn start_up_has_its_own_allowance_and_silent_heartbeats_are_progress() {
    let sandbox = Sandbox::new();
    let script = "sleep 6; for beat in $(seq 60); do touch $RUNYARD_HEARTBEAT; sleep 0.1; done";
    sandbox.run(&["run", "--hang-timeout", "4s", "sh", "-c", script]).expect(0);
    let silent = ["run", "--hang-timeout", "1h", "--startup-timeout", "1s", "sleep", "1000"];
    sandbox.run(&silent).expect(124).says("no output or heartbeat in the first 1s").says("no Python stack");
}

#[test]
fn a_service_neither_hides_a_hang_nor_is_blamed_for_it() {
    let sandbox = Sandbox::new();
    let board = json!({"command": "while :; do echo tick; sleep 0.1; done", "service": true});
    // A later start of the service would grant the time for start-up again.
    let learn = json!({"command": "echo ready; exec sleep 1000", "procs": 2, "after": ["board"]});
    sandbox.write(
        "job.json",
        &json!({"roles": {"board": board, "learn": learn}, "hang_timeout": "1s"}).to_string(),
    );
    sandbox
        .run(&["run", "-f", "job.json"])
        .expect(124)
        .says("cause: the run hung: no output for 1s; ranks 1-2 are");
}

#[test]
fn a_start_that_hangs_before_any_worker_says_where() {
    let sandbox = Sandbox::new();
    sandbox.write("slow.py", "import time; time.sleep(1000)");
    for (flag, words) in
        [("--setup=sleep 1000", "setup lines are still running"), ("--preload=slow", "still being imported")]
    {
        sandbox.run(&["run", "--startup-timeout", "1s", flag, "slow.py"]).expect(124).says(words);
    }
}

#[test]
fn a_stopped_rank_is_named() {
    let sandbox = Sandbox::new();
    sandbox.write("a.py", "import os, time\nif os.environ['RANK'] == '1': print('ready'); os.kill(os.getpid(), 19)\ntime.sleep(1000)");
    sandbox
        .run(&["run", "-j", "2", "--hang-timeout", "2s", "a.py"])
        .expect(124)
        .says("rank 1 is stopped by a signal such as SIGSTOP");
}

#[test]
fn taking_stacks_hides_no_sitecustomize_and_harms_no_other_program() {
    let mut sandbox = Sandbox::new();
    sandbox.write("own/sitecustomize.py", "GREETING = 'hello'");
    sandbox.set("PYTHONPATH", "own");
    let python = "import sitecustomize, time; print(sitecustomize.GREETING); time.sleep(1000)";
    sandbox.write(
        "job.json",
        &json!({"roles": {"a": {"command": ["python3", "-c", python]}, "b": {"command": ["sleep", "1000"]}}})
            .to_string(),
    );
    let id = sandbox.run(&["run", "-d", "-f", "job.json"]).id();
    sandbox.wait_for_log(&id, "hello", 1);
    for _ in 0..3 {
        let groups = sandbox.run(&["stacks", &id, "--json"]).expect(0).json();
        assert_eq!(
            (&groups[0]["frames"][0]["function"], &groups[1]["frames"]),
            (&json!("<module>"), &json!([]))
        );
    }
    assert_eq!(sandbox.status(&id)["state"], "running");
}

#[test]
#[ignore = "needs PyTorch"]
fn of_two_ddp_ranks_the_one_that_misses_the_collective_is_named_with_native_frames() {
    let sandbox = with_torch();
    sandbox.write(
        "miss.py",
        r#"
import os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
print(os.getpid(), "is", dist.get_rank())
if dist.get_rank() == 1:
    time.sleep(1000)
dist.all_reduce(torch.ones(1))
"#,
    );
    let id = sandbox.run(&["run", "-d", "-j", "2", "miss.py"]).id();
    let logs = sandbox.wait_for_log(&id, " is ", 2);
    let groups = crate::harness::eventually("py-spy to see rank 0 waiting", || {
        let groups = sandbox.run(&["stacks", &id, "--json"]).expect(0).json();
        let is_in_c10d = groups[1]["native"].to_string().contains("c10d");
        (groups[1]["frames"][0]["function"] == "all_reduce" && is_in_c10d).then_some(groups)
    });
    assert_eq!((&groups[0]["ranks"], &groups[0]["frames"][0]["line"]), (&json!([1]), &json!(7)));

    crate::harness::eventually("the flight recorder", || {
        let shown = sandbox.run(&["stacks", &id]).expect(0).stdout;
        let said = [
            "it has finished collective 1 ",
            "it waits in collective 2 of process group 0 (gloo:all_reduce)",
        ];
        said.iter().all(|words| shown.contains(words)).then_some(())
    });

    // py-spy can also read a process that cannot answer.
    let pid = logs.lines().find_map(|line| line.strip_prefix("[0] ")?.strip_suffix(" is 0")?.parse().ok());
    kill(Pid::from_raw(pid.unwrap()), Signal::SIGSTOP).unwrap();
    let shown = sandbox.run(&["stacks", &id]).expect(0).stdout;
    assert!(
        shown.starts_with("the odd one out: rank 0 is stopped by a signal such as SIGSTOP, in all_reduce"),
        "{shown}"
    );
}

#[test]
#[ignore = "needs PyTorch"]
fn the_process_of_a_data_loader_that_is_waited_for_is_shown() {
    let sandbox = with_torch();
    let script = r#"
import time, torch
class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 4
    def __getitem__(self, index):
        while index == 1:
            time.sleep(1000)
        return index
for batch in torch.utils.data.DataLoader(Data(), num_workers=2):
    print("got", batch)
"#;
    sandbox.write("a.py", script);
    let id = sandbox.run(&["run", "-d", "a.py"]).id();
    sandbox.wait_for_log(&id, "got", 1);
    crate::harness::eventually("the loader's stack", || {
        let shown = sandbox.run(&["stacks", &id]).expect(0).stdout;
        shown.contains("waiting for a worker of a DataLoader, which is in __getitem__ (a.py:8)").then_some(())
    });
}

#[test]
#[ignore = "needs PyTorch"]
fn hydras_complaint_is_the_cause_although_a_thread_lives_on() {
    let sandbox = with_torch();
    let script = "import hydra, threading\nthreading.Thread(target=threading.Event().wait).start()\n\
        hydra.main(version_base=None, config_path=None)(lambda config: None)()";
    sandbox.write("app.py", script);
    sandbox.run(&["run", "app.py", "widht=3"]).expect(1);
    let cause = &sandbox.status("last")["cause"];
    assert!(cause["message"].as_str().unwrap().contains("Could not override 'widht'"), "{cause}");
}
