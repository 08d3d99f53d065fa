//! TorchX's schedulers, and their options.

use indexmap::IndexMap;
use runyard_core::Invalid;
use serde::Serialize;

use super::{TorchxConfig, syntax};
use crate::argparse::boolean;

/// Each with the backend that stands for it.
pub const SCHEDULERS: [(&str, &str); 4] =
    [("local_docker", "docker"), ("local_cwd", "local"), ("slurm", "slurm"), ("kubernetes", "kubernetes")];
/// The rest of TorchX's, each with the nearest thing.
const OTHERS: [(&str, &str); 6] = [
    ("kubernetes_mcad", "use `-s kubernetes`, with `-o queue=NAME` for Kueue"),
    ("aws_batch", PLUGIN),
    ("aws_sagemaker", PLUGIN),
    ("gcp_batch", PLUGIN),
    ("ray", PLUGIN),
    ("lsf", "run `runyard torchrun` on each host of an LSF job"),
];
const PLUGIN: &str = "use local_cwd, local_docker, slurm or kubernetes, or write a backend plugin";
const NO_IMAGE_BUILT: &str = "No effect: the code travels with the run, and no image is built";

#[derive(Debug, Clone, Copy, Serialize)]
#[non_exhaustive]
pub struct RunOption {
    #[serde(skip)]
    backend: &'static str,
    pub name: &'static str,
    /// `str`, `bool`, `list` or `dict`.
    pub kind: &'static str,
    pub help: &'static str,
}

const fn option(
    backend: &'static str,
    name: &'static str,
    kind: &'static str,
    help: &'static str,
) -> RunOption {
    RunOption { backend, name, kind, help }
}

const OPTIONS: [RunOption; 21] = [
    option("local", "log_dir", "str", "A folder for a copy of each replica's output"),
    option("local", "prepend_cwd", "bool", "Put the current folder first on PATH"),
    option("local", "auto_set_cuda_visible_devices", "bool", "Give each replica GPUs of its own"),
    option(
        "docker",
        "copy_env",
        "list",
        "Patterns of variables to pass on, such as HF_*. They are not written down",
    ),
    option("docker", "env", "dict", "Variables, as A:1;B:2"),
    option("docker", "privileged", "bool", "Refused. Use devices=PATH"),
    option("docker", "image_repo", "str", NO_IMAGE_BUILT),
    option("docker", "quiet", "bool", NO_IMAGE_BUILT),
    option("slurm", "partition", "str", "sbatch's --partition"),
    option("slurm", "time", "str", "sbatch's --time"),
    option("slurm", "constraint", "str", "sbatch's --constraint"),
    option("slurm", "comment", "str", "sbatch's --comment"),
    option("slurm", "mail-user", "str", "sbatch's --mail-user"),
    option("slurm", "mail-type", "str", "sbatch's --mail-type"),
    option("slurm", "job_dir", "str", "Run in a snapshot of the workspace, and make this path a link to it"),
    option("kubernetes", "queue", "str", "A Volcano queue. Without one, Volcano is not needed"),
    option("kubernetes", "namespace", "str", "In place of the kubeconfig's"),
    option("kubernetes", "service_account", "str", "The pods' service account"),
    option("kubernetes", "priority_class", "str", "The pods' priority class"),
    option("kubernetes", "image_repo", "str", NO_IMAGE_BUILT),
    option("kubernetes", "quiet", "bool", NO_IMAGE_BUILT),
];

#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct TorchxScheduler {
    /// As in a handle.
    pub name: String,
    pub backend: String,
}

impl TorchxScheduler {
    /// By TorchX's name or the backend's. Any other may be a plugin's.
    pub fn named(typed: &str) -> Result<Self, Invalid> {
        let typed = typed.trim().to_lowercase();
        if let Some((_, help)) = OTHERS.iter().find(|(name, _)| *name == typed) {
            return Err(Invalid::new(format!("runyard has no backend for TorchX's {typed}")).help(*help));
        }
        Ok(Self::of_backend(
            SCHEDULERS.iter().find(|(name, _)| *name == typed).map_or(&typed, |(_, backend)| backend),
        ))
    }

    pub fn of_backend(backend: &str) -> Self {
        let name = SCHEDULERS.iter().find(|(_, own)| *own == backend).map_or(backend, |(name, _)| name);
        Self { name: name.to_owned(), backend: backend.to_owned() }
    }

    /// TorchX's. The backend's own are taken too.
    pub fn options(&self) -> impl Iterator<Item = RunOption> {
        OPTIONS.into_iter().filter(|option| option.backend == self.backend)
    }

    pub fn has_containers(&self) -> bool {
        ["docker", "kubernetes"].contains(&&*self.backend)
    }

    /// TorchX stays with these until the end, and shows their output.
    pub fn is_attended(&self) -> bool {
        self.name.starts_with("local")
    }
}

/// A scheduler's options: those of `-cfg`, over those of its section in `.torchxconfig`.
#[derive(Debug, Clone, Default)]
pub struct SchedulerSettings(pub IndexMap<String, String>);

impl SchedulerSettings {
    pub(super) fn of(
        typed: &str,
        config: &TorchxConfig,
        scheduler: &TorchxScheduler,
    ) -> Result<Self, Invalid> {
        // `torchx configure` writes these for what is not set.
        let is_set = |(_, value): &(String, String)| value != "None" && !value.starts_with("#FIXME");
        Ok(Self(
            config.section(&scheduler.name).into_iter().filter(is_set).chain(syntax::pairs(typed)?).collect(),
        ))
    }

    pub(super) fn take(&mut self, name: &str) -> Option<String> {
        self.0.shift_remove(name).filter(|value| !value.is_empty())
    }

    pub(super) fn take_switch(&mut self, name: &str) -> Result<bool, Invalid> {
        let read = |typed: String| {
            boolean(&typed).ok_or_else(|| {
                Invalid::new(format!("the option {name} cannot be `{typed}`")).help("write True or False")
            })
        };
        self.take(name).map_or(Ok(false), read)
    }
}
