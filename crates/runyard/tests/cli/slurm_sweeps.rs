//! Sweeps as job arrays, on a real cluster.

use serde_json::{Value, json};

use crate::conformance::Target;
use crate::harness::{Sandbox, eventually};
use crate::slurm::{slurm, target, wrap};
use crate::sweeps::{column, most_at_once, wait_for_states};

const HELD: [&str; 3] = ["-d", "-o", "flags=--hold"];

fn grid(size: usize) -> String {
    format!("x={}", Vec::from_iter((0..size).map(|value| value.to_string())).join(","))
}

/// Tests share the cluster, and a sweep's id comes from its job.
fn sweep(target: &Target, flags: &[&str], rest: &[&str]) -> crate::harness::Finished {
    let name = target.sandbox.dir.parent().unwrap().file_name().unwrap().to_str().unwrap();
    target.sweep(&[&["--name", name], flags, rest].concat()).finish()
}

fn queued(sweep: &str) -> Vec<String> {
    slurm("squeue", &["--noheader", "--array", "--format=%i", "--name", sweep])
        .lines()
        .map(String::from)
        .collect()
}

fn array_of(status: &Value, place: usize) -> &str {
    status["points"][place]["backend_id"].as_str().unwrap().split('_').next().unwrap()
}

#[test]
fn a_dry_run_shows_the_array_and_each_points_script() {
    let line = r#"PATH=/nowhere "$RUNYARD" sweep -b slurm --dry-run --max-parallel 2 -o qos=high --grid x=a,b,c echo {x}"#;
    let shown = Sandbox::new().shell(line).finish().expect(0).stdout;
    for text in ["#SBATCH --array=0-2%2\n", "#SBATCH --qos=high\n", "1x1 of RUNYARD_GRID_X=c echo c\n"] {
        assert!(shown.contains(text), "{text:?} is not in {shown}");
    }
}

#[test]
#[ignore = "needs Slurm"]
fn a_grid_past_the_largest_array_is_split_and_is_cancelled_with_few_questions() {
    let mut target = target();
    let id = sweep(&target, &HELD, &["--max-parallel", "7", "--grid", &grid(1_003), "echo", "{x}"]).id();
    assert_eq!(queued(&id).len(), 1_003);
    for program in ["squeue", "scancel", "sacct"] {
        wrap(&mut target, program, r#"echo "${0##*/}" >> calls; exec "$real" "$@""#);
    }
    let status = target.sandbox.status(&id);
    assert_eq!(column(&status, "/state"), json!(vec!["pending"; 1_003]));
    assert_eq!(target.sandbox.read("wrappers/calls"), "squeue\n");
    let (first, second) = (array_of(&status, 1_000), array_of(&status, 1_001));
    let shown = slurm("scontrol", &["show", "job", second]);
    assert!(shown.contains("ArrayTaskId=0-1%7") && shown.contains(&format!("afterany:{first}")), "{shown}");

    target.sandbox.run(&["cancel", &id]).expect(0).says("1003 cancelled");
    assert_eq!(queued(&id), [""; 0]);
    assert!(target.sandbox.read("wrappers/calls").lines().count() < 6);
}

#[test]
#[ignore = "needs Slurm"]
fn what_fits_under_the_submit_limit_is_submitted_and_the_rest_the_next_time() {
    let target = target();
    let limited = ["-o", "account=speech", "-o", "qos=few", "--grid", &grid(7), "echo", "{x}"];
    let id = sweep(&target, &HELD, &limited)
        .says("QOSMaxSubmitJobPerUserLimit")
        .says("2 of 7 points are not submitted")
        .id();
    let status = target.sandbox.status(&id);
    assert_eq!(column(&status, "/state"), json!([&["pending"; 5][..], &["unsubmitted"; 2]].concat()));
    sweep(&target, &HELD, &limited).expect(0).says("2 of 7 points are not submitted");
    sweep(&target, &["-e", "OTHER=1"], &limited).expect(125).says("limit on submitted jobs");
    assert_eq!(target.sandbox.run(&["list", "--json"]).json().as_array().unwrap().len(), 5);

    slurm("scontrol", &["release", array_of(&status, 0)]);
    target.sandbox.run(&["wait", &id]).expect(1).says("5 succeeded, 2 unsubmitted");
    eventually("the queue to empty", || queued(&id).is_empty().then_some(()));
    sweep(&target, &[], &limited).expect(0).says("2 submitted, 5 already succeeded");
}

#[test]
#[ignore = "needs Slurm"]
fn a_controller_that_holds_its_most_jobs_is_a_limit_too() {
    let mut target = target();
    let full = r#"case "$*" in *--array=0-[2-9]*) echo "sbatch: error: Batch job submission failed: Resource temporarily unavailable" >&2; exit 1;; esac; exec "$real" "$@""#;
    wrap(&mut target, "sbatch", full);
    let finished = sweep(&target, &HELD, &["--grid", &grid(5), "echo", "{x}"]);
    let id = finished.says("MaxJobCount").says("3 of 5 points are not submitted").id();
    target.sandbox.run(&["cancel", &id]).expect(0);
}

#[test]
#[ignore = "needs Slurm"]
fn an_element_can_be_requeued_and_runs_the_code_as_it_was() {
    let mut target = target();
    target.sandbox.write("point", "#!/bin/sh\necho old $1 $SLURM_RESTART_COUNT\n");
    // The first element requeues itself once, from within the batch script.
    let once = r#"[ "$SLURM_ARRAY_TASK_ID$SLURM_RESTART_COUNT" != 0 ] && exec "$real" "$@"; scontrol requeue $SLURM_JOB_ID; exec sleep 1000"#;
    wrap(&mut target, "srun", once);
    let id = sweep(&target, &["-d", "-o", "flags=--requeue"], &["--grid", "x=a,b", "./point", "{x}"]).id();
    target.sandbox.write("point", "#!/bin/sh\necho new\n");
    let status = target.sandbox.run(&["wait", &id, "--json"]).expect(0).json();
    let logs =
        |place: usize| target.sandbox.run(&["logs", status["points"][place]["id"].as_str().unwrap()]).stdout;
    assert_eq!([logs(0), logs(1)], ["old a 1\n", "old b\n"]);
}

#[test]
#[ignore = "needs Slurm"]
fn a_last_element_that_cannot_start_does_not_cancel_the_array() {
    let mut target = target();
    wrap(&mut target, "uname", r#"[ "$SLURM_ARRAY_TASK_ID" = 1 ] && echo riscv64 || exec "$real" "$@""#);
    let go = target.sandbox.dir.join("go");
    let wait = ["sh", "-c", r#"until test -e "$1"; do sleep 0.1; done"#, "{x}", go.to_str().unwrap()];
    let id = sweep(&target, &["-d", "--grid", "x=a,b"], &wait).id();
    wait_for_states(&target.sandbox, &id, &["running", "failed"]);
    target.sandbox.write("go", "");
    target.sandbox.run(&["wait", &id]).expect(1).says("1 succeeded, 1 failed");
}

#[test]
#[ignore = "needs Slurm"]
fn points_that_never_started_are_resumed_with_their_old_code_or_the_new() {
    let mut target = target();
    target.sandbox.write("point", "#!/bin/sh\necho old; exit 1\n");
    wrap(&mut target, "sbatch", r#"[ -e tried ] || hold=--hold; touch tried; exec "$real" $hold "$@""#);
    let id = sweep(&target, &["-d"], &["--grid", "x=a,b", "./point", "{x}"]).id();
    let status = target.sandbox.status(&id);
    slurm("scancel", &[array_of(&status, 0)]);
    wait_for_states(&target.sandbox, &id, &["cancelled"; 2]);

    let run = status["points"][0]["id"].as_str().unwrap();
    target.sandbox.write("point", "#!/bin/sh\necho new\n");
    assert_eq!(target.sandbox.run(&["resume", run]).expect(1).stdout, "old\n");
    sweep(&target, &[], &["--grid", "x=a,b", "./point", "{x}"])
        .expect(2)
        .says("has changed")
        .says("--new-code");
    sweep(&target, &["--keep-code"], &["--grid", "x=a,b", "./point", "{x}"]).expect(1);
    target.sandbox.run(&["resume", &id, "--new-code"]).expect(0);
    assert_eq!(target.sandbox.run(&["logs", run]).stdout, "old\nold\nnew\n");
    assert!(!target.sandbox.run(&["rm", &id]).expect(0).stderr.contains("relative paths"));
}

#[test]
#[ignore = "needs Slurm"]
fn elements_that_slurm_has_forgotten_are_looked_up_in_the_accounts() {
    let mut target = target();
    let id = sweep(&target, &HELD, &["--grid", &grid(3), "echo", "{x}"]).id();
    let status = target.sandbox.status(&id);
    slurm("scancel", &[array_of(&status, 0)]);
    eventually("the accounts", || {
        slurm("sacct", &["-j", array_of(&status, 0)]).contains("CANCELLED").then_some(())
    });
    wrap(&mut target, "squeue", "");
    assert_eq!(column(&target.sandbox.status(&id), "/state"), json!(vec!["cancelled"; 3]));
}

#[test]
#[ignore = "needs Slurm"]
fn an_array_is_found_though_its_client_was_killed_or_its_submission_timed_out() {
    let timeout = "echo 'sbatch: error: Socket timed out on send/recv operation' >&2; exit 1";
    for (after, is_killed) in [("kill -KILL $PPID", true), (timeout, false)] {
        let mut target = target();
        wrap(&mut target, "sbatch", &format!(r#""$real" "$@" >/dev/null; {after}"#));
        let rest = ["--grid", "x=a,b", "echo", "{x}"];
        assert_eq!(sweep(&target, &HELD, &rest).code.is_none(), is_killed);
        let id = sweep(&target, &HELD, &rest).says(": 2 still going").id();
        assert_eq!(queued(&id).len(), 2);
        let files = std::fs::read_dir(target.sandbox.home.join("sweeps").join(&id)).unwrap();
        assert_eq!(files.count(), 2, "only sweep.json and the array's script stay");
        target.sandbox.run(&["cancel", &id]).expect(0);
        assert_eq!(queued(&id), [""; 0]);
    }
}

#[test]
#[ignore = "needs Slurm"]
fn heterogeneous_jobs_keep_to_the_limit_with_no_array() {
    let target = target();
    let job =
        "roles: {a: {command: [echo, '{x}'], resources: {gpus: 1}}, b: {command: [ls]}}\ngrid: {x: [1, 2]}";
    target.sandbox.write("job.yaml", job);
    let status = sweep(&target, &["--json", "--max-parallel", "1"], &["-f", "job.yaml"]).expect(0).json();
    assert_ne!(array_of(&status, 0), array_of(&status, 1));
    assert_eq!(most_at_once(&status), 1);
}

#[test]
#[ignore = "needs Slurm"]
fn a_cluster_that_allows_no_arrays_gets_chains_of_jobs() {
    let mut target = target();
    wrap(&mut target, "scontrol", r#""$real" "$@" | sed 's/^MaxArraySize .*/MaxArraySize = 0/'"#);
    let status = sweep(&target, &["--json", "--max-parallel", "2"], &["--grid", &grid(4), "sleep", "0.{x}"])
        .expect(0)
        .json();
    assert!(
        !column(&status, "/backend_id").to_string().contains('_') && most_at_once(&status) <= 2,
        "{status}"
    );
}

#[test]
#[ignore = "needs Slurm"]
fn inside_an_allocation_the_points_take_turns_in_it() {
    let target = target();
    let script = "#!/bin/sh\n\"$RUNYARD\" sweep -b slurm --max-parallel 1 --grid x=1,2 echo {x}\n";
    target.sandbox.write("inside.sh", script);
    let job = target.sandbox.shell("sbatch --wait --parsable --output=out inside.sh").finish().id();
    let status = target.sandbox.status("last");
    assert_eq!((column(&status, "/backend_id"), most_at_once(&status)), (json!([job, job]), 1));
}
