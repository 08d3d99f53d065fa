//! The objects of one launch. Making them needs no cluster.

use std::collections::BTreeSet;

use bytesize::ByteSize;
use runyard_core::state::State;
use runyard_core::{Invalid, Plan};
use serde_json::{Value, json};

use super::bundle::{Bundle, PIECE_BYTES};
use super::{names, pod_group, settings, store, template};
use crate::{Error, Request, Result, options};

pub const RBAC: &str = "rbac.authorization.k8s.io";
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
    /// Refused until the Role among the supports exists.
    pub binding: Value,
    /// Made if they are missing. They are no part of the launch, and outlast it.
    pub claims: Vec<Value>,
    /// One for each role.
    pub jobs: Vec<Value>,
    /// The agent, and then the code if the run has a snapshot.
    pub bundles: Vec<Bundle>,
}

impl Manifests {
    pub fn new(request: &Request<'_>) -> Result<Self> {
        let bundles = [Bundle::agent(request.binary, options::flag(&request.plan.options, "compress"))?]
            .into_iter()
            .chain(Bundle::code(request)?)
            .chain(Bundle::call(request)?)
            .collect();
        Self::with_bundles(request, bundles)
    }

    pub fn with_bundles(request: &Request<'_>, bundles: Vec<Bundle>) -> Result<Self> {
        let (plan, tag) = (request.plan, &request.launch.tag);
        let name = names::launch(&plan.run_id, request.launch.number);
        let object = |version: &str, kind: &str, name: &str, mut body: Value| {
            (body["apiVersion"], body["kind"]) = (version.into(), kind.into());
            let labels = json!({names::MANAGED_BY: "runyard", names::RUN: plan.run_id, names::TAG: tag});
            body["metadata"] = json!({"name": name, "labels": labels});
            if let Some(namespace) = options::text(&plan.options, "namespace") {
                body["metadata"]["namespace"] = namespace.into();
            }
            body
        };

        let mut state = object("v1", "ConfigMap", &name, json!({"data": store::data(&State::default())?}));
        state["metadata"]["labels"][names::PART] = "state".into();
        let keys = (0..plan.secrets.len()).map(template::secret_key).chain([names::SECRET_KEY.to_owned()]);
        let hidden: Value = keys.map(|key| (key, HIDDEN)).collect();
        let secret = object("v1", "Secret", &name, json!({"immutable": true, "stringData": hidden}));

        let plan_json = serde_json::to_string(plan).map_err(std::io::Error::from)?;
        if plan_json.len() > PIECE_BYTES {
            return Err(Invalid::new(
                "the job's commands and variables pass the 1 MB that a ConfigMap holds",
            )
            .help("put long values in files, and pass their paths")
            .into());
        }
        let rule = json!({
            "apiGroups": [""], "resources": ["configmaps"], "resourceNames": [name], "verbs": ["get", "list", "patch", "watch"],
        });
        let own_jobs = Vec::from_iter((0..plan.roles.len()).map(|role| names::job(&name, role)));
        // So that a run that has failed is given no more pods.
        let job_rule = json!({"apiGroups": ["batch"], "resources": ["jobs"], "resourceNames": own_jobs, "verbs": ["get", "patch"]});
        let service =
            json!({"clusterIP": "None", "publishNotReadyAddresses": true, "selector": {names::TAG: tag}});
        let frozen_plan = json!({"immutable": true, "data": {names::PLAN_KEY: plan_json}});
        let mut supports = vec![
            object("v1", "ConfigMap", &format!("{name}-plan"), frozen_plan),
            object("v1", "Service", &name, json!({"spec": service})),
            object(&format!("{RBAC}/v1"), "Role", &name, json!({"rules": [rule, job_rule]})),
        ];

        let keep = options::duration(&plan.options, "keep").map(|keep| keep.0.as_secs().min(i32::MAX as u64));
        let mut jobs = Vec::new();
        for (number, (role, nodes)) in plan.node_ranges().enumerate() {
            let spec = json!({
                "completionMode": "Indexed",
                "completions": role.nodes,
                "parallelism": role.nodes,
                // Under a limit for the whole Job, one failed pod has the others deleted, and their logs with them.
                "backoffLimitPerIndex": REPLACEMENTS,
                // A pod on a dead machine stays Terminating. The lead admits its successor once it is fenced.
                "podReplacementPolicy": "TerminatingOrFailed",
                "ttlSecondsAfterFinished": keep,
                "template": template::node(request, role, nodes.start, &bundles)?,
            });
            let mut job = object("batch/v1", "Job", &names::job(&name, number), json!({"spec": spec}));
            let mut metadata = Value::Object(settings::role(plan, &role.name)?.job_metadata);
            template::merge(&mut metadata, &job["metadata"]);
            job["metadata"] = metadata;
            if let Some(queue) = options::text(&plan.options, "queue") {
                job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] = queue.into();
                job["spec"]["suspend"] = true.into();
            }
            jobs.push(job);
        }
        if let Some((version, spec)) = pod_group::enrol(plan, &name, &mut jobs)? {
            supports.push(object(version, "PodGroup", &name, json!({"spec": spec})));
        }
        let accounts = jobs.iter().map(|job| job["spec"]["template"]["spec"]["serviceAccountName"].as_str());
        let accounts = BTreeSet::from_iter(accounts.map(|account| account.unwrap_or("default")));
        let subjects =
            Vec::from_iter(accounts.iter().map(|name| json!({"kind": "ServiceAccount", "name": name})));
        let binding =
            json!({"roleRef": {"apiGroup": RBAC, "kind": "Role", "name": name}, "subjects": subjects});
        let binding = object(&format!("{RBAC}/v1"), "RoleBinding", &name, binding);
        Ok(Self { state, secret, supports, binding, claims: new_claims(plan)?, jobs, bundles })
    }

    pub fn to_yaml(&self) -> Result<String> {
        let mut yaml =
            "# Owner references are added as these are made, so that deleting the first Job removes all.\n"
                .to_owned();
        for bundle @ Bundle { name, what, pieces, .. } in &self.bundles {
            let (size, count) = (ByteSize(bundle.bytes()), pieces.len());
            yaml += &format!(
                "# Sent unless the cluster has it: {what}, {size} in {count} ConfigMap(s) named {name}-N.\n"
            );
        }
        let supports = [&self.state, &self.secret].into_iter().chain(&self.supports).chain(&self.claims);
        Ok(yaml + &documents(supports.chain([&self.binding]).chain(&self.jobs))?)
    }
}

fn new_claims(plan: &Plan) -> Result<Vec<Value>> {
    let example = "[{metadata: {name: data}, spec: {accessModes: [ReadWriteMany], resources: {requests: {storage: 1Gi}}}}]";
    let complete = |claim| {
        let mut claim = Value::Object(claim);
        if !claim["metadata"]["name"].is_string() {
            return Err(settings::refuse(
                "new_claims",
                "has a claim with no name",
                &format!("write it like {example}"),
            )
            .into());
        }
        let metadata = json!({"namespace": options::text(&plan.options, "namespace"), "labels": {names::MANAGED_BY: "runyard"}});
        template::merge(
            &mut claim,
            &json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata}),
        );
        Ok(claim)
    };
    settings::mappings(&plan.options, "new_claims", example)?.into_iter().map(complete).collect()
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
