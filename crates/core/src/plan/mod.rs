//! A job with every default applied: complete, serialisable and the same for every backend.

mod changes;
mod recovery;
mod rules;
mod tasks;

use std::net::IpAddr;
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::recovery::Recovery;
pub use self::tasks::{ItemSource, MAP_STAGE, StagePlan, TasksPlan};
use crate::job::{
    Command, Env, Job, Mount, Nodes, NumaBinding, Options, OutputDir, Procs, Resources, RestartScope, Role,
};
use crate::runtime::{Registry, Runtime, Runtimes};
use crate::template::{self, Filler, Placeholder};
use crate::units::Span;
use crate::{At, Invalid, Site, check, limits};

/// The one role of a job that has a `command`. torchrun calls it the same.
pub const DEFAULT_ROLE: &str = "default";
const CALL_VARIABLE: &str = "RUNYARD_CALL";
const DEFAULT_GRACE: Span = Span(Duration::from_secs(30));

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Plan {
    pub run_id: String,
    pub name: String,
    /// In the order of their nodes and ranks.
    pub roles: Vec<RolePlan>,
    /// With these there is one role, whose worker on each node starts that node's tasks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tasks: Option<TasksPlan>,
    pub restarts: u32,
    pub time: Option<Span>,
    pub grace: Span,
    #[serde(default)]
    pub recovery: Recovery,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub numa_binding: Option<NumaBinding>,
    /// What a snapshot leaves out, whenever it is taken.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub exclude: Vec<String>,
    /// What workers write must outlast their nodes. `output_dir: none` makes it false.
    #[serde(default)]
    pub keeps_files: bool,
    /// Names only.
    pub secrets: Vec<String>,
    /// A record keeps it in a private file, so a plan that was read has none.
    #[serde(skip)]
    pub webhook: Option<crate::job::Webhook>,
    pub mounts: Vec<Mount>,
    /// The backend's options, checked and with their defaults.
    pub options: Options,
    /// The job's own shell lines. [`Plan::setup_of`] has all that a node runs.
    #[serde(default)]
    pub setup: Vec<String>,
    /// For workers, whose nodes may have no team file. But for its setup lines, the plan has it applied already.
    #[serde(default)]
    pub site: Option<Site>,
    #[serde(flatten)]
    pub placement: Placement,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RolePlan {
    pub name: String,
    pub command: Command,
    /// All that the backend supplies, spares included.
    pub nodes: u32,
    #[serde(default)]
    pub spares: u32,
    /// The bottom of a range of nodes.
    #[serde(default)]
    pub min_nodes: Option<u32>,
    pub procs: Procs,
    pub resources: Resources,
    /// Only what the job declares. Inherited variables are never written down.
    pub env: Env,
    pub image: Option<String>,
    pub runtime: Runtime,
    pub after: Vec<String>,
    pub service: bool,
    pub restart_scope: RestartScope,
}

impl RolePlan {
    /// The most nodes that have workers at one time.
    pub fn working_nodes(&self) -> u32 {
        self.nodes - self.spares
    }

    /// `procs`, unless the command starts those itself.
    pub fn workers_per_node(&self) -> Procs {
        if self.runtime.starts_processes { Procs::Count(1) } else { self.procs }
    }

    /// With fewer, the role cannot run.
    pub fn fewest_nodes(&self) -> u32 {
        self.min_nodes.unwrap_or(self.working_nodes())
    }

    /// Whether it has spares or a range.
    pub fn can_spare_a_node(&self) -> bool {
        self.fewest_nodes() < self.nodes
    }
}

/// What depends on where the job runs. Paths are as the nodes see them.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Placement {
    pub work_dir: String,
    pub output_dir: String,
    /// Folders of the snapshot that go first on Python's import path, in place of the live code.
    pub import_paths: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub links: Option<crate::links::Links>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<crate::links::Origin>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub requirements: Option<Requirements>,
    /// The file that holds a Python function and its arguments, in a run of one.
    #[serde(default)]
    pub call: Option<String>,
    /// False where CPUs and memory are only advice.
    #[serde(default)]
    pub reserves_resources: bool,
    /// True where a node that asks for no CPUs or memory gets very little.
    #[serde(default, rename = "is_frugal")]
    pub has_small_defaults: bool,
    /// How long the first node waits for the last.
    pub gather_timeout: Span,
    /// Set where the submitter supplies only this node, and a command on each other host supplies its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub own_node: Option<OwnNode>,
    /// Whether workers' stdout and stderr have been terminals in some launch, so that their logs may have colours.
    #[serde(default, skip_serializing_if = "is_neither")]
    pub had_terminals: [bool; 2],
    /// Why the run must end if the backend takes a node away. Each agent's backend sets it.
    #[serde(skip)]
    pub needs_its_nodes: Option<String>,
}

/// The Python environment that workers run in.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Requirements {
    /// What it was built from, on the machine that submitted.
    pub file: String,
    pub folder: String,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct OwnNode {
    pub number: u32,
    /// Where all nodes are on this machine, the only address to listen on.
    pub loopback: Option<IpAddr>,
    /// Where other nodes' workers reach this one's, if the user has said.
    pub address: Option<IpAddr>,
}

fn is_neither(pair: &[bool; 2]) -> bool {
    !pair.contains(&true)
}

impl Placement {
    pub fn new(work_dir: &Path, output_dir: &Path) -> Result<Self, Invalid> {
        let text = |path: &Path| {
            path.to_str().map(str::to_owned).ok_or_else(|| {
                Invalid::new(format!("the path {} is not UTF-8", path.display())).help("rename that folder")
            })
        };
        let gather_timeout = Span(Duration::from_secs(600));
        Ok(Self {
            work_dir: text(work_dir)?,
            output_dir: text(output_dir)?,
            import_paths: Vec::new(),
            links: None,
            origin: None,
            requirements: None,
            call: None,
            reserves_resources: true,
            has_small_defaults: false,
            gather_timeout,
            own_node: None,
            had_terminals: [false; 2],
            needs_its_nodes: None,
        })
    }
}

impl Plan {
    /// Plans a job with no site, and with the built-in runtimes and its own. This reads no file and no variable.
    pub fn new(job: &Job, run_id: &str, placement: Placement) -> Result<Self, Invalid> {
        let runtimes = Registry::default().initialise_for(job)?;
        Self::of_applied(&runtimes.apply(job, true)?, &runtimes, &Site::default(), run_id, placement)
    }

    /// Plans a job that has been through [`Runtimes::apply`], and then [`Site::apply`].
    pub fn of_applied(
        job: &Job,
        runtimes: &Runtimes,
        site: &Site,
        run_id: &str,
        placement: Placement,
    ) -> Result<Self, Invalid> {
        rules::job(job)?;
        let placeholders = placeholders(run_id, &placement);
        let mut roles = if job.roles.is_empty() || !job.tasks.is_empty() {
            let role =
                tasks::role(job).unwrap_or_else(|| Role { command: job.command.clone(), ..Role::default() });
            vec![plan_role(job, DEFAULT_ROLE, &role, runtimes, &placeholders)?]
        } else {
            let plan = |(name, role): (&String, _)| {
                plan_role(job, name, role, runtimes, &placeholders).at(name).at("roles")
            };
            job.roles.iter().map(plan).collect::<Result<_, _>>()?
        };
        for role in &mut roles {
            role.env.extend(placement.call.clone().map(|call| (CALL_VARIABLE.to_owned(), call)));
        }
        let tasks = tasks::plan(job, &mut roles[0], &placement, &placeholders)?;
        let grace = job.grace.unwrap_or(DEFAULT_GRACE);
        let filler = Filler { placeholders: &placeholders, later: &[] };
        let setup = job.setup.iter().map(|line| filler.shell_line(line).at("setup"));
        let plan = Self {
            run_id: run_id.to_owned(),
            name: name_of(job),
            roles,
            tasks,
            restarts: job.restarts.map_or(0, |restarts| restarts.0),
            time: job.time,
            grace,
            recovery: Recovery::of(job, site, grace, filler)?,
            numa_binding: job.numa_binding,
            exclude: job.exclude.clone(),
            keeps_files: job.output_dir != Some(OutputDir::None),
            secrets: job.secrets.clone(),
            webhook: job.notify.clone(),
            mounts: job.mounts.clone(),
            options: Options::new(),
            setup: setup.collect::<Result<_, _>>()?,
            site: Some(site.clone()).filter(|site| *site != Site::default()),
            placement,
        };
        rules::size(&plan)?;
        for role in &plan.roles {
            check::setup(&plan.setup_of(role)).at("setup")?;
        }
        Ok(plan)
    }

    /// What each of a role's nodes runs before its first worker: the site's lines, the runtime's, then the job's.
    pub fn setup_of(&self, role: &RolePlan) -> Vec<String> {
        let site = self.site.iter().flat_map(|site| &site.setup);
        let activate = self.placement.requirements.as_ref().map(|requirements| {
            let folder = shlex::try_quote(&requirements.folder).unwrap_or_default();
            format!(r#"export VIRTUAL_ENV={folder}; ls -L "$VIRTUAL_ENV/bin/python3" >/dev/null && PATH=$VIRTUAL_ENV/bin:$PATH"#)
        });
        // The job's lines may use the environment, and may put another Python before it.
        let again = activate.iter().filter(|_| !self.setup.is_empty());
        site.chain(&role.runtime.setup).chain(&activate).chain(&self.setup).chain(again).cloned().collect()
    }

    pub fn nodes(&self) -> u32 {
        self.roles.iter().map(|role| role.nodes).sum()
    }

    /// Whether the run may go on after it has lost a node.
    pub fn may_lose_a_node(&self) -> bool {
        self.restarts > 0 || self.can_spare_a_node()
    }

    /// Whether it may go on with the nodes that are left.
    pub fn can_spare_a_node(&self) -> bool {
        self.tasks.is_some() || self.roles.iter().any(RolePlan::can_spare_a_node)
    }

    /// What becomes of workers that are stopped through no fault of theirs.
    pub fn checkpoint_notice(&self) -> String {
        let who = if self.tasks.is_some() { "running tasks" } else { "workers" };
        format!("{who} get SIG{} and {} to write a checkpoint", self.recovery.signal, self.grace)
    }

    /// Each role with the numbers of its nodes.
    pub fn node_ranges(&self) -> impl Iterator<Item = (&RolePlan, Range<u32>)> {
        self.roles.iter().scan(0, |first, role| {
            let range = *first..*first + role.nodes;
            *first = range.end;
            Some((role, range))
        })
    }

    /// The number of workers, unless it depends on what the nodes have.
    pub fn workers(&self) -> Option<u32> {
        let workers = |role: &RolePlan| match role.workers_per_node() {
            Procs::Count(procs) => Some(role.working_nodes() * procs),
            _ => None,
        };
        self.roles.iter().map(workers).sum()
    }

    /// Places an error about one of `role`'s keys where a job file has that key.
    pub fn blame(&self, role: &RolePlan, invalid: Invalid) -> Invalid {
        if self.roles.len() == 1 && role.name == DEFAULT_ROLE {
            invalid
        } else {
            invalid.at(&role.name).at("roles")
        }
    }
}

fn placeholders<'a>(run_id: &'a str, placement: &'a Placement) -> [Placeholder<'a>; 2] {
    [
        Placeholder { name: "run_id", value: run_id, variable: "RUNYARD_RUN_ID" },
        Placeholder { name: "output_dir", value: &placement.output_dir, variable: "RUNYARD_OUTPUT_DIR" },
    ]
}

fn fill_command(command: Option<&Command>, filler: Filler<'_>) -> Result<Command, Invalid> {
    let missing = || Invalid::new("there is no command to run").help("add one, like `command: [train.py]`");
    filler.command(command.ok_or_else(missing)?).at("command")
}

fn plan_role(
    job: &Job,
    name: &str,
    role: &Role,
    runtimes: &Runtimes,
    placeholders: &[Placeholder<'_>],
) -> Result<RolePlan, Invalid> {
    let command = fill_command(role.command.as_ref(), Filler { placeholders, later: &[] })?;
    let env = job.env.iter().chain(&role.env);
    let (nodes, spares) = (role.nodes.or(job.nodes), role.spares.or(job.spares).map_or(0, |spares| spares.0));
    let planned = RolePlan {
        name: name.to_owned(),
        command,
        nodes: nodes.map_or(1, Nodes::get) + spares,
        spares,
        min_nodes: nodes.filter(|nodes| nodes.fewest() < nodes.get()).map(Nodes::fewest),
        procs: role.procs.or(job.procs).unwrap_or(Procs::Count(1)),
        resources: role.resources.or(&job.resources),
        env: env.map(|(name, value)| (name.clone(), template::fill(value, placeholders))).collect(),
        image: role.image.clone().or_else(|| job.image.clone()),
        runtime: runtimes.of_role(job, role)?,
        after: role.after.clone(),
        service: role.service,
        restart_scope: role.restart_scope.or(job.restart_scope).unwrap_or_default(),
    };
    rules::role(&planned)?;
    Ok(planned)
}

/// The job's name, or else its program's.
pub fn name_of(job: &Job) -> String {
    if let Some(name) = &job.name {
        return name.clone();
    }
    let only_stage = job.tasks.first().filter(|_| job.tasks.len() == 1).map(|(_, stage)| &stage.command);
    let words: Vec<&str> = match only_stage.unwrap_or(&job.command) {
        Some(Command::Words(words)) => words.iter().map(String::as_str).collect(),
        Some(Command::Shell(line)) => line.split_whitespace().collect(),
        _ => Vec::new(),
    };
    let name = match words[..] {
        ["-m", module, ..] => Some(module),
        _ => {
            let script = words.iter().take(3).find(|word| word.ends_with(".py")).or(words.first());
            script.and_then(|program| Path::new(program).file_stem()?.to_str())
        }
    };
    name.unwrap_or("job").chars().take(limits::NAME_CHARS).collect()
}
