//! What `docs/security.md` says that other users of a machine can and cannot do.

use std::fs::{self, Permissions};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;

use crate::harness::{ADA, BOB, Finished, Running, Sandbox, binary_for_all};

const NOBODY: u32 = 65_534;

/// Lets others enter, as they can a cluster's scratch folder.
fn opened(sandbox: Sandbox) -> Sandbox {
    assert!(nix::unistd::geteuid().is_root(), "only root can act as another user");
    fs::set_permissions(sandbox.dir.parent().unwrap(), Permissions::from_mode(0o755)).unwrap();
    fs::create_dir(&sandbox.home).unwrap();
    sandbox
}

fn as_another_user(sandbox: &Sandbox, line: &str) -> Finished {
    Running::start(sandbox.program("bash").args(["-c", line]).uid(NOBODY).gid(NOBODY)).finish()
}

/// For a team's members, whose ids no account needs to have.
const TEAM: u32 = 61_000;

/// A `runs_dir` of that mode in the team's group, and a binary that all can run.
fn for_a_team(mode: u32) -> Sandbox {
    let mut sandbox = opened(Sandbox::new());
    sandbox.set("RUNYARD", binary_for_all());
    std::os::unix::fs::chown(&sandbox.home, None, Some(TEAM)).unwrap();
    fs::set_permissions(&sandbox.home, Permissions::from_mode(mode)).unwrap();
    sandbox
}

fn as_member(sandbox: &Sandbox, user: u32, line: &str) -> Finished {
    let identity = [format!("--reuid={user}"), format!("--regid={user}"), format!("--groups={TEAM}")];
    let line = format!(r#"runyard() {{ "$RUNYARD" "$@"; }}; {line}"#);
    Running::start(sandbox.program("setpriv").args(identity).args(["bash", "-ec", &line])).finish()
}

#[test]
#[ignore = "needs root"]
fn a_team_shares_a_runs_dir_and_each_changes_only_their_own() {
    for (mode, umask) in [(0o2775, "022"), (0o770, "022"), (0o1777, "022"), (0o2775, "002")] {
        let sandbox = for_a_team(mode);
        let by = |user, line: &str| as_member(&sandbox, user, &format!("umask {umask}; {line}"));
        let sweep = |user: u32| format!("runyard sweep -d --grid a={user} echo {{a}}; runyard wait last >&2");
        let [(ada, adas_sweep), (bob, _)] = [ADA, BOB].map(|user| {
            by(user, "runyard map --range 1-2 echo {}").expect(0);
            let sweep = by(user, &sweep(user)).id();
            assert_eq!(by(user, "runyard status last --json").json()["id"], *sweep);
            (by(user, "runyard run -d sleep 1000").id(), sweep)
        });
        assert_eq!(by(ADA, "runyard status last --json").json()["id"], *ada);
        for command in ["cancel", "rm", "resume"] {
            by(BOB, &format!("runyard {command} {ada}")).expect(2).says("belongs to another user");
        }
        by(BOB, &format!("runyard rm {adas_sweep}")).expect(2).says("belongs to another user");
        // Of a mark such as `released.0`, only its presence counts. All add and renew the marks in `owners`.
        let writable = format!(
            r#"find "$RUNYARD_HOME" -ignore_readdir_race -mindepth 2 -name owners -perm -1000 -writable -prune -o -user {ADA} ! -type l ! -name "released.*" -writable -print"#
        );
        assert_eq!(by(BOB, &writable).expect(0).stdout, "");
        by(BOB, &format!(r#"mv "$RUNYARD_HOME/runs/{ada}" "$RUNYARD_HOME/runs/taken""#)).expect(1);
        by(BOB, "runyard cancel last").expect(0).says(&bob);
        assert_eq!(
            by(BOB, &format!("runyard status {ada} --json")).json()["exit_code"],
            serde_json::Value::Null
        );
        by(ADA, &format!("runyard cancel last; runyard rm --output last {adas_sweep}")).expect(0);
    }
}

#[test]
fn a_plan_that_declares_a_credential_is_private() {
    let sandbox = Sandbox::new();
    let line = r#"umask 022; for name in MAX_TOKENS HF_TOKEN; do
        "$RUNYARD" run --name $name -e $name=1 true; done; stat -c %a "$RUNYARD_HOME"/runs/{max,hf}*/plan.json"#;
    assert_eq!(sandbox.shell(line).finish().expect(0).stdout, "644\n600\n");
}

#[test]
fn the_state_folder_is_private_even_if_it_was_not() {
    let mut sandbox = Sandbox::new();
    let state = sandbox.dir.with_file_name("state");
    sandbox.set("RUNYARD_HOME", "");
    sandbox.set("XDG_STATE_HOME", state.to_str().unwrap());
    let mode = r#"stat -c %a "$XDG_STATE_HOME/runyard""#;
    let line = format!(
        r#"umask 022; "$RUNYARD" run true; {mode}; chmod 755 "$XDG_STATE_HOME/runyard"; "$RUNYARD" list >&2; {mode}"#
    );
    assert_eq!(sandbox.shell(&line).finish().expect(0).stdout, "700\n700\n");
}

#[test]
fn a_home_that_runyard_makes_is_private() {
    let line = r#"umask 022; "$RUNYARD" run true; stat -c %a "$RUNYARD_HOME""#;
    assert_eq!(Sandbox::new().shell(line).finish().expect(0).stdout, "700\n");
}

#[test]
#[ignore = "needs root"]
fn others_can_read_a_record_as_the_umask_says_and_never_its_secret() {
    let sandbox = opened(Sandbox::new());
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
#[ignore = "needs root"]
fn others_see_no_secret_in_the_processes_of_a_run_and_cannot_reach_its_bus() {
    let mut sandbox = opened(Sandbox::new());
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
#[ignore = "needs root"]
fn code_below_a_closed_folder_is_private_in_a_shared_record() {
    let sandbox = opened(Sandbox::new());
    let line = r#"mkdir -p me/work/project; chmod 700 me; cd me/work/project; echo hunter1 >notify.py
        "$RUNYARD" sweep --grid a=1 sh -c 'echo hunter$((1 + 1)) >result' {a}"#;
    sandbox.shell(line).finish().expect(0);
    let found =
        as_another_user(&sandbox, r#"grep -rhoa --exclude-dir=bin{,aries} 'hunter[0-9]' "$RUNYARD_HOME""#);
    assert_eq!(found.stdout, "hunter2\n");
}

#[test]
#[ignore = "needs Slurm and root"]
fn a_file_that_is_private_in_the_project_is_private_in_a_snapshot() {
    let target = crate::slurm::target();
    let sandbox = opened(target.sandbox);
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
