//! A backend's options. Flags beat the job's, which beat the site's.

use runyard_backend::Result;
use runyard_backend::options::{self, Kind, OptionSpec};
use runyard_backends::{BackendEntry, Origin};
use runyard_core::job::Options;
use runyard_core::{At, Invalid, Job};

use crate::{Client, Submission};

impl Client {
    /// Checked, with their defaults, and with the backend's own names for the site's.
    pub fn options(
        &self,
        job: &Job,
        submission: &Submission,
        entry: &BackendEntry,
        specs: &[OptionSpec],
    ) -> Result<Options> {
        let (backend, site) = (entry.build(), &self.site.site);
        let mut given = self
            .site_options(entry, specs, backend.site_defaults(site))
            .map_err(|invalid| self.site.locate(invalid))?;
        for (name, value) in self.job_options(job, entry)?.iter().chain(&submission.options) {
            // The last of two spellings wins.
            given.shift_remove(name);
            given.insert(name.clone(), value.clone());
        }
        refuse_repeats(submission, specs)?;
        let mut resolved = options::resolve(&entry.name, specs, &given)?;
        backend.apply_site(site, &mut resolved);
        Ok(resolved)
    }

    fn site_options(
        &self,
        entry: &BackendEntry,
        specs: &[OptionSpec],
        mut given: Options,
    ) -> Result<Options, Invalid> {
        let site = &self.site.site;

        let is_in_use = |name: &str| self.registry.find(Some(name)).map(|named| named.name == entry.name);
        let mut by_backend = Options::new();
        let check = |options: &Options| {
            options::resolve(&entry.name, specs, options).map(drop).map_err(|mut invalid| {
                invalid.field.drain(..2);
                invalid
            })
        };
        for (name, value) in &site.options {
            if let (Ok(is_in_use), Some(theirs)) = (is_in_use(name), value.as_object()) {
                let theirs: Options = theirs.clone().into_iter().filter(|_| is_in_use).collect();
                check(&theirs).at(name).at("options")?;
                by_backend.extend(theirs);
                continue;
            }
            let is_meant = match &site.backend {
                Some(backend) => is_in_use(backend) == Ok(true),
                None => has_option(specs, name) || !self.some_backend_has_option(name),
            };
            if is_meant {
                let one = Options::from([(name.clone(), value.clone())]);
                check(&one).at("options")?;
                given.extend(one);
            }
        }
        given.extend(by_backend);
        Ok(given)
    }

    /// A plugin is started only when it is used.
    fn some_backend_has_option(&self, name: &str) -> bool {
        let entries =
            self.registry.entries().into_iter().filter(|entry| !matches!(entry.origin, Origin::Plugin(_)));
        entries
            .flat_map(|entry| self.describe(entry.build().as_ref()))
            .any(|theirs| has_option(&theirs.options, name))
    }

    pub(super) fn job_options(&self, job: &Job, entry: &BackendEntry) -> Result<Options> {
        let mut given = Options::new();
        for (name, options) in &job.options {
            match self.registry.find(Some(name)) {
                Ok(named) if named.name == entry.name => given.extend(options.clone()),
                Ok(_) => {}
                // It may be a plugin that another machine has, unless it looks like a slip.
                Err(unknown)
                    if unknown.help.as_ref().is_some_and(|help| help.starts_with("did you mean")) =>
                {
                    return Err(unknown.at(name).at("options").into());
                }
                Err(_) => {
                    self.reporter.warn(&format!("the job has options for `{name}`, which is no backend here"))
                }
            }
        }
        Ok(given)
    }
}

pub(super) fn refuse_repeats(submission: &Submission, specs: &[OptionSpec]) -> Result<()> {
    let is_plural = |spec: &&OptionSpec| matches!(spec.kind, Kind::List | Kind::Words | Kind::Map);
    let is_repeated = |spec: &&OptionSpec| {
        submission.repeated_options.iter().any(|name| has_option(std::slice::from_ref(*spec), name))
    };
    if let Some(OptionSpec { name, kind, .. }) = specs.iter().filter(is_plural).find(is_repeated) {
        let between = if *kind == Kind::Words { "spaces" } else { "commas" };
        let invalid =
            Invalid::new(format!("the option `{name}` is given twice, so the first would be dropped"));
        return Err(invalid
            .help(format!("give all its values in one `-o {name}=...`, with {between} between them"))
            .into());
    }
    Ok(())
}

fn has_option(specs: &[OptionSpec], typed: &str) -> bool {
    specs.iter().any(|spec| spec.name == options::name_of(typed))
}
