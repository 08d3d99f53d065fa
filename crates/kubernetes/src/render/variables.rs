//! Keeps the values of variables that a patch sets out of the Jobs, which more people may read than Secrets.

use serde_json::{Value, json};

use super::template::{identity, items, merge};

/// Moves each container's written-out values into `secret`, and refers to them there.
pub fn hide(pod: &mut Value, secret: &mut Value) {
    for list in ["initContainers", "containers"] {
        let lists = items(pod["spec"].get_mut(list)).filter_map(|container| container.get_mut("env"));
        for variables in lists.filter_map(Value::as_array_mut) {
            *variables = variables.drain(..).flat_map(|variable| hidden(variable, secret)).collect();
        }
    }
}

/// The kubelet fills in `$(NAME)` only in a value that is written out. So the texts around such references become
/// variables of their own, which come first.
fn hidden(mut variable: Value, secret: &mut Value) -> Vec<Value> {
    let value =
        variable["value"].as_str().filter(|value| !value.is_empty() && !identity().contains(&variable));
    let Some(parts) = value.map(parts) else { return vec![variable] };
    let mut keep = |text: &str| {
        let number = secret["stringData"].as_object().map_or(0, |keys| keys.len());
        let key = format!("variable-{number}");
        secret["stringData"][&key] = text.into();
        (number, json!({"secretKeyRef": {"name": secret["metadata"]["name"], "key": key}}))
    };
    if let [ValuePart::Text(text)] = &parts[..] {
        merge(&mut variable, &json!({"value": null, "valueFrom": keep(text).1}));
        return vec![variable];
    }
    let mut variables = Vec::new();
    let references = parts.iter().map(|part| match part {
        ValuePart::Reference(name) => format!("$({name})"),
        ValuePart::Text(text) => {
            let (number, source) = keep(text);
            variables.push(json!({"name": format!("RUNYARD_PART_{number}"), "valueFrom": source}));
            format!("$(RUNYARD_PART_{number})")
        }
    });
    variable["value"] = String::from_iter(references).into();
    variables.push(variable);
    variables
}

enum ValuePart {
    Text(String),
    Reference(String),
}

/// Reads a value as the kubelet does: `$$` is a `$`, and any other `$` that starts no reference is text.
fn parts(mut value: &str) -> Vec<ValuePart> {
    let mut parts = Vec::new();
    while let Some(first) = value.chars().next() {
        if let Some((name, rest)) = value.strip_prefix("$(").and_then(|rest| rest.split_once(')')) {
            parts.push(ValuePart::Reference(name.into()));
            value = rest;
            continue;
        }
        value = value.strip_prefix("$$").unwrap_or(&value[first.len_utf8()..]);
        match parts.last_mut() {
            Some(ValuePart::Text(text)) => text.push(first),
            _ => parts.push(ValuePart::Text(first.into())),
        }
    }
    parts
}
