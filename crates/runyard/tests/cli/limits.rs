//! Each limit of `docs/limits.md` that applies before a run starts: input at it is taken, and past it refused.

use serde_json::{Value, json};

use crate::harness::{Finished, Sandbox};

const RUN: &str = "run -b slurm --dry-run -f input";
const SWEEP: &str = "sweep -b slurm --dry-run -f input";
const LINES: &str = "map --dry-run --lines input true";
const SITE: &str = "site path /a";

/// With 1 GiB of address space and a minute of CPU time. Past either, a signal ends it.
fn capped(sandbox: &Sandbox, line: &str) -> Finished {
    sandbox.shell(&format!("ulimit -v 1048576 -t 60; {line}")).finish()
}

/// Gives `runyard ARGUMENTS` the file `input`.
fn given(arguments: &str, input: String) -> Finished {
    let mut sandbox = Sandbox::new();
    sandbox.write("input", &input);
    if arguments == SITE {
        sandbox.set("RUNYARD_CONFIG", "input");
    }
    let finished = capped(&sandbox, &format!("\"$RUNYARD\" {arguments}"));
    assert!(sandbox.has_no_runs());
    finished
}

#[track_caller]
fn holds(arguments: &str, limit: usize, refusal: &str, input: impl Fn(usize) -> String) {
    given(arguments, input(limit)).expect(0);
    given(arguments, input(limit + 1)).expect(2).says(refusal);
}

fn x(count: usize) -> String {
    "x".repeat(count)
}

fn named(count: usize, value: Value) -> Value {
    (0..count).map(|number| (format!("n{number:03}"), value.clone())).collect()
}

fn job(key: &str, value: impl Into<Value>) -> String {
    json!({"command": ["true"], key: value.into()}).to_string()
}

#[test]
fn of_files() {
    holds(RUN, 1 << 20, "limit of 1 MiB", |size| format!("command: [env]\n#{}", x(size - 16)));
    holds(RUN, 1_000, "limit of 1000", |aliases| format!("command: [&a env{}]", ", *a".repeat(aliases)));
    holds(SITE, 32, "limit of 32", |depth| format!("{}1{}", "{default: ".repeat(depth), "}".repeat(depth)));
    given(RUN, format!("command: [&a {}{}]", x(100_000), ", *a".repeat(900))).expect(2).says("4 MiB");
    let aliases = format!(
        "grid: {{a: &a [{}], {}}}",
        "1,".repeat(1_000),
        (0..101).map(|name| format!("a{name}: *a,")).collect::<String>()
    );
    given(SWEEP, aliases).expect(2).says("limit of 100000 values");

    let train_job = "{apiVersion: trainer.kubeflow.org/v1alpha1, kind: TrainJob, metadata: {name: a}, \
        spec: {runtimeRef: {name: torch-distributed}, trainer: {command: [env]}}}";
    holds("run --dry-run -f input", 1_000, "1000", |objects| {
        let other = |number| format!("\n---\napiVersion: v1\nkind: ConfigMap\nmetadata: {{name: c{number}}}");
        train_job.to_owned() + &(1..objects).map(other).collect::<String>()
    });
}

#[test]
fn of_jobs() {
    holds(RUN, 200, "1 to 200 characters", |length| job("name", "é".repeat(length)));
    holds(RUN, (24 << 10) - 16, "limit of 24 KiB", |size| job("setup", [x(size)]));
    holds(RUN, (128 << 10) - 1, "limit of 128 KiB", |size| job("command", ["true".to_owned(), x(size)]));
    holds(RUN, 1 << 20, "limit of 1 MiB", |size| {
        format!("command: [echo, &a {}{}, {}]", x(100_000), ", *a".repeat(9), x(size - 1_000_004))
    });
    holds(RUN, 256, "limit of 256", |roles| {
        json!({"roles": named(roles, json!({"command": "true"}))}).to_string()
    });
    holds(RUN, 128, "limit of 16 MiB", |stages| {
        let env = json!({"A": x((64 << 10) - 1), "B": x((64 << 10) - 1)});
        json!({"env": env, "tasks": named(stages, json!({"command": "true"}))}).to_string()
    });
    holds(RUN, 3_660, "limit of ten years", |days| job("time", format!("{days} days")));
    holds(RUN, 1_000_000, "1000000", |restarts| job("restarts", restarts));
}

#[test]
fn of_nodes_and_workers() {
    let shape = |nodes: usize, procs: usize| format!("{{command: [env], nodes: {nodes}, procs: {procs}}}");
    holds(RUN, 4_096, "1 to 4096", |nodes| shape(nodes, 1));
    holds(RUN, 1_024, "1 to 1024", |procs| shape(1, procs));
    holds(RUN, 64, "limit of 65536", |nodes| shape(nodes, 1_024));
    holds(&format!("{RUN} --spares 96"), 4_000, "limit of 4096", |nodes| shape(nodes, 1));
    holds(&format!("{RUN} --runtime tensorflow"), 2_048, "room for 2048", |nodes| shape(nodes, 1));
    holds("run --dry-run -f input", 256, "at most 256 nodes", |nodes| shape(nodes, 1));
    holds("run --dry-run -f input", 16, "4096 workers", |procs| shape(256, procs));
    holds("run -b docker --image x --dry-run -f input", 256, "at most 256 nodes", |nodes| shape(nodes, 1));
    let ditask = "ditask -b slurm --dry-run -m json.dumps --nodes 4096 --parallel-workers 1024";
    given(ditask, String::new()).expect(2).says("limit of 65536");
}

#[test]
fn of_sweeps() {
    let numbers = |count: usize| Value::from_iter(0..count);
    holds(SWEEP, 100, "limit of 10000", |count| job("grid", json!({"a": numbers(100), "b": numbers(count)})));
    holds(SWEEP, 100, "limit of 100", |names| job("grid", named(names, json!([1]))));
    let long = json!({"a": numbers(100), "b": numbers(100), "c": [x(100_000)]});
    given(SWEEP, job("grid", long)).expect(2).says("256 MiB in all");
    let repeated = json!({"command": ["echo", "{a}".repeat(40_000)], "grid": {"a": [x(100_000)]}});
    given(SWEEP, repeated.to_string()).expect(2).says("4 MiB a point");
}

#[test]
fn of_tasks() {
    let stages = |count, stage| json!({"tasks": named(count, stage)}).to_string();
    let with = |key: &str, value: Value| stages(1, json!({"command": "true", "range": "1-2", key: value}));
    holds(RUN, 256, "limit of 256", |count| stages(count, json!({"command": "true"})));
    holds(RUN, 60, "up to 60", |length| json!({"tasks": {x(length): {"command": "true"}}}).to_string());
    holds(RUN, 10_000_000, "limit of 10000000", |last| with("range", format!("1-{last}").into()));
    holds(RUN, 5, "limit of 50000000", |count| {
        stages(count, json!({"command": "true", "range": "1-10000000"}))
    });
    holds(RUN, 10_000, "10000", |batch| with("batch", batch.into()));
    holds(RUN, 10_000, "10000", |retries| with("retries", retries.into()));
    holds(LINES, 64 << 10, "limit of 64 KiB", |size| format!("\u{feff}{}\r\n", x(size)));
    holds("map --dry-run --batch 20 --lines input true {}", 16, "limit of 1 MiB", |items| {
        (x(65_000) + "\n").repeat(items)
    });
}

#[test]
fn an_endless_list_is_not_read_whole() {
    let sandbox = Sandbox::new();
    capped(&sandbox, r#""$RUNYARD" map --lines /dev/zero true"#).expect(2).says("cannot hold a NUL");
    capped(&sandbox, r#"yes | "$RUNYARD" map --lines /dev/stdin true"#).expect(2).says("limit of 10000000");
    capped(&sandbox, r#"truncate -s 1025M big; "$RUNYARD" map --lines big true"#)
        .expect(2)
        .says("limit of 1 GiB");
}

#[test]
fn of_sites() {
    let site = |key: &str, value: Value| json!({"default": {key: value}}).to_string();
    given(SITE, site("env", json!({"A": x(127 << 10)}))).expect(0);
    given(SITE, site("env", named(2, x(64 << 10).into()))).expect(2).says("limit of 128 KiB");
    let growing = json!({".": x(1_000), "x": x(1_000), "x|y": x(1_000), "x|z": x(1_000)});
    given(SITE, site("dataset_mappers", growing)).expect(2).says("makes a path pass the limit");
}

#[test]
fn a_long_value_takes_no_long_time_and_makes_no_long_message() {
    for input in [job(&x(500_000), 1), job("time", x(500_000)), job("runtime", x(500_000))] {
        assert!(given(RUN, input).expect(2).stderr.len() < 8 << 10);
    }
    let shell = json!({"command": "{a}".repeat(40_000), "grid": {"a": ["it's"]}});
    given(SWEEP, shell.to_string()).expect(2).says("limit of 128 KiB");
}
