//! How long a run waits for a silent node. The gang's other times follow from it.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use crate::units::{Span, scalar};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct NodeTimeout(Duration);

scalar!(NodeTimeout, "a duration from 12s to 5m", {"type": "string"});

impl NodeTimeout {
    /// With less, a node has no time to kill its workers before others take their ranks.
    pub const SHORTEST: Self = Self(Duration::from_secs(12));
    /// With more, a failover could outlast the usual wait for nodes.
    pub const LONGEST: Self = Self(Duration::from_secs(300));

    pub fn get(self) -> Duration {
        self.0
    }

    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

impl Default for NodeTimeout {
    fn default() -> Self {
        Self(Duration::from_secs(30))
    }
}

impl FromStr for NodeTimeout {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (Span(time), least, most) = (text.parse()?, Self::SHORTEST, Self::LONGEST);
        let refusal = || format!("`{text}` is out of range; give a time from {least} to {most}");
        (least.0..=most.0).contains(&time).then_some(Self(time)).ok_or_else(refusal)
    }
}

impl fmt::Display for NodeTimeout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Span(self.0).fmt(f)
    }
}
