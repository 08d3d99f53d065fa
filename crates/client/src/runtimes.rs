//! The runtimes that a client has: built in, the program's, and the team's.

use runyard_backend::Result;
use runyard_core::runtime::{self, Origin, Runtimes};
use runyard_core::{Invalid, Job};

use crate::Client;

impl Client {
    pub fn runtimes(&self) -> runtime::Registry {
        let mut registry = self.runtimes.clone();
        registry.define(&self.site.site.runtimes, Origin::Team);
        registry
    }

    pub(super) fn runtimes_for(&self, job: &Job) -> Result<Runtimes> {
        Ok(self.runtimes().initialise_for(job).map_err(|invalid| self.locate_runtime(invalid, job))?)
    }

    /// Points an error about a runtime that the team defines, and `job` does not, at its line in the team file.
    pub fn locate_runtime(&self, invalid: Invalid, job: &Job) -> Invalid {
        let [key, name, ..] = &invalid.field[..] else { return invalid };
        let is_named = |defined: &String| defined.trim().eq_ignore_ascii_case(name);
        let is_teams = self.site.site.runtimes.keys().any(is_named) && !job.runtimes.keys().any(is_named);
        if key == "runtimes" && is_teams { self.site.locate(invalid) } else { invalid }
    }
}
