//! Steps as the measure of progress: what is seen of them, and what is concluded.

use std::fs;
use std::path::{Path, PathBuf};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::harness::{Sandbox, eventually};
use crate::torch::with_torch;

/// Each attempt does as its argument says: it saves at step 40, and all but the last are killed after step 60. One that
/// resumes whole makes a step to warm up first.
const ADAM: &str = r#"
import os, sys, torch
attempt, plans = int(os.environ["RUNYARD_ATTEMPT"]), sys.argv[1:]
model = torch.nn.Linear(2, 1)
optimizer, start = torch.optim.Adam(model.parameters()), 0
if plans[attempt] == "whole":
    model(torch.ones(2)).sum().backward()
    optimizer.step()
if plans[attempt] != "fresh":
    saved = torch.load("../out/ckpt.pt")
    model.load_state_dict(saved["model"])
    start = 40
if plans[attempt] == "whole":
    optimizer.load_state_dict(saved["optimizer"])
os.makedirs("../out", exist_ok=True)
for step in range(start + 1, 61):
    for _ in range(2):
        model(torch.ones(2)).sum().backward()
    optimizer.step()
    if step == 40:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "by": attempt}, "../out/ckpt.pt")
        os.system(f"cp ../out/ckpt.pt copy{attempt}")
if attempt + 1 < len(plans):
    os.kill(os.getpid(), 9)
"#;

/// Logs 20 steps from its checkpoint, if it is to use one, and is killed at step 15 of its first attempt.
const LOGGING: &str = r#"
import os, sys, time, runyard
start = int(open("state.json").read()) if "resumes" in sys.argv and os.path.exists("state.json") else 0
for step in range(start + 1, 21):
    time.sleep(0.01)
    runyard.log(step=step)
    if step == 10:
        open("state.json", "w").write("10")
    if step == 15 and os.environ["RUNYARD_ATTEMPT"] == "0":
        os.kill(os.getpid(), 9)
"#;

fn report(sandbox: &Sandbox) -> Value {
    sandbox.run(&["report", "last", "--json"]).expect(0).json()
}

fn status_when(sandbox: &Sandbox, what: &str, test: impl Fn(&Value) -> bool) -> Value {
    eventually(what, || Some(sandbox.status("last")).filter(&test))
}

#[test]
#[ignore = "needs PyTorch"]
fn a_restart_costs_the_steps_since_adams_and_one_from_nothing_keeps_the_checkpoint() {
    let sandbox = with_torch();
    sandbox.write("train.py", ADAM);
    let finished =
        sandbox.run(&["run", "--preload=torch", "--restarts=2", "train.py", "fresh", "whole", "fresh"]);
    finished
        .expect(0)
        .says("attempt 1 went back from step 60 to step 40")
        .says("attempt 2 went back from step 60 to step 0");
    let report = report(&sandbox);
    assert_eq!((&report["step"], &report["redone_steps"]), (&json!(60), &json!(80)));
    assert!(report["productive_share"].as_f64() > Some(0.0) && report["step_seconds"].as_f64() > Some(0.0));
    let preserved = Path::new(report["output_dir"].as_str().unwrap()).join("preserved");
    let bytes = |path: PathBuf| fs::read(sandbox.dir.join(path)).unwrap();
    assert_eq!(bytes(preserved.join("before-attempt-2/ckpt.pt")), bytes("copy0".into()));
    assert_eq!(bytes("../out/ckpt.pt".into()), bytes("copy2".into()));
    assert_eq!(fs::read_dir(preserved).unwrap().count(), 1);
}

#[test]
#[ignore = "needs PyTorch"]
fn a_resume_from_weights_alone_is_not_taken_for_one_from_nothing() {
    let sandbox = with_torch();
    sandbox.write("train.py", ADAM);
    let finished =
        sandbox.run(&["run", "--preload=torch", "--restarts=1", "train.py", "fresh", "weights"]).expect(0);
    assert!(
        !finished.stderr.contains("went back") && !finished.stderr.contains("copies"),
        "{}",
        finished.stderr
    );
    let report = report(&sandbox);
    assert_eq!((&report["productive_share"], &report["redone_steps"]), (&Value::Null, &Value::Null));
}

#[test]
#[ignore = "needs PyTorch"]
fn one_of_several_optimizers_counts_once_a_step_and_under_compile() {
    let sandbox = with_torch();
    let script = r#"
import pickle, torch
class Clipped(torch.optim.SGD):
    def step(self):
        super().step()
model = torch.nn.Linear(2, 1)
second, first = torch.optim.SGD([model.bias]), Clipped([model.weight])
def update():
    first.step()
    second.step()
graphs = []
compiled = torch.compile(update, backend=lambda graph, _: graphs.append(graph) or graph)
for step in range(30):
    model(torch.ones(2)).sum().backward()
    update() if step < 10 else compiled()
    second.step()
for step in range(30):
    second.step()
pickle.loads(pickle.dumps([torch.load, torch.save, model, second]))
print(len(graphs), "graphs")
"#;
    sandbox.write("train.py", script);
    assert_eq!(sandbox.run(&["run", "train.py"]).expect(0).stdout, "2 graphs\n");
    // The second takes over when the first has stopped, with the two steps that it made after the first's last.
    assert_eq!(sandbox.status("last")["step"], 62);
}

#[test]
#[ignore = "needs PyTorch"]
fn a_slow_loader_is_named_and_a_stopped_rank_is_restarted() {
    let sandbox = with_torch();
    let script = r#"
import os, time, torch, torch.distributed as dist
if os.environ["RUNYARD_ATTEMPT"] == "1":
    os._exit(0)
dist.init_process_group("gloo")
class Data(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            time.sleep(0.2 if dist.get_rank() == 1 else 0)
            yield torch.ones(2)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0)
open(f"pid{dist.get_rank()}", "w").write(str(os.getpid()))
for batch in torch.utils.data.DataLoader(Data()):
    model(batch).sum().backward()
    optimizer.step()
"#;
    sandbox.write("train.py", script);
    let running = sandbox.start(&["run", "-j2", "--preload=torch", "--restarts=1", "train.py"]);
    running.wait_for("slower than its peers, waiting for data", 1);
    let status = status_when(&sandbox, "a straggler", |status| status["stragglers"] != json!([]));
    assert_eq!(
        (&status["stragglers"][0]["rank"], &status["stragglers"][0]["reason"]),
        (&json!(1), &json!("data"))
    );
    kill(Pid::from_raw(sandbox.read("pid0").parse().unwrap()), Signal::SIGSTOP).unwrap();
    running.finish().expect(0).says("rank 0 is stopped by a signal such as SIGSTOP").says("restart 1 of 1");
}

#[test]
#[ignore = "needs PyTorch"]
fn an_evaluation_is_no_stall_and_a_deadlock_behind_a_chatty_thread_is_shown_and_not_killed() {
    let sandbox = with_torch();
    let script = r#"
import os, sys, threading, time, torch
class Slow(torch.nn.Linear):
    def forward(self, x):
        time.sleep(0.03)
        time.sleep(0.04)
        return x
def talk():
    while True:
        time.sleep(0.5)
        print("retrying", file=sys.stderr)
def deadlock():
    while not os.path.exists("go"):
        time.sleep(0.5)
threading.Thread(target=talk, daemon=True).start()
model = Slow(1, 1)
optimizer = torch.optim.SGD(model.parameters())
for _ in range(5):
    optimizer.step()
for _ in range(400 if "evaluates" in sys.argv else 0):
    model(1)
while "hangs" in sys.argv and not os.path.exists("done"):
    deadlock()
    optimizer.step()
"#;
    sandbox.write("train.py", script);
    let evaluating = sandbox.start(&["run", "train.py", "evaluates"]);
    let id = sandbox.run(&["run", "-d", "--restarts=1", "train.py", "hangs"]).id();
    let status =
        eventually("the stall", || Some(sandbox.status(&id)).filter(|status| status["stalled"] == true));
    assert_eq!((&status["step"], &status["stall"]["rank"]), (&json!(5), &json!(0)));
    let shown = sandbox.run(&["status", &id]).expect(0).stdout;
    assert!(shown.contains("rank 0 is in deadlock (train.py:") && shown.contains("<module>"), "{shown}");
    sandbox.write("go", "");
    eventually("its end", || (sandbox.status(&id)["stalled"] == false).then_some(()));
    sandbox.write("done", "");
    sandbox.run(&["wait", &id]).expect(0);
    let report = sandbox.run(&["report", &id, "--json"]).expect(0).json();
    assert!(
        report["restarts"] == 0 && report["seconds_by_phase"]["stalled"].as_f64() > Some(20.0),
        "{report}"
    );
    assert!(!evaluating.finish().expect(0).stderr.contains("stalled"));
}

#[test]
fn logged_steps_show_what_a_fault_cost() {
    for (argument, from, redone) in [("resumes", 10, 5), ("begins-again", 0, 15)] {
        let sandbox = Sandbox::new();
        sandbox.write("train.py", LOGGING);
        let finished = sandbox.run(&["run", "--restarts=1", "train.py", argument]).expect(0);
        assert_eq!(finished.stderr.contains("copies are in"), from == 0, "{}", finished.stderr);
        let why = sandbox.run(&["why", "last"]).expect(0).stdout;
        assert!(why.contains(&format!("attempt 1 went back from step 15 to step {from}")), "{why}");
        let report = report(&sandbox);
        assert_eq!((&report["step"], &report["redone_steps"]), (&json!(20), &json!(redone)));
        assert!(report["seconds_by_phase"]["redone"].as_f64() > Some(0.0), "{report}");
    }
}

#[test]
fn a_run_that_keeps_nothing_of_its_allocations_ends_with_the_cure_and_one_that_keeps_some_goes_on() {
    let script = r#"
import os, sys, time, runyard
start = int(open("at").read()) if "saves" in sys.argv and os.path.exists("at") else 0
if "skips" in sys.argv:
    os.makedirs("../unwatched", exist_ok=True)
    part = next(part for part in range(9) if not os.path.exists(f"../unwatched/{part}"))
    open(f"../unwatched/{part}", "w")
for step in range(start + 1, start + 3):
    runyard.log(step=step)
if "saves" in sys.argv:
    with open("at.new", "w") as file:
        file.write(str(step))
    os.replace("at.new", "at")
time.sleep(1000 if step < 12 and locals().get("part") != 5 else 0)
"#;
    let sandboxes = [(); 3].map(|()| Sandbox::new());
    let [forgets, saves, skips] = [(0, "forgets"), (1, "saves"), (2, "skips")].map(|(number, argument)| {
        sandboxes[number].write("train.py", script);
        sandboxes[number].start(&["run", "--allocation-time=3s", "--grace=1s", "train.py", argument])
    });
    forgets
        .finish()
        .expect(124)
        .says("nothing was kept of 3 allocations in a row")
        .says("save a checkpoint")
        .says("SIGTERM killed a worker that has no handler for it");
    saves.finish().expect(0);
    skips.finish().expect(0);
}

#[test]
fn a_checkpoint_is_preserved_that_is_overwritten_before_the_first_step() {
    // The kernel gives no lease on a file that is open to write, as it gives none on NFS.
    for (save, is_open) in [("echo new >ckpt.pt", false), ("echo new >ckpt.pt", true), ("rm ckpt.pt", false)]
    {
        let sandbox = Sandbox::new();
        let _open = is_open.then(|| fs::File::create(sandbox.dir.join("ckpt.pt")).unwrap());
        let script = format!(
            "[ $RUNYARD_ATTEMPT = 1 ] && {save} || head -c 70000000 /dev/zero >ckpt.pt; echo step 1; echo step 2; [ $RUNYARD_ATTEMPT = 1 ]"
        );
        let script = if save.starts_with("rm") {
            script + " && until [ -e \"$RUNYARD_OUTPUT_DIR/preserved\" ]; do sleep 0.1; done"
        } else {
            script
        };
        sandbox
            .run(&["run", "--restarts=1", r"--metric=step=step (\d+)", "sh", "-c", &script])
            .expect(0)
            .says("copies are in");
        let output = PathBuf::from(sandbox.status("last")["output_dir"].as_str().unwrap());
        assert_eq!(output.join("preserved/before-attempt-1/ckpt.pt").metadata().unwrap().len(), 70_000_000);
        assert_eq!(fs::read_dir(output).unwrap().count(), 1);
    }
}

/// The paths and contents of the files in the last run's output folder.
fn output_files(sandbox: &Sandbox) -> String {
    let output = sandbox.status("last")["output_dir"].as_str().unwrap().to_owned();
    let listed = sandbox.program("grep").args(["-r", "", "."]).current_dir(output).output().unwrap();
    String::from_utf8(listed.stdout).unwrap()
}

#[test]
fn a_loop_that_leaves_its_finished_checkpoints_alone_gets_no_copies() {
    let sandbox = Sandbox::new();
    let script = "for part in a b c; do [ -e $part.pt ] && continue; echo step 1; echo step 2; sleep 0.3; echo $part >$part.pt; [ $part = c ] || exit 1; done";
    let finished =
        sandbox.run(&["run", "--restarts=2", r"--metric=step=step (\d+)", "sh", "-c", script]).expect(0);
    assert!(!finished.stderr.contains("checkpoints"), "{}", finished.stderr);
    assert_eq!(output_files(&sandbox), "");
}

#[test]
fn a_checkpoint_is_preserved_however_late_it_is_replaced() {
    let late = r#"sh -c "trap 'sleep 0.5; echo new >ckpt.pt; exit' TERM; : >up; while :; do sleep 0.1; done" &
        until [ -e up ]; do sleep 0.1; done"#;
    for save in ["echo new >ckpt.pt", "echo new >tmp; mv tmp ckpt.pt", late] {
        let sandbox = Sandbox::new();
        let script = format!(
            "echo step 1; echo step 2; [ $RUNYARD_ATTEMPT = 0 ] && echo old | tee other.pt >ckpt.pt && exit 1; sleep 0.5; {save}"
        );
        sandbox.run(&["run", "--restarts=1", r"--metric=step=step (\d+)", "sh", "-c", &script]).expect(0);
        assert_eq!(output_files(&sandbox), "./preserved/before-attempt-1/ckpt.pt:old\n", "{save}");
        assert_eq!(sandbox.read("ckpt.pt"), "new\n");
    }
}

#[test]
#[ignore = "needs PyTorch"]
fn each_node_preserves_the_checkpoints_that_it_alone_knows_of_unless_any_rank_resumes() {
    let sandbox = with_torch();
    let script = r#"
import os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank, attempt = dist.get_rank(), int(os.environ["RUNYARD_ATTEMPT"])
os.makedirs(f"../disk{rank}", exist_ok=True)
path = f"../disk{rank}/shard{rank}.pt"
if (rank, attempt) == (0, 2):
    torch.load(path)
optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
for _ in range(20):
    optimizer.step()
    dist.barrier()
torch.save(attempt, path)
os.system(f"cp {path} copy{rank}.{attempt}")
dist.barrier()
os._exit(attempt < 2)
"#;
    sandbox.write("train.py", script);
    sandbox
        .run(&["run", "-j2x1", "--preload=torch", "--restarts=2", "train.py"])
        .expect(0)
        .says("copies are in");
    let preserved = Path::new(sandbox.status("last")["output_dir"].as_str().unwrap()).join("preserved");
    for rank in 0..2 {
        let copy = fs::read(preserved.join(format!("before-attempt-1/shard{rank}.pt"))).unwrap();
        assert_eq!(copy, fs::read(sandbox.dir.join(format!("copy{rank}.0"))).unwrap());
    }
    assert_eq!(fs::read_dir(preserved).unwrap().count(), 1);
}

#[test]
#[ignore = "needs PyTorch"]
fn every_part_is_preserved_under_any_name_though_data_is_loaded_and_another_program_reads() {
    let sandbox = with_torch();
    let script = r#"
import os, time, torch
attempt = int(os.environ["RUNYARD_ATTEMPT"])
if attempt == 0:
    torch.save(torch.ones(1), "inputs.pt")
else:
    print("started", flush=True)
    while not os.path.exists("read"):
        time.sleep(0.05)
torch.load("inputs.pt")
optimizer = torch.optim.Adam(torch.nn.Linear(1, 1).parameters())
for _ in range(20):
    time.sleep(0.01)
    optimizer.step()
for name in "ckpt_0.pt", "ckpt_1.pt", "model_best.pth.tar", "pytorch_model-00001-of-00002.bin":
    torch.save(attempt, name)
os._exit(attempt == 0)
"#;
    sandbox.write("train.py", script);
    let running = sandbox.start(&["run", "--preload=torch", "--restarts=1", "train.py"]);
    running.wait_for("started", 1);
    let names = ["ckpt_0.pt", "ckpt_1.pt", "model_best.pth.tar", "pytorch_model-00001-of-00002.bin"];
    let saved = names.map(|name| fs::read(sandbox.dir.join(name)).unwrap());
    sandbox.write("read", "");
    running.finish().expect(0).says("copies are in");
    let output = PathBuf::from(sandbox.status("last")["output_dir"].as_str().unwrap());
    assert_eq!(
        names.map(|name| fs::read(output.join("preserved/before-attempt-1").join(name)).unwrap()),
        saved
    );
}

#[test]
#[ignore = "needs PyTorch"]
fn a_gan_is_counted_by_the_same_optimizer_in_each_attempt() {
    let sandbox = with_torch();
    let script = r#"
import os, torch
nets = [torch.nn.Linear(size, 1) for size in (2, 3)]
critic, generator = optimizers = [torch.optim.Adam(net.parameters()) for net in nets]
start = 0
if os.path.exists("ckpt.pt"):
    start, *states = torch.load("ckpt.pt")
    for optimizer, state in zip(optimizers, states):
        optimizer.load_state_dict(state)
for step in range(start + 1, 31):
    sum(it.sum() for net in nets for it in net.parameters()).backward()
    if step % 3 == 0:
        generator.step()
    critic.step()
    if step == 20:
        torch.save([step, critic.state_dict(), generator.state_dict()], "ckpt.pt")
os._exit(start == 0)
"#;
    sandbox.write("train.py", script);
    let finished = sandbox.run(&["run", "--preload=torch", "--restarts=1", "train.py"]);
    finished.expect(0).says("attempt 1 went back from step 30 to step 20");
    assert!(report(&sandbox)["productive_share"].as_f64() > Some(0.0));
}

#[test]
#[ignore = "needs PyTorch"]
fn the_first_steps_of_a_scripts_next_training_are_not_taken_for_lost_ones() {
    let sandbox = with_torch();
    let script = r#"
import os, torch
weight = torch.ones(1, requires_grad=True)
weight.sum().backward()
first, second = (torch.optim.Adam([weight]) for _ in range(2))
if os.path.exists("ckpt.pt"):
    second.load_state_dict(torch.load("ckpt.pt"))
    second.step()
else:
    for optimizer in [first] * 40 + [second] * 14:
        optimizer.step()
    torch.save(second.state_dict(), "ckpt.pt")
    os._exit(1)
"#;
    sandbox.write("train.py", script);
    let finished = sandbox.run(&["run", "--preload=torch", "--restarts=1", "train.py"]).expect(0);
    assert!(!finished.stderr.contains("went back"), "{}", finished.stderr);
}

#[test]
fn a_job_that_skips_what_it_has_finished_is_not_said_to_begin_again() {
    let sandbox = Sandbox::new();
    let script = "for part in 1 2 3 4 5; do [ -e part$part.txt ] && continue; echo step 1; echo step 2; : >part$part.txt; exit 1; done";
    let finished =
        sandbox.run(&["run", "--restarts=2", r"--metric=step=step (\d+)", "sh", "-c", script]).expect(1);
    assert!(!finished.stderr.contains("went back"), "{}", finished.stderr);
    assert_eq!(report(&sandbox)["productive_share"], Value::Null);
}

#[test]
fn a_debuggers_prompt_is_neither_a_hang_nor_productive() {
    let sandbox = Sandbox::new();
    sandbox.write("train.py", "import runyard\nrunyard.log(step=1)\nrunyard.log(step=2)\nimport pdb\nopen('at', 'w')\npdb.set_trace()\nrunyard.log(step=3)");
    let line = r#"(until [ -e at ]; do sleep 0.1; done; sleep 7; echo c) | "$RUNYARD" run --hang-timeout=5s train.py"#;
    sandbox.shell(line).finish().expect(0);
    let report = report(&sandbox);
    assert!(report["seconds_by_phase"]["stalled"].as_f64() > Some(2.0), "{report}");
}

#[test]
fn with_steps_the_time_out_goes_by_them_and_by_writes_and_not_by_output() {
    let sandbox = Sandbox::new();
    let script = r#"
import os, sys, time, runyard
for step in range(3):
    runyard.log(step=step)
for _ in range(60 if "writes" in sys.argv else 10_000):
    print("retrying")
    time.sleep(0.1)
    if "writes" in sys.argv:
        open(os.environ["RUNYARD_OUTPUT_DIR"] + "/part", "a").write("x")
"#;
    sandbox.write("train.py", script);
    let writing = sandbox.start(&["run", "--hang-timeout=4s", "train.py", "writes"]);
    sandbox.run(&["run", "--hang-timeout=2s", "train.py"]).expect(124).says("no step for 2s");
    writing.finish().expect(0);
}

#[test]
fn an_early_warning_does_not_end_the_start_up() {
    let sandbox = Sandbox::new();
    let script = "echo warning >&2; sleep 3; touch $RUNYARD_HEARTBEAT; exec sleep 1000";
    let patient = ["run", "--hang-timeout=1s", "--startup-timeout=1h", "sh", "-c", script];
    sandbox.run(&patient).expect(124).says("no heartbeat for 1s");
    sandbox
        .run(&["run", "--startup-timeout=1s", "sh", "-c", "echo warning >&2; exec sleep 1000"])
        .expect(124);
}

#[test]
fn a_python_whose_main_thread_has_died_is_ended_once_it_has_saved() {
    let sandbox = Sandbox::new();
    let script = r#"
import sys, threading, time
def talk():
    while True:
        print("retrying " * 200, file=sys.stderr)
        time.sleep(0.1)
def work():
    with open("saved", "w") as file:
        time.sleep(3)
        file.write("whole")
for target in (talk, work):
    threading.Thread(target=target).start()
raise ValueError("bad batch")
"#;
    sandbox.write("train.py", script);
    for command in [&["train.py"][..], &["sh", "-c", "python3 train.py; exit $?"]] {
        sandbox.write("saved", "");
        sandbox.run(&[&["run", "--grace=1h"], command].concat()).expect(1);
        assert_eq!(sandbox.status("last")["cause"]["message"], "ValueError: bad batch");
        assert_eq!(sandbox.read("saved"), "whole");
    }
}

#[test]
fn without_steps_nothing_is_claimed_and_without_the_probe_nothing_is_added() {
    let sandbox = Sandbox::new();
    let script =
        "import sys; print(any('runyard' in str(it) for it in sys.modules.values()), 'torch' in sys.modules)";
    assert_eq!(sandbox.run(&["run", "python3", "-c", script]).expect(0).stdout, "True False\n");
    let bare = sandbox.run(&["run", "--no-probe", "--hang-timeout=off", "python3", "-c", script]);
    assert_eq!(bare.expect(0).stdout, "False False\n");
    let report = report(&sandbox);
    assert!(
        ["step", "step_seconds", "productive_share"].iter().all(|field| report[field].is_null()),
        "{report}"
    );
}
