//! A replicated job, with the TrainJob's patches and settings applied.

use runyard_core::job::Role;
use serde_json::{Value, json};

use super::api::{
    Container, Dependency, Initializer, JobTemplate, Metadata, PodSpec, ReplicatedJob, Rest, Trainer,
    Variable, name_of,
};
use super::{resources, rules};

/// Says which part of a TrainJob applies to a replicated job.
pub const ANCESTOR_LABEL: &str = "trainer.kubeflow.org/trainjob-ancestor-step";
pub const TRAINER: &str = "trainer";
pub const DATASET: &str = "dataset-initializer";
pub const MODEL: &str = "model-initializer";
pub const NODE: &str = "node";

#[derive(Debug, Clone)]
pub struct Step {
    pub name: String,
    pub group: Option<String>,
    pub ancestor: Option<String>,
    pub depends_on: Vec<Dependency>,
    /// With no container that the agent is to run in.
    pub template: JobTemplate,
    /// That container.
    pub main: Container,
    /// What the manifests call a GPU, even if a flag has replaced the amount.
    pub gpu_resource: Option<String>,
    /// Filled in as the translation goes.
    pub role: Role,
}

impl Step {
    pub fn new<'a>(job: &ReplicatedJob, patches: impl Iterator<Item = &'a JobTemplate>) -> Self {
        let mut template = job.template.clone();
        patches.for_each(|patch| merge_template(&mut template, patch));
        let ancestor = rules::ancestor_of(job).map(String::from);
        let wanted = ancestor.as_deref().and_then(rules::container_of).unwrap_or(NODE);
        let containers = &mut template.spec.template.spec.containers;
        let main =
            containers.remove(containers.iter().position(|container| container.name == wanted).unwrap_or(0));
        let mut role = Role::default();
        role.nodes = template.spec.parallelism.and_then(|count| rules::nodes(count).ok());
        Self {
            name: job.name.clone(),
            group: job.group_name.clone(),
            ancestor,
            depends_on: job.depends_on.clone(),
            template,
            gpu_resource: None,
            main,
            role,
        }
    }

    pub fn is(&self, ancestor: &str) -> bool {
        self.ancestor.as_deref() == Some(ancestor)
    }

    pub fn pod(&self) -> &PodSpec {
        &self.template.spec.template.spec
    }

    pub fn apply_trainer(&mut self, trainer: &Trainer) {
        let main = &mut self.main;
        main.image = trainer.image.clone().or(main.image.take());
        trainer.command.iter().for_each(|command| main.command.clone_from(command));
        trainer.args.iter().for_each(|args| main.args.clone_from(args));
        if let Some(given) = trainer.resources_per_node.clone() {
            main.resources.requests.extend(given.requests);
            main.resources.limits.extend(given.limits);
            for claim in given.claims.into_iter().flatten() {
                let claims = main.resources.claims.get_or_insert_default();
                claims.retain(|other| other["name"] != claim["name"]);
                claims.push(claim);
            }
        }
        set_variables(main, &trainer.env);
    }

    pub fn apply_initializer(&mut self, initializer: &Initializer) {
        let uri = initializer.storage_uri.iter().map(|uri| Variable::new("STORAGE_URI", uri));
        set_variables(&mut self.main, &Vec::from_iter(uri.chain(initializer.env.iter().cloned())));
        self.main
            .env_from
            .extend(initializer.secret_ref.iter().map(|secret| json!({"secretRef": {"name": secret.name}})));
    }

    /// An amount from a flag is both the request and the limit.
    pub fn apply_flags(&mut self, flags: &Role) {
        let given = &flags.resources;
        self.gpu_resource =
            self.main.resources.names().find(|name| resources::is_gpu(name)).map(String::from);
        let is_named = given.name.is_some();
        self.main.resources.remove(|name| {
            (name == resources::CPU && (is_named || given.cpus.is_some()))
                || (name == resources::MEMORY && (is_named || given.memory.is_some()))
                || (resources::is_gpu(name) && (is_named || given.gpus.is_some()))
        });
        self.role.resources = given.clone();
        self.role.nodes = flags.nodes.or(self.role.nodes);
        self.main.image = flags.image.clone().or(self.main.image.take());
        // They keep their place, since others may refer to them.
        let literal = |(name, value): (&String, &String)| Variable::new(name, &value.replace('$', "$$"));
        set_variables(&mut self.main, &Vec::from_iter(flags.env.iter().map(literal)));
    }

    /// Takes in another step, whose pods are to be the same ones. Where they differ, this one's values stand.
    pub fn absorb(&mut self, mut other: Self) {
        merge_template(&mut other.template, &self.template);
        merge_container(&mut other.main, &self.main);
        other.main.env_from.extend(self.main.env_from.iter().cloned());
        other.main.name.clone_from(&self.main.name);
        other.main.image = self.main.image.take().or(other.main.image);
        if self.main.resources.names().next().is_some() {
            other.main.resources = self.main.resources.clone();
        }
        other.template.spec.backoff_limit =
            self.template.spec.backoff_limit.or(other.template.spec.backoff_limit);
        other.template.spec.rest.extend(self.template.spec.rest.clone());
        (self.template, self.main) = (other.template, other.main);
        self.depends_on.extend(other.depends_on);
    }
}

fn set_variables(container: &mut Container, variables: &[Variable]) {
    merge_by(&mut container.env, variables, |variable| &variable.name, Clone::clone_from);
}

fn merge_by<T: Clone>(items: &mut Vec<T>, patches: &[T], key: fn(&T) -> &str, merge: fn(&mut T, &T)) {
    for patch in patches {
        match items.iter_mut().rfind(|item| key(item) == key(patch)) {
            Some(item) => merge(item, patch),
            None => items.push(patch.clone()),
        }
    }
}

pub fn merge_metadata(metadata: &mut Metadata, patch: &Metadata) {
    metadata.labels.extend(patch.labels.clone());
    metadata.annotations.extend(patch.annotations.clone());
}

/// Kubernetes' strategic merge, for the fields that a patch may have.
fn merge_template(template: &mut JobTemplate, patch: &JobTemplate) {
    merge_metadata(&mut template.metadata, &patch.metadata);
    merge_metadata(&mut template.spec.template.metadata, &patch.spec.template.metadata);
    let (pod, patch) = (&mut template.spec.template.spec, &patch.spec.template.spec);
    pod.termination_grace_period_seconds =
        patch.termination_grace_period_seconds.or(pod.termination_grace_period_seconds);
    merge_by(&mut pod.containers, &patch.containers, |container| &container.name, merge_container);
    merge_by(&mut pod.init_containers, &patch.init_containers, name_of, merge_keys);
    // A volume has one source.
    merge_by(&mut pod.volumes, &patch.volumes, name_of, Clone::clone_from);
    merge_keys(&mut pod.rest, &patch.rest);
}

fn merge_container(container: &mut Container, patch: &Container) {
    set_variables(container, &patch.env);
    merge_by(
        &mut container.volume_mounts,
        &patch.volume_mounts,
        |mount| &mount.mount_path,
        Clone::clone_from,
    );
    merge_keys(&mut container.rest, &patch.rest);
}

fn merge_keys(keys: &mut Rest, patch: &Rest) {
    for (key, patch) in patch {
        let identity = match key.as_str() {
            "env" | "imagePullSecrets" | "schedulingGates" => Some("name"),
            "volumeMounts" => Some("mountPath"),
            _ => None,
        };
        match (keys.entry(key).or_insert(Value::Null), patch, identity) {
            (Value::Object(keys), Value::Object(patch), _) => merge_keys(keys, patch),
            (Value::Array(items), Value::Array(patches), Some(identity)) => {
                items.retain(|item| patches.iter().all(|patch| patch[identity] != item[identity]));
                items.extend(patches.iter().cloned());
            }
            // Other lists are replaced whole, tolerations among them.
            (value, ..) => *value = patch.clone(),
        }
    }
}
