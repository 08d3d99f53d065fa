//! Picks out the variables of the submitter's environment that may decide what a job computes.

use runyard_backend::staging::snapshot::{Reach, Variables};
use runyard_core::Plan;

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
const PARTS: [&str; 10] =
    ["CACHE", "COLOR", "CREDENTIAL", "HOME", "KEY", "PASSW", "PROXY", "SECRET", "TOKEN", "VISIBLE_DEVICES"];

fn is_incidental(name: &str) -> bool {
    let name = name.to_uppercase();
    name == "PATH"
        || NAMES.contains(&&*name)
        || PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        || PARTS.iter().any(|part| name.contains(part) && !name.contains("TOKENIZER"))
}

pub(super) fn variables(plan: &Plan, reach: Reach) -> Variables {
    let is_inherited = |name: &String| {
        matches!(reach, Reach::Local | Reach::SharedFolder)
            && !plan.secrets.contains(name)
            && !plan.roles.iter().all(|role| role.env.contains_key(name))
    };
    let all =
        std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    let stages = plan.tasks.iter().flat_map(|tasks| &tasks.stages).map(|stage| &stage.command);
    let commands =
        plan.roles.iter().map(|role| &role.command).chain(stages).flat_map(|command| command.words());
    Variables {
        inherited: all.filter(|(name, _)| is_inherited(name) && !is_incidental(name)).collect(),
        commands: Vec::from_iter(commands.chain(plan.setup.iter().cloned())).join("\n"),
    }
}
