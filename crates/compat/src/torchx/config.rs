//! `.torchxconfig`: defaults for `run`, for schedulers and for components.

use std::collections::BTreeMap;

use configparser::ini::Ini;
use runyard_core::Invalid;
use runyard_core::yaml::Source;

const DEFAULTS: &str = "DEFAULT";
pub(super) const TRACKERS: &str = "torchx:tracker";
/// What keys before the first section go into.
const NO_SECTION: &str = "\0";

pub(super) type Section = BTreeMap<String, String>;

#[derive(Debug, Clone, Default)]
pub struct TorchxConfig(BTreeMap<String, Section>);

impl TorchxConfig {
    /// Where two files give one key, the first wins.
    pub fn parse(files: &[Source]) -> Result<Self, Invalid> {
        let mut config = Self::default();
        for file in files.iter().rev() {
            let invalid = |problem: String| {
                Invalid::new(format!("{}: {problem}", file.name()))
                    .help("write `key = value` lines under a `[section]`")
            };
            let mut reader = Ini::new_cs();
            reader.set_default_section(NO_SECTION);
            reader.set_multiline(true);
            reader.set_inline_comment_symbols(Some(&[]));
            let sections =
                reader.read(file.text().replace("\r\n", "\n").replace('\r', "\n")).map_err(invalid)?;
            for (name, own) in &sections {
                for (key, value) in sections.get(DEFAULTS).into_iter().flatten().chain(own) {
                    let value = match value.as_deref().map(str::trim) {
                        _ if name == NO_SECTION => return Err(invalid(format!("`{key}` is in no section"))),
                        None => return Err(invalid(format!("`{key}` in [{name}] has no value"))),
                        Some(value) if value.replace("%%", "").contains("%(") => {
                            return Err(invalid(format!("`{key}` in [{name}] refers to another key"))
                                .help("write the value out"));
                        }
                        Some(value) => value.replace("%%", "%"),
                    };
                    // Trackers are found by the names of these keys.
                    let key = if name == TRACKERS { key.clone() } else { key.to_lowercase() };
                    config.0.entry(name.trim().to_lowercase()).or_default().insert(key, value);
                }
            }
        }
        Ok(config)
    }

    /// With its keys in lower case.
    pub(super) fn section(&self, name: &str) -> Section {
        self.0.get(&name.to_lowercase()).cloned().unwrap_or_default()
    }
}
