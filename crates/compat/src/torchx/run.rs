//! The arguments of `torchx run`.

use runyard_core::Invalid;

use super::TorchxConfig;
use super::schedulers::{SchedulerSettings, TorchxScheduler};
use crate::argparse::{Grammar, OwnFlags, Parsed};

const GRAMMAR: Grammar<'_> = Grammar {
    tool: "`torchx run`",
    with_values: &["scheduler", "scheduler_args", "workspace", "buck-target", "parent_run_id"],
    switches: &["dryrun", "wait", "log"],
    short: &[
        ("-s", "scheduler"),
        ("-b", "scheduler"),
        ("--backend", "scheduler"),
        ("-cfg", "scheduler_args"),
    ],
};
const CONFIG_KEYS: [&str; 3] = ["scheduler", "workspace", "component"];

#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct TorchxRun {
    pub scheduler: TorchxScheduler,
    pub settings: SchedulerSettings,
    pub dry_run: bool,
    pub wait: bool,
    pub log: bool,
    /// The current folder if None, and none at all if it is empty.
    pub workspace: Option<String>,
    pub parent_run_id: Option<String>,
    /// The flags that are runyard's own, with their values.
    pub own: Vec<String>,
    pub component: Option<String>,
    pub arguments: Vec<String>,
}

impl TorchxRun {
    pub fn parse(words: &[String], config: &TorchxConfig, own: OwnFlags<'_>) -> Result<Self, Invalid> {
        let Parsed { flags, own, mut rest } = GRAMMAR.parse(words, own)?;
        let defaults = config.section("cli:run");
        if let Some(key) = defaults.keys().find(|key| !CONFIG_KEYS.contains(&key.as_str())) {
            return Err(Invalid::unknown("key of [cli:run] in .torchxconfig", key, CONFIG_KEYS));
        }
        let given = |name: &str| flags.get(name).or(defaults.get(name)).cloned();
        let scheduler = TorchxScheduler::named(given("scheduler").as_deref().unwrap_or("local_docker"))?;
        let workspace = flags.get("buck-target").cloned().or_else(|| given("workspace"));
        let workspace = workspace.map(|url| url.trim_start_matches("file://").to_owned());
        if let Some(url) = workspace.as_ref().filter(|url| url.contains("://")) {
            return Err(Invalid::new(format!("the workspace {url} is not a folder"))
                .help("copy it to this machine, and give its path"));
        }
        let has_name = rest.first().is_some_and(|word| !word.starts_with('-'));
        let component = if has_name { rest.split_off_first() } else { defaults.get("component") };
        Ok(Self {
            settings: SchedulerSettings::of(
                flags.get("scheduler_args").map_or("", String::as_str),
                config,
                &scheduler,
            )?,
            scheduler,
            dry_run: flags.contains_key("dryrun"),
            wait: flags.contains_key("wait"),
            log: flags.contains_key("log"),
            workspace,
            parent_run_id: given("parent_run_id"),
            own,
            component: component.cloned(),
            arguments: rest.to_vec(),
        })
    }
}
