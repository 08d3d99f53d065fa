//! The messages that `docs/plugins.md` describes.

use std::path::Path;

use runyard_backend::{Error, Launched, Nodes, Request, Result};
use runyard_core::cause::{Cause, CauseKind};
use runyard_core::job::Options;
use runyard_core::state::Outcome;
use runyard_core::{Invalid, Plan};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// Changes only when a plugin that ignores unknown fields would break.
pub(super) const VERSION: u64 = 1;

#[derive(Serialize)]
#[serde(tag = "operation", rename_all = "lowercase")]
pub(super) enum Operation<'a> {
    Describe,
    Probe { options: &'a Options },
    Render(PluginSubmission<'a>),
    Submit(PluginSubmission<'a>),
    Observe { runs: Vec<PluginRun<'a>> },
    Cancel { run: PluginRun<'a>, urgent: bool },
    Release { run: PluginRun<'a> },
}

#[derive(Serialize)]
pub(super) struct PluginSubmission<'a> {
    plan: &'a Plan,
    nodes: u32,
    tag: &'a str,
    record: &'a Path,
    log: std::path::PathBuf,
    agent: Vec<String>,
    architecture: &'a str,
}

impl<'a> From<&Request<'a>> for PluginSubmission<'a> {
    fn from(request: &Request<'a>) -> Self {
        Self {
            plan: request.plan,
            nodes: request.plan.nodes(),
            tag: &request.launch.tag,
            record: request.record.dir(),
            log: request.record.backend_log(request.launch.number),
            agent: request.agent_command(),
            architecture: request.binary.architecture(),
        }
    }
}

#[derive(Serialize)]
pub(super) struct PluginRun<'a> {
    id: &'a str,
    tag: &'a str,
    record: &'a Path,
    nodes: u32,
    options: Options,
    handle: &'a Value,
    started: bool,
}

impl<'a> PluginRun<'a> {
    pub fn of(run: &'a Launched) -> Result<Self> {
        let plan = run.record.plan()?;
        Ok(Self {
            id: run.record.id(),
            tag: run.tag(),
            record: run.record.dir(),
            nodes: plan.nodes(),
            options: plan.options,
            handle: &run.header.launch.handle,
            started: run.record.state()?.progress.started.is_some(),
        })
    }
}

#[derive(Deserialize)]
pub(super) struct PluginReply {
    #[serde(default)]
    pub result: Value,
    pub error: Option<Refusal>,
    #[serde(default)]
    pub warnings: Vec<String>,
}

#[derive(Deserialize)]
pub(super) struct Refusal {
    message: String,
    help: Option<String>,
    /// The user's input is at fault.
    #[serde(default)]
    invalid: bool,
}

impl From<Refusal> for Error {
    fn from(Refusal { message, help, invalid }: Refusal) -> Self {
        match (invalid, help) {
            (true, Some(help)) => Invalid::new(message).help(help).into(),
            (true, None) => Invalid::new(message).into(),
            (false, help) => Self::Backend { message, help },
        }
    }
}

#[derive(Deserialize)]
pub(super) struct Accepted {
    pub backend_id: String,
    #[serde(default)]
    pub handle: Value,
}

#[derive(Deserialize)]
#[serde(tag = "nodes", rename_all = "lowercase")]
pub(super) enum PluginObservation {
    Pending { reason: Option<String> },
    Alive,
    Gone { cause: Option<Explanation> },
    Unknown { reason: String },
}

#[derive(Deserialize)]
pub(super) struct Explanation {
    kind: CauseKind,
    message: String,
    node: Option<String>,
}

impl PluginObservation {
    pub fn into_nodes(self) -> Result<Nodes> {
        let outcome = |Explanation { kind, message, node }| {
            let mut cause = Cause::new(kind, message);
            cause.node = node;
            Outcome::Failed(cause)
        };
        match self {
            Self::Pending { reason } => Ok(Nodes::Pending(reason)),
            Self::Alive => Ok(Nodes::Alive),
            Self::Gone { cause } => Ok(Nodes::Gone(cause.map(outcome))),
            Self::Unknown { reason } => Err(Error::backend(reason)),
        }
    }
}
