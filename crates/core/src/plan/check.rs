//! The rules that a job must meet beyond its types.

use std::collections::HashSet;

use super::{Plan, RolePlan};
use crate::job::{Command, Env, Job, Procs, Resources, RestartScope};
use crate::runtime::Bootstrap;
use crate::{Invalid, limits};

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
        self::name(name).map_err(|invalid| invalid.at("name"))?;
    }
    if job.time.is_some_and(|time| time.0.is_zero()) {
        return Err(Invalid::new("the time limit is zero")
            .help("leave it out to run without a limit")
            .at("time"));
    }
    secrets(&job.secrets).map_err(|invalid| invalid.at("secrets"))?;
    setup(&job.setup).map_err(|invalid| invalid.at("setup"))?;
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
    roles(job).map_err(|invalid| invalid.at("roles"))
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
            self::name(name)?;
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
        check().map_err(|invalid| invalid.at(name))?;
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

pub(crate) fn name(name: &str) -> Result<(), Invalid> {
    if name.trim().is_empty() || name.contains('\0') || name.chars().count() > limits::NAME_CHARS {
        return Err(Invalid::new("this cannot be a name")
            .help(format!("use 1 to {} characters, and no NUL", limits::NAME_CHARS)));
    }
    Ok(())
}

pub(crate) fn secrets(names: &[String]) -> Result<(), Invalid> {
    let Some(name) = names.iter().find(|name| name.is_empty() || name.contains(['=', '\0'])) else {
        return Ok(());
    };
    // What follows the `=` is the secret itself.
    let name = name.split('=').next().unwrap_or_default();
    Err(Invalid::new("a secret is given by its variable's name alone")
        .help(format!("export {name} in your shell, and write `{name}`")))
}

pub(crate) fn setup(lines: &[String]) -> Result<(), Invalid> {
    // Each line has some shell around it.
    if lines.iter().map(|line| line.len() + 16).sum::<usize>() > limits::SETUP_BYTES {
        return Err(Invalid::new("the setup lines pass the limit of 24 KiB")
            .help("put them in a file, and write `. ./setup.sh`"));
    }
    lines.iter().try_for_each(|line| argument(line))
}

pub(crate) fn env(env: &Env) -> Result<(), Invalid> {
    env.iter()
        .try_for_each(|(name, value)| variable(name, value).map_err(|invalid| invalid.at(name).at("env")))
}

pub(crate) fn variable(name: &str, value: &str) -> Result<(), Invalid> {
    if name.is_empty() || name.contains(['=', ':', '\0']) || name.contains(char::is_whitespace) {
        // To YAML, `{A:1}` is a key with no value.
        return Err(Invalid::new(format!("`{name}` cannot name a variable"))
            .help("write it as NAME: value, with a space after the colon"));
    }
    argument(&format!("{name}={value}"))
}

fn argument(text: &str) -> Result<(), Invalid> {
    let advice = "put the value in a file, and pass its path";
    if text.contains('\0') {
        return Err(Invalid::new("Linux cannot pass a NUL character to a program").help(advice));
    }
    if text.len() > limits::ARGUMENT_BYTES {
        return Err(Invalid::new("an argument or variable passes Linux's limit of 128 KiB").help(advice));
    }
    Ok(())
}

pub(super) fn unnamed(resources: &Resources) -> Result<(), Invalid> {
    if let Some(name) = &resources.name {
        return Err(Invalid::new(format!("there is no site to say what the resources `{name}` are"))
            .help("apply one to the job first")
            .at("resources"));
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
    command(&role.command, &role.env).map_err(|invalid| invalid.at("command"))?;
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

pub(super) fn command(command: &Command, env: &Env) -> Result<(), Invalid> {
    let words = match command {
        Command::Words(words) => &words[..],
        Command::Shell(line) => std::slice::from_ref(line),
    };
    if words.first().is_none_or(|program| program.trim().is_empty()) {
        return Err(Invalid::new("the command is empty").help("name a program, like `command: [train.py]`"));
    }
    if words == ["-m"] {
        return Err(Invalid::new("-m needs a module").help("name one, like `-m package.train`"));
    }
    words.iter().try_for_each(|word| argument(word))?;
    let variables = env.iter().map(|(name, value)| name.len() + value.len());
    if words.iter().map(String::len).chain(variables).sum::<usize>() > limits::COMMAND_BYTES {
        return Err(Invalid::new("the arguments and variables together pass the limit of 1 MiB")
            .help("put long values in files, and pass their paths"));
    }
    Ok(())
}

pub(super) fn size(plan: &Plan) -> Result<(), Invalid> {
    let field = if plan.roles.len() > 1 { "roles" } else { "nodes" };
    let refuse = |count: u32, what: &str, limit: u32| {
        Err(Invalid::new(format!("{count} {what} pass the limit of {limit} in a run"))
            .help("split the job into several runs")
            .at(field))
    };
    if plan.nodes() > limits::NODES {
        return refuse(plan.nodes(), "nodes", limits::NODES);
    }
    match plan.workers() {
        Some(workers) if workers > limits::WORKERS => refuse(workers, "workers", limits::WORKERS),
        _ => Ok(()),
    }
}
