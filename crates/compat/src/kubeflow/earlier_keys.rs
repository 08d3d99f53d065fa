//! Rewrites what Trainer 2.0 and 2.1 had in place of `runtimePatches`, under the same API version.

use runyard_core::Invalid;
use serde_json::{Map, Value, json};

const SPEC_OVERRIDES: &str = "podSpecOverrides";
const TEMPLATE_OVERRIDES: &str = "podTemplateOverrides";

/// `spec` is a TrainJob's. The overrides come before its own patches, in their order.
pub(super) fn upgrade(spec: &mut Map<String, Value>) -> Result<(), Invalid> {
    let patch = |manager: String, template: Value| json!({"manager": manager, "trainingRuntimeSpec": {"template": template}});
    let mut patches = Vec::new();
    let metadata =
        Map::from_iter(["labels", "annotations"].into_iter().filter_map(|key| spec.remove_entry(key)));
    if !metadata.is_empty() {
        patches.push(patch("labels".to_owned(), json!({"metadata": metadata})));
    }
    for key in [SPEC_OVERRIDES, TEMPLATE_OVERRIDES] {
        let Some(overrides) = spec.remove(key) else { continue };
        let unreadable = || {
            let help = "write a list whose items each have `targetJobs: [{name: node}]`";
            Invalid::new("it does not say which jobs to change").help(help).at(key)
        };
        for (number, item) in overrides.as_array().ok_or_else(unreadable)?.iter().enumerate() {
            let mut pod = item.as_object().cloned().ok_or_else(unreadable)?;
            let Some(Value::Array(targets)) = pod.remove("targetJobs") else { return Err(unreadable()) };
            let pod = if key == SPEC_OVERRIDES { json!({"spec": pod}) } else { pod.into() };
            let job = |target: &Value| {
                let name = target["name"].as_str().ok_or_else(unreadable)?;
                Ok(json!({"name": name, "template": {"spec": {"template": pod}}}))
            };
            let jobs = targets.iter().map(job).collect::<Result<Vec<_>, Invalid>>()?;
            patches.push(patch(format!("{key}-{number}"), json!({"spec": {"replicatedJobs": jobs}})));
        }
    }
    if !patches.is_empty()
        && let Value::Array(own) = spec.entry("runtimePatches").or_insert(json!([]))
    {
        own.splice(0..0, patches);
    }
    Ok(())
}
