//! Picks out the variables of the submitter's environment that may decide what a job computes.

use runyard_backend::staging::snapshot::{Reach, Variables};
use runyard_core::Plan;
use runyard_host::Environment;

/// These differ between terminals, users or machines, or runyard sets them.
const NAMES: [&str; 19] = [
    "COLUMNS",
    "DISPLAY",
    "EDITOR",
    "HOSTNAME",
    "LANG",
    "LINES",
    "LOGNAME",
    "OLDPWD",
    "PAGER",
    "PWD",
    "RANK",
    "SHELL",
    "SHLVL",
    "STY",
    "TEMP",
    "TMP",
    "TMPDIR",
    "USER",
    "WORLD_SIZE",
];
const PREFIXES: [&str; 16] = [
    "_",
    "CONDA_",
    "GLOO_",
    "LC_",
    "LD_",
    "LOCAL_",
    "MASTER_",
    "NCCL_",
    "PYTHON",
    "RUNYARD_",
    "SLURM_",
    "SSH_",
    "TERM",
    "TMUX",
    "VIRTUAL_ENV",
    "XDG_",
];
/// Places for caches and programs, devices, and credentials, whose digests must not be kept.
const ENDINGS: [&str; 17] = [
    "ACCESS_KEY",
    "ACCESS_KEY_ID",
    "APIKEY",
    "API_KEY",
    "CACHE_DIR",
    "COLOR",
    "CREDENTIALS",
    "CUDA_HOME",
    "HF_HOME",
    "HUB_CACHE",
    "PASSWORD",
    "PRIVATE_KEY",
    "PROXY",
    "TOKEN",
    "TORCH_HOME",
    "TRANSFORMERS_CACHE",
    "VISIBLE_DEVICES",
];

fn is_incidental(name: &str) -> bool {
    ["HOME", "PATH"].contains(&name)
        || NAMES.contains(&name)
        || PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        || ENDINGS.iter().any(|ending| name.ends_with(ending))
        || name.contains("SECRET")
}

/// The folder of the Python that workers will find. It stands for all of `PATH`, most of which does not matter.
fn python_folder(environment: &Environment) -> Option<String> {
    let folder = environment.paths("PATH").find(|folder| folder.join("python3").is_file())?;
    Some(folder.canonicalize().ok()?.to_string_lossy().into_owned())
}

/// The words of all of a plan's commands and its setup lines, one on each line.
pub(super) fn commands(plan: &Plan) -> String {
    let stages = plan.tasks.iter().flat_map(|tasks| &tasks.stages).map(|stage| &stage.command);
    let words = plan.roles.iter().map(|role| &role.command).chain(stages).flat_map(|command| command.words());
    Vec::from_iter(words.chain(plan.setup.iter().cloned())).join("\n")
}

pub(super) fn variables(plan: &Plan, reach: Reach, environment: &Environment) -> Variables {
    let is_inherited = |name: &String| {
        matches!(reach, Reach::Local | Reach::SharedFolder)
            && !plan.secrets.contains(name)
            && !plan.roles.iter().all(|role| role.env.contains_key(name))
    };
    let all = environment.text_vars().map(|(name, value)| (name.to_owned(), value.to_owned()));
    let mut variables = Variables {
        inherited: all.filter(|(name, _)| is_inherited(name) && !is_incidental(name)).collect(),
        python_path: (environment.var_os("PYTHONPATH").filter(|_| is_inherited(&"PYTHONPATH".to_owned())))
            .map_or_else(Vec::new, |list| std::env::split_paths(list).collect()),
        commands: commands(plan),
    };
    // Setup lines choose their own.
    if is_inherited(&"PATH".to_owned()) && plan.setup.is_empty() && plan.placement.requirements.is_none() {
        variables.inherited.extend(python_folder(environment).map(|folder| ("PATH".to_owned(), folder)));
        variables.commands += "\n$PATH";
    }
    variables
}
