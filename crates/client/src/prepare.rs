//! Turns a job into a plan for one backend, and refuses what that backend cannot do. Nothing is written here.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use itertools::Itertools;
use runyard_backend::options::RemoteOptions;
use runyard_backend::staging::{Binary, Snapshot, snapshot};
use runyard_backend::{Backend, Capabilities, Description, Images, Result};
use runyard_backends::BackendEntry;
use runyard_core::job::{Options, OutputDir, Webhook};
use runyard_core::plan::Placement;
use runyard_core::runtime::Runtimes;
use runyard_core::site::PathMap;
use runyard_core::{Invalid, Job, Plan};
use runyard_host::Environment;
use runyard_record::{Home, Record};

use crate::requirements::PythonEnvironment;
use crate::{Client, Submission, code};

pub(super) struct Prepared {
    pub entry: BackendEntry,
    pub backend: Arc<dyn Backend>,
    pub capabilities: Capabilities,
    pub plan: Plan,
    pub binary: Binary,
    pub snapshot: Option<Snapshot>,
    /// What the project has checked out.
    pub commit: Option<String>,
    /// The snapshot's folders that go first on Python's import path.
    import_folders: Vec<PathBuf>,
    python: Option<PythonEnvironment>,
    is_sweep: bool,
    runtimes: Runtimes,
}

/// What all points of a sweep have in common.
struct SubmitTarget<'a> {
    name: &'a str,
    backend: &'a dyn Backend,
    capabilities: Capabilities,
    options: &'a Options,
    paths: &'a PathMap<'a>,
    runtimes: &'a Runtimes,
    has_call: bool,
    takes_snapshot: bool,
}

impl Client {
    /// The backend that a submission goes to.
    pub fn backend_named(&self, name: Option<&str>) -> Result<BackendEntry> {
        let from_env = self.environment.non_empty("RUNYARD_BACKEND");
        Ok(match (name.or(from_env), &self.site.site.backend) {
            (None, Some(name)) => {
                self.registry.find(Some(name)).map_err(|unknown| self.site.locate(unknown.at("backend")))
            }
            (name, _) => self.registry.find(name),
        }?)
    }

    /// A backend's description, with the options that the client adds to it.
    pub fn describe(&self, backend: &dyn Backend) -> Result<Description> {
        let mut description = backend.describe()?;
        if description.capabilities.remote {
            let all = description.options.into_iter().chain(RemoteOptions::specs());
            description.options = all.unique_by(|spec| spec.name.clone()).collect();
        }
        Ok(description)
    }

    /// For a sweep, `job` is the first point's, and `sweep` has the words of all points, whose one snapshot must serve each.
    pub(super) fn prepare(
        &self,
        job: &Job,
        submission: &Submission,
        sweep: Option<&BTreeSet<String>>,
        is_dry_run: bool,
    ) -> Result<Prepared> {
        if let Some(host) = &job.on {
            let help = "use `runyard run`, `map` or `sweep`, or `runyard.submit`; or run this program there";
            return Err(Invalid::new(format!("this kind of job cannot be submitted on {host} from here"))
                .help(help)
                .at("on")
                .into());
        }
        let entry = self.backend_named(submission.backend.as_deref())?;
        let backend = entry.build();
        let Description { capabilities, options: specs, .. } = self.describe(backend.as_ref())?;
        let options = self.options(job, submission, &entry, &specs)?;
        let runtimes = self.runtimes_for(job)?;
        // Points that shared the live folder would overwrite each other's files.
        let is_sent = self.environment.folder().is_ok_and(|here| snapshot::mirror_of(here).is_some());
        let takes_snapshot = (capabilities.remote || sweep.is_some() || is_sent) && !job.in_place;
        if is_sent {
            keep_out_of_mirror(job, capabilities)?;
        }
        let destination = SubmitTarget {
            name: &entry.name,
            backend: backend.as_ref(),
            capabilities,
            options: &options,
            paths: &self.paths(capabilities)?,
            runtimes: &runtimes,
            has_call: submission.call.is_some(),
            takes_snapshot,
        };
        let mut plan = self.plan(job, &Home::new_id(&runyard_core::plan::name_of(job)), &destination)?;
        if let Some(hosting) = &submission.hosting {
            (plan.placement.own_node, plan.placement.gather_timeout) =
                (Some(hosting.node.clone()), hosting.join_timeout);
        }
        // It comes before the snapshot, which takes what an editable install has built.
        let build = |file| self.python_environment(file, &plan, capabilities, is_dry_run);
        let python = job.requirements.as_deref().map(build).transpose()?;
        python.iter().for_each(|python| python.apply_to(&mut plan));
        let (here, reach) = (self.environment.folder()?, code::reach(&plan, capabilities));
        let scope = || {
            code::scope(here, &job.include, sweep.unwrap_or(&code::words_of(job)), reach, &self.environment)
        };
        let snapshot = takes_snapshot.then(|| self.scan(scope(), &plan, reach)).transpose()?;
        let import_folders = snapshot
            .iter()
            .flat_map(|snapshot| code::import_folders(&plan, snapshot, python.as_ref(), &self.environment))
            .collect();
        // Without a shared folder, a run in place has the image's code.
        let commit = match &snapshot {
            Some(snapshot) => snapshot.commit().map(String::from),
            None => capabilities.shared_folder.then(|| snapshot::commit(&self.environment, here)).flatten(),
        };
        let binary = self.agent_binary(&mut plan, capabilities)?;
        let mut prepared = Prepared {
            entry,
            backend,
            capabilities,
            plan: plan.clone(),
            binary,
            snapshot,
            commit,
            import_folders,
            python,
            is_sweep: sweep.is_some(),
            runtimes,
        };
        prepared.plan = self.use_snapshot(plan, job, &prepared)?;
        Ok(prepared)
    }

    /// Plans another job for the same backend, code and binary, without looking at those again.
    pub(super) fn plan_like(
        &self,
        like: &Prepared,
        job: &Job,
        id: &str,
        paths: &PathMap<'_>,
    ) -> Result<Plan> {
        let destination = SubmitTarget {
            name: &like.entry.name,
            backend: like.backend.as_ref(),
            capabilities: like.capabilities,
            options: &like.plan.options,
            paths,
            runtimes: &like.runtimes,
            has_call: like.plan.placement.call.is_some(),
            takes_snapshot: like.snapshot.is_some(),
        };
        let mut plan = self.plan(job, id, &destination)?;
        like.python.iter().for_each(|python| python.apply_to(&mut plan));
        self.use_snapshot(plan, job, like)
    }

    fn plan(&self, job: &Job, id: &str, to: &SubmitTarget<'_>) -> Result<Plan> {
        let applied = to.runtimes.apply(job, to.capabilities.images != Images::Never);
        let job = &applied.map_err(|invalid| self.locate_runtime(invalid, job))?;
        let (job, here) = (&self.apply_site(job, to.capabilities, to.paths)?, self.environment.folder()?);
        let work_dir = if to.takes_snapshot { self.home.record(id).code_dir() } else { here.to_owned() };
        let output_dir = match &job.output_dir {
            Some(OutputDir::Folder(_)) if !to.capabilities.shared_folder => {
                let invalid = Invalid::new(format!(
                    "the {} backend's nodes share no folder with this machine",
                    to.name
                ));
                return Err(invalid
                    .help("keep the output on a claim, with `-o output_claim=NAME`")
                    .at("output_dir")
                    .into());
            }
            Some(OutputDir::Folder(place)) => snapshot::normal(&here.join(place).join(id)),
            _ => self.home.output_dir(id),
        };
        let mut placement = Placement::new(&work_dir, &output_dir)?;
        placement.gather_timeout =
            RemoteOptions::of(to.options).gather_timeout.unwrap_or(placement.gather_timeout);
        placement.call = to.has_call.then(|| self.home.record(id).call_file().display().to_string());
        to.backend.place(id, to.options, &mut placement);

        let mut plan = Plan::of_applied(job, to.runtimes, &self.site.site, id, placement)?;
        plan.options = to.options.clone();
        use_interface(&mut plan);
        if plan.webhook.is_none() {
            plan.webhook = self.default_webhook()?;
        }
        for mount in &mut plan.mounts {
            mount.source =
                here.join(&mount.source).components().collect::<PathBuf>().to_string_lossy().into_owned();
        }
        self.fit(&mut plan, to.name, to.capabilities)?;
        check_secrets(&plan, &self.environment)?;
        self.warn_of_overridden_variables(&plan);
        Ok(plan)
    }

    pub(super) fn default_webhook(&self) -> Result<Option<Webhook>> {
        self.webhook.iter().try_for_each(|webhook| webhook.check(Webhook::VARIABLE))?;
        Ok(self.webhook.clone())
    }

    /// A run that is resumed keeps its webhook, and takes the variable's if it has none.
    pub(super) fn add_default_webhook(&self, record: &Record) -> Result<()> {
        match self.default_webhook()? {
            Some(webhook) if record.is_own() && record.webhook()?.is_none() => {
                Ok(record.write_webhook(&webhook)?)
            }
            _ => Ok(()),
        }
    }

    fn use_snapshot(&self, mut plan: Plan, job: &Job, prepared: &Prepared) -> Result<Plan> {
        let Some(snapshot) = &prepared.snapshot else { return Ok(plan) };
        self.point_at(
            snapshot,
            &mut plan,
            &prepared.import_folders,
            prepared.capabilities,
            prepared.is_sweep,
        );
        code::check_project_paths(&plan, snapshot, prepared.capabilities)?;
        // The job's own setup lines may build the program.
        if job.setup.is_empty() {
            code::check_programs(&plan, snapshot, &self.environment)?;
        }
        Ok(plan)
    }

    pub(super) fn paths(&self, capabilities: Capabilities) -> Result<PathMap<'_>> {
        // Where nodes share no folder with this machine, it cannot tell what they have.
        let is_folder: fn(&str) -> bool =
            if capabilities.shared_folder { |path| Path::new(path).is_dir() } else { |_| true };
        Ok(PathMap::new(&self.site.site, is_folder)?)
    }

    fn apply_site(&self, job: &Job, capabilities: Capabilities, paths: &PathMap<'_>) -> Result<Job> {
        let (site, has_images) = (&self.site.site, capabilities.images != Images::Never);
        let applied = site.apply(job, paths, has_images)?;
        let is_unset = |name: &&String| !job.secrets.contains(name) && self.environment.var(name).is_none();
        if let Some(name) = applied.secrets.iter().find(is_unset) {
            return Err(self.site.locate(unset_secret(name)).into());
        }
        if let Some(reference) = site.reference_dir.as_deref().map(Path::new)
            && paths.used_reference()
            && has_images
            && capabilities.shared_folder
            && applied.image.is_some()
            && !applied.mounts.iter().any(|mount| {
                reference.starts_with(&mount.target) || Path::new(&mount.source).starts_with(reference)
            })
        {
            self.reporter.warn(&format!(
                "{} is not mounted in the container; add //reference://reference:ro to the site's `mounts`",
                reference.display()
            ));
        }
        Ok(applied)
    }

    fn fit(&self, plan: &mut Plan, backend: &str, capabilities: Capabilities) -> Result<()> {
        match (capabilities.images, plan.roles.iter().find(|role| role.image.is_none())) {
            (Images::Required, Some(role)) => {
                let invalid = Invalid::new(format!("the {backend} backend needs an image"))
                    .help("give one with --image, or `image:` in the job file");
                return Err(plan.blame(role, invalid.at("image")).into());
            }
            (Images::Never, _) => {
                let images: Vec<String> =
                    plan.roles.iter_mut().filter_map(|role| role.image.take()).collect();
                if let Some(image) = images.first() {
                    self.reporter.warn(&format!(
                        "the {backend} backend runs on the host, so the image {image} is not used"
                    ));
                }
            }
            _ => {}
        }
        let has_container = plan.roles.iter().any(|role| role.image.is_some());
        match plan.mounts.iter().find(|mount| Path::new(&mount.source) != Path::new(&mount.target)) {
            Some(mount) if !has_container => Err(Invalid::new(format!(
                "{} cannot appear at {} without a container",
                mount.source, mount.target
            ))
            .help("use a backend with an image, or mount the folder at its own path")
            .at("mounts")
            .into()),
            _ => Ok(()),
        }
    }

    fn warn_of_overridden_variables(&self, plan: &Plan) {
        for name in
            plan.roles.iter().flat_map(|role| role.env.keys().filter(|name| role.runtime.decides(name)))
        {
            self.reporter
                .warn(&format!("runyard sets {name} for each worker, so the job's value is not used"));
        }
    }

    /// Also makes the `agent` option absolute, so that a resume from another folder finds it.
    pub(super) fn agent_binary(&self, plan: &mut Plan, capabilities: Capabilities) -> Result<Binary> {
        if !capabilities.remote {
            return Ok(Binary::in_place(self.binary()?));
        }
        let Some(path) =
            RemoteOptions::of(&plan.options).agent.map(|path| self.environment.absolute(path)).transpose()?
        else {
            return Binary::portable(self.binary()?, &self.environment);
        };
        plan.options.insert("agent".to_owned(), path.to_string_lossy().into());
        Binary::portable(path, &self.environment)
    }
}

/// Each submission from the project changes its mirror, and what a run wrote there would pass for the project's.
fn keep_out_of_mirror(job: &Job, capabilities: Capabilities) -> Result<(), Invalid> {
    match &job.output_dir {
        Some(OutputDir::Folder(place)) if Path::new(place).is_relative() => {
            let invalid =
                Invalid::new(format!("`{place}` would be in the copy of the project on the login node"));
            Err(invalid.help("give an absolute path of that machine").at("output_dir"))
        }
        _ if job.in_place && capabilities.shared_folder => {
            let invalid =
                Invalid::new("a job that is submitted on another machine cannot run in this folder");
            Err(invalid.help("leave out --in-place").at("in_place"))
        }
        _ => Ok(()),
    }
}

pub(super) fn use_interface(plan: &mut Plan) {
    if let Some(interface) = RemoteOptions::of(&plan.options).interface {
        // Neither library looks at MASTER_ADDR. To NCCL, a name without `=` is a prefix.
        let variables = [
            ("GLOO_SOCKET_IFNAME".into(), interface.clone()),
            ("NCCL_SOCKET_IFNAME".into(), format!("={interface}")),
        ];
        plan.roles.iter_mut().for_each(|role| role.runtime.defaults.extend(variables.clone()));
    }
}

pub(super) fn check_secrets(plan: &Plan, environment: &Environment) -> Result<()> {
    match plan.secrets.iter().find(|name| environment.var(name).is_none()) {
        Some(name) => Err(unset_secret(name).into()),
        None => Ok(()),
    }
}

fn unset_secret(name: &str) -> Invalid {
    Invalid::new(format!("the secret {name} is not set")).help(format!("export {name} first")).at("secrets")
}
