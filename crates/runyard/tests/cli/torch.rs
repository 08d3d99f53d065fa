//! Real PyTorch, on CPUs with gloo.

use std::path::Path;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::harness::{Finished, Sandbox, require};

/// A sandbox whose `python3` has torch.
pub fn with_torch() -> Sandbox {
    let python = require("RUNYARD_TEST_TORCH_PYTHON");
    let mut sandbox = Sandbox::new();
    sandbox.set(
        "PATH",
        &format!("{}:{}", Path::new(&python).parent().unwrap().display(), std::env::var("PATH").unwrap()),
    );
    sandbox.copy_example("ddp.py");
    sandbox
}

pub fn weights(finished: &Finished) -> &str {
    finished
        .stdout
        .lines()
        .find_map(|line| line.strip_prefix("[0] weights "))
        .expect("the last line gives the weights")
}

#[test]
#[ignore = "needs PyTorch"]
fn ddp_survives_a_killed_rank_and_ends_with_the_same_weights() {
    let sandbox = with_torch();
    let arguments = [
        "run",
        "-j",
        "2x2",
        "--restarts",
        "1",
        "ddp.py",
        "--steps",
        "300",
        "--checkpoint-dir",
        "{output_dir}",
    ];
    let undisturbed = sandbox.run(&arguments).expect(0);

    let running = sandbox.start(&arguments);
    let so_far = running.wait_for("checkpoint at step", 1);
    let pid = so_far.lines().find_map(|line| line.strip_prefix("[2] rank 2 pid ")).unwrap();
    kill(Pid::from_raw(pid.parse().unwrap()), Signal::SIGKILL).unwrap();
    let disturbed =
        running.finish().expect(0).says("rank 2 on node1 was killed by SIGKILL; restarting the job");
    assert!(disturbed.stdout.contains("resumed from step"));
    assert_eq!(weights(&disturbed), weights(&undisturbed));
}

#[test]
#[ignore = "needs PyTorch"]
fn an_exception_in_one_rank_is_the_cause_and_not_gloos_errors() {
    let sandbox = with_torch();
    sandbox.write(
        "raise.py",
        r#"
import torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
if dist.get_rank() == 2:
    raise ValueError("bad batch")
dist.all_reduce(torch.ones(1))
"#,
    );
    sandbox.run(&["run", "-j", "3", "raise.py"]).expect(1);
    let cause = &sandbox.status("last")["cause"];
    assert_eq!((cause["rank"].as_u64(), cause["message"].as_str()), (Some(2), Some("ValueError: bad batch")));
}

#[test]
#[ignore = "needs PyTorch"]
fn a_program_that_does_not_expect_a_launcher_is_told_of_the_plain_runtime() {
    let sandbox = with_torch();
    let script = "import os\nif 'RANK' in os.environ:\n    import torch\n    torch.distributed.init_process_group('nccl')";
    sandbox.write("train.py", script);
    sandbox
        .run(&["run", "-e", "CUDA_VISIBLE_DEVICES=", "train.py"])
        .expect(1)
        .says("under plain python, use `--runtime plain`");
    sandbox.run(&["run", "--runtime=plain", "train.py"]).expect(0);
    let nested = [
        "run",
        "-j2",
        "--preload=torch",
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--no-python",
        "true",
    ];
    sandbox.run(&nested).expect(0).says("has started a torchrun of its own");
}

#[test]
#[ignore = "needs PyTorch"]
fn a_loader_outlives_slurms_sigterm_and_ends_with_its_trainer() {
    let sandbox = with_torch();
    let script = r#"
import os, torch
batches = iter(torch.utils.data.DataLoader(range(99), num_workers=1))
next(batches)
loader = batches._workers[0]
os.system(f"kill {loader.pid}")
print(int(sum(next(batches) for _ in range(20))))
loader.terminate()
loader.join()
"#;
    sandbox.write("train.py", script);
    assert_eq!(sandbox.run(&["run", "-e", "SLURM_JOB_ID=1", "train.py"]).expect(0).stdout, "210\n");
}
