//! `runyard runtimes`, and what runtimes give to workers that need no framework.

use serde_json::{Value, json};

use crate::harness::Sandbox;

const TEAM: &str = "\
runtimes:
  speech:
    depends: [deepspeed]
    env: {SHARD: '{rank}/{world_size}', LEVEL: warn}
    image: example.org/speech:1
    setup: export FROM_SETUP=$LEVEL
default:
  runtimes:
    broken: {depends: [speech, missing]}
";

#[test]
fn a_teams_runtime_is_listed_shown_and_run() {
    let sandbox = Sandbox::new();
    sandbox.write("config/teams/default.yaml", &TEAM.replace(", missing", ""));
    let listed = sandbox.run(&["runtimes", "--json"]).expect(0).json();
    let named = |name| listed.as_array().unwrap().iter().find(|runtime| runtime["name"] == name).unwrap();
    assert_eq!(
        [&named("speech")["origin"], &named("deepspeed")["depends"]],
        [&json!("team"), &json!(["torch"])]
    );

    let shown = sandbox.run(&["runtimes", "Speech", "-j", "2x3", "--json"]).expect(0).json();
    assert_eq!(shown["order"], json!(["torch", "deepspeed", "speech"]));
    assert!(sandbox.run(&["runtimes", "speech"]).expect(0).stdout.contains("\n  SHARD=3/4\n"));
    let dump = "import json, os; print(json.dumps(dict(os.environ)))";
    sandbox.run(&["run", "-j", "2x3", "--runtime", "speech", "python3", "-c", dump]).expect(0);
    let given = sandbox.run(&["logs", "last", "--rank", "5", "--raw"]).expect(0).json();
    let (env, defaults) = (shown["env"].as_object().unwrap(), shown["defaults"].as_object().unwrap());
    let differing =
        env.iter().chain(defaults).filter(|(name, value)| given[name] != **value).map(|(name, _)| name);
    assert_eq!(Vec::from_iter(differing), ["MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"]);
    assert_eq!([&given["SHARD"], &given["CROSS_RANK"], &given["FROM_SETUP"]], ["5/6", "1", "warn"]);

    let flags = [
        "run",
        "--runtime",
        "speech",
        "-e",
        "LEVEL=info",
        "-e",
        "SHARD=x",
        "printenv",
        "FROM_SETUP",
        "SHARD",
    ];
    assert_eq!(sandbox.run(&flags).expect(0).says("runyard sets SHARD").stdout, "info\n0/1\n");
    let request =
        sandbox.run(&["run", "--dry-run", "-b", "docker", "--runtime", "speech", "true"]).expect(0).stdout;
    assert!(request.contains("example.org/speech:1"), "{request}");
}

#[test]
fn a_broken_runtime_is_shown_at_its_line_and_holds_up_no_other() {
    let sandbox = Sandbox::new();
    sandbox.write("config/teams/default.yaml", TEAM);
    for command in [&["runtimes"][..], &["runtimes", "broken"], &["run", "--runtime", "broken", "true"]] {
        sandbox.run(command).expect(2).says("needed by broken -> missing").says("default.yaml:9");
    }
    assert!(sandbox.has_no_runs());
    sandbox.run(&["run", "--runtime", "speech", "true"]).expect(0);

    sandbox.write("config/teams/default.yaml", &TEAM.replace("[deepspeed]", "[broken]"));
    let cycle = sandbox.run(&["run", "--runtime", "broken", "true"]).expect(2);
    cycle.says("broken -> speech -> broken").says("default.yaml:3");
}

#[test]
fn each_role_has_its_own_runtime() {
    let sandbox = Sandbox::new();
    sandbox.write("job.yaml",
        "nodes: 2\nprocs: 3\nroles:\n  \
         a: {command: 'echo $PET_NODE_RANK/$PET_NNODES x$PET_NPROC_PER_NODE $RANK', runtime: torchrun}\n  \
         b: {command: 'echo $JAX_PROCESS_ID/$JAX_NUM_PROCESSES $JAX_LOCAL_DEVICE_IDS', runtime: jax, nodes: 1, procs: 2}",
    );
    let finished = sandbox.run(&["run", "-f", "job.yaml"]).expect(0);
    assert_eq!(finished.sorted_lines(), ["[0] 0/2 x3", "[1] 1/2 x3", "[2] 0/2 0", "[3] 1/2 1"]);
}

#[test]
fn tf_config_has_a_free_port_for_each_worker_and_new_ones_after_a_restart() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "listen.py",
        r#"
import json, os, socket, sys
config = json.loads(os.environ["TF_CONFIG"])
host, port = config["cluster"]["worker"][config["task"]["index"]].split(":")
socket.create_server((host, int(port)))
print(json.dumps(config))
sys.exit(os.environ["RUNYARD_ATTEMPT"] == "0" and config["task"]["index"] == 0)
"#,
    );
    sandbox.run(&["run", "-j", "2x2", "--restarts", "1", "--runtime", "tensorflow", "listen.py"]).expect(0);
    let config = |rank: u32, attempt: &str| -> Value {
        sandbox
            .run(&["logs", "last", "--raw", "--rank", &rank.to_string(), "--attempt", attempt])
            .expect(0)
            .json()
    };
    let cluster = config(0, "1")["cluster"].clone();
    assert_ne!(config(0, "0")["cluster"], cluster);
    assert_eq!(
        std::collections::HashSet::<&Value>::from_iter(cluster["worker"].as_array().unwrap()).len(),
        4
    );
    for rank in 0..4 {
        assert_eq!(config(rank, "1"), json!({"cluster": cluster, "task": {"type": "worker", "index": rank}}));
    }
}

#[test]
fn a_missing_framework_is_named_and_the_secret_is_not_shown() {
    let mut sandbox = Sandbox::new();
    let id = sandbox.run(&["run", "-d", "--runtime", "tensorflow", "env"]).id();
    sandbox.run(&["wait", &id]).expect(0);
    let secret = std::fs::read_to_string(sandbox.home.join("runs").join(&id).join("secret")).unwrap();
    let variables = sandbox.run(&["logs", &id]).expect(0).stdout;
    assert!(variables.contains("TF_CONFIG=") && !variables.contains(secret.trim()));

    sandbox.write("xgboost/__init__.py", "raise ImportError('it is broken')");
    let tracker = sandbox.run(&["run", "-j", "2", "--runtime", "xgboost", "true"]).expect(1);
    tracker.says("XGBoost's tracker needs xgboost 2.1 or later in python3, and did not start: ImportError: it is broken");
    sandbox.set("PATH", "/nowhere");
    sandbox
        .run(&["run", "-j", "2x1", "--runtime", "mpi", "/bin/true"])
        .expect(1)
        .says("needs Open MPI on each node's PATH");
}
