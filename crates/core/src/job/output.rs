//! Where a run's output folder is, if not in the usual place.

use std::str::FromStr;

use crate::units::scalar;

#[derive(Debug, Clone, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum OutputDir {
    /// Nothing that the run writes need be kept. Workers still have an output folder.
    None,
}

scalar!(OutputDir, "`none`", {"enum": ["none"]});

impl FromStr for OutputDir {
    type Err = String;

    fn from_str(typed: &str) -> Result<Self, String> {
        if typed.trim().eq_ignore_ascii_case("none") {
            return Ok(Self::None);
        }
        Err(format!(
            "the output folder cannot be put at `{typed}`: the only value is `none`, which says that nothing need be kept; \
             to move output folders, set RUNYARD_HOME, the site's `runs_dir` or, on Kubernetes, `-o output_claim=NAME`"
        ))
    }
}
