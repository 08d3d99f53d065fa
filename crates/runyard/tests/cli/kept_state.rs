//! Kept training state: a fault costs one step, and the result is that of an undisturbed run.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use runyard_seeds::seeds;
use serde_json::json;

use crate::conformance::Target;
use crate::harness::{Finished, Running, Sandbox, eventually, repository};
use crate::torch::with_torch;

fn with_counter(sandbox: Sandbox) -> Sandbox {
    sandbox.write("counter.py", include_str!("kept_counter.py"));
    sandbox
}

fn with_training() -> Sandbox {
    let sandbox = with_torch();
    sandbox.write("train.py", include_str!("kept_training.py"));
    sandbox
}

fn train(sandbox: &Sandbox, line: &str) -> Finished {
    let arguments = ["run", "--preload=torch", "--keep-every=1"].into_iter().chain(line.split(' '));
    sandbox.run(&Vec::from_iter(arguments))
}

fn results(finished: &Finished) -> Vec<&str> {
    let lines = Vec::from_iter(finished.sorted_lines().into_iter().filter(|line| line.contains("result of")));
    assert!(!lines.is_empty(), "{}", finished.stdout);
    lines
}

/// The oldest first.
fn copies(sandbox: &Sandbox) -> Vec<PathBuf> {
    let folder = Path::new(sandbox.status("last")["output_dir"].as_str().unwrap()).join("kept-state/default");
    let mut copies = Vec::from_iter(fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()));
    copies.sort();
    copies
}

fn python(sandbox: &Sandbox, script: &str) -> Finished {
    let output = sandbox.status("last")["output_dir"].as_str().unwrap().to_owned();
    let mut command = sandbox.program("python3");
    command.args(["-c", script, &output]).env("PYTHONPATH", repository().join("python"));
    Running::start(&mut command).finish()
}

impl Target {
    /// Starts a run whose ranks all wait after step 5, and returns its id once that step is kept.
    pub fn hold_at_a_kept_step(&self, flags: &[&str]) -> String {
        self.sandbox.write("counter.py", include_str!("kept_counter.py"));
        let rest = [&["-d", "--keep-every=1"], flags, &["counter.py", "9", "5:hold"]].concat();
        let id = self.start(&rest).finish().id();
        eventually("step 5 to be kept", || (self.sandbox.status(&id)["kept_step"] == 5).then_some(()));
        id
    }

    pub fn expect_no_step_lost(&self, id: &str, ranks: usize, place: &str) {
        self.sandbox.run(&["wait", id]).expect(0);
        let logs = self.sandbox.run(&["logs", id]).stdout;
        assert_eq!(logs.matches("the state is right").count(), ranks, "{logs}");
        assert!(logs.contains("attempt 1 did 6") && !logs.contains("attempt 1 did 5"), "{logs}");
        let why = self.sandbox.run(&["why", id]).stdout;
        assert!(why.contains(&format!("going on from step 5, which was kept in {place}")), "{why}");
        assert_eq!(self.sandbox.status(id)["kept_step"], 9);
    }

    pub fn kept_state_outlives_a_kill_and_a_cancel(&self) {
        self.sandbox.write("counter.py", include_str!("kept_counter.py"));
        let running = self.start(&["--keep-every=1", "counter.py", "9", "3:kill", "5:hold"]);
        running.wait_for("hold at 5", 1);
        self.sandbox.run(&["cancel", "last"]).expect(0);
        let first = running.finish().says("going on from step 3, which was kept in memory");
        assert_eq!(self.sandbox.status("last")["kept_step"], 5);
        let second = self.sandbox.run(&["resume", "last"]).expect(0).prints("the state is right");
        assert_eq!((first.stdout.matches(" did ").count(), second.stdout.matches(" did ").count()), (5, 4));
    }
}

#[test]
fn a_run_restarts_unasked_after_kills_and_a_deadlock_and_redoes_nothing() {
    let sandbox = with_counter(Sandbox::new());
    let faults = ["2:kill", "4:agent", "5:raise", "6:kill", "start", "7:sleep"];
    let finished = sandbox.run(&[&["run", "--keep-every=1", "counter.py", "9"], &faults[..]].concat());
    let finished =
        finished.expect(0).prints("the state is right").says("and no rank is working").says("(restart 6)");
    assert_eq!(finished.stdout.matches(" did ").count(), 9);
}

#[test]
fn restarts_end_when_one_step_has_failed_three_times_or_as_the_job_says() {
    let sandbox = with_counter(Sandbox::new());
    let faults = ["counter.py", "9", "4:raise", "4:raise", "4:raise", "4:raise"];
    let finished = sandbox.run(&[&["run", "--keep-every=1"], &faults[..]].concat()).expect(1);
    finished.says("failed 3 times with this error after step 4");
    let status = sandbox.status("last");
    assert_eq!((&status["restarts"], &status["kept_step"]), (&json!(2), &json!(4)));
    sandbox.run(&[&["run", "--restarts=0"], &faults[..]].concat()).expect(1);
    assert_eq!(sandbox.status("last")["restarts"], 0);
}

#[test]
fn a_damaged_copy_gives_way_to_the_one_before_and_is_never_loaded() {
    let sandbox = with_counter(Sandbox::new());
    let flags = ["run", "--restarts=0", "--keep-every=1", "--write-every=1ms"];
    sandbox.run(&[&flags[..], &["counter.py", "9", "6:raise", "7:raise"]].concat()).expect(1);
    let damage = |copy: &Path| {
        let mut bytes = fs::read(copy.join("rank-0.safetensors")).unwrap();
        *bytes.last_mut().unwrap() ^= 1;
        fs::write(copy.join("rank-0.safetensors"), bytes).unwrap();
    };
    assert_eq!(copies(&sandbox).len(), 2);
    damage(&copies(&sandbox)[1]);
    python(&sandbox, "import runyard, sys; runyard.load_state(sys.argv[1])").expect(0).says("is damaged");
    sandbox.run(&["resume", "last"]).expect(1).says("step 6 cannot be used").prints("raise at 7");
    copies(&sandbox).iter().for_each(|copy| fs::write(copy.join("rank-0.safetensors"), "").unwrap());
    let refused = sandbox.run(&["resume", "last"]).says("to begin from nothing, remove");
    assert!(!refused.stdout.contains(" did ") && sandbox.status("last")["state"] == "failed");
}

#[test]
fn a_loop_that_is_left_early_keeps_its_end_and_outside_runyard_it_is_a_plain_one() {
    let sandbox = with_counter(Sandbox::new());
    sandbox.run(&["run", "-j", "2x1", "--keep-every=1000", "counter.py", "7", "7:break"]).expect(0);
    assert_eq!(sandbox.status("last")["kept_step"], 7);
    sandbox.run(&["run", "--keep-every=1000", "counter.py", "9", "6:break"]).expect(0);
    assert_eq!(sandbox.status("last")["kept_step"], 6);
    sandbox.run(&["run", "--keep-every=2", "counter.py", "9", "5:exit"]).expect(0);
    sandbox.run(&["resume", "last"]).expect(0).says("going on from step 4").prints("the state is right");
    let script = "import runpy, sys; sys.argv[1] = '4'; runpy.run_path('counter.py')";
    python(&sandbox, script).expect(0).prints("the state is right");
}

#[test]
fn a_loop_that_broke_stays_finished_until_it_has_another_count() {
    let script = r#"
import itertools, runyard
seen = []
for batch in runyard.keep(seen=seen).batches(itertools.count(), eval(open("count").read())):
    if batch == 3 and open("count").read() == "None":
        break
    seen.append(batch)
print(seen)
"#;
    let sandbox = Sandbox::new();
    sandbox.write("count", "None");
    sandbox.run(&["run", "python3", "-c", script]).expect(0).prints("[0, 1, 2]");
    sandbox.run(&["resume", "last"]).expect(0).says("so it is not run again").prints("[0, 1, 2]");
    sandbox.write("count", "5");
    sandbox.run(&["resume", "last"]).expect(0).says("is done again").prints("[0, 1, 2, 3, 4]");
}

#[test]
fn a_run_whose_state_cannot_be_written_does_not_succeed() {
    let sandbox = with_counter(Sandbox::new());
    let line = r#"python3 counter.py 3 1:break; touch "$RUNYARD_OUTPUT_DIR/kept-state""#;
    sandbox.run(&["run", "sh", "-c", line]).expect(1).says("could not be written to the output folder");
}

#[test]
fn the_code_between_two_loops_draws_the_same_numbers_again() {
    let script = r#"
import os, random, runyard
random.seed(0)
state = runyard.keep()
for _ in state.steps(3):
    random.random()
drawn = random.random()
for step in state.steps(3):
    assert step < 2 or os.environ["RUNYARD_ATTEMPT"] == "1"
random.seed(0)
assert drawn == [random.random() for _ in range(4)][-1]
"#;
    Sandbox::new().run(&["run", "--keep-every=1", "python3", "-c", script]).expect(0).says("from step 5");
}

#[test]
fn another_count_for_a_loop_that_is_past_is_named() {
    let script = "import runyard\nstate = runyard.keep()\nfor count in (int(open('count').read()), 2): list(state.steps(count))";
    let sandbox = Sandbox::new();
    sandbox.write("count", "3");
    sandbox.run(&["run", "python3", "-c", script]).expect(0);
    sandbox.write("count", "5");
    sandbox.run(&["resume", "last"]).expect(0).says("a count of 5, not 3, which has no effect");
}

#[test]
fn a_loader_with_a_state_goes_on_within_an_epoch_and_between_two() {
    let script = r#"
import os, runyard
class Stream:
    place = 0
    def state_dict(self): return {"place": self.place}
    def load_state_dict(self, state): self.place = state["place"]
    def __len__(self): return 3
    def __iter__(self):
        while True:
            self.place += 1
            yield self.place
            if self.place % 3 == 0: return
seen, stream = [], Stream()
state = runyard.keep(seen=seen)
for epoch in state.epochs(3):
    for batch in state.batches(stream):
        assert batch != {"0": 5, "1": 7}.get(os.environ["RUNYARD_ATTEMPT"])
        seen.append(batch)
print(seen)
"#;
    let finished = Sandbox::new().run(&["run", "--keep-every=1", "python3", "-c", script]);
    finished.expect(0).says("with 2 restarts").prints("[1, 2, 3, 4, 5, 6, 7, 8, 9]");
}

#[test]
fn a_copy_of_format_1_is_restored() {
    let mut sandbox = with_counter(Sandbox::new());
    sandbox.set("SAMPLE", repository().join("crates/runyard/tests/records/kept-state-1").to_str().unwrap());
    let setup = r#"cp -r "$SAMPLE" "$RUNYARD_OUTPUT_DIR/kept-state""#;
    sandbox
        .run(&["run", "--setup", setup, "counter.py", "9"])
        .expect(0)
        .says("from step 4")
        .prints("the state is right");
}

/// The faults come in the backward pass, after the optimizer's step, and between two epochs.
fn expect_equal_weights(shape: &str, options: &str, faults: &str) -> Sandbox {
    let sandbox = with_training();
    let undisturbed = train(&sandbox, &format!("-j {shape} train.py {options}")).expect(0);
    let disturbed = train(&sandbox, &format!("-j {shape} train.py {options} {faults}")).expect(0);
    assert_eq!(results(&disturbed), results(&undisturbed));
    let count = faults.split(' ').count();
    assert_eq!(disturbed.stdout.matches("fault ").count(), count);
    assert!(disturbed.stdout.matches("did ").count() <= 24 + count, "{}", disturbed.stdout);
    sandbox
}

const SAME_AS_FINAL: &str = r#"
import glob, runyard, safetensors.torch, sys, torch
kept, final = runyard.load_state(sys.argv[1])["model"], torch.load(sys.argv[1] + "/final.pt")
assert len(kept) == len(final) and all(map(torch.equal, kept.values(), final))
files = glob.glob(sys.argv[1] + "/kept-state/*/step-*/*.safetensors")
assert any("model/0.weight" in safetensors.torch.load_file(file) for file in files)
"#;

#[test]
#[ignore = "needs PyTorch"]
fn ddp_on_three_ranks_ends_with_the_same_weights() {
    let sandbox =
        expect_equal_weights("3", "--epochs", "1:5:update:kill 2:8:validation:raise 0:11:backward:stop");
    python(&sandbox, SAME_AS_FINAL).expect(0);
}

#[test]
#[ignore = "needs PyTorch"]
fn one_worker_with_a_shuffling_loader_ends_with_the_same_weights() {
    expect_equal_weights(
        "1",
        "--wrap=none --epochs --workers=2",
        "0:5:update:kill 0:8:backward:kill 0:11:backward:kill 0:14:backward:kill 0:16:backward:kill",
    );
}

#[test]
#[ignore = "needs PyTorch"]
fn shards_end_with_the_same_weights_and_go_on_with_fewer_ranks() {
    for wrap in ["--wrap=fsdp", "--wrap=zero"] {
        let sandbox = expect_equal_weights("3", wrap, "1:5:update:kill 0:11:backward:kill");
        let earlier = copies(&sandbox).pop().unwrap();
        let output = earlier.ancestors().nth(3).unwrap().display();
        let line = format!(r#"cp -r "{output}/kept-state" "$RUNYARD_OUTPUT_DIR""#);
        let flags = ["run", "--preload=torch", "-j", "2", "--setup", &line, "train.py", wrap, "--steps=25"];
        sandbox.run(&flags).expect(0).says("kept by 3 ranks and goes on with 2").prints("did 25");
        let steps = "import runyard, sys; state = runyard.load_state(sys.argv[1])['optimizer']['state']\n\
                     assert len(state) == 9 and {int(it['step']) for it in state.values()} == {25}";
        python(&sandbox, &format!("{SAME_AS_FINAL}{steps}")).expect(0);
    }
}

#[test]
#[ignore = "needs PyTorch"]
fn shards_that_are_no_blocks_are_refused_at_another_number_of_ranks() {
    let script = r#"
import runyard, torch, torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, placement_types
dist.init_process_group("gloo")
mesh = dist.init_device_mesh("cpu", (2, dist.get_world_size() // 2))
placements = [placement_types._StridedShard(0, split_factor=2), Replicate()]
weight = DTensor.from_local(torch.rand(4), mesh, placements, shape=(8,), stride=(1,))
for _ in runyard.steps(1, weight=weight):
    pass
"#;
    let sandbox = with_torch();
    sandbox.write("train.py", script);
    train(&sandbox, "-j 2 train.py").expect(0);
    let line = format!(
        r#"cp -r "{}" "$RUNYARD_OUTPUT_DIR""#,
        copies(&sandbox)[0].ancestors().nth(2).unwrap().display()
    );
    let flags = ["run", "--preload=torch", "--restarts=0", "-j", "4", "--setup", &line, "train.py"];
    sandbox.run(&flags).expect(1).says("needs the same number of ranks");
}

#[test]
#[ignore = "needs PyTorch"]
fn an_edit_takes_effect_or_is_refused_and_nan_replaces_no_copy() {
    let sandbox = with_training();
    let run = |options: &str| {
        sandbox.write("options", options);
        sandbox.run(&["resume", "last"])
    };
    sandbox.write(
        "train.py",
        &include_str!("kept_training.py")
            .replace("parse_args()", "parse_args(open('options').read().split())"),
    );
    sandbox.write("options", "--wrap=none --steps=4");
    train(&sandbox, "--restarts=0 train.py").expect(0);
    run("--wrap=none --steps=6 --lr=0.5")
        .expect(1)
        .says("optimizer['param_groups'][0]['lr'] now starts as 0.5, not 0.01");
    run("--wrap=none --steps=6 --width=9").expect(1).says("0.weight has the shape (9, 8), not (33, 8)");
    run("--wrap=none --steps=6 --decay=0.5 - - - 0:5:update:nan")
        .expect(0)
        .prints("decay 0.5")
        .says("has NaN");
    assert_eq!(sandbox.status("last")["kept_step"], 4);
    python(&sandbox, "import runyard, sys; assert runyard.load_state(sys.argv[1])['totals']['steps'] == 4")
        .expect(0);
}

#[test]
#[ignore = "needs PyTorch"]
fn an_edited_rate_takes_effect_if_the_script_assigns_it_anew_and_other_weights_are_named() {
    let script = r#"
import runyard, torch
rate, weight, steps, rule = open("options").read().split()
model = torch.nn.Linear(1, 1, bias=False)
optimizer = torch.optim.SGD(model.parameters(), float(rate))
state = runyard.keep(model=model, optimizer=optimizer)
torch.nn.init.constant_(model.weight, float(weight))
for step in state.steps(int(steps)):
    group = optimizer.param_groups[0]
    group["lr"] = eval(rule)
    model.weight.grad = -torch.ones(1, 1)
    optimizer.step()
print("weight", model.weight.item())
"#;
    let sandbox = with_torch();
    sandbox.write("options", "8 0 2 float(rate)/2");
    sandbox.run(&["run", "--restarts=0", "python3", "-c", script]).expect(0).prints("weight 8.0");
    sandbox.write("options", "2 0 3 group['lr']/2");
    sandbox.run(&["resume", "last"]).expect(1).says("['lr'] now starts as 2.0, not 8.0");
    sandbox.write("options", "2 100 3 float(rate)/2");
    sandbox.run(&["resume", "last"]).expect(0).says("starts with other weights").prints("weight 9.0");
}

#[test]
#[ignore = "needs PyTorch"]
fn a_slow_copy_from_a_gpu_is_never_torn() {
    let sandbox = with_torch();
    sandbox.write("streams.py", include_str!("kept_streams.py"));
    sandbox.run(&["run", "streams.py"]).expect(0).prints("all in order");
}

/// Each seed has 10 faults. `RUNYARD_TEST_SEEDS=30` runs 300.
#[test]
#[ignore = "needs PyTorch"]
fn faults_at_random_moments_cost_at_most_a_step_and_change_no_weight() {
    let (sandbox, mut undisturbed) = (with_training(), HashMap::new());
    sandbox.write("kept_faults.py", include_str!("kept_faults.py"));
    for seed in seeds(1) {
        let options = ["--wrap=ddp", "--wrap=fsdp", "--wrap=zero", "--epochs"][seed as usize % 4];
        let line = format!("train.py {options} --steps=64");
        let expected = undisturbed
            .entry(options)
            .or_insert_with(|| train(&sandbox, &format!("-j 2x2 {line}")).expect(0));
        let flags = "-j 2x2 --spares=1 --restarts=99 --write-every=1ms";
        let disturbed = train(&sandbox, &format!("{flags} {line} --random-faults={seed}")).expect(0);
        assert_eq!(results(&disturbed), results(expected), "{}", disturbed.stderr);
        assert_eq!(disturbed.stdout.matches("fault ").count(), 10, "{}", disturbed.stdout);
        let steps =
            disturbed.stdout.lines().filter_map(|line| line.strip_prefix("[0] did ")?.parse::<u32>().ok());
        let steps = Vec::from_iter(steps);
        assert!(steps.len() >= 60 && steps.is_sorted(), "{steps:?}\n{}", disturbed.stderr);
        println!(
            "{}",
            Vec::from_iter(disturbed.stdout.lines().filter(|line| line.contains("fault "))).join("\n")
        );
    }
}
