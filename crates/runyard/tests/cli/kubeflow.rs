//! Kubeflow's manifests through `runyard run`, on each backend.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Output, Stdio};
use std::sync::Once;

use serde_json::{Value, json};

use crate::harness::{Sandbox, eventually, repository, require};

pub const IMAGE: &str = "localhost/runyard-base:test";
const API: &str = "trainer.kubeflow.org/v1alpha1";
const TORCH: &str = "RUNYARD_TEST_TORCH_PYTHON";

pub fn train_job(name: &str, runtime: &str, mut spec: Value) -> Value {
    let kind = if runtime.ends_with("-distributed") { "ClusterTrainingRuntime" } else { "TrainingRuntime" };
    spec["runtimeRef"] = json!({"name": runtime, "kind": kind});
    json!({"apiVersion": API, "kind": "TrainJob", "metadata": {"name": name}, "spec": spec})
}

/// A runtime of one step, whose pods have `folder` of this machine at its own path.
pub fn runtime(name: &str, policy: Value, folder: &Path, env: Value) -> Value {
    let container = json!({"name": "node", "image": IMAGE, "env": env, "volumeMounts": [{"name": "host", "mountPath": folder}]});
    let pod = json!({"containers": [container], "volumes": [{"name": "host", "hostPath": {"path": folder}}]});
    let labels = json!({"trainer.kubeflow.org/trainjob-ancestor-step": "trainer"});
    let job = json!({"name": "node", "template": {"metadata": {"labels": labels}, "spec": {"template": {"spec": pod}}}});
    json!({
        "apiVersion": API,
        "kind": "TrainingRuntime",
        "metadata": {"name": name, "labels": {"trainer.kubeflow.org/framework": "torch"}},
        "spec": {"mlPolicy": policy, "template": {"spec": {"replicatedJobs": [job]}}},
    })
}

pub fn pipeline() -> String {
    std::fs::read_to_string(repository().join("examples/kubeflow/pipeline.yaml"))
        .unwrap()
        .replace("python:3.12-slim", IMAGE)
}

/// A namespace of one test's own, in a cluster that has Kubeflow's CRDs.
pub struct Namespace {
    pub name: String,
    pub kubeconfig: String,
}

impl Namespace {
    pub fn new(purpose: &str) -> Self {
        static CRDS: Once = Once::new();
        let namespace = Self {
            name: format!("runyard-{purpose}-{}", std::process::id()),
            kubeconfig: require("RUNYARD_TEST_KUBECONFIG"),
        };
        CRDS.call_once(|| {
            let installed =
                Command::new(repository().join("testbed/kubernetes.sh")).arg("crds").output().unwrap();
            assert!(installed.status.success(), "{}", String::from_utf8_lossy(&installed.stderr));
        });
        namespace.kubectl(&["create", "namespace", &namespace.name]);
        namespace.kubectl(&["wait", "--for=create", "--timeout=200s", "serviceaccount/default"]);
        namespace
    }

    fn call(&self, arguments: &[&str], input: &str) -> Output {
        let mut command = Command::new("kubectl");
        command.env("KUBECONFIG", &self.kubeconfig).args(["-n", &self.name]).args(arguments);
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        child.wait_with_output().unwrap()
    }

    /// As the cluster's administrator.
    #[track_caller]
    pub fn with_input(&self, arguments: &[&str], input: &str) -> String {
        let output = self.call(arguments, input);
        assert!(
            output.status.success(),
            "kubectl {arguments:?}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8(output.stdout).unwrap()
    }

    #[track_caller]
    pub fn kubectl(&self, arguments: &[&str]) -> String {
        self.with_input(arguments, "")
    }

    #[track_caller]
    pub fn apply(&self, objects: impl ToString) {
        self.with_input(&["apply", "--validate=false", "-f", "-"], &objects.to_string());
    }

    #[track_caller]
    pub fn get(&self, what: &[&str]) -> Value {
        serde_json::from_str(&self.kubectl(&[&["get", "-o", "json"], what].concat())).unwrap()
    }

    /// The path of a kubeconfig for a service account of this namespace.
    pub fn kubeconfig_of(&self, account: &str, sandbox: &Sandbox) -> String {
        let mut config: Value =
            serde_json::from_str(&self.kubectl(&["config", "view", "--raw", "--minify", "-o", "json"]))
                .unwrap();
        config["users"][0]["user"] = json!({"token": self.kubectl(&["create", "token", account]).trim()});
        config["contexts"][0]["context"]["namespace"] = self.name.as_str().into();
        let path = sandbox.dir.with_file_name(account);
        std::fs::write(&path, config.to_string()).unwrap();
        path.to_str().unwrap().to_owned()
    }
}

impl Drop for Namespace {
    /// The testbed has few volumes, and a released one serves no other claim.
    fn drop(&mut self) {
        let volumes = self.call(&["get", "pvc", "-o", "jsonpath={.items[*].spec.volumeName}"], "").stdout;
        self.call(
            &["delete", "namespace", &self.name, &format!("--wait={}", !volumes.is_empty()), "--timeout=90s"],
            "",
        );
        for volume in String::from_utf8_lossy(&volumes).split_whitespace() {
            self.call(&["patch", "pv", volume, "-p", r#"{"spec": {"claimRef": null}}"#], "");
        }
    }
}

fn with_python(variable: &str, mut sandbox: Sandbox) -> Sandbox {
    let python = require(variable);
    sandbox.set(
        "PATH",
        &format!("{}:{}", Path::new(&python).parent().unwrap().display(), std::env::var("PATH").unwrap()),
    );
    sandbox
}

fn on_stock(sandbox: &Sandbox, runtime: &str, trainer: Value) {
    sandbox.write(
        "job.json",
        &train_job("fit", &format!("{runtime}-distributed"), json!({"trainer": trainer})).to_string(),
    );
}

#[test]
fn a_command_gets_trainers_variables_and_its_text_as_typed() {
    let sandbox = Sandbox::new();
    let odd = "it's \"$HOME\" `x` {output_dir} \\ é";
    let env = json!([{"name": "PLACE", "value": "$(PET_NODE_RANK) of $(PET_NNODES)"}]);
    let line = r#"echo "$PLACE, $PET_NPROC_PER_NODE at $PET_MASTER_ADDR, ${RANK-no rank}, $0 $1""#;
    on_stock(
        &sandbox,
        "torch",
        json!({"numNodes": 2, "numProcPerNode": 3, "env": env, "command": ["sh", "-c", line], "args": ["$(JOB_COMPLETION_INDEX)", odd]}),
    );
    let run = sandbox.run(&["run", "-f", "job.json"]).expect(0).says("the image pytorch/pytorch:");
    assert_eq!(
        run.sorted_lines(),
        [0, 1].map(|node| format!("[{node}] {node} of 2, 3 at 127.0.0.1, no rank, {node} {odd}"))
    );

    sandbox.write("own.py", "import os, sys\nprint(os.environ['WORLD_SIZE'], os.environ['PLACE'], sys.argv[1] == os.environ['RUNYARD_RUN_ID'])\n");
    let flagged = sandbox
        .run(&["run", "-f", "job.json", "-j", "1x2", "-e", "PLACE=$(A)", "own.py", "{run_id}"])
        .expect(0);
    assert_eq!(flagged.sorted_lines(), ["[0] 2 $(A) True", "[1] 2 $(A) True"]);

    on_stock(
        &sandbox,
        "xgboost",
        json!({"numNodes": 2, "command": ["sh", "-c", "echo $DMLC_TASK_ID $DMLC_NUM_WORKER $DMLC_TRACKER_URI"]}),
    );
    assert_eq!(
        sandbox.run(&["run", "-f", "job.json"]).expect(0).sorted_lines(),
        ["[0] 0 2 127.0.0.1", "[1] 1 2 127.0.0.1"]
    );
    on_stock(
        &sandbox,
        "jax",
        json!({"numNodes": 2, "command": ["echo", "$(JAX_PROCESS_ID)/$(JAX_NUM_PROCESSES)"]}),
    );
    assert_eq!(sandbox.run(&["run", "-f", "job.json"]).expect(0).sorted_lines(), ["[0] 0/2", "[1] 1/2"]);
}

#[test]
fn under_torchrun_the_rank_that_fails_is_the_cause() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "fit.py",
        "import os, time\nassert os.environ['RANK'] != '3', os.environ['PET_NNODES']\ntime.sleep(1000)\n",
    );
    on_stock(
        &sandbox,
        "torch",
        json!({"numNodes": 2, "command": ["torchrun", "--nproc-per-node=2", "fit.py"]}),
    );
    sandbox
        .run(&["run", "-f", "job.json"])
        .expect(1)
        .says("rank 3 (node) on node1 exited with status 1: AssertionError: 2");
}

#[test]
fn an_error_shows_its_line_in_the_right_document() {
    let sandbox = Sandbox::new();
    let text = pipeline().replace("status: Complete", "status: Completed");
    let line = text.lines().position(|line| line.contains("Completed")).unwrap() + 1;
    let (runtime, job) = text.split_once("---\n").unwrap();
    sandbox.write("both.yaml", &format!("{job}---\n{runtime}"));
    sandbox.write("runtime.yaml", runtime);
    sandbox.write("job.yaml", job);
    sandbox
        .run(&["run", "-f", "job.yaml", "-f", "runtime.yaml"])
        .expect(2)
        .says(&format!("runtime.yaml:{line}:"))
        .says("did you mean `Complete`?");
    sandbox
        .run(&["run", "-f", "both.yaml"])
        .expect(2)
        .says(&format!("both.yaml:{}:", line + job.lines().count() + 1));
    sandbox.write("own.yaml", "command: [a]");
    sandbox.run(&["run", "-f", "job.yaml", "-f", "own.yaml"]).expect(2).says("give one job file alone");
    assert!(sandbox.has_no_runs());
}

#[test]
#[ignore = "needs Docker"]
fn an_initializer_runs_first_on_the_host_and_in_docker() {
    let sandbox = Sandbox::new();
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path().to_str().unwrap();
    sandbox.write("here.yaml", &pipeline().replace("/workspace", folder));
    sandbox
        .run(&["run", "-f", "here.yaml"])
        .expect(2)
        .says("only Kubernetes can supply the volume initializer");
    let run = sandbox.run(&["run", "-f", "here.yaml", "--mount", &format!("{folder}:{folder}")]).expect(0);
    assert_eq!(run.stdout, "[0] the sum is 5050\n");

    require("RUNYARD_TEST_DOCKER");
    sandbox.write("job.yaml", &pipeline().replace("count://100", "count://10"));
    let run = sandbox
        .run(&["run", "-f", "job.yaml", "-b", "docker", "--mount", &format!("{folder}:/workspace")])
        .expect(0);
    assert_eq!(run.stdout, "[0] the sum is 55\n");
}

#[test]
#[ignore = "needs PyTorch and Slurm"]
fn torch_reduces_on_slurm_with_and_without_the_real_torchrun() {
    let sandbox = with_python(TORCH, crate::slurm::target().sandbox);
    let example = std::fs::read_to_string(repository().join("examples/kubeflow/trainjob.yaml")).unwrap();
    let example = example.replace("numProcPerNode: 2", "numProcPerNode: 1");
    for text in [example.clone(), example.replace("[torchrun,", "[env, torchrun,")] {
        sandbox.write("job.yaml", &text);
        let run = sandbox.run(&["run", "-f", "job.yaml", "-b", "slurm"]).expect(0).says("is not used");
        assert_eq!(
            run.sorted_lines(),
            [0, 1].map(|rank| format!("[{rank}] rank {rank} of 2: the ranks add up to 1"))
        );
    }
}

#[test]
#[ignore = "needs ML frameworks and Slurm"]
fn mpirun_finds_trainers_hostfile_on_slurm() {
    let sandbox = with_python("RUNYARD_TEST_FRAMEWORKS_PYTHON", crate::slurm::target().sandbox);
    let program = "from mpi4py import MPI; c = MPI.COMM_WORLD; hosts = c.gather(MPI.Get_processor_name()); c.rank or print(len(hosts), len(set(hosts)))";
    let command = ["mpirun", "--hostfile", "/etc/mpi/hostfile", "python3", "-c", program];
    on_stock(&sandbox, "deepspeed", json!({"numNodes": 2, "numProcPerNode": 2, "command": command}));
    assert_eq!(sandbox.run(&["run", "-f", "job.json", "-b", "slurm"]).expect(0).stdout, "[0] 4 2\n");
}

#[test]
#[ignore = "needs Kubernetes"]
fn on_kubernetes_the_runtime_may_come_from_the_cluster() {
    let namespace = Namespace::new("manifests");
    let mut sandbox = Sandbox::new();
    namespace.apply(std::fs::read_to_string(repository().join("deploy/kubernetes/role.yaml")).unwrap());
    for account in ["user", "trainer"] {
        namespace.kubectl(&["create", "serviceaccount", account]);
    }
    namespace.kubectl(&[
        "create",
        "rolebinding",
        "user",
        "--role=runyard",
        &format!("--serviceaccount={}:user", namespace.name),
    ]);
    namespace.kubectl(&["create", "secret", "generic", "token", "--from-literal=value=it's"]);
    let kubeconfig = namespace.kubeconfig_of("user", &sandbox);
    sandbox.set("KUBECONFIG", &kubeconfig);

    // The Role gives no right to the cluster's runtimes, and its `torch-distributed` need not be the stock one.
    let mut stock = train_job("fit", "torch-distributed", json!({"trainer": {"command": ["true"]}}));
    stock["spec"]["runtimeRef"]["kind"] = "ClusterTrainingRuntime".into();
    sandbox.write("stock.json", &stock.to_string());
    sandbox.run(&["run", "-b", "kubernetes", "-f", "stock.json"]).expect(125).says("with another -f");
    sandbox.run(&["run", "-b", "kubernetes", "-f", "stock.json", "--dry-run"]).expect(0);

    let text = pipeline().replace("  mlPolicy:", "  podGroupPolicy: {coscheduling: {}}\n  mlPolicy:");
    let mut job =
        train_job("fit", "counting", json!({"initializer": {"dataset": {"storageUri": "count://3"}}}));
    let pod = json!({"spec": {"template": {"spec": {"serviceAccountName": "trainer"}}}});
    let patch = json!({"template": {"spec": {"replicatedJobs": [{"name": "node", "template": pod}]}}});
    job["spec"]["runtimePatches"] = json!([{"manager": "test", "trainingRuntimeSpec": patch}]);
    job["spec"]["trainer"] = json!({
        "env": [{"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "token", "key": "value"}}}],
        "command": ["sh", "-c", r#"echo "$0" $(cat /workspace/numbers)"#, "$(TOKEN)"],
    });
    sandbox.write("job.json", &job.to_string());
    let run = ["run", "-b", "kubernetes", "-f", "job.json"];
    sandbox.run(&run).expect(2).says("there is no TrainingRuntime `counting`");
    namespace.apply(text.split_once("---\n").unwrap().0);
    let id = sandbox.run(&[&run[..], &["-d"]].concat()).says("the claim initializer-fit is new").id();
    assert_eq!(namespace.get(&["podgroups.scheduling.x-k8s.io", &id])["spec"]["minMember"], 2);
    sandbox.run(&["wait", &id]).expect(0);
    assert_eq!(sandbox.run(&["logs", &id]).expect(0).stdout, "[0] it's 1 2 3\n");
    let left = || namespace.kubectl(&["get", "pods,pvc,podgroups.scheduling.x-k8s.io", "-o", "name"]);
    eventually("all but the claim to go", || {
        (left() == "persistentvolumeclaim/initializer-fit\n").then_some(())
    });

    sandbox
        .run(&run)
        .expect(2)
        .says(&format!("with the files of {id}"))
        .says("kubectl delete pvc initializer-fit");
    sandbox.run(&["resume", &id]).expect(0).says("exists already");
}
