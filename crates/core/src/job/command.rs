//! Values that are written either as one string or as a list.

use std::fmt;

use schemars::JsonSchema;
use serde::de::{self, Deserializer, SeqAccess, Visitor};
use serde::{Deserialize, Serialize};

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
