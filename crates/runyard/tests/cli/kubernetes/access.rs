//! Who may see and change a run on Kubernetes, and which cluster a command takes for the run's.

use std::os::unix::fs::{MetadataExt, PermissionsExt};

use serde_json::{Value, json};

use super::{ClusterObject, IMAGE, kubectl, pod, wait_for_pod_log, without_claim};
use crate::harness::{Sandbox, eventually, repository};
use crate::kubeflow::Namespace;

#[test]
#[ignore = "needs Kubernetes"]
fn code_and_variables_are_only_in_secrets_and_the_run_has_its_own_account() {
    let namespace = Namespace::new("private");
    namespace.apply(std::fs::read_to_string(repository().join("deploy/kubernetes/role.yaml")).unwrap());
    namespace.kubectl(&["create", "serviceaccount", "user"]);
    namespace.kubectl(&[
        "create",
        "rolebinding",
        "user",
        "--role=runyard",
        &format!("--serviceaccount={}:user", namespace.name),
    ]);
    namespace.kubectl(&[
        "patch",
        "serviceaccount",
        "default",
        "-p",
        r#"{"imagePullSecrets": [{"name": "login"}]}"#,
    ]);
    let mut sandbox = Sandbox::new();
    let kubeconfig = namespace.kubeconfig_of("user", &sandbox);
    sandbox.set("KUBECONFIG", &kubeconfig);
    sandbox.write("key", "");
    sandbox.shell("chmod 600 key").finish().expect(0);
    let flags = ["-b", "kubernetes", "--image", IMAGE, "--output-dir", "none", "-e", "TOKEN=hunter2"];
    let variables =
        "[{name: PATCHED, value: hunter3$$}, {name: JOINED, value: hunter4$$(PATCHED)$(PATCHED)!$(}]";
    let patch = format!("pod_patch={{spec: {{containers: [{{name: main, env: {variables}}}]}}}}");
    let sweep = ["sweep", "-o", &patch, "-d", "--json", "--max-parallel", "1", "--grid", "x=1,2"];
    let script = ["sh", "-c", "echo {x} $TOKEN $JOINED $(stat -c %a key); exec sleep 1000"];
    let sweep = sandbox.run(&[&sweep[..], &flags, &script].concat()).expect(0).json();
    let id = sweep["points"][0]["id"].as_str().unwrap();
    sandbox.wait_for_log(id, "1 hunter2 hunter4$(PATCHED)hunter3$!$( 600", 1);

    let visible = namespace.get(&["jobs,pods,configmaps"]);
    assert!(!visible.to_string().contains("hunter"));
    let pieces =
        visible["items"].as_array().unwrap().iter().filter_map(|object| object["binaryData"].as_object());
    assert!(pieces.flat_map(|piece| piece.keys()).all(|key| key.starts_with("agent")));
    assert_eq!(
        namespace.kubectl(&["get", "secrets", "-o", "name", "-l", "runyard/bundle"]).lines().count(),
        1
    );
    let subjects = namespace.kubectl(&["get", "rolebindings", "-o", "jsonpath={..subjects[*].name}"]);
    assert!(
        subjects.contains(id) && subjects.contains("runyard-gate-") && !subjects.contains("default"),
        "{subjects}"
    );
    let spec = namespace.get(&["pods", "-l", &format!("runyard/run={id}")])["items"][0]["spec"].take();
    assert_eq!(
        (&spec["serviceAccountName"], &spec["imagePullSecrets"]),
        (&json!(id), &json!([{"name": "login"}]))
    );

    sandbox.run(&["cancel", "--force", sweep["id"].as_str().unwrap()]).expect(0);
    let left = || namespace.kubectl(&["get", "secrets,serviceaccounts", "-o", "name"]);
    eventually("the secrets to go", || {
        (left() == "serviceaccount/default\nserviceaccount/user\n").then_some(())
    });
}

#[test]
#[ignore = "needs Kubernetes"]
fn a_user_who_may_not_make_roles_names_an_account_that_was_prepared() {
    let namespace = Namespace::new("editor");
    namespace.kubectl(&["create", "serviceaccount", "editor"]);
    let editor = format!("--serviceaccount={}:editor", namespace.name);
    namespace.kubectl(&["create", "rolebinding", "editor", "--clusterrole=edit", &editor]);
    let mut sandbox = Sandbox::new();
    let kubeconfig = namespace.kubeconfig_of("editor", &sandbox);
    sandbox.set("KUBECONFIG", &kubeconfig);
    let run = |flags: &[&str]| {
        sandbox.run(&[&["run", "-b", "kubernetes", "--image", IMAGE], flags, &["touch", "made"]].concat())
    };
    assert!(sandbox.run(&["doctor", "kubernetes"]).expect(1).stdout.contains("account.yaml"));
    run(&[]).expect(125).says("account.yaml");
    run(&["-o", "service_account=editor"]).expect(0);
    namespace.kubectl(&["create", "serviceaccount", "powerless"]);
    run(&["-o", "service_account=powerless"]).expect(125).says("forbidden");

    namespace.apply(std::fs::read_to_string(repository().join("deploy/kubernetes/account.yaml")).unwrap());
    sandbox.run(&["doctor", "kubernetes", "-o", "service_account=runyard"]).expect(0);
    run(&["-o", "service_account=runyard"]).expect(0).says("relative paths");
}

/// The kubelet applies `fsGroup` to a `local` volume, as the output claim shows.
#[test]
#[ignore = "needs Kubernetes"]
fn a_claim_that_is_only_read_keeps_its_group_and_modes() {
    let namespace = Namespace::new("group");
    let mut sandbox = Sandbox::new();
    sandbox.set("KUBECONFIG", &namespace.kubeconfig);
    let folders = tempfile::tempdir().unwrap();
    let ownership = |claim: &str| {
        let file = folders.path().join(claim).join("file").metadata().unwrap();
        (file.gid(), file.permissions().mode())
    };
    let _volumes = ["data", "runs"].map(|claim| {
        let (name, folder) = (format!("{}-{claim}", namespace.name), folders.path().join(claim));
        std::fs::create_dir(&folder).unwrap();
        std::fs::write(folder.join("file"), "there\n").unwrap();
        let (size, modes) = (json!({"storage": "1Gi"}), ["ReadWriteOnce"]);
        let node = json!({"key": "kubernetes.io/hostname", "operator": "In", "values": ["node1"]});
        let volume = ClusterObject::create(&json!({
            "apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name},
            "spec": {
                "capacity": size, "accessModes": modes, "local": {"path": folder},
                "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [node]}]}},
            },
        }));
        namespace.apply(json!({
            "apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": claim},
            "spec": {"storageClassName": "", "volumeName": name, "accessModes": modes, "resources": {"requests": size}},
        }));
        volume
    });
    let before = ownership("data");
    let place = ["run", "-b", "kubernetes", "--image", IMAGE, "-o", &format!("namespace={}", namespace.name)];
    let job =
        ["-o", "user=4321", "-o", "output_claim=runs", "-o", "claims=data:/data:ro", "cat", "/data/file"];
    assert_eq!(sandbox.run(&[&place[..], &job].concat()).expect(0).stdout, "there\n");
    assert_eq!((ownership("runs").0, ownership("data")), (4321, before));
}

/// A record that says that its run is elsewhere stands in for a kubeconfig that leads elsewhere.
#[test]
#[ignore = "needs Kubernetes"]
fn a_run_on_another_cluster_is_not_closed() {
    let target = without_claim();
    let id = target.start(&["-d", "sh", "-c", "echo ready; exec sleep 1000"]).finish().id();
    wait_for_pod_log(&id, 0, "ready");
    let note = target.sandbox.home.join("runs").join(&id).join("kubernetes/address.json");
    let read = || serde_json::from_slice::<Value>(&std::fs::read(&note).unwrap()).unwrap();
    let true_address = read();
    let listed_with = |change: Value| {
        let mut address = true_address.clone();
        change.as_object().unwrap().iter().for_each(|(key, value)| address[key] = value.clone());
        std::fs::write(&note, address.to_string()).unwrap();
        let run = target.sandbox.run(&["list", "--json"]).expect(0).json()[0].take();
        assert!(run["exit_code"].is_null(), "{run}");
        run["reason"].as_str().unwrap_or_default().to_owned()
    };
    let moved = json!({"url": "https://127.0.0.1:1/", "authority": ""});
    assert_eq!(listed_with(json!({"server": moved})), "", "the same cluster at another URL");
    assert_eq!(listed_with(json!({"server": null, "landmark": null})), "", "an older runyard's record");
    assert_eq!(read(), true_address);

    // As on another cluster, nothing of the run is to be found.
    let pod = pod(&id, 0);
    kubectl(&["delete", "job", &id], "");
    kubectl(
        &["wait", "--for=delete", "--timeout=200s", &format!("pod/{pod}"), &format!("configmap/{id}")],
        "",
    );
    assert!(listed_with(json!({"server": moved, "landmark": "other"})).contains("leads to another"));
    assert!(listed_with(json!({"server": null, "landmark": null})).contains("does not say which cluster"));
    target.sandbox.run(&["cancel", "--force", &id]).expect(125).says("set KUBECONFIG as it was");
    target.sandbox.run(&["cancel", &id]).expect(125).says(&format!("runyard cancel --force {id}"));
    assert!(target.sandbox.status(&id)["exit_code"].is_null());
    target.sandbox.run(&["cancel", "--force", &id]).expect(0);
    assert_eq!(target.sandbox.status(&id)["state"], "cancelled");
}
