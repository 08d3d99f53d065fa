//! The commands that work on runs after they were started.

use std::path::Path;

use serde_json::{Value, json};

use crate::harness::{Sandbox, repository};

#[test]
fn status_and_list_have_the_documented_fields() {
    let sandbox = Sandbox::new();
    assert_eq!(sandbox.run(&["list", "--json"]).expect(0).json(), json!([]));
    sandbox.run(&["run", "--name", "first", "true"]).expect(0);
    let id = sandbox.run(&["run", "-d", "--name", "second", "false"]).id();
    let status = sandbox.run(&["wait", &id, "--json"]).expect(1).json();
    for (field, value) in [
        ("id", json!(id)),
        ("name", json!("second")),
        ("backend", json!("local")),
        ("state", json!("failed")),
        ("exit_code", json!(1)),
        ("restarts", json!(0)),
    ] {
        assert_eq!(status[field], value);
    }
    assert!(
        status["backend_id"].is_string()
            && ["dir", "output_dir"].iter().all(|field| Path::new(status[field].as_str().unwrap()).is_dir())
    );
    let list = sandbox.run(&["list", "--json"]).expect(0).json();
    assert_eq!((&list[0], &list[1]["name"]), (&status, &json!("first")));
    assert!(sandbox.run(&["list"]).expect(0).stdout.lines().nth(1).unwrap().starts_with(&id));
    assert_eq!(sandbox.run(&["list", "-n", "0"]).expect(0).stderr, "");
    assert_eq!(sandbox.run(&["why", &id, "--json"]).expect(0).json()["cause"], status["cause"]);
}

#[test]
fn flags_after_a_job_file_are_added_to_its_command_and_a_program_replaces_it() {
    let sandbox = Sandbox::new();
    sandbox.write("list.yaml", "command: [echo, own]");
    sandbox.write("line.yaml", "command: echo own");
    let run = |words: &[&str]| sandbox.run(&[&["run", "-f"], words].concat());
    assert_eq!(run(&["list.yaml", "--", "--lr", "a b"]).expect(0).stdout, "own --lr a b\n");
    assert_eq!(run(&["list.yaml", "--", "echo", "--lr"]).expect(0).stdout, "--lr\n");
    run(&["line.yaml", "--", "--lr"]).expect(2).says("give the whole command");
}

#[test]
fn a_run_is_found_by_a_unique_prefix() {
    let sandbox = Sandbox::new();
    sandbox.run(&["status", "last"]).expect(2).says("there are no runs");
    for name in ["train-a", "train-b"] {
        sandbox.run(&["run", "--name", name, "true"]).expect(0);
    }
    assert_eq!(sandbox.status("train-a")["name"], "train-a");
    assert_eq!(sandbox.status("last")["name"], "train-b");
    sandbox.run(&["status", "train"]).expect(2).says("2 runs");
    sandbox.run(&["rm", "../runs"]).expect(2).says("is not a run's id");
}

#[test]
fn a_run_that_a_worker_starts_is_last_for_that_worker_alone() {
    let sandbox = Sandbox::new();
    let worker = r#""$RUNYARD" run --name inner true && "$RUNYARD" status last --json"#;
    let inner = sandbox.run(&["run", "--name", "outer", "sh", "-c", worker]).expect(0).json();
    let outer = sandbox.status("last");
    assert_eq!([&inner["name"], &outer["name"]], ["inner", "outer"]);
    assert_eq!((&inner["parent"], outer.get("parent")), (&outer["id"], None));
}

#[test]
fn logs_select_ranks_attempts_and_last_lines() {
    let sandbox = Sandbox::new();
    let script = "[ $RANK = 0 ] && exec sleep 1000; seq -f \"$RUNYARD_ATTEMPT.%g\" 3; printf end; exit 1";
    sandbox.run(&["run", "-j", "2", "--restarts", "1", "sh", "-c", script]).expect(1);
    let logs =
        |flags: &str| sandbox.run(&[&["logs", "last"], &flags.split(' ').collect::<Vec<_>>()[..]].concat());
    assert_eq!(logs("--attempt 0").stdout, "[1] 0.1\n[1] 0.2\n[1] 0.3\n[1] end\n");
    assert_eq!(logs("--tail 5").stdout, "[1] end\n[1] 1.1\n[1] 1.2\n[1] 1.3\n[1] end\n");
    assert_eq!(logs("-f --tail 2 --raw").stdout, "1.3\nend\n");
    assert_eq!(logs("--rank 1 --attempt 1 --raw").stdout, "1.1\n1.2\n1.3\nend");
    assert_eq!(
        logs("--tail 1 --json").json(),
        json!({"rank": 1, "attempt": 1, "stream": "stdout", "text": "end"})
    );
    assert_eq!(logs("--rank 0").expect(0).stdout, "");
    logs("--rank 2").expect(2).says("from 0 to 1");
    logs("--attempt 2").expect(2).says("from 0 to 1");
}

#[test]
fn a_running_run_cannot_be_resumed_or_removed() {
    let sandbox = Sandbox::new();
    let id = sandbox.run(&["run", "-d", "sleep", "1000"]).id();
    for command in ["resume", "rm"] {
        sandbox.run(&[command, &id]).expect(2).says(&format!("runyard cancel {id}"));
    }
    assert_eq!(sandbox.run(&["cancel", &id, "--json"]).expect(0).json()["state"], "cancelled");
    sandbox.run(&["cancel", &id]).expect(0).says("nothing to cancel");
}

#[test]
fn of_many_resumes_at_once_one_wins() {
    let sandbox = Sandbox::new();
    sandbox
        .run(&["run", "sh", "-c", "echo attempt $RUNYARD_ATTEMPT; [ $RUNYARD_ATTEMPT = 0 ] || sleep 1000"])
        .expect(0);
    let racers: Vec<_> = (0..6).map(|_| sandbox.start(&["resume", "-d", "last"])).collect();
    let mut codes: Vec<_> = racers.into_iter().filter_map(|racer| racer.finish().code).collect();
    codes.sort_unstable();
    assert_eq!(codes, [0, 2, 2, 2, 2, 2]);
    assert_eq!(sandbox.wait_for_log("last", "attempt", 2), "attempt 0\nattempt 1\n");
}

#[test]
fn cp_copies_from_the_output_folder_and_rm_keeps_it() {
    let sandbox = Sandbox::new();
    let script =
        r#"cd "$RUNYARD_OUTPUT_DIR"; mkdir -p steps/1; echo weights > steps/1/model; ln -s steps/1 latest"#;
    sandbox.run(&["run", "sh", "-c", script]).expect(0);
    for (source, destination, copy) in [
        ("last:steps/1/model", "m", "m"),
        ("last:latest", ".", "latest/model"),
        ("last:", "all", "all/steps/1/model"),
    ] {
        sandbox.run(&["cp", source, destination]).expect(0);
        assert_eq!(sandbox.read(copy), "weights\n");
    }
    sandbox.run(&["cp", "last:step", "."]).expect(2).says("did you mean `steps`?");
    sandbox.run(&["cp", "last:../..", "."]).expect(2).says("outside");
    let output = sandbox.status("last")["output_dir"].as_str().unwrap().to_owned();
    sandbox.run(&["cp", "last:steps", &format!("{output}/steps/1")]).expect(2).says("into itself");

    sandbox.run(&["rm", "last"]).expect(0).says(&output);
    assert_eq!(sandbox.run(&["list", "--json"]).json(), json!([]));
    assert!(Path::new(&output).join("steps/1/model").exists());
}

#[test]
fn a_damaged_or_newer_record_spoils_no_other() {
    let sandbox = Sandbox::new();
    for (name, header) in [("good", None), ("torn", Some("{\"form")), ("newer", Some("{\"format\": 99}"))] {
        let dir = sandbox.run(&["run", "--json", "--name", name, "true"]).expect(0).json()["dir"].clone();
        header.inspect(|header| {
            std::fs::write(Path::new(dir.as_str().unwrap()).join("run.json"), header).unwrap()
        });
    }
    let list = sandbox.run(&["list", "--json"]).expect(0).says("is damaged").says("upgrade runyard").json();
    assert_eq!((list.as_array().unwrap().len(), &list[0]["name"]), (1, &json!("good")));
    sandbox.run(&["rm", "torn"]).expect(0);
    sandbox.run(&["rm", "newer"]).expect(125).says("upgrade runyard");
}

/// Copies a folder of `tests/records`, which were all made in /tmp/sample, to `place` in a new home.
fn with_sample(name: &str, place: &str) -> Sandbox {
    let mut sandbox = Sandbox::new();
    sandbox.set("SAMPLE", repository().join("crates/runyard/tests/records").join(name).to_str().unwrap());
    sandbox.set("PLACE", sandbox.home.join(place).to_str().unwrap());
    let copy = r#"mkdir -p "$PLACE" && cp -a "$SAMPLE/." "$PLACE" &&
        sed -i "s|/tmp/sample|$PWD|" "$RUNYARD_HOME"/runs/*/{run,plan}.json"#;
    sandbox.shell(copy).finish().expect(0);
    sandbox
}

#[test]
fn tasks_of_format_1_open_whole_and_are_resumed() {
    let sandbox = with_sample("format-1-tasks", "runs/sample");
    let tasks = &sandbox.status("sample")["tasks"];
    assert_eq!(["succeeded", "failed", "held_back", "retried"].map(|count| &tasks[count]), [2, 1, 1, 1]);
    let logs = sandbox.run(&["logs", "sample", "--task", "greet/2"]).expect(0).stdout;
    assert!(logs.ends_with("hello c\n") && logs.lines().count() == 1, "{logs}");
    sandbox.run(&["report", "sample"]).expect(0);

    // The items are in the record alone.
    sandbox.write("mended", "");
    let resumed = sandbox.run(&["resume", "sample"]).expect(0);
    assert_eq!(resumed.stdout, "[greet/1] hello b\n[after] done\n");
}

#[test]
fn a_sweep_of_format_1_opens_whole() {
    let sandbox = with_sample("format-1-sweep", ".");
    let status = sandbox.status("grid-sweep");
    let facts = |point: &Value| json!([point["values"]["x"], point["state"], point["metrics"]["loss"]]);
    let points = Vec::from_iter(status["points"].as_array().unwrap().iter().map(facts));
    assert_eq!(points, [json!(["0", "succeeded", 0.0]), json!(["1", "failed", 0.1])]);
    sandbox.run(&["resume", "grid-sweep"]).expect(1).says("1 resumed, 1 already succeeded");
}

#[test]
fn a_record_of_format_1_opens_whole() {
    let sandbox = with_sample("format-1", "runs/sample-1");
    let account = sandbox.run(&["why", "sample-1", "--json"]).expect(0).json();
    assert_eq!(
        (&account["state"], &account["restarts"], &account["cause"]["rank"]),
        (&json!("failed"), &json!(1), &json!(1))
    );
    let events: Vec<&Value> =
        account["events"].as_array().unwrap().iter().map(|event| &event["event"]).collect();
    assert_eq!(json!(events), json!(["gathered", "started", "failed", "restarting", "started", "failed"]));
    assert_eq!(
        sandbox.run(&["logs", "sample-1"]).expect(0).says("[1] broken").stdout,
        "[0] attempt 0\n[0] attempt 1\n"
    );
}

#[test]
fn a_dry_run_shows_the_agents_and_starts_nothing() {
    let sandbox = Sandbox::new();
    let shown = sandbox.run(&["run", "--dry-run", "-j", "2x4", "touch", "started"]).expect(0).stdout;
    assert!(
        shown.contains("2x4 of touch started") && shown.matches(" agent --record ").count() == 2,
        "{shown}"
    );
    assert!(!sandbox.home.exists() && !sandbox.dir.join("started").exists());
}

#[test]
fn the_schema_and_completions_cover_the_interface() {
    let sandbox = Sandbox::new();
    let schema = sandbox.run(&["schema"]).expect(0).json();
    assert!(
        schema["properties"]["restarts"].is_object()
            && schema["$defs"]["Role"]["properties"]["after"].is_object()
    );
    assert_eq!(schema["additionalProperties"], false);
    let completed = r#"source <("$RUNYARD" completions bash); COMP_WORDS=(runyard run --rest); COMP_CWORD=2; _runyard runyard --rest run; echo $COMPREPLY"#;
    assert_eq!(sandbox.shell(completed).finish().expect(0).stdout, "--restarts\n");
}

#[test]
fn the_examples_run() {
    let sandbox = Sandbox::new();
    std::os::unix::fs::symlink(repository().join("examples"), sandbox.dir.join("examples")).unwrap();
    let last_line =
        |arguments: &[&str]| sandbox.run(arguments).expect(0).stdout.lines().last().unwrap().to_owned();
    let undisturbed = last_line(&["run", "-j", "2x2", "examples/train.py"]);
    assert!(undisturbed.starts_with("[0] accuracy 9"), "{undisturbed}");
    assert_eq!(last_line(&["run", "-f", "examples/train.yaml"]), undisturbed);
    assert!(last_line(&["run", "-f", "examples/roles.yaml"]).contains("pays best"));
}

#[test]
fn rm_removes_read_only_folders() {
    let sandbox = Sandbox::new();
    sandbox
        .run(&["run", "sh", "-c", r#"cd "$RUNYARD_OUTPUT_DIR"; mkdir -p cache/a; chmod 555 cache"#])
        .expect(0);
    // Root ignores permissions unless it gives that right up.
    let as_a_user =
        r#"$([ $UID != 0 ] || echo setpriv --bounding-set -dac_override) "$RUNYARD" rm last --output"#;
    sandbox.shell(as_a_user).finish().expect(0);
    assert!(sandbox.has_no_runs());
}
