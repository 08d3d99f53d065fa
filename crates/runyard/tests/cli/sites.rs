//! Team files, as the command line finds and applies them.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use serde_json::{Value, json};

use crate::harness::{Sandbox, require};

const TEAM_FILE: &str = "config/teams/default.yaml";
const CAMPUS: &str = r"
default: {}
campus:
  detect: {variable: ON_CAMPUS}
  backend: slurm
  runs_dir: /scratch/${oc.env:USER}/runs
  reference_dir: /usr
  partitions: {global: batch, team: speech}
  slurm_exclude: node[07,12]
  dataset_mappers: {'^/old/(\w+)': '/datasets/\1'}
  setup: [module load cuda]
  options: {account: speech, docker: {network: host}}
  resources: {big: {cpus: 64, gpus: 8, memory: 500G}}
";

fn on_campus() -> Sandbox {
    let mut sandbox = Sandbox::new();
    sandbox.write(TEAM_FILE, CAMPUS);
    sandbox.set("ON_CAMPUS", "1");
    sandbox.set("USER", "ada");
    sandbox
}

/// `variables` go before the command, as in a shell.
fn site(sandbox: &Sandbox, variables: &str, flags: &str) -> Value {
    sandbox.shell(&format!(r#"{variables} "$RUNYARD" site --json {flags}"#)).finish().expect(0).json()
}

#[test]
fn each_value_is_shown_with_where_it_came_from() {
    let sandbox = on_campus();
    let shown =
        sandbox.shell(r#"RUNYARD_HOME= RUNYARD_REFERENCE_DIR=/ref "$RUNYARD" site"#).finish().expect(0);
    let rows: Vec<String> =
        shown.stdout.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" ")).collect();
    for row in [
        "team default default",
        "cluster campus detected by line 4",
        "runs_dir /scratch/ada/runs line 6",
        "reference_dir /ref RUNYARD_REFERENCE_DIR",
        "partitions global: batch line 8",
        "team: speech",
        "setup module load cuda line 11",
    ] {
        assert!(rows.iter().any(|shown| shown == row), "{row} is not in:\n{}", shown.stdout);
    }
    let json = site(&sandbox, "RUNYARD_BACKEND=local", "");
    assert_eq!(
        (&json["runs_dir"], &json["origins"]["runs_dir"]),
        (&json!(sandbox.home), &json!("RUNYARD_HOME"))
    );
    assert_eq!((&json["backend"], &json["origins"]["backend"]), (&json!("local"), &json!("RUNYARD_BACKEND")));

    let none = site(&Sandbox::new(), "AUDIOCRAFT_TEAM=labs AUDIOCRAFT_CLUSTER=fair", "");
    assert_eq!(
        (&none["cluster"], &none["file"], &none["backend"]),
        (&json!("default"), &Value::Null, &json!("local"))
    );
}

#[test]
fn flags_beat_variables_which_beat_the_search_and_detection() {
    let sandbox = on_campus();
    let cluster = |variables, flags| site(&sandbox, variables, flags)["cluster"].clone();
    assert_eq!(cluster("ON_CAMPUS=", ""), "default");
    assert_eq!(cluster("AUDIOCRAFT_CLUSTER=default", ""), "default");
    assert_eq!(cluster("AUDIOCRAFT_CLUSTER=default RUNYARD_CLUSTER=Campus", ""), "campus");
    assert_eq!(cluster("RUNYARD_CLUSTER=campus", "--cluster default"), "default");

    for (file, image) in
        [("xdg/runyard/teams/default", "mine"), ("xdg/runyard/teams/vision", "vision"), ("other", "other")]
    {
        sandbox.write(&format!("{file}.yaml"), &format!("default: {{image: {image}}}"));
    }
    sandbox.write("deep/down/file", "");
    sandbox.write("nested/.git/HEAD", "");
    let image = |variables| {
        site(&sandbox, &format!(r#"export XDG_CONFIG_HOME="$PWD/xdg"; {variables}"#), "")["image"].clone()
    };
    assert_eq!(image("cd deep/down;"), Value::Null, "the project's file comes first");
    assert_eq!(image("cd nested;"), "mine", "the search ends at a repository's root");
    assert_eq!(image("RUNYARD_TEAM=vision"), "vision");
    assert_eq!(image("AUDIOCRAFT_TEAM=vision"), "vision");
    assert_eq!(image("RUNYARD_TEAM=vision AUDIOCRAFT_CONFIG=other.yaml"), "other");
    assert_eq!(image("RUNYARD_CONFIG=other.yaml AUDIOCRAFT_CONFIG=none.yaml"), "other");
}

#[test]
fn what_is_unknown_is_refused_with_what_is_known() {
    let sandbox = on_campus();
    sandbox.write(
        "config/teams/vision.yml",
        "default:\n  backend: slrum\nb:\n  options: {acount: a}\n  secrets: [NOT_SET]",
    );
    for (line, words) in [
        (r#""$RUNYARD" run --cluster campos true"#, "use one of: default, campus"),
        (r#"RUNYARD_TEAM=speech "$RUNYARD" run true"#, "use one of: default, vision"),
        (r#"RUNYARD_CONFIG=none.yaml "$RUNYARD" run true"#, "correct or unset RUNYARD_CONFIG"),
        (r#"env -u USER "$RUNYARD" run true"#, "campus.runs_dir: the variable USER is not set"),
        (r#""$RUNYARD" run --resources huge true"#, "use one of: big"),
        (r#"RUNYARD_REFERENCE_DIR=/gone "$RUNYARD" run cat //reference/a"#, "/gone does not exist"),
        (r#"RUNYARD_TEAM=vision "$RUNYARD" run true"#, "vision.yml:2"),
        (
            r#"RUNYARD_TEAM=vision "$RUNYARD" run --cluster b -b slurm true"#,
            "b.options.acount: unknown slurm option",
        ),
        (r#"cd /; "$RUNYARD" run --cluster campus true"#, "there is no team file"),
    ] {
        sandbox.shell(line).finish().expect(2).says(words);
    }
    assert!(sandbox.has_no_runs());
}

#[test]
#[ignore = "needs other projects' files"]
fn public_files_of_audiocraft_work_unchanged() {
    let data = require("RUNYARD_TEST_DATA");
    let mut sandbox = Sandbox::new();
    sandbox.set("AUDIOCRAFT_CONFIG", &format!("{data}/audiocraft/default.yaml"));
    let shown = site(&sandbox, "USER=ada RUNYARD_HOME=", "");
    assert_eq!(
        (&shown["runs_dir"], &shown["reference_dir"]),
        (&json!("/tmp/audiocraft_ada"), &json!("/tmp"))
    );
    let shown =
        site(&sandbox, "env -u USER RUNYARD_HOME= AUDIOCRAFT_DORA_DIR=/d AUDIOCRAFT_REFERENCE_DIR=/r", "");
    assert_eq!((&shown["runs_dir"], &shown["reference_dir"]), (&json!("/d"), &json!("/r")));
    sandbox.set("USER", "ada");
    let script = sandbox.run(&["run", "-b", "slurm", "--dry-run", "cat", "//reference/a"]).expect(0).stdout;
    assert!(script.contains("--partition=debug\n") && script.contains("cat /tmp/a"), "{script}");
}

#[test]
fn the_site_reaches_the_backend_and_shows_in_a_dry_run() {
    let sandbox = on_campus();
    sandbox.write(
        "job.yaml",
        "command: [cat, //reference/a, in=/old/b]\nresources: big\noptions: {slurm: {account: job}}",
    );
    let expect = |arguments: &str, parts: &[&str]| {
        let shown =
            sandbox.shell(&format!(r#""$RUNYARD" run --dry-run {arguments}"#)).finish().expect(0).stdout;
        parts.iter().for_each(|part| assert!(shown.contains(part), "{part:?} is not in:\n{shown}"));
    };
    expect(
        "true",
        &["--partition=batch\n", "--exclude=node[07,12]\n", "--account=speech\n", "setup: module load cuda"],
    );
    expect("-f job.yaml", &["--account=job\n", "--gres=gpu:8\n", "cat /usr/a 'in=/datasets/b'"]);
    expect(
        "-f job.yaml -o account=flag -o partition=team,global,debug",
        &["=flag\n", "=speech,batch,debug\n"],
    );
    expect("--resources big --gpus 2 true", &["--gres=gpu:2\n", "--cpus-per-task=64\n"]);
    expect(
        "-b docker --image i --mount //reference:/data true",
        &[r#""NetworkMode": "host""#, r#""Source": "/usr""#],
    );
    expect("-b local true", &["--name node0"]);
    sandbox
        .run(&["run", "--dry-run", "--image", "i", "cat", "//reference/a"])
        .expect(0)
        .says("/usr is not mounted");
}

#[test]
fn paths_are_mapped_as_they_stream_in() {
    let sandbox = on_campus();
    assert_eq!(
        sandbox.run(&["site", "path", "//reference/a", "/old/b"]).expect(0).stdout,
        "/usr/a\n/datasets/b\n"
    );
    assert_eq!(sandbox.run(&["site", "path", "--json", "/old/b"]).expect(0).json(), "/datasets/b");
    let odd = sandbox.shell(r#"printf '\357\273\277/old/a\r\n\n/old/b/\377\nrest' | "$RUNYARD" site path -"#);
    assert_eq!(odd.finish().expect(0).bytes, b"/datasets/a\n\n/datasets/b/\xff\nrest\n");
    sandbox.shell(r#""$RUNYARD" site path - </dev/zero"#).finish().expect(2).says("one path a line");
    let cut_short = sandbox.shell(r#"yes /old/a | "$RUNYARD" site path - | head -1; exit ${PIPESTATUS[1]}"#);
    assert_eq!(cut_short.finish().expect(0).stdout, "/datasets/a\n");

    let mut child = sandbox.command(&["site", "path", "-"]).stdin(Stdio::piped()).spawn().unwrap();
    writeln!(child.stdin.as_mut().unwrap(), "/old/c").unwrap();
    let answer = BufReader::new(child.stdout.take().unwrap()).lines().next();
    assert_eq!(answer.unwrap().unwrap(), "/datasets/c", "it comes while stdin is still open");
    assert!(child.wait().unwrap().success());
}

#[test]
fn a_worker_sees_its_runs_site_whatever_its_node_has() {
    let mut sandbox = on_campus();
    sandbox.write(TEAM_FILE, "default: {}\nfar: {backend: a-plugin, options: {its: own}}");
    sandbox.set("RUNYARD_CLUSTER", "default");
    let arguments = ["run", "--cluster", "far", "-b", "local", "runyard", "site", "--json"];
    let shown = sandbox.run(&arguments).expect(0).json();
    assert_eq!((&shown["cluster"], &shown["backend"]), (&json!("far"), &json!("a-plugin")));
}

#[test]
fn runs_stay_findable_when_the_site_changes_or_breaks() {
    let mut sandbox = Sandbox::new();
    let state = sandbox.home.join("state");
    sandbox.set("RUNYARD_HOME", "");
    sandbox.set("XDG_STATE_HOME", state.to_str().unwrap());
    sandbox.write(TEAM_FILE, "default: {}\na: {runs_dir: a}\nb: {dora_dir: b}");
    for cluster in ["default", "a", "a", "b"] {
        sandbox
            .run(&["run", "--cluster", cluster, "--name", cluster, "touch", "{output_dir}/kept"])
            .expect(0);
    }
    let listed = || sandbox.run(&["list", "--json"]).expect(0).json().as_array().unwrap().len();
    assert_eq!(listed(), 4);
    sandbox.write(TEAM_FILE, "default: {runs_dir: a}");
    assert_eq!(listed(), 4);
    sandbox.write(TEAM_FILE, "default: {runs_dir: [");
    assert_eq!(listed(), 4);

    let status = sandbox.status("last");
    let output = sandbox.dir.join("b/output").join(status["id"].as_str().unwrap());
    assert_eq!(status["output_dir"], json!(output));
    sandbox.run(&["resume", "b-"]).expect(0).says("the site is left out");
    sandbox.run(&["rm", "b-", "--output"]).expect(0);
    assert!(!output.exists());
    std::fs::remove_dir_all(sandbox.dir.join("a")).unwrap();
    assert_eq!(listed(), 1);
}

#[test]
#[ignore = "needs Slurm"]
fn slurm_is_detected_by_its_name_and_runs_in_the_sites_partition() {
    require("RUNYARD_TEST_SLURM");
    let sandbox = Sandbox::new();
    let ask = |line| sandbox.shell(line).finish().expect(0).stdout.trim().to_owned();
    let name = ask("scontrol show config | sed -n 's/^ClusterName *= //p'");
    let (partition, first) = (ask("sinfo -h -o %R | head -1"), ask("sinfo -h -N -o %N | head -1"));
    sandbox.write(
        TEAM_FILE,
        &format!(
            "other: {{detect: {{slurm_cluster: other}}}}\nours:\n  detect: {{slurm_cluster: {name}}}\n  \
             backend: slurm\n  partitions: {{global: missing, team: {partition}}}\n  slurm_exclude: {first}"
        ),
    );
    let finished =
        sandbox.run(&["run", "-o", "partition=team", "printenv", "SLURM_JOB_PARTITION", "SLURMD_NODENAME"]);
    let shown = finished.expect(0).stdout;
    assert!(shown.starts_with(&format!("{partition}\n")) && !shown.contains(&first), "{shown}");
}

#[test]
fn a_node_timeout_is_shown_and_kept_in_the_plan_or_refused_with_its_range() {
    let sandbox = Sandbox::new();
    sandbox.write(TEAM_FILE, "default: {node_timeout: 120s}");
    assert_eq!(site(&sandbox, "", "")["node_timeout"], "2m");
    sandbox.run(&["run", "true"]).expect(0);
    let plan =
        runyard::core::record::Record::at(sandbox.status("last")["dir"].as_str().unwrap()).plan().unwrap();
    assert_eq!(plan.recovery.node_timeout.get().as_secs(), 120);
    for (value, refusal) in [("11s", "from 12s to 5m"), ("301s", "from 12s to 5m"), ("30", "has no unit")] {
        sandbox.write(TEAM_FILE, &format!("default:\n  node_timeout: {value}"));
        sandbox.run(&["run", "true"]).expect(2).says(refusal).says("default.yaml:2");
    }
}

#[test]
fn a_cluster_that_cannot_be_detected_is_not_guessed() {
    let mut sandbox = Sandbox::new();
    sandbox.write(TEAM_FILE, "default: {}\nours: {detect: {slurm_cluster: ours}}");
    sandbox.write("bin/scontrol", "#!/bin/sh\nwhile kill -0 $PPID; do sleep 0.1; done");
    sandbox.set("PATH", &format!("{}/bin:/usr/bin:/bin", sandbox.dir.display()));
    sandbox.set("SLURM_CONF", "/dev/null");
    sandbox.run(&["run", "true"]).expect(2).says("Slurm did not answer");
    sandbox.run(&["run", "--cluster", "default", "true"]).expect(0);
}
