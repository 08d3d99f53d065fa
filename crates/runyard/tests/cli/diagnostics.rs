//! The diagnostic log: `-v` and RUNYARD_LOG.

use std::io::Write;
use std::net::TcpStream;
use std::time::Duration;

use runyard::core::state::Store;

use crate::agents::two_node_record;
use crate::conformance::Target;
use crate::harness::{Running, Sandbox, eventually};

/// What the agents of the last run have logged.
fn agents_log(sandbox: &Sandbox) -> String {
    let dir = sandbox.status("last")["dir"].as_str().unwrap().to_owned();
    std::fs::read_to_string(format!("{dir}/backend.0.log")).unwrap()
}

/// The module that each line of the log comes from.
fn sources(log: &str) -> impl Iterator<Item = &str> {
    log.lines().filter_map(|line| {
        ["TRACE", "DEBUG", "INFO"]
            .iter()
            .find_map(|level| line.split_once(&format!("] {level} "))?.1.split(' ').next())
    })
}

impl Target {
    pub fn the_diagnostic_log_tells_all_but_secrets(&self) {
        // Rank 1 fails once with the secret as its last words, which makes that part of a cause.
        let script = r#"[ "$RANK$RUNYARD_ATTEMPT" != 10 ] || { echo "$TOKEN" >&2; exit 3; }
            [ "$RUNYARD_ATTEMPT" = 0 ] || echo "log=$RUNYARD_LOG""#;
        let flags = ["-vv", "-j", "2x1", "--restarts", "1", "--secret", "TOKEN", "-e", "OWN=hunter2-own"];
        let rest = ["--setup", "export SET_UP=hunter2-setup", "sh", "-c", script];
        let mut command = self.sandbox.command(&self.arguments(&[&flags[..], &rest].concat()));
        command.env("TOKEN", "hunter2-token").env("INHERITED", "hunter2-inherited");
        let client = Running::start(&mut command).finish().expect(0);
        assert_eq!(client.sorted_lines(), ["[0] log=", "[1] log="]);
        let logs = self.sandbox.run(&["logs", "last"]).expect(0);
        assert_eq!(sources(&(logs.stdout + &logs.stderr)).count(), 0);

        let status = self.sandbox.status("last");
        client
            .stderr
            .find(match status["backend"].as_str().unwrap() {
                "local" => "starting agents",
                "docker" => "/containers/create",
                "slurm" => "running sbatch",
                "kubernetes" => "POST /apis/batch/v1/namespaces/",
                _ => "calling a plugin",
            })
            .unwrap_or_else(|| panic!("{}", client.stderr));
        let agents = agents_log(&self.sandbox);
        for text in [
            "now the leader",
            "handshake done",
            "event Restarting cause=Exit rank=1",
            "ordering Pong",
            "leaving code=0",
        ] {
            assert!(agents.contains(text), "{text:?} is not in:\n{agents}");
        }
        assert_eq!(agents.matches("the agent starts").count(), 2, "{agents}");

        let secret = std::fs::read_to_string(format!("{}/secret", status["dir"].as_str().unwrap())).unwrap();
        for line in client.stderr.lines().filter(|line| sources(line).count() > 0).chain(agents.lines()) {
            assert!(!line.contains("hunter2") && !line.contains(secret.trim()), "{line}");
            assert!(sources(line).all(|source| source.starts_with("runyard_")), "{line}");
        }
    }
}

#[test]
fn the_bootstrap_logs_to_the_agents_log_without_values() {
    let sandbox = Sandbox::new();
    let line = "echo $TF_CONFIG";
    let run = sandbox.run(&["-v", "run", "-j", "2x1", "--runtime", "tensorflow", "sh", "-c", line]).expect(0);
    assert!(run.stdout.contains("cluster"), "{}", run.stdout);
    let agents = agents_log(&sandbox);
    for text in
        ["worker{rank=0}: a worker has come rank=1", "worker{rank=1}: the server has released this worker"]
    {
        assert!(agents.contains(text), "{text:?} is not in:\n{agents}");
    }
    assert!(!agents.contains(r#""cluster""#), "{agents}");
    assert_eq!(sandbox.run(&["logs", "last"]).expect(0).stderr, "");
}

#[test]
fn nothing_is_logged_unless_asked_and_a_programs_own_flag_stays_its_own() {
    let sandbox = Sandbox::new();
    sandbox.write("show.py", "import sys; print(*sys.argv[1:])");
    for words in [&["run", "show.py", "-v"][..], &["run", "-m", "show", "-v"], &["torchrun", "show.py", "-v"]]
    {
        let finished = sandbox.run(words).expect(0);
        assert_eq!((finished.stdout.as_str(), sources(&finished.stderr).count()), ("-v\n", 0), "{words:?}");
        assert_eq!(agents_log(&sandbox), "");
    }
    assert!(sandbox.run(&["ditask", "-v"]).expect(0).stdout.starts_with("runyard "));

    let finished = sandbox.run(&["-v", "torchrun", "--nproc-per-node", "1", "show.py", "-v"]).expect(0);
    assert_eq!(finished.says("starting agents").stdout, "-v\n");
    let log = agents_log(&sandbox);
    assert!(log.contains(" DEBUG ") && !log.contains(" TRACE "), "{log}");
    sandbox.run(&["-v", "run", "-v", "true"]).expect(0);
    assert!(agents_log(&sandbox).contains(" TRACE "));
}

#[test]
fn the_variable_chooses_among_our_own_crates_only() {
    let sandbox = Sandbox::new();
    let run = |filter| Running::start(sandbox.command(&["run", "true"]).env("RUNYARD_LOG", filter)).finish();
    for filter in ["kube_client=trace", "debug,hyper=trace", "loud", "runyard=loud"] {
        run(filter).expect(2).says(&format!("RUNYARD_LOG cannot be `{filter}`"));
    }
    assert!(sandbox.has_no_runs());
    assert_eq!(sources(&run("runyard_gang=debug").expect(0).stderr).count(), 0);
    let log = agents_log(&sandbox);
    assert!(
        log.contains("now the leader") && sources(&log).all(|it| it.starts_with("runyard_gang")),
        "{log}"
    );
}

#[test]
fn a_runner_of_tasks_keeps_the_log_out_of_their_output() {
    let sandbox = Sandbox::new();
    sandbox.write("items", "a\n");
    sandbox.run(&["map", "-v", "-e", "RUNYARD_LOG=trace", "--lines", "items", "echo", "{}"]).expect(0);
    assert!(agents_log(&sandbox).contains("purpose=Tasks"));
    let found = sandbox.shell(r#"grep -r handshake "$RUNYARD_HOME"/runs/*/logs"#).finish();
    assert_eq!(found.expect(1).stdout, "");
}

#[test]
fn failed_handshakes_are_logged_and_warnings_cannot_be_turned_off() {
    let sandbox = Sandbox::new();
    let record = two_node_record(&sandbox, &["true"], Duration::from_secs(600));
    let leader =
        sandbox.start(&["agent", "--record=home/runs/by-hand", "--listen=127.0.0.1:0", "--log=debug"]);
    let endpoint =
        eventually("a leader", || record.store().load().unwrap().state.lease).addresses[0].to_string();

    let mut stranger = TcpStream::connect(&endpoint).unwrap();
    stranger.write_all(&[b'x'; 100]).unwrap();
    let peer = stranger.local_addr().unwrap();
    leader.wait_for(&format!("turned away peer={peer} error=the peer is not a runyard agent"), 1);

    sandbox.write("wrong", "the secret of another run");
    let other = sandbox.start(&["agent", "--join", &endpoint, "--secret-file=wrong", "--log=off"]);
    leader.wait_for(r#"handshake failed side="listener" error=the peer does not share this run's secret"#, 1);
    other.wait_for(" cannot join, and keeps trying: ", 1);
    assert!(other.has_said("runyard: the agent on ") && !other.has_said("DEBUG"));

    sandbox.run(&["agent", "--join", &endpoint, "--secret-file=home/runs/by-hand/secret"]).expect(0);
    leader.finish().expect(0);
}
