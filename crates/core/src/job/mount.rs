//! A host's folder in a container.

use std::fmt;
use std::str::FromStr;

use crate::units::scalar;

#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Mount {
    /// On the host. The client makes a relative path absolute.
    pub source: String,
    pub target: String,
    pub read_only: bool,
}

impl Mount {
    pub fn read_only_at_own_path(path: String) -> Self {
        Self { source: path.clone(), target: path, read_only: true }
    }
}

scalar!(Mount, "a mount such as /data:/data or /data:/mnt/data:ro", {"type": "string"});

impl FromStr for Mount {
    type Err = String;

    fn from_str(typed: &str) -> Result<Self, String> {
        let parts: Vec<&str> = typed.split(':').collect();
        let mode = parts.get(2).map(|mode| mode.to_lowercase());
        match (&parts[..], mode.as_deref()) {
            ([source, target] | [source, target, _], None | Some("ro" | "rw"))
                if !source.is_empty() && target.starts_with('/') && !typed.contains('\0') =>
            {
                let read_only = mode.as_deref() == Some("ro");
                Ok(Self { source: (*source).to_owned(), target: (*target).to_owned(), read_only })
            }
            _ => Err(format!("`{typed}` is not a mount; write SRC:DST or SRC:DST:ro, with an absolute DST")),
        }
    }
}

impl fmt::Display for Mount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}{}", self.source, self.target, if self.read_only { ":ro" } else { "" })
    }
}
