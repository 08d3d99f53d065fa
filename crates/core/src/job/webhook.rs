//! The URL that is told of a run's end, restarts and stalls.

use std::fmt;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::Invalid;

/// A secret. It has no `Display` and no `Serialize`, so that it cannot slip into a log or a plan.
#[derive(Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Webhook(String);

impl Webhook {
    /// Gives one to every job that names none.
    pub const VARIABLE: &str = "RUNYARD_NOTIFY";

    pub fn new(url: impl Into<String>) -> Self {
        Self(url.into())
    }

    pub fn expose(&self) -> &str {
        self.0.trim()
    }

    /// `source` is what the error calls it.
    pub fn check(&self, source: &str) -> Result<(), Invalid> {
        let is_usable = |url: http::Uri| {
            let (host, authority) = (url.host()?, url.authority()?.as_str());
            let has_host = !host.is_empty() && (authority.ends_with(host) || url.port_u16() > Some(0));
            Some(has_host && matches!(url.scheme_str()?, "http" | "https"))
        };
        if self.expose().parse().ok().and_then(is_usable) == Some(true) {
            return Ok(());
        }
        Err(Invalid::new(format!("{source} is not an http or https URL"))
            .help("write it like https://HOST/PATH, with no spaces"))
    }

    /// Whether a job file or a shell script has one written out.
    pub fn is_in(text: &str) -> bool {
        let mut keys = ["notify", Self::VARIABLE].into_iter().flat_map(|key| text.match_indices(key));
        keys.any(|(start, key)| {
            let after_key = text[start + key.len()..].trim_start_matches(['"', '\'', ' ']);
            let flags_value = text[..start].ends_with("--").then_some(after_key);
            let value = after_key.strip_prefix([':', '=']).or(flags_value).unwrap_or_default();
            let value = value.trim_start_matches(|c: char| c.is_whitespace() || "\"'>|-\\".contains(c));
            value.starts_with("http:") || value.starts_with("https:")
        })
    }

    /// A job file's text with a star for each byte of its `notify`, for an error to quote. It need not be valid YAML.
    pub(crate) fn hide_in(text: &str) -> String {
        let mut hidden = text.to_owned();
        for (start, key) in text.match_indices("notify") {
            let after_key = text[start + key.len()..].trim_start_matches(['"', '\'', ' ']);
            let Some(value) = after_key.strip_prefix([':', '=']) else { continue };
            let value = value.trim_start_matches(|c: char| c.is_whitespace() || "\"'[>|-".contains(c));
            let (start, length) =
                (text.len() - value.len(), value.find(['"', '\r', '\n']).unwrap_or(value.len()));
            hidden.replace_range(start..start + length, &"*".repeat(length));
        }
        hidden
    }
}

impl fmt::Debug for Webhook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Webhook(..)")
    }
}
