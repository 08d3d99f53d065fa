//! When a sweep takes a point for done, and what it does after an edit.

use serde_json::{Value, json};

use crate::harness::{Finished, Sandbox};
use crate::sweeps::column;

/// Logs the project's `factor` times its value, and fails once for 2.
const TRAIN: &str = r#"
import json, os, sys
x = int(sys.argv[1])
if x == 2 and os.environ["RUNYARD_ATTEMPT"] == "0":
    sys.exit(1)
score = x * json.load(open(os.path.join(os.path.dirname(__file__), "config.json")))["factor"]
print(json.dumps({"score": score}), file=open(os.environ["RUNYARD_METRICS"], "a"))
print(score, file=open(os.path.join(os.environ["RUNYARD_OUTPUT_DIR"], "checkpoint"), "w"))
print(score, file=open("relative.txt", "w"))
"#;

fn configure(sandbox: &Sandbox, folder: &str, factor: u32) {
    sandbox.write(&format!("{folder}/train.py"), TRAIN);
    sandbox.write(&format!("{folder}/config.json"), &json!({"factor": factor}).to_string());
}

fn project() -> Sandbox {
    let sandbox = Sandbox::new();
    configure(&sandbox, ".", 10);
    sandbox
}

fn sweep(sandbox: &Sandbox, flags: &str) -> Finished {
    sandbox.shell(&format!(r#""$RUNYARD" sweep --json {flags} train.py {{x}}"#)).finish()
}

fn scores(finished: Finished) -> Value {
    column(&finished.expect(0).json(), "/metrics/score")
}

#[test]
fn another_project_or_site_has_points_of_its_own() {
    let sandbox = project();
    configure(&sandbox, "../other", 100);
    sandbox.write("../team.yaml", "{a: {}, b: {}}");
    let first = sweep(&sandbox, "--grid x=1,2").expect(1).json();
    let other = sandbox.shell(r#"cd ../other; "$RUNYARD" sweep --json --grid x=1,2 train.py {x}"#).finish();
    let other = other.expect(1).says("2 submitted").json();
    assert_ne!(other["id"], first["id"]);
    assert_eq!(column(&other, "/metrics/score"), json!([100, null]));
    for site in ["a", "b"] {
        let line = format!(
            r#"RUNYARD_CONFIG=../team.yaml "$RUNYARD" sweep --cluster {site} --grid x=1 train.py {{x}}"#
        );
        sandbox.shell(&line).finish().expect(0).says("1 submitted");
    }
}

#[test]
fn an_edit_is_refused_until_the_user_chooses_the_code() {
    let sandbox = project();
    let first = sweep(&sandbox, "--grid x=1,2").expect(1).json();
    configure(&sandbox, ".", 20);
    sandbox.write("new.txt", "");
    let refused = sweep(&sandbox, "--grid x=1,2").expect(2).says(":\n  config.json\n  new.txt\n");
    refused.says("--keep-code").says("--new-code").says("--rerun");
    assert_eq!(column(&sandbox.status("last"), "/resumes"), json!([0, 0]));

    assert_eq!(scores(sweep(&sandbox, "--keep-code --grid x=1,2,3")), json!([10, 20, 30]));
    assert!(!sandbox.run(&["status", "last"]).stdout.contains("CODE"));
    assert_eq!(
        scores(sweep(&sandbox, "--new-code --grid x=1,4").says("different versions")),
        json!([10, 80])
    );
    let versions = column(&sandbox.status("last"), "/code");
    assert_ne!(versions[0], versions[1]);
    for flags in [&[][..], &["--csv"]] {
        let table = sandbox.run(&[&["status", "last"], flags].concat()).stdout;
        assert!(
            table.lines().skip(1).zip(0..).all(|(row, at)| row.contains(versions[at].as_str().unwrap())),
            "{table}"
        );
    }
    sweep(&sandbox, "--grid x=1,4").expect(0).says("2 already succeeded");

    let rerun = sweep(&sandbox, "--rerun --grid x=1,2").expect(1).json();
    assert_ne!(rerun["id"], first["id"]);
    assert_eq!(scores(sweep(&sandbox, "--grid x=1,2").says(rerun["id"].as_str().unwrap())), json!([20, 40]));
    assert_eq!(column(&sandbox.status(first["id"].as_str().unwrap()), "/metrics/score"), json!([10, 20]));
}

#[test]
fn new_code_reaches_the_points_that_are_resumed() {
    for resume in ["sweep --new-code --grid x=1,2 train.py {x}", "resume last --new-code"] {
        let sandbox = project();
        sweep(&sandbox, "--grid x=1,2").expect(1);
        configure(&sandbox, ".", 20);
        sandbox.run(&Vec::from_iter(resume.split(' '))).expect(0).says("different versions");
        assert_eq!(scores(sweep(&sandbox, "--grid x=1,2")), json!([10, 40]));
    }
}

#[test]
fn a_script_above_the_folder_is_frozen_and_compared() {
    let sandbox = project();
    sandbox.write("runs/.keep", "");
    let sweep = |flags: &str| {
        sandbox
            .shell(&format!(r#"cd runs; "$RUNYARD" sweep --json {flags} --grid x=1,2 ../train.py {{x}}"#))
            .finish()
    };
    sweep("").expect(1);
    configure(&sandbox, ".", 20);
    sandbox.write("train.py", "raise SystemExit(9)");
    sweep("").expect(2).says("\n  ../config.json\n  ../train.py\n");
    assert_eq!(scores(sweep("--keep-code")), json!([10, 20]));
}

#[test]
fn a_large_file_of_the_same_size_is_compared_too() {
    let sandbox = project();
    sandbox.write("table.csv", &"a".repeat(2 << 20));
    sweep(&sandbox, "--grid x=1").expect(0);
    sandbox.write("table.csv", &"b".repeat(2 << 20));
    sweep(&sandbox, "--grid x=1").expect(2).says("table.csv");
}

#[test]
fn new_items_make_other_points() {
    let sandbox = Sandbox::new();
    let list = sandbox.write("../elsewhere/items", "a\n");
    let job = json!({"grid": {"x": [1]}, "tasks": {"t": {"lines": list, "command": ["echo", "{x}", "{}"]}}});
    sandbox.write("job.yaml", &job.to_string());
    sandbox.run(&["sweep", "-f", "job.yaml"]).expect(0);
    sandbox.run(&["sweep", "-f", "job.yaml"]).expect(0).says("1 already succeeded");
    sandbox.write("../elsewhere/items", "a\nb\n");
    let status = sandbox.run(&["sweep", "--json", "-f", "job.yaml"]).expect(0).says("1 submitted").json();
    assert_eq!(sandbox.run(&["logs", status["points"][0]["id"].as_str().unwrap()]).stdout.lines().count(), 2);
}

#[test]
fn what_points_and_runyards_commands_wrote_is_no_edit() {
    for flags in ["--grid x=1,3", "--in-place --grid x=1,3"] {
        let sandbox = project();
        let status = sweep(&sandbox, flags).expect(0).json();
        let run = status["points"][1]["id"].as_str().unwrap();
        let exports = format!(
            r#"set -e; r=$RUNYARD; "$r" report {run}; "$r" cp {run}:checkpoint .; "$r" cp {run}: best; "$r" status last --csv >table.csv"#
        );
        sandbox.shell(&exports).finish().expect(0);
        let line = format!(
            r#""$RUNYARD" sweep --json {flags} train.py {{x}} >again.json
            {{ until [ -e ../opened$$ ]; do sleep 0.01; done; "$RUNYARD" status last; }} | tee t.txt ../opened$$"#
        );
        for _ in 0..2 {
            sandbox.shell(&line).finish().expect(0).says("2 already succeeded");
        }
        configure(&sandbox, ".", 20);
        sweep(&sandbox, flags).expect(2).says(":\n  config.json\n  help");
    }
}

#[test]
fn rm_keeps_the_runs_that_another_sweep_lists() {
    let sandbox = project();
    let narrow = sweep(&sandbox, "--grid x=1,3").expect(0).json();
    let wide = sweep(&sandbox, "--grid x=3,4").expect(0).json();
    let exists = |status: &Value| {
        let points = status["points"].as_array().unwrap().iter();
        Vec::from_iter(points.map(|point| {
            std::path::Path::new(point["output_dir"].as_str().unwrap()).join("checkpoint").exists()
        }))
    };
    sandbox.run(&["rm", "--output", narrow["id"].as_str().unwrap()]).expect(0).says("kept 1 run(s)");
    assert_eq!((exists(&narrow), exists(&wide)), (vec![false, true], vec![true, true]));
    sandbox.run(&["rm", "--output", wide["id"].as_str().unwrap()]).expect(0);
    assert!(sandbox.has_no_runs());
}

#[test]
fn the_rest_of_the_repository_and_ignored_inputs_are_compared() {
    let sandbox = Sandbox::new();
    sandbox.write(".gitignore", "*.local\n");
    sandbox.write("exp/.keep", "");
    let edit = |text: &str| ["lib/kit.py", "exp/settings.local"].map(|name| sandbox.write(name, text));
    edit("1");
    crate::snapshot::commit_all(&sandbox, ".");
    let sweep = || sandbox.shell(r#"cd exp; "$RUNYARD" sweep --grid x=1 echo {x}"#).finish();
    sweep().expect(0);
    edit("2");
    sweep().expect(2).says("\n  ../lib/kit.py\n  settings.local\n");
}

#[test]
fn a_waiting_point_does_not_run_on_a_large_file_that_has_changed() {
    let sandbox = Sandbox::new();
    sandbox.write("table.csv", &"a".repeat(2 << 20));
    let go = sandbox.dir.with_file_name("go");
    let wait = r#"until test -e "$1"; do sleep 0.05; done"#;
    let id = sandbox
        .run(&[
            "sweep",
            "-d",
            "--max-parallel",
            "1",
            "--grid",
            "x=1,2",
            "sh",
            "-c",
            wait,
            "{x}",
            go.to_str().unwrap(),
        ])
        .id();
    crate::sweeps::wait_for_states(&sandbox, &id, &["running", "pending"]);
    sandbox.write("table.csv", "b");
    sandbox.write("../go", "");
    let status = sandbox.run(&["wait", &id, "--json"]).expect(1).json();
    assert!(
        status["points"][1]["cause"]["message"].as_str().unwrap().contains("table.csv has changed"),
        "{status}"
    );
}

#[test]
fn points_do_not_resume_from_the_checkpoint_of_a_trial_run_but_read_what_another_script_prepared() {
    let sandbox = Sandbox::new();
    sandbox.write(".gitignore", "out\ndata\n");
    sandbox.write("prepare.py", "open('data', 'w').write('data')");
    let train = "import os; print(open('data').read(), os.path.exists('out/last')); os.makedirs('out', exist_ok=True); open('out/last', 'w')";
    sandbox.write("train.py", train);
    ["prepare.py", "train.py"].iter().for_each(|script| drop(sandbox.run(&["run", script]).expect(0)));
    let status = sweep(&sandbox, "--grid x=1").expect(0).says("names them: out/last").json();
    assert_eq!(sandbox.run(&["logs", status["points"][0]["id"].as_str().unwrap()]).stdout, "data False\n");
}

#[test]
fn a_checkpoint_that_other_arguments_made_is_neither_used_nor_missed_unasked() {
    let sandbox = Sandbox::new();
    sandbox.write(".gitignore", "out\n");
    let train = r#"
import os, sys
if sys.argv[1] == "--prepare":
    os.mkdir("out"), open("out/vocabulary", "w").write("words"), open("out/model.pt", "w").write("weights")
print(open("out/vocabulary").read(), os.path.exists("out/model.pt") and open("out/model.pt").read())
"#;
    sandbox.write("train.py", train);
    sandbox.run(&["run", "train.py", "--prepare"]).expect(0);
    let advice = sweep(&sandbox, "--grid x=1").expect(1).json()["points"][0]["advice"].take();
    assert!(advice.as_str().unwrap().contains("--exclude out/model.pt"), "{advice}");
    for (flag, expected) in [("--include", "words weights\n"), ("--exclude", "words False\n")] {
        let status = sweep(&sandbox, &format!("--rerun {flag} out/model.pt --grid x=1")).expect(0).json();
        assert_eq!(sandbox.run(&["logs", status["points"][0]["id"].as_str().unwrap()]).stdout, expected);
    }
}

#[test]
fn a_library_beside_a_project_outside_git_is_frozen_and_compared() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "train.py",
        &TRAIN.replace("score = x *", "sys.path.append('..')\nimport kit.scale\nscore = x * kit.scale.BY *"),
    );
    sandbox.write("config.json", r#"{"factor": 1}"#);
    let edit = |by: u32| {
        sandbox.write("../kit/scale.py", &format!("from units import ONE\nBY = ONE * {by}"));
        sandbox.write("../units.py", &format!("ONE = {by}"));
        sandbox.write("../unrelated/a.py", &by.to_string());
    };
    edit(2);
    sweep(&sandbox, "--grid x=1,2").expect(1);
    edit(3);
    sweep(&sandbox, "--grid x=1,2").expect(2).says(":\n  ../kit/scale.py\n  ../units.py\n  help");
    assert_eq!(scores(sweep(&sandbox, "--keep-code --grid x=1,2")), json!([4, 8]));
}

#[test]
fn an_inherited_variable_that_the_code_reads_is_compared() {
    let sandbox = Sandbox::new();
    sandbox.write("train.py", "import os; print(os.environ.get('WIDTH'), os.environ.get('HF_TOKEN'))");
    let sweep = |variables: &str, flags: &str| {
        sandbox.shell(&format!(r#"{variables} "$RUNYARD" sweep {flags} train.py {{x}}"#)).finish()
    };
    sweep("WIDTH=1 HF_TOKEN=a DEPTH=1", "--grid x=1").expect(0);
    sweep("WIDTH=1 HF_TOKEN=b DEPTH=2", "--grid x=1").expect(0).says("1 already succeeded");
    for variables in ["WIDTH=2", ""] {
        sweep(variables, "--grid x=1").expect(2).says(":\n  $WIDTH\n");
    }
    sweep("WIDTH=2", "--keep-code --grid x=1,2").expect(2).says("set it as it was");
}
