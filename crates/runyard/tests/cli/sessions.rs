//! `exec`, `attach` and `forward`.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};

use nix::sys::signal::Signal;

use crate::conformance::Target;
use crate::harness::{Running, Sandbox, eventually, processes_with};
use crate::terminal::converse;

/// The last rank stops at a breakpoint, and then answers a connection with the reverse of all that it has brought.
const WORKER: &str = r#"
import os, socket, time
if os.environ["RANK"] == "3":
    answer = 41
    breakpoint()
    server = socket.create_server(("127.0.0.1", 0))
    print("answer", answer, "port", server.getsockname()[1], "!")
    while True:
        with server.accept()[0] as peer:
            peer.sendall(peer.makefile("rb").read()[::-1])
time.sleep(1000)
"#;

pub fn local_port(forward: &Running) -> u16 {
    forward.wait_for("leads to", 1).split([':', ' ']).nth(2).unwrap().parse().unwrap()
}

fn reach_a_worker(target: &Target) {
    let sandbox = &target.sandbox;
    sandbox.write("worker.py", WORKER);
    let id =
        target.start(&["-d", "-j", "2x2", "--setup", "export FROM_SETUP=yes", "worker.py"]).finish().id();
    for rank in ["0", "3"] {
        let script =
            "echo $RANK $FROM_SETUP ${RUNYARD_PROBE-none} $(ls worker.py) $(cat); echo said >&2; exit 7";
        let line = format!("echo typed | $RUNYARD exec {id} --rank {rank} -- sh -c '{script}'");
        let ran = sandbox.shell(&line).finish().expect(7).says("said\n");
        assert_eq!(ran.stdout, format!("{rank} yes none worker.py typed\n"));
    }

    sandbox.wait_for_log(&id, "(Pdb)", 1);
    sandbox.run(&["logs", &id]).says(&format!("runyard attach {id} --rank 3"));
    let attach = |typed: &str| {
        sandbox.shell(&format!("echo '{typed}' | $RUNYARD attach {id} --rank 3")).finish().expect(0)
    };
    attach("answer += 1").prints("worker.py(");
    attach("continue");
    let logs = sandbox.wait_for_log(&id, " !", 1);
    let port = logs.split("answer 42 port ").nth(1).expect(&logs).split(' ').next().unwrap();

    let forward = sandbox.start(&["forward", &id, &format!("0:{port}"), "--rank", "3"]);
    let mut stream = TcpStream::connect(("127.0.0.1", local_port(&forward))).unwrap();
    let (sent, mut received) =
        (Vec::from_iter((0..300_000_u32).map(|number| (number % 251) as u8)), Vec::new());
    stream.write_all(&sent).and_then(|()| stream.shutdown(Shutdown::Write)).unwrap();
    stream.read_to_end(&mut received).unwrap();
    assert!(received.iter().eq(sent.iter().rev()), "{} bytes came back", received.len());

    sandbox.run(&["cancel", &id]).expect(0);
    forward.finish().expect(0).says("is cancelled");
    sandbox.run(&["exec", &id, "true"]).expect(2).says("is cancelled, so it has no workers");
}

#[test]
fn a_worker_is_reached_locally() {
    let (sandbox, leftovers) = (Sandbox::new(), |_: &_| String::new());
    reach_a_worker(&Target {
        sandbox,
        flags: Vec::new(),
        separate_hosts: false,
        takes_snapshot: false,
        leftovers,
    });
}

#[test]
#[ignore = "needs Docker"]
fn a_worker_is_reached_in_docker() {
    reach_a_worker(&crate::docker::target());
}

/// This machine has no route to the nodes, as behind a firewall.
#[test]
#[ignore = "needs Slurm"]
fn a_worker_is_reached_on_slurm() {
    reach_a_worker(&crate::slurm::target());
}

#[test]
#[ignore = "needs Kubernetes"]
fn a_worker_is_reached_on_kubernetes() {
    reach_a_worker(&crate::kubernetes::target());
}

#[test]
fn a_shell_has_a_terminal_and_outlives_a_restart() {
    let sandbox = Sandbox::new();
    sandbox.write("work.sh", "#!/bin/sh\necho $$ >pid; echo started; exec sleep 1000");
    let id = sandbox.run(&["run", "-d", "--restarts", "1", "./work.sh"]).id();
    sandbox.wait_for_log(&id, "started", 1);
    converse(
        &sandbox,
        &[
            ["stty rows 31 cols 97; $RUNYARD exec last -- env PS1=in$((6 * 7)) sh\n", "in42"],
            ["stty size\n", "31 97"],
            ["sh -c 'echo $((7 * 7)); exec sleep 1000'\n", "49"],
            ["\x03", "in42"],
            [
                "kill -9 $(cat pid); until [ $($RUNYARD logs last | grep -c started) = 2 ]; do sleep 0.1; done; echo $((8 * 8))\n",
                "64",
            ],
            ["exit 5\n", "$ "],
            ["echo status $?\n", "status 5"],
        ],
    );
    sandbox.run(&["cancel", &id]).expect(0);
}

#[test]
fn a_command_ends_with_its_client_and_what_it_leaves_with_the_run() {
    let sandbox = Sandbox::new();
    let id = sandbox.run(&["run", "-d", "sleep", "1000"]).id();
    sandbox.run(&["exec", &id, "--rank", "1", "true"]).expect(2).says("has no rank 1");
    sandbox.run(&["exec", &id, "no-such-program"]).expect(127);
    assert_eq!(sandbox.shell("yes | $RUNYARD exec last head -n 1").finish().expect(0).stdout, "y\n");

    let (held, left) = (format!("HELD={id}"), format!("LEFT={id}"));
    let running = sandbox.start(&["exec", &id, "env", &held, "sh", "-c", "echo ready; exec sleep 1000"]);
    running.wait_for("ready", 1);
    running.signal(Signal::SIGKILL);
    eventually("the command to end", || processes_with(&held).is_empty().then_some(()));

    sandbox.run(&["exec", &id, "env", &left, "sh", "-c", "sleep 1000 &"]).expect(0);
    assert_eq!(processes_with(&left).len(), 1);
    sandbox.run(&["cancel", &id]).expect(0);
    eventually("what it left to end", || processes_with(&left).is_empty().then_some(()));
}

#[test]
fn each_forked_worker_has_a_stdin_of_its_own_that_is_empty_until_attached() {
    let sandbox = Sandbox::new();
    let script = "import os, sys\nprint(repr(sys.stdin.read()), os.fstat(0).st_ino)";
    sandbox.write("read.py", script);
    let ran = sandbox.run(&["run", "-j", "2", "--no-stdin", "--preload", "json", "read.py"]).expect(0);
    let pipes = Vec::from_iter(ran.sorted_lines().into_iter().map(|line| line.split_once("'' ").unwrap().1));
    assert_ne!(pipes[0], pipes[1]);
}

#[test]
#[ignore = "needs root"]
fn a_forwarded_port_turns_other_users_away() {
    let sandbox = Sandbox::new();
    let id = sandbox.run(&["run", "-d", "sleep", "1000"]).id();
    let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let forward = sandbox.start(&["forward", &id, &server.local_addr().unwrap().port().to_string()]);
    let port = local_port(&forward);
    let connect = format!("exec 3<>/dev/tcp/127.0.0.1/{port}; cat <&3");
    sandbox.shell(&format!("setpriv --reuid 65534 bash -c '{connect}'")).finish().expect(0);
    forward.wait_for("turned away", 1);
    server.set_nonblocking(true).unwrap();
    server.accept().unwrap_err();
    sandbox.run(&["cancel", &id]).expect(0);
}
