//! ditask's flags, which are also the keys of a task in a platform's spec.

use std::str::FromStr;

use runyard_core::Invalid;
use runyard_core::yaml::Source;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

/// A value as it is typed on the command line. A spec may also have a number or a list.
#[derive(Debug, Clone, PartialEq)]
pub struct FlagValue(pub String);

impl<'de> Deserialize<'de> for FlagValue {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let word = |value: &Value| match value {
            Value::String(text) => Ok(text.clone()),
            Value::Number(number) => Ok(number.to_string()),
            _ => Err(serde::de::Error::custom("write text, a number, or a list of those")),
        };
        Ok(Self(match Value::deserialize(deserializer)? {
            Value::Array(items) => items.iter().map(word).collect::<Result<Vec<_>, D::Error>>()?.join(","),
            value => word(&value)?,
        }))
    }
}

impl FlagValue {
    pub(super) fn items(&self) -> impl Iterator<Item = &str> {
        self.0.split(',').map(str::trim).filter(|item| !item.is_empty())
    }

    pub(super) fn numbers<T: FromStr>(&self, what: &str) -> Result<Vec<T>, Invalid> {
        let wrong =
            |item| Invalid::new(format!("`{item}` is not {what}")).help("separate whole numbers with commas");
        self.items().map(|item| item.parse().map_err(|_| wrong(item))).collect()
    }
}

/// None of them has its default applied yet.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(
    default,
    deny_unknown_fields,
    expecting = "a task: ditask's flags, such as `labels`, with their values"
)]
pub struct Flags {
    pub package: Option<String>,
    pub main: Option<String>,
    pub parallel_workers: Option<u32>,
    pub protocol: Option<String>,
    pub ports: Option<FlagValue>,
    pub attach_to: Option<FlagValue>,
    pub address: Option<String>,
    pub labels: Option<FlagValue>,
    pub node_ids: Option<FlagValue>,
    pub topology: Option<String>,
    pub mq_type: Option<String>,
    pub redis_host: Option<String>,
    pub redis_port: Option<FlagValue>,
    pub startup_interval: Option<f64>,
    /// ditask takes it from torch's old launcher, and does nothing with it.
    pub local_rank: Option<i64>,
}

impl Flags {
    /// To ditask, empty text is no value.
    pub(super) fn without_blanks(mut self) -> Self {
        for text in [&mut self.package, &mut self.main, &mut self.address, &mut self.redis_host] {
            text.take_if(|text| text.is_empty());
        }
        for list in [&mut self.ports, &mut self.attach_to, &mut self.labels, &mut self.node_ids] {
            list.take_if(|list| list.items().next().is_none());
        }
        self
    }
}

/// One task for each command that a platform starts, or each node that a backend supplies.
#[derive(Debug, Clone, Deserialize)]
#[serde(expecting = r#"a spec such as {"tasks": [{"labels": "learn"}]}"#)]
pub struct DitaskSpec {
    pub(super) tasks: Vec<Flags>,
}

impl DitaskSpec {
    pub fn parse(source: &Source) -> Result<Self, Invalid> {
        let spec: Self = source.parse()?;
        if spec.tasks.is_empty() {
            return Err(
                source.locate(Invalid::new("the spec has no task").help("add one for each node").at("tasks"))
            );
        }
        Ok(Self { tasks: spec.tasks.into_iter().map(Flags::without_blanks).collect() })
    }
}

/// The value, or else the first of the choices.
pub(super) fn choice<'a>(
    what: &str,
    value: Option<&'a str>,
    choices: &[&'a str],
) -> Result<&'a str, Invalid> {
    match value {
        Some(value) if !choices.contains(&value) => {
            Err(Invalid::unknown(what, value, choices.iter().copied()))
        }
        _ => Ok(value.unwrap_or(choices[0])),
    }
}
