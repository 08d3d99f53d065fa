//! The ClusterTrainingRuntimes that Trainer installs, so that a TrainJob which names one needs no other file.

use serde_json::{Value, json};

use super::step::{ANCESTOR_LABEL, DATASET, MODEL, NODE, TRAINER};
use super::{CLUSTER_RUNTIME, GROUP, VERSION};

pub const NAMES: [&str; 8] = [
    "torch-distributed",
    "deepspeed-distributed",
    "mlx-distributed",
    "jax-distributed",
    "xgboost-distributed",
    "torchtune-llama3.2-1b",
    "torchtune-llama3.2-3b",
    "torchtune-qwen2.5-1.5b",
];
const IMAGES: &str = "ghcr.io/kubeflow/trainer";
const TAG: &str = "v2.3.0";

pub fn runtime(name: &str) -> Option<Value> {
    let simple = |policy: &str, image: &str| {
        let node = job(NODE, Some(TRAINER), json!({"containers": [{"name": NODE, "image": image}]}));
        json!({"mlPolicy": {policy: {}}, "template": {"spec": {"replicatedJobs": [node]}}})
    };
    let llama = ["tokenizer.path=/workspace/model/original/tokenizer.model"];
    let qwen =
        ["tokenizer.path=/workspace/model/vocab.json", "tokenizer.merges_file=/workspace/model/merges.txt"];
    let spec = match name {
        "torch-distributed" => simple("torch", "pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime"),
        "jax-distributed" => simple("jax", "nvcr.io/nvidia/jax:25.10-py3"),
        "xgboost-distributed" => simple("xgboost", &format!("{IMAGES}/xgboost-runtime:{TAG}")),
        "deepspeed-distributed" => mpi("deepspeed"),
        "mlx-distributed" => mpi("mlx"),
        "torchtune-llama3.2-1b" => torchtune("meta-llama/Llama-3.2-1B-Instruct", "llama3_2/1B_full", &llama),
        "torchtune-llama3.2-3b" => torchtune("meta-llama/Llama-3.2-3B-Instruct", "llama3_2/3B_full", &llama),
        "torchtune-qwen2.5-1.5b" => torchtune("Qwen/Qwen2.5-1.5B-Instruct", "qwen2_5/1.5B_full", &qwen),
        _ => return None,
    };
    Some(
        json!({"apiVersion": format!("{GROUP}/{VERSION}"), "kind": CLUSTER_RUNTIME, "metadata": {"name": name}, "spec": spec}),
    )
}

fn job(name: &str, ancestor: Option<&str>, pod: Value) -> Value {
    json!({"name": name, "template": {"metadata": {"labels": {ANCESTOR_LABEL: ancestor}}, "spec": {"template": {"spec": pod}}}})
}

fn mpi(framework: &str) -> Value {
    let container = json!({"name": NODE, "image": format!("{IMAGES}/{framework}-runtime:{TAG}"), "securityContext": {"runAsUser": 1000}});
    let pod = json!({"securityContext": {"fsGroup": 1000}, "containers": [container]});
    let jobs = [job(NODE, None, pod.clone()), job("launcher", Some(TRAINER), pod)];
    json!({"mlPolicy": {"mpi": {"runLauncherAsNode": true}}, "template": {"spec": {"replicatedJobs": jobs}}})
}

fn torchtune(model: &str, config: &str, tokenizer: &[&str]) -> Value {
    let mounts = json!([{"name": "initializer", "mountPath": "/workspace"}]);
    let initializer = |step: &str, source: &str| {
        let env = json!([{"name": "STORAGE_URI", "value": format!("hf://{source}")}]);
        let container = json!({"name": step, "image": format!("{IMAGES}/{step}:{TAG}"), "env": env, "volumeMounts": mounts});
        job(step, Some(step), json!({"containers": [container]}))
    };
    let start =
        ["tune", "run", "--rdzv_endpoint=localhost:29500", "full_finetune_distributed", "--config", config];
    let data = [
        "dataset=torchtune.datasets.instruct_dataset",
        "dataset.source=parquet",
        "dataset.data_dir=/workspace/dataset/data",
        "output_dir=/workspace/output",
    ];
    let container = json!({
        "name": NODE,
        "image": format!("{IMAGES}/torchtune-trainer:{TAG}"),
        "command": ([&start[..], &data, tokenizer, &["checkpointer.checkpoint_dir=/workspace/model"]].concat()),
        "resources": {"limits": {"nvidia.com/gpu": 2}},
        "volumeMounts": mounts,
    });
    let mut node = job(NODE, Some(TRAINER), json!({"containers": [container]}));
    node["dependsOn"] = json!([DATASET, MODEL].map(|name| json!({"name": name, "status": "Complete"})));
    let size = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "20Gi"}}});
    let set = json!({
        "volumeClaimPolicies": [{"templates": [{"metadata": {"name": "initializer"}, "spec": size}]}],
        "replicatedJobs": [initializer(DATASET, "tatsu-lab/alpaca"), initializer(MODEL, model), node],
    });
    json!({"mlPolicy": {"torch": {}}, "template": {"spec": set}})
}
