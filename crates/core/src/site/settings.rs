//! Reads each key of a cluster's entry into a [`Site`].

use indexmap::IndexMap;
use serde::Deserialize;

use super::python_re::Substitution;
use super::tree::{Content, YamlNode, normal};
use super::{Machine, Site};
use crate::check;
use crate::job::Resources;
use crate::runtime::Definition;
use crate::{At, Invalid};

/// The one setting that may also stand at the top of the file, for every cluster.
pub(super) const RUNTIMES: &str = "runtimes";
pub(super) const KEYS: [&str; 18] = [
    "detect",
    "backend",
    "login",
    "runs_dir",
    "dora_dir",
    "reference_dir",
    "partitions",
    "slurm_exclude",
    "dataset_mappers",
    "node_timeout",
    "setup",
    "options",
    "resources",
    "image",
    "mounts",
    "env",
    "secrets",
    RUNTIMES,
];

impl Site {
    /// `key` is one of [`KEYS`]. An error's field starts below it.
    pub(super) fn set(&mut self, key: &str, node: &YamlNode, machine: &dyn Machine) -> Result<(), Invalid> {
        let text = || Ok::<_, Invalid>(Some(node.text()?.trim().to_owned()).filter(|text| !text.is_empty()));
        match key {
            "backend" => self.backend = text()?,
            "login" => self.login = text()?,
            "runs_dir" => self.runs_dir = text()?.map(|path| folder(&path, machine)).transpose()?,
            "reference_dir" => self.reference_dir = text()?.map(|path| folder(&path, machine)).transpose()?,
            "partitions" => self.partitions = map(node, |_, value| commas(value))?,
            "slurm_exclude" => self.slurm_exclude = Some(commas(node)?).filter(|nodes| !nodes.is_empty()),
            "dataset_mappers" => {
                self.dataset_mappers = map(node, |pattern, replacement| {
                    Substitution::new(pattern, replacement.text()?).and_then(|_| owned(replacement))
                })?;
            }
            "node_timeout" => {
                self.node_timeout = text()?.map(|time| time.parse().map_err(Invalid::new)).transpose()?
            }
            "setup" => {
                self.setup = list(node, owned)?;
                check::setup(&self.setup)?;
            }
            "options" => self.options = map(node, |_, value| Ok(value.to_json()))?,
            "resources" => self.resources = map(node, |_, value| resources(value))?,
            "image" => self.image = text()?,
            "mounts" => self.mounts = list(node, |mount| mount.text()?.parse().map_err(Invalid::new))?,
            "env" => {
                self.env = map(node, |name, value| check::variable(name, value.text()?).and(owned(value)))?;
            }
            "secrets" => {
                self.secrets = list(node, owned)?;
                check::secrets(&self.secrets)?;
            }
            RUNTIMES => {
                let own = map(node, runtime)?;
                self.runtimes.retain(|shared, _| own.keys().all(|name| !name.eq_ignore_ascii_case(shared)));
                self.runtimes.extend(own);
            }
            _ => {}
        }
        Ok(())
    }
}

fn owned(node: &YamlNode) -> Result<String, Invalid> {
    node.text().map(str::to_owned)
}

fn map<T>(
    node: &YamlNode,
    read: impl Fn(&str, &YamlNode) -> Result<T, Invalid>,
) -> Result<IndexMap<String, T>, Invalid> {
    let entry = |(key, value): (&str, _)| Ok((key.to_owned(), read(key, value).at(key)?));
    node.entries()?.into_iter().map(entry).collect()
}

fn list<T>(node: &YamlNode, read: impl Fn(&YamlNode) -> Result<T, Invalid>) -> Result<Vec<T>, Invalid> {
    let items = node.items().iter().enumerate().filter(|(_, item)| !matches!(item.content, Content::Null));
    items.map(|(index, item)| read(item).at(&index.to_string())).collect()
}

/// Slurm's form of a list.
fn commas(node: &YamlNode) -> Result<String, Invalid> {
    Ok(list(node, |item| Ok(item.text()?.trim().to_owned()))?.join(","))
}

fn folder(path: &str, machine: &dyn Machine) -> Result<String, Invalid> {
    if path.contains("/$") || path.starts_with('$') {
        return Err(Invalid::new(format!("no shell reads {path}, so its `$` would be taken literally"))
            .help("write a variable like ${oc.env:USER}"));
    }
    let below_home = path.strip_prefix('~').filter(|rest| rest.is_empty() || rest.starts_with('/'));
    Ok(below_home.zip(machine.variable("HOME")).map_or_else(|| path.to_owned(), |(rest, home)| home + rest))
}

fn runtime(name: &str, node: &YamlNode) -> Result<Definition, Invalid> {
    let example = "name each runtime, like `runtimes: {speech: {depends: [torch], env: {NCCL_DEBUG: WARN}}}`";
    let mut definition = Definition::default();
    for (key, value) in node.entries().map_err(|invalid| invalid.help(example))? {
        match normal(key).as_str() {
            "depends" => list(value, owned).map(|depends| definition.depends = depends),
            "env" => map(value, |_, value| owned(value)).map(|env| definition.env = env),
            "image" => {
                owned(value).map(|image| definition.image = Some(image).filter(|image| !image.is_empty()))
            }
            "setup" => list(value, owned).map(|setup| definition.setup = setup),
            _ => Err(Invalid::unknown("key", key, ["depends", "env", "image", "setup"])),
        }
        .at(key)?;
    }
    definition.check(name).map(|()| definition)
}

fn resources(node: &YamlNode) -> Result<Resources, Invalid> {
    let example = "name each size, like `resources: {big: {cpus: 64, gpus: 8, memory: 500G}}`";
    let mut resources = Resources::default();
    for (key, value) in node.entries().map_err(|invalid| invalid.help(example))? {
        let (value, unreadable) = (value.to_json(), |error| Invalid::new(format!("{error}")).at(key));
        match normal(key).as_str() {
            "cpus" => resources.cpus = Deserialize::deserialize(value).map_err(unreadable)?,
            "gpus" => resources.gpus = Deserialize::deserialize(value).map_err(unreadable)?,
            "memory" => resources.memory = Deserialize::deserialize(value).map_err(unreadable)?,
            _ => return Err(Invalid::unknown("key", key, ["cpus", "gpus", "memory"]).at(key)),
        }
    }
    Ok(resources)
}
