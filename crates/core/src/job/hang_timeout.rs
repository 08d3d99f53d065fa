//! When a run that makes no progress is ended.

use std::str::FromStr;

use crate::units::{Span, scalar};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum HangTimeout {
    /// Stalls are reported, and an attempt is ended only on proof that it cannot go on.
    #[default]
    Auto,
    Off,
    #[strum(to_string = "{0}")]
    After(Span),
}

scalar!(HangTimeout, "auto, off, or a duration such as 90s", {"anyOf": [{"type": "string"}, {"const": 0}]});

impl HangTimeout {
    pub fn span(self) -> Option<Span> {
        if let Self::After(span) = self { Some(span) } else { None }
    }
}

impl From<Span> for HangTimeout {
    fn from(span: Span) -> Self {
        Self::After(span)
    }
}

impl FromStr for HangTimeout {
    type Err = String;

    fn from_str(typed: &str) -> Result<Self, String> {
        match typed.trim().to_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "off" => Ok(Self::Off),
            _ => typed.parse().map(Self::After).map_err(|error| format!("{error}, or give auto or off")),
        }
    }
}
