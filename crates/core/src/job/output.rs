//! Where a run's output folder is, if not in the usual place.

use std::fmt;
use std::str::FromStr;

use crate::units::scalar;

#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum OutputDir {
    /// Nothing that the run writes need be kept. Workers still have an output folder.
    None,
    /// Each run has a folder in this one, named by its id.
    Folder(String),
}

scalar!(OutputDir, "a folder, or `none`", {"type": "string"});

impl fmt::Display for OutputDir {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(if let Self::Folder(path) = self { path } else { "none" })
    }
}

impl FromStr for OutputDir {
    type Err = String;

    fn from_str(typed: &str) -> Result<Self, String> {
        match typed.trim() {
            none if none.eq_ignore_ascii_case("none") => Ok(Self::None),
            url if url.contains("://") => {
                Err(format!("the output folder cannot be at the URL `{url}`; give a folder"))
            }
            path if path.is_empty() || path.starts_with(['~', '$']) || path.contains("/$") => {
                Err(format!("no shell reads `{path}` here; give the folder's whole path, or `none`"))
            }
            _ => Ok(Self::Folder(typed.to_owned())),
        }
    }
}
