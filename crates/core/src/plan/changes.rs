//! What a resume may change about a plan.

use std::mem::take;

use super::{Plan, Recovery, rules, tasks};
use crate::job::{Command, HangTimeout, Job, KeepEvery, Procs, Restarts, Status};
use crate::template::{self, Filler};
use crate::{At, Invalid, check};

impl Plan {
    /// This plan with the keys that `changes` has. Its `command` holds arguments to add, and has been through the site.
    pub fn changed(&self, changes: &Job) -> Result<Self, Invalid> {
        check_keys(changes)?;
        self.check_kind(changes)?;
        let mut plan = self.clone();
        plan.restarts = changes.restarts.map_or(self.restarts, |restarts| restarts.0);
        (plan.time, plan.grace) = (changes.time.or(self.time), changes.grace.unwrap_or(self.grace));
        plan.numa_binding = changes.numa_binding.or(self.numa_binding);
        plan.webhook.clone_from(&changes.notify);
        plan.secrets.retain(|name| !changes.secrets.contains(name));
        plan.secrets.extend(changes.secrets.iter().cloned());
        rules::job(&Job { secrets: plan.secrets.clone(), ..changes.clone() })?;

        let placeholders = super::placeholders(&self.run_id, &self.placement);
        let filler = Filler { placeholders: &placeholders, later: &[] };
        for line in &changes.setup {
            plan.setup.push(filler.shell_line(line).at("setup")?);
        }
        let settings = self.recovery.with(changes, self.restarts);
        plan.recovery = Recovery {
            node_timeout: self.recovery.node_timeout,
            quick_takeover: self.recovery.quick_takeover,
            ..Recovery::of(&settings, &Default::default(), plan.grace, filler)?
        };
        plan.recovery.health = plan.recovery.health.take().or_else(|| self.recovery.health.clone());

        for role in &mut plan.roles {
            let working = changes.nodes.map_or(role.working_nodes(), |nodes| nodes.get());
            role.spares = changes.spares.map_or(role.spares, |spares| spares.0);
            role.nodes = working + role.spares;
            if let Some(nodes) = changes.nodes {
                role.min_nodes = Some(nodes.fewest()).filter(|fewest| *fewest < working);
            }
            role.resources = changes.resources.or(&role.resources);
            role.image = changes.image.clone().or(role.image.take());
            role.env.retain(|name, _| !changes.secrets.contains(name));
            let filled =
                |(name, value): (&String, &String)| (name.clone(), template::fill(value, &placeholders));
            role.env.extend(changes.env.iter().map(filled));
            if let Some(added) = &changes.command {
                role.command = with_arguments(&role.command, added, filler).at("command")?;
            }
            match &mut plan.tasks {
                Some(tasks) => {
                    tasks.slots = changes.procs.or(tasks.slots);
                    tasks.check_fit(&role.resources)?;
                }
                None => role.procs = changes.procs.unwrap_or(role.procs),
            }
            rules::role(role)?;
        }
        rules::size(&plan)?;
        plan.roles.iter().try_for_each(|role| check::setup(&plan.setup_of(role))).at("setup")?;
        Ok(plan)
    }

    /// Whether the two would give one result, as a sweep's table takes for granted.
    pub fn computes_as(&self, other: &Self) -> bool {
        let work = |plan: &Self| {
            Vec::from_iter(plan.roles.iter().cloned().map(|role| {
                let sets_workers = match role.procs {
                    Procs::Count(_) => (None, None),
                    _ => (role.resources.gpus, role.resources.cpus),
                };
                let shape = (role.working_nodes(), role.min_nodes, role.procs, sets_workers);
                (role.command, role.env, role.image, shape)
            }))
        };
        self.setup == other.setup && work(self) == work(other)
    }

    fn check_kind(&self, changes: &Job) -> Result<(), Invalid> {
        let is_for_a_role = changes.command.is_some()
            || changes.nodes.is_some()
            || changes.procs.is_some()
            || changes.resources != Default::default();
        let (message, help) = if self.roles.len() > 1 && is_for_a_role {
            ("the run has several roles, so arguments, -j or resources could be for any", "start a new run")
        } else if self.placement.call.is_some() && changes.command.is_some() {
            ("the run calls a function, which takes no command line", "submit the function again")
        } else if self.tasks.is_some() && (changes.command.is_some() || !changes.env.is_empty()) {
            ("the tasks that have succeeded had other arguments or variables", "start a new run")
        } else if changes.image.is_some() && self.roles.iter().any(|role| role.image.is_none()) {
            ("the run has no image to replace", "start a new run with --image")
        } else if self.tasks.is_some() {
            return tasks::refuse_gang_keys(changes);
        } else {
            return Ok(());
        };
        Err(Invalid::new(message).help(help))
    }
}

fn check_keys(changes: &Job) -> Result<(), Invalid> {
    let fixed = [
        ("name", changes.name.is_some()),
        ("roles", !changes.roles.is_empty()),
        ("tasks", !changes.tasks.is_empty()),
        ("mounts", !changes.mounts.is_empty()),
        ("include", !changes.include.is_empty()),
        ("exclude", !changes.exclude.is_empty()),
        ("in_place", changes.in_place),
        ("on", changes.on.is_some()),
        ("requirements", changes.requirements.is_some()),
        ("output_dir", changes.output_dir.is_some()),
        ("runtime", changes.runtime.is_some()),
        ("runtimes", !changes.runtimes.is_empty()),
        ("restart_scope", changes.restart_scope.is_some()),
    ];
    match fixed.into_iter().find(|(_, is_given)| *is_given) {
        Some((key, _)) => {
            Err(Invalid::new(format!("a resume cannot change `{key}`")).help("start a new run"))
        }
        None => Ok(()),
    }
}

fn with_arguments(command: &Command, added: &Command, filler: Filler<'_>) -> Result<Command, Invalid> {
    match (command, filler.command(added)?) {
        (Command::Words(own), Command::Words(added)) if !crate::shell::has_script(own) => {
            Ok(Command::Words([own.clone(), added].concat()))
        }
        _ => Err(Invalid::new("arguments cannot be added to a shell's line")
            .help("pass the value in a variable with -e, or start a new run")),
    }
}

impl Recovery {
    /// The keys that would give these settings, but for `health`, with those of `changes` over them.
    fn with(&self, changes: &Job, restarts: u32) -> Job {
        let mut job = changes.clone();
        let hang_timeout = self.hang_timeout.map(HangTimeout::After);
        job.hang_timeout =
            job.hang_timeout.or(hang_timeout).or(self.ignores_hangs.then_some(HangTimeout::Off));
        job.startup_timeout =
            job.startup_timeout.or(self.startup_timeout.filter(|_| self.has_own_startup_timeout));
        job.restarts = job.restarts.or((!self.may_restart_unasked).then_some(Restarts(restarts)));
        job.allocation_time = job.allocation_time.or(self.allocation_time);
        job.signal = job.signal.or(Some(self.signal));
        job.keep_every = job.keep_every.or(self.keep_every.map(KeepEvery));
        job.write_every = job.write_every.or(self.write_every);
        job.no_probe |= self.no_probe;
        job.keep_state |= self.keep_state;
        job.metrics = self.metrics.clone().into_iter().chain(take(&mut job.metrics)).collect();
        if job.final_statuses.is_empty() {
            job.final_statuses = self.final_statuses.iter().copied().map(Status).collect();
        }
        if job.preload.is_empty() {
            let is_off = self.preload.is_empty() && !self.auto_preload;
            job.preload = if is_off { vec!["off".to_owned()] } else { self.preload.clone() };
        }
        job
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::Placement;

    fn job(text: &str) -> Job {
        serde_saphyr::from_str(text).unwrap()
    }

    fn plan(text: &str) -> Plan {
        Plan::new(&job(text), "id", Placement::new("/work".as_ref(), "/out".as_ref()).unwrap()).unwrap()
    }

    #[test]
    fn a_changed_plan_is_the_one_that_the_changed_job_would_have_had() {
        let settings = [
            ("nodes: 2", "nodes: '1:3'"),
            ("procs: 2", "procs: gpu"),
            ("spares: 1", "spares: 0"),
            ("resources: {memory: 1G}", "resources: {memory: 2G}"),
            ("env: {A: a}", "env: {A: '{run_id}'}"),
            ("restarts: 1", "restarts: 0"),
            ("time: 1h", "time: 2h"),
            ("grace: 1s", "grace: 9s"),
            ("allocation_time: 1h", "allocation_time: 2h"),
            ("signal: USR1", "signal: TERM"),
            ("hang_timeout: 'off'", "hang_timeout: 1m"),
            ("hang_timeout: 1m", "hang_timeout: auto"),
            ("startup_timeout: 1m", "startup_timeout: 2m"),
            ("preload: ['off']", "preload: [torch]"),
            ("preload: [torch]", "preload: [auto]"),
            ("metrics: {a: (x)}", "metrics: {a: (y)}"),
            ("final_statuses: [3]", "final_statuses: [4]"),
            ("health: 'echo {{run_id}}'", "health: 'true'"),
            ("keep_every: 2", "keep_every: 3"),
            ("write_every: 1m", "write_every: 2m"),
            ("no_probe: true", "no_probe: true"),
        ];
        let whole = |setting: &str| plan(&format!("command: [a.py]\n{setting}"));
        for (old, new) in settings {
            assert_eq!(whole(old).changed(&Job::default()).unwrap(), whole(old), "{old}");
            assert_eq!(whole(old).changed(&job(new)).unwrap(), whole(new), "{new}");
            assert_eq!(whole("").changed(&job(new)).unwrap(), whole(new), "{new}");
        }
        let added = whole("").changed(&job("command: [--out, '{output_dir}']")).unwrap();
        assert_eq!(added, plan("command: [a.py, --out, /out]"));
    }

    #[test]
    fn what_would_be_ignored_or_mix_results_is_refused() {
        for (old, new, refusal) in [
            ("command: echo", "command: [a]", "a shell's line"),
            ("command: [bash, -c, echo]", "command: [a]", "a shell's line"),
            ("command: [a]", "runtime: plain", "cannot change `runtime`"),
            ("command: [a]", "image: b", "no image"),
            ("{command: [a], secrets: [A]}", "env: {A: b}", "also in `env`"),
            ("{command: [a], allocation_time: 1m}", "grace: 2m", "leaves no time"),
            ("roles: {a: {command: [a]}, b: {command: [b]}}", "nodes: 2", "several roles"),
            ("tasks: {a: {command: [a]}}", "env: {A: b}", "tasks that have succeeded"),
            ("tasks: {a: {command: [a]}}", "spares: 1", "cannot have `spares`"),
        ] {
            let message = plan(old).changed(&job(new)).unwrap_err().to_string();
            assert!(message.contains(refusal), "{new}: {message}");
        }
    }
}
