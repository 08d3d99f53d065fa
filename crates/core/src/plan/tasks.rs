//! Plans a job's `tasks`. Such a job has one role, whose worker on each node starts that node's tasks.

use std::fmt;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::{Placement, RolePlan};
use crate::job::{Command, Env, ItemRange, Job, Procs, Resources, Role, Stage};
use crate::template::{self, Filler, ITEM, ItemCommand, Placeholder, Template};
use crate::units::{Amount, Memory, Span};
use crate::{At, Invalid, check, limits};

/// The one stage of `runyard map`.
pub const MAP_STAGE: &str = "map";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TasksPlan {
    /// Each comes after all that it depends on.
    pub stages: Vec<StagePlan>,
    /// The cap on a node's running tasks.
    pub slots: Option<Procs>,
    /// As in [`Job::takes_calls`].
    #[serde(default)]
    pub takes_calls: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ItemSource {
    None,
    Range(ItemRange),
    Lines(String),
    Glob(String),
    /// Those of the first stage in `after_each`.
    Inherited,
}

/// As the end of a sentence about the stage's command.
impl fmt::Display for ItemSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => Ok(()),
            Self::Range(range) => write!(f, ", for each of {range}"),
            Self::Lines(path) => write!(f, ", for each line of {path}"),
            Self::Glob(pattern) => write!(f, ", for each of {pattern}"),
            Self::Inherited => f.write_str(", for each item of the stage that it follows"),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StagePlan {
    pub name: String,
    /// `{}` is still in it, and in `env`.
    pub command: Command,
    pub env: Env,
    pub items: ItemSource,
    pub batch: u16,
    /// Places in [`TasksPlan::stages`].
    pub after: Vec<u32>,
    pub after_each: Vec<u32>,
    pub after_any: Vec<u32>,
    pub resources: Resources,
    pub retries: u16,
    pub prioritize_retry: bool,
    pub timeout: Option<Span>,
    pub boost: Option<u16>,
    pub speculate: bool,
}

impl StagePlan {
    /// Whether it waits for no other stage.
    pub fn is_first(&self) -> bool {
        self.after.is_empty() && self.after_each.is_empty() && self.after_any.is_empty()
    }

    /// Places an error about one of its keys where a job file has that key.
    pub fn blame(&self, invalid: Invalid) -> Invalid {
        invalid.at(&self.name).at("tasks")
    }

    /// Such as `a task of encode`.
    pub fn subject(&self) -> String {
        if self.name == MAP_STAGE { "a task".to_owned() } else { format!("a task of `{}`", self.name) }
    }
}

/// None for a job with no tasks. Each agent puts its own binary in the place of the command's first word.
pub(super) fn role(job: &Job) -> Option<Role> {
    let command = Some(Command::Words(vec!["runyard".to_owned(), "runner".to_owned()]));
    (!job.tasks.is_empty()).then(|| Role { command, ..Role::default() })
}

/// None for a job with no tasks. `role` is made to suit them.
pub(super) fn plan(
    job: &Job,
    role: &mut RolePlan,
    placement: &Placement,
    placeholders: &[Placeholder<'_>],
) -> Result<Option<TasksPlan>, Invalid> {
    if job.tasks.is_empty() {
        return Ok(None);
    }
    refuse_gang_keys(job)?;
    if role.runtime.bootstrap.is_some() || role.runtime.starts_processes {
        return Err(Invalid::new("this runtime joins workers into a gang, and each task runs alone")
            .help("leave it out")
            .at("runtime"));
    }
    let mut stages: Vec<StagePlan> = Vec::new();
    for (name, stage) in in_order(&job.tasks).at("tasks")? {
        let planned = plan_stage(job, name, stage, &stages, placeholders);
        stages.push(planned.at(name).at("tasks")?);
    }
    let counted = |stage: &StagePlan| match stage.items {
        ItemSource::Range(range) => (range.last - range.first) / u64::from(stage.batch) + 1,
        _ => 1,
    };
    if stages.iter().map(counted).sum::<u64>() > limits::TASKS {
        let invalid = Invalid::new(format!("the stages pass the limit of {} tasks in a run", limits::TASKS));
        return Err(invalid.help("give each task more items with `batch`").at("tasks"));
    }
    let tasks = TasksPlan { stages, slots: job.procs, takes_calls: job.takes_calls };
    role.procs = Procs::Count(1);
    // Setup lines see these as they are here.
    for (name, value) in job.env.iter().filter(|(_, value)| value.contains("{{}}")) {
        let value = Template::without_item(&Filler { placeholders, later: &[ITEM] }.text(value)?).fill(b"");
        role.env.insert(name.clone(), String::from_utf8_lossy(&value).into_owned());
    }
    tasks.size_nodes(&mut role.resources, placement);
    tasks.check_fit(&role.resources)?;
    Ok(Some(tasks))
}

pub(super) fn refuse_gang_keys(job: &Job) -> Result<(), Invalid> {
    let keys = [
        ("command", job.command.is_some(), "move the command into a stage"),
        ("roles", !job.roles.is_empty(), "split it into two jobs"),
        ("spares", job.spares.is_some(), "ask for more nodes: tasks go on with those that are left"),
        ("restart_scope", job.restart_scope.is_some(), "give a stage `retries`, or map --retries"),
        ("final_statuses", !job.final_statuses.is_empty(), "give a stage `retries`, or map --retries"),
        ("hang_timeout", job.hang_timeout.is_some(), "give a stage a `timeout`, or map --task-timeout"),
        ("startup_timeout", job.startup_timeout.is_some(), "give a stage a `timeout`, or map --task-timeout"),
        ("preload", !job.preload.is_empty(), "give each task more items with `batch`, or map --batch"),
        ("metrics", !job.metrics.is_empty(), "have the tasks append to $RUNYARD_METRICS"),
        ("keep_state", job.keep_state, "run the training as a job with a `command`"),
        ("keep_every", job.keep_every.is_some(), "run the training as a job with a `command`"),
        ("write_every", job.write_every.is_some(), "run the training as a job with a `command`"),
        ("numa_binding", job.numa_binding.is_some(), "start the task's command with numactl"),
        ("health", job.health.is_some(), "make it a `setup` line: a node where one fails is left out"),
    ];
    match keys.into_iter().find(|(_, is_given, _)| *is_given) {
        Some((key, _, help)) => {
            Err(Invalid::new(format!("a job of tasks cannot have `{key}`")).help(help).at(key))
        }
        None => Ok(()),
    }
}

/// The stages as they were written, but each after those that it depends on.
fn in_order(stages: &IndexMap<String, Stage>) -> Result<Vec<(&String, &Stage)>, Invalid> {
    if stages.len() > limits::STAGES {
        return Err(Invalid::new(format!("{} stages pass the limit of {}", stages.len(), limits::STAGES))
            .help("use one stage with more items"));
    }
    let mut ordered = IndexMap::new();
    stages.keys().try_for_each(|name| visit(stages, name, &mut Vec::new(), &mut ordered))?;
    Ok(ordered.into_iter().collect())
}

fn visit<'a>(
    stages: &'a IndexMap<String, Stage>,
    name: &'a String,
    path: &mut Vec<&'a str>,
    ordered: &mut IndexMap<&'a String, &'a Stage>,
) -> Result<(), Invalid> {
    if ordered.contains_key(name) {
        return Ok(());
    }
    path.push(name);
    for (key, other) in stages[name].dependencies() {
        let refuse = |invalid: Invalid| Err(invalid.at(key).at(name));
        if !stages.contains_key(other) {
            return refuse(Invalid::unknown("stage", other, stages.keys().map(String::as_str)));
        }
        if let Some(start) = path.iter().position(|earlier| earlier == other) {
            let cycle = format!("stages wait for each other: {} -> {other}", path[start..].join(" -> "));
            return refuse(
                Invalid::new(cycle).help(format!("remove `{other}` here, so that a stage can go first")),
            );
        }
        visit(stages, other, path, ordered)?;
    }
    path.pop();
    ordered.insert(name, &stages[name]);
    Ok(())
}

fn plan_stage(
    job: &Job,
    name: &str,
    stage: &Stage,
    earlier: &[StagePlan],
    placeholders: &[Placeholder<'_>],
) -> Result<StagePlan, Invalid> {
    let is_plain = name.chars().all(|c| c.is_alphanumeric() || "_-.".contains(c));
    if !is_plain || name.is_empty() || name.chars().count() > limits::STAGE_NAME_CHARS {
        return Err(Invalid::new(format!("`{name}` cannot name a stage"))
            .help(format!("use up to {} letters, digits and _ - .", limits::STAGE_NAME_CHARS)));
    }
    check::env(&stage.env)?;
    let places = |names: &[String]| {
        (0..).zip(earlier).filter(|(_, other)| names.contains(&other.name)).map(|(place, _)| place).collect()
    };
    let mut after_each: Vec<u32> = places(&stage.after_each);
    after_each.sort_by_key(|place| earlier[*place as usize].name != stage.after_each[0]);
    let followed: Vec<&StagePlan> = after_each.iter().map(|place| &earlier[*place as usize]).collect();
    // The job's other variables are the same for all of a node's tasks, which inherit them.
    let env = job.env.iter().filter(|(_, value)| value.contains("{}")).chain(&stage.env);
    let filler = Filler { placeholders, later: &[ITEM] };
    let variable =
        |(name, value): (&String, &String)| Ok((name.clone(), filler.text(value).at(name).at("env")?));
    let planned = StagePlan {
        name: name.to_owned(),
        command: super::fill_command(stage.command.as_ref(), filler)?,
        env: env.map(variable).collect::<Result<_, Invalid>>()?,
        items: item_source(stage, &followed, placeholders)?,
        batch: stage.batch.map_or(1, |batch| batch.0),
        after: places(&stage.after),
        after_any: places(&stage.after_any),
        after_each,
        resources: stage.resources.clone(),
        retries: stage.retries.map_or(0, |retries| retries.0),
        prioritize_retry: stage.prioritize_retry,
        timeout: stage.timeout,
        boost: stage.boost.map(|boost| boost.0).filter(|factor| *factor > 1),
        speculate: stage.speculate,
    };
    check::command(&planned.command, &planned.env).at("command")?;
    check_stage(job, &planned)?;
    check_items(&planned).at("command")?;
    Ok(planned)
}

fn item_source(
    stage: &Stage,
    followed: &[&StagePlan],
    placeholders: &[Placeholder<'_>],
) -> Result<ItemSource, Invalid> {
    if let Some(other) = followed.iter().find(|other| other.items == ItemSource::None) {
        return Err(Invalid::new(format!("`{}` has no items to wait for one by one", other.name))
            .help("name it in `after`")
            .at("after_each"));
    }
    let source = match (stage.range, &stage.lines, &stage.glob) {
        (Some(range), None, None) => ItemSource::Range(range),
        (None, Some(path), None) => ItemSource::Lines(template::fill(path, placeholders)),
        (None, None, Some(pattern)) => {
            let escaped: Vec<String> = placeholders.iter().map(|it| globset::escape(it.value)).collect();
            let literal = placeholders.iter().zip(&escaped).map(|(it, value)| Placeholder { value, ..*it });
            let pattern = template::fill(pattern, &literal.collect::<Vec<_>>());
            crate::pattern::Pattern::new(&pattern).at("glob")?;
            ItemSource::Glob(pattern)
        }
        (None, None, None) => match followed.first().map(|first| &first.items) {
            Some(range @ ItemSource::Range(_)) => range.clone(),
            Some(_) => ItemSource::Inherited,
            None => ItemSource::None,
        },
        (_, lines, _) => {
            return Err(Invalid::new("a stage takes its items from one of `range`, `lines` and `glob`")
                .help("keep one, or make two stages")
                .at(if lines.is_some() { "lines" } else { "glob" }));
        }
    };
    for other in followed {
        if let (ItemSource::Range(own), ItemSource::Range(theirs)) = (&source, &other.items)
            && (own.first < theirs.first || own.last > theirs.last)
        {
            return Err(Invalid::new(format!(
                "items {own} cannot each wait for `{}`, which has {theirs}",
                other.name
            ))
            .help("give both the same range, or wait for the whole stage with `after`")
            .at("after_each"));
        }
    }
    Ok(source)
}

/// A first stage's list is checked when it is read.
fn check_items(stage: &StagePlan) -> Result<(), Invalid> {
    let command = ItemCommand::of(stage);
    match stage.items {
        ItemSource::None => Ok(()),
        ItemSource::Range(ItemRange { first, last, digits }) => {
            let longest = first.max((last + 1).saturating_sub(stage.batch.into()))..=last;
            let items = Vec::from_iter(longest.map(|number| format!("{number:0digits$}")));
            command.fill(&Vec::from_iter(items.iter().map(String::as_bytes))).map(drop)
        }
        _ if stage.is_first() => command.fill(&[b"0"]).map(drop),
        _ => command.check_for_any_item().and_then(|()| command.fill(&[b"0"]).map(drop)),
    }
}

fn check_stage(job: &Job, stage: &StagePlan) -> Result<(), Invalid> {
    if stage.items == ItemSource::None {
        if stage.batch > 1 {
            return Err(Invalid::new("there are no items to put in a batch")
                .help("add `range`, `lines` or `glob`")
                .at("batch"));
        }
        if matches!(&stage.command, Command::Words(words) if words[0] != "find" && words.iter().any(|word| word == "{}"))
        {
            return Err(Invalid::new("the command has {}, and the stage has no items to put there")
                .help("add `range`, `lines` or `glob`; write {{}} for the braces themselves")
                .at("command"));
        }
    }
    check::unnamed(&stage.resources)?;
    if let Some(gpus) =
        stage.resources.gpus.filter(|gpus| gpus.thousandths() > 1000 && gpus.thousandths() % 1000 != 0)
    {
        return Err(Invalid::new(format!("a task has a part of one GPU or whole GPUs, and not {gpus}"))
            .help(format!("ask for {}", gpus.rounded_up()))
            .at("gpus")
            .at("resources"));
    }
    let Some(timeout) = stage.timeout else { return Ok(()) };
    if timeout.0.is_zero() {
        return Err(Invalid::new("with a time-out of zero, every task fails")
            .help("leave it out for no limit")
            .at("timeout"));
    }
    let grace = job.grace.unwrap_or(super::DEFAULT_GRACE);
    match job.allocation_time.filter(|allocation| timeout.0 + grace.0 >= allocation.0) {
        Some(allocation) => Err(Invalid::new(format!(
            "a task that may take {timeout} would never start in an allocation of {allocation}, with a grace of {grace}"
        ))
        .help("give a longer --allocation-time, or a shorter time-out")
        .at("timeout")),
        None => Ok(()),
    }
}

impl TasksPlan {
    /// Where a node has only what it asks for, it asks for enough to fill its slots with the largest tasks.
    fn size_nodes(&self, node: &mut Resources, placement: &Placement) {
        let slots = if let Some(Procs::Count(slots)) = self.slots { slots } else { 1 };
        let needs = || self.stages.iter().map(|stage| &stage.resources);
        let enough = |most: Amount| {
            Amount::whole((u64::from(most.thousandths()) * u64::from(slots)).div_ceil(1000).min(60_000) as u16)
        };
        if placement.reserves_resources {
            node.gpus = node.gpus.or(needs().filter_map(|need| need.gpus).max().map(enough));
        }
        if !placement.has_small_defaults {
            return;
        }
        let cpus_of = |need: &Resources| need.cpus.unwrap_or(Amount::whole(1));
        if slots > 1 || needs().any(|need| need.cpus.is_some()) {
            node.cpus = node.cpus.or(needs().map(cpus_of).max().map(enough).max(Some(Amount::whole(1))));
        }
        let memory_for = |need: &Resources| {
            let by_cpus =
                node.cpus.and_then(|cpus| cpus.thousandths().checked_div(cpus_of(need).thousandths()));
            let at_once = by_cpus.filter(|_| self.slots.is_none()).unwrap_or(slots).max(1);
            Some(Memory(need.memory?.0.saturating_mul(at_once.into())))
        };
        node.memory = node.memory.or(needs().filter_map(memory_for).max());
    }

    pub(super) fn check_fit(&self, node: &Resources) -> Result<(), Invalid> {
        for stage in &self.stages {
            if let Some((key, reason)) = stage.misfit(node) {
                let help = format!("ask for less for a task, or raise the node's --{key}");
                return Err(stage.blame(Invalid::new(reason).help(help).at(key).at("resources")));
            }
        }
        Ok(())
    }
}

impl StagePlan {
    /// The key of a resource that its tasks need more of than this node has, and a sentence that says so.
    pub fn misfit(&self, node: &Resources) -> Option<(&'static str, String)> {
        fn excess<T: Ord + ToString>(need: Option<T>, have: Option<T>) -> Option<[String; 2]> {
            let (need, have) = need.zip(have)?;
            (need > have).then(|| [need.to_string(), have.to_string()])
        }
        let excesses = [
            ("cpus", "CPU(s)", excess(self.resources.cpus, node.cpus)),
            ("gpus", "GPU(s)", excess(self.resources.gpus, node.gpus)),
            ("memory", "of memory", excess(self.resources.memory, node.memory)),
        ];
        let (key, unit, [need, have]) =
            excesses.into_iter().find_map(|(key, unit, it)| Some((key, unit, it?)))?;
        let subject = self.subject();
        Some((key, format!("{subject} needs {need} {unit} and can never fit, since a node has {have}")))
    }
}
