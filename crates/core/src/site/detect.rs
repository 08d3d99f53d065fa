//! Tells which of a team's clusters a machine belongs to.

use super::Machine;
use super::python_re::PythonRegex;
use super::tree::{Content, YamlNode, normal};
use crate::{At, Invalid};

const CONDITIONS: [&str; 4] = ["hostname", "variable", "path", "slurm_cluster"];

/// Whether any of these rules has all of its conditions met.
pub(super) fn matches(rules: &YamlNode, machine: &dyn Machine) -> Result<bool, Invalid> {
    for (index, rule) in rules.items().iter().enumerate() {
        let is_listed = matches!(rules.content, Content::List(_));
        let place = |invalid: Invalid| if is_listed { invalid.at(&index.to_string()) } else { invalid };
        let conditions = rule.entries().map_err(|invalid| place(invalid.help(EXAMPLE)))?;
        let mut holds = !conditions.is_empty();
        for (key, value) in conditions {
            holds &= meets(key, value, holds.then_some(machine)).at(key).map_err(place)?;
        }
        if holds {
            return Ok(true);
        }
    }
    Ok(false)
}

const EXAMPLE: &str = r"write a rule like {hostname: '\.hpc\.example\.org$'}";

/// With no machine, as after a condition that has failed, it is only checked for mistakes.
fn meets(key: &str, value: &YamlNode, machine: Option<&dyn Machine>) -> Result<bool, Invalid> {
    let condition = normal(key);
    if condition != "env" && !CONDITIONS.contains(&condition.as_str()) {
        return Err(Invalid::unknown("condition", key, CONDITIONS));
    }
    let text = value.text()?;
    if text.is_empty() {
        return Err(Invalid::new("this condition is empty").help(EXAMPLE));
    }
    let pattern = (condition == "hostname").then(|| PythonRegex::new(text)).transpose()?;
    let Some(machine) = machine else { return Ok(false) };
    Ok(match (pattern, condition.as_str(), text.split_once('=')) {
        (Some(pattern), ..) => {
            pattern.is_in(&machine.host_name())? || pattern.is_in(&machine.full_host_name())?
        }
        (_, "path", _) => machine.has_path(text),
        (_, "slurm_cluster", _) => {
            machine.slurm_cluster().is_some_and(|name| name.eq_ignore_ascii_case(text))
        }
        (.., Some((variable, value))) => machine.variable(variable).as_deref() == Some(value),
        (.., None) => machine.variable(text).is_some_and(|value| !value.is_empty()),
    })
}

/// The clusters that AudioCraft can tell, in the order that it tries them.
pub(super) const AUDIOCRAFT_CLUSTERS: [&str; 4] = ["aws", "fair", "rsc", "darwin"];

pub(super) fn is_audiocraft_cluster(cluster: &str, machine: &dyn Machine) -> bool {
    match cluster {
        "aws" => machine.kernel_release().ends_with("-aws") || machine.full_host_name().contains(".ec2"),
        "fair" => machine.full_host_name().ends_with(".fair"),
        "rsc" => machine.full_host_name().ends_with(".facebook.com"),
        _ => cfg!(target_os = "macos"),
    }
}
