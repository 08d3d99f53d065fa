//! The Docker backend, against a real daemon that has the testbed's images.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::conformance::{Target, suite};
use crate::harness::{RUNYARD, Running, Sandbox, eventually, repository, require};
use crate::survival::{survives, survivor};

const BASE: &str = "localhost/runyard-base:test";
/// It has no libc, and an entry point that never runs its arguments.
const PAUSE: &str = "localhost/runyard-pause:test";

fn docker(arguments: &[&str]) -> String {
    let output = Command::new("docker").args(arguments).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}

/// The containers and networks whose names hold `text`.
fn objects(text: &str) -> String {
    let name = format!("name={text}");
    docker(&["ps", "-aq", "-f", &name]) + &docker(&["network", "ls", "-q", "-f", &name])
}

/// A job's name that no other test has.
fn own_name(sandbox: &Sandbox) -> String {
    let root = sandbox.dir.parent().unwrap().file_name().unwrap();
    root.to_str().unwrap().to_lowercase()
}

pub fn is_podman() -> bool {
    docker(&["version", "-f", "{{json .Server.Components}}"]).contains("Podman")
}

pub fn target() -> Target {
    require("RUNYARD_TEST_DOCKER");
    Target {
        sandbox: Sandbox::new().patient(),
        flags: ["-b", "docker", "--image", BASE].map(String::from).into(),
        separate_hosts: true,
        takes_snapshot: true,
        leftovers: |status| objects(status["id"].as_str().unwrap()),
    }
}

fn target_with(image: &str) -> Target {
    let mut target = target();
    target.flags[3] = image.to_owned();
    target
}

suite!(target, ignore = "needs Docker");

#[test]
#[ignore = "needs Docker"]
fn a_killed_container_is_started_again_for_a_restart() {
    let target = target();
    let id = survivor(&target.sandbox, &target.arguments(&["-j", "2x1", "--restarts", "1"]), 2, 1);
    docker(&["kill", docker(&["ps", "-q", "-f", &format!("name={id}")]).lines().next().unwrap()]);
    survives(&target.sandbox, &id, 1);
    target.expect_nothing_left();
}

/// An image of a test's own.
struct Image(String);

impl Image {
    fn with_entry_point(sandbox: &Sandbox, script: &str) -> Self {
        let (name, container) = (format!("localhost/{}", own_name(sandbox)), docker(&["create", BASE]));
        let change = format!("ENTRYPOINT {}", json!(["sh", "-c", script, "sh"]));
        docker(&["commit", "--change", &change, &container, &name]);
        docker(&["rm", &container]);
        Self(name)
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        let _ = Command::new("docker").args(["rmi", "--force", &self.0]).output();
    }
}

fn socket() -> PathBuf {
    let host = docker(&["context", "inspect", "-f", "{{.Endpoints.docker.Host}}"]);
    host.strip_prefix("unix://").expect("a daemon with a socket here").into()
}

/// Passes connections at `path` on to the daemon, and keeps what clients send.
fn eavesdrop(path: &Path, daemon: PathBuf) -> Arc<Mutex<String>> {
    let (listener, heard) = (UnixListener::bind(path).unwrap(), Arc::<Mutex<String>>::default());
    let kept = heard.clone();
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let (mut server, kept) = (UnixStream::connect(&daemon).unwrap(), kept.clone());
            let (mut from_server, mut to_client) = (server.try_clone().unwrap(), client.try_clone().unwrap());
            std::thread::spawn(move || std::io::copy(&mut from_server, &mut to_client));
            std::thread::spawn(move || {
                let mut block = [0; 4096];
                while let Ok(count @ 1..) = client.read(&mut block) {
                    kept.lock().unwrap().push_str(&String::from_utf8_lossy(&block[..count]));
                    let _ = server.write_all(&block[..count]);
                }
                server.shutdown(Shutdown::Both)
            });
        }
    });
    heard
}

fn cause(target: &Target) -> Value {
    target.sandbox.status("last")["cause"].clone()
}

#[test]
#[ignore = "needs Docker"]
fn limits_shared_memory_and_mounts_reach_the_container() {
    let target = target();
    target.sandbox.write("a,\"b/in", "read\n");
    let script = r#"
        cd /sys/fs/cgroup
        cat memory.max memory/memory.limit_in_bytes cpu.max cpu/cpu.cfs_quota_us 2>/dev/null | cut -d' ' -f1
        df -B1 --output=size /dev/shm | tail -1 | tr -d ' '
        cat pids.max pids/pids.max 2>/dev/null | grep -x 2048
        cat /ro/in; echo written > /rw/out; touch /ro/out"#;
    let flags = ["--cpus", "0.5", "--memory", "256M", "--mount", "a,\"b:/ro:ro", "--mount", "a,\"b:/rw"];
    let finished = target.start(&[&flags[..], &["sh", "-c", script]].concat()).finish().expect(1);
    assert_eq!(finished.says("Read-only file system").stdout, "268435456\n50000\n268435456\nread\n");
    assert_eq!(target.sandbox.read("a,\"b/out"), "written\n");
    // Only podman.sh has stand-in GPUs.
    if is_podman() {
        let finished = target.start(&["-j", "2x1", "--gpus", "1", "sh", "-c", "ls /dev/nvidia?"]).finish();
        assert_eq!(finished.expect(0).sorted_lines(), ["[0] /dev/nvidia0", "[1] /dev/nvidia1"]);
    }
}

#[test]
fn what_podman_would_ignore_is_refused() {
    let mut sandbox = crate::harness::Sandbox::new();
    let socket = sandbox.dir.with_file_name("podman.sock");
    let listener = UnixListener::bind(&socket).unwrap();
    std::thread::spawn(move || {
        let body = r#"{"ApiVersion": "1.41", "Components": [{"Name": "Podman Engine", "Version": "4.3.1"}]}"#;
        for mut client in listener.incoming().flatten() {
            let _ = client.read(&mut [0; 4096]);
            let _ = write!(
                client,
                "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
                body.len()
            );
        }
    });
    sandbox.set("DOCKER_HOST", &format!("unix://{}", socket.display()));
    for (flag, words) in [("--gpus=1", "is Podman 4.3"), ("--mount=absent:/data", "does not exist")] {
        sandbox.run(&["run", "-b", "docker", "--image", "any", flag, "true"]).expect(2).says(words);
    }
}

#[test]
#[ignore = "needs Docker"]
fn in_place_works_in_the_submitters_folder() {
    let target = target();
    target.start(&["--in-place", "sh", "-c", "pwd > where"]).finish().expect(0);
    assert_eq!(target.sandbox.read("where").trim(), target.sandbox.dir.to_str().unwrap());
}

#[test]
#[ignore = "needs Docker"]
fn a_user_with_no_passwd_entry_has_a_name_and_a_home_and_owns_the_output() {
    let target = target();
    let socket = socket();
    let (root, own_id) = (target.sandbox.dir.parent().unwrap(), nix::unistd::Uid::effective().as_raw());
    let binary = root.join("runyard");
    assert!(Command::new("cp").arg(RUNYARD).arg(&binary).status().unwrap().success());
    let mut command = target.sandbox.program(binary.to_str().unwrap());
    let id = if own_id == 0 { 54_321 } else { own_id };
    if own_id == 0 {
        std::fs::set_permissions(root, std::fs::Permissions::from_mode(0o777)).unwrap();
        command.uid(id).gid(socket.metadata().unwrap().gid()).env("HOME", root);
    }
    let script = r#"python3 -c 'import getpass; print(getpass.getuser())' && touch ~/cache "$RUNYARD_OUTPUT_DIR/made""#;
    command.env("USER", "ada").args(target.arguments(&["sh", "-c", script]));
    assert_eq!(Running::start(&mut command).finish().expect(0).stdout, "ada\n");
    let output_dir =
        PathBuf::from(target.sandbox.run(&["list", "--json"]).json()[0]["output_dir"].as_str().unwrap());
    assert_eq!(output_dir.join("made").metadata().unwrap().uid(), id);
    target.sandbox.run(&["rm", output_dir.file_name().unwrap().to_str().unwrap()]).expect(0);
    assert!(output_dir.join("home-folder/cache").exists());
}

#[test]
#[ignore = "needs Docker"]
fn a_worker_that_outgrows_its_memory_is_oom() {
    let target = target();
    target.start(&["--memory", "64M", "python3", "-c", "b'x' * (1 << 30)"]).finish().expect(137);
    assert_eq!((&cause(&target)["kind"], &cause(&target)["rank"]), (&json!("oom"), &json!(0)));
    target.expect_nothing_left();
}

#[test]
#[ignore = "needs Docker"]
fn an_agent_that_is_killed_for_memory_is_oom() {
    let target = target();
    // Shared memory belongs to no process, and the kernel is told to take the agent first.
    let script = "echo 1000 > /proc/$PPID/oom_score_adj; exec cat /dev/zero > /dev/shm/all";
    let running = target.start(&["--memory", "64M", "-o", "shm_size=1G", "sh", "-c", script]);
    running.finish().expect(137).says("node0 ran out of memory at its limit of 64");
    assert_eq!(cause(&target)["kind"], "oom");
    target.expect_nothing_left();
}

#[test]
#[ignore = "needs Docker"]
fn a_killed_container_is_a_lost_node() {
    let target = target();
    let running = target.start(&["-j", "2x1", "sh", "-c", "echo ready; exec sleep 1000"]);
    running.wait_for("ready", 2);
    docker(&["kill", &format!("{}-node1", target.sandbox.status("last")["backend_id"].as_str().unwrap())]);
    running.finish().expect(125).says("node1");
    assert_eq!(cause(&target)["kind"], "node-lost");
    target.expect_nothing_left();
}

#[test]
#[ignore = "needs Docker"]
fn the_agent_starts_in_an_image_with_no_libc() {
    let target = target_with(PAUSE);
    let finished =
        target.start(&["-j", "2x1", "-o", "entrypoint=false", "/catatonit", "--version"]).finish().expect(0);
    assert_eq!(finished.stdout.matches("catatonit").count(), 2, "{}", finished.stdout);
}

#[test]
#[ignore = "needs Docker"]
fn nodes_find_each_other_whatever_name_services_the_image_lists() {
    let target = target();
    target.sandbox.write("services", "hosts: myhostname sss files dns\n");
    let script = "getent hosts node$((1 - RANK)) > $RANK.tmp; mv $RANK.tmp $RANK; until [ -e 0 -a -e 1 ]; do sleep 0.05; done";
    let flags = ["-j", "2x1", "--in-place", "--mount", "services:/etc/nsswitch.conf:ro"];
    target.start(&[&flags[..], &["sh", "-c", script]].concat()).finish().expect(0);
    assert!(target.sandbox.read("0").contains("node1") && target.sandbox.read("1").contains("node0"));
}

#[test]
#[ignore = "needs Docker"]
fn the_entry_point_is_kept_and_need_not_pass_signals_on() {
    let mut target = target();
    let image = Image::with_entry_point(&target.sandbox, r#"echo hello; export ACTIVE=yes; "$@"; true"#);
    target.flags[3].clone_from(&image.0);
    let id = target.start(&["-d", "sh", "-c", "echo active=$ACTIVE; exec sleep 1000"]).finish().id();
    target.sandbox.wait_for_log(&id, "active=yes", 1);
    target.sandbox.run(&["cancel", "--force", &id]).expect(0);
    target.expect_nothing_left();
    let status = target.sandbox.status(&id);
    let log = Path::new(status["dir"].as_str().unwrap()).join("backend.0.log");
    assert_eq!(
        (status["state"].as_str().unwrap(), &*std::fs::read_to_string(log).unwrap()),
        ("cancelled", "node0: hello\n")
    );
}

#[test]
#[ignore = "needs Docker"]
fn an_entry_point_that_ignores_its_arguments_ends_the_run() {
    let mut target = target();
    let image = Image::with_entry_point(&target.sandbox, r#"echo "no use for them" >&2; exec $THEN"#);
    target.flags[3].clone_from(&image.0);
    for (then, message) in
        [("false", "exited with status 1 before the run began"), ("sleep 1000", "has not started the agent")]
    {
        let arguments =
            target.arguments(&["-j", "2x1", "-o", "gather_timeout=2s", "--secret", "THEN", "true"]);
        let finished = Running::start(target.sandbox.command(&arguments).env("THEN", then)).finish();
        finished.expect(125).says(message).says("-o entrypoint=false").says("no use for them");
        assert_eq!(cause(&target)["kind"], "start");
        target.expect_nothing_left();
    }
}

#[test]
#[ignore = "needs Docker"]
fn an_agents_dying_words_are_shown() {
    let target = target();
    target.start(&["-o", "interface=ib9", "true"]).finish().expect(125).says("no interface `ib9`");
    target.expect_nothing_left();
}

#[test]
#[ignore = "needs Docker"]
fn a_refusal_is_in_the_daemons_words_and_leaves_nothing() {
    let target = target();
    let name = own_name(&target.sandbox);
    // The first role's container has started by the time the second is refused.
    target
        .sandbox
        .write("job.yaml", "roles: {a: {command: sleep 1000}, b: {command: x, resources: {gpus: 200}}}");
    let cases: [(&[&str], &str); 4] = [
        (&["--cpus", "9999", "true"], "of CPUs is from 0.01"),
        (&["--mount", "/no/such/folder:/x", "true"], "make that folder"),
        (&["-o", "network=runyard-no-such-network", "true"], "not found"),
        (&["-f", "job.yaml"], "GPU"),
    ];
    // Podman takes any number of CPUs.
    for (arguments, words) in cases.into_iter().skip(is_podman().into()) {
        let finished = target.start(&[&["--name", &name], arguments].concat()).finish().says(words);
        assert!(matches!(finished.code, Some(2 | 125)) && target.sandbox.has_no_runs(), "{arguments:?}");
        assert_eq!(objects(&name), "");
    }
}

#[test]
#[ignore = "needs Docker and namespaces"]
fn a_daemon_that_cannot_see_the_record_is_refused_with_the_fix() {
    let target = target();
    let name = own_name(&target.sandbox);
    // Under this host's name, other tests would clear the launch away, since they cannot see its record either.
    let script = r#"hostname other && mkdir "$RUNYARD_HOME" && mount -t tmpfs private "$RUNYARD_HOME" && exec "$RUNYARD" "$@""#;
    let mut command = target.sandbox.program("unshare");
    command.args(["-rmu", "sh", "-c", script, "sh"]).args(target.arguments(&["--name", &name, "true"]));
    Running::start(&mut command).finish().expect(125).says("must see this folder at the same path");
    assert_eq!(objects(&name), "");
}

#[test]
#[ignore = "needs Docker"]
fn a_private_image_is_pulled_with_progress_and_checked() {
    let Target { mut sandbox, .. } = target();
    // Podman pulls without TLS only from where its settings say.
    let (script, port) = if is_podman() { ("testbed/podman.sh", "5000") } else { ("testbed/docker.sh", "0") };
    let mut on_its_host = sandbox.program(&repository().join(script).to_string_lossy());
    // The script execs nsenter, whose child would outlive it.
    let python =
        ["exec", "setpriv", "--pdeathsig", "KILL", "python3", "-c", include_str!("image_registry.py")];
    let server = Running::start(on_its_host.args(python).arg(port));
    let registry = server.wait_for("\n", 1).trim().replace("port ", "127.0.0.1:");
    let [ours, other] = if cfg!(target_arch = "x86_64") { ["amd64", "arm64"] } else { ["arm64", "amd64"] }
        .map(|architecture| Image(format!("{registry}/{architecture}")));
    let run = |sandbox: &Sandbox, image: &str, pull: &str| {
        sandbox.start(&["run", "-b", "docker", "--image", image, "-o", &format!("pull={pull}"), "/noise"])
    };
    run(&sandbox, &ours.0, "never").finish().expect(125).says("Docker has no image");
    run(&sandbox, &ours.0, "missing").finish().expect(125).says("docker login");

    sandbox.set("DOCKER_HOST", &docker(&["context", "inspect", "-f", "{{.Endpoints.docker.Host}}"]));
    let login =
        sandbox.write("login/config.json", &json!({"auths": {&registry: {"auth": "YWRhOnB3"}}}).to_string());
    sandbox.set("DOCKER_CONFIG", login.parent().unwrap().to_str().unwrap());
    run(&sandbox, &format!("{}:absent", ours.0), "missing").finish().expect(125).says("no such tag");
    let stalled = run(&sandbox, &ours.0, "missing");
    // Podman tells of progress only when more has arrived after a second.
    let (sign, step) = if is_podman() { ("pulling", "pulling") } else { ("of 2.00 MiB", "downloading") };
    stalled.wait_for(sign, 1);
    stalled.signal(Signal::SIGINT);
    stalled.finish().expect(130).says(&format!("{step} {}", ours.0));

    sandbox.write("go", "");
    run(&sandbox, &other.0, "missing").finish().expect(2).says("CPU architecture").says("-o agent=PATH");
    assert!(sandbox.has_no_runs());
    // The agent has started, and found the image's only file.
    run(&sandbox, &ours.0, "missing").finish().expect(126).says("`/noise` is not executable");
}

#[test]
#[ignore = "needs Docker"]
fn the_next_submission_clears_up_after_runs_that_nobody_watched() {
    let target = target();
    let id = target.start(&["-d", "-o", "interface=ib9", "true"]).finish().id();
    eventually("its container to stop", || {
        docker(&["ps", "-q", "-f", &format!("name={id}")]).is_empty().then_some(())
    });
    target.start(&["true"]).finish().expect(0);
    assert_eq!(objects(&id), "");
    target.sandbox.run(&["wait", &id]).expect(125).says("exited with status 125").says("no interface `ib9`");
}

#[test]
#[ignore = "needs Docker"]
fn a_run_keeps_its_daemon_which_list_asks_once() {
    let mut target = target();
    let daemon = socket();
    let path = target.sandbox.dir.with_file_name("proxy");
    let heard = eavesdrop(&path, daemon);
    target.sandbox.set("DOCKER_HOST", &format!("unix://{}", path.display()));
    target.sandbox.run(&["run", "true"]).expect(0);
    target.start(&["--dry-run", "true"]).finish().expect(0);
    assert_eq!(*heard.lock().unwrap(), "", "neither a local run nor a dry run may touch Docker");

    let ids = [(); 2].map(|()| target.start(&["-d", "sleep", "1000"]).finish().id());
    target.sandbox.set("DOCKER_HOST", "unix:///no/such/socket");
    heard.lock().unwrap().clear();
    target.sandbox.run(&["list"]).expect(0);
    let requests: Vec<String> =
        heard.lock().unwrap().lines().filter(|line| line.starts_with("GET")).map(String::from).collect();
    assert!(
        matches!(&requests[..], [_version, list] if list.starts_with("GET /v1.") && list.contains("/containers/json")),
        "{requests:?}"
    );
    for id in ids {
        target.sandbox.run(&["cancel", &id]).expect(0);
        assert_eq!(objects(&id), "");
    }
}

#[test]
#[ignore = "needs Docker"]
fn doctor_finds_the_daemon() {
    let target = target();
    let finding = target.sandbox.run(&["doctor", "docker", "--json"]).expect(0).json();
    assert!(finding[0]["detail"].as_str().unwrap().contains(&docker(&[
        "version",
        "-f",
        "{{.Server.Version}}"
    ])));
}

#[test]
#[ignore = "needs Docker"]
fn the_current_context_names_the_daemon() {
    let Target { mut sandbox, .. } = target();
    sandbox.set("DOCKER_CONFIG", &format!("{}/config", sandbox.dir.display()));
    let script = r#"unset DOCKER_HOST DOCKER_CONTEXT
        docker context create other --docker host=unix:///no/such/socket && docker context use other && "$RUNYARD" doctor docker"#;
    assert!(sandbox.shell(script).finish().expect(1).stdout.contains("at unix:///no/such/socket"));
}

#[test]
fn without_a_daemon_a_dry_run_works_and_the_rest_says_what_to_do() {
    let mut sandbox = Sandbox::new();
    sandbox.set("DOCKER_HOST", "unix:///no/such/socket");
    let run = |rest: &[&str]| sandbox.run(&[&["run", "-b", "local_docker", "--image", BASE], rest].concat());
    assert_eq!(
        run(&["--dry-run", "-j", "2x1", "true"]).expect(0).stdout.matches("POST /containers/create").count(),
        2
    );
    run(&["true"]).expect(125).says("cannot reach Docker at unix:///no/such/socket").says("start Docker");
    run(&["-o", "shm_sise=1G", "true"]).expect(2).says("did you mean `shm_size`?");
    sandbox.run(&["run", "-b", "docker", "true"]).expect(2).says("needs an image");
    assert!(sandbox.run(&["doctor", "docker"]).expect(1).stdout.contains("help: start Docker"));
    assert!(sandbox.has_no_runs());
}
