//! Gives a plan the settings that a resume has asked for.

use runyard_backend::options;
use runyard_backend::{Backend, Result};
use runyard_core::job::Options;
use runyard_core::{Invalid, Job, Plan};
use runyard_record::Header;

use crate::{Client, Submission};

/// The options that say where a run's files are.
const FIXED_OPTIONS: [&str; 3] = ["context", "namespace", "output_claim"];

impl Client {
    pub(super) fn changed_plan(
        &self,
        plan: &Plan,
        header: &Header,
        backend: &dyn Backend,
        submission: &Submission,
    ) -> Result<Plan> {
        let mut changes = submission.changes.clone();
        if changes == Job::default() && submission.options.is_empty() {
            return Ok(plan.clone());
        }
        let description = self.describe(backend)?;
        let mut given = self.job_options(&changes, &self.backend_named(Some(&header.backend))?)?;
        given.extend(submission.options.clone());
        crate::options::refuse_repeats(submission, &description.options)?;

        // The plan has the rest of the site already.
        let mapped = self.site.site.apply(&changes, &self.paths(description.capabilities)?, false)?;
        (changes.command, changes.resources) = (mapped.command, mapped.resources);
        changes.env.iter_mut().for_each(|(name, value)| value.clone_from(&mapped.env[name]));
        let mut changed = plan.changed(&changes)?;

        let all = Options::from_iter(plan.options.clone().into_iter().chain(given.clone()));
        let resolved = options::resolve(&header.backend, &description.options, &all)?;
        let is_given = |name: &String| given.keys().any(|typed| options::name_of(typed) == *name);
        changed.options.extend(resolved.into_iter().filter(|(name, _)| is_given(name)));
        if let Some(name) =
            FIXED_OPTIONS.iter().find(|name| changed.options.get(**name) != plan.options.get(**name))
        {
            let invalid = Invalid::new(format!("with another `{name}`, the run would not find its files"));
            return Err(invalid.help("start a new run").into());
        }
        crate::prepare::use_interface(&mut changed);
        if let Some(sweep) = header.sweep.as_ref().filter(|_| !changed.computes_as(plan)) {
            return Err(Invalid::new(format!(
                "with other arguments, variables or workers, a point would not belong in the table of {sweep}"
            ))
            .help("give them to `runyard sweep`, which then makes new points")
            .into());
        }
        Ok(changed)
    }
}
