//! Turns a job that names no cluster into the job for one site.

use itertools::Itertools;
use serde_json::Value;

use super::{PathMap, Site};
use crate::job::{Command, Env, Job, Options, Resources, Stage};
use crate::{At, Invalid};

/// The partition of a job that names none.
const GLOBAL_PARTITION: &str = "global";

impl Site {
    /// The job with the site's values wherever it has none of its own, and with its paths mapped.
    ///
    /// The site's image and mounts are left out where the backend `has_images` not. Its setup lines stay with it.
    pub fn apply(&self, job: &Job, paths: &PathMap<'_>, has_images: bool) -> Result<Job, Invalid> {
        let mut job = job.clone();
        let sets = |name: &String| {
            job.env.contains_key(name) || job.roles.values().any(|role| role.env.contains_key(name))
        };
        let is_new = |name: &&String| !sets(name) && !job.secrets.contains(name);
        let secrets: Vec<String> = self.secrets.iter().filter(is_new).cloned().collect();
        job.secrets.extend(secrets);
        let env = self.env.iter().filter(|(name, _)| !job.secrets.contains(name)).chain(&job.env);
        job.env = env.map(|(name, value)| (name.clone(), value.clone())).collect();
        job.image = job.image.take().or_else(|| self.image.clone().filter(|_| has_images));
        if has_images && (job.image.is_some() || job.roles.values().any(|role| role.image.is_some())) {
            let mut mounts = self.mounts.clone();
            mounts.retain(|mount| job.mounts.iter().all(|own| own.target != mount.target));
            job.mounts.splice(0..0, mounts);
        }

        for mount in &mut job.mounts {
            for path in [&mut mount.source, &mut mount.target] {
                *path = paths.word(path).at("mounts")?;
            }
        }
        self.adapt(&mut job.command, &mut job.env, &mut job.resources, paths)?;
        for (name, role) in &mut job.roles {
            self.adapt(&mut role.command, &mut role.env, &mut role.resources, paths).at(name).at("roles")?;
        }
        for (name, stage) in &mut job.tasks {
            self.adapt_stage(stage, paths).at(name).at("tasks")?;
        }
        Ok(job)
    }

    fn adapt_stage(&self, stage: &mut Stage, paths: &PathMap<'_>) -> Result<(), Invalid> {
        for (key, path) in [("lines", &mut stage.lines), ("glob", &mut stage.glob)] {
            *path = path.as_deref().map(|path| paths.word(path)).transpose().at(key)?;
        }
        self.adapt(&mut stage.command, &mut stage.env, &mut stage.resources, paths)
    }

    /// What a job and each of its roles have.
    fn adapt(
        &self,
        command: &mut Option<Command>,
        env: &mut Env,
        resources: &mut Resources,
        paths: &PathMap<'_>,
    ) -> Result<(), Invalid> {
        match command {
            Some(Command::Words(words)) => {
                words.iter_mut().try_for_each(|word| paths.word(word).map(|mapped| *word = mapped))
            }
            Some(Command::Shell(line)) => paths.shell_line(line).map(|mapped| *line = mapped),
            None => Ok(()),
        }
        .at("command")?;
        for (name, value) in env {
            *value = paths.word(value).at(name).at("env")?;
        }
        if let Some(name) = resources.name.take() {
            *resources = resources.or(self.resources_named(&name).at("resources")?);
        }
        Ok(())
    }

    fn resources_named(&self, name: &str) -> Result<&Resources, Invalid> {
        let like = || self.resources.iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
        self.resources.get(name).or_else(|| Some(like()?.1)).ok_or_else(|| {
            let help = match self.resources.keys().join(", ").as_str() {
                "" => "define them in the team file, or give amounts: {cpus: 4, gpus: 1, memory: 16G}"
                    .to_owned(),
                known => format!("use one of: {known}"),
            };
            Invalid::new(format!("the site `{}` has no resources called `{name}`", self.cluster)).help(help)
        })
    }

    /// What `partitions` and `slurm_exclude` mean for a job that says nothing of either.
    pub fn slurm_defaults(&self) -> Options {
        [("partition", self.partitions.get(GLOBAL_PARTITION)), ("exclude", self.slurm_exclude.as_ref())]
            .into_iter()
            .filter_map(|(name, value)| Some((name.to_owned(), Value::from(value?.as_str()))))
            .collect()
    }

    /// Turns `team,global` into Slurm's names. One that the site does not have is Slurm's already.
    pub fn slurm_partitions(&self, names: &str) -> String {
        let named = |name| self.partitions.get(name).map_or(name, String::as_str).split(',');
        names.split(',').map(str::trim).flat_map(named).filter(|name| !name.is_empty()).unique().join(",")
    }
}
