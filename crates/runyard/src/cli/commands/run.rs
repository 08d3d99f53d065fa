pub(super) mod compat_flags;
mod kubeflow;

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use runyard_backend::Images;
use runyard_compat::kubeflow::KubeflowManifests;
use runyard_core::job::{Command, Mount, OutputDir};
use runyard_core::yaml::Source;
use runyard_core::{Invalid, Job};
use runyard_record::Filter;
use runyard_remote::caller;

use crate::cli::foreground::FollowArgs;
use crate::cli::settings::{SettingArgs, replace};
use crate::cli::{Context, print, remote};
use crate::{Client, DryRun, Error, Result, Submission};

/// Run a program, or a job file, on one or more nodes
#[derive(clap::Args)]
#[command(
    override_usage = "runyard run [OPTIONS] PROGRAM [ARGS]...\n       runyard run [OPTIONS] -m MODULE [ARGS]...\n       runyard run [OPTIONS] -f FILE [-f FILE]...",
    after_help = "Examples:\n  runyard run -j 2x4 --restarts 3 train.py --out {output_dir}\n  runyard run -b slurm -o partition=debug -f job.yaml -- --lr 0.1\n  runyard run -f runtime.yaml -f trainjob.yaml"
)]
pub struct Args {
    /// The program and its arguments. A .py file runs under Python. With -f, `-- --FLAG...` adds to the file's command
    #[arg(value_name = "PROGRAM", trailing_var_arg = true, required_unless_present_any = ["file", "module"])]
    words: Vec<String>,

    /// Run a Python module. All that follows is its arguments
    #[arg(short, value_name = "MODULE", num_args = 1.., allow_hyphen_values = true)]
    module: Vec<String>,

    /// A job file, or Kubeflow manifests in one file or several. Options override them
    #[arg(short, long)]
    file: Vec<PathBuf>,

    #[command(flatten)]
    settings: SettingArgs,

    /// What supplies the nodes [default: RUNYARD_BACKEND, else the site's, else the first in `runyard backends`]
    #[arg(short, long, value_name = "NAME")]
    pub(super) backend: Option<String>,

    /// The site to use [default: RUNYARD_CLUSTER, else the detected one]
    #[arg(long, value_name = "NAME")]
    cluster: Option<String>,

    /// Starts the run's id [default: the program's name]
    #[arg(long)]
    name: Option<String>,

    #[command(flatten)]
    pub(super) following: FollowArgs,

    /// Print what the backend would be sent, and start nothing
    #[arg(long)]
    pub(super) dry_run: bool,

    #[arg(skip)]
    sources: OnceLock<Vec<Source>>,

    /// For the Python package: the function that the job calls
    #[arg(long, value_name = "FILE", hide = true)]
    call: Option<PathBuf>,

    /// How workers find each other; `runyard runtimes` lists them [default: torch]
    #[arg(long, value_name = "NAME", help_heading = "Environment")]
    runtime: Option<String>,

    /// Show a folder of the host in the container
    #[arg(long = "mount", value_name = "SRC:DST[:ro]", help_heading = "Environment")]
    mounts: Vec<Mount>,

    /// Add ignored files to the code snapshot
    #[arg(long, value_name = "PATTERN", help_heading = "Environment")]
    include: Vec<String>,

    /// Leave files out of the code snapshot
    #[arg(long, value_name = "PATTERN", help_heading = "Environment")]
    exclude: Vec<String>,

    /// Take no snapshot: run in this folder
    #[arg(long, conflicts_with_all = ["include", "exclude"], help_heading = "Environment")]
    in_place: bool,

    /// Run in a Python environment that is built from this pyproject.toml, uv.lock or requirements.txt
    #[arg(long, value_name = "FILE", help_heading = "Environment")]
    requirements: Option<String>,

    /// Put the output folder in this one. `none` says that no file need be kept, so on Kubernetes it needs no claim
    #[arg(long, value_name = "PLACE", help_heading = "Environment")]
    output_dir: Option<OutputDir>,
}

pub fn run(args: &Args, context: &Context) -> Result<u8> {
    args.with_job(context, |job| start(args, &job, context))
}

pub(super) fn start(args: &Args, job: &Job, context: &Context) -> Result<u8> {
    if let Some(status) = args.submit_elsewhere(job, context)? {
        return Ok(status);
    }
    let (client, submission) = args.destination(context)?;
    if !args.dry_run {
        return args
            .following
            .start_and_follow(context, Filter::default(), || client.submit(job, &submission));
    }
    args.print_request(&client.dry_run(job, &submission)?)?;
    Ok(0)
}

/// A list of items may have come with a command from another machine.
pub(super) fn use_attached(path: &mut String) {
    *path = caller::attached(Path::new(path)).to_string_lossy().into_owned();
}

/// A job file's image may be meant for another backend, but this flag is meant for this one.
fn ensure_images(client: &Client, backend: Option<&str>) -> Result<()> {
    let entry = client.backend_named(backend)?;
    if entry.build().describe()?.capabilities.images == Images::Never {
        let help = "add `-b docker`, or leave out --image";
        return Err(Invalid::new(format!("the {} backend cannot run an image", entry.name))
            .help(help)
            .into());
    }
    Ok(())
}

impl Args {
    /// Gives `start` the job, and shows the line of the job file that an error of its is about.
    pub(in crate::cli) fn with_job(
        &self,
        context: &Context,
        start: impl FnOnce(Job) -> Result<u8>,
    ) -> Result<u8> {
        let mut sources =
            self.file.iter().map(|path| remote::read_source(path)).collect::<Result<Vec<_>, _>>()?;
        let _ = self.sources.set(sources.clone());
        if sources.len() > 1 || sources.iter().any(KubeflowManifests::are_in) {
            let mut flags = Job::default();
            drop(self.apply_to(&mut flags)?);
            if let Some(status) = self.submit_elsewhere(&flags, context)? {
                return Ok(status);
            }
            let (client, submission) = self.destination(context)?;
            let mut job = kubeflow::job(
                &sources,
                flags,
                &client,
                &submission,
                self.dry_run,
                context.terminal.as_ref(),
            )?;
            self.apply_to_whole(&mut job);
            return start(job);
        }
        let source = sources.pop();
        let mut job = source.as_ref().map(Source::parse).transpose()?.unwrap_or_default();
        let from_flags = self.apply_to(&mut job)?;
        job.on.take_if(|_| caller::is_remote());
        job.tasks.values_mut().flat_map(|stage| &mut stage.lines).for_each(use_attached);
        start(job).map_err(|error| match (error, &source) {
            (Error::Invalid(invalid), Some(source)) if !from_flags(&invalid) => source.locate(invalid).into(),
            (error, _) => error,
        })
    }

    /// None if the job is to be submitted here.
    pub(super) fn submit_elsewhere(&self, job: &Job, context: &Context) -> Result<Option<u8>> {
        let mut submission = Submission::default();
        self.settings.add_options(&mut submission);
        let flags = remote::submit::Flags {
            cluster: self.cluster.as_deref(),
            backend: self.backend.as_deref(),
            options: submission.options,
            following: &self.following,
            sources: self.sources.get().map_or(&[], Vec::as_slice),
            call: self.call.as_deref(),
        };
        remote::submit::job(job, flags, context)
    }

    fn print_request(&self, dry_run: &DryRun) -> std::io::Result<()> {
        if self.following.json { print::json(dry_run) } else { print::out(dry_run.request.trim_end()) }
    }

    pub(in crate::cli) fn destination(&self, context: &Context) -> Result<(Client, Submission)> {
        let client = context.client_at(self.cluster.as_deref())?;
        let mut submission = self.following.submission();
        submission.backend.clone_from(&self.backend);
        self.settings.add_options(&mut submission);
        submission.call = self.call.as_deref().map(|call| caller::attached(call).to_owned());
        if self.settings.image.is_some() {
            ensure_images(&client, self.backend.as_deref())?;
        }
        Ok((client, submission))
    }

    /// Returns a test for errors that are about a flag's value, and so not about a line of the file.
    fn apply_to(&self, job: &mut Job) -> Result<impl Fn(&Invalid) -> bool + use<'_>> {
        let module = (!self.module.is_empty()).then(|| "-m".to_owned());
        let words: Vec<String> =
            module.into_iter().chain(self.module.iter().chain(&self.words).cloned()).collect();
        if job.roles.len() > 1 && (self.settings.are_for_a_role() || !words.is_empty()) {
            return Err(Invalid::new(
                "the job has several roles, so a program, -j or resources could be for any",
            )
            .help("set it for the role in the job file")
            .into());
        }
        let flagged = [
            ("command", !words.is_empty()),
            ("name", self.name.is_some()),
            ("runtime", self.runtime.is_some()),
            ("requirements", self.requirements.is_some()),
            ("output_dir", self.output_dir.is_some()),
        ];
        let slot = job.roles.first_mut().map_or(&mut job.command, |(_, role)| &mut role.command);
        let adds = !self.file.is_empty() && self.words.first().is_some_and(|word| word.starts_with('-'));
        match slot {
            Some(Command::Words(own)) if adds => own.extend(words),
            _ if adds => {
                return Err(Invalid::new(
                    "arguments can be added only to a job file's `command` that is a list",
                )
                .help("give the whole command, with its program first")
                .into());
            }
            _ if words.is_empty() => {}
            _ => *slot = Some(Command::Words(words)),
        }
        self.settings.apply_to_role(job);
        replace(&mut job.runtime, &self.runtime);
        if job.roles.len() == 1 {
            replace(&mut job.roles[0].runtime, &self.runtime);
        }
        self.apply_to_whole(job);

        Ok(move |invalid: &Invalid| {
            let is_flagged =
                |field: &String| flagged.contains(&(field.as_str(), true)) || self.settings.set(field);
            invalid.field.iter().any(is_flagged)
        })
    }

    /// The flags that do not say what one role runs, and on what.
    fn apply_to_whole(&self, job: &mut Job) {
        self.settings.apply_to_whole(job);
        job.mounts.retain(|mount| self.mounts.iter().all(|flagged| flagged.target != mount.target));
        job.mounts.extend(self.mounts.iter().cloned());
        job.include.extend(self.include.iter().cloned());
        job.exclude.extend(self.exclude.iter().cloned());
        job.in_place |= self.in_place;
        replace(&mut job.output_dir, &self.output_dir);
        replace(&mut job.requirements, &self.requirements);
        replace(&mut job.name, &self.name);
    }
}
