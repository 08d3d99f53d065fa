//! The rules that a job must meet beyond its types.

use std::collections::HashSet;

use super::{Plan, RolePlan};
use crate::check::{self, command, env, secrets, setup, unnamed};
use crate::job::{Job, Procs, Resources, RestartScope};
use crate::runtime::Bootstrap;
use crate::{At, Invalid, limits};

pub(super) fn job(job: &Job) -> Result<(), Invalid> {
    if job.command.is_some() && !job.roles.is_empty() {
        return Err(Invalid::new("a job has `command` or `roles`, not both")
            .help("move the command into a role")
            .at("command"));
    }
    if !job.grid.is_empty() {
        return Err(Invalid::new("the job has a grid, so it is many runs")
            .help("start it with `runyard sweep`")
            .at("grid"));
    }
    if let Some(name) = &job.name {
        check::name(name).at("name")?;
    }
    if job.time.is_some_and(|time| time.0.is_zero()) {
        return Err(Invalid::new("the time limit is zero")
            .help("leave it out to run without a limit")
            .at("time"));
    }
    job.notify.iter().try_for_each(|url| url.check("`notify`")).at("notify")?;
    secrets(&job.secrets).at("secrets")?;
    setup(&job.setup).at("setup")?;
    if let Some(name) = job.secrets.iter().find(|name| {
        job.env.contains_key(*name)
            || job.roles.values().any(|role| role.env.contains_key(*name))
            || job.tasks.values().any(|stage| stage.env.contains_key(*name))
    }) {
        return Err(Invalid::new(format!(
            "the secret `{name}` is also in `env`, which is written to the run's record"
        ))
        .help("remove it from `env`, and export it in your shell")
        .at("secrets"));
    }
    env(&job.env)?;
    let shared: usize = job.env.iter().map(|(name, value)| name.len() + value.len()).sum();
    if shared * (job.roles.len() + job.tasks.len()) > limits::SHARED_ENV_BYTES {
        return Err(Invalid::new(
            "with a copy for each role or stage, the variables pass the limit of 16 MiB",
        )
        .help("put long values in files, and pass their paths")
        .at("env"));
    }
    resources(&job.resources)?;
    roles(job).at("roles")
}

fn roles(job: &Job) -> Result<(), Invalid> {
    if job.roles.len() > limits::ROLES {
        return Err(Invalid::new(format!("{} roles pass the limit of {}", job.roles.len(), limits::ROLES))
            .help("use one role with more workers"));
    }
    if !job.roles.is_empty() && job.roles.values().all(|role| role.service) {
        return Err(Invalid::new("every role is a service, so the job has nothing to finish")
            .help("remove `service: true` from the role whose end should end the job"));
    }
    for (name, role) in &job.roles {
        let check = || {
            check::name(name)?;
            env(&role.env)?;
            resources(&role.resources)?;
            if role.service
                && job.roles.iter().all(|(other, theirs)| theirs.service || role.after.contains(other))
            {
                return Err(Invalid::new(
                    "this service would never run: the job ends with the roles that it comes after",
                )
                .help("remove `service: true`, or let it start before the others have finished")
                .at("after"));
            }
            match role.after.iter().find(|other| !job.roles.contains_key(*other)) {
                Some(other) => {
                    Err(Invalid::unknown("role", other, job.roles.keys().map(String::as_str)).at("after"))
                }
                None => Ok(()),
            }
        };
        check().at(name)?;
    }
    let mut cleared = HashSet::new();
    job.roles.keys().try_for_each(|name| no_cycle(job, name, &mut Vec::new(), &mut cleared))
}

fn no_cycle<'a>(
    job: &'a Job,
    name: &'a str,
    path: &mut Vec<&'a str>,
    cleared: &mut HashSet<&'a str>,
) -> Result<(), Invalid> {
    if let Some(start) = path.iter().position(|earlier| *earlier == name) {
        return Err(Invalid::new(format!("`after` has a cycle: {} -> {name}", path[start..].join(" -> ")))
            .help("remove one of these from `after`, so that a role can go first")
            .at("after")
            .at(name));
    }
    if !cleared.contains(name) {
        path.push(name);
        job.roles[name].after.iter().try_for_each(|other| no_cycle(job, other, path, cleared))?;
        path.pop();
        cleared.insert(name);
    }
    Ok(())
}

fn resources(resources: &Resources) -> Result<(), Invalid> {
    unnamed(resources)?;
    if let Some(gpus) = resources.gpus.filter(|gpus| gpus.thousandths() % 1000 != 0) {
        let help = format!("ask for {}", gpus.rounded_up());
        return Err(Invalid::new(format!("a node cannot have {gpus} GPUs"))
            .help(help)
            .at("gpus")
            .at("resources"));
    }
    if resources.cpus.is_some_and(|cpus| cpus.thousandths() == 0) {
        return Err(Invalid::new("a node cannot have 0 CPUs")
            .help("ask for more, or leave it out")
            .at("cpus")
            .at("resources"));
    }
    Ok(())
}

pub(super) fn role(role: &RolePlan) -> Result<(), Invalid> {
    if role.procs == Procs::Gpu && role.resources.gpus.is_some_and(|gpus| gpus.thousandths() == 0) {
        return Err(Invalid::new("one worker per GPU, with 0 GPUs, is no worker")
            .help("ask for a GPU, or give a number of workers")
            .at("procs"));
    }
    if role
        .image
        .as_ref()
        .is_some_and(|image| image.is_empty() || image.starts_with('-') || image.contains(char::is_control))
    {
        return Err(Invalid::new("this cannot name an image")
            .help("write it like example.org/team/train:1")
            .at("image"));
    }
    command(&role.command, &role.env).at("command")?;
    bootstrap(role)
}

fn bootstrap(role: &RolePlan) -> Result<(), Invalid> {
    let Some(bootstrap) = role.runtime.bootstrap else { return Ok(()) };
    if role.restart_scope == RestartScope::Worker {
        return Err(Invalid::new("the workers of this runtime start together, so one cannot restart alone")
            .help("use `restart_scope: role`")
            .at("restart_scope"));
    }
    let program = role.command.words().into_iter().next().unwrap_or_default();
    let name = program.rsplit('/').next().unwrap_or_default();
    if bootstrap == Bootstrap::Mpi && ["mpirun", "mpiexec"].contains(&name) {
        return Err(Invalid::new(format!("with the runtime `mpi`, every worker would run {name}"))
            .help(format!("leave out {name} and its flags, or use --runtime mpirun"))
            .at("command"));
    }
    match role.procs {
        Procs::Count(procs)
            if bootstrap == Bootstrap::Tensorflow
                && procs * role.working_nodes() > limits::TENSORFLOW_WORKERS =>
        {
            Err(Invalid::new(format!("TF_CONFIG has room for {} workers", limits::TENSORFLOW_WORKERS))
                .help("use one worker a node, which drives all of its GPUs")
                .at("procs"))
        }
        _ => Ok(()),
    }
}

pub(super) fn size(plan: &Plan) -> Result<(), Invalid> {
    let sizes =
        [(plan.nodes(), "nodes", limits::NODES), (plan.workers().unwrap_or(0), "workers", limits::WORKERS)];
    let Some((count, what, limit)) = sizes.into_iter().find(|(count, _, limit)| count > limit) else {
        return Ok(());
    };
    Err(Invalid::new(format!("{count} {what} pass the limit of {limit} in a run"))
        .help("split the job into several runs")
        .at(if plan.roles.len() > 1 { "roles" } else { "nodes" }))
}
