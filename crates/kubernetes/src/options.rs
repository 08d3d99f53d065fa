//! What `-o` can set.

use std::collections::BTreeMap;

use runyard_backend::{declare_choices, declare_options};
use runyard_core::Invalid;
use runyard_core::units::{Memory, Span};
use serde_json::Value;

declare_choices!(
    pub enum PullPolicy {
        Always = "always",
        Missing = "missing",
        Never = "never",
    }
);

declare_options! {
    /// A snapshot has a lower limit than elsewhere, since the cluster's database holds it.
    pub struct KubernetesOptions {
        /// The kubeconfig's context, in place of the current one
        context: Option<String>,
        /// The namespace, in place of the context's
        namespace: Option<String>,
        /// A PersistentVolumeClaim that holds the files that workers write, and a copy of the logs
        output_claim: Option<String>,
        /// More claims to mount, each as NAME:PATH or NAME:PATH:ro
        claims: Vec<String>,
        /// A list of pod volumes, each with a mountPath
        volumes: Value,
        /// Labels that nodes must have
        node_selector: Option<BTreeMap<String, String>>,
        /// A list of tolerations, as in a pod
        tolerations: Value,
        /// A service account for the pods, in place of one that is made for the run
        service_account: Option<String>,
        /// The pods' priority class
        priority_class: Option<String>,
        /// Secrets with which to pull the image
        pull_secrets: Vec<String>,
        /// When to pull the image
        pull_policy: Option<PullPolicy>,
        /// A Kueue local queue
        queue: Option<String>,
        /// What the cluster calls a GPU
        gpu_resource: Option<String> = "nvidia.com/gpu",
        /// Who the pods run as: UID, UID:GID, or `image` for the image's own user
        user: Option<String> = "1000",
        /// An image with sh and the usual tools, for a job whose image has none
        helper_image: Option<String>,
        /// Send the agent compressed, which takes gzip in the image
        compress: bool = "true",
        /// Put samples of resource use in the pods' logs, for top and report
        samples: Option<bool> = "true",
        /// Merged into the pod template, with lists merged by name
        pod_patch: Value,
        /// By role: its own pod_patch, job_metadata and container name
        roles: Value,
        /// A PodGroup for all pods: coscheduling or volcano, with its spec
        pod_group: Value,
        /// A list of claims to make if they are missing. They are kept
        new_claims: Value,
        /// How long the cluster keeps the pods and files of an ended run that nobody asks about
        keep: Option<Span> = "7d",
        /// The largest code snapshot to take
        snapshot_limit: Option<Memory> = "32MiB",
    }
}

pub fn refuse(option: &str, problem: &str, help: &str) -> Invalid {
    Invalid::new(format!("the kubernetes option `{option}` {problem}"))
        .help(help)
        .at(option)
        .at("kubernetes")
        .at("options")
}
