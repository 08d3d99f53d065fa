//! As at a site: a user with only the built-in `edit` role, in a namespace with a LimitRange and a ResourceQuota.

use std::sync::OnceLock;

use serde_json::Value;

use super::{CLAIM, by_default, detach, kubeconfig_of, kubectl, objects_in, why};
use crate::conformance::{Target, suite};
use crate::harness::{eventually, repository};

const NAMESPACE: &str = "runyard-limited";

/// What runyard's own containers ask for is below the LimitRange's minimum, and above its ratio.
fn kubeconfig() -> String {
    let objects = format!(
        r#"---
{{apiVersion: v1, kind: Namespace, metadata: {{name: {NAMESPACE}, labels: {{pod-security.kubernetes.io/enforce: restricted}}}}}}
---
{{apiVersion: v1, kind: LimitRange, metadata: {{name: sizes}}, spec: {{limits: [{{type: Container,
  min: {{cpu: 20m, memory: 100Mi}}, max: {{cpu: "4", memory: 8Gi}}, maxLimitRequestRatio: {{cpu: "40"}},
  defaultRequest: {{cpu: 50m, memory: 128Mi}}, default: {{cpu: "2", memory: 1Gi}}}}]}}}}
---
{{apiVersion: v1, kind: ResourceQuota, metadata: {{name: team}}, spec: {{hard: {{requests.cpu: "3", limits.memory: 64Gi, pods: "60",
  requests.nvidia.com/gpu: "1", configmaps: "1000", secrets: "1000", services: "200", count/jobs.batch: "200"}}}}}}
---
{{apiVersion: v1, kind: ServiceAccount, metadata: {{name: editor}}}}
---
{{apiVersion: rbac.authorization.k8s.io/v1, kind: RoleBinding, metadata: {{name: editor}},
  roleRef: {{apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: edit}}, subjects: [{{kind: ServiceAccount, name: editor}}]}}
---
{{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {{name: {CLAIM}}},
  spec: {{accessModes: [ReadWriteMany], resources: {{requests: {{storage: 1Gi}}}}}}}}
---
"#
    );
    let account = std::fs::read_to_string(repository().join("deploy/kubernetes/account.yaml")).unwrap();
    kubectl(
        &["-n", NAMESPACE, "apply", "--server-side", "--force-conflicts", "-f", "-"],
        &(objects + &account),
    );
    kubeconfig_of(NAMESPACE, &["editor"])
}

fn leftovers(status: &Value) -> String {
    objects_in(NAMESPACE, &format!("runyard/run={}", status["id"].as_str().unwrap()))
}

fn without_claim() -> Target {
    static KUBECONFIG: OnceLock<String> = OnceLock::new();
    let mut target = Target { leftovers, ..by_default() };
    target.sandbox.write("../kubeconfig", KUBECONFIG.get_or_init(kubeconfig));
    target.flags.extend(["-o", "service_account=runyard"].map(String::from));
    target
}

fn target() -> Target {
    let mut target = without_claim();
    target.flags.extend(["-o".to_owned(), format!("output_claim={CLAIM}")]);
    target
}

suite!(target, ignore = "needs Kubernetes");

#[test]
#[ignore = "needs Kubernetes"]
fn a_pod_that_can_never_fit_is_refused_and_the_sidecar_fits() {
    let target = without_claim();
    for (flags, words) in [
        (["--cpus", "5"], "maximum cpu usage per Container is 4"),
        (["--memory", "50M"], "minimum memory usage per Container is 100Mi"),
        (["-j2x1", "--gpus=1"], "need requests.nvidia.com/gpu=2 in all, and the whole quota `team` is 1"),
    ] {
        target.start(&[&flags[..], &["true"]].concat()).finish().expect(125).says(words);
        assert!(target.sandbox.has_no_runs());
    }
    let filling = ["--output-dir=none", "--cpus=3", "--max-parallel=1", "--grid", "x=1,2", "echo", "{x}"];
    target.sweep(&filling).finish().expect(125).says("and the sweep's throttle need requests.cpu=3.025");
    target.start(&["--cpus=0.3", "--memory=300M", "touch", "made"]).finish().expect(0);
    target.sandbox.run(&["cp", "last:made", "."]).expect(0);
}

#[test]
#[ignore = "needs Kubernetes"]
fn a_run_waits_while_the_quota_is_full() {
    let target = target();
    let first = detach(&target, &["--gpus=1"], &super::WAIT);
    target.sandbox.wait_for_log(&first, "ready", 1);
    let second = detach(&target, &["--gpus=1"], &["true"]);
    why(&target, &second, "exceeded quota: team");
    target.sandbox.run(&["cancel", &first]).expect(0);
    target.sandbox.run(&["wait", &second]).expect(0);
}

/// There is no Kueue here, so the first point's Job stays in its queue until it is cancelled.
#[test]
#[ignore = "needs Kubernetes"]
fn a_point_joins_its_kueue_queue_in_its_turn() {
    let target = target();
    let flags = ["-d", "--json", "-o", "queue=team", "--max-parallel=1", "--grid", "x=1,2", "echo", "{x}"];
    let sweep = target.sweep(&flags).finish().expect(0).json();
    let [first, second] = [0, 1].map(|point| sweep["points"][point]["id"].as_str().unwrap());
    let path = r"jsonpath={.spec.suspend} {.metadata.labels.kueue\.x-k8s\.io/queue-name}";
    let place = |job| kubectl(&["-n", NAMESPACE, "get", "job", job, "-o", path], "");
    assert_eq!([first, second].map(place), ["true team", "true runyard-waits-for-its-turn"]);
    target.sandbox.run(&["cancel", first]).expect(0);
    eventually("the second point's turn", || (place(second) == "true team").then_some(()));
}
