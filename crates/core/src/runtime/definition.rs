//! A runtime as a team file or a job file has it.

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Runtime, position};
use crate::check;
use crate::job::{Env, command};
use crate::{At, Invalid};

/// How a framework is set up. With the name of another runtime, it adds to that one.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a runtime: keys such as `depends` with their values")]
#[non_exhaustive]
pub struct Definition {
    /// Runtimes whose variables, image and setup lines come first.
    #[serde(deserialize_with = "command::one_or_many")]
    #[schemars(with = "command::Names")]
    pub depends: Vec<String>,
    /// Variables. A value may have placeholders such as `{rank}` and `{master_addr}`.
    #[serde(deserialize_with = "command::variables")]
    #[schemars(with = "IndexMap<String, command::Word>")]
    pub env: Env,
    /// The container image of a job that names none.
    pub image: Option<String>,
    /// Shell lines that each node runs after the site's, and before the job's.
    #[serde(deserialize_with = "command::lines")]
    #[schemars(with = "command::Names")]
    pub setup: Vec<String>,
}

impl Definition {
    pub(crate) fn check(&self, name: &str) -> Result<(), Invalid> {
        check::name(name)?;
        check::setup(&self.setup).at("setup")?;
        check::env(&self.env)?;
        self.env.iter().try_for_each(|(name, value)| no_slip(value).at(name).at("env"))
    }

    pub(super) fn runtime(&self) -> Runtime {
        Runtime {
            env: self.env.clone(),
            image: self.image.clone(),
            setup: self.setup.clone(),
            ..Runtime::default()
        }
    }
}

/// A misspelt placeholder would reach every worker as it is, and a gang would wait for a rank that nobody has.
fn no_slip(value: &str) -> Result<(), Invalid> {
    for word in position::braced_words(value).filter(|word| !position::PLACEHOLDERS.contains(word)) {
        let is_meant =
            |known: &&str| strsim::damerau_levenshtein(known, &word.to_lowercase()) <= 1 + known.len() / 8;
        if let Some(meant) = position::PLACEHOLDERS.into_iter().find(is_meant) {
            return Err(Invalid::new(format!("unknown placeholder {{{word}}}"))
                .help(format!("did you mean {{{meant}}}?")));
        }
    }
    Ok(())
}
