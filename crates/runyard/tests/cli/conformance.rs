//! What every backend must do. A backend's test file calls [`suite!`] with its [`Target`].

use std::collections::HashSet;
use std::io::Write;
use std::process::Stdio;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::{ADA, BOB, Running, Sandbox, eventually, processes_with};
use crate::survival::{survives, survivor};

pub struct Target {
    pub sandbox: Sandbox,
    /// What goes after `runyard run` to use this backend. Its nodes need `sh` and `python3`.
    pub flags: Vec<String>,
    /// Each node has a host name and an address of its own.
    pub separate_hosts: bool,
    pub takes_snapshot: bool,
    /// Lists what the backend still holds of a run, given its status.
    pub leftovers: fn(&Value) -> String,
}

/// `$target` is a function that makes a [`Target`]. Each test gets the attribute.
macro_rules! suite {
    ($target:path, $attribute:meta) => {
        $crate::conformance::suite!(
            $target,
            $attribute,
            ranks_meet_across_nodes,
            doctor_tries_what_a_first_job_needs,
            odd_text_arrives_as_typed,
            the_first_failure_is_the_cause,
            a_restart_resumes_training,
            kept_state_outlives_a_kill_and_a_cancel,
            stacks_are_taken_live_and_at_a_hang,
            the_end_of_an_allocation_uses_no_restart,
            logs_are_kept_byte_for_byte,
            metrics_reach_the_record_and_not_the_logs,
            steps_tell_what_a_restart_has_cost,
            resource_use_reaches_top_and_the_report,
            a_detached_run_is_found_again_and_cancelled,
            ctrl_c_cancels_with_grace,
            a_forced_cancel_skips_the_grace,
            roles_follow_each_other_within_the_time_limit,
            resume_keeps_the_output_and_the_code,
            files_at_relative_paths_are_found_by_cp,
            a_worker_knows_its_commit,
            points_keep_their_own_files_and_their_code,
            a_detached_sweep_keeps_to_its_limit_and_resumes_what_failed,
            a_cancelled_sweep_starts_no_more_points,
            stages_of_tasks_spread_over_nodes_and_a_resume_runs_what_failed,
            a_lone_worker_reads_stdin,
            secrets_are_never_written_down,
            a_webhook_is_told_and_its_url_is_kept_secret,
            the_diagnostic_log_tells_all_but_secrets,
            the_python_package_is_carried_to_the_node,
            the_site_reaches_a_node_that_has_no_team_file
        );
    };
    ($target:path, $attribute:meta, $($test:ident),+) => {
        $(#[test]
        #[$attribute]
        fn $test() {
            $target().$test();
        })+
    };
}
pub(crate) use suite;

/// Says `ready`, and on SIGTERM `saved`. It leaves a child in a session of its own.
const PATIENT: &str = r#"
import signal, subprocess, sys, time
subprocess.Popen(["sleep", "1000"], start_new_session=True)
def save(*_):
    print("saved")
    sys.exit(0)
signal.signal(signal.SIGTERM, save)
print("ready")
while True:
    time.sleep(0.1)
"#;

impl Target {
    /// `runyard run` on this backend.
    pub fn arguments<'a>(&'a self, rest: &[&'a str]) -> Vec<&'a str> {
        ["run"].into_iter().chain(self.flags.iter().map(String::as_str)).chain(rest.iter().copied()).collect()
    }

    pub fn start(&self, rest: &[&str]) -> Running {
        self.sandbox.start(&self.arguments(rest))
    }

    /// Neither the backend nor any node holds anything of the last run.
    pub fn expect_nothing_left(&self) {
        let status = self.sandbox.status("last");
        assert_eq!(processes_with(&format!("RUNYARD_RUN_ID={}", status["id"].as_str().unwrap())), [0; 0]);
        eventually("the backend to let go", || (self.leftovers)(&status).trim().is_empty().then_some(()));
    }

    pub fn resource_use_reaches_top_and_the_report(&self) {
        let script = "import time; held = b'x' * (40 << 20); print('ready'); time.sleep(1000)";
        let id = self.start(&["-d", "-j", "2x1", "python3", "-u", "-c", script]).finish().id();
        eventually("samples of both workers", || {
            let run = self.sandbox.run(&["top", &id, "--json"]).expect(0).json()[0].take();
            assert!(run["exit_code"].is_null(), "{run}");
            let holds = |node: usize| run["nodes"][node]["usage"]["workers"][0]["mib"].as_u64() > Some(40);
            (holds(0) && holds(1) && run["output"][1]["text"] == "ready").then_some(())
        });
        let history = self.sandbox.run(&["report", &id, "--json"]).expect(0).json();
        assert_eq!(history["resources"][1]["tracks"].as_array().unwrap().len(), 2, "{history}");
        assert!(history["seconds_by_phase"]["productive"].as_f64() > Some(0.0), "{history}");
        assert!(history["productive_share"].is_null(), "{history}");
        assert_eq!(self.sandbox.run(&["logs", &id]).expect(0).sorted_lines(), ["[0] ready", "[1] ready"]);
        self.sandbox.run(&["cancel", &id]).expect(0);
        self.sandbox.run(&["wait", &id]).expect(130);
    }

    pub fn metrics_reach_the_record_and_not_the_logs(&self) {
        // More than a pipe holds, and then an end that flushes nothing.
        let script = r#"
import json, os
with open(os.environ["RUNYARD_METRICS"], "a") as file:
    for step in range(5000):
        print(json.dumps({"step": step, "loss": float("nan")}), file=file)
os.system('echo not json >>"$RUNYARD_METRICS"; echo "{\\"rank\\": $RANK}" >>"$RUNYARD_METRICS"')
os._exit(0)
"#;
        assert_eq!(self.start(&["-j", "2x1", "python3", "-c", script]).finish().expect(0).stdout, "");
        let logs = self.sandbox.run(&["logs", "last"]).expect(0);
        assert_eq!(logs.stdout + &logs.stderr, "runyard: loss became NaN at step 0 in attempt 0\n");
        let metrics =
            runyard::core::record::Record::at(self.sandbox.status("last")["dir"].as_str().unwrap()).metrics();
        assert_eq!(json!(metrics.latest().unwrap()), json!({"step": 4999, "loss": "NaN", "rank": 0}));
        let mut counts = [0; 2];
        metrics.series(|sample| counts[sample.rank as usize] += 1).unwrap();
        assert_eq!(counts, [5001; 2]);
    }

    pub fn ranks_meet_across_nodes(&self) {
        self.sandbox.write(
            "meet.py",
            r#"
import os, socket, time
env = os.environ
if env["RANK"] == "0":
    server = socket.create_server(("", int(env["MASTER_PORT"])))
    assert sorted(server.accept()[0].recv(1) for _ in range(3)) == [b"1", b"2", b"3"]
else:
    while True:
        try:
            socket.create_connection((env["MASTER_ADDR"], int(env["MASTER_PORT"]))).send(env["RANK"].encode())
            break
        except ConnectionRefusedError:
            time.sleep(0.05)
print(*(env[name] for name in "RANK LOCAL_RANK GROUP_RANK WORLD_SIZE RUNYARD_RANK".split()), "on", socket.gethostname())
"#,
        );
        let finished = self.start(&["-j", "2x2", "meet.py"]).finish().expect(0);
        let (ranks, hosts): (Vec<&str>, HashSet<&str>) =
            finished.sorted_lines().iter().map(|line| line.split_once(" on ").unwrap()).unzip();
        assert_eq!(ranks, ["[0] 0 0 0 4 0", "[1] 1 1 0 4 1", "[2] 2 0 1 4 2", "[3] 3 1 1 4 3"]);
        assert_eq!(hosts.len(), if self.separate_hosts { 2 } else { 1 });
        self.expect_nothing_left();
    }

    pub fn the_site_reaches_a_node_that_has_no_team_file(&self) {
        let team =
            r"far: {dataset_mappers: {'^/old/(\w+)': '/new/\1'}, env: {A: /old/a}, setup: [export B=site]}";
        self.sandbox.write("config/teams/default.yaml", team);
        let worker = r#"cd /; echo "$A $B $(runyard site path "/old/$RANK")""#;
        let arguments =
            ["--cluster", "far", "-j", "2x1", "--setup", r#"export B="$B job""#, "sh", "-c", worker];
        let finished = self.start(&arguments).finish().expect(0);
        assert_eq!(finished.sorted_lines(), ["[0] /new/a site job /new/0", "[1] /new/a site job /new/1"]);
    }

    pub fn the_python_package_is_carried_to_the_node(&self) {
        self.sandbox.write("config/teams/default.yaml", "far: {dataset_mappers: {'^/old': /new}}");
        let worker = "import os, runyard; os.chdir('/'); print(runyard.site().path('/old/a'))";
        let finished = self.start(&["--cluster", "far", "python3", "-c", worker]).finish().expect(0);
        assert_eq!(finished.stdout, "/new/a\n");
    }

    pub fn stacks_are_taken_live_and_at_a_hang(&self) {
        self.sandbox.write("stuck.py", crate::hangs::STUCK);
        let odd = "rank 2 is in load_batch (stuck.py:4)";
        let id = self.start(&["-d", "-j", "2x2", "stuck.py"]).finish().id();
        self.sandbox.wait_for_log(&id, "ready", 4);
        eventually("the stacks", || {
            self.sandbox.run(&["stacks", &id]).expect(0).stdout.contains(odd).then_some(())
        });
        assert_eq!(self.sandbox.status(&id)["state"], "running");
        self.sandbox.run(&["cancel", "--force", &id]).expect(0);

        self.start(&["-j", "2x2", "--hang-timeout", "5s", "stuck.py"]).finish().expect(124).says(odd);
        self.expect_nothing_left();
    }

    pub fn steps_tell_what_a_restart_has_cost(&self) {
        let script = "first=$((RUNYARD_ATTEMPT * 3 + 1)); for step in $(seq $first 5); do echo step $step; done; [ $first = 4 ]";
        self.sandbox.write("train.sh", script);
        let flags = ["--restarts", "1", "--metric", r"step=step (\d+)", "sh", "train.sh"];
        self.start(&flags).finish().expect(0).says("attempt 1 went back from step 5 to step 3");
        let report = self.sandbox.run(&["report", "last", "--json"]).expect(0).json();
        assert_eq!((&report["step"], &report["redone_steps"]), (&json!(5), &json!(2)), "{report}");
        self.expect_nothing_left();
    }

    pub fn doctor_tries_what_a_first_job_needs(&self) {
        let flags = self.arguments(&[]).into_iter().skip(1).filter(|word| *word != "-b");
        let finished =
            self.sandbox.run(&Vec::from_iter(["doctor", "--run"].into_iter().chain(flags))).expect(0);
        for check in ["node", "network", "folders", "signals", "requeue"] {
            assert_eq!(
                finished.stdout.matches(&format!("] {check:<11}ok")).count(),
                2,
                "{}",
                finished.stdout
            );
        }
    }

    pub fn the_end_of_an_allocation_uses_no_restart(&self) {
        let flags = ["-j", "2x1", "--allocation-time", "25s", "--grace", "10s", "--signal", "USR1"];
        let id = survivor(&self.sandbox, &self.arguments(&flags), 2, 1);
        assert_eq!(survives(&self.sandbox, &id, 0).matches("attempt 0 saved on SIGUSR1").count(), 2);
        self.expect_nothing_left();
    }

    pub fn odd_text_arrives_as_typed(&self) {
        let odd = [
            "",
            "two words",
            "it's \"quoted\"",
            "a\n#SBATCH --hold\nb",
            "$(touch pwned) `id` $HOME $(HOME) $$",
            "%j %%",
            "\\",
            "--help",
            "--",
            "*",
            "${lr} {x}",
            "é",
        ];
        let all = odd.join("|");
        self.sandbox.write(
            "odd one.py",
            "import json, os, sys\nprint(json.dumps([sys.argv[1:], os.environ['ODD']]))",
        );
        let variable = format!("ODD={all}");
        let finished = self
            .start(&[&["--name", &all, "-e", &variable, "odd one.py"], &odd[..]].concat())
            .finish()
            .expect(0);
        assert_eq!(finished.json(), json!([odd, all]));
        assert_eq!(self.sandbox.status("last")["name"], all);
        assert!(!self.sandbox.dir.join("pwned").exists());
    }

    pub fn the_first_failure_is_the_cause(&self) {
        self.sandbox.copy_example("train.py");
        let finished = self.start(&["-j", "2x2", "train.py", "--crash-at", "20"]).finish().expect(1);
        let status = self.sandbox.status("last");
        assert_eq!((&status["state"], &status["exit_code"]), (&json!("failed"), &json!(1)));
        let cause = &status["cause"];
        assert_eq!((&cause["kind"], &cause["rank"]), (&json!("exit"), &json!(3)));
        assert_eq!(cause["message"], "ValueError: bad batch at step 20");
        finished
            .says(&format!("cause: rank 3 on {}", cause["node"].as_str().unwrap()))
            .says("--rank 3 --attempt 0");
        self.expect_nothing_left();
    }

    pub fn a_restart_resumes_training(&self) {
        self.sandbox.copy_example("train.py");
        let arguments = ["-j", "2x1", "--restarts", "1", "train.py", "--steps", "150", "--crash-at", "120"];
        let finished = self.start(&arguments).finish().expect(0).says("restart 1 of 1");
        assert!(
            finished.stdout.contains("[0] resumed from step 100") && finished.stdout.contains("[0] accuracy")
        );
        assert_eq!(self.sandbox.status("last")["restarts"], 1);
        let second = self.sandbox.run(&["logs", "last", "--attempt", "1", "--rank", "0"]).expect(0);
        assert!(second.stdout.starts_with("[0] resumed from step 100\n"), "{}", second.stdout);
    }

    pub fn logs_are_kept_byte_for_byte(&self) {
        self.sandbox.write(
            "bytes.py",
            r#"
import os, sys
lines = b"".join(b"line %d\n" % number for number in range(5000))
sys.stdout.buffer.write(lines + bytes(range(256)) + b"dos\r\n\n[7] fake\n" + b"x" * 100_000 + os.environ["RANK"].encode())
sys.stderr.write("on stderr\n")
"#,
        );
        let id = self.start(&["-d", "-j", "2x1", "bytes.py"]).finish().id();
        self.sandbox.run(&["wait", &id]).expect(0);
        let lines: String = (0..5000).map(|number| format!("line {number}\n")).collect();
        let expected =
            [lines.as_bytes(), &Vec::from_iter(0..=255), b"dos\r\n\n[7] fake\n", &[b'x'; 100_000], b"1"]
                .concat();
        let logs = self.sandbox.run(&["logs", &id, "--rank", "1", "--raw"]).expect(0);
        assert!(logs.bytes == expected, "{} bytes in place of {}", logs.bytes.len(), expected.len());
        assert_eq!(logs.stderr, "on stderr\n");
        self.expect_nothing_left();
    }

    pub fn a_detached_run_is_found_again_and_cancelled(&self) {
        self.sandbox.write("patient.py", PATIENT);
        let id = self.start(&["-d", "-j", "2x1", "patient.py"]).finish().id();
        let (follower, waiter) =
            (self.sandbox.start(&["logs", "-f", &id]), self.sandbox.start(&["wait", &id]));
        follower.wait_for("ready", 2);
        assert_eq!(self.sandbox.status(&id)["state"], "running");
        assert_eq!(self.sandbox.run(&["list", "--json"]).expect(0).json()[0]["state"], "running");

        self.sandbox.run(&["cancel", &id]).expect(0);
        assert_eq!(self.sandbox.status(&id)["state"], "cancelled");
        waiter.finish().expect(130);
        let expected = ["[0] ready", "[0] saved", "[1] ready", "[1] saved"];
        assert_eq!(follower.finish().expect(0).sorted_lines(), expected);
        assert_eq!(self.sandbox.run(&["logs", &id]).expect(0).sorted_lines(), expected);
        self.expect_nothing_left();
    }

    pub fn ctrl_c_cancels_with_grace(&self) {
        self.sandbox.write("patient.py", PATIENT);
        let running = self.start(&["-j", "2x1", "patient.py"]);
        running.wait_for("ready", 2);
        running.signal(Signal::SIGINT);
        assert_eq!(running.finish().expect(130).stdout.matches("saved").count(), 2);
        self.expect_nothing_left();
    }

    pub fn a_forced_cancel_skips_the_grace(&self) {
        let stubborn = "trap '' TERM; echo ready; sleep 1000";
        let id = self.start(&["-d", "--grace", "1h", "sh", "-c", stubborn]).finish().id();
        self.sandbox.wait_for_log(&id, "ready", 1);
        assert_eq!(
            self.sandbox.run(&["cancel", "--force", "--json", &id]).expect(0).json()["state"],
            "cancelled"
        );
        self.expect_nothing_left();
    }

    pub fn roles_follow_each_other_within_the_time_limit(&self) {
        self.sandbox.write(
            "job.yaml",
            r#"
time: 5s
roles:
  first: {command: 'echo made > {output_dir}/file'}
  second: {command: 'echo $RUNYARD_ROLE $RANK $(cat "$RUNYARD_OUTPUT_DIR/file"); sleep 1000', after: [first]}
"#,
        );
        assert_eq!(self.start(&["-f", "job.yaml"]).finish().expect(124).stdout, "[1] second 0 made\n");
        assert_eq!(self.sandbox.status("last")["cause"]["kind"], "timeout");
        self.expect_nothing_left();
    }

    pub fn resume_keeps_the_output_and_the_code(&self) {
        let script = |version| {
            format!(
                "#!/bin/sh\necho {version} $RUNYARD_ATTEMPT $ADDED $@ | tee -a \"$RUNYARD_OUTPUT_DIR/history\"\nexit 3\n"
            )
        };
        self.sandbox.write("step.sh", &script("old"));
        let id = self.start(&["-d", "./step.sh"]).finish().id();
        if !self.takes_snapshot {
            self.sandbox.run(&["wait", &id]).expect(3);
        }
        self.sandbox.write("step.sh", &script("new"));
        self.sandbox.run(&["wait", &id]).expect(3);
        let second = if self.takes_snapshot { "old 1\n" } else { "new 1\n" };
        assert_eq!(self.sandbox.run(&["resume", &id]).expect(3).stdout, second);
        let changed = ["resume", &id, "--new-code", "--memory", "500M", "-e", "ADDED=a", "--", "--b"];
        assert_eq!(self.sandbox.run(&changed).expect(3).stdout, "new 2 a --b\n");

        self.expect_nothing_left();
        self.sandbox.run(&["cp", &format!("{id}:history"), "."]).expect(0);
        assert_eq!(self.sandbox.read("history"), format!("old 0\n{second}new 2 a --b\n"));
        self.sandbox.run(&["rm", &id, "--output"]).expect(0);
        assert!(self.sandbox.has_no_runs());
    }

    pub fn stages_of_tasks_spread_over_nodes_and_a_resume_runs_what_failed(&self) {
        // The first two can end only side by side. Item `c` fails once.
        let job = r#"
nodes: 2
procs: 1
tasks:
  meet:
    range: 0-1
    command: 'cd {output_dir}; touch {}.here; until [ -e 0.here -a -e 1.here ]; do sleep 0.05; done; hostname'
  write:
    lines: items.txt
    after: meet
    command: 'cd {output_dir}; [ {} != c -o $RUNYARD_ATTEMPT = 1 ] && printf "%s\n" {} >>${RUNYARD_TASK#*/}.item'
  merge: {command: [cat, "{}"], glob: "{output_dir}/*.item", batch: 9, after: write}
"#;
        self.sandbox.write("job.yaml", job);
        self.sandbox.write("items.txt", "\u{feff}a b\r\n\r\n$(exit 1); '\"*\r\nc\r\n");
        let first = self
            .start(&["-f", "job.yaml"])
            .finish()
            .expect(1)
            .says("1 failed: exited with status 1\n    write/2");
        let hosts: HashSet<&str> =
            first.stdout.lines().map(|line| line.split_once("] ").unwrap().1).collect();
        assert_eq!(hosts.len(), if self.separate_hosts { 2 } else { 1 }, "{hosts:?}");

        let merged = "a b\n$(exit 1); '\"*\nc\n";
        let second = self.sandbox.run(&["resume", "last"]).expect(0);
        assert_eq!(second.stdout.replace("[merge/0] ", ""), merged);
        assert_eq!(
            self.sandbox.run(&["logs", "last", "--task", "merge/0", "--raw"]).expect(0).stdout,
            merged
        );
        assert_eq!(self.sandbox.status("last")["tasks"]["succeeded"], 6);
        self.expect_nothing_left();
    }

    pub fn a_lone_worker_reads_stdin(&self) {
        self.sandbox
            .write("ask.py", "import sys\nprint('hello', input('name? '))\nprint(repr(sys.stdin.read()))");
        let mut running =
            Running::start(self.sandbox.command(&self.arguments(&["ask.py"])).stdin(Stdio::piped()));
        running.wait_for("name? ", 1);
        running.child.stdin.take().unwrap().write_all(b"you\nrest").unwrap();
        assert_eq!(running.finish().expect(0).stdout, "name? hello you\n'rest'\n");
    }

    /// `other` is a second user's, who is on the same machines. Returns the id of the run, which still goes.
    pub fn expect_privacy_from(&self, other: &Sandbox) -> String {
        self.sandbox.write("patient.py", PATIENT);
        let id = self.start(&["-d", "patient.py"]).finish().id();
        self.sandbox.wait_for_log(&id, "ready", 1);
        assert_eq!(other.run(&["list", "--json"]).expect(0).json(), json!([]));
        let record = self.sandbox.home.join("runs").join(&id);
        let join = ["agent", "--record", record.to_str().unwrap(), "--node=0", "--listen=127.0.0.1:0"];
        for arguments in [&["status", &id][..], &["logs", &id], &["cancel", &id], &["rm", &id], &join] {
            let refused =
                Running::start(other.command(arguments).env("RUNYARD_HOME", &self.sandbox.home)).finish();
            assert!(
                refused.code != Some(0) && refused.stdout.is_empty(),
                "{arguments:?}: {}",
                refused.stdout
            );
            refused.says("Permission denied");
        }
        let mut find = other.program("find");
        let open =
            Running::start(find.arg(&self.sandbox.home).args(["-readable", "-o", "-writable"])).finish();
        assert_eq!(open.stdout, "");
        assert_eq!(self.sandbox.status(&id)["state"], "running");
        id
    }

    pub fn secrets_are_never_written_down(&self) {
        let command = ["--secret", "TOKEN", "sh", "-c", "echo \"$TOKEN\" | tr a-z A-Z"];
        let run = |first: &[&str]| {
            let mut command = self.sandbox.command(&self.arguments(&[first, &command].concat()));
            Running::start(command.env("TOKEN", "hunter2 $x").env("INHERITED", "hunter2")).finish().expect(0)
        };
        for dry_run in [run(&["--dry-run"]), run(&["--dry-run", "--json"])] {
            assert!(!dry_run.stdout.is_empty() && !dry_run.stdout.contains("hunter2"), "{}", dry_run.stdout);
        }
        assert!(self.sandbox.has_no_runs());
        assert_eq!(run(&[]).stdout, "HUNTER2 $X\n");
        let found = self.sandbox.shell(r#"grep -rl hunter2 "$RUNYARD_HOME""#).finish();
        assert_eq!(found.expect(1).stdout, "");
    }
}

mod local {
    use super::*;

    fn target() -> Target {
        let leftovers = |status: &Value| {
            processes_with(status["dir"].as_str().unwrap()).iter().map(|pid| format!("{pid} ")).collect()
        };
        Target {
            sandbox: Sandbox::new().of_user(ADA),
            flags: Vec::new(),
            separate_hosts: false,
            takes_snapshot: false,
            leftovers,
        }
    }

    suite!(target, cfg(test));

    #[test]
    #[ignore = "needs root"]
    fn two_users_runs_stay_apart() {
        let (ada, bob) = (target(), Target { sandbox: Sandbox::new().of_user(BOB), ..target() });
        let adas = ada.expect_privacy_from(&bob.sandbox);
        let bobs = bob.start(&["-d", "sh", "-c", "echo ready; exec sleep 1000"]).finish().id();
        bob.sandbox.wait_for_log(&bobs, "ready", 1);
        ada.sandbox.run(&["cancel", &adas]).expect(0);
        ada.expect_nothing_left();
        assert_eq!(bob.sandbox.status(&bobs)["state"], "running");
    }
}
