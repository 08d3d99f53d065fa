//! `runyard controller` on a real cluster, with only the rights that it ships with.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::{RUNYARD, Running, Sandbox, eventually, repository, require};
use crate::kubeflow::{IMAGE, Namespace, pipeline, runtime, train_job};

/// A namespace with the controller's rights, and a runtime `plain` whose workers can write to `$NOTES`.
struct Stage {
    namespace: Namespace,
    sandbox: Sandbox,
    notes: tempfile::TempDir,
}

impl Stage {
    fn new(purpose: &str) -> Self {
        let mut stage = Self {
            namespace: Namespace::new(purpose),
            sandbox: Sandbox::new(),
            notes: tempfile::tempdir().unwrap(),
        };
        let (name, rights) = (&stage.namespace.name, stage.shipped("rbac.yaml"));
        let (_, rights) = rights.split_once("---\n").unwrap();
        // The role and its binding go with the namespace.
        let uid = &stage.namespace.get(&["namespace", name])["metadata"]["uid"];
        let owned = format!(
            "name: {name}\n  ownerReferences: [{{apiVersion: v1, kind: Namespace, name: {name}, uid: {uid}}}]\n"
        );
        let rights = rights
            .replace("name: runyard-controller\nr", &(owned + "r"))
            .replace("ClusterRole, name: runyard-controller", &format!("ClusterRole, name: {name}"));
        stage.namespace.apply(rights);
        stage.namespace.apply(stage.runtime("plain", "first"));
        let kubeconfig = stage.namespace.kubeconfig_of("runyard-controller", &stage.sandbox);
        stage.sandbox.set("KUBECONFIG", &kubeconfig);
        stage
    }

    fn shipped(&self, file: &str) -> String {
        let text = std::fs::read_to_string(repository().join("deploy/controller").join(file)).unwrap();
        text.replace("runyard-system", &self.namespace.name)
    }

    fn runtime(&self, name: &str, edition: &str) -> Value {
        let env =
            json!([{"name": "NOTES", "value": self.notes.path()}, {"name": "EDITION", "value": edition}]);
        runtime(name, json!({"numNodes": 1}), self.notes.path(), env)
    }

    /// Returns it with the port of its health and metrics.
    fn replica(&self, identity: &str) -> (Running, u16) {
        let namespace = &self.namespace.name;
        let replica = self.sandbox.start(&[
            "controller",
            "-n",
            namespace,
            "--identity",
            identity,
            "--listen=127.0.0.1:0",
        ]);
        let port = replica.rest_of_line("metrics are at http://127.0.0.1:").parse().unwrap();
        (replica, port)
    }

    /// Dropping it is `kill -9`.
    fn controller(&self) -> Running {
        let (controller, _) = self.replica("only");
        controller.wait_for("watching TrainJobs", 1);
        controller
    }

    /// Each worker notes its attempt and its runtime's edition in a file named after the TrainJob, and then runs `line`.
    fn job(&self, name: &str, line: &str) -> Value {
        let line = format!("cd $NOTES; echo $RUNYARD_ATTEMPT $EDITION >>{name}; {line}");
        train_job(name, "plain", json!({"trainer": {"command": ["sh", "-c", line]}}))
    }

    fn notes(&self, name: &str) -> String {
        std::fs::read_to_string(self.notes.path().join(name)).unwrap_or_default()
    }

    fn wait_for_notes(&self, name: &str, text: &str) {
        eventually(&format!("{text:?} in the notes of {name}"), || (self.notes(name) == text).then_some(()));
    }

    fn status(&self, name: &str) -> Value {
        self.namespace.get(&["trainjob", name])["status"].take()
    }

    /// Waits for a condition with these words in its reason or message.
    #[track_caller]
    fn wait_for(&self, name: &str, kind: &str, words: &str) -> Value {
        eventually(&format!("{name} to be {kind}: {words}"), || {
            let status = self.status(name);
            let last = status["conditions"].as_array()?.last().filter(|last| last["status"] == "True")?;
            let is_it = last["type"] == kind
                && format!("{}: {}", last["reason"].as_str()?, last["message"].as_str()?).contains(words);
            assert!(is_it || !["Complete", "Failed"].contains(&last["type"].as_str()?), "{name}: {status}");
            is_it.then_some(status)
        })
    }

    fn objects(&self, name: &str, kinds: &str) -> Vec<Value> {
        let mut list = self.namespace.get(&[kinds, "-l", &format!("runyard/train-job={name}")]);
        serde_json::from_value(list["items"].take()).unwrap()
    }

    fn delete(&self, name: &str, kinds: &str) {
        self.namespace.kubectl(&["delete", kinds, "-l", &format!("runyard/train-job={name}")]);
    }

    fn patch(&self, name: &str, spec: Value) {
        self.namespace.kubectl(&[
            "patch",
            "trainjob",
            name,
            "--type=merge",
            "-p",
            &json!({"spec": spec}).to_string(),
        ]);
    }

    fn wait_for_event(&self, name: &str, reason: &str) {
        let selector = format!("--field-selector=involvedObject.name={name},reason={reason}");
        eventually(reason, || {
            (!self.namespace.kubectl(&["get", "events", "-o", "name", &selector]).is_empty()).then_some(())
        });
    }
}

fn http_get(port: u16, path: &str) -> String {
    let (mut stream, mut answer) = (TcpStream::connect(("127.0.0.1", port)).unwrap(), String::new());
    write!(stream, "GET {path} HTTP/1.1\r\nHost: test\r\n\r\n").unwrap();
    stream.read_to_string(&mut answer).unwrap();
    answer
}

fn counts(name: &str, which: &[&str]) -> Value {
    let mut counts =
        json!({"name": name, "active": 0, "ready": 0, "succeeded": 0, "failed": 0, "suspended": 0});
    which.iter().for_each(|key| counts[key] = 1.into());
    counts
}

#[test]
fn wrong_settings_are_refused_at_once() {
    let mut sandbox = Sandbox::new();
    sandbox.set("KUBECONFIG", "/nowhere");
    sandbox.run(&["controller", "-o", "helper_imag=a"]).expect(2).says("did you mean `helper_image`?");
    sandbox.run(&["controller"]).expect(125).says("no usable kubeconfig");
}

#[test]
#[ignore = "needs Kubernetes"]
fn bad_train_jobs_say_why_and_hold_up_no_other() {
    let stage = Stage::new("mixed");
    let (controller, port) = stage.replica("only");
    let changed = |name: &str, line: &str, path: &[&str], value: Value| {
        let mut job = stage.job(name, line);
        *path.iter().fold(&mut job, |inner, key| &mut inner[key]) = value;
        stage.namespace.apply(job);
    };
    let pod = |spec: Value| {
        let job = json!({"name": "node", "template": {"spec": {"template": {"spec": spec}}}});
        json!([{"manager": "test", "trainingRuntimeSpec": {"template": {"spec": {"replicatedJobs": [job]}}}}])
    };
    changed("accountless", "", &["spec", "runtimePatches"], pod(json!({"serviceAccountName": "nobody"})));
    changed("refused", "", &["spec", "runtimePatches"], pod(json!({"nodeSelector": {"not a label": "a"}})));
    let nameless = pod(json!({"securityContext": {"runAsUser": 4321}}));
    changed(
        "nameless",
        "touch ~/a && python3 -c 'import getpass; getpass.getuser()'",
        &["spec", "runtimePatches"],
        nameless,
    );
    changed("invalid", "", &["spec", "initializer"], json!({"dataset": {"storageUri": "hf://a/b"}}));
    changed("foreign", "", &["spec", "managedBy"], json!("kueue.x-k8s.io/multikueue"));
    changed("early", "", &["spec", "runtimeRef", "name"], json!("later"));
    changed("imageless", "", &["spec", "trainer", "image"], json!("localhost/Not An Image"));
    changed("overdue", "sleep 1000", &["spec", "activeDeadlineSeconds"], json!(5));
    changed(
        "flaky",
        "test $RUNYARD_ATTEMPT = 1",
        &["metadata", "annotations"],
        json!({"runyard/restarts": "1"}),
    );
    changed(
        "hung",
        "echo a; sleep 1000",
        &["metadata", "annotations"],
        json!({"runyard/hang-timeout": "2s"}),
    );
    stage.namespace.apply(stage.job("broken", "python3 -c 'raise ValueError(\"bad batch\")'"));
    stage
        .namespace
        .apply(pipeline().replace("  mlPolicy:", "  podGroupPolicy: {coscheduling: {}}\n  mlPolicy:"));

    stage.wait_for("invalid", "Failed", "InvalidSpec: TrainJob invalid, spec.initializer.dataset");
    stage.wait_for("refused", "Failed", "InvalidSpec: Kubernetes refused");
    stage.wait_for("early", "Stalled", "RuntimeNotFound");
    let mut later = stage.runtime("later", "first");
    later["spec"]["podGroupPolicy"] = json!({"volcano": {"networkTopology": {"mode": "soft"}}});
    // The testbed has no Volcano.
    later["spec"]["template"]["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]["schedulerName"] =
        "default-scheduler".into();
    stage.namespace.apply(later);
    assert_eq!(stage.wait_for("early", "Complete", "")["conditions"].as_array().unwrap().len(), 1);
    let group = &stage.objects("early", "podgroups.scheduling.volcano.sh")[0];
    assert_eq!(
        (&group["spec"]["minMember"], &group["spec"]["networkTopology"]["mode"]),
        (&json!(1), &json!("soft"))
    );
    assert_eq!(
        stage.objects("early", "pods")[0]["metadata"]["annotations"]["scheduling.k8s.io/group-name"],
        group["metadata"]["name"]
    );

    let steps = ["dataset-initializer", "node"].map(|step| counts(step, &["succeeded"]));
    assert_eq!(stage.wait_for("add-up", "Complete", "AllJobsCompleted")["jobsStatus"], json!(steps));
    let trainer = "jobset.sigs.k8s.io/jobset-name=add-up,jobset.sigs.k8s.io/replicatedjob-name=node";
    assert!(
        stage
            .namespace
            .kubectl(&["logs", "--tail=-1", "-c", "node", "-l", trainer])
            .contains("the sum is 5050")
    );
    assert_eq!(stage.objects("add-up", "podgroups.scheduling.x-k8s.io")[0]["spec"]["minMember"], 2);
    let broken = stage.wait_for("broken", "Failed", "exited with status 1: ValueError: bad batch");
    assert_eq!(broken["jobsStatus"], json!([counts("node", &["failed"])]));
    stage.wait_for("nameless", "Complete", "");
    stage.wait_for("hung", "Failed", "Hung");
    stage.wait_for("flaky", "Complete", "");
    assert_eq!(stage.notes("flaky"), "0 first\n1 first\n");
    stage.wait_for_event("flaky", "Restarted");
    assert!(
        stage
            .namespace
            .kubectl(&["logs", "--tail=-1", "-l", "runyard/train-job=broken"])
            .contains("bad batch")
    );
    stage.wait_for("imageless", "Failed", "InvalidImageName");
    stage.wait_for("overdue", "Failed", "DeadlineExceeded");
    let holds_a_machine =
        |pod: &Value| ["Pending", "Running"].contains(&pod["status"]["phase"].as_str().unwrap());
    for name in ["imageless", "overdue"] {
        eventually("its pods to stop", || {
            (!stage.objects(name, "pods").iter().any(holds_a_machine)).then_some(())
        });
    }
    stage.wait_for("accountless", "Stalled", "nobody");
    assert!(stage.status("foreign").is_null() && stage.objects("foreign", "jobs,configmaps").is_empty());

    let metrics = http_get(port, "/metrics");
    for line in ["leader 1", r#"trainjobs{state="Complete"} 4"#, r#"trainjobs{state="Failed"} 6"#] {
        assert!(metrics.contains(&format!("runyard_controller_{line}\n")), "{metrics}");
    }
    controller.signal(Signal::SIGTERM);
    controller.finish().expect(0);
}

#[test]
#[ignore = "needs Kubernetes"]
fn suspension_writes_a_checkpoint_and_deletion_removes_all() {
    let stage = Stage::new("suspend");
    let controller = stage.controller();
    let mut job = stage.job("fit", "trap 'echo saved >>fit; exit' TERM; echo ready >>fit; sleep 1000 & wait");
    job["spec"]["suspend"] = true.into();
    stage.namespace.apply(job);
    assert_eq!(stage.wait_for("fit", "Suspended", "")["jobsStatus"], json!([counts("node", &["suspended"])]));
    assert!(stage.objects("fit", "jobs").is_empty());

    stage.namespace.apply(stage.runtime("plain", "second"));
    stage.patch("fit", json!({"suspend": false}));
    stage.wait_for_notes("fit", "0 first\nready\n");
    let has_counts =
        |which: &[&str]| (stage.status("fit")["jobsStatus"] == json!([counts("node", which)])).then_some(());
    eventually("it to be ready", || has_counts(&["active", "ready"]));
    let in_view = json!(stage.objects("fit", "configmaps,jobs,pods")).to_string();
    assert!(!in_view.contains(r#"first""#) && !in_view.contains(r"first\"), "{in_view}");
    stage.patch("fit", json!({"suspend": true}));
    stage.wait_for_notes("fit", "0 first\nready\nsaved\n");
    drop(controller);

    stage.namespace.kubectl(&["create", "configmap", "old-agent"]);
    stage.namespace.kubectl(&[
        "label",
        "configmap",
        "old-agent",
        "runyard/part=agent-holder",
        "runyard/bundle=old",
    ]);
    let controller = stage.controller();
    let holders =
        || stage.namespace.kubectl(&["get", "configmaps", "-o", "name", "-l", "runyard/part=agent-holder"]);
    let kept =
        eventually("the unused agent to go", || Some(holders()).filter(|names| !names.contains("old-agent")));
    assert_eq!(kept.lines().count(), 1);

    // As Kueue admits a TrainJob.
    eventually("its pods to go", || has_counts(&["suspended"]));
    stage.namespace.kubectl(&["delete", "trainingruntime", "plain"]);
    let placed = json!({"name": "node", "template": {"spec": {"template": {"spec": {"nodeSelector": {"kubernetes.io/hostname": "node2"}}}}}});
    let patch = json!({"manager": "queue", "trainingRuntimeSpec": {"template": {"spec": {"replicatedJobs": [placed]}}}});
    stage.patch("fit", json!({"suspend": false, "runtimePatches": [patch]}));
    stage.wait_for_notes("fit", "0 first\nready\nsaved\n1 first\nready\n");
    assert_eq!(stage.objects("fit", "pods")[0]["spec"]["nodeSelector"]["kubernetes.io/hostname"], "node2");
    assert_eq!(stage.status("fit")["conditions"][0]["reason"], "Resumed");
    stage.wait_for_event("fit", "Suspended");

    drop(controller);
    stage.namespace.kubectl(&["delete", "trainjob", "fit"]);
    eventually("all to go", || {
        stage
            .objects("fit", "pods,jobs,configmaps,secrets,services,serviceaccounts,roles,rolebindings")
            .is_empty()
            .then_some(())
    });
}

#[test]
#[ignore = "needs Kubernetes"]
fn a_train_job_waits_for_an_old_claim_of_its_name_to_go() {
    let stage = Stage::new("claim");
    let _controller = stage.controller();
    // No volume is of this class, so the test takes none of the testbed's few.
    let spec = json!({"storageClassName": "none", "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    let mut runtime = stage.runtime("plain", "first");
    runtime["spec"]["template"]["spec"]["volumeClaimPolicies"] =
        json!([{"templates": [{"metadata": {"name": "data"}, "spec": spec}]}]);
    stage.namespace.apply(runtime);
    let metadata = json!({"name": "data-fit", "finalizers": ["example.org/held"]});
    stage.namespace.apply(
        json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec}),
    );
    stage.namespace.apply(stage.job("fit", ""));
    stage.wait_for("fit", "Stalled", "the claim data-fit exists already");

    // The next launch is no more entitled to it.
    stage.patch("fit", json!({"suspend": true}));
    stage.wait_for("fit", "Suspended", "");
    stage.patch("fit", json!({"suspend": false}));
    stage.wait_for("fit", "Stalled", "the claim data-fit exists already");
    stage.namespace.kubectl(&["delete", "pvc", "data-fit", "--wait=false"]);
    stage.wait_for("fit", "Stalled", "the claim data-fit is being deleted");
    assert!(stage.objects("fit", "jobs").is_empty());

    stage.namespace.kubectl(&[
        "patch",
        "pvc",
        "data-fit",
        "--type=merge",
        "-p",
        r#"{"metadata": {"finalizers": null}}"#,
    ]);
    stage.wait_for("fit", "Complete", "");
    assert_eq!(stage.objects("fit", "pvc")[0]["metadata"]["ownerReferences"][0]["name"], "fit");
}

#[test]
#[ignore = "needs Kubernetes"]
fn killed_at_any_point_it_runs_no_job_twice() {
    let stage = Stage::new("killed");
    // A quota stops a launch before the object that it counts.
    let limit = |resource: &str, count: u32| {
        stage.namespace.kubectl(&["delete", "quota", "--all"]);
        stage.namespace.kubectl(&["create", "quota", "stop", &format!("--hard=count/{resource}={count}")]);
    };
    stage.namespace.kubectl(&["wait", "--for=create", "--timeout=200s", "configmap/kube-root-ca.crt"]);
    stage.namespace.apply(stage.job("halted", "until test -e go; do sleep 0.1; done"));
    for (resource, count, words) in [
        ("secrets", 0, "-runtime\" is forbidden: exceeded"),
        ("configmaps", 1, "limited: count/configmaps=1"),
        ("secrets", 1, "limited: count/secrets=1"),
        ("rolebindings.rbac.authorization.k8s.io", 0, "count/rolebindings"),
        ("configmaps", 7, "limited: count/configmaps=7"),
        ("jobs.batch", 0, "count/jobs"),
    ] {
        limit(resource, count);
        let _controller = stage.controller();
        stage.wait_for("halted", "Stalled", words);
    }
    stage.namespace.kubectl(&["delete", "quota", "--all"]);

    let names = Vec::from_iter((0..6).map(|number| format!("hurried{number}")));
    for (name, pause) in names.iter().zip([0, 60, 80, 110, 150, 300]) {
        stage.namespace.apply(stage.job(name, ""));
        let _controller = stage.controller();
        // Any moment will do. These spread the kills over a launch.
        std::thread::sleep(std::time::Duration::from_millis(pause));
    }
    let controller = stage.controller();
    stage.namespace.apply(stage.job("erased", "sleep 1000"));
    for name in &names {
        stage.wait_for(name, "Complete", "");
    }
    ["halted", "erased"].iter().for_each(|name| stage.wait_for_notes(name, "0 first\n"));
    drop(controller);

    // With no controller: one ends and loses its Job, one loses all while it runs, and one that had ended loses all.
    std::fs::write(stage.notes.path().join("go"), "").unwrap();
    eventually("it to end", || {
        (stage.objects("halted", "jobs")[0]["status"]["succeeded"] == 1).then_some(())
    });
    stage.delete("halted", "jobs");
    ["erased", "hurried0"].iter().for_each(|name| stage.delete(name, "jobs,configmaps"));
    let _controller = stage.controller();
    stage.wait_for("halted", "Complete", "");
    stage.wait_for("erased", "Failed", "Lost");
    stage.namespace.apply(stage.job("last", ""));
    stage.wait_for("last", "Complete", "");
    for name in ["halted", "erased", "hurried0"] {
        assert!(stage.objects(name, "jobs").is_empty(), "{name}");
    }
    for name in names.iter().map(String::as_str).chain(["halted", "erased"]) {
        assert_eq!(stage.notes(name), "0 first\n", "{name}");
    }
}

#[test]
#[ignore = "needs Kubernetes"]
fn one_replica_leads_and_another_takes_over() {
    let stage = Stage::new("election");
    let (first, _) = stage.replica("first");
    first.wait_for("watching TrainJobs", 1);
    let (second, port) = stage.replica("second");
    second.wait_for("standing by: first leads", 1);
    assert!(
        http_get(port, "/readyz").starts_with("HTTP/1.1 200")
            && http_get(port, "/metrics").contains("_leader 0")
    );

    first.signal(Signal::SIGSTOP);
    let mut job = stage.job("fit", "");
    job["spec"]["suspend"] = true.into();
    stage.namespace.apply(job);
    stage.wait_for("fit", "Suspended", "");
    second.wait_for("second leads", 1);
    first.signal(Signal::SIGCONT);
    first.finish().expect(125).says("lease");

    // Its first try to give the lease up fails.
    let mut role = stage.namespace.get(&["role", "runyard-controller-election"]);
    let rules = json!({"rules": role["rules"].take()}).to_string();
    let set_rules =
        |rules| stage.namespace.kubectl(&["patch", "role", "runyard-controller-election", "-p", rules]);
    set_rules(r#"{"rules": []}"#);
    second.wait_for("cannot renew the lease", 1);
    second.signal(Signal::SIGTERM);
    second.wait_for("cannot release the lease", 1);
    set_rules(&rules);
    second.finish().expect(0);
    assert!(stage.namespace.get(&["lease", "runyard-controller"])["spec"]["holderIdentity"].is_null());
}

#[test]
#[ignore = "needs Kubeflow's SDK, Kubernetes and PyTorch"]
fn as_its_deployment_it_serves_kubeflows_sdk() {
    let (sdk, torch) = (require("RUNYARD_TEST_KUBEFLOW_PYTHON"), require("RUNYARD_TEST_TORCH_PYTHON"));
    let mut stage = Stage::new("sdk");
    // No registry has an image of this build, so the pods take the binary from their machine.
    let own = format!(
        "image: {IMAGE}\n          command: [/runyard]\n          volumeMounts: [{{name: binary, mountPath: /runyard}}]"
    );
    let deployment = stage.shipped("deployment.yaml").replace("image: runyard", &own);
    let deployment = deployment.replace("runAsNonRoot: true", "runAsUser: 65532");
    let deployment = deployment.replace("--restarts=6", &format!("--namespace={}", stage.namespace.name));
    stage
        .namespace
        .apply(format!("{deployment}      volumes: [{{name: binary, hostPath: {{path: {RUNYARD:?}}}}}]\n"));
    let environment = Path::new(&torch).ancestors().nth(2).unwrap();
    let path = json!([{"name": "PATH", "value": format!("{}/bin:/usr/bin:/bin", environment.display())}]);
    stage.namespace.apply(runtime("torch", json!({"numNodes": 1, "torch": {}}), environment, path));
    stage.namespace.kubectl(&["rollout", "status", "deployment/runyard-controller", "--timeout=200s"]);

    let namespace = &stage.namespace;
    let mut config: Value =
        serde_json::from_str(&namespace.kubectl(&["config", "view", "--raw", "--minify", "-o", "json"]))
            .unwrap();
    config["contexts"][0]["context"]["namespace"] = namespace.name.as_str().into();
    let kubeconfig = stage.sandbox.write("kubeconfig", &config.to_string());
    stage.sandbox.set("KUBECONFIG", kubeconfig.to_str().unwrap());
    let script = repository().join("crates/runyard/tests/cli/kubeflow_sdk.py");
    let seen = Running::start(stage.sandbox.program(&sdk).arg(script)).finish().expect(0).json();
    assert!(seen["runtimes"].as_array().unwrap().contains(&"torch".into()), "{seen}");
    assert_eq!((&seen["status"], &seen["steps"]), (&json!("Complete"), &json!(["node-0", "node-1"])));
    assert!(seen["logs"].as_str().unwrap().contains("rank 1 has 3, and braces stay"), "{seen}");
    assert!(seen["events"].as_array().unwrap().contains(&"JobsCreated".into()), "{seen}");
}
