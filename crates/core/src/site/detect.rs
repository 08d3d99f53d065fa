//! Tells which of a team's clusters a machine belongs to.

use super::Machine;
use super::python_re::PythonRegex;
use super::tree::{Content, YamlNode, normal};
use crate::Invalid;

const CONDITIONS: [&str; 4] = ["hostname", "variable", "path", "slurm_cluster"];

/// Whether any of these rules has all of its conditions met.
pub(super) fn matches(rules: &YamlNode, machine: &dyn Machine) -> Result<bool, Invalid> {
    for (index, rule) in rules.items().iter().enumerate() {
        let is_listed = matches!(rules.content, Content::List(_));
        let place = |invalid: Invalid| if is_listed { invalid.at(&index.to_string()) } else { invalid };
        let conditions = rule.entries().map_err(|invalid| place(invalid.help(EXAMPLE)))?;
        let mut holds = !conditions.is_empty();
        for (key, value) in conditions {
            let condition = DetectRule::read(key, value).map_err(|invalid| place(invalid.at(key)))?;
            holds = holds && condition.holds(machine).map_err(|invalid| place(invalid.at(key)))?;
        }
        if holds {
            return Ok(true);
        }
    }
    Ok(false)
}

const EXAMPLE: &str = r"write a rule like {hostname: '\.hpc\.example\.org$'}";

enum DetectRule<'a> {
    HostName(Box<PythonRegex>),
    /// `NAME` or `NAME=VALUE`.
    Variable(&'a str),
    Path(&'a str),
    SlurmCluster(&'a str),
}

impl<'a> DetectRule<'a> {
    fn read(key: &str, value: &'a YamlNode) -> Result<Self, Invalid> {
        let text = || match value.text()? {
            "" => Err(Invalid::new("this condition is empty").help(EXAMPLE)),
            text => Ok(text),
        };
        Ok(match normal(key).as_str() {
            "hostname" => Self::HostName(Box::new(PythonRegex::new(text()?)?)),
            "variable" | "env" => Self::Variable(text()?),
            "path" => Self::Path(text()?),
            "slurm_cluster" => Self::SlurmCluster(text()?),
            _ => return Err(Invalid::unknown("condition", key, CONDITIONS)),
        })
    }

    fn holds(&self, machine: &dyn Machine) -> Result<bool, Invalid> {
        Ok(match self {
            Self::HostName(pattern) => {
                pattern.is_in(&machine.host_name())? || pattern.is_in(&machine.full_host_name())?
            }
            Self::Variable(text) => match text.split_once('=') {
                Some((name, value)) => machine.variable(name).as_deref() == Some(value),
                None => machine.variable(text).is_some_and(|value| !value.is_empty()),
            },
            Self::Path(path) => machine.has_path(path),
            Self::SlurmCluster(name) => {
                machine.slurm_cluster().is_some_and(|cluster| cluster.eq_ignore_ascii_case(name))
            }
        })
    }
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
