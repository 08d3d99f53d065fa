//! `runyard torchrun` on one host, and with `-b`. `differential` compares it with the real one.

use nix::sys::signal::Signal;

use crate::harness::{RUNYARD, Sandbox};
use crate::torch::with_torch;

const BOTH_STREAMS: &str = "echo out $LOCAL_RANK; echo err $LOCAL_RANK >&2";

fn torchrun(sandbox: &Sandbox, flags: &str, line: &str) -> crate::harness::Finished {
    let words =
        ["torchrun"].into_iter().chain(flags.split_whitespace()).chain(["--no-python", "sh", "-c", line]);
    sandbox.run(&Vec::from_iter(words))
}

#[test]
fn output_is_shown_and_filed_as_the_flags_say_and_the_record_has_it_all() {
    let sandbox = Sandbox::new();
    assert_eq!(
        torchrun(&sandbox, "--nproc_per_node=2", BOTH_STREAMS).expect(0).sorted_lines(),
        ["out 0", "out 1"]
    );

    let flags = "--nproc-per-node 3 --role w --log-dir logs --rdzv-id x -r 0:3 -t 1:1,2:3 --local-ranks-filter 0,1 \
        --duplicate-stdout-filters out";
    let finished = torchrun(&sandbox, flags, BOTH_STREAMS).expect(0).says("\nerr 1\n");
    assert_eq!(finished.stdout, "[w1]:out 1\n");
    assert_eq!(finished.stderr.matches("err ").count(), 1);
    let files = sandbox.shell("cd logs/x_*/attempt_0 && grep -r ''").finish().expect(0);
    let expected = [
        "0/stderr.log:err 0",
        "0/stdout.log:out 0",
        "1/stdout.log:out 1",
        "2/stderr.log:err 2",
        "2/stdout.log:out 2",
        "filtered_stdout.log:[w1]:out 1",
    ];
    assert_eq!(files.sorted_lines(), expected);
    assert_eq!(sandbox.run(&["logs", "last"]).expect(0).stdout.lines().count(), 3);
}

#[test]
fn pet_variables_are_defaults_and_the_sites_backend_is_not_used() {
    let mut sandbox = Sandbox::new();
    for (name, value) in [
        ("PET_NPROC_PER_NODE", "2"),
        ("PET_ROLE", "a"),
        ("PET_STANDALONE", "1"),
        ("RUNYARD_BACKEND", "slurm"),
    ] {
        sandbox.set(name, value);
    }
    assert_eq!(torchrun(&sandbox, "--role b", "echo $ROLE_NAME$RANK").expect(0).sorted_lines(), ["b0", "b1"]);
    sandbox.set("PET_STANDALONE", "yes");
    torchrun(&sandbox, "", "true").expect(2).says("PET_STANDALONE is `yes`");
}

#[test]
fn with_a_backend_one_command_starts_every_node() {
    let sandbox = Sandbox::new();
    let flags = "-b local --nnodes 2 --nproc-per-node 2 --rdzv-endpoint head:1 -e A=b --max-restarts 1";
    let finished =
        torchrun(&sandbox, flags, "[ $TORCHELASTIC_RESTART_COUNT = 1 ] && echo $GROUP_RANK $A").expect(0);
    let finished = finished.says("these have no effect: --rdzv-endpoint").says("restarting the job");
    assert_eq!(finished.sorted_lines(), ["[0] 0 b", "[1] 0 b", "[2] 1 b", "[3] 1 b"]);
}

#[test]
fn the_printed_job_file_runs_the_same() {
    let sandbox = Sandbox::new();
    sandbox.write("show.py", "import os, sys\nprint(sys.argv, *map(os.environ.get, ['ROLE_NAME', 'RANK']))");
    let words =
        ["--nproc-per-node=2", "--role=007", "show.py", "{run_id}", "it's $HOME", "", "r${local_rank}"];
    let direct = sandbox.run(&[&["torchrun", "-b", "local"], &words[..]].concat()).expect(0);
    assert_eq!(direct.sorted_lines()[1], r#"[1] ['show.py', '{run_id}', "it's $HOME", '', 'r1'] 007 1"#);
    sandbox.write(
        "job.yaml",
        &sandbox.run(&[&["torchrun", "--print-job"], &words[..]].concat()).expect(0).stdout,
    );
    assert_eq!(sandbox.run(&["run", "-f", "job.yaml"]).expect(0).sorted_lines(), direct.sorted_lines());
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name_before_anything_starts() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "");
    for (flags, said) in [
        ("--rdzv-backend etcd-v2", "--rdzv-backend=etcd-v2 is not supported\n  help: use c10d"),
        ("--logs-specs mine", "--logs-specs=mine is a Python class"),
        ("--nproc-per-node xpu", "--nproc-per-node=xpu"),
        ("--nproc-per-node 0", "--nproc-per-node cannot be `0`"),
        ("--nnodes 4:2", "write 2:4"),
        ("--nnodes 2 --standalone", "with --standalone, the other 1 node(s) could not find this one"),
        ("--nnodes 2 --node-rank 2", "--node-rank=2 is past the last of 2"),
        ("--nnodes 2 --node-rank 1 -b local", "with -b, one command starts every node"),
        ("--nnodes 2 --rdzv-endpoint a:b", "`a:b` is not an endpoint"),
        ("--nnodes 2 -d", "cannot detach"),
        ("--rdzv-conf store_type=file", "--rdzv-conf cannot have `store_type=file`"),
        ("--rdzv-conf join_timeuot=1", "did you mean `join_timeout`?"),
        ("--tee 4", "--tee cannot be `4`"),
        ("--log-dir file/logs", "cannot make file/logs"),
        ("--signals-to-handle SIGKILL", "cannot have SIGKILL"),
        ("--numa-binding near", "use node, socket, exclusive or core-complex"),
        ("--nproc-per-nod3 2", "did you mean `nproc-per-node`?"),
    ] {
        torchrun(&sandbox, flags, "true").expect(2).says(said);
    }
    sandbox.run(&["torchrun", "--nnodes=2", "missing.py"]).expect(2).says("there is no program `missing.py`");
    assert!(sandbox.has_no_runs());
    torchrun(&sandbox, "--monitor-interval 5", "true").expect(0).says("--monitor-interval has no effect");
}

#[test]
fn a_link_acts_as_the_tool_that_it_is_named_after() {
    let sandbox = Sandbox::new();
    std::os::unix::fs::symlink(RUNYARD, sandbox.dir.join("torchx")).unwrap();
    let script =
        r#"cp "$RUNYARD" torchrun; ./torchrun --no-python echo one; ./torchx run -s local_cwd utils.echo"#;
    let finished = sandbox.shell(script).finish().expect(0).says("echo/0 hello world");
    assert!(finished.stdout.starts_with("one\nlocal_cwd://torchx/echo-"), "{}", finished.stdout);
}

#[test]
fn a_listed_user_signal_reaches_the_workers() {
    let sandbox = Sandbox::new();
    let line =
        "[ $RUNYARD_ATTEMPT = 1 ] && exit; trap 'echo saved; exit' USR1; echo ready; sleep 1000 & wait";
    let running =
        sandbox.start(&["torchrun", "--signals-to-handle=SIGTERM,SIGUSR1", "--no-python", "sh", "-c", line]);
    running.wait_for("ready", 1);
    running.signal(Signal::SIGUSR1);
    assert_eq!(running.finish().expect(0).stdout, "ready\nsaved\n");
}

#[test]
fn a_virtual_local_rank_sees_only_its_own_gpu() {
    let mut sandbox = Sandbox::new();
    sandbox.set("CUDA_VISIBLE_DEVICES", "5, 3");
    let line = "echo $RANK $LOCAL_RANK $CUDA_VISIBLE_DEVICES";
    assert_eq!(
        torchrun(&sandbox, "--virtual-local-rank --nproc-per-node gpu", line).expect(0).sorted_lines(),
        ["0 0 5", "1 0 3"]
    );
    torchrun(&sandbox, "--virtual-local-rank --nproc-per-node 3", line)
        .expect(1)
        .says("local rank 2 has no GPU");
}

#[test]
fn exclusive_binding_gives_workers_cpus_of_their_own_or_says_why_not() {
    let sandbox = Sandbox::new();
    sandbox.write("cpus.py", "import os\nprint(*os.sched_getaffinity(0), sep='\\n')");
    for warm in [&[][..], &["--preload", "json"]] {
        let arguments = [&["run", "-j", "2", "--numa-binding", "exclusive"], warm, &["cpus.py"]].concat();
        let finished = sandbox.run(&arguments).expect(0);
        let cpus = Vec::from_iter(finished.stdout.lines().map(|line| line.split(' ').next_back()));
        let are_distinct = std::collections::HashSet::<&Option<&str>>::from_iter(&cpus).len() == cpus.len();
        assert_eq!(
            are_distinct,
            !finished.stderr.contains("are not bound to CPUs"),
            "{cpus:?} {}",
            finished.stderr
        );
    }
    let one_cpu =
        r#"taskset -c "$(python3 cpus.py | head -1)" "$RUNYARD" run -j 2 --numa-binding exclusive true"#;
    sandbox.shell(one_cpu).finish().expect(0).says("has 1 core(s) for 2 workers");
}

#[test]
#[ignore = "needs PyTorch"]
fn the_error_file_of_record_gives_the_cause_whatever_is_printed_later() {
    let sandbox = with_torch();
    let script = r#"
import sys
from torch.distributed.elastic.multiprocessing.errors import record
try:
    record(lambda: {}["tokens"])()
except KeyError:
    sys.exit("cleaning up")
"#;
    sandbox.write("recorded.py", script);
    sandbox.run(&["torchrun", "recorded.py"]).expect(1);
    let cause = sandbox.run(&["why", "last", "--json"]).expect(0).json()["cause"].take();
    assert_eq!(cause["message"], "KeyError: 'tokens'");
}

#[test]
fn a_link_uses_the_python_beside_it_and_two_dashes_after_the_script_are_dropped() {
    let sandbox = Sandbox::new();
    sandbox.write("main.py", "import sys; print(sys.prefix.endswith('/env'), *sys.argv[1:])");
    let line = r#"python3 -m venv --without-pip env && ln -s "$RUNYARD" env/bin/torchrun && env/bin/torchrun main.py -- --r=1 --"#;
    assert_eq!(sandbox.shell(line).finish().expect(0).stdout, "True --r=1 --\n");
}

#[test]
fn under_srun_slurms_variables_describe_each_worker() {
    let line = r#"SLURM_PROCID=7 SLURM_NTASKS=9 "$RUNYARD" torchrun --nproc-per-node 2 --no-python sh -c 'echo $SLURM_PROCID $SLURM_LOCALID $SLURM_NTASKS'"#;
    assert_eq!(Sandbox::new().shell(line).finish().expect(0).sorted_lines(), ["0 0 2", "1 1 2"]);
}

#[test]
fn the_workers_of_one_node_share_stdin_in_each_attempt() {
    for restarts in [0, 1] {
        let script = format!("[ $RANK = 0 ] || {{ cat; [ $RUNYARD_ATTEMPT = {restarts} ]; }}");
        let line = format!(
            r#"echo typed | "$RUNYARD" torchrun --nproc-per-node 2 --max-restarts {restarts} --no-python sh -c '{script}'"#
        );
        assert_eq!(Sandbox::new().shell(&line).finish().expect(0).stdout, "typed\n".repeat(restarts + 1));
    }
}
