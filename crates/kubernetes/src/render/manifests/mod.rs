//! The objects of one launch. Making them needs no cluster.

use bytesize::ByteSize;
use runyard_backend::{Error, Request, Result};
use runyard_core::Invalid;
use runyard_core::state::State;
use serde_json::{Value, json};

use super::account::AccountObjects;
use super::bundle::{Bundle, PIECE_BYTES};
use super::{claims, pod_group, settings, template, variables};
use crate::api::{names, store};
use crate::files::{self, Keeping};
use crate::options::KubernetesOptions;

/// How many new pods a node may be given, for evictions, requeues and lost machines together.
const REPLACEMENTS: u32 = 200;
const HIDDEN: &str = "(hidden)";

pub struct Manifests {
    /// The run's store. It owns all else but the first Job, which owns it.
    pub state: Value,
    /// Its values are filled in as it is sent.
    pub secret: Value,
    /// What else must exist before pods start.
    pub supports: Vec<Value>,
    pub access: AccountObjects,
    /// An agent puts the run's last state in it and takes its owner away, so that it does not expire.
    pub outcome: Value,
    /// Made if they are missing. They are no part of the launch, and outlast it.
    pub claims: Vec<Value>,
    /// One for each role.
    pub jobs: Vec<Value>,
    /// The agent, and then the user's files.
    pub bundles: Vec<Bundle>,
}

impl Manifests {
    pub fn new(request: &Request<'_>) -> Result<Self> {
        let agent = Bundle::agent(request.binary, KubernetesOptions::of(&request.plan.options).compress)?;
        Self::with_bundles(request, [agent].into_iter().chain(Bundle::files(request)?).collect())
    }

    /// The bundles may be another run's, but each run has its own function.
    pub fn with_bundles(request: &Request<'_>, mut bundles: Vec<Bundle>) -> Result<Self> {
        bundles.retain(|bundle| !bundle.is_call());
        bundles.extend(Bundle::call(request)?);
        files::check(request)?;
        let (plan, tag, options) =
            (request.plan, &request.launch.tag, KubernetesOptions::of(&request.plan.options));
        let name = names::launch(&plan.run_id, request.launch.number);
        let labels = json!({names::MANAGED_BY: "runyard", names::RUN: plan.run_id, names::TAG: tag});
        let object = |version: &str, kind: &str, name: &str, body| {
            object(version, kind, name, &labels, &options, body)
        };

        let mut state = object("v1", "ConfigMap", &name, json!({"data": store::data(&State::default())?}));
        state["metadata"]["labels"][names::PART] = "state".into();
        let keys = (0..plan.secrets.len())
            .map(template::secret_key)
            .chain(template::secret_files(request).map(String::from));
        let hidden: Value = keys.map(|key| (key, HIDDEN)).collect();
        let secret = object("v1", "Secret", &name, json!({"immutable": true, "stringData": hidden}));

        let plan_json = serde_json::to_string(plan).map_err(std::io::Error::from)?;
        if plan_json.len() > PIECE_BYTES {
            return Err(Invalid::new("the job's commands and variables pass the 1 MB that a Secret holds")
                .help("put long values in files, and pass their paths")
                .into());
        }
        let service =
            json!({"clusterIP": "None", "publishNotReadyAddresses": true, "selector": {names::TAG: tag}});
        let frozen_plan = json!({"immutable": true, "stringData": {names::PLAN_KEY: plan_json}});
        let mut frozen_plan = object("v1", "Secret", &names::plan(&name), frozen_plan);

        let keep = options.keep.map(|keep| keep.0.as_secs().min(i32::MAX as u64));
        let mut jobs = Vec::new();
        for (number, (role, nodes)) in plan.node_ranges().enumerate() {
            let mut pod = template::node(request, role, nodes.start, &bundles)?;
            variables::hide(&mut pod, &mut frozen_plan);
            let spec = json!({
                "completionMode": "Indexed",
                "completions": role.nodes,
                "parallelism": role.nodes,
                // Under a limit for the whole Job, one failed pod has the others deleted, and their logs with them.
                "backoffLimitPerIndex": REPLACEMENTS,
                // A pod on a dead machine stays Terminating. The leader admits its successor once it is fenced.
                "podReplacementPolicy": "TerminatingOrFailed",
                "ttlSecondsAfterFinished": keep,
                "template": pod,
            });
            let mut job = object("batch/v1", "Job", &names::job(&name, number), json!({"spec": spec}));
            let mut metadata = Value::Object(settings::role(plan, &role.name)?.job_metadata);
            template::merge(&mut metadata, &job["metadata"]);
            job["metadata"] = metadata;
            if let Some(queue) = options.queue.as_deref() {
                job["metadata"]["labels"][names::KUEUE_QUEUE] = queue.into();
                job["spec"]["suspend"] = true.into();
            }
            jobs.push(job);
        }
        let mut supports = vec![frozen_plan, object("v1", "Service", &name, json!({"spec": service}))];
        if let Some((version, spec)) = pod_group::join(plan, &name, &mut jobs)? {
            supports.push(object(version, "PodGroup", &name, json!({"spec": spec})));
        }
        let mut holder = None;
        if Keeping::of(plan) == Keeping::AtHome {
            let spec = files::pods::holder(request, bundles.first())?;
            let job = holder.insert(object("batch/v1", "Job", &names::holder(&name), json!({"spec": spec})));
            // With the tag, it would be taken for a role's.
            template::merge(job, &json!({"metadata": {"labels": {names::TAG: null, names::PART: "holder"}}}));
        }

        let outcome = object("v1", "ConfigMap", &names::outcome(&name), json!({}));
        let own_jobs = Vec::from_iter(jobs.iter().chain(&holder).map(|job| &job["metadata"]["name"]));
        let rules = json!([
            {"apiGroups": [""], "resources": ["configmaps"], "resourceNames": [name], "verbs": ["get", "list", "patch", "watch"]},
            // Some clusters let only those who may delete an object change its owners.
            {"apiGroups": [""], "resources": ["configmaps"], "resourceNames": [names::outcome(&name)], "verbs": ["patch", "delete"]},
            // So that a run that has failed is given no more pods, and its holder is given one.
            {"apiGroups": ["batch"], "resources": ["jobs"], "resourceNames": own_jobs, "verbs": ["get", "patch"]},
        ]);
        let pods = jobs.iter_mut().chain(&mut holder).map(|job| &mut job["spec"]["template"]);
        let access =
            AccountObjects::new(&name, rules, pods, |version, kind, body| object(version, kind, &name, body));
        supports.extend(holder);
        Ok(Self { state, secret, supports, access, outcome, claims: claims::manifests(plan)?, jobs, bundles })
    }

    pub fn to_yaml(&self) -> Result<String> {
        let mut yaml =
            "# Owner references are added as these are made, so that deleting the first Job removes all.\n"
                .to_owned();
        for bundle @ Bundle { name, what, pieces, is_secret, .. } in &self.bundles {
            let (size, count) = (ByteSize(bundle.bytes()), pieces.len());
            let (when, kind) =
                if *is_secret { ("", "Secret") } else { (" unless the cluster has it", "ConfigMap") };
            yaml += &format!("# Sent{when}: {what}, {size} in {count} {kind}(s) named {name}-N.\n");
        }
        let first = [&self.state, &self.outcome, &self.secret].into_iter().chain(self.access.objects());
        Ok(yaml + &documents(first.chain(&self.supports).chain(&self.claims).chain(&self.jobs))?)
    }
}

/// Completes `body` as an object in the options' namespace.
pub fn object(
    version: &str,
    kind: &str,
    name: &str,
    labels: &Value,
    options: &KubernetesOptions,
    mut body: Value,
) -> Value {
    let metadata = json!({"name": name, "namespace": options.namespace, "labels": labels});
    template::merge(&mut body, &json!({"apiVersion": version, "kind": kind, "metadata": metadata}));
    body
}

/// The cluster removes the result when it removes the owner.
pub fn owned(object: &Value, owner: &Value) -> Value {
    let mut object = object.clone();
    object["metadata"]["ownerReferences"] = json!([owner]);
    object
}

pub fn documents<'a>(objects: impl IntoIterator<Item = &'a Value>) -> Result<String> {
    let document = |object| match serde_saphyr::to_string(object) {
        Ok(yaml) => Ok(format!("---\n{yaml}")),
        Err(error) => Err(Error::backend(format!("cannot write a manifest: {error}"))),
    };
    objects.into_iter().map(document).collect()
}

#[cfg(test)]
mod tests;
