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

impl From<&str> for FlagValue {
    fn from(typed: &str) -> Self {
        Self(typed.to_owned())
    }
}

// None of them has its default applied yet. The fields' comments are the help of `runyard ditask`.
#[derive(Debug, Clone, Default, Deserialize, clap::Args)]
#[group(skip)]
#[serde(
    default,
    deny_unknown_fields,
    expecting = "a task: ditask's flags, such as `labels`, with their values"
)]
pub struct Flags {
    /// The code: a folder or a zip file [default: the current folder]
    #[arg(short, long, value_name = "PATH")]
    pub package: Option<String>,
    /// The function that each worker calls [default: main, in the module named after the package]
    #[arg(short, long, value_name = "MODULE.FUNCTION")]
    pub main: Option<String>,
    /// Workers on each node [default: 1]
    #[arg(long, value_name = "N")]
    pub parallel_workers: Option<u32>,
    /// Whom workers attach to [default: alone]
    #[arg(long, value_parser = ["alone", "mesh", "star"])]
    pub topology: Option<String>,
    /// What other commands attach by [default: tcp]
    #[arg(long, value_parser = ["tcp", "ipc"])]
    pub protocol: Option<String>,
    /// One port to count up from, or one for each worker [default: 50515, and 15151 on Slurm]
    #[arg(long, value_name = "PORT,...")]
    pub ports: Option<FlagValue>,
    /// Where workers listen. Give it to let other machines attach [default: loopback]
    #[arg(long, value_name = "HOST")]
    pub address: Option<String>,
    /// Other commands' workers, such as tcp://10.0.0.4:50515
    #[arg(long, value_name = "ADDRESS,...")]
    pub attach_to: Option<FlagValue>,
    /// Labels for every worker
    #[arg(long, value_name = "LABEL,...")]
    pub labels: Option<FlagValue>,
    /// One id to count up from, or one for each worker [default: 0]
    #[arg(long, value_name = "ID,...", allow_hyphen_values = true)]
    pub node_ids: Option<FlagValue>,
    /// nng for direct connections, or redis [default: nng]
    #[arg(long, value_name = "TYPE")]
    pub mq_type: Option<String>,
    /// The Redis server [default: the URL in RUNYARD_BUS_REDIS]
    #[arg(long, value_name = "HOST")]
    pub redis_host: Option<String>,
    /// Its port [default: 6379]
    #[arg(long, value_name = "PORT")]
    pub redis_port: Option<FlagValue>,
    /// Time between the starts of a node's workers [default: 1 for a program that uses DI-engine, else 0]
    #[arg(long, value_name = "SECONDS")]
    pub startup_interval: Option<f64>,
    /// Ignored, as by ditask
    #[arg(long = "local_rank", value_name = "N")]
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
