//! The library's plain reads change nothing, and `reconcile` does.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::SystemTime;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use runyard::core::state::RunState;
use runyard::{Client, Environment, Registry};

use crate::harness::{Sandbox, eventually, processes_with};
use crate::survival::{survives, survivor};

fn client(sandbox: &Sandbox) -> Client {
    let command = sandbox.program("true");
    let mut variables = BTreeMap::from_iter(std::env::vars_os());
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => variables.insert(name.to_owned(), value.to_owned()),
            None => variables.remove(name),
        };
    }
    Client::in_environment(Environment::new(variables, &sandbox.dir).unwrap(), Registry::default()).unwrap()
}

/// Every file's bytes, and every file's and folder's time of change.
fn contents(path: &Path) -> BTreeMap<PathBuf, (SystemTime, Vec<u8>)> {
    let found = path.symlink_metadata().unwrap();
    let bytes = if found.is_file() { std::fs::read(path).unwrap() } else { Vec::new() };
    let below = found.is_dir().then(|| path.read_dir().unwrap()).into_iter().flatten();
    let own = (path.to_owned(), (found.modified().unwrap(), bytes));
    below.flat_map(|entry| contents(&entry.unwrap().path())).chain([own]).collect()
}

/// Reads a run in every way until it is seen in `state`, and expects its home to stay as it is.
fn read_until(sandbox: &Sandbox, id: &str, state: RunState) {
    let (before, client) = (contents(&sandbox.home), client(sandbox));
    let run = client.find(id).unwrap();
    eventually("the plain read to see the state", || (run.status().unwrap().state == state).then_some(()));
    assert_eq!(client.list().unwrap().runs[0].state, state);
    assert_eq!(run.history().unwrap().status.state, state);
    run.events().unwrap();
    run.metrics().unwrap().latest().unwrap();
    let after = contents(&sandbox.home);
    let changed = before.keys().chain(after.keys()).filter(|path| before.get(*path) != after.get(*path));
    assert_eq!(Vec::from_iter(changed), [] as [&PathBuf; 0]);
}

/// The end that a plain read has seen is still there to be written.
fn expect_end_to_be_written(sandbox: &Sandbox, id: &str, state: RunState) {
    let client = client(sandbox);
    let mut run = client.find(id).unwrap();
    assert_eq!(run.status().unwrap().state, state);
    assert!(!run.last_status().state.has_ended());
    assert_eq!(run.reconcile().unwrap().state, state);
    assert_eq!(client.find(id).unwrap().last_status().state, state);
}

fn kill_all_of(sandbox: &Sandbox, id: &str) {
    let header = client(sandbox).find(id).unwrap().record().header().unwrap();
    let own = || processes_with(&format!("RUNYARD_LAUNCH={}", header.launch.tag));
    // Stopped first, so that none records the others' deaths.
    for signal in [Signal::SIGSTOP, Signal::SIGKILL] {
        own().into_iter().for_each(|pid| _ = kill(Pid::from_raw(pid), signal));
    }
    eventually("the run's processes to go", || own().is_empty().then_some(()));
}

#[test]
fn a_lost_run_is_seen_without_its_end_being_written() {
    let sandbox = Sandbox::new();
    let id = sandbox.run(&["run", "-d", "sh", "-c", "echo ready; exec sleep 1000"]).id();
    sandbox.wait_for_log(&id, "ready", 1);
    kill_all_of(&sandbox, &id);
    read_until(&sandbox, &id, RunState::Lost);
    expect_end_to_be_written(&sandbox, &id, RunState::Lost);
}

#[test]
fn a_sweep_is_read_without_a_note_on_its_metrics() {
    let sandbox = Sandbox::new();
    let script = r#"yes '{"loss": {x}}' | head -n 5000 >>"$RUNYARD_METRICS""#;
    sandbox.run(&["sweep", "--grid", "x=1", "sh", "-c", script]).expect(0);
    let notes = || {
        Vec::from_iter(
            contents(&sandbox.home)
                .into_keys()
                .filter(|path| path.extension().is_some_and(|it| it == "latest")),
        )
    };
    std::fs::remove_file(&notes()[0]).unwrap();
    let mut sweep = client(&sandbox).find_sweep("last").unwrap().unwrap();
    assert_eq!(sweep.status().unwrap().points[0].metrics["loss"], 1);
    assert_eq!(notes().len(), 0);
    assert_eq!(sweep.reconcile().unwrap().points[0].metrics["loss"], 1);
    assert_eq!(notes().len(), 1);
}

fn docker(arguments: &[&str]) -> Vec<String> {
    let output = Command::new("docker").args(arguments).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().lines().map(String::from).collect()
}

#[test]
#[ignore = "needs Docker"]
fn a_killed_container_is_started_again_only_when_reconciled() {
    let target = crate::docker::target();
    let id = survivor(&target.sandbox, &target.arguments(&["-j", "2x1", "--restarts", "1"]), 2, 1);
    let running = || docker(&["ps", "-q", "-f", &format!("name={id}")]);
    docker(&["kill", &running()[0]]);
    eventually("the container to stop", || (running().len() == 1).then_some(()));

    let client = client(&target.sandbox);
    let mut run = client.find(&id).unwrap();
    assert!(!run.status().unwrap().state.has_ended() && !client.list().unwrap().runs[0].state.has_ended());
    assert_eq!(running().len(), 1);
    run.reconcile().unwrap();
    survives(&target.sandbox, &id, 1);
    target.expect_nothing_left();
}

#[test]
#[ignore = "needs Docker"]
fn a_lost_container_is_explained_and_left_as_it_is() {
    let target = crate::docker::target();
    let id = target.start(&["-d", "sh", "-c", "echo ready; exec sleep 1000"]).finish().id();
    target.sandbox.wait_for_log(&id, "ready", 1);
    let all = || docker(&["ps", "-aq", "-f", &format!("name={id}")]);
    for verb in ["kill", "wait"] {
        docker(&[verb, &all()[0]]);
    }
    read_until(&target.sandbox, &id, RunState::Lost);
    assert_eq!(all().len(), 1);
    expect_end_to_be_written(&target.sandbox, &id, RunState::Lost);
    assert_eq!(all().len(), 0);
}

#[test]
#[ignore = "needs Kubernetes"]
fn a_run_in_pods_is_seen_to_end_without_its_record_changing() {
    let target = crate::kubernetes::target();
    let id = target.start(&["-d", "echo", "done"]).finish().id();
    read_until(&target.sandbox, &id, RunState::Succeeded);
    expect_end_to_be_written(&target.sandbox, &id, RunState::Succeeded);
    assert_eq!(target.sandbox.run(&["logs", &id]).expect(0).stdout, "done\n");
    target.expect_nothing_left();
}
