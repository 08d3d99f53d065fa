//! `runyard torchrun` as a command on each host, which find each other at an endpoint.

use std::net::TcpListener;
use std::sync::atomic::{AtomicU16, Ordering};

use nix::sys::signal::Signal;

use crate::harness::{Running, Sandbox, eventually, processes_with, require};
use crate::torch::with_torch;

const SECRET: &str = "sixteen characters or more";
/// Says which attempt it is in and how large that is, and ends once the file `go` is there.
const PATIENT: &str = "echo world of $WORLD_SIZE; until [ -e go ]; do sleep 0.05; done";

/// Below the range from which the system and the agents pick theirs.
pub fn free_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    let next = || 10_000 + (std::process::id() % 90) as u16 * 100 + NEXT.fetch_add(1, Ordering::Relaxed);
    std::iter::repeat_with(next).find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}

/// Hosts that share no folder.
fn hosts<const N: usize>() -> [Sandbox; N] {
    [(); N].map(|()| {
        let mut sandbox = Sandbox::new();
        sandbox.set("RUNYARD_SECRET", SECRET);
        sandbox
    })
}

fn start(sandbox: &Sandbox, port: u16, flags: &str, line: &str) -> Running {
    let endpoint = format!("--rdzv-endpoint=localhost:{port}");
    let words = ["torchrun", &endpoint].into_iter().chain(flags.split_whitespace()).chain([
        "--no-python",
        "sh",
        "-c",
        line,
    ]);
    sandbox.start(&Vec::from_iter(words))
}

#[test]
fn each_host_runs_its_own_command_and_shows_its_own_workers() {
    let ([first, second], port) = (hosts(), free_port());
    second.write("here", "theirs");
    let line =
        "echo $RANK/$WORLD_SIZE $LOCAL_RANK $(cat here) $MASTER_ADDR ${RUNYARD_SECRET-unset}; seq 20000 >&2";
    let joiner = start(&second, port, "--nnodes 2 --node-rank 1 --nproc-per-node 2 --tee 1", line);
    let host = start(&first, port, "--nnodes 2 --local-addr 127.0.0.9", "echo $RANK/$WORLD_SIZE");
    let (host, joiner) = (host.finish().expect(0), joiner.finish().expect(0).says("succeeded"));
    assert_eq!(host.stdout, "0/3\n");
    assert!(!host.stderr.contains("20000"));
    assert_eq!(
        joiner.sorted_lines(),
        ["[default0]:1/3 0 theirs 127.0.0.9 unset", "[default1]:2/3 1 theirs 127.0.0.9 unset"]
    );
    assert_eq!(first.run(&["logs", "last", "--rank", "2", "--raw"]).expect(0).stderr.lines().count(), 20_000);
    first.run(&["resume", "last"]).expect(2).says("run those commands again");
    assert!(second.has_no_runs());
}

#[test]
fn a_failure_on_one_host_restarts_all_and_every_host_tells_the_cause() {
    let (sandbox, port) = (Sandbox::new(), free_port());
    let line = "[ $RANK = 2 ] && { echo bad shard >&2; exit 7; }; exec sleep 1000";
    let all =
        [(); 3].map(|()| start(&sandbox, port, "--nnodes 3 --rdzv-backend c10d --max-restarts 1", line));
    for command in all {
        command.finish().expect(7).says("restart 1 of 1").says("exited with status 7: bad shard");
    }
    assert_eq!(sandbox.run(&["list", "--json"]).json().as_array().unwrap().len(), 1);
}

#[test]
fn an_elastic_run_grows_when_a_host_comes_and_shrinks_when_it_goes() {
    let (sandbox, port) = (Sandbox::new(), free_port());
    let join = || start(&sandbox, port, "--nnodes 1:2 --rdzv-backend c10d", PATIENT);
    let host = join();
    host.wait_for("world of 1", 1);
    let joiner = join();
    joiner.wait_for("world of 2", 1);
    let surplus = join();
    surplus.wait_for("the run has all its 2 nodes", 1);
    joiner.signal(Signal::SIGTERM);
    joiner.finish().expect(130).says("which goes on");
    surplus.wait_for("world of 2", 1);
    let alone_before = host.wait_for("world of 2", 2).matches("world of 1").count();
    surplus.signal(Signal::SIGKILL);
    host.wait_for("world of 1", alone_before + 1);
    sandbox.write("go", "");
    host.finish().expect(0);
}

#[test]
fn no_worker_outlives_a_killed_command_on_any_host() {
    for victim in [0, 1] {
        let (sandbox, port) = (Sandbox::new(), free_port());
        let mut commands = Vec::from(
            [0, 1].map(|rank| start(&sandbox, port, &format!("--nnodes 2 --node-rank {rank}"), PATIENT)),
        );
        commands.iter().for_each(|command| drop(command.wait_for("world of 2", 1)));
        commands.remove(victim).signal(Signal::SIGKILL);
        commands.remove(0).finish().expect(130);
        let mark = format!("RUNYARD_RUN_ID={}", sandbox.status("last")["id"].as_str().unwrap());
        eventually("the workers to end", || processes_with(&mark).is_empty().then_some(()));
    }
}

#[test]
fn hosts_that_disagree_are_told_how_and_the_run_waits_on() {
    let ([first, second], stranger, port) = (hosts(), Sandbox::new(), free_port());
    let host = start(&first, port, "--nnodes 2 --rdzv-id a", "true");
    let joiner =
        |sandbox, flags: &str| start(sandbox, port, &format!("--node-rank 1 {flags}"), "true").finish();
    joiner(&stranger, "--nnodes 2 --rdzv-id a")
        .expect(2)
        .says("has another secret")
        .says("set RUNYARD_SECRET");
    joiner(&second, "--nnodes 3 --rdzv-id a")
        .expect(2)
        .says("has --nnodes=3, and the command at the endpoint has --nnodes=2");
    start(&second, port, "--nnodes 2", "true").finish().expect(2).says("give every host another port");
    joiner(&second, "--nnodes 2 --rdzv-id a").expect(0);
    host.finish().expect(0).says("was turned away");
}

#[test]
fn a_host_that_never_comes_is_named() {
    let sandbox = Sandbox::new();
    let alone = |rank| {
        start(&sandbox, free_port(), &format!("--nnodes 2 --node-rank {rank} --rdzv-conf timeout=1"), "true")
    };
    let (host, joiner) = (alone(0), alone(1));
    host.finish().expect(125).says("1 of 2 nodes did not join within 1s: node 1");
    joiner.finish().expect(125).says("has not answered in 1s: Connection refused");
}

#[test]
#[ignore = "needs PyTorch and Slurm"]
fn in_a_users_own_sbatch_script_torch_reduces_across_hosts() {
    require("RUNYARD_TEST_SLURM");
    let sandbox = with_torch();
    sandbox.copy_example("runtimes/torch_sum.py");
    let flags = format!(
        "--nnodes 2 --rdzv-backend c10d --rdzv-id $SLURM_JOB_ID --rdzv-endpoint node2:{}",
        free_port()
    );
    let twice = format!(
        "#!/bin/sh -e\nsrun \"$RUNYARD\" torchrun {flags} torch_sum.py\n\
         srun \"$RUNYARD\" torchrun {flags} --no-python sh -c 'echo rank $RANK is on $(hostname)'\n"
    );
    sandbox.write("job.sh", &twice);
    let line = "sbatch --wait --nodes=2 --nodelist=node1,node2 --output=out job.sh; status=$?; cat out; exit $status";
    let printed = sandbox.shell(line).finish().expect(0).stdout;
    assert_eq!(printed.matches("succeeded").count(), 4, "{printed}");
    assert!(printed.contains("rank 0 is on node1") && printed.contains("rank 1 is on node2"), "{printed}");
}
