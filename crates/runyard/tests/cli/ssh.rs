//! The `ssh` plugin, against the sshd on the Slurm testbed's nodes.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use crate::conformance::{Target, suite};
use crate::harness::{Running, Sandbox, eventually, processes_with, repository, require};

fn sandbox() -> Sandbox {
    let mut sandbox = Sandbox::new();
    sandbox.set(
        "PATH",
        &format!("{}:{}", repository().join("plugins").display(), std::env::var("PATH").unwrap()),
    );
    sandbox
}

/// The hosts share this machine's processes.
fn agents(status: &Value) -> Vec<i32> {
    processes_with(&format!("--record\0{}", status["dir"].as_str().unwrap()))
}

fn target() -> Target {
    let (config, hosts) = (require("RUNYARD_TEST_SSH_CONFIG"), require("RUNYARD_TEST_SSH_HOSTS"));
    Target {
        sandbox: sandbox(),
        flags: ["-b", "ssh", "-o", &format!("config={config}"), "-o", &format!("hosts={hosts}")]
            .map(String::from)
            .into(),
        separate_hosts: true,
        takes_snapshot: true,
        leftovers: |status| agents(status).iter().map(|pid| format!("{pid} ")).collect(),
    }
}

suite!(target, ignore = "needs ssh hosts");

fn expect_no_trace(sandbox: &Sandbox) {
    assert!(sandbox.has_no_runs());
    assert_eq!(processes_with(&format!("--record\0{}", sandbox.home.display())), [0; 0]);
}

/// The test's hosts, with the second replaced.
fn hosts_with_second(name: &str) -> String {
    format!("hosts={},{name}", std::env::var("RUNYARD_TEST_SSH_HOSTS").unwrap().split(',').next().unwrap())
}

#[test]
#[ignore = "needs ssh hosts"]
fn the_submitters_variables_arrive_and_are_in_no_command_line() {
    let mut target = target();
    let value = format!("it's {}\n$(x) `y` \\ é", std::process::id());
    target.sandbox.set("INHERITED", &value);
    target.sandbox.set("DISPLAY", ":7");
    let running = target.start(&["sh", "-c", r#"echo "$INHERITED ${DISPLAY-unset}"; exec sleep 1000"#]);
    assert_eq!(running.wait_for("unset\n", 1), format!("{value} unset\n"));
    for pid in processes_with(&value) {
        let line = std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        assert!(!String::from_utf8_lossy(&line).contains("$(x)"), "{pid}");
    }
    running.signal(Signal::SIGQUIT);
    running.finish().expect(130);
    target.expect_nothing_left();
}

#[test]
#[ignore = "needs ssh hosts"]
fn an_unreachable_host_leaves_nothing_on_the_others() {
    let mut target = target();
    let hosts = hosts_with_second("ssh://127.0.0.1:1");
    let reachable = std::mem::replace(&mut target.flags[5], hosts.clone());
    target
        .start(&["-j", "2x1", "true"])
        .finish()
        .expect(125)
        .says("cannot reach ssh://127.0.0.1:1")
        .says("refused");
    expect_no_trace(&target.sandbox);
    let doctor = |hosts: &str| target.sandbox.run(&["doctor", "ssh", "-o", &target.flags[3], "-o", hosts]);
    assert!(doctor(&hosts).expect(1).stdout.contains("work with no prompt"));
    assert!(doctor(&reachable).expect(0).stdout.contains("host(s) answer"));
}

#[test]
#[ignore = "needs ssh hosts"]
fn an_unshared_folder_is_refused() {
    let target = target();
    let script = r#"mkdir "$RUNYARD_HOME" && mount -t tmpfs private "$RUNYARD_HOME" && exec "$RUNYARD" "$@""#;
    let mut command = target.sandbox.program("unshare");
    command.args(["-m", "sh", "-c", script, "sh"]).args(target.arguments(&["true"]));
    Running::start(&mut command).finish().expect(125).says("cannot see or write to").says("all hosts share");
    expect_no_trace(&target.sandbox);
}

#[test]
#[ignore = "needs ssh hosts"]
fn another_cpu_architecture_is_refused() {
    let target = target();
    // The header of a static program for RISC-V.
    let mut header = [0; 64];
    header[..7].copy_from_slice(b"\x7fELF\x02\x01\x01");
    header[18] = 243;
    std::fs::write(target.sandbox.dir.join("foreign"), header).unwrap();
    target
        .start(&["-o", "agent=foreign", "true"])
        .finish()
        .expect(125)
        .says("built for riscv64")
        .says("-o agent=PATH");
    expect_no_trace(&target.sandbox);
}

#[test]
#[ignore = "needs ssh hosts"]
fn an_agents_dying_words_are_shown() {
    let target = target();
    let finished = target.start(&["-o", "interface=ib9", "true"]).finish();
    finished.expect(125).says("ended before the run began").says("no interface `ib9`");
}

#[test]
#[ignore = "needs ssh hosts"]
fn a_run_whose_agents_are_killed_is_lost_and_cleared_up() {
    let target = target();
    let id = target.start(&["-d", "sh", "-c", "setsid sleep 1000 & echo ready; wait"]).finish().id();
    target.sandbox.wait_for_log(&id, "ready", 1);
    let halves = agents(&target.sandbox.status(&id));
    // Stopped first, so that neither half can clear up after the other.
    for signal in [Signal::SIGSTOP, Signal::SIGKILL] {
        halves.iter().for_each(|pid| kill(Pid::from_raw(*pid), signal).unwrap());
    }
    eventually("the run to be lost", || (target.sandbox.status(&id)["state"] == "lost").then_some(()));
    target.expect_nothing_left();
}

#[test]
fn wrong_hosts_are_refused_before_any_is_reached() {
    let sandbox = sandbox();
    for (option, words) in [
        ("hosts=", "has no hosts"),
        ("hosts=a", "2 nodes, and only 1 host"),
        ("hosts=a,a", "listed twice"),
        ("hosts=a,-V", "is not a host"),
        ("host=a,b", "did you mean `hosts`?"),
    ] {
        sandbox.run(&["run", "-b", "ssh", "-j", "2x1", "-o", option, "true"]).expect(2).says(words);
    }
    assert!(sandbox.has_no_runs());
}
