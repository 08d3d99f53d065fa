//! The same command lines under the real torchrun and TorchX, and under runyard.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde_json::{Value, json};

use crate::harness::{Finished, Sandbox, require};
use crate::torch::with_torch;
use crate::torchrun_hosts::free_port;

/// Each variable that may differ, with the reason. A name that ends in `_` stands for all that start so.
const INTENDED: [(&str, &str); 13] = [
    ("MASTER_ADDR", "an address at which the other nodes have reached this one, where a name might mislead"),
    ("MASTER_PORT", "a new one for each attempt, so that no worker reads the last attempt's store"),
    ("TORCHELASTIC_USE_AGENT_STORE", "for the same reason, rank 0 hosts the store"),
    ("TORCHELASTIC_ERROR_FILE", "it is in the node's scratch folder, and only under the torch runtime"),
    ("RUNYARD_", "runyard's own"),
    ("PATH", "runyard adds itself, and looks in the working folder without putting that on it"),
    ("PYTHONPATH", "the Python package is carried to the node"),
    ("PYTHONUNBUFFERED", "a killed worker must not take its last lines with it"),
    ("PET_LOG_DIR", "no torchrun runs, and the record has the logs"),
    ("TORCHX_CONTEXT_NAME", "it is for the submitter's own event log"),
    (
        "TORCHINDUCTOR_CACHE_DIR",
        "under --run-path, torchrun has imported torch in the worker before the script does",
    ),
    ("SHLVL", "no shell stands between"),
    ("_", "the same"),
];

/// A sandbox whose `python3` has torch and TorchX.
fn with_peers() -> Sandbox {
    let (mut sandbox, python) = (with_torch(), require("RUNYARD_TEST_TORCHX_PYTHON"));
    let (_, path) = sandbox.env.pop().unwrap();
    sandbox.set("PATH", &format!("{}:{path}", Path::new(&python).parent().unwrap().display()));
    sandbox.set("HOME", &sandbox.dir.with_file_name("home").to_string_lossy());
    sandbox.write("probe.py", include_str!("differential_probe.py"));
    sandbox
}

/// In a network namespace with only loopback, which also keeps fixed ports apart.
fn offline(sandbox: &Sandbox, seen: &str, line: &str) -> Finished {
    let prepare =
        format!("ip link set lo up; rm -rf {seen}; mkdir {seen}; export SEEN=$PWD/{seen} DO_NOT_TRACK=1");
    let mut command = sandbox.program("unshare");
    command.args(["--net", "--map-root-user", "bash", "-c", &format!("{prepare}; {line}")]);
    crate::harness::Running::start(&mut command).finish()
}

/// What each worker saw, with the run's own id and what is meant to differ taken out.
fn seen(sandbox: &Sandbox, folder: &str, own_variables: &BTreeSet<String>) -> BTreeMap<String, Value> {
    let read = |entry: std::io::Result<std::fs::DirEntry>| {
        let entry = entry.unwrap();
        let text = std::fs::read_to_string(entry.path()).unwrap();
        let env = serde_json::from_str::<Value>(&text).unwrap()["env"].take();
        let handle = env["TORCHX_JOB_ID"].as_str().and_then(|handle| handle.rsplit('/').next());
        let id =
            handle.or(env["TORCHELASTIC_RUN_ID"].as_str().filter(|id| *id != "given")).unwrap_or("no id");
        let mut seen: Value = serde_json::from_str(&text.replace(&format!("{id}\""), "ID\"")).unwrap();
        let is_intended = |name: &str| {
            INTENDED.iter().any(|(own, _)| {
                name == *own || (own.len() > 1 && own.ends_with('_') && name.starts_with(own))
            })
        };
        seen["env"]
            .as_object_mut()
            .unwrap()
            .retain(|name, _| !is_intended(name) && !own_variables.contains(name) && name != "SEEN");
        (entry.file_name().into_string().unwrap(), seen)
    };
    std::fs::read_dir(sandbox.dir.join(folder)).unwrap().map(read).collect()
}

/// `{}` in a line is the tool. Each line comes with its number of workers, and whether it succeeds.
fn compare(sandbox: &Sandbox, tool: &str, lines: &[(&str, usize, bool)]) {
    // Importing torch sets these in any process, and so in the real launcher's workers.
    let script = "import os; old = set(os.environ); import torch.distributed.run; os.system('env >now'); \
        print(*{line.split('=')[0] for line in open('now')} - old)";
    let from_import = sandbox.shell(&format!("python3 -c \"{script}\"")).finish().expect(0).stdout;
    let from_import = from_import.split_whitespace().map(str::to_owned).collect();
    for (line, workers, succeeds) in lines {
        let theirs = offline(sandbox, "theirs", &line.replace("{}", tool));
        let ours = offline(sandbox, "ours", &line.replace("{}", &format!("\"$RUNYARD\" {tool}")));
        assert_eq!(
            [theirs.code, ours.code].map(|code| code == Some(0)),
            [*succeeds; 2],
            "{line}\n{}\n{}",
            theirs.stderr,
            ours.stderr
        );
        let [seen_there, seen_here] = ["theirs", "ours"].map(|folder| seen(sandbox, folder, &from_import));
        assert_eq!([seen_there.len(), seen_here.len()], [*workers; 2], "{line}");
        for (there, here) in seen_there.values().zip(seen_here.values()) {
            let names =
                there["env"].as_object().unwrap().keys().chain(here["env"].as_object().unwrap().keys());
            let differing =
                names.map(|name| (name, &there["env"][name], &here["env"][name])).filter(|(_, a, b)| a != b);
            assert_eq!(Vec::from_iter(differing), [], "{line}");
            assert_eq!(there, here, "{line}");
        }
        // stdout has the workers' lines under torchrun, and stderr under TorchX.
        let greetings = |all: &Finished| {
            BTreeSet::from_iter(
                all.stdout
                    .lines()
                    .chain(all.stderr.lines())
                    .filter(|line| line.contains("hello from"))
                    .map(str::to_owned),
            )
        };
        let (there, here) = (greetings(&theirs), greetings(&ours));
        // TorchX may lose the lines of a worker that ends at once.
        assert!(
            if tool == "torchx" { there.is_subset(&here) && here.len() >= *workers } else { there == here },
            "{line}: {there:?} {here:?}"
        );
    }
}

#[test]
#[ignore = "needs PyTorch and TorchX"]
fn torchruns_workers_see_the_same_on_one_host() {
    let sandbox = with_peers();
    let lines = [
        (
            r#"{} --standalone --nproc_per_node=2 --tee 1 probe.py --nnodes 5 'a b' '' '{run_id}' 'r${local_rank}' -- -x"#,
            2,
            true,
        ),
        (
            "PET_NPROC_PER_NODE=2 PET_MODULE=1 OMP_NUM_THREADS=3 {} --role w --max-restarts 2 --local-ranks-filter 1 -t3 probe",
            2,
            true,
        ),
        (
            "CUDA_VISIBLE_DEVICES=4,2 {} --nproc-per 2 --virtual-local-rank -r 0:1 --no_python python3 probe.py",
            2,
            true,
        ),
        (
            "{} --rdzv-backend c10d --rdzv-id given --rdzv-endpoint localhost:0 --max_restarts 1 --run-path \"$PWD/probe.py\" --fail",
            1,
            false,
        ),
    ];
    compare(&sandbox, "torchrun", &lines);
}

#[test]
#[ignore = "needs PyTorch and TorchX"]
fn torchruns_workers_see_the_same_on_two_hosts() {
    let sandbox = with_peers();
    let flags = format!("--nnodes 2 --master_addr 127.0.0.1 --master_port {} --rdzv_id given", free_port());
    let line = format!(
        "{{}} {flags} --node_rank 1 --nproc-per-node 2 probe.py second & {{}} {flags} probe.py first && wait $!"
    );
    compare(&sandbox, "torchrun", &[(&line, 3, true)]);
}

#[test]
#[ignore = "needs PyTorch and TorchX"]
fn torchxs_built_in_components_give_workers_the_same() {
    let sandbox = with_peers();
    sandbox.write(
        ".torchxconfig",
        "[cli:run]\nscheduler = local_cwd\n[component:dist.spmd]\nh = cpu.small\nenv = FROM=config\n",
    );
    let lines = [
        (
            r#"{} run dist.ddp -j 2x1 --rdzv_backend static --name exp/ --debug True --env 'A=1,2;B=${app_id}' --script probe.py -- --id '${app_id}' '$$x' "it's""#,
            2,
            true,
        ),
        ("{} run --parent_run_id p dist.spmd -j 1x2 -m probe", 2, true),
        ("{} run utils.python -m probe -- --fail", 1, false),
        (
            "{} run -s local_cwd utils.sh --num_replicas 2 --env 'WHO=${replica_id}' -- python3 probe.py '$HOME; ls'",
            2,
            true,
        ),
        ("{} run utils.binary --entrypoint python3 probe.py '${img_root}' '${rank0_env}'", 1, true),
        ("{} run utils.echo --msg 'hello from {output_dir}'", 0, true),
        ("{} run utils.touch --file made && rm made", 0, true),
        ("{} run dist.ddp --script probe.py --lr 1", 0, false),
    ];
    compare(&sandbox, "torchx", &lines);
}

#[test]
#[ignore = "needs PyTorch and TorchX"]
fn a_users_own_component_gives_workers_the_same() {
    let sandbox = with_peers();
    let components = r#"
from torchx import specs
from torchx.components import dist
def pair(*rest: str, size: int = 1) -> specs.AppDef:
    app = dist.ddp(*rest, script="probe.py", j="1x2")
    env = {"WHO": f"reader{specs.macros.replica_id}"}
    app.roles.append(specs.Role("reader", "", entrypoint="python3", args=["probe.py", specs.macros.app_id], env=env,
        num_replicas=size, port_map={"http": 80}, retry_policy=specs.RetryPolicy.REPLICA))
    return app
def broken() -> specs.AppDef:
    raise ValueError("no data")
"#;
    sandbox.write("mine.py", components);
    sandbox.write(".torchxconfig", "[component:mine.py:pair]\nsize = 2\n");
    compare(&sandbox, "torchx", &[("{} run -s local_cwd mine.py:pair -- --lr 1", 4, true)]);
    assert_eq!(sandbox.run(&["logs", "last", "--rank", "1", "--raw"]).stdout, "hello from 1\n");
    let ours = |line| offline(&sandbox, "ours", &format!("\"$RUNYARD\" torchx run -s local_cwd {line}"));
    ours("mine.py:broken")
        .expect(2)
        .says("TorchX cannot evaluate mine.py:broken: line 11: ValueError: no data\n");
    ours("mine.py:pair --help").expect(0).says("--size");
    ours("utils.copy --src mine.py --dst copy.py && cmp mine.py copy.py").expect(0);
}

#[test]
#[ignore = "needs PyTorch and TorchX"]
fn every_option_of_the_real_tools_is_taken_or_refused_by_name() {
    let sandbox = with_peers();
    sandbox.write("lists.py", include_str!("differential_lists.py"));
    let lists = offline(&sandbox, "theirs", "python3 lists.py").expect(0).json();
    let entries = |value: &Value| Vec::from_iter(value.as_object().unwrap().clone());
    let is_known = |name: &str, words: &[&str]| {
        let said = sandbox.run(words).stderr;
        let is_strange =
            ["unknown ", "unexpected argument", "unrecognized", "needs a value", "takes no value"]
                .iter()
                .any(|text| said.contains(text));
        assert!(!is_strange, "{name} in {words:?}: {said}");
    };
    let with_value = |flag: &str, takes_value: &Value| {
        let value = [
            ("scheduler_args", "quiet=1"),
            ("-cfg", "quiet=1"),
            ("-s", "slurm"),
            ("--scheduler", "slurm"),
            ("conf", "timeout=1"),
        ];
        let value = value.iter().find(|(end, _)| flag.ends_with(end)).map_or("1", |(_, value)| value);
        [flag.to_owned()]
            .into_iter()
            .chain((*takes_value == true).then(|| value.to_owned()))
            .collect::<Vec<_>>()
    };
    let try_flags = |before: &[&str], flags: &Value, after: &[&str]| {
        for (flag, takes_value) in entries(flags) {
            let given = with_value(&flag, &takes_value);
            is_known(&flag, &[before, &Vec::from_iter(given.iter().map(String::as_str)), after].concat());
        }
    };
    assert!(entries(&lists["torchrun"]).len() > 50);
    try_flags(&["torchrun", "--print-job"], &lists["torchrun"], &["probe.py"]);
    try_flags(&["torchx"], &lists["torchx"], &["builtins"]);
    for (command, flags) in entries(&lists["commands"]) {
        let after: &[&str] = match command.as_str() {
            "run" => &["--print-job", "utils.echo"],
            "status" | "describe" | "log" | "cancel" => &["local_cwd://torchx/last"],
            _ => &[],
        };
        is_known(&command, &[&["torchx", &command], after].concat());
        try_flags(&["torchx", &command], &flags, after);
    }
    for scheduler in lists["schedulers"].as_array().unwrap().iter().filter_map(Value::as_str) {
        is_known(scheduler, &["torchx", "runopts", scheduler]);
    }
    let listed = sandbox.run(&["torchx", "runopts", "--json"]).expect(0).json();
    for (scheduler, options) in entries(&lists["options"]) {
        for option in options.as_array().unwrap().iter().filter_map(Value::as_str) {
            assert!(
                listed[&scheduler].as_array().unwrap().iter().any(|own| own["name"] == option),
                "{option}"
            );
            is_known(
                option,
                &[
                    "torchx",
                    "run",
                    "--print-job",
                    "-s",
                    &scheduler,
                    "-cfg",
                    &format!("{option}=1"),
                    "utils.echo",
                ],
            );
        }
    }

    for built_in in runyard_compat::torchx::BUILT_INS {
        let ours = built_in.parameters.iter().map(|(name, default, _)| (name.to_string(), json!(default)));
        assert_eq!(Value::Object(ours.collect()), lists["components"][built_in.name], "{}", built_in.name);
    }
    for (name, resource) in entries(&lists["resources"]) {
        let app = json!({"name": "sh", "roles": [{"name": "sh", "entrypoint": "sh", "args": ["-c", ""], "num_replicas": 1,
            "image": "a", "env": {"LOGLEVEL": "WARNING"}, "resource": resource}]});
        sandbox.write("app.json", &json!({"app": app, "settings": {}}).to_string());
        let job = |rest: &[&str]| {
            sandbox
                .run(&[&["torchx", "run", "-s", "kubernetes", "--print-job"], rest].concat())
                .expect(0)
                .stdout
        };
        assert_eq!(job(&["utils.sh", "--image", "a", "-h", &name]), job(&["--app", "app.json"]), "{name}");
    }
}
