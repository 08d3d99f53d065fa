//! Backends' options: how they are declared, and how flags and job files give them.

use std::collections::BTreeMap;

pub use runyard_core::job::Options;
use runyard_core::units::{Memory, Span};
use runyard_core::yaml::Source;
use runyard_core::{At, Invalid};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Kind {
    Text,
    /// `true` or `false`.
    Flag,
    Integer,
    Duration,
    Size,
    /// A list of text, or `a,b`.
    List,
    /// A list of text, or a line that is split as a shell would.
    Words,
    /// Keys with text, or `a=1,b=2`.
    Map,
    /// Any YAML or JSON.
    Yaml,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct OptionSpec {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: Kind,
    pub help: String,
    /// As it would be typed after `-o NAME=`.
    #[serde(default)]
    pub default: Option<String>,
    /// The only values that a text may have, if any are given.
    #[serde(default)]
    pub choices: Vec<String>,
}

impl OptionSpec {
    pub fn new(name: &str, kind: Kind, help: &str) -> Self {
        Self { name: name.to_owned(), kind, help: help.to_owned(), default: None, choices: Vec::new() }
    }

    pub fn of<T: OptionType>(name: &str, help: &str) -> Self {
        Self::new(name, T::KIND, help.trim()).choices(T::CHOICES)
    }

    pub fn default(mut self, default: &str) -> Self {
        self.default = Some(default.to_owned());
        self
    }

    pub fn choices(mut self, choices: &[&str]) -> Self {
        self.choices = choices.iter().map(ToString::to_string).collect();
        self
    }

    /// The value in its one form: text for durations and sizes, lists and maps of text.
    fn normalise(&self, value: &Value) -> Result<Value, String> {
        Ok(match (self.kind, value) {
            (Kind::Text, _) if !self.choices.is_empty() => {
                let choice = as_text(value)?.to_lowercase();
                self.choices
                    .contains(&choice)
                    .then_some(choice)
                    .ok_or(format!("use one of: {}", self.choices.join(", ")))?
                    .into()
            }
            (Kind::Text, _) => as_text(value)?.into(),
            (Kind::Flag, Value::Bool(_)) => value.clone(),
            (Kind::Flag, _) => match as_text(value)?.to_lowercase().as_str() {
                "true" | "yes" | "on" | "1" => true.into(),
                "false" | "no" | "off" | "0" => false.into(),
                _ => return Err("write true or false".to_owned()),
            },
            (Kind::Integer, _) => {
                as_text(value)?.trim().parse::<i64>().map_err(|_| "write a whole number")?.into()
            }
            (Kind::Duration, _) => as_text(value)?.parse::<Span>()?.to_string().into(),
            (Kind::Size, _) => as_text(value)?.parse::<Memory>()?.to_string().into(),
            (Kind::List | Kind::Words, Value::Array(items)) => {
                items.iter().map(as_text).collect::<Result<_, _>>()?
            }
            (Kind::List, _) => items(&as_text(value)?).collect(),
            (Kind::Words, _) => shlex::split(&as_text(value)?).ok_or("close its quotes")?.into(),
            (Kind::Map, Value::Object(entries)) => {
                // A label's value is often `true`.
                let text = |value: &Value| {
                    value.as_bool().map_or_else(|| as_text(value), |flag| Ok(flag.to_string()))
                };
                entries.iter().map(|(key, value)| Ok((key, text(value)?))).collect::<Result<_, String>>()?
            }
            (Kind::Map, _) => items(&as_text(value)?)
                .map(|item| item.split_once('='))
                .collect::<Option<_>>()
                .ok_or("write it like a=1,b=2")?,
            (Kind::Yaml, Value::String(text)) => {
                Source::new(&self.name, text).parse().map_err(|invalid| invalid.message)?
            }
            (Kind::Yaml, _) => value.clone(),
        })
    }
}

fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(|item| !item.is_empty())
}

fn as_text(value: &Value) -> Result<String, String> {
    match value {
        Value::String(text) if text.contains('\0') => Err("remove its NUL character".to_owned()),
        Value::String(text) => Ok(text.clone()),
        Value::Number(number) if !number.is_f64() => Ok(number.to_string()),
        // By now `1.10` is 1.1 and `no` is false.
        Value::Number(_) | Value::Bool(_) => Err("put it in quotes".to_owned()),
        _ => Err("write one value".to_owned()),
    }
}

/// A type that a field of [`declare_options!`](crate::declare_options) may have.
pub trait OptionType: DeserializeOwned {
    const KIND: Kind;
    const CHOICES: &[&str] = &[];
}

impl<T: OptionType> OptionType for Option<T> {
    const KIND: Kind = T::KIND;
    const CHOICES: &[&str] = T::CHOICES;
}

/// What a shell would split a line into.
#[derive(Debug, Default, Deserialize)]
pub struct Words(pub Vec<String>);

macro_rules! option_types {
    ($($type:ty => $kind:ident),*) => { $(impl OptionType for $type { const KIND: Kind = Kind::$kind; })* };
}

option_types!(
    String => Text, bool => Flag, i64 => Integer, Span => Duration, Memory => Size,
    Vec<String> => List, Words => Words, BTreeMap<String, String> => Map, Value => Yaml
);

/// Declares a struct with a field for each option. A field's one line of documentation is the option's help, and the
/// text after `=` is its default, as it would be typed.
#[macro_export]
macro_rules! declare_options {
    ($(#[$meta:meta])* $vis:vis struct $name:ident {
        $(#[doc = $help:literal] $field:ident: $type:ty $(= $default:literal)?,)*
    }) => {
        $(#[$meta])*
        $vis struct $name { $(#[doc = $help] pub $field: $type,)* }

        impl $name {
            pub fn specs() -> Vec<$crate::options::OptionSpec> {
                vec![$($crate::options::OptionSpec::of::<$type>(stringify!($field), $help)$(.default($default))?),*]
            }

            /// From options that have been resolved, as a plan's have. One that the plan lacks is empty.
            pub fn of(options: &$crate::options::Options) -> Self {
                Self { $($field: $crate::options::read(options, stringify!($field)),)* }
            }
        }
    };
}

/// Declares the values that an option may have, each with its word.
#[macro_export]
macro_rules! declare_choices {
    ($vis:vis enum $name:ident { $($variant:ident = $word:literal),* $(,)? }) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq, ::serde::Deserialize)]
        $vis enum $name { $(#[serde(rename = $word)] $variant),* }

        impl $crate::options::OptionType for $name {
            const KIND: $crate::options::Kind = $crate::options::Kind::Text;
            const CHOICES: &[&str] = &[$($word),*];
        }
    };
}

/// An empty text counts as none, so that `-o NAME=` undoes a job file's value.
#[doc(hidden)]
pub fn read<T: OptionType + Default>(options: &Options, name: &str) -> T {
    let value = options.get(name).filter(|value| T::KIND != Kind::Text || *value != "");
    value.and_then(|value| T::deserialize(value).ok()).unwrap_or_default()
}

declare_options! {
    /// Every remote backend has these, and may declare one again with another default. The client and the agent act on them.
    pub struct RemoteOptions {
        /// Another runyard binary for the nodes, such as a static one for their CPU architecture
        agent: Option<String>,
        /// The network interface on which nodes reach each other
        interface: Option<String>,
        /// How long the first node waits for the last
        gather_timeout: Option<Span> = "10m",
        /// The largest code snapshot to take
        snapshot_limit: Option<Memory> = "256MiB",
    }
}

/// Checks the given options, and adds the defaults. `node-selector` means `node_selector`.
pub fn resolve(backend: &str, specs: &[OptionSpec], given: &Options) -> Result<Options, Invalid> {
    let defaults: Options =
        specs.iter().filter_map(|spec| Some((spec.name.clone(), spec.default.clone()?.into()))).collect();
    let mut options = Options::new();
    for (typed, value) in defaults.iter().chain(given) {
        let name = name_of(typed);
        let unknown = || {
            Invalid::unknown(&format!("{backend} option"), typed, specs.iter().map(|spec| spec.name.as_str()))
        };
        let checked = specs.iter().find(|spec| spec.name == name).ok_or_else(unknown).and_then(|spec| {
            spec.normalise(value).map_err(|help| {
                Invalid::new(format!("the {backend} option `{name}` cannot be {value}")).help(help)
            })
        });
        options.insert(name, checked.at(typed).at(backend).at("options")?);
    }
    Ok(options)
}

/// An option's own name, however it was spelled.
pub fn name_of(typed: &str) -> String {
    typed.to_lowercase().replace('-', "_")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn resolved(kind: Kind, value: Value) -> Result<Value, Invalid> {
        let given = Options::from([("An-Option".to_owned(), value)]);
        resolve("test", &[OptionSpec::new("an_option", kind, "")], &given)
            .map(|options| options["an_option"].clone())
    }

    #[test]
    fn a_flags_text_and_a_files_value_give_the_same_option() {
        for (kind, typed, written) in [
            (Kind::Text, "7", json!(7)),
            (Kind::Flag, "Yes", json!(true)),
            (Kind::Integer, "7", json!(7)),
            (Kind::Duration, "90s", json!("0:01:30")),
            (Kind::Size, "1G", json!("1024 MiB")),
            (Kind::List, "a, b", json!(["a", "b"])),
            (Kind::Words, "--comment 'a b'", json!(["--comment", "a b"])),
            (Kind::Map, "a=1,b=true", json!({"a": 1, "b": true})),
            (Kind::Yaml, "{a: [1]}", json!({"a": [1]})),
        ] {
            assert_eq!(resolved(kind, typed.into()).unwrap(), resolved(kind, written).unwrap(), "{kind:?}");
        }
    }

    #[test]
    fn wrong_values_and_names_say_what_to_write() {
        assert_eq!(resolved(Kind::Text, json!(1.1)).unwrap_err().help.unwrap(), "put it in quotes");
        assert_eq!(resolved(Kind::Map, json!("a")).unwrap_err().help.unwrap(), "write it like a=1,b=2");
        let given = Options::from([("interfase".to_owned(), json!("ib0"))]);
        let invalid = resolve("test", &RemoteOptions::specs(), &given).unwrap_err();
        assert_eq!(invalid.help.unwrap(), "did you mean `interface`?");
        assert_eq!(invalid.field, ["options", "test", "interfase"]);
    }
}
