//! The options that become parts of a pod.

use std::path::Path;

use indexmap::IndexMap;

use runyard_core::job::Options;
use runyard_core::{Invalid, Plan};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::api::names::ROOT_DIR;
use crate::options::{KubernetesOptions, refuse};

/// The user and group ids, or none for the image's own.
pub fn user(options: &Options) -> Result<Option<(u32, u32)>, Invalid> {
    let Some(user) = KubernetesOptions::of(options).user.filter(|user| user != "image") else {
        return Ok(None);
    };
    let (uid, gid) = user.split_once(':').unwrap_or((&user, &user));
    let wrong = || refuse("user", &format!("cannot be `{user}`"), "write UID, UID:GID or `image`");
    uid.parse().ok().zip(gid.parse().ok()).map(Some).ok_or_else(wrong)
}

/// An option that is a list of mappings. One mapping alone is taken as a list of one.
pub fn mappings(option: &Value, name: &str, example: &str) -> Result<Vec<Map<String, Value>>, Invalid> {
    let items = match option {
        Value::Null => &[],
        Value::Array(items) => &items[..],
        item => std::slice::from_ref(item),
    };
    let mappings = items.iter().map(|item| item.as_object().cloned()).collect::<Option<_>>();
    mappings.ok_or_else(|| refuse(name, "has the wrong form", &format!("write it like {example}")))
}

/// One role's entry in the `roles` option.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RoleSettings {
    /// Applied before the run's own.
    pub pod_patch: Map<String, Value>,
    pub job_metadata: Map<String, Value>,
    /// What the agent's container is called once it has been patched.
    pub container: Option<String>,
}

pub fn role(plan: &Plan, name: &str) -> Result<RoleSettings, Invalid> {
    let example = "write it like {ROLE: {pod_patch: {spec: {schedulerName: volcano}}}}";
    let mut roles: IndexMap<String, RoleSettings> = match KubernetesOptions::of(&plan.options).roles {
        Value::Null => IndexMap::new(),
        roles => Deserialize::deserialize(roles)
            .map_err(|error| refuse("roles", &format!("has the wrong form: {error}"), example))?,
    };
    let known = || plan.roles.iter().map(|role| role.name.as_str());
    match roles.keys().find(|given| known().all(|role| role != *given)) {
        Some(other) => {
            Err(Invalid::unknown("role", other, known()).at(other).at("roles").at("kubernetes").at("options"))
        }
        None => Ok(roles.swap_remove(name).unwrap_or_default()),
    }
}

/// A pod's volume, and where its container has it.
pub struct Volume {
    pub source: Value,
    pub mount: Value,
}

/// The job's mounts, and the `claims` and `volumes` options.
pub fn volumes(plan: &Plan) -> Result<Vec<Volume>, Invalid> {
    let (options, mut volumes) = (KubernetesOptions::of(&plan.options), Vec::new());
    for mount in &plan.mounts {
        volumes.push(Volume {
            source: json!({"hostPath": {"path": mount.source}}),
            mount: json!({"mountPath": mount.target, "readOnly": mount.read_only}),
        });
    }
    for claim in &options.claims {
        let mount: runyard_core::job::Mount = claim.parse().map_err(|_| {
            refuse("claims", &format!("cannot hold `{claim}`"), "write NAME:/PATH or NAME:/PATH:ro")
        })?;
        volumes.push(Volume {
            source: json!({"persistentVolumeClaim": {"claimName": mount.source}}),
            mount: json!({"mountPath": mount.target, "readOnly": mount.read_only}),
        });
    }
    let example = "[{mountPath: /data, nfs: {server: files, path: /data}}]";
    for mut source in mappings(&options.volumes, "volumes", example)? {
        let take = |key| source.remove_entry(key);
        let mount: Value = ["mountPath", "subPath", "readOnly"].into_iter().filter_map(take).collect();
        if !mount["mountPath"].is_string() {
            return Err(refuse(
                "volumes",
                "has a volume with no mountPath",
                &format!("write it like {example}"),
            ));
        }
        volumes.push(Volume { source: source.into(), mount });
    }
    for (number, Volume { source, mount }) in volumes.iter_mut().enumerate() {
        if let Some(path) = mount["mountPath"].as_str().filter(|path| Path::new(path) == Path::new(ROOT_DIR))
        {
            return Err(Invalid::new(format!("{path} is runyard's own folder in a pod"))
                .help("mount it at another path"));
        }
        let name = source.get("name").cloned().unwrap_or_else(|| format!("volume-{number}").into());
        (source["name"], mount["name"]) = (name.clone(), name);
    }
    Ok(volumes)
}
