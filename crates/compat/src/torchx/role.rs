//! What one of an application's roles runs, with TorchX's macros filled in.

use runyard_core::job::{Env, Nodes, Procs, Restarts};
use runyard_core::{Invalid, shell};

use super::app::AppRole;
use super::builtins::FIRST_HOST;
use super::syntax;
use crate::argparse::value;
use crate::process::Process;
use crate::text::Text;
use crate::torchrun::{self, Arguments, RENDEZVOUS_FLAGS};

pub(super) const FIRST_HOST_VARIABLE: &str = "TORCHX_RANK0_HOST";
pub(super) const REPLICA_VARIABLE: &str = "RUNYARD_REPLICA";
/// With any flag but these and those of the rendezvous, the real torchrun runs.
const TRANSLATED: [&str; 9] =
    ["nnodes", "nproc-per-node", "max-restarts", "rdzv-id", "role", "tee", "module", "no-python", "run-path"];

pub(super) struct RoleWork {
    pub process: Process,
    /// Where runyard starts the workers in torchrun's place.
    pub workers: Option<TorchrunWorkers>,
}

pub(super) struct TorchrunWorkers {
    pub procs: Procs,
    pub restarts: u32,
    pub variables: Env,
}

/// `image_root` is what `${img_root}` stands for.
pub(super) fn work(role: &AppRole, nodes: Nodes, image_root: &str) -> Result<RoleWork, Invalid> {
    let fill = |text: &String| fill_macros(text, image_root);
    let env = role.env.iter().map(|(name, value)| (name.clone(), fill(value))).collect();
    let has_own_settings = role.env.keys().any(|name| name.starts_with("PET_"));
    let theirs = torchrun_words(role).filter(|_| !has_own_settings).unwrap_or_default();
    let (words, workers) = match Arguments::parse(&theirs)
        .ok()
        .and_then(|arguments| Some((workers(&arguments, nodes)?, arguments)))
    {
        Some((workers, arguments)) => {
            (torchrun::words(&arguments, arguments.script.iter().map(fill), None), Some(workers))
        }
        None if role.entrypoint.is_empty() || role.entrypoint == "<MISSING>" => {
            return Err(Invalid::new("it has no entrypoint").help("give the Role one"));
        }
        None => {
            check_image_root(role, image_root)?;
            ([Text::literal(&role.entrypoint)].into_iter().chain(role.args.iter().map(fill)).collect(), None)
        }
    };
    Ok(RoleWork { process: Process { words, env, folder: None }, workers })
}

fn fill_macros(text: &str, image_root: &str) -> Text {
    Text::substitute(text, |name| match name {
        "app_id" => Some(Text::run_id()),
        "replica_id" => Some(Text::variable(REPLICA_VARIABLE)),
        "rank0_env" => Some(Text::literal(FIRST_HOST_VARIABLE)),
        "img_root" => Some(Text::literal(image_root)),
        _ => None,
    })
}

/// The other macros' values are always plain.
fn check_image_root(role: &AppRole, image_root: &str) -> Result<(), Invalid> {
    let marked = role.args.iter().map(|word| fill_macros(word, &shell::MARK.to_string()).to_string());
    let words = Vec::from_iter([role.entrypoint.clone()].into_iter().chain(marked));
    if image_root.is_empty() || shell::is_plain(image_root) || !shell::marks_code(&words) {
        return Ok(());
    }
    Err(Invalid::new(format!("${{img_root}} stands where its value {image_root:?} could be read as code"))
        .help("add IMG_ROOT=${img_root} to the role's env, and read the variable, as in \"$IMG_ROOT\""))
}

/// What follows `torchrun`, in a role that runs nothing else.
fn torchrun_words(role: &AppRole) -> Option<Vec<String>> {
    let words = match (role.entrypoint.as_str(), &role.args[..]) {
        ("bash" | "sh", [flag, line]) if flag == "-c" => {
            // Only a line that quoting made is sure to hold nothing for the shell to do.
            let line = line.replacen(&format!("--rdzv_endpoint {FIRST_HOST}"), "--rdzv_endpoint first:", 1);
            shlex::split(&line).filter(|words| syntax::join(words.iter().map(String::as_str)) == line)?
        }
        _ => [role.entrypoint.clone()].into_iter().chain(role.args.clone()).collect(),
    };
    let (_, skipped) =
        torchrun::called_by(&words).filter(|(python, _)| ["python", "python3"].contains(python))?;
    Some(words[skipped..].to_vec())
}

/// None unless the replicas form one group, and nothing is lost without torchrun.
fn workers(arguments: &Arguments<'_, String>, nodes: Nodes) -> Option<TorchrunWorkers> {
    let mut flags = arguments.flags.clone();
    flags.retain(|name, value| *name != "rdzv-id" || value != "${app_id}");
    let (theirs, procs) = torchrun::shape(&flags).ok()?;
    let is_translated = flags.keys().all(|name| TRANSLATED.contains(name) || RENDEZVOUS_FLAGS.contains(name));
    let variables = torchrun::named_variables(&flags)
        .ok()
        .filter(|variables| variables.values().all(|value| !value.contains('$')))?;
    let restarts = value::<Restarts>(&flags, "max-restarts").ok()?.map_or(0, |restarts| restarts.0);
    (is_translated && theirs.get() == nodes.get()).then_some(TorchrunWorkers { procs, restarts, variables })
}
