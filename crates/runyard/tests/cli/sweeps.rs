//! Sweeps: what is the same on every backend, on the local one.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::conformance::Target;
use crate::harness::{Running, Sandbox, eventually, processes_with, repository, require};

/// Notes each start in `started`, and fails while the file `bad.POINT` exists. Both are in the project.
const NOTED: &str = r#"#!/bin/sh
cd "$PROJECT"; echo "$1" >>started; echo "$1" >>"$RUNYARD_OUTPUT_DIR/attempts"; test ! -e "bad.$1"
"#;

pub fn column(status: &Value, pointer: &str) -> Value {
    let points = status["points"].as_array().unwrap();
    points.iter().map(|point| point.pointer(pointer).cloned().unwrap_or_default()).collect()
}

pub fn wait_for_states(sandbox: &Sandbox, id: &str, states: &[&str]) -> Value {
    eventually(&format!("{states:?}"), || {
        Some(sandbox.status(id)).filter(|status| column(status, "/state") == json!(states))
    })
}

/// The most runs that were ever going at one moment.
pub fn most_at_once(status: &Value) -> usize {
    let times =
        |pointer| -> Vec<jiff::Timestamp> { serde_json::from_value(column(status, pointer)).unwrap() };
    let spans: Vec<_> = times("/started").into_iter().zip(times("/ended")).collect();
    let at = |time| spans.iter().filter(|(started, ended)| (started..ended).contains(&time)).count();
    spans.iter().map(|(started, _)| at(started)).max().unwrap()
}

fn started(sandbox: &Sandbox) -> String {
    let text = sandbox.read("started");
    let mut lines: Vec<&str> = text.lines().collect();
    lines.sort_unstable();
    lines.join(" ")
}

fn noted() -> Sandbox {
    let mut sandbox = Sandbox::new();
    sandbox.set("PROJECT", &sandbox.dir.clone().to_string_lossy());
    sandbox.write(".gitignore", "started\ngo\nbad.*\n");
    sandbox.write("noted", NOTED);
    sandbox
}

impl Target {
    /// `runyard sweep` on this backend.
    pub fn sweep(&self, rest: &[&str]) -> Running {
        let mut arguments = self.arguments(rest);
        arguments[0] = "sweep";
        self.sandbox.start(&arguments)
    }

    pub fn a_detached_sweep_keeps_to_its_limit_and_resumes_what_failed(&self) {
        let script = r#"
import json, os, sys
assert os.listdir(".").count("mine") <= int(os.environ["RUNYARD_ATTEMPT"])
open("mine", "w").close()
with open(os.environ["RUNYARD_METRICS"], "a") as file:
    print(json.dumps({"size": len(sys.argv[1]), "seen": sys.argv[1]}), file=file)
sys.exit(sys.argv[1] == "b" and os.environ["RUNYARD_ATTEMPT"] == "0")
"#;
        self.sandbox.write("point.py", script);
        let odd = "$(a) %j #SBATCH 'x,y'";
        let (name, grid) = (format!("limited{}", std::process::id()), format!("x=b,{odd},ccc"));
        let arguments = ["-d", "--name", &name, "--max-parallel", "1", "--grid", &grid, "point.py", "{x}"];
        let id = self.sweep(&arguments).finish().id();
        let status =
            self.sandbox.run(&["wait", &id, "--json"]).expect(1).says("2 succeeded, 1 failed").json();
        assert_eq!(column(&status, "/metrics/seen"), json!(["b", odd, "ccc"]));
        assert_eq!(most_at_once(&status), 1);

        assert_eq!(self.sweep(&arguments).finish().says("1 resumed, 2 already succeeded").id(), id);
        let again = self.sandbox.run(&["wait", &id, "--json"]).expect(0).json();
        assert_eq!(
            (column(&again, "/id"), column(&again, "/resumes")),
            (column(&status, "/id"), json!([1, 0, 0]))
        );
        let best = self.sandbox.run(&["status", &id, "--best", "size:max", "--json"]).expect(0).json();
        assert_eq!(best["values"]["x"], odd);
        self.expect_nothing_left_of(&again);
    }

    pub fn a_cancelled_sweep_starts_no_more_points(&self) {
        let script = r#"echo '{"up": 1}' >>"$RUNYARD_METRICS"; exec sleep 1000"#;
        let name = format!("cancelled{}", std::process::id());
        let arguments =
            ["-d", "--name", &name, "--max-parallel", "2", "--grid", "x=1,2,3,4", "sh", "-c", script, "{x}"];
        let id = self.sweep(&arguments).finish().id();
        wait_for_states(&self.sandbox, &id, &["running", "running", "pending", "pending"]);
        eventually("metrics", || {
            (column(&self.sandbox.status(&id), "/metrics/up") == json!([1, 1, null, null])).then_some(())
        });
        self.sweep(&arguments).finish().expect(0).says(": 4 still going");

        // The place of a point that is cancelled goes to the next that still wants it.
        let runs = column(&self.sandbox.status(&id), "/id");
        for place in [2, 0] {
            self.sandbox.run(&["cancel", runs[place].as_str().unwrap()]).expect(0);
        }
        wait_for_states(&self.sandbox, &id, &["cancelled", "running", "cancelled", "running"]);
        self.sandbox.run(&["resume", "-d", &id]).expect(0).says("2 resumed, 2 still going");
        let status = self.sandbox.run(&["cancel", &id, "--json"]).expect(0).says("4 cancelled").json();
        assert!(
            status["points"][0]["started"].is_null() && status["points"][2]["started"].is_null(),
            "{status}"
        );
        self.sandbox.run(&["wait", &id]).expect(130);
        self.expect_nothing_left_of(&status);
    }

    fn expect_nothing_left_of(&self, sweep: &Value) {
        for point in sweep["points"].as_array().unwrap() {
            eventually("the backend to let go", || (self.leftovers)(point).trim().is_empty().then_some(()));
        }
        let id = sweep["id"].as_str().unwrap();
        eventually("the sweep's own process to end", || processes_with(id).is_empty().then_some(()));
    }
}

#[test]
fn a_point_is_the_same_in_any_order_in_any_grid_and_with_more_memory() {
    let sandbox = noted();
    let sweep = |flags: &str| {
        sandbox
            .shell(&format!(r#""$RUNYARD" sweep --json {flags} ./noted {{a}}{{b}}"#))
            .finish()
            .expect(0)
            .json()
    };
    let first = sweep("--grid a=1,2 --grid b=x,y -e A=1 -e B=2");
    assert_eq!(column(&first, "/values/b"), json!(["x", "y", "x", "y"]));
    assert_eq!(
        sweep("--grid b=y,x --grid a=2,1 -e B=2 -e A=1 -j 1x1 --memory 1G --time 1h")["id"],
        first["id"]
    );
    assert_ne!(sweep("--grid a=2,3 --grid b=x -e A=1 -e B=2")["id"], first["id"]);
    assert_eq!(started(&sandbox), "1x 1y 2x 2y 3x");
    sweep("--grid a=1 --grid b=x -e A=other");
    assert_eq!(started(&sandbox), "1x 1x 1y 2x 2y 3x");
}

#[test]
fn people_who_start_at_once_run_no_point_twice() {
    let sandbox = noted();
    sandbox.write("bad.5", "");
    // Different grids are different sweeps, which do not take turns.
    let race = |flags: &[&str]| {
        let grids = ["x=1,2,3,4,5,6", "x=1,2,3,4,5,6", "x=6,5,4,3,2,1,0", "x=1,2,3,4,5,6,7"];
        let start =
            |grid| sandbox.start(&[&["sweep", "-d", "--grid", grid], flags, &["./noted", "{x}"]].concat());
        grids.map(start).map(|running| running.finish().id())
    };
    std::fs::write(
        sandbox.dir.join("noted"),
        NOTED.replace("test !", "until test -e go; do sleep 0.05; done; test !"),
    )
    .unwrap();
    for (code, expected) in [(1, "0 1 2 3 4 5 6 7"), (0, "0 1 2 3 4 5 5 6 7")] {
        let ids = race(&[]);
        let go = sandbox.write("go", "");
        ids.iter().for_each(|id| drop(sandbox.run(&["wait", id]).expect(code)));
        assert_eq!(started(&sandbox), expected);
        [go, sandbox.dir.join("bad.5")].iter().for_each(|file| drop(std::fs::remove_file(file)));
    }
    assert_eq!(sandbox.run(&["list", "--json"]).json().as_array().unwrap().len(), 8);
}

#[test]
fn the_table_json_and_csv_show_values_states_and_metrics() {
    let sandbox = Sandbox::new();
    let job = r#"
name: fit
command: 'printf ''{"loss": %s, "x": 1, "note": "=1+1"}\n'' {loss} >>"$RUNYARD_METRICS"; echo {x}; test {loss} != -9'
grid: {loss: [0.123456789, NaN, -9, 2], x: [unused]}
"#;
    sandbox.write("job.yaml", job);
    let odd = r#"x=@a "b,c" $(d)"#;
    let table = sandbox.run(&["sweep", "-f", "job.yaml", "--grid", odd]).expect(1).stdout;
    let words = |line: usize| table.lines().nth(line).unwrap().split_whitespace().collect::<Vec<_>>();
    assert_eq!(words(0), ["RUN", "loss", "x", "STATE", "TIME", "loss", "note", "x", "CAUSE"]);
    assert_eq!((words(1)[5], words(1)[7], words(3)[5]), ("succeeded", "0.123457", "failed"));

    let status = sandbox.status("last");
    let (run, sweep) = (status["points"][0]["id"].as_str().unwrap(), status["id"].as_str().unwrap());
    assert_eq!(column(&status, "/metrics/loss"), json!([0.123456789, "NaN", -9, 2]));
    assert_eq!(sandbox.run(&["logs", run]).stdout, format!("{}\n", &odd[2..]));
    assert_eq!(sandbox.status(run)["sweep"], sweep);
    assert!(sandbox.run(&["list"]).stdout.contains(sweep));

    let csv = sandbox.run(&["status", "fit-sw", "--csv"]).expect(0).stdout;
    let lines: Vec<&str> = csv.lines().collect();
    assert_eq!(lines[0], "id,state,exit_code,seconds,output_dir,loss,x,metric.loss,note,metric.x");
    assert!(lines[3].ends_with(r#",-9,"'@a ""b,c"" $(d)",-9,'=1+1,1"#), "{csv}");

    // Neither the point that failed nor NaN wins.
    let best = sandbox.run(&["status", sweep, "--best", "loss:min"]).expect(0).stdout;
    assert!(
        best.contains(run) && best.contains(status["points"][0]["output_dir"].as_str().unwrap()),
        "{best}"
    );
    assert_eq!(sandbox.run(&["status", sweep, "--best", "loss:max", "--json"]).json()["values"]["loss"], "2");
    sandbox.run(&["status", sweep, "--best", "los:min"]).expect(2).says("did you mean `loss`?");
    sandbox.run(&["status", run, "--csv"]).expect(2).says("for a sweep");
    sandbox.run(&["logs", sweep]).expect(2).says("is a sweep");
    sandbox.run(&["rm", "--output", sweep]).expect(0);
    assert!(sandbox.has_no_runs());
    sandbox.run(&["status", sweep]).expect(2);
}

#[test]
fn a_bad_grid_is_refused_before_anything_starts() {
    let sandbox = noted();
    sandbox.write("job.yaml", "command: [echo, '{x}']\ngrid:\n  x: []");
    let hundred = (0..100).map(|value| value.to_string()).collect::<Vec<_>>().join(",");
    let huge = format!("sweep --grid a={hundred} --grid b={hundred} --grid c=1,2 true");
    for (line, words) in [
        ("sweep true", "there is no grid"),
        ("sweep --grid x true", "NAME=VALUE,VALUE"),
        ("sweep --grid x=[1,2 true", "a closing ] is missing"),
        ("sweep --grid x=1,1 true", "twice"),
        ("sweep --grid x=1 --grid x=2 true", "twice"),
        ("sweep --grid run_id=1 true", "another name"),
        ("sweep --grid seed=1,2 echo {sed}", "the job has {sed}, and the grid has `seed`"),
        ("sweep --grid x=1 --max-parallel 0 true", "--max-parallel"),
        ("sweep --grid x=1 --best loss true", "METRIC:min"),
        ("sweep --grid x=noted,absent ./{x}", "absent"),
        ("sweep -f job.yaml", "job.yaml:3"),
        ("run -f job.yaml", "runyard sweep"),
        (&huge, "20000 points, past the limit of 10000"),
    ] {
        sandbox.run(&line.split(' ').collect::<Vec<_>>()).expect(2).says(words);
    }
    let shown =
        sandbox.run(&["sweep", "--dry-run", "--grid", "x=1,2", "--grid", "y=1", "./noted", "{x}"]).expect(0);
    assert!(shown.says("has no {y}").stdout.contains("./noted 2\n"));
    assert!(!sandbox.home.exists());
}

#[test]
fn ctrl_c_cancels_the_points_that_this_command_started() {
    let sandbox = Sandbox::new();
    let theirs = sandbox.run(&["sweep", "-d", "--grid", "x=1000", "sleep", "{x}"]).id();
    let running =
        sandbox.start(&["sweep", "--max-parallel", "1", "--grid", "x=1000,1001,1002", "sleep", "{x}"]);
    running.wait_for("2 submitted, 1 still going", 1);
    running.signal(Signal::SIGINT);
    running.finish().expect(130).says("cancelling the 2 point(s)");
    wait_for_states(&sandbox, "last", &["running", "cancelled", "cancelled"]);
    sandbox.run(&["rm", &theirs]).expect(2).says("still going");
}

#[test]
fn points_whose_queue_was_killed_are_lost_and_are_resumed_within_the_limit() {
    let sandbox = noted();
    let arguments = [
        "sweep",
        "-d",
        "--max-parallel",
        "1",
        "--grid",
        "x=1,2",
        "sh",
        "-c",
        r#"until test -e "$PROJECT/go"; do sleep 0.05; done"#,
        "{x}",
    ];
    let id = sandbox.run(&arguments).id();
    let status = wait_for_states(&sandbox, &id, &["running", "pending"]);
    assert_eq!(status["points"][1]["reason"], "it waits for its turn in the sweep");
    let queue = processes_with(&format!("{}/queue.", status["dir"].as_str().unwrap()));
    kill(Pid::from_raw(queue[0]), Signal::SIGKILL).unwrap();
    wait_for_states(&sandbox, &id, &["running", "lost"]);
    sandbox.run(&arguments).expect(0).says("1 resumed, 1 still going");
    sandbox.write("go", "");
    assert_eq!(most_at_once(&sandbox.run(&["wait", &id, "--json"]).expect(0).json()), 1);
}

#[test]
fn points_that_run_at_once_get_gpus_of_their_own() {
    let mut sandbox = noted();
    sandbox.set("CUDA_VISIBLE_DEVICES", "4,5,6,7");
    let script = r#"cd "$PROJECT"; echo $CUDA_VISIBLE_DEVICES >>started; until test $(wc -l <started) = 2; do sleep 0.05; done"#;
    let sweep = |limit: &[&str]| {
        sandbox.run(
            &[&["sweep", "--gpus", "2", "--grid", "x=1,2"], limit, &["sh", "-c", script, "{x}"]].concat(),
        )
    };
    sweep(&["--max-parallel", "3"]).expect(2).says("need 6 GPUs");
    sweep(&[]).expect(0).says("at most 2 at a time");
    assert_eq!(started(&sandbox), "4,5 6,7");
}

#[test]
fn a_site_maps_the_paths_among_the_values() {
    let mut sandbox = Sandbox::new();
    let team = sandbox.write("team.yaml", "default: {reference_dir: /usr, dataset_mappers: {'^/old': /new}}");
    sandbox.set("RUNYARD_CONFIG", team.to_str().unwrap());
    let shown = sandbox.run(&["sweep", "--dry-run", "--grid", "data=//reference/a,/old/b", "echo", "{data}"]);
    let shown = shown.expect(0).stdout;
    assert!(shown.contains("echo /usr/a\n") && shown.contains("echo /new/b\n"), "{shown}");
}

#[test]
#[ignore = "needs Hydra"]
fn a_hydra_script_is_swept() {
    let python = require("RUNYARD_TEST_HYDRA_PYTHON");
    let mut sandbox = Sandbox::new();
    let folder = std::path::Path::new(&python).parent().unwrap().display();
    sandbox.set("PATH", &format!("{folder}:{}", std::env::var("PATH").unwrap()));
    for name in ["fit.py", "config.yaml"] {
        std::fs::copy(repository().join("examples/hydra").join(name), sandbox.dir.join(name)).unwrap();
    }
    let line = r#""$RUNYARD" sweep --json --best val_loss:min --grid lr=0.001,0.3 --grid range=[-1,1],[0,0.1] \
        fit.py optimizer.lr={lr} range={range} 'label=at${optimizer.lr}'"#;
    let best = sandbox.shell(line).finish().expect(0).says("4 succeeded").json();
    assert_eq!(
        (&best["values"], &best["metrics"]["step"]),
        (&json!({"lr": "0.3", "range": "[-1,1]"}), &json!(39))
    );
    let model =
        std::fs::read_to_string(format!("{}/model.json", best["output_dir"].as_str().unwrap())).unwrap();
    assert!(model.starts_with(r#"{"label": "at0.3""#), "{model}");
}
