//! `torchx run`.

use std::path::{Path, PathBuf};

use runyard_compat::torchx::{self, App, TorchxEnvironment, TorchxScheduler, TorchxTranslation};
use runyard_core::job::Env;
use runyard_core::yaml::Source;
use runyard_core::{Invalid, Job};
use runyard_record::{Filter, with_path};
use serde::Deserialize;

use super::{component, replicas};
use crate::cli::commands::run::compat_flags::{CompatFlags, Help};
use crate::cli::console::Style;
use crate::cli::raw_stdio::RawStdio;
use crate::cli::routes::{OutputRoute, Router};
use crate::cli::{Context, print, summary};
use crate::{Reporter, Result, Run, Status};

const HELP: Help = Help {
    usage: "runyard torchx run [-s SCHEDULER] [-cfg KEY=VALUE,...] [--dryrun] [--wait] [--log] [--workspace DIR] [OPTIONS] COMPONENT [ARGS]...",
    about: "Start a TorchX component: a built-in one, or FILE.py:FUNCTION. Its own --help lists its arguments",
    backend: "The same as -s [default: .torchxconfig's, else local_docker]",
    example: "Examples:\n  runyard torchx run -s local_cwd dist.ddp -j 1x4 --script train.py -- --lr 0.1\n  runyard torchx run -s slurm -cfg partition=debug --hang-timeout 10m \\\n    components.py:train",
};

/// What `runyard.torchx` sends in place of a component.
#[derive(Deserialize)]
struct EvaluatedApp {
    app: App,
    settings: Env,
}

pub fn run(words: &[String], context: &Context) -> Result<u8> {
    let config = super::config()?;
    let mut asked = torchx::TorchxRun::parse(words, &config, &CompatFlags::flags())?;
    let mut own = CompatFlags::of(&asked.own, &HELP);
    let app = match (&own.app, &asked.component) {
        (Some(file), _) => {
            let EvaluatedApp { app, settings } = component::read(file)?;
            asked.settings.0.extend(settings);
            if asked.scheduler.backend.is_empty() {
                asked.scheduler =
                    TorchxScheduler::of_backend(&context.client_at(None)?.backend_named(None)?.name);
            }
            app
        }
        (None, Some(name)) => match component::evaluate(name, &asked.arguments, &config)? {
            Some(app) => app,
            None => return Ok(0),
        },
        (None, None) => {
            return Err(Invalid::new("there is no component to run")
                .help("name one of `runyard torchx builtins`, or FILE.py:FUNCTION")
                .into());
        }
    };
    let (is_attended, is_dry) = (asked.scheduler.is_attended(), asked.dry_run);
    own.run.following.detach |= !is_attended;
    own.run.following.no_stdin = true;
    (own.run.dry_run, own.print_job) = (own.run.dry_run || is_dry, own.print_job || is_dry);
    let (mut client, mut submission) = own.destination(&asked.scheduler.backend, context)?;
    // TorchX's replicas write to files.
    submission.terminals = [None; 2];

    let here = client.environment().folder()?.to_owned();
    let variables =
        Env::from_iter(client.environment().text_vars().map(|(name, value)| (name.into(), value.into())));
    let site_has_image = client.site().site.image.is_some();
    let environment = TorchxEnvironment {
        config: &config,
        variables: &variables,
        folder: &here.to_string_lossy(),
        site_has_image,
    };
    let TorchxTranslation { mut job, warnings, log_dir, job_dir, .. } =
        torchx::translate(&app, &asked, &environment)?;
    warnings.iter().for_each(|warning| context.terminal.warn(warning));
    let [log_dir, job_dir] = [log_dir, job_dir].map(|path| path.map(|path| here.join(path)));
    if let Some(taken) = job_dir.as_ref().filter(|path| path.symlink_metadata().is_ok()) {
        return Err(Invalid::new(format!("the job_dir {} exists", taken.display()))
            .help("give a new path")
            .into());
    }
    if log_dir.is_some() && own.run.following.detach {
        return Err(Invalid::new("this command writes the files of log_dir, so it cannot detach")
            .help("leave one of them out")
            .into());
    }
    if asked.scheduler.backend != "local" && !job.in_place {
        enter_workspace(&asked, &mut job, own.has_image(), &here)?;
        client = client.with_environment(crate::Environment::current());
    }
    if submission.options.contains_key("flags") && job.options.values().any(|own| own.contains_key("flags")) {
        return Err(Invalid::new(
            "`-o flags` would replace the sbatch flags that the scheduler's options give",
        )
        .help("give them as `-cfg flags=...`")
        .into());
    }
    if !own.apply_to(&mut job, &client, &mut submission)? {
        return Ok(0);
    }

    let mut submitted = None;
    let start = || {
        let run = client.submit(&job, &submission)?;
        if let Some(link) = &job_dir {
            let linked = link.parent().map_or(Ok(()), std::fs::create_dir_all).and_then(|()| {
                std::os::unix::fs::symlink(run.last_status().work_dir.unwrap_or_default(), link)
            });
            linked.map_err(with_path(link)).unwrap_or_else(|error| {
                context.terminal.warn(&format!("the run goes on without its job_dir: {error}"))
            });
        }
        submitted = Some(run.share());
        Ok(run)
    };
    let following = &own.run.following;
    let name = |run: &Run| torchx::handle(&asked.scheduler.name, run.id());
    let code = following.follow_as(context, name, start, |run, [_, stderr]| {
        print::out(&name(run))?;
        show(run, stderr, log_dir, context)
    })?;
    let is_watched = following.detach && code == 0 && (asked.wait || asked.log);
    let Some(mut run) = submitted.filter(|_| is_watched) else { return Ok(code) };
    // As in TorchX, Ctrl-C now ends the watching, and not a job that may have queued for days.
    let [_, stderr] = RawStdio::standard()?.0;
    let status = if asked.log { show(&mut run, stderr, None, context) } else { run.wait() }?;
    Ok(summary::conclude(&status, context.terminal.as_ref()))
}

/// The snapshot is of the current folder.
fn enter_workspace(asked: &torchx::TorchxRun, job: &mut Job, has_image: bool, here: &Path) -> Result<()> {
    if let Some(folder) = &asked.workspace {
        job.mounts
            .iter_mut()
            .for_each(|mount| mount.source = here.join(&mount.source).to_string_lossy().into_owned());
        std::env::set_current_dir(folder).map_err(|error| {
            Invalid::new(format!("cannot use the workspace {folder}: {error}")).help("give a folder")
        })?;
    }
    let has_containers = asked.scheduler.has_containers();
    if has_containers && !has_image && Path::new("Dockerfile.torchx").exists() {
        let invalid = Invalid::new("the workspace has a Dockerfile.torchx, and runyard builds no image");
        return Err(invalid
            .help("build it with `docker build -f Dockerfile.torchx`, and put --image before the component")
            .into());
    }
    for file in has_containers
        .then_some(".dockerignore")
        .into_iter()
        .chain([".torchxignore"])
        .map(Path::new)
        .filter(|file| file.exists())
    {
        job.exclude.extend(torchx::exclusions(Source::read(file)?.text()));
    }
    Ok(())
}

/// On stderr, since stdout is for the handle.
fn show(run: &mut Run, stderr: RawStdio, log_dir: Option<PathBuf>, context: &Context) -> Result<Status> {
    let plan = run.plan()?;
    let replicas = replicas::of(&plan).unwrap_or_default();
    let console = context.console(&plan, Style::FOREGROUND, stderr.twice()?);
    let mut router = Router::new(console, |origin, place| {
        let Some(replica) = replicas.iter().find(|replica| replica.ranks.contains(&origin.rank)) else {
            return OutputRoute { is_shown: true, ..OutputRoute::default() };
        };
        let folder = log_dir.iter().map(|dir| {
            dir.join(format!(
                "{}/{}/{}/{}",
                torchx::SESSION,
                plan.run_id,
                replica.role.name.replace('/', "_"),
                replica.number
            ))
        });
        let files = folder.flat_map(|folder| {
            [origin.stream.name(), "combined"].map(|name| folder.join(format!("{name}.log")))
        });
        OutputRoute {
            is_shown: true,
            prefix: Some(replica.prefix(place.local_rank)),
            files: files.collect(),
            ..OutputRoute::default()
        }
    });
    let status = run.follow(&mut run.record().reader(Filter::default()), &mut router)?;
    router.finish()?;
    Ok(status)
}
