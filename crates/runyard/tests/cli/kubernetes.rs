//! Runs on a real cluster, as a user who has only the shipped Role, in a namespace that enforces `restricted`.
//! The conformance suite is in [`limited`].

mod access;
pub mod files;
mod limited;
mod lost_pods;

use std::io::Write;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, OnceLock};

use serde_json::{Value, json};

use crate::conformance::{Target, suite};
use crate::harness::{RUNYARD, Running, Sandbox, eventually, repository, require};
use crate::sweeps::{column, most_at_once};

const NAMESPACE: &str = "runyard-test";
const IMAGE: &str = "localhost/runyard-base:test";
const ARCHITECTURE: &str = if cfg!(target_arch = "x86_64") { "amd64" } else { "arm64" };
const CLAIM: &str = "output";
const WAIT: [&str; 3] = ["sh", "-c", "echo ready; exec sleep 1000"];

/// As the cluster's administrator.
pub fn kubectl(arguments: &[&str], input: &str) -> String {
    let mut command = Command::new("kubectl");
    command.env("KUBECONFIG", std::env::var("RUNYARD_TEST_KUBECONFIG").unwrap());
    command.args(["-n", NAMESPACE]).args(arguments);
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "kubectl {arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Sets the namespace up, and returns a kubeconfig whose contexts are `user`, and `stranger` with no rights.
fn kubeconfig() -> String {
    let objects = format!(
        r#"
{{apiVersion: v1, kind: Namespace, metadata: {{name: {NAMESPACE}, labels: {{pod-security.kubernetes.io/enforce: restricted}}}}}}
---
{{apiVersion: v1, kind: ServiceAccount, metadata: {{name: user}}}}
---
{{apiVersion: v1, kind: ServiceAccount, metadata: {{name: stranger}}}}
---
{{apiVersion: rbac.authorization.k8s.io/v1, kind: RoleBinding, metadata: {{name: user}},
  roleRef: {{apiGroup: rbac.authorization.k8s.io, kind: Role, name: runyard}}, subjects: [{{kind: ServiceAccount, name: user}}]}}
---
{{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {{name: {CLAIM}}},
  spec: {{accessModes: [ReadWriteMany], resources: {{requests: {{storage: 1Gi}}}}}}}}
---
"#
    );
    let role = std::fs::read_to_string(repository().join("deploy/kubernetes/role.yaml")).unwrap();
    // Another process of these tests may be making them too.
    kubectl(&["apply", "--server-side", "--force-conflicts", "-f", "-"], &format!("---{objects}{role}"));
    kubectl(&["wait", "--for=create", "--timeout=200s", "serviceaccount/default"], "");
    kubeconfig_of(NAMESPACE, &["user", "stranger"])
}

/// With a context for each of the namespace's service accounts, of which the first is current.
fn kubeconfig_of(namespace: &str, accounts: &[&str]) -> String {
    let mut config: Value =
        serde_json::from_str(&kubectl(&["config", "view", "--raw", "--minify", "-o", "json"], "")).unwrap();
    let cluster = config["clusters"][0]["name"].clone();
    let user = |name| json!({"name": name, "user": {"token": kubectl(&["create", "token", name, "-n", namespace], "").trim()}});
    let context =
        |name| json!({"name": name, "context": {"cluster": cluster, "user": name, "namespace": namespace}});
    config["users"] = accounts.iter().copied().map(user).collect();
    config["contexts"] = accounts.iter().copied().map(context).collect();
    config["current-context"] = accounts[0].into();
    config.to_string()
}

fn leftovers(status: &Value) -> String {
    objects_of(&format!("runyard/run={}", status["id"].as_str().unwrap()))
}

fn objects_of(selector: &str) -> String {
    objects_in(NAMESPACE, selector)
}

fn objects_in(namespace: &str, selector: &str) -> String {
    kubectl(
        &[
            "-n",
            namespace,
            "get",
            "jobs,pods,configmaps,secrets,services,serviceaccounts,roles,rolebindings",
            "-o",
            "name",
            "-l",
            selector,
        ],
        "",
    )
}

/// An image that has this build, and the option that sends only a small program to start it.
fn image_with_agent() -> [String; 2] {
    let script = repository().join("testbed/kubernetes.sh");
    let output = Command::new(script).args(["agent", RUNYARD]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let output = String::from_utf8(output.stdout).unwrap();
    let (image, starter) = output.trim().split_once('\n').unwrap();
    [image.to_owned(), format!("agent={starter}")]
}

/// With no claim, so files come to this machine. Sending each pod a debug build would be most of a test's CPU time.
pub fn by_default() -> Target {
    static KUBECONFIG: OnceLock<String> = OnceLock::new();
    static AGENT: OnceLock<[String; 2]> = OnceLock::new();
    require("RUNYARD_TEST_KUBECONFIG");
    let mut sandbox = Sandbox::new().patient();
    let path = sandbox.dir.with_file_name("kubeconfig");
    std::fs::write(&path, KUBECONFIG.get_or_init(kubeconfig)).unwrap();
    sandbox.set("KUBECONFIG", path.to_str().unwrap());
    let [image, agent] = AGENT.get_or_init(image_with_agent);
    let flags = ["-b", "kubernetes", "--image", image, "-o", agent].map(String::from).into();
    Target { sandbox, flags, separate_hosts: true, takes_snapshot: true, leftovers }
}

pub fn without_claim() -> Target {
    let mut target = by_default();
    target.flags.extend(["--output-dir", "none"].map(String::from));
    target
}

pub fn target() -> Target {
    let mut target = by_default();
    target.flags.extend(["-o".to_owned(), format!("output_claim={CLAIM}")]);
    target
}

/// As a user's runs are started, with the whole agent sent to each pod.
mod with_the_agent_sent {
    fn target() -> super::Target {
        super::with_image(super::target(), super::IMAGE)
    }

    super::suite!(
        target,
        ignore = "needs Kubernetes",
        ranks_meet_across_nodes,
        resume_keeps_the_output_and_the_code,
        a_cancelled_sweep_starts_no_more_points
    );
}

/// The image has no agent, so the whole of it is sent.
fn with_image(mut target: Target, image: &str) -> Target {
    target.flags.splice(3..6, [image.to_owned()]);
    target
}

fn detach(target: &Target, flags: &[&str], command: &[&str]) -> String {
    target.start(&[&["-d"], flags, command].concat()).finish().id()
}

pub fn pod(id: &str, index: u32) -> String {
    let selector = format!("runyard/run={id},batch.kubernetes.io/job-completion-index={index}");
    eventually("the pod", || {
        kubectl(&["get", "pods", "-o", "name", "-l", &selector], "")
            .trim()
            .strip_prefix("pod/")
            .map(String::from)
    })
}

/// Waits with no client of runyard's looking on.
pub fn wait_for_pod_log(id: &str, index: u32, text: &str) -> String {
    let pod = pod(id, index);
    eventually("the pod to start", || {
        (kubectl(&["get", "pod", &pod, "-o", "jsonpath={.status.phase}"], "") != "Pending").then_some(())
    });
    eventually(text, || Some(kubectl(&["logs", &pod], "")).filter(|log| log.contains(text)))
}

fn why(target: &Target, id: &str, text: &str) -> String {
    eventually(text, || {
        Some(target.sandbox.run(&["why", id]).expect(0).stdout).filter(|why| why.contains(text))
    })
}

#[track_caller]
fn expect_cause(target: &Target, kind: &str, text: &str) {
    let cause = &target.sandbox.status("last")["cause"];
    assert!(cause["kind"] == kind && cause["message"].as_str().unwrap().contains(text), "{cause}");
    target.expect_nothing_left();
}

#[test]
fn a_dry_run_needs_no_cluster() {
    let mut sandbox = Sandbox::new();
    sandbox.set("KUBECONFIG", "/nowhere");
    let run = ["run", "-b", "kubernetes", "--image", IMAGE];
    let manifests = sandbox.run(&[&run[..], &["--dry-run", "true"]].concat()).expect(0).stdout;
    assert!(manifests.contains("completionMode: Indexed"), "{manifests}");
    sandbox.run(&[&run[..], &["true"]].concat()).expect(125).says("no usable kubeconfig");
    assert!(sandbox.has_no_runs());

    std::fs::File::create(sandbox.dir.join("weights.bin")).unwrap().set_len(33 << 20).unwrap();
    sandbox.run(&[&run[..], &["true"]].concat()).expect(2).says("limit of 32").says("weights.bin");
}

#[test]
#[ignore = "needs Kubernetes"]
fn doctor_names_the_rights_that_are_lacking() {
    let Target { sandbox, .. } = target();
    assert!(sandbox.run(&["doctor", "kubernetes"]).expect(0).stdout.contains(NAMESPACE));
    let report = sandbox.run(&["doctor", "kubernetes", "-o", "context=stranger"]).expect(1).stdout;
    assert!(report.contains("create jobs") && report.contains("role.yaml"), "{report}");
}

#[test]
#[ignore = "needs Kubernetes"]
fn a_refusal_is_in_the_clusters_words_and_leaves_nothing() {
    let target = target();
    let name = format!("refused{}", std::process::id());
    target.sandbox.write("unique", &name);
    for (flag, value, code, words) in [
        ("--mount", "/data:/data", 125, "violates PodSecurity"),
        ("-o", "pod_patch={spec: {hostNetwrk: true}}", 125, "hostNetwrk"),
        ("-o", "service_account=nobody", 125, "nobody"),
        ("-o", "context=stranger", 125, "is forbidden"),
        ("-o", "output_claim=absent", 2, "no claim in the namespace"),
    ] {
        target.start(&["--name", &name, flag, value, "true"]).finish().expect(code).says(words);
        assert!(target.sandbox.has_no_runs());
    }
    eventually("the cluster to let go", || (!objects_of("runyard/run").contains(&name)).then_some(()));
}

#[test]
#[ignore = "needs Kubernetes"]
fn a_pod_has_what_was_asked_for_and_deleting_the_job_removes_all() {
    let target = with_image(without_claim(), IMAGE);
    target.sandbox.write("unique", &format!("{:?}", target.sandbox.dir));
    let flags = [
        &["--cpus", "0.2", "--memory", "512M", "--gpus", "1", "--restarts", "1", "-d"][..],
        &[
            "-o",
            "node_selector=kubernetes.io/hostname=node2",
            "-o",
            "claims=output:/data:ro",
            "-o",
            "interface=eth0",
        ],
        &[
            "-o",
            "tolerations=[{key: gpu, operator: Exists}]",
            "-o",
            "volumes=[{mountPath: /scratch, emptyDir: {}}]",
        ],
        &["-o", "pod_patch={spec: {containers: [{name: main, env: [{name: PATCHED, value: so}]}]}}"],
    ];
    let script = r#"touch ~/a /scratch/a; test -d /data -a ! -w /data && echo $USER $PATCHED $(stat -fc %T /dev/shm) >$RUNYARD_OUTPUT_DIR/facts
        echo ready; exec sleep 1000"#;
    let started = target.start(&[&flags.concat()[..], &["sh", "-c", script]].concat()).finish();
    let id = started.says("end with their pods").says("entry point is not run").id();
    assert!(wait_for_pod_log(&id, 0, "ready").contains(" [0] ready\n"));
    target.sandbox.run(&["cp", &format!("{id}:facts"), "."]).expect(0);
    assert_eq!(target.sandbox.read("facts"), "runyard so tmpfs\n");

    let pod: Value = serde_json::from_str(&kubectl(&["get", "pod", &pod(&id, 0), "-o", "json"], "")).unwrap();
    assert_eq!(pod["spec"]["nodeName"], "node2");
    assert!(pod.to_string().contains(r#""claimName":"output","readOnly":true"#), "{pod}");
    let limits = &pod["spec"]["containers"][0]["resources"]["limits"];
    assert_eq!((&limits["cpu"], &limits["nvidia.com/gpu"]), (&json!("200m"), &json!("1")));
    let pod = pod.to_string();
    let bundle = |kind| pod[pod.find(kind).unwrap()..].split('-').take(3).collect::<Vec<_>>().join("-");

    kubectl(&["delete", "job", &id], "");
    target.sandbox.run(&["wait", &id]).expect(130);
    let pieces = |kind| objects_of(&format!("runyard/bundle={}", bundle(kind)));
    eventually("the code to go", || pieces("runyard-code-").is_empty().then_some(()));
    assert!(pieces("runyard-agent-").contains("job.batch/"), "the agent stays, until its Job expires");
    target.sandbox.run(&["cp", &format!("{id}:facts"), "."]).expect(2).says("output_claim");
}

/// An object outside the namespace, which is deleted with this.
struct ClusterObject(String);

impl ClusterObject {
    fn create(object: &Value) -> Self {
        Self(kubectl(&["create", "-o", "name", "-f", "-"], &object.to_string()).trim().to_owned())
    }
}

impl Drop for ClusterObject {
    fn drop(&mut self) {
        kubectl(&["delete", "--wait=false", &self.0], "");
    }
}

fn pod_field(id: &str, path: &str) -> String {
    kubectl(&["get", "pod", &pod(id, 0), "-o", &format!("jsonpath={{{path}}}")], "")
}

#[test]
#[ignore = "needs Kubernetes"]
fn a_toleration_opens_a_tainted_node() {
    let target = without_claim();
    // A node with no kubelet, since a taint on a real one would keep other tests' pods off it.
    let name = format!("tainted{}", std::process::id());
    let room = json!({"cpu": "8", "memory": "8Gi", "pods": "8"});
    let _node = ClusterObject::create(&json!({
        "apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": {"pool": name, "kubernetes.io/arch": ARCHITECTURE}},
        "spec": {"taints": [{"key": "reserved", "value": "speech", "effect": "NoSchedule"}]},
        "status": {"capacity": room, "allocatable": room},
    }));
    let start = |team: &str| {
        let absent = ["not-ready", "unreachable"]
            .map(|key| format!("{{key: node.kubernetes.io/{key}, operator: Exists}}"))
            .join(", ");
        let tolerations = format!("tolerations=[{{key: reserved, value: {team}}}, {absent}]");
        detach(&target, &["-o", &format!("node_selector=pool={name}"), "-o", &tolerations], &["true"])
    };
    let (refused, admitted) = (start("vision"), start("speech"));
    why(&target, &refused, "untolerated taint");
    eventually("the pod to be placed", || (pod_field(&admitted, ".spec.nodeName") == name).then_some(()));
    assert_eq!(pod_field(&refused, ".spec.nodeName"), "");
    kubectl(&["delete", "pod", "--force", &pod(&admitted, 0)], "");
}

#[test]
#[ignore = "needs Kubernetes"]
fn a_priority_class_gives_the_pods_its_priority() {
    let target = without_claim();
    let name = format!("pressing{}", std::process::id());
    let option = format!("priority_class={name}");
    target.start(&["-o", &option, "true"]).finish().expect(125).says("no PriorityClass");
    let _class = ClusterObject::create(&json!({
        "apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": name},
        "value": 1234, "preemptionPolicy": "Never",
    }));
    let id = detach(&target, &["-o", &option], &WAIT);
    wait_for_pod_log(&id, 0, "ready");
    assert_eq!(pod_field(&id, ".spec.priority"), "1234");
}

#[test]
#[ignore = "needs Kubernetes"]
fn a_pull_secret_opens_a_private_registry() {
    let target = without_claim();
    target.sandbox.write("go", "");
    let mut on_node = target.sandbox.program(&repository().join("testbed/kubernetes.sh").to_string_lossy());
    // The script execs nsenter, whose child would outlive it.
    let python = [
        "exec",
        "node1",
        "setpriv",
        "--pdeathsig",
        "KILL",
        "python3",
        "-c",
        include_str!("image_registry.py"),
        "0",
    ];
    let server = Running::start(on_node.args(python));
    let registry = server.wait_for("\n", 1).trim().replace("port ", "127.0.0.1:");
    let mut target = with_image(target, &format!("{registry}/{ARCHITECTURE}"));
    let helper = format!("helper_image={IMAGE}");
    target
        .flags
        .extend(["-o", "node_selector=kubernetes.io/hostname=node1", "-o", &helper].map(String::from));

    let id = detach(&target, &[], &["/noise"]);
    why(&target, &id, "401 Unauthorized");
    target.sandbox.run(&["cancel", &id]).expect(0);

    let secret = format!("login{}", std::process::id());
    let login = ["--docker-server", &registry, "--docker-username=ada", "--docker-password=pw"];
    kubectl(&[&["create", "secret", "docker-registry", &secret], &login[..]].concat(), "");
    let finished = target.start(&["-o", &format!("pull_secrets={secret}"), "/noise"]).finish();
    kubectl(&["delete", "secret", &secret], "");
    // The agent has started, and found the image's only file.
    finished.expect(126).says("`/noise` is not executable");
}

#[test]
#[ignore = "needs Kubernetes"]
fn a_sweep_goes_on_with_no_client_and_after_its_throttle_is_evicted() {
    let target = target();
    let name = format!("gated{}", std::process::id());
    let script = r#"until test -e "$RUNYARD_OUTPUT_DIR/../$0"; do sleep 0.2; done; echo '{"x": {x}}' >>"$RUNYARD_METRICS""#;
    let flags = ["-d", "--json", "--name", &name, "--max-parallel", "1", "--grid", "x=1,2,3"];
    let status = target.sweep(&[&flags[..], &["sh", "-c", script, &name]].concat()).finish().expect(0).json();
    let (id, first) = (status["id"].as_str().unwrap(), status["points"][0]["id"].as_str().unwrap());
    let (ours, throttle) = (format!("runyard/sweep={id}"), format!("runyard/sweep={id},runyard/part=gate"));
    let running = |selector: &str| {
        let pods = ["get", "pods", "-o", "name", "--field-selector=status.phase=Running", "-l", selector];
        eventually("a pod", || Some(kubectl(&pods, "").trim().to_owned()).filter(|pod| !pod.is_empty()))
    };
    kubectl(&["delete", &running(&throttle)], "");
    kubectl(
        &[
            "exec",
            &running(&format!("runyard/run={first}")),
            "--",
            "touch",
            &format!("/runyard/output/{name}"),
        ],
        "",
    );

    eventually("the throttle to go", || objects_of(&throttle).is_empty().then_some(()));
    kubectl(&["wait", "--for=condition=Complete", "--timeout=200s", "jobs", "-l", &ours], "");
    let status = target.sandbox.status(id);
    assert_eq!((column(&status, "/metrics/x"), most_at_once(&status)), (json!([1, 2, 3]), 1));
}

#[test]
#[ignore = "needs Kubernetes"]
fn an_image_with_no_shell_or_libc_runs_with_a_helper_image() {
    let target = target();
    let target = with_image(target, "localhost/runyard-pause:test");
    target.start(&["/catatonit", "--version"]).finish().expect(125);
    expect_cause(&target, "start", "helper_image");
    let helper = format!("helper_image={IMAGE}");
    let finished =
        target.start(&["-o", &helper, "--in-place", "./catatonit", "--version"]).finish().expect(0);
    assert!(finished.stdout.contains("catatonit"), "{}", finished.stdout);
}

#[test]
#[ignore = "needs Kubernetes"]
fn an_image_with_no_gzip_takes_the_agent_uncompressed() {
    let mut target = with_image(target(), IMAGE);
    let hide_gzip = "pod_patch={spec: {volumes: [{name: empty, configMap: {name: kube-root-ca.crt}}], \
        containers: [{name: main, volumeMounts: [{name: empty, subPath: ca.crt, mountPath: /bin/gzip}]}]}}";
    target.flags.extend(["-o", hide_gzip].map(String::from));
    target.start(&["true"]).finish().expect(125).says("gzip");
    expect_cause(&target, "start", "compress=false");
    assert_eq!(target.start(&["-o", "compress=false", "echo", "hi"]).finish().expect(0).stdout, "hi\n");
}

#[test]
#[ignore = "needs Kubernetes"]
fn a_pending_run_says_why_and_can_be_cancelled() {
    let target = target();
    for (flag, value, reason) in
        [("--gpus", "64", "Insufficient nvidia.com/gpu"), ("-o", "queue=team", "waits in the queue team")]
    {
        let id = detach(&target, &[flag, value], &["true"]);
        why(&target, &id, reason);
        assert_eq!(target.sandbox.status(&id)["state"], "pending");
        target.sandbox.run(&["cancel", &id]).expect(0);
        assert_eq!(target.sandbox.status(&id)["state"], "cancelled");
        target.expect_nothing_left();
    }
}

#[test]
#[ignore = "needs Kubernetes"]
fn a_half_scheduled_gang_gives_up_its_nodes() {
    let target = target();
    target
        .sandbox
        .write("job.yaml", "roles: {small: {command: [ls]}, big: {command: [ls], resources: {gpus: 64}}}");
    target.start(&["-o", "gather_timeout=3s", "-f", "job.yaml"]).finish().expect(125).says("node 1");
    expect_cause(&target, "start", "role1-0 cannot start: Unschedulable");
}

#[test]
#[ignore = "needs Kubernetes"]
fn an_image_that_cannot_be_pulled_is_the_reason_and_then_the_cause() {
    let target = target();
    let target = with_image(target, "localhost/absent:test");
    let id = detach(&target, &[], &["true"]);
    why(&target, &id, "ImagePull");
    assert_eq!(target.sandbox.status(&id)["state"], "pending");
    target.start(&["-o", "gather_timeout=2s", "true"]).finish().expect(125);
    expect_cause(&target, "start", "ImagePull");
}

#[test]
#[ignore = "needs Kubernetes"]
fn running_out_of_memory_is_the_cause() {
    let target = target();
    target.start(&["--memory", "200M", "python3", "-c", "b'x' * 2**30"]).finish().expect(137);
    expect_cause(&target, "oom", "memory");
}

#[test]
#[ignore = "needs Kubernetes"]
fn resource_use_needs_no_claim() {
    without_claim().resource_use_reaches_top_and_the_report();
}

#[test]
#[ignore = "needs Kubernetes"]
fn a_rotated_log_comes_from_the_claim_or_is_marked_as_missing() {
    // The kubelet rotates a log of more than 10 MiB.
    let flood = "import time\nfor n in range(1200): print(n, 'x' * 10000)\nwhile True: print('tick'); time.sleep(0.5)";
    let (kept, lost) = (target(), without_claim());
    let [kept, lost] = [kept, lost].map(|target| (detach(&target, &[], &["python3", "-uc", flood]), target));
    for (id, _) in [&kept, &lost] {
        wait_for_pod_log(id, 0, "tick");
        let pod = pod(id, 0);
        let first_line = || kubectl(&["logs", &pod, "--limit-bytes=100"], "");
        eventually("a rotation", || {
            Some(first_line()).filter(|line| !line.is_empty() && !line.starts_with("1 "))
        });
    }
    let logs = kept.1.sandbox.run(&["logs", &kept.0]).expect(0);
    let numbers = logs.stdout.lines().filter_map(|line| line.split_once(' ')?.0.parse::<u32>().ok());
    assert!(numbers.eq(0..1200) && logs.stderr.is_empty(), "{}", logs.stderr);
    lost.1.sandbox.run(&["logs", &lost.0]).expect(0).says("the cluster has rotated its log");
}

#[test]
#[ignore = "needs Kubernetes"]
fn an_unwatched_run_expires_and_its_files_outlive_it() {
    let target = target();
    let script = r#"cd "$RUNYARD_OUTPUT_DIR"; mkdir -p 'a b/c'; head -c 3000000 /dev/urandom >'a b/c/model'; ln -s 'a b' latest
        sha256sum <'a b/c/model'"#;
    let id = detach(&target, &["-o", "keep=1s"], &["sh", "-c", script]);
    eventually("the run to expire", || {
        (leftovers(&json!({"id": id})) == format!("configmap/{id}-end\n")).then_some(())
    });
    target.sandbox.run(&["wait", &id]).expect(0);
    target.expect_nothing_left();

    target.sandbox.run(&["cp", &format!("{id}:latest"), "copy"]).expect(0);
    let sum = target.sandbox.shell("sha256sum <copy/c/model").finish().expect(0).stdout;
    assert_eq!(target.sandbox.run(&["logs", &id]).expect(0).stdout, sum);
    target.sandbox.run(&["cp", &format!("{id}:latset"), "."]).expect(2).says("did you mean `latest`?");
}

/// Puts a relay between the sandbox and the API server, and returns the connections that it has taken.
fn relay(sandbox: &Sandbox) -> Arc<Mutex<Vec<TcpStream>>> {
    let mut config: Value = serde_json::from_str(&sandbox.read("../kubeconfig")).unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let own = format!("https://{}", listener.local_addr().unwrap());
    let server = std::mem::replace(&mut config["clusters"][0]["cluster"]["server"], own.into());
    sandbox.write("../kubeconfig", &config.to_string());
    let connections = Arc::new(Mutex::new(Vec::new()));
    let taken = connections.clone();
    std::thread::spawn(move || {
        for near in listener.incoming().flatten() {
            let far = TcpStream::connect(server.as_str().unwrap().trim_start_matches("https://")).unwrap();
            for (from, to) in [(&near, &far), (&far, &near)] {
                let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                std::thread::spawn(move || {
                    let _ = std::io::copy(&mut from, &mut to);
                    to.shutdown(Shutdown::Both)
                });
            }
            taken.lock().unwrap().push(near);
        }
    });
    connections
}

#[test]
#[ignore = "needs Kubernetes"]
fn cut_connections_repeat_and_lose_no_line() {
    let target = without_claim();
    let connections = relay(&target.sandbox);
    let count = "import itertools, time\nfor n in itertools.count(): print(n, 'line'); time.sleep(0.02)";
    let running = target.start(&["python3", "-uc", count]);
    let mut seen = 0;
    for _ in 0..3 {
        seen = running.wait_for("line", seen + 50).lines().count();
        connections
            .lock()
            .unwrap()
            .drain(..)
            .for_each(|connection| drop(connection.shutdown(Shutdown::Both)));
    }
    running.wait_for("line", seen + 50);
    target.sandbox.run(&["cancel", "last"]).expect(0);
    let output = running.finish().expect(130).stdout;
    let numbers: Vec<usize> =
        output.lines().map(|line| line.split(' ').next().unwrap().parse().unwrap()).collect();
    assert_eq!(numbers, Vec::from_iter(0..numbers.len()));
}

#[test]
#[ignore = "needs Kubernetes"]
fn a_pod_has_a_dns_name_and_can_itself_be_a_client() {
    let target = without_claim();
    let script = r#"until getent hosts "$RUNYARD_RUN_ID" >/dev/null; do sleep 0.2; done
        bin=/runyard/.runyard-bin; test -e $bin/ld.so && loader="$bin/ld.so --library-path $bin"
        $loader $bin/runyard doctor kubernetes"#;
    let report = target.start(&["-o", "service_account=user", "sh", "-c", script]).finish().expect(0).stdout;
    assert!(report.contains(&format!("from within, namespace {NAMESPACE}")), "{report}");
}

#[test]
#[ignore = "needs Kubernetes"]
fn a_run_is_found_with_no_handle_and_another_current_context() {
    let target = without_claim();
    let id = detach(&target, &["--gpus", "64"], &["true"]);
    let edit = |path: std::path::PathBuf, pointer: &str, value: Value| {
        let mut json: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
        *json.pointer_mut(pointer).unwrap() = value;
        std::fs::write(path, json.to_string()).unwrap();
    };
    edit(target.sandbox.home.join("runs").join(&id).join("run.json"), "/launch/handle", Value::Null);
    edit(target.sandbox.dir.with_file_name("kubeconfig"), "/current-context", "stranger".into());
    target.sandbox.run(&["cancel", &id]).expect(0);
    target.expect_nothing_left();
}

#[test]
#[ignore = "needs Kubernetes"]
fn a_follower_whose_token_is_refused_takes_up_a_new_one() {
    let mut target = without_claim();
    let id = detach(&target, &[], &WAIT);
    let (path, expired) =
        (target.sandbox.dir.with_file_name("kubeconfig"), target.sandbox.dir.with_file_name("expired"));
    let valid = std::fs::read_to_string(&path).unwrap();
    std::fs::write(&expired, valid.replace("eyJ", "old")).unwrap();
    // kubectl passes over a file that is missing.
    target.sandbox.set("KUBECONFIG", &format!("/nowhere:{}", expired.display()));
    let waiting = target.sandbox.start(&["-v", "wait", &id]);
    waiting.wait_for("status=401", 1);
    std::fs::write(&expired, valid).unwrap();
    waiting.wait_for("status=200", 1);
    target.sandbox.run(&["cancel", "--force", &id]).expect(0);
    waiting.finish().expect(130);
}
