//! Manifests in, plans out.

use std::path::Path;

use runyard_compat::kubeflow::{KubeflowManifests, NodeKind, translate};
use runyard_core::job::{Command, Procs};
use runyard_core::plan::{Placement, RolePlan};
use runyard_core::yaml::Source;
use runyard_core::{Invalid, Job, Plan};
use serde_json::{Value, json};

const HEAD: &str = "apiVersion: trainer.kubeflow.org/v1alpha1";
const ANCESTOR: &str = "trainer.kubeflow.org/trainjob-ancestor-step";

/// `spec` is the inside of a YAML mapping.
fn train_job(runtime: &str, spec: &str) -> String {
    format!(
        "---\n{HEAD}\nkind: TrainJob\nmetadata: {{name: fit}}\nspec: {{runtimeRef: {{name: {runtime}}}, {spec}}}\n"
    )
}

fn torch(trainer: &str) -> String {
    train_job("torch-distributed", &format!("trainer: {{{trainer}}}"))
}

fn runtime(policy: &str, set: &str) -> String {
    format!(
        "---\n{HEAD}\nkind: ClusterTrainingRuntime\nmetadata: {{name: own}}\nspec: {{mlPolicy: {{{policy}}}, template: {{spec: {{{set}}}}}}}\n"
    )
}

/// A replicated job. `own`, `pod` and `container` are more keys for each level.
fn step(name: &str, own: &str, pod: &str, container: &str) -> String {
    let ancestor = if name == "node" { "trainer" } else { name };
    let container = format!("{{name: {name}, image: base, command: [{name}], {container}}}");
    let template = format!(
        "{{metadata: {{labels: {{{ANCESTOR}: {ancestor}}}}}, spec: {{template: {{spec: {{containers: [{container}], {pod}}}}}}}}}"
    );
    format!("{{name: {name}, template: {template}, {own}}}")
}

fn one_node(pod: &str, container: &str, spec: &str) -> String {
    runtime("", &format!("replicatedJobs: [{}]", step("node", "", pod, container))) + &train_job("own", spec)
}

struct Planned {
    plan: Plan,
    options: Value,
    warnings: String,
}

impl Planned {
    fn trainer(&self) -> &RolePlan {
        &self.plan.roles[0]
    }

    fn pod(&self, role: &str) -> &Value {
        &self.options["roles"][role]["pod_patch"]["spec"]
    }
}

fn with_flags(text: &str, target: NodeKind, flags: &str) -> Result<Planned, Invalid> {
    let manifests = KubeflowManifests::read(&[Source::new("job.yaml", text)])?;
    let wanted = manifests.train_job.runtime_ref()?;
    let runtime = manifests.runtime(&wanted).map_or_else(|| manifests.stock_runtime(&wanted), Ok)?;
    let flags: Job = Source::new("flags", flags).parse()?;
    let translation = translate(&manifests.train_job, &runtime, target, &flags)?;
    let plan = Plan::new(&translation.job, "fit-1", Placement::new(Path::new("."), Path::new("/out"))?)?;
    Ok(Planned {
        plan,
        options: json!(translation.job.options.get("kubernetes")),
        warnings: translation.warnings.join("\n"),
    })
}

#[track_caller]
fn planned(text: &str, target: NodeKind) -> Planned {
    with_flags(text, target, "{}").unwrap_or_else(|invalid| panic!("{invalid}"))
}

#[track_caller]
fn refused(text: &str, target: NodeKind, words: &str) {
    let error =
        with_flags(text, target, "{}").err().unwrap_or_else(|| panic!("it was taken:\n{text}")).to_string();
    // The excerpt would echo the input.
    let own_words: String = error.lines().filter(|line| !line.contains(" | ")).collect();
    assert!(own_words.contains(words), "{words:?} is not in:\n{error}");
}

#[test]
fn in_torchruns_place_each_worker_gets_its_own_local_rank() {
    let job = planned(&torch("command: [torchrun, train.py, 'out/${local_rank}']"), NodeKind::Pods);
    let command = job.trainer().command.to_string();
    assert!(command.contains("LOCAL_RANK") && !command.contains("local_rank"), "{command}");
}

#[test]
fn in_torchruns_place_python_exec_chooses_the_python() {
    for (command, value, expected) in [
        ("torchrun, a.py", "value: /opt/python", "/opt/python -u a.py"),
        ("torchrun, --run-path, /a.py", "value: /opt/python", "python3 -u /a.py"),
        ("torchrun, --no-python, ls", "value: /opt/python", "ls"),
        ("torchrun, a.py", "valueFrom: {configMapKeyRef: {name: a, key: b}}", "exec \"${PYTHON_EXEC"),
    ] {
        let text = torch(&format!("command: [{command}], env: [{{name: PYTHON_EXEC, {value}}}]"));
        let command = planned(&text, NodeKind::Pods).trainer().command.to_string();
        assert!(command.starts_with(expected), "{command}");
    }
}

#[test]
fn a_variable_cannot_come_from_a_label_that_only_jobset_sets() {
    let from = |label: &str| {
        let field = format!("{{fieldRef: {{fieldPath: \"metadata.labels['jobset.sigs.k8s.io/{label}']\"}}}}");
        one_node("", &format!("env: [{{name: A, valueFrom: {field}}}]"), "")
    };
    assert_eq!(planned(&from("jobset-name"), NodeKind::Pods).warnings, "");
    refused(&from("coordinator"), NodeKind::Pods, "only JobSet sets");
}

#[test]
fn workers_per_node_follow_trainers_rules() {
    for (runtime, trainer, procs) in [
        ("torch", "", 1),
        ("torch", "numProcPerNode: 3, resourcesPerNode: {limits: {nvidia.com/gpu: 8}}", 3),
        ("torch", "resourcesPerNode: {limits: {cpu: 16, amd.com/gpu: 4}}", 4),
        ("torch", "resourcesPerNode: {requests: {cpu: 2500m}, limits: {cpu: 8}}", 3),
        ("torch", "resourcesPerNode: {limits: {cpu: 100m, nvidia.com/gpu: 0}}", 1),
        ("deepspeed", "resourcesPerNode: {limits: {nvidia.com/gpu: 4}}", 4),
        ("deepspeed", "numProcPerNode: 1, resourcesPerNode: {limits: {nvidia.com/gpu: 4}}", 1),
        ("jax", "resourcesPerNode: {limits: {nvidia.com/gpu: 4}}", 1),
    ] {
        let text =
            train_job(&format!("{runtime}-distributed"), &format!("trainer: {{command: [a], {trainer}}}"));
        assert_eq!(planned(&text, NodeKind::Pods).trainer().procs, Procs::Count(procs), "{text}");
    }
}

#[test]
fn a_flags_gpus_are_of_the_manifests_kind() {
    let text = torch("command: [a], resourcesPerNode: {limits: {amd.com/gpu: 4}}");
    let job = with_flags(&text, NodeKind::Pods, "resources: {gpus: 2}").unwrap();
    assert_eq!((job.trainer().procs, &job.options["gpu_resource"]), (Procs::Count(2), &json!("amd.com/gpu")));
    assert_eq!(job.pod("node")["containers"][0]["resources"]["limits"], json!({}));
}

#[test]
fn mpis_launcher_and_nodes_become_one_role() {
    let nodes = step(
        "node",
        "",
        "nodeSelector: {pool: gpu}",
        "readinessProbe: {}, args: [sshd], resources: {limits: {nvidia.com/gpu: 2}}",
    );
    let launcher = step(
        "node",
        "dependsOn: [{name: node, status: Ready}]",
        "nodeSelector: {pool: cpu}",
        "env: [{name: A, value: b}]",
    );
    let (nodes, launcher) =
        (nodes.replace(": trainer", ": none"), launcher.replacen("name: node", "name: launcher", 1));
    let set = format!(
        "replicatedJobs: [{nodes}, {launcher}], successPolicy: {{operator: All, targetReplicatedJobs: [launcher]}}"
    );
    for (as_node, pool) in [(true, "cpu"), (false, "gpu")] {
        let text = runtime(&format!("numNodes: 3, mpi: {{runLauncherAsNode: {as_node}}}"), &set)
            + &train_job("own", "trainer: {command: [mpirun]}");
        let job = planned(&text, NodeKind::Pods);
        let [role] = &job.plan.roles[..] else { panic!("{:?}", job.plan.roles) };
        assert_eq!(
            (&*role.name, role.nodes, role.procs, &*role.env["A"]),
            ("launcher", 3, Procs::Count(2), "b")
        );
        assert_eq!((&*role.command.to_string(), &*job.warnings), ("mpirun", ""));
        let pod = job.pod("launcher");
        assert_eq!(
            (&pod["nodeSelector"]["pool"], &pod["containers"][0]["readinessProbe"]),
            (&json!(pool), &Value::Null)
        );

        let two_images = text.replacen("image: base", "image: cuda", 1);
        refused(&two_images, NodeKind::Pods, "node has the image cuda and launcher has base");
        let flagged = with_flags(&two_images, NodeKind::Pods, "image: both").unwrap();
        assert_eq!(flagged.trainer().image.as_deref(), Some("both"));
        let naming = |text: &str| text.replace("command: [mpirun]", "command: [mpirun], image: cuda");
        refused(&naming(&text), NodeKind::Controller, "node has the image base and launcher has cuda");
        assert_eq!(planned(&naming(&two_images), NodeKind::Pods).trainer().image.as_deref(), Some("cuda"));
        let starting =
            |line: &str| text.replacen("command: [node]", &format!("command: [sh, -c, '{line}']"), 1);
        assert_eq!(planned(&starting("set -e; mkdir /run/sshd 2>&1 && exec"), NodeKind::Pods).warnings, "");
        let warnings = planned(&starting("pip install torch && exec"), NodeKind::Pods).warnings;
        assert!(warnings.contains("nor is its `sh -c pip install torch`"), "{warnings}");
    }
}

#[test]
fn torchrun_is_replaced_only_where_nothing_is_lost() {
    let command = |words: &str| planned(&torch(&format!("numNodes: 2, command: [{words}]")), NodeKind::Pods);
    let native = command(
        "torchrun, --nnodes=$(PET_NNODES), --nproc_per_node=4, --max-restarts=3, --master-addr=fit-node-0-0.fit, a.py",
    );
    assert_eq!(native.trainer().command.to_string(), "python3 -u a.py");
    assert_eq!((native.trainer().procs, native.plan.restarts), (Procs::Count(4), 3));
    assert!(native.warnings.contains("--master-addr"));
    assert_eq!(
        command("/env/python, -m, torch.distributed.run, -m, a").trainer().command.to_string(),
        "/env/python -u -m a"
    );
    for kept in [
        "torchrun --standalone a.py",
        "torchrun --nnodes=1 a.py",
        "torchrun --tee=3 a.py",
        "torchrun --new a.py",
    ] {
        assert_eq!(command(&kept.replace(' ', ", ")).trainer().command.words().join(" "), kept);
    }
}

#[test]
fn references_are_expanded_as_by_the_kubelet_and_braces_stay() {
    let env =
        "env: [{name: A, value: one}, {name: B, value: '$(A)$(C)'}, {name: C, value: '{run_id}'}, {name: D}]";
    let args = r#"args: ['$(B) $$(A) $(date) $$$$ $A $(', 'f"{output_dir}/{{run_id}}" ${run_id}']"#;
    let job = planned(&torch(&format!("command: [echo], {args}, {env}")), NodeKind::Hosts);
    let words = ["echo", "one$(C) $(A) $(date) $$ $A $(", r#"f"{output_dir}/{{run_id}}" ${run_id}"#];
    assert_eq!(job.trainer().command, Command::Words(words.map(String::from).into()));
    assert_eq!(json!(job.trainer().env), json!({"A": "one", "B": "one$(C)", "C": "{run_id}", "D": ""}));

    let doubling = (1..60)
        .map(|n| format!("{{name: V{n}, value: '$(V{0})$(V{0})'}}", n - 1))
        .collect::<Vec<_>>()
        .join(", ");
    refused(
        &torch(&format!("command: [a], env: [{{name: V0, value: x}}, {doubling}]")),
        NodeKind::Hosts,
        "128 KiB",
    );
}

#[test]
fn patches_apply_in_order_and_the_train_job_last() {
    let patch = |manager: &str, pod: &str| {
        format!(
            "{{manager: {manager}, trainingRuntimeSpec: {{template: {{spec: {{replicatedJobs: [{{name: node, template: {{spec: {{template: {{spec: {{{pod}}}}}}}}}}}]}}}}}}}}"
        )
    };
    let mount = "containers: [{name: node, volumeMounts: [{name: data, mountPath: /data}]}]";
    let first = patch(
        "a",
        &format!(
            "nodeSelector: {{pool: a}}, tolerations: [{{key: new}}], volumes: [{{name: data, secret: {{secretName: s, defaultMode: 0440}}}}], {mount}"
        ),
    );
    let second = patch("b", "nodeSelector: {pool: b}, terminationGracePeriodSeconds: 7");
    let trainer = "trainer: {image: mine, args: [x], env: [{name: A, value: new}], resourcesPerNode: {requests: {cpu: 1}}}";
    let text = one_node(
        "nodeSelector: {zone: z, pool: old}, tolerations: [{key: old}], serviceAccountName: ml",
        "args: [old], env: [{name: A, value: old}, {name: B, value: kept}], resources: {limits: {memory: 1Gi}}",
        &format!("{trainer}, runtimePatches: [{first}, {second}]"),
    );
    let job = planned(&text, NodeKind::Pods);
    let (pod, role) = (job.pod("node"), job.trainer());
    assert_eq!(
        (&pod["nodeSelector"], &pod["tolerations"]),
        (&json!({"zone": "z", "pool": "b"}), &json!([{"key": "new"}]))
    );
    assert_eq!(pod["volumes"][0]["secret"]["defaultMode"], 0o440);
    assert_eq!(pod["containers"][0]["volumeMounts"], json!([{"name": "data", "mountPath": "/data"}]));
    assert_eq!(pod["containers"][0]["resources"]["limits"], json!({"cpu": null, "memory": "1Gi"}));
    assert_eq!(
        (role.image.as_deref(), &*role.command.to_string(), job.plan.grace.0.as_secs()),
        (Some("mine"), "node x", 7)
    );
    assert_eq!(json!(role.env), json!({"A": "new", "B": "kept"}));

    let flags =
        "{nodes: 3, resources: {cpus: 5}, image: flagged, options: {kubernetes: {service-account: mine}}}";
    let flagged = with_flags(&text, NodeKind::Pods, flags).unwrap();
    assert_eq!((flagged.trainer().nodes, flagged.trainer().image.as_deref()), (3, Some("flagged")));
    assert_eq!(
        (&pod["serviceAccountName"], &flagged.pod("node")["serviceAccountName"]),
        (&json!("ml"), &Value::Null)
    );
    assert_eq!(flagged.pod("node")["containers"][0]["resources"]["requests"], json!({"memory": null}));

    for (pod, words) in [
        ("containers: [{name: node, env: [{name: A, value: b}]}]", "cannot set the variables of node"),
        ("containers: [{name: nod}]", "did you mean `node`?"),
        ("containers: [{name: node, image: other}]", "containers[0].image: a patch cannot set this"),
        ("hostNetwork: true", "unknown key for a patch `hostNetwork`"),
    ] {
        refused(&one_node("", "", &format!("runtimePatches: [{}]", patch("a", pod))), NodeKind::Pods, words);
    }
}

#[test]
fn steps_keep_their_order_and_those_that_decide_nothing_are_services() {
    let steps = [
        step("fetch", "", "", ""),
        step("cache", "", "", "readinessProbe: {tcpSocket: {port: 1}}"),
        step("node", "dependsOn: [{name: fetch, status: Complete}, {name: cache, status: Ready}]", "", ""),
    ];
    let set = |policy: &str| {
        runtime("", &format!("replicatedJobs: [{}], {policy}", steps.join(", "))) + &train_job("own", "")
    };
    let job = planned(
        &set("successPolicy: {operator: All, targetReplicatedJobs: [node]}, failurePolicy: {maxRestarts: 4}"),
        NodeKind::Pods,
    );
    let roles: Vec<_> =
        job.plan.roles.iter().map(|role| (&*role.name, role.after.join(" "), role.service)).collect();
    assert_eq!(
        roles,
        [
            ("node", "fetch cache".into(), false),
            ("fetch", String::new(), false),
            ("cache", String::new(), true)
        ]
    );
    assert!(job.warnings.contains("does not wait for its readinessProbe") && job.plan.restarts == 4);
    assert!(planned(&set(""), NodeKind::Pods).warnings.contains("node starts together with cache"));
    refused(&set("successPolicy: {operator: Any}"), NodeKind::Pods, "any one of several");
    refused(&set("startupPolicy: {startupPolicyOrder: InOrder}"), NodeKind::Pods, "cannot be combined");
    let backwards =
        runtime("", &format!("replicatedJobs: [{}, {}]", steps[2], steps[0])) + &train_job("own", "");
    refused(&backwards, NodeKind::Pods, "no replicated job before this one is called `fetch`");
}

#[test]
fn torchtune_gets_its_recipe_and_its_initializers() {
    let tune = |trainer: &str| {
        let initializer = "initializer: {model: {storageUri: 'hf://a/b', secretRef: {name: token}}}";
        train_job(
            "torchtune-llama3.2-1b",
            &format!("trainer: {{command: [tune, run], {trainer}}}, {initializer}"),
        )
    };
    let job = planned(
        &tune("args: ['model.lora_attn_modules=[q]'], resourcesPerNode: {limits: {nvidia.com/gpu: 1}}"),
        NodeKind::Pods,
    );
    let command = job.trainer().command.words().join(" ");
    assert!(
        command.starts_with(
            "tune run lora_finetune_single_device --config llama3_2/1B_lora_single_device output_dir="
        ),
        "{command}"
    );
    let model = &job.plan.roles[2];
    assert_eq!(
        (&*model.command.to_string(), &*model.env["STORAGE_URI"]),
        ("python -m pkg.initializers.model", "hf://a/b")
    );
    let pod = job.pod("model-initializer");
    assert_eq!(pod["containers"][0]["envFrom"], json!([{"secretRef": {"name": "token"}}]));
    assert_eq!(pod["volumes"][0]["persistentVolumeClaim"]["claimName"], "initializer-fit");
    assert!(pod["affinity"]["podAffinity"].is_object() && job.pod("node")["affinity"].is_null());

    let distributed = planned(&tune(""), NodeKind::Pods).trainer().command.to_string();
    assert!(
        distributed.contains("--rdzv_endpoint='\"${PET_MASTER_ADDR")
            && distributed.contains("'llama3_2/1B_full'"),
        "{distributed}"
    );
    refused(&tune("numNodes: 2"), NodeKind::Pods, "set numNodes to 1");
    refused(&tune("args: [output_dir=/x]"), NodeKind::Pods, "the runtime decides");
    refused(&tune("args: [model.quantize_base=True]"), NodeKind::Pods, "ask for one GPU");
}

#[test]
fn what_trainer_refuses_is_refused() {
    let two = format!(
        "replicatedJobs: [{}, {}]",
        step("dataset-initializer", "", "", ""),
        step("node", "", "", "")
    );
    for (text, words) in [
        (torch("numNode: 2"), "spec.trainer.numNode: unknown key `numNode` --> job.yaml:5"),
        (torch("numNodes: two"), "write a whole number"),
        (torch("numNodes: 0"), "`0` is not a number of nodes"),
        (torch("numProcPerNode: 0"), "`0` is not a number of workers"),
        (torch("command: [a, 0.10]"), "command[1]: wrong type"),
        (torch("env: [{name: A, value: no}]"), "in quotes"),
        (torch("env: [{name: PET_NNODES, value: '2'}]"), "the runtime sets PET_NNODES"),
        (torch("resourcesPerNode: {limits: {memory: 4GB}}"), "not a quantity of memory"),
        (torch("resourcesPerNode: {limits: {gpu: 1}}"), "unknown resource `gpu`"),
        (torch("resourcesPerNode: {requests: {cpu: 2}, limits: {cpu: 1}}"), "above its limit"),
        (torch("args: [a]"), "cannot run an image's entry point"),
        (torch("command: [ping, fit-node-0-1.fit]"), "nodes have other names"),
        (torch("").replace("fit", "Fit_1"), "cannot be its name"),
        (torch("").replace("v1alpha1", "v2"), "not the API version"),
        (torch("").replace("TrainJob", "Trainjob"), "did you mean `TrainJob`?"),
        (torch("") + &torch(""), "there are 2 TrainJobs"),
        (
            torch("")
                .replace("name: fit", "name: fit, annotations: {runyard/restart: '1'}")
                .replace("trainer: {}", "trainer: {command: [a]}"),
            "did you mean `restarts`?",
        ),
        (train_job("torch-distribute", ""), "did you mean `torch-distributed`?"),
        (
            train_job("xgboost-distributed", "trainer: {env: [{name: DMLC_TASK_ID}]}"),
            "the runtime sets DMLC_TASK_ID",
        ),
        (train_job("torch-distributed", "managedBy: me"), "unknown manager"),
        (train_job("torch-distributed", "suspend: true"), "nothing would resume it"),
        (train_job("torch-distributed", "podTemplateOverrides: [{}]"), "targetJobs"),
        (train_job("torch-distributed", "initializer: {dataset: {storageUri: alpaca}}"), "has no scheme"),
        (train_job("torch-distributed", "initializer: {model: {}}"), "the runtime has no model-initializer"),
        (
            runtime("", &two) + &train_job("own", "initializer: {dataset: {}}"),
            "mounts no volume named initializer",
        ),
        (runtime("torch: {}, jax: {}", &two) + &train_job("own", ""), "several frameworks"),
        (runtime("flux: {}", &two) + &train_job("own", ""), "no runtime for Flux"),
        (runtime("", &two), "there is no TrainJob"),
        (
            one_node("", "", "").replace("{name: node, image", "{name: main, image"),
            "needs a container named node",
        ),
        (
            one_node("", "", "").replace("{name: node, template", "{name: node, replicas: 2, template"),
            "must have 1 replica",
        ),
        (one_node("", "", "").replace("ClusterTraining", "Training"), "write `kind: TrainingRuntime`"),
        (one_node("", "volumeMounts: [{name: data, mountPath: /data}]", ""), "unknown volume `data`"),
        (one_node("automountServiceAccountToken: false", "", ""), "their agents need one"),
    ] {
        refused(&text, NodeKind::Pods, words);
    }
}

#[test]
fn off_kubernetes_each_field_is_honoured_named_or_refused() {
    let harmless = one_node(
        "nodeSelector: {a: b}",
        "ports: [{containerPort: 1}], workingDir: /app, resources: {requests: {memory: 1G}, limits: {memory: 2G}}",
        "",
    );
    let (on_host, in_docker) =
        (planned(&harmless, NodeKind::Hosts), planned(&harmless, NodeKind::Containers));
    assert!(
        on_host.warnings.contains("nodeSelector, ports, workingDir")
            && on_host.warnings.contains("the image base is not used")
    );
    assert_eq!((&on_host.trainer().image, in_docker.trainer().image.as_deref()), (&None, Some("base")));
    assert_eq!(in_docker.trainer().command.to_string(), "cd '/app' && exec 'node'");
    assert_eq!(in_docker.trainer().resources.memory.unwrap().0, 2_000_000_000);

    let mount = "volumeMounts: [{name: data, mountPath: /data, readOnly: true}]";
    let host_path = planned(
        &one_node("volumes: [{name: data, hostPath: {path: /mnt}}]", mount, ""),
        NodeKind::Containers,
    );
    assert_eq!(host_path.plan.mounts[0].to_string(), "/mnt:/data:ro");
    for (pod, container, words, flags) in [
        (
            "volumes: [{name: data, persistentVolumeClaim: {claimName: c}}]",
            mount,
            "--mount FOLDER:/data",
            Some("mounts: ['/a:/data']"),
        ),
        (
            "",
            "env: [{name: T, valueFrom: {secretKeyRef: {name: s, key: k}}}]",
            "--secret T",
            Some("secrets: [T]"),
        ),
        (
            "",
            "env: [{name: IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}]",
            "-e IP=VALUE",
            Some("env: {IP: a}"),
        ),
        ("", "envFrom: [{secretRef: {name: s}}]", "the Secret s", Some("secrets: [T]")),
        ("initContainers: [{name: first}]", "", "the container first", None),
        ("", "resources: {limits: {google.com/tpu: 4}}", "google.com/tpu", None),
        ("", "lifecycle: {}", "its lifecycle", None),
        ("nodeSelecter: {}", "", "did you mean `nodeSelector`?", None),
    ] {
        let text = one_node(pod, container, "");
        refused(&text, NodeKind::Containers, words);
        assert!(flags.is_none_or(|flags| with_flags(&text, NodeKind::Containers, flags).is_ok()), "{text}");
    }
}

#[test]
fn the_form_of_a_file_does_not_change_the_plan() {
    let clean = one_node("", "args: [\"a\\nb\"]", "trainer: {numNodes: 2}");
    let (runtime, train_job) = clean.split_at(clean.rfind("---").unwrap());
    let objects: Vec<Value> =
        [runtime, train_job].iter().map(|text| Source::new("", *text).parse().unwrap()).collect();
    for text in [
        clean.replace('\n', "\r\n"),
        clean.replace('\n', "\r"),
        format!("# a licence\n\n{train_job}...\n---\n--- # nothing\n\u{feff}{runtime}---\n"),
        clean.replace("name: fit", "name: fit, uid: a, creationTimestamp: null, labels: null")
            + "status: {conditions: []}\n",
        json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string(),
    ] {
        assert_eq!(planned(&text, NodeKind::Pods).plan, planned(&clean, NodeKind::Pods).plan, "{text}");
    }
}

/// Trainer's own files are optional, so this passes without them.
#[test]
#[ignore = "needs other projects' files"]
fn public_files_of_kubeflow_translate() {
    let data = std::env::var_os("RUNYARD_TEST_DATA").expect("RUNYARD_TEST_DATA");
    for (file, name) in [
        ("torch_distributed", "torch-distributed"),
        ("deepspeed_distributed", "deepspeed-distributed"),
        ("mlx_distributed", "mlx-distributed"),
        ("jax_distributed", "jax-distributed"),
        ("xgboost_distributed", "xgboost-distributed"),
        ("llama3_2_1B", "torchtune-llama3.2-1b"),
        ("llama3_2_3B", "torchtune-llama3.2-3b"),
        ("qwen2_5_1.5B", "torchtune-qwen2.5-1.5b"),
    ] {
        let theirs =
            std::fs::read_to_string(Path::new(&data).join(format!("kubeflow/runtimes/{file}.yaml"))).unwrap();
        // Trainer's installation adds its release as the tag.
        let pinned = |line: &str| {
            format!("{line}{}\n", if line.contains("image: ghcr.io/kubeflow/") { ":v2.3.0" } else { "" })
        };
        let theirs = String::from_iter(theirs.lines().map(pinned));
        let job =
            train_job(name, if name.contains("tune") { "" } else { "trainer: {command: [a], numNodes: 3}" });
        let (ours, theirs) = (planned(&job, NodeKind::Pods), planned(&(theirs + &job), NodeKind::Pods));
        assert_eq!(
            (ours.plan, ours.options, ours.warnings),
            (theirs.plan, theirs.options, theirs.warnings),
            "{name}"
        );
    }
}

#[test]
fn the_overrides_of_earlier_trainers_are_patches() {
    for overrides in [
        "podSpecOverrides: [{targetJobs: [{name: node}], nodeSelector: {pool: a}}]",
        "labels: {team: b}, podTemplateOverrides: [{targetJobs: [{name: node}], spec: {nodeSelector: {pool: a}}}]",
    ] {
        let job = planned(&one_node("nodeSelector: {zone: z}", "", overrides), NodeKind::Pods);
        assert_eq!(job.pod("node")["nodeSelector"], json!({"zone": "z", "pool": "a"}), "{overrides}");
    }
}
