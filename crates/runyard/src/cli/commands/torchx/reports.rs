//! The commands that only print.

use runyard_backend::options::{Kind, OptionSpec};
use runyard_compat::torchx::{self, BUILT_INS, SCHEDULERS, TorchxScheduler};
use runyard_core::Invalid;
use runyard_core::job::Command;
use runyard_core::plan::RolePlan;
use runyard_core::state::RunState;
use serde_json::json;

use super::replicas;
use crate::cli::{Context, print, summary};
use crate::{Result, Run};

/// As TorchX's `AppState` has it.
fn state(state: RunState) -> String {
    if state == RunState::Lost { RunState::Failed } else { state }.to_string().to_uppercase()
}

pub fn status(run: &mut Run, roles: &[String]) -> Result<()> {
    let (status, plan) = (run.reconcile()?, run.plan()?);
    let known = || plan.roles.iter().map(|role| role.name.as_str());
    if let Some(name) = roles.iter().find(|name| !name.is_empty() && known().all(|role| role != *name)) {
        return Err(Invalid::unknown("role", name, known()).into());
    }
    let mut lines = vec![format!(
        "AppStatus:\n    State: {}\n    Num Restarts: {}\n    Roles:",
        state(status.state),
        status.restarts
    )];
    let culprit = status.cause.as_ref().and_then(|cause| cause.rank);
    for replica in replicas::of(&plan)?
        .iter()
        .filter(|replica| roles.concat().is_empty() || roles.contains(&replica.role.name))
    {
        let was_stopped = culprit.is_some_and(|rank| !replica.ranks.contains(&rank));
        let own = state(if was_stopped { RunState::Cancelled } else { status.state });
        lines.push(format!(
            " {}{}[{}]:{own}",
            if replica.number == 0 { '*' } else { ' ' },
            replica.role.name,
            replica.number
        ));
    }
    lines.push(format!("    Msg: {}", summary::headline(&status)));
    lines.extend(summary::explanation(&status).iter().map(|line| format!("    {line}")));
    Ok(print::out(&lines.join("\n"))?)
}

pub fn describe(run: &Run) -> Result<()> {
    let plan = run.plan()?;
    let role = |role: &RolePlan| {
        let words = match &role.command {
            Command::Words(words) => words.clone(),
            line => vec!["sh".to_owned(), "-c".to_owned(), line.to_string()],
        };
        let amount =
            |amount: Option<runyard_core::units::Amount>| amount.map_or(0, |amount| amount.rounded_up());
        let (cpu, gpu, memory) = (
            amount(role.resources.cpus),
            amount(role.resources.gpus),
            role.resources.memory.map_or(0, |memory| memory.0 >> 20),
        );
        json!({
            "name": role.name, "image": role.image.as_deref().unwrap_or_default(), "entrypoint": words[0], "args": words[1..], "env": role.env,
            "num_replicas": role.nodes, "min_replicas": role.fewest_nodes(), "max_retries": plan.restarts,
            "resource": {"cpu": cpu, "gpu": gpu, "memMB": memory},
        })
    };
    Ok(print::out(&format!(
        "{:#}",
        json!({"name": plan.name, "roles": Vec::from_iter(plan.roles.iter().map(role))})
    ))?)
}

pub fn list(scheduler: Option<&str>, context: &Context) -> Result<()> {
    let client = context.client()?;
    let backend = scheduler
        .map(|name| client.backend_named(Some(&TorchxScheduler::named(name)?.backend)))
        .transpose()?;
    let runs = client
        .reconcile()?
        .runs
        .into_iter()
        .filter(|run| backend.as_ref().is_none_or(|backend| backend.name == run.backend));
    let rows = runs.map(|run| {
        [torchx::handle(&TorchxScheduler::of_backend(&run.backend).name, &run.id), state(run.state)]
    });
    let head = [["APP HANDLE", "APP STATUS"], ["----------", "----------"]].map(|row| row.map(String::from));
    Ok(print::table(head.into_iter().chain(rows))?)
}

/// Of the kinds that TorchX has, the one that a backend's option is given as.
fn kind(spec: &OptionSpec) -> &'static str {
    match spec.kind {
        Kind::Flag => "bool",
        Kind::List => "list",
        _ => "str",
    }
}

pub fn options(only: Option<&str>, as_json: bool, context: &Context) -> Result<()> {
    let client = context.client()?;
    let mut all = serde_json::Map::new();
    for name in only.map_or(SCHEDULERS.map(|(name, _)| name).to_vec(), |name| vec![name]) {
        let scheduler = TorchxScheduler::named(name)?;
        let own = client.describe(client.backend_named(Some(&scheduler.backend))?.build().as_ref())?.options;
        let own = own.iter().filter(|spec| scheduler.options().all(|option| option.name != spec.name));
        let theirs =
            scheduler.options().map(|option| [option.name, option.kind, option.help].map(String::from));
        let rows = Vec::from_iter(
            theirs.chain(own.map(|spec| [spec.name.clone(), kind(spec).to_owned(), spec.help.clone()])),
        );
        if as_json {
            all.insert(
                scheduler.name,
                rows.iter()
                    .map(|[name, kind, help]| json!({"name": name, "kind": kind, "help": help}))
                    .collect(),
            );
        } else {
            print::out(&format!("{}:", scheduler.name))?;
            print::table(rows.into_iter().map(|[name, kind, help]| [format!("    {name}"), kind, help]))?;
        }
    }
    as_json.then(|| print::json(&all)).transpose()?;
    Ok(())
}

pub fn built_ins() -> Result<()> {
    print::out(&format!("Found {} builtin components:", BUILT_INS.len()))?;
    Ok((1..)
        .zip(BUILT_INS)
        .try_for_each(|(number, component)| print::out(&format!(" {number:2}. {}", component.name)))?)
}
