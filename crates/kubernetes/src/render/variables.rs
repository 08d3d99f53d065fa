//! Keeps the values of variables that a patch sets out of the Jobs, which more people may read than Secrets.

use serde_json::{Value, json};

use super::template::{identity, items};

/// Moves each container's written-out values into `secret`, and refers to them there.
pub fn hide(pod: &mut Value, secret: &mut Value) {
    for list in ["initContainers", "containers"] {
        let variables =
            items(pod["spec"].get_mut(list)).flat_map(|container| items(container.get_mut("env")));
        for variable in variables.filter(|variable| !identity().contains(variable)) {
            // The kubelet fills in `$(NAME)` only in a value that is written out.
            let is_plain = |value: &&str| !value.is_empty() && !value.replace("$$", "").contains("$(");
            let Some(value) = variable["value"].as_str().filter(is_plain) else { continue };
            let key = format!("variable-{}", secret["stringData"].as_object().map_or(0, |keys| keys.len()));
            secret["stringData"][&key] = value.replace("$$", "$").into();
            let source = json!({"secretKeyRef": {"name": secret["metadata"]["name"], "key": key}});
            super::template::merge(variable, &json!({"value": null, "valueFrom": source}));
        }
    }
}
