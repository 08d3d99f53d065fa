use std::path::Path;

use runyard_backend::Quiet;
use runyard_backend::staging::Binary;
use runyard_core::plan::Placement;
use runyard_core::yaml::Source;
use runyard_core::{Job, Plan};
use runyard_record::{Launch, Record};

use super::*;

/// `job` is a job file with no image, and `options` a YAML mapping.
fn render(job: &str, options: &str) -> Result<Manifests> {
    let job: Job = Source::new("job", format!("image: trainer\noutput_dir: none\n{job}")).parse()?;
    let mut plan = Plan::new(&job, "train-abc123", Placement::new(Path::new("."), Path::new("/out"))?)?;
    plan.options = runyard_backend::options::resolve(
        "kubernetes",
        &KubernetesOptions::specs(),
        &Source::new("options", options).parse()?,
    )?;
    let (record, launch) = (Record::at("/nowhere"), Launch::new(2, "host".into()));
    let binary = Binary::in_place("runyard".into());
    Manifests::with_bundles(
        &Request::new(&plan, &record, &launch, &binary, &Default::default(), &Quiet),
        Vec::new(),
    )
}

fn pod(options: &str) -> Value {
    render("command: [train.py]", options).unwrap().jobs[0]["spec"]["template"].take()
}

#[test]
fn each_role_is_a_job_with_its_own_resources_and_node_numbers() {
    let job = "roles: {a: {command: [a], nodes: 3}, b: {command: [b], resources: {cpus: 1.5, gpus: 2, memory: 1GiB}}}";
    let jobs = render(job, "{gpu_resource: amd.com/gpu, queue: team}").unwrap().jobs;
    let names: Vec<&Value> = jobs.iter().map(|job| &job["metadata"]["name"]).collect();
    assert_eq!(names, ["train-abc123-r2", "train-abc123-r2-role1"]);
    assert_eq!(jobs[0]["spec"]["completions"], 3);
    assert_eq!(jobs[1]["metadata"]["labels"]["kueue.x-k8s.io/queue-name"], "team");
    let container = &jobs[1]["spec"]["template"]["spec"]["containers"][0];
    let amounts = json!({"cpu": "1500m", "memory": "1073741824", "amd.com/gpu": "2"});
    assert_eq!(container["resources"], json!({"requests": amounts, "limits": amounts}));
    assert!(container["command"].as_array().unwrap().contains(&"--node=3".into()));
}

#[test]
fn options_reach_the_pod() {
    let pod = pod(
        "{service_account: ml, priority_class: high, pull_secrets: [a], pull_policy: missing, user: '7:8'}",
    );
    let spec = &pod["spec"];
    assert_eq!((&spec["serviceAccountName"], &spec["priorityClassName"]), (&json!("ml"), &json!("high")));
    assert_eq!(spec["imagePullSecrets"], json!([{"name": "a"}]));
    assert_eq!(spec["containers"][0]["imagePullPolicy"], "IfNotPresent");
    assert_eq!(spec["securityContext"]["runAsGroup"], 8);
    assert_eq!(pod["metadata"]["labels"]["sidecar.istio.io/inject"], "false");
    assert_eq!(pod["metadata"]["annotations"]["cluster-autoscaler.kubernetes.io/safe-to-evict"], "false");
}

#[test]
fn the_images_own_user_keeps_its_home() {
    let spec = pod("{user: image}")["spec"].take();
    assert_eq!(spec["securityContext"], json!({"seccompProfile": {"type": "RuntimeDefault"}}));
    assert!(!spec["containers"][0]["env"].to_string().contains("HOME"));
}

#[test]
fn a_patch_merges_by_name_and_null_removes() {
    let patch = "{metadata: {labels: {sidecar.istio.io/inject: null}}, \
                 spec: {containers: [{name: main, resources: {limits: {rdma/hca: 1}}}, {name: side, image: b}]}}";
    let pod = pod(&format!("{{pod_patch: {patch}}}"));
    assert!(pod["metadata"]["labels"].get("sidecar.istio.io/inject").is_none());
    let containers = &pod["spec"]["containers"];
    assert_eq!((&containers[0]["image"], &containers[1]["image"]), (&json!("trainer"), &json!("b")));
    assert_eq!(containers[0]["resources"]["limits"], json!({"rdma/hca": 1}));
}

#[test]
fn a_claim_that_is_mounted_twice_is_one_volume() {
    let spec = pod("{output_claim: data, claims: ['data:/data:ro']}")["spec"].to_string();
    assert_eq!((spec.matches("claimName").count(), spec.matches("runyard-output").count()), (1, 3));
}

#[test]
fn a_volume_that_is_only_read_has_a_source_that_is_read_only() {
    let volumes = "[{mountPath: /models, readOnly: true, csi: {driver: d}}]";
    let claims = "['data:/data:ro', 'cache:/cache', 'runs:/runs:ro']";
    let pod = pod(&format!("{{output_claim: runs, claims: {claims}, volumes: {volumes}}}"));
    let read_only = |volume: &Value| {
        let source = volume.get("persistentVolumeClaim").or(volume.get("csi"))?;
        Some(source["readOnly"] == true)
    };
    let sources = Vec::from_iter(pod["spec"]["volumes"].as_array().unwrap().iter().filter_map(read_only));
    assert_eq!(sources, [false, true, false, true], "runs, data, cache and models");
}

#[test]
fn the_files_of_another_writable_claim_are_given_to_a_group_only_if_a_patch_says_so() {
    let group = |options: &str| {
        pod(&format!("{{output_claim: runs, {options}}}"))["spec"]["securityContext"]["fsGroup"].take()
    };
    assert_eq!(group("claims: ['data:/data:ro', 'runs:/runs']"), 1000);
    assert_eq!(group("claims: ['data:/data']"), Value::Null);
    assert_eq!(group("claims: ['data:/data'], pod_patch: {spec: {securityContext: {fsGroup: 7}}}"), 7);
}

#[test]
fn the_default_account_is_given_nothing_though_it_is_named() {
    for options in ["{}", "{service_account: default}", "{pod_patch: {spec: {serviceAccount: default}}}"] {
        let Manifests { jobs, access, .. } = render("command: [a]", options).unwrap();
        assert_eq!(jobs[0]["spec"]["template"]["spec"]["serviceAccountName"], "train-abc123-r2");
        assert_eq!(
            access.binding["subjects"],
            json!([{"kind": "ServiceAccount", "name": "train-abc123-r2"}])
        );
        assert!(access.account.is_some());
    }
}

#[test]
fn a_roles_own_patch_comes_first_and_its_account_gets_the_rights() {
    let roles = "{b: {container: node, job_metadata: {labels: {team: x, runyard/run: y}}, \
                 pod_patch: {spec: {serviceAccountName: own, schedulerName: first}}}}";
    let options = format!("{{roles: {roles}, pod_patch: {{spec: {{schedulerName: last}}}}}}");
    let Manifests { jobs, access, .. } =
        render("roles: {a: {command: [a]}, b: {command: [b]}}", &options).unwrap();
    let (labels, spec) = (&jobs[1]["metadata"]["labels"], &jobs[1]["spec"]["template"]["spec"]);
    assert_eq!((&labels["team"], &labels["runyard/run"]), (&json!("x"), &json!("train-abc123")));
    assert_eq!((&spec["containers"][0]["name"], &spec["schedulerName"]), (&json!("node"), &json!("last")));
    assert_eq!(
        access.binding["subjects"],
        json!(["own", "train-abc123-r2"].map(|name| json!({"kind": "ServiceAccount", "name": name})))
    );
}

#[test]
fn a_pod_group_counts_every_roles_pods() {
    let job = "roles: {a: {command: [a], nodes: '3:5', resources: {gpus: 2, cpus: 1}}, b: {command: [b], resources: {cpus: 0.5}}}";
    let Manifests { supports, jobs, .. } =
        render(job, "{pod_group: {volcano: {queue: q}}, priority_class: high}").unwrap();
    let amounts = json!({"cpu": "3500m", "nvidia.com/gpu": "6"});
    assert_eq!(
        supports.last().unwrap()["spec"],
        json!({"minMember": 4, "minResources": amounts, "queue": "q", "priorityClassName": "high"})
    );
    assert!(jobs.iter().all(|job| job["spec"]["template"]["spec"]["schedulerName"] == "volcano"));
    assert_eq!(
        pod("{pod_group: coscheduling}")["metadata"]["labels"]["scheduling.x-k8s.io/pod-group"],
        "train-abc123-r2"
    );
}

#[test]
fn wrong_options_say_what_to_write() {
    for (options, words) in [
        ("{user: root}", "UID:GID"),
        ("{roles: {defualt: {}}}", "did you mean `default`?"),
        ("{roles: {default: {patch: {}}}}", "unknown field `patch`"),
        ("{pod_group: yunikorn}", "coscheduling or volcano"),
        ("{new_claims: [{metadata: 3}]}", "no name"),
        ("{claims: [data]}", "NAME:/PATH"),
        ("{claims: ['data:/runyard']}", "another path"),
        ("{volumes: [{emptyDir: {}}]}", "no mountPath"),
        ("{tolerations: [gpu]}", "operator: Exists"),
        ("{pod_patch: {hostNetwork: true}}", "`metadata` or `spec`"),
        ("{pod_patch: {spec: {containers: 3}}}", "`metadata` or `spec`"),
        ("{node_selector: {kubernetes.io/arch: s390x}}", "-o agent=PATH"),
    ] {
        let error = render("command: [a]", options).err().unwrap().to_string();
        assert!(error.contains(words), "{options}: {error}");
    }
}
