//! Real frameworks under their runtimes, on this machine and across Slurm's hosts.

use std::path::Path;

use itertools::Itertools;

use crate::harness::{Finished, Sandbox, eventually, processes_with, repository, require};

/// A Python with jax, xgboost and mpi4py, that has Open MPI 5 beside it.
const FRAMEWORKS: &str = "RUNYARD_TEST_FRAMEWORKS_PYTHON";
/// The same with Open MPI 4, whose daemons and settings have other names.
const OLD_MPI: &str = "RUNYARD_TEST_OLD_MPI_PYTHON";
const TORCH: &str = "RUNYARD_TEST_TORCH_PYTHON";

fn with_python(variable: &str) -> Sandbox {
    let (python, mut sandbox) = (require(variable), Sandbox::new());
    sandbox.set(
        "PATH",
        &format!("{}:{}", Path::new(&python).parent().unwrap().display(), std::env::var("PATH").unwrap()),
    );
    sandbox
}

fn on_slurm(variable: &str) -> Sandbox {
    require("RUNYARD_TEST_SLURM");
    let mut sandbox = with_python(variable);
    sandbox.set("RUNYARD_BACKEND", "slurm");
    sandbox
}

/// Runs an example on two nodes of two. `line` has the flags and the command.
fn sum(sandbox: &Sandbox, line: &str) -> Finished {
    let example = line.split(' ').find(|word| word.ends_with(".py")).unwrap();
    std::fs::copy(repository().join("examples/runtimes").join(example), sandbox.dir.join(example)).unwrap();
    let finished =
        sandbox.run(&Vec::from_iter(["run", "-j", "2x2"].into_iter().chain(line.split(' ')))).expect(0);
    for rank in 0..4 {
        assert!(finished.stdout.contains(&format!("rank {rank} of 4 has the sum 6")), "{}", finished.stdout);
    }
    finished
}

/// The framework's ranks are the workers, and have runyard's numbers.
fn sum_by_workers(sandbox: &Sandbox, line: &str) -> Finished {
    let finished = sum(sandbox, line);
    assert!(
        (0..4).all(|rank| finished.stdout.contains(&format!("[{rank}] rank {rank} of"))),
        "{}",
        finished.stdout
    );
    finished
}

#[test]
fn plain_workers_share_out_their_work() {
    let sandbox = Sandbox::new();
    std::fs::copy(repository().join("examples/runtimes/plain_shards.py"), sandbox.dir.join("a.py")).unwrap();
    let output = sandbox.run(&["run", "-j", "2x2", "--runtime", "plain", "a.py", "4"]).expect(0).stdout;
    assert_eq!(
        output.lines().map(|line| line.rsplit(' ').next().unwrap().parse::<u32>().unwrap()).sum::<u32>(),
        499_500
    );
}

#[test]
#[ignore = "needs Slurm"]
fn a_worker_has_the_variables_that_srun_gives_a_task() {
    require("RUNYARD_TEST_SLURM");
    let sandbox = Sandbox::new();
    let names = "PROCID LOCALID NODEID GTIDS NTASKS NPROCS NTASKS_PER_NODE TASKS_PER_NODE STEP_NUM_TASKS \
                 STEP_TASKS_PER_NODE NNODES JOB_NUM_NODES STEP_NUM_NODES CPUS_PER_TASK";
    let values = Vec::from_iter(names.split(' ').map(|name| format!("$SLURM_{name}"))).join(" ");
    let own = "scontrol show hostnames $SLURM_STEP_NODELIST | grep -nx $SLURMD_NODENAME | cut -d: -f1";
    let show = format!("echo {values} $({own})");
    let under_srun = |tasks: &str, cpus: &str| {
        let flags = ["-N2", "--ntasks-per-node", tasks, "-c", cpus, "sh", "-c", &show];
        Vec::from_iter(crate::slurm::slurm("srun", &flags).lines().map(String::from).sorted())
    };
    for (flags, expected) in [
        (["--runtime", "plain", "--spares", "1"], under_srun("2", "1")),
        (["--runtime", "torchrun", "--spares", "0"], under_srun("1", "2")),
    ] {
        let run =
            [&["run", "-b", "slurm", "-j", "2x2", "--cpus", "2"], &flags[..], &["sh", "-c", &show]].concat();
        let finished = sandbox.run(&run).expect(0);
        assert_eq!(Vec::from_iter(finished.stdout.lines().map(|line| &line[4..]).sorted()), expected);
    }
}

#[test]
#[ignore = "needs Slurm"]
fn a_task_is_told_of_no_other_node() {
    require("RUNYARD_TEST_SLURM");
    let show =
        r#"echo $SLURM_PROCID $SLURM_NTASKS $SLURM_NNODES; [ "$SLURM_STEP_NODELIST" = "$SLURMD_NODENAME" ]"#;
    let map = ["map", "-b", "slurm", "-j", "2x1", "--range", "1-4", "sh", "-c", show];
    assert_eq!(Sandbox::new().run(&map).expect(0).stdout.matches("0 1 1\n").count(), 4);
}

#[test]
#[ignore = "needs ML frameworks and Slurm"]
fn torchrun_starts_its_own_processes_across_hosts() {
    let sandbox = on_slurm(TORCH);
    sum(&sandbox, "--runtime torchrun torchrun torch_sum.py");
}

#[test]
#[ignore = "needs ML frameworks and Slurm"]
fn accelerate_runs_across_hosts() {
    let sandbox = on_slurm(TORCH);
    sum_by_workers(&sandbox, "accelerate_sum.py");
}

#[test]
#[ignore = "needs ML frameworks and Slurm"]
fn lightning_does_not_take_slurms_tasks_for_its_ranks() {
    let sandbox = on_slurm(TORCH);
    sum_by_workers(&sandbox, "lightning_sum.py --nodes 2 --devices 2");
    // Which of the launchers it asks first has changed between its versions, so Slurm must give the same answers.
    let ask = "from lightning.fabric.plugins.environments import SLURMEnvironment as S; s = S(); import os; \
               print(s.global_rank(), s.local_rank(), s.world_size(), s.main_port == int(os.environ['MASTER_PORT']))";
    let answers = sandbox.run(&["run", "-j", "2", "python3", "-c", ask]).expect(0);
    assert_eq!(answers.sorted_lines(), ["[0] 0 0 2 True", "[1] 1 1 2 True"]);
}

#[test]
#[ignore = "needs ML frameworks and Slurm"]
fn jax_needs_no_arguments_across_hosts() {
    let sandbox = on_slurm(FRAMEWORKS);
    sum_by_workers(&sandbox, "--runtime jax jax_sum.py");
}

#[test]
#[ignore = "needs ML frameworks and Slurm"]
fn xgboost_gets_its_tracker_across_hosts() {
    let sandbox = on_slurm(FRAMEWORKS);
    let output = sum_by_workers(&sandbox, "--runtime xgboost xgboost_sum.py").stderr;
    assert!(output.contains("[2]\ttrain-logloss"), "{output}");
}

#[test]
#[ignore = "needs ML frameworks and Slurm"]
fn mpi_runs_across_hosts_with_no_ssh() {
    for variable in [FRAMEWORKS, OLD_MPI] {
        let sandbox = on_slurm(variable);
        sum_by_workers(&sandbox, "--runtime mpi mpi_sum.py");
        sum(&sandbox, "--runtime mpirun mpirun python3 mpi_sum.py");
        // Open MPI 5 may wait for ever for ranks that exit at once, over ssh too.
        let twice =
            "set -- sh -c 'hostname; sleep 1'; mpirun \"$@\" && mpirun --hostfile $RUNYARD_HOSTFILE \"$@\"";
        let hosts = sandbox.run(&["run", "-j", "3x2", "--runtime", "mpirun", "sh", "-c", twice]).expect(0);
        assert_eq!(Vec::from_iter(hosts.sorted_lines().chunk_by(|a, b| a == b).map(<[_]>::len)), [4, 4, 4]);
    }
}

#[test]
#[ignore = "needs Docker and ML frameworks"]
fn mpi_runs_in_containers_whatever_the_users_shell() {
    for variable in [FRAMEWORKS, OLD_MPI] {
        require("RUNYARD_TEST_DOCKER");
        let python = require(variable);
        let prefix = python.strip_suffix("/bin/python").unwrap();
        let container = format!(
            "-b docker --image localhost/runyard-base:test --mount passwd:/etc/passwd:ro --mount {prefix}:{prefix}:ro \
             -e PATH={prefix}/bin:/usr/bin:/bin"
        );
        let sandbox = Sandbox::new();
        sandbox.write("passwd", &format!("me:x:{}:0::/tmp:/bin/tcsh\n", nix::unistd::getuid()));
        let finished =
            sum(&sandbox, &format!("{container} --runtime mpirun {prefix}/bin/mpirun python3 mpi_sum.py"));
        assert!(!finished.stderr.contains("] runyard:"), "{}", finished.stderr);
        sum_by_workers(&sandbox, &format!("{container} --runtime mpi mpi_sum.py"));
    }
}

const FAILING_RANK: &str = r#"
import ctypes, os, sys
from mpi4py import MPI
world = MPI.COMM_WORLD
world.barrier()
if world.rank == 2 and os.environ["RUNYARD_ATTEMPT"] == "0":
    if sys.argv[1] == "abort":
        world.Abort(7)
    ctypes.CDLL(None)._exit(int(sys.argv[1]))
print("sum", world.allreduce(world.rank))
"#;

#[test]
#[ignore = "needs ML frameworks and Slurm"]
fn a_failed_mpi_rank_is_the_cause_and_the_gang_restarts() {
    for variable in [FRAMEWORKS, OLD_MPI] {
        let sandbox = on_slurm(variable);
        sandbox.write("fail.py", FAILING_RANK);
        let run = |flags: &[&str]| sandbox.run(&[&["run", "-j", "2x2", "--runtime", "mpi"], flags].concat());
        run(&["fail.py", "abort"]).expect(7);
        assert_eq!(sandbox.status("last")["cause"]["rank"], 2);
        let restarted = run(&["--restarts", "1", "fail.py", "3"]).expect(0).says("rank 2 on");
        assert_eq!(restarted.stdout.matches("sum 6").count(), 4);
    }
}

#[test]
#[ignore = "needs ML frameworks"]
fn mpi_ranks_that_are_killed_leave_nothing_in_shared_memory() {
    let program = "import os\nfrom mpi4py import MPI\nMPI.COMM_WORLD.barrier()\n\
        print(open('/proc/self/maps').read())\nMPI.COMM_WORLD.barrier()\nos.kill(os.getpid(), 9)";
    for variable in [FRAMEWORKS, OLD_MPI] {
        let sandbox = with_python(variable);
        sandbox.write("die.py", program);
        let maps = sandbox.run(&["run", "-j", "1x2", "--runtime", "mpi", "die.py"]).expect(137).stdout;
        let is_segment = |word: &&str| word.starts_with("/dev/shm/") && word.contains("_segment.");
        let segments = Vec::from_iter(maps.split_whitespace().filter(is_segment));
        assert!(!segments.is_empty() && !segments.iter().any(|it| Path::new(it).exists()), "{segments:?}");
    }
}

#[test]
#[ignore = "needs ML frameworks"]
fn an_mpi_rank_that_leaves_without_a_word_hangs_nobody_and_nothing_is_left() {
    let sandbox = with_python(FRAMEWORKS);
    sandbox.write("fail.py", FAILING_RANK);
    let finished = sandbox.run(&["run", "-j", "2x2", "--runtime", "mpi", "fail.py", "0"]);
    assert_ne!(finished.code, Some(0));
    finished.says("finalize");
    let id = sandbox.status("last")["id"].as_str().unwrap().to_owned();
    eventually("the daemons to be gone", || processes_with(&id).is_empty().then_some(()));
}
