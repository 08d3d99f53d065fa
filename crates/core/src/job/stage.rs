//! A stage of a job's `tasks`.

use std::fmt;
use std::str::FromStr;

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::counts::{Batch, Retries, count};
use super::{Command, Env, Resources, command, resources};
use crate::limits;
use crate::units::{Span, scalar};

/// Tasks that run one command, each with its own item in place of `{}`. Without items, it is one task.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a stage: keys such as `command` with their values")]
#[non_exhaustive]
pub struct Stage {
    /// What each task runs.
    pub command: Option<Command>,
    /// The items are these numbers, such as 0-99. Both ends count.
    pub range: Option<ItemRange>,
    /// The items are the lines of this file, which is read once the stages before have ended.
    pub lines: Option<String>,
    /// The items are the paths that match, which are looked for once the stages before have ended.
    pub glob: Option<String>,
    /// Items for each task. Default 1.
    pub batch: Option<Batch>,
    /// Stages all of whose tasks must have succeeded.
    #[serde(deserialize_with = "command::one_or_many")]
    #[schemars(with = "command::Names")]
    pub after: Vec<String>,
    /// Stages whose item N must have succeeded before this one's item N. The first lends its items, if this has none.
    #[serde(deserialize_with = "command::one_or_many")]
    #[schemars(with = "command::Names")]
    pub after_each: Vec<String>,
    /// Stages that must have ended, whether or not they failed.
    #[serde(deserialize_with = "command::one_or_many")]
    #[schemars(with = "command::Names")]
    pub after_any: Vec<String>,
    /// What each task needs. Default: one CPU, no GPU, and the node's memory in proportion to the CPUs.
    #[serde(deserialize_with = "resources::named_or_given")]
    #[schemars(with = "resources::NamedOrGiven")]
    pub resources: Resources,
    /// Variables, added to the job's.
    #[serde(deserialize_with = "command::variables")]
    #[schemars(with = "IndexMap<String, command::Word>")]
    pub env: Env,
    /// How often a task that fails is tried again. Default 0.
    pub retries: Option<Retries>,
    /// Retries go before the stage's first tries, and not after them.
    pub prioritize_retry: bool,
    /// How long one attempt of a task may run.
    pub timeout: Option<Span>,
    /// The last tasks get idle CPUs and memory, up to this many times what they ask for. `true` is 4.
    pub boost: Option<Boost>,
    /// The last tasks get a second copy on another node if they straggle.
    pub speculate: bool,
}

impl Stage {
    /// The names in `after`, `after_each` and `after_any`, each with its key.
    pub fn dependencies(&self) -> impl Iterator<Item = (&'static str, &String)> {
        [("after", &self.after), ("after_each", &self.after_each), ("after_any", &self.after_any)]
            .into_iter()
            .flat_map(|(key, names)| names.iter().map(move |name| (key, name)))
    }
}

/// Whole numbers from one to another, with both.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ItemRange {
    pub first: u64,
    pub last: u64,
    /// Items are padded with zeros to this width, as in `000-099`.
    pub digits: usize,
}

scalar!(ItemRange, "a range of items such as 0-99", {"type": "string", "pattern": "^[0-9]+-[0-9]+$"});

impl FromStr for ItemRange {
    type Err = String;

    fn from_str(typed: &str) -> Result<Self, String> {
        let number = |text: &str| text.trim().parse::<u64>().ok().filter(|number| *number < 1 << 63);
        if let Some(count @ 1..) = number(typed) {
            let last = count - 1;
            return Err(format!(
                "`{typed}` has two readings; write 0-{last} for that many items, or {count}-{count} for one"
            ));
        }
        let (start, end) = typed.split_once(['-', '–']).unwrap_or_default();
        let Some((first, last)) = number(start).zip(number(end)) else {
            return Err(format!("`{typed}` is not a range; write its first and last number, like 0-99"));
        };
        if first > last {
            return Err(format!("the range `{typed}` is backwards; write {last}-{first}"));
        }
        if last - first >= limits::ITEMS {
            return Err(format!(
                "`{typed}` passes the limit of {} items; split it into several runs",
                limits::ITEMS
            ));
        }
        let is_padded = start.trim().len() > 1 && start.trim().starts_with('0');
        Ok(Self { first, last, digits: if is_padded { start.trim().len().min(64) } else { 0 } })
    }
}

impl fmt::Display for ItemRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:0digits$}-{:0digits$}", self.first, self.last, digits = self.digits)
    }
}

/// How many times its CPUs and memory a task may be given. 1 is no boost.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Boost(pub u16);

scalar!(Boost, "true, false, or a factor such as 4", {"anyOf": [
    {"type": "boolean"},
    {"type": "integer", "minimum": 1, "maximum": 1_000},
]});

impl FromStr for Boost {
    type Err = String;

    fn from_str(typed: &str) -> Result<Self, String> {
        match typed.trim().to_lowercase().as_str() {
            "true" | "yes" => Ok(Self(4)),
            "false" | "no" => Ok(Self(1)),
            _ => count(typed, "times", 1..=1_000)
                .map(|factor| Self(factor as u16))
                .map_err(|message| message + ", or true"),
        }
    }
}

impl fmt::Display for Boost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_keep_their_padding_and_doubtful_ones_are_refused_with_the_fix() {
        for (typed, shown) in [("0-99", "0-99"), (" 5 – 5 ", "5-5"), ("008-12", "008-012")] {
            assert_eq!(typed.parse::<ItemRange>().unwrap().to_string(), shown);
        }
        for (typed, advice) in [
            ("100", "0-99 for that many"),
            ("0..99", "like 0-99"),
            ("-1-5", "like 0-99"),
            ("9-3", "write 3-9"),
            ("0-10000000", "limit of 10000000"),
        ] {
            let message = typed.parse::<ItemRange>().unwrap_err();
            assert!(message.contains(advice), "{typed}: {message}");
        }
    }
}
