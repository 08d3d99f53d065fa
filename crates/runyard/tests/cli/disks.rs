//! Disks that are full for a while, and quotas that a file server reports late.

use std::fs;

use runyard::core::record::Record;
use serde_json::json;

use crate::harness::Sandbox;

/// While the project has a file `full`, paths with `part` in them are over their quota.
fn with_late_quota(part: &str) -> Sandbox {
    let mut sandbox = Sandbox::new();
    let source = sandbox.write("quota.c", include_str!("late_quota.c"));
    // The loader splits its list at spaces.
    let library = sandbox.dir.with_file_name("quota.so");
    assert!(
        sandbox
            .program("cc")
            .args(["-shared", "-fPIC", "-o"])
            .args([&library, &source])
            .status()
            .unwrap()
            .success()
    );
    sandbox.set("LD_PRELOAD", library.to_str().unwrap());
    sandbox.set("QUOTA_DIR", part);
    sandbox.set("QUOTA_SWITCH", &sandbox.dir.join("full").display().to_string());
    sandbox
}

fn record(sandbox: &Sandbox) -> Record {
    Record::at(sandbox.status("last")["dir"].as_str().unwrap())
}

/// It logs a bad loss, has the quota used up, and logs a good one. Then it runs its arguments.
const TRAINER: &str = r#"#!/bin/sh
echo first; echo '{"loss": 9}' >> "$RUNYARD_METRICS"
log=$RUNYARD_HOME/runs/$RUNYARD_RUN_ID/logs/rank0.attempt0
until [ -s "$log.metrics" ] && [ -s "$log.stdout" ]; do sleep 0.02; done
touch full
echo second; echo '{"loss": 1}' >> "$RUNYARD_METRICS"
until grep -q quota "$RUNYARD_HOME/runs/$RUNYARD_RUN_ID/backend.0.log"; do sleep 0.05; done
"$@"
echo last
"#;

#[test]
fn a_quota_that_is_reported_late_empties_no_file() {
    let sandbox = with_late_quota(" home/");
    sandbox.run(&["run", "sh", "-c", "[ $RUNYARD_ATTEMPT = 1 ]"]).expect(1);
    let header = record(&sandbox).dir().join("run.json");
    let before = fs::read(&header).unwrap();
    let full = sandbox.write("full", "");
    sandbox.run(&["resume", "last"]).expect(125).says("quota");
    sandbox.run(&["run", "true"]).expect(125).says("quota");
    fs::remove_file(full).unwrap();
    assert_eq!(fs::read(&header).unwrap(), before);
    assert_eq!(sandbox.run(&["list", "--json"]).json().as_array().unwrap().len(), 1);
    sandbox.run(&["resume", "last"]).expect(0);
}

#[test]
fn output_that_a_quota_has_refused_is_written_once_there_is_room() {
    let sandbox = with_late_quota("/logs/");
    sandbox.write("train.sh", TRAINER);
    let id = sandbox.run(&["run", "-d", "./train.sh", "rm", "full"]).id();
    sandbox.run(&["wait", &id]).expect(0).says("quota");
    let logs = sandbox.run(&["logs", &id]).expect(0);
    assert_eq!((logs.stdout.as_str(), logs.stderr.contains("gap")), ("first\nsecond\nlast\n", false));
    assert_eq!(
        fs::read_to_string(record(&sandbox).logs_dir().join("rank0.attempt0.stdout")).unwrap(),
        logs.stdout
    );
    let metrics = record(&sandbox).metrics();
    assert_eq!((json!(metrics.latest().unwrap()), metrics.has_gap().unwrap()), (json!({"loss": 1}), false));
}

#[test]
fn output_that_is_nowhere_is_marked_as_a_gap() {
    let sandbox = with_late_quota("/logs/");
    sandbox.write("train.sh", TRAINER);
    let id = sandbox.run(&["run", "-d", "./train.sh", "true"]).id();
    sandbox.run(&["wait", &id]).expect(0);
    let logs = sandbox.run(&["logs", &id]).expect(0);
    // The last line is saved only if the agent has learnt by then that this file is refused too.
    let missing = match logs.stdout.as_str() {
        "first\nlast\n" => "second\n",
        "first\n" => "second\nlast\n",
        other => panic!("{other:?}"),
    };
    logs.says(&format!(" {} byte(s) of rank 0's stdout in attempt 0 are missing", missing.len()));
    assert!(sandbox.run(&["why", &id]).stdout.contains("rank 0's metrics in attempt 0 are missing"));
    assert!(record(&sandbox).metrics().has_gap().unwrap());
}

#[test]
fn output_that_only_the_backends_log_has_is_merged() {
    let sandbox = Sandbox::new();
    // A link to nowhere keeps a file from being made, and looks like none.
    let worker = r#"
for stream in stdout metrics; do ln -s no/where "$RUNYARD_HOME/runs/$RUNYARD_RUN_ID/logs/rank0.attempt0.$stream"; done
seq 3; printf unended; echo '{"loss": 9}' >> "$RUNYARD_METRICS"; echo '{"loss": 1}' >> "$RUNYARD_METRICS""#;
    let id = sandbox.run(&["run", "-d", "sh", "-c", worker]).id();
    sandbox.run(&["wait", &id]).expect(0);
    let logs = sandbox.run(&["logs", &id]).expect(0);
    assert_eq!((logs.stdout.as_str(), logs.stderr.contains("gap")), ("1\n2\n3\nunended", false));
    let metrics = record(&sandbox).metrics();
    assert_eq!((json!(metrics.latest().unwrap()), metrics.has_gap().unwrap()), (json!({"loss": 1}), false));
    let report = sandbox.run(&["report", &id, "--json"]).json();
    assert_eq!(
        (&report["metrics"][0]["count"], &report["output"][3]["text"]),
        (&json!(2), &json!("unended"))
    );
}

#[test]
#[ignore = "needs namespaces"]
fn a_disk_that_is_full_for_a_moment_changes_no_winner() {
    let sandbox = Sandbox::new();
    // The winner's first metric would lose. Its last is logged while the disk is full, and is the first of a page.
    sandbox.write(
        "train.sh",
        r#"#!/bin/sh
[ $1 = loser ] && exec echo '{"loss": 5}' >> "$RUNYARD_METRICS"
record="$RUNYARD_HOME/runs/$RUNYARD_RUN_ID"
printf '%4095s\n' '{"loss": 9}' >> "$RUNYARD_METRICS"
until [ -s "$record/logs/rank0.attempt0.metrics" ]; do sleep 0.02; done
cat /dev/zero > "$RUNYARD_OUTPUT_DIR/filler" 2>/dev/null
echo during; echo '{"loss": 1}' >> "$RUNYARD_METRICS"
sleep 0.5; rm "$RUNYARD_OUTPUT_DIR/filler"
echo after
"#,
    );
    sandbox.write(
        "full.sh",
        r#"#!/bin/sh -e
mkdir "$RUNYARD_HOME"
mount -t tmpfs -o size=2m tmpfs "$RUNYARD_HOME"
"$RUNYARD" sweep --max-parallel 1 --grid who=loser,winner --best loss:min --json ./train.sh {who}
"$RUNYARD" logs "$(basename "$(dirname "$(dirname "$(ls "$RUNYARD_HOME"/runs/*/logs/*.stdout)")")")"
"#,
    );
    let stdout = sandbox.shell("unshare --map-root-user --mount ./full.sh").finish().expect(0).stdout;
    let (best, logs) = stdout.split_once('\n').unwrap();
    assert!(best.contains(r#""who":"winner""#) && logs == "during\nafter\n", "{stdout}");
}

#[test]
fn a_metric_may_be_named_time() {
    let sandbox = Sandbox::new();
    let worker = "import runyard\nfor step in range(3):\n    runyard.log(time=0.5 + step, loss=1)";
    sandbox.run(&["run", "python3", "-c", worker]).expect(0);
    let report = sandbox.run(&["report", "last", "--json"]).json();
    let time = &report["metrics"][1];
    assert_eq!(json!([time["name"], time["last"], time["axis"]]), json!(["time", 2.5, "seconds"]));
}

#[test]
fn a_last_metric_that_is_not_json_makes_no_winner_of_an_earlier_one() {
    let sandbox = Sandbox::new();
    let worker = r#"printf '{"loss": %s}\n' 1 {last} >> "$RUNYARD_METRICS""#;
    let best = |grid| sandbox.run(&["sweep", "--grid", grid, "--best", "loss:min", "sh", "-c", worker]);
    assert!(best("last=nan,5").expect(0).stdout.contains("last=5"));
    best("last=.5,5").expect(1).says("not JSON");
}
