//! Why a worker or a run failed.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum CauseKind {
    Exit,
    Signal,
    Oom,
    Hang,
    Timeout,
    NodeLost,
    Preempted,
    Start,
    /// The worker has read all that came of a stdin that broke off.
    Stdin,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Cause {
    pub kind: CauseKind,
    pub rank: Option<u32>,
    pub node: Option<String>,
    /// One line: a Python exception's last line where there is one.
    pub message: String,
    pub role: Option<String>,
    pub attempt: Option<u32>,
    /// What `runyard run` exits with when this ends the run.
    pub exit_code: u8,
    /// Such as `SIGSEGV`.
    pub signal: Option<String>,
    /// The last lines of the worker's stderr.
    #[serde(default)]
    pub stderr: Vec<String>,
}

/// How the message starts of a run that was ended for making no headway from one allocation to the next.
pub const NOTHING_KEPT: &str = "nothing was kept of";

/// Exit statuses that are not a worker's own.
pub mod exit {
    pub const TASKS_FAILED: u8 = 1;
    pub const BAD_INPUT: u8 = 2;
    /// An agent has left a run that goes on elsewhere. No run ends with it, unless a worker did.
    pub const REQUEUED: u8 = 75;
    /// Or a hang.
    pub const TIME_LIMIT: u8 = 124;
    /// runyard or the backend failed.
    pub const BROKEN: u8 = 125;
    pub const CANNOT_EXECUTE: u8 = 126;
    pub const NOT_FOUND: u8 = 127;
    pub const CANCELLED: u8 = 130;
    /// 128 + SIGKILL.
    pub const KILLED: u8 = 137;
}

impl Cause {
    /// In the message for a lost node whose loss has left every rank unheard.
    pub const LEADER_GONE: &str = "its agent, which was the leader, has gone";

    /// What two failures of one kind have in common. Ports, process ids and times differ between attempts.
    pub fn gist(&self) -> String {
        let words = self.message.chars().filter(|c| !c.is_ascii_digit()).take(200);
        format!("{} {}", self.exit_code, String::from_iter(words))
    }

    pub fn new(kind: CauseKind, message: impl Into<String>) -> Self {
        let exit_code = match kind {
            CauseKind::Timeout | CauseKind::Hang => exit::TIME_LIMIT,
            CauseKind::Oom => exit::KILLED,
            _ => exit::BROKEN,
        };
        Self {
            kind,
            rank: None,
            node: None,
            message: message.into(),
            role: None,
            attempt: None,
            exit_code,
            signal: None,
            stderr: Vec::new(),
        }
    }

    pub fn on(mut self, node: impl Into<String>) -> Self {
        self.node = Some(node.into());
        self
    }

    pub fn exit_code(mut self, exit_code: u8) -> Self {
        self.exit_code = exit_code;
        self
    }
}

/// One sentence: who, where and what.
impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(rank) = self.rank else {
            let preface = if self.kind == CauseKind::Hang { "the run hung: " } else { "" };
            return write!(f, "{preface}{}", self.message);
        };
        write!(f, "rank {rank}")?;
        if let Some(role) = self.role.as_ref().filter(|role| *role != crate::plan::DEFAULT_ROLE) {
            write!(f, " ({role})")?;
        }
        if let Some(node) = &self.node {
            write!(f, " on {node}")?;
        }
        match self.kind {
            CauseKind::Exit if !self.message.starts_with("exited with status") => {
                write!(f, " exited with status {}: {}", self.exit_code, self.message)
            }
            CauseKind::Exit => write!(f, " {}", self.message),
            CauseKind::Signal | CauseKind::Oom => write!(f, " was {}", self.message),
            CauseKind::Hang => write!(f, " hung the run: {}", self.message),
            CauseKind::Start => write!(f, " could not start: {}", self.message),
            _ => write!(f, ": {}", self.message),
        }
    }
}
