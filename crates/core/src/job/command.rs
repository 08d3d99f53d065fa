//! Values that are written either as one string or as a list.

use std::fmt;

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::de::{self, Deserializer, SeqAccess, Visitor};
use serde::{Deserialize, Serialize};
use serde_saphyr::Spanned;

/// Variables in the order that they were written.
pub type Env = IndexMap<String, String>;

/// A program and its arguments, or a line for the shell.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(untagged)]
#[non_exhaustive]
pub enum Command {
    /// Never given to a shell. A `.py` file, or `-m MODULE`, runs under Python.
    Words(#[schemars(with = "Vec<Word>")] Vec<String>),
    /// Given to `sh -c`.
    Shell(String),
}

impl Command {
    /// Its words, or its one shell line.
    pub(crate) fn texts(&self) -> &[String] {
        match self {
            Self::Words(words) => words,
            Self::Shell(line) => std::slice::from_ref(line),
        }
    }

    /// The words of the command. Those of a shell line are a best guess, good for warnings only.
    pub fn words(&self) -> Vec<String> {
        match self {
            Self::Words(words) => words.clone(),
            Self::Shell(line) => shlex::split(line).unwrap_or_default(),
        }
    }
}

impl fmt::Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Shell(line) => f.write_str(line),
            Self::Words(words) => {
                let quoter = shlex::Quoter::new().allow_nul(true);
                f.write_str(&quoter.join(words.iter().map(String::as_str)).map_err(|_| fmt::Error)?)
            }
        }
    }
}

impl<'de> Deserialize<'de> for Command {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer
            .deserialize_any(TextOrList("a list such as [train.py, --lr, 0.1], or a quoted shell line"))
    }
}

pub(crate) fn one_or_many<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    as_list(deserializer, "a list of names such as [fetch]")
}

pub(crate) fn lines<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    as_list(deserializer, "a list of shell lines such as [module load cuda]")
}

/// `null` leaves a variable out, as `None` does in Python. `NAME:` with nothing after it is an empty text.
pub(crate) fn variables<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Env, D::Error> {
    let given = IndexMap::<String, Spanned<Nullable>>::deserialize(deserializer)?;
    let text = |Spanned { value, defined, .. }: Spanned<Nullable>| {
        value.0.or_else(|| (defined.line() > 0 && defined.span().is_empty()).then(String::new))
    };
    Ok(given.into_iter().filter_map(|(name, value)| Some((name, text(value)?))).collect())
}

/// Inside a [`Spanned`], an `Option` cannot be read from JSON.
struct Nullable(Option<String>);

impl<'de> Deserialize<'de> for Nullable {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_option(Self(None))
    }
}

impl<'de> Visitor<'de> for Nullable {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("text")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self, E> {
        Ok(Self(Some(text.to_owned())))
    }

    fn visit_some<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer).map(|text| Self(Some(text)))
    }

    fn visit_none<E: de::Error>(self) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_unit<E: de::Error>(self) -> Result<Self, E> {
        Ok(self)
    }
}

fn as_list<'de, D: Deserializer<'de>>(
    deserializer: D,
    expected: &'static str,
) -> Result<Vec<String>, D::Error> {
    Ok(match deserializer.deserialize_any(TextOrList(expected))? {
        Command::Words(items) => items,
        Command::Shell(item) => vec![item],
    })
}

/// `#[serde(untagged)]` would read `007` as a number before it became text again.
struct TextOrList(&'static str);

impl<'de> Visitor<'de> for TextOrList {
    type Value = Command;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Command, E> {
        Ok(Command::Shell(text.to_owned()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Command, A::Error> {
        Vec::deserialize(de::value::SeqAccessDeserializer::new(list)).map(Command::Words)
    }
}

/// Text. Anything unquoted, such as `007` or `no`, is kept as typed.
#[derive(JsonSchema)]
#[schemars(extend("type" = ["string", "number", "boolean", "null"]))]
pub(crate) struct Word;

/// One text, or a list of them.
#[derive(JsonSchema)]
#[schemars(extend("type" = ["string", "array"], "items" = {"type": "string"}))]
pub(crate) struct Names;
