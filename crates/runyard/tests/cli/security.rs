//! What `docs/security.md` says that other users of a machine can and cannot do.

use std::fs::{self, Permissions};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;

use crate::harness::{Finished, Running, Sandbox, skip};

const NOBODY: u32 = 65_534;

/// Lets others enter, as they can a cluster's scratch folder.
fn opened(sandbox: Sandbox) -> Option<Sandbox> {
    if !nix::unistd::geteuid().is_root() {
        return skip("only root can act as another user");
    }
    fs::set_permissions(sandbox.dir.parent()?, Permissions::from_mode(0o755)).unwrap();
    Some(sandbox)
}

fn as_another_user(sandbox: &Sandbox, line: &str) -> Finished {
    Running::start(sandbox.program("bash").args(["-c", line]).uid(NOBODY).gid(NOBODY)).finish()
}

#[test]
fn others_can_read_a_record_as_the_umask_says_and_never_its_secret() {
    let Some(sandbox) = opened(Sandbox::new()) else { return };
    for umask in ["022", "077"] {
        sandbox
            .shell(&format!(r#"umask {umask}; "$RUNYARD" run --name u{umask} echo hello"#))
            .finish()
            .expect(0);
    }
    let in_runs = |line: &str| as_another_user(&sandbox, &format!(r#"cd "$RUNYARD_HOME/runs" && {line}"#));
    assert_eq!(in_runs("cat u022-*/logs/*.stdout").expect(0).stdout, "hello\n");
    assert_eq!(
        in_runs("find .. ! -readable -prune -printf '%f\n' | cut -d- -f1").sorted_lines(),
        ["secret", "u077", "u077"]
    );
    assert_eq!(in_runs("find .. -writable").stdout, "");
}

#[test]
fn others_see_no_secret_in_the_processes_of_a_run_and_cannot_reach_its_bus() {
    let Some(mut sandbox) = opened(Sandbox::new()) else { return };
    sandbox.set("TOKEN", "hunter2");
    let worker = r#"echo "$$ $PPID $RUNYARD_BUS"; exec sleep 1000"#;
    let id = sandbox.run(&["run", "-d", "--secret", "TOKEN", "sh", "-c", worker]).id();
    let said = sandbox.wait_for_log(&id, "\n", 1);
    let [worker, agent, bus] = said.trim().splitn(3, ' ').collect::<Vec<_>>()[..] else { panic!("{said}") };
    let own = fs::read_to_string(sandbox.home.join("runs").join(&id).join("secret")).unwrap();
    for process in [worker, agent] {
        let words = as_another_user(&sandbox, &format!("cat /proc/{process}/cmdline")).expect(0).stdout;
        assert!(!words.contains("hunter2") && !words.contains(&own), "{words}");
        as_another_user(&sandbox, &format!("cat /proc/{process}/environ"))
            .expect(1)
            .says("Permission denied");
    }
    assert!(fs::exists(bus).unwrap());
    as_another_user(&sandbox, &format!("stat '{bus}'")).expect(1).says("Permission denied");
}

#[test]
fn a_file_that_is_private_in_the_project_is_private_in_a_snapshot() {
    let Some(target) = crate::slurm::target() else { return };
    let Some(sandbox) = opened(target.sandbox) else { return };
    let files =
        "echo hunter1 > open; echo hunter2 > key; chmod 600 key; mkdir -m 700 keys; echo hunter3 > keys/a";
    sandbox.shell(files).finish().expect(0);
    for line in ["run FLAGS true", "sweep FLAGS --grid a=1 echo {a}"] {
        sandbox.run(&line.replace("FLAGS", &target.flags.join(" ")).split(' ').collect::<Vec<_>>()).expect(0);
    }
    let found =
        as_another_user(&sandbox, r#"grep -rhoa --exclude-dir=bin{,aries} 'hunter[0-9]' "$RUNYARD_HOME""#);
    assert_eq!(found.stdout, "hunter1\nhunter1\n");
}

#[test]
fn a_shared_secret_that_others_can_read_is_not_used() {
    let sandbox = Sandbox::new();
    let planted = sandbox.home.join(format!("secret.{}", nix::unistd::geteuid()));
    fs::create_dir_all(&sandbox.home).unwrap();
    fs::write(&planted, "known to whoever made the file").unwrap();
    fs::set_permissions(&planted, Permissions::from_mode(0o644)).unwrap();
    let endpoint = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = endpoint.local_addr().unwrap().port();
    let line = format!(
        "torchrun --nnodes 2 --node-rank 1 --master-addr 127.0.0.1 --master-port {port} --no-python true"
    );
    let refusal = sandbox.run(&line.split(' ').collect::<Vec<_>>());
    assert_ne!(refusal.says("other users can read or write this secret").code, Some(0));
}
