//! One file for each command.

pub(super) mod attach;
pub(super) mod backends;
pub(super) mod cancel;
pub(super) mod completions;
pub(super) mod controller;
pub(super) mod cp;
pub(super) mod ditask;
pub(super) mod doctor;
pub(super) mod exec;
pub(super) mod forward;
pub(super) mod list;
pub(super) mod logs;
pub(super) mod map;
pub(super) mod report;
pub(super) mod resume;
pub(super) mod rm;
pub(super) mod run;
pub(super) mod runtimes;
pub(super) mod schema;
pub(super) mod site;
pub(super) mod stacks;
pub(super) mod status;
pub(super) mod sweep;
pub(super) mod top;
pub(super) mod torchrun;
pub(super) mod torchx;
pub(super) mod wait;
pub(super) mod why;

use runyard_core::job::Options;

use super::Context;
use crate::{Result, Run, Sweep};

/// The arguments of a command that reports on one run.
#[derive(clap::Args)]
struct Subject {
    /// A run's id, the start of one, or `last`
    #[arg(value_name = "RUN")]
    name: String,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Subject {
    fn find(&self, context: &Context) -> Result<Run> {
        context.client()?.find(&self.name)
    }

    fn find_sweep(&self, context: &Context) -> Result<Option<Sweep>> {
        context.client()?.find_sweep(&self.name)
    }
}

pub(super) fn key_value(text: &str) -> Result<(String, String), String> {
    match text.split_once('=') {
        Some((key, value)) if !key.is_empty() => Ok((key.to_owned(), value.to_owned())),
        _ => Err("write it as KEY=VALUE".to_owned()),
    }
}

pub(super) fn options(pairs: &[(String, String)]) -> Options {
    pairs.iter().map(|(key, value)| (key.clone(), value.as_str().into())).collect()
}
