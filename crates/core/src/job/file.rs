//! Writes a job as a job file.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Job;

/// Keys under these are the user's own, and so are kept whatever their values.
const FREE_FORM: [&str; 3] = ["env", "options", "grid"];

/// Unlike a [`Value`], it keeps the order of keys, which is that of the roles' ranks.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Tree {
    Mapping(IndexMap<String, Tree>),
    Leaf(Value),
}

impl Tree {
    /// Returns whether anything is left.
    fn prune(&mut self) -> bool {
        match self {
            Self::Mapping(entries) => {
                entries.retain(|key, value| match value {
                    Self::Mapping(own) if FREE_FORM.contains(&key.as_str()) => !own.is_empty(),
                    _ => value.prune(),
                });
                !entries.is_empty()
            }
            Self::Leaf(Value::Array(items)) => !items.is_empty(),
            Self::Leaf(value) => !matches!(value, Value::Null | Value::Bool(false)),
        }
    }
}

impl Job {
    /// YAML with only the keys that say something.
    pub fn to_file(&self) -> std::io::Result<String> {
        let mut tree: Tree = serde_json::from_str(&serde_json::to_string(self)?)?;
        tree.prune();
        serde_saphyr::to_string(&tree).map_err(std::io::Error::other)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::yaml::Source;

    #[test]
    fn the_file_reads_back_as_the_same_job() {
        let typed = r#"{roles: {z: {command: [a, "007", "no", "", "x: y\n#"], nodes: "1:2"}, env: {command: b, env: {A: ""}}},
            options: {docker: {entrypoint: false}}, grace: 90s, resources: {memory: 1536M}}"#;
        let job: Job = Source::new("job", typed).parse().unwrap();
        let file = job.to_file().unwrap();
        let again: Job = Source::new("file", &*file).parse().unwrap();
        assert_eq!(Vec::from_iter(again.roles.keys()), ["z", "env"]);
        assert_eq!(again, job, "{file}");
        assert!(!file.contains("secrets"), "{file}");
    }
}
