//! DI-engine's `ditask` command line, as a job whose workers run `runyard._ditask`.

mod flags;
mod platform;
mod tasks;

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use runyard_core::job::{Command, Procs};
use runyard_core::paths::normal;
use runyard_core::{Invalid, Job, limits};
use serde::Serialize;

use self::flags::choice;
pub use self::flags::{DitaskSpec, FlagValue, Flags};
pub use self::platform::{Platform, PlatformPosition};
use self::tasks::{AttachTarget, DitaskTask, authority, tcp};

/// Holds the [`Layout`], as JSON.
const VARIABLE: &str = "RUNYARD_DITASK";
pub const SECRET_VARIABLE: &str = "RUNYARD_BUS_SECRET";
pub const REDIS_VARIABLE: &str = "RUNYARD_BUS_REDIS";
const REDIS_PORT: u16 = 6_379;

#[derive(Debug, Clone)]
pub struct Ditask {
    pub flags: Flags,
    pub platform: Option<Platform>,
    pub spec: Option<DitaskSpec>,
    pub scope: LaunchScope,
    /// The current folder.
    pub here: PathBuf,
    /// [`REDIS_VARIABLE`] is set.
    pub has_redis_url: bool,
}

/// What one command starts.
#[derive(Debug, Clone)]
pub enum LaunchScope {
    /// A node for each task. Without `nodes`, the spec says how many, or there is one.
    All { nodes: Option<u32>, is_remote: bool },
    /// One of a platform's tasks.
    Task(PlatformPosition),
}

/// All that the workers are told.
#[derive(Debug, Serialize)]
pub struct Layout {
    pub nodes: Vec<DitaskNode>,
    /// What separate commands share, unless [`SECRET_VARIABLE`] is set.
    pub secret: Option<SecretIn>,
    /// Added to that, where all who have the secret would hear each other.
    pub salt: String,
    #[serde(skip)]
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum SecretIn {
    Variable(&'static str),
    File(PathBuf),
}

#[derive(Debug, Serialize)]
pub struct DitaskNode {
    /// Relative, if it is in the current folder, so that it leads into a snapshot.
    pub package: PathBuf,
    pub module: String,
    pub function: String,
    pub startup_interval: Option<f64>,
    pub labels: Vec<String>,
    /// Empty for the URL in [`REDIS_VARIABLE`].
    pub redis: Option<String>,
    pub workers: Vec<DitaskWorker>,
}

#[derive(Debug, Serialize)]
pub struct DitaskWorker {
    pub id: i64,
    pub listen: Option<String>,
    pub attach_to: Vec<AttachmentSpec>,
    /// How many addresses ditask would have had it dial. DI-engine's `Barrier` counts on that.
    pub dials: usize,
}

/// As the bus's hub reads it.
#[derive(Debug, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum AttachmentSpec {
    Ranks(usize, usize),
    Address(String),
}

impl Ditask {
    pub fn layout(mut self) -> Result<Layout, Invalid> {
        self.flags = self.flags.without_blanks();
        choice("topology", self.flags.topology.as_deref(), &["alone", "mesh", "star"])?;
        if !(1..=limits::WORKERS_PER_NODE as usize).contains(&self.procs()) {
            return Err(Invalid::new(format!("a node cannot have {} parallel workers", self.procs()))
                .help(format!("give it 1 to {}", limits::WORKERS_PER_NODE)));
        }
        let tasks = self.tasks()?;
        let targets: Vec<_> =
            (0..tasks.len()).map(|task| self.targets(&tasks, task)).collect::<Result<_, _>>()?;
        let (own, job) = match &self.scope {
            LaunchScope::All { .. } => (0..tasks.len(), ""),
            LaunchScope::Task(position) => (position.task..position.task + 1, position.job.as_str()),
        };
        let nodes: Vec<DitaskNode> =
            own.map(|task| self.node(&tasks, &targets, task)).collect::<Result<_, _>>()?;
        let salt = if nodes[0].redis.is_some() { job.to_owned() } else { String::new() };
        Ok(Layout { warnings: self.warnings(&tasks), nodes, secret: None, salt })
    }

    fn procs(&self) -> usize {
        self.flags.parallel_workers.unwrap_or(1) as usize
    }

    fn starts_all(&self) -> bool {
        matches!(self.scope, LaunchScope::All { .. })
    }

    /// A task's own value, or else the command's.
    fn setting<'a, T>(&'a self, own: &'a Flags, field: impl Fn(&'a Flags) -> Option<T>) -> Option<T> {
        field(own).or_else(|| field(&self.flags))
    }

    fn uses_redis(&self, own: &Flags) -> Result<bool, Invalid> {
        Ok(choice("--mq-type", self.setting(own, |it| it.mq_type.as_deref()), &["nng", "redis"])? == "redis")
    }

    fn uses_ports(&self, own: &Flags) -> Result<bool, Invalid> {
        let protocol = choice("protocol", self.setting(own, |it| it.protocol.as_deref()), &["tcp", "ipc"])?;
        Ok(protocol == "tcp" && !self.uses_redis(own)?)
    }

    fn node(
        &self,
        tasks: &[DitaskTask],
        targets: &[Vec<AttachTarget>],
        task: usize,
    ) -> Result<DitaskNode, Invalid> {
        let own = &tasks[task].flags;
        let package = normal(&self.here.join(self.setting(own, |it| it.package.as_deref()).unwrap_or(".")));
        let named = package.file_stem().unwrap_or_default().to_string_lossy();
        let (module, function) = match self.setting(own, |it| it.main.as_deref()) {
            None => (&*named, "main"),
            Some(main) => {
                main.rsplit_once('.').filter(|_| !main.split('.').any(str::is_empty)).ok_or_else(|| {
                    Invalid::new(format!("`{main}` names no function in a module"))
                        .help("write --main MODULE.FUNCTION")
                })?
            }
        };
        let startup_interval = self.setting(own, |it| it.startup_interval);
        if let Some(interval) = startup_interval.filter(|seconds| !(0.0..=86_400.0).contains(seconds)) {
            return Err(
                Invalid::new(format!("the startup interval cannot be {interval}")).help("give it in seconds")
            );
        }
        let redis = self.uses_redis(own)?.then(|| self.redis_url(own)).transpose()?;
        let worker = |place: usize| match redis {
            Some(_) => {
                Ok(DitaskWorker { id: tasks[task].ids[place], listen: None, attach_to: Vec::new(), dials: 0 })
            }
            None => self.worker(tasks, targets, task, place),
        };
        Ok(DitaskNode {
            module: module.to_owned(),
            function: function.to_owned(),
            package: package
                .strip_prefix(&self.here)
                .map_or(package.clone(), |inner| Path::new(".").join(inner)),
            startup_interval,
            labels: self
                .setting(own, |it| it.labels.as_ref())
                .into_iter()
                .flat_map(FlagValue::items)
                .map(Into::into)
                .collect(),
            workers: (0..self.procs()).map(worker).collect::<Result<_, _>>()?,
            redis,
        })
    }

    fn redis_url(&self, own: &Flags) -> Result<String, Invalid> {
        let ports =
            self.setting(own, |it| it.redis_port.as_ref()).map(|port| port.numbers("a port")).transpose()?;
        let port = ports.and_then(|ports| ports.first().copied()).unwrap_or(REDIS_PORT);
        match self.setting(own, |it| it.redis_host.as_deref()) {
            // It would go into the record, and may have a password.
            Some(host) if host.contains(['/', '@']) => Err(Invalid::new("--redis-host takes a host alone")
                .help(format!("put a URL in {REDIS_VARIABLE}, and leave out --redis-host"))),
            Some(host) => Ok(format!("redis://{}", authority(host, port))),
            None if self.has_redis_url => Ok(String::new()),
            None => Err(Invalid::new("--mq-type redis needs a server")
                .help(format!("give --redis-host, or a URL in {REDIS_VARIABLE}"))),
        }
    }

    fn worker(
        &self,
        tasks: &[DitaskTask],
        targets: &[Vec<AttachTarget>],
        task: usize,
        place: usize,
    ) -> Result<DitaskWorker, Invalid> {
        let (procs, first) = (self.procs(), task * self.procs());
        let mut all = Vec::from_iter(self.earlier(first, place, 1).into_iter().chain(targets[task].clone()));
        let size = |target: &AttachTarget| {
            if let AttachTarget::Workers(workers) = target { workers.len() } else { 1 }
        };
        let dials = all.iter().map(size).sum();
        let own = if self.starts_all() { 0..tasks.len() * procs } else { first..first + procs };
        if !self.starts_all() {
            // It also dials those that dial it, and so waits for them before `main`.
            let is_here = |target: &AttachTarget| matches!(target, AttachTarget::Workers(it) if it.contains(&(first + place)));
            let callers =
                (0..tasks.len()).filter(|other| *other != task && targets[*other].iter().any(is_here));
            all.extend(callers.map(|other| AttachTarget::Workers(other * procs..(other + 1) * procs)));
        }

        let mut attach_to = Vec::new();
        for target in all {
            match target {
                AttachTarget::Address(address) => attach_to.push(AttachmentSpec::Address(address)),
                AttachTarget::Workers(workers) if own.start <= workers.start && workers.end <= own.end => {
                    attach_to.push(AttachmentSpec::Ranks(workers.start - own.start, workers.end - own.start));
                }
                AttachTarget::Workers(workers) => {
                    for worker in workers {
                        let address = self
                            .address_of(tasks, worker)
                            .filter(|it| !it.ends_with(":0"))
                            .ok_or_else(|| {
                                Invalid::new("a platform's tasks reach each other at known TCP ports")
                                    .help("leave out --protocol ipc and --ports 0")
                            })?;
                        attach_to.push(AttachmentSpec::Address(address));
                    }
                }
            }
        }
        Ok(DitaskWorker {
            id: tasks[task].ids[place],
            listen: self.listen(&tasks[task], place)?,
            attach_to,
            dials,
        })
    }

    fn listen(&self, task: &DitaskTask, place: usize) -> Result<Option<String>, Invalid> {
        if !self.uses_ports(&task.flags)? {
            return Ok(Some("ipc://".to_owned()));
        }
        let host = match (&self.scope, &task.host, &self.flags.address) {
            (LaunchScope::All { is_remote: true, .. }, ..) => "",
            (LaunchScope::All { .. }, own, flagged) => {
                own.as_ref().or(flagged.as_ref()).map_or("", String::as_str)
            }
            (LaunchScope::Task(_), _, Some(flagged)) if self.platform == Some(Platform::Kubernetes) => {
                flagged
            }
            (LaunchScope::Task(_), Some(host), _)
                if host == "localhost" || host.parse::<IpAddr>().is_ok() =>
            {
                host
            }
            // A node's own name often leads to its loopback.
            (LaunchScope::Task(_), ..) => "*",
        };
        Ok(task.ports.as_ref().map(|ports| tcp(host, ports[place])))
    }

    fn warnings(&self, tasks: &[DitaskTask]) -> Vec<String> {
        let Flags { address, node_ids, attach_to, .. } = &self.flags;
        let on_slurm = !self.starts_all() && self.platform == Some(Platform::Slurm);
        let has_address = address.is_some() || tasks.iter().any(|task| task.host.is_some());
        let overrides =
            |task: &DitaskTask| task.flags.topology.is_some() || task.flags.parallel_workers.is_some();
        [
            (
                on_slurm && (address.is_some() || node_ids.is_some() || attach_to.is_some()),
                "as in ditask, --platform slurm overrides --address, --node-ids and --attach-to; put them in the spec",
            ),
            (tasks.iter().any(overrides), "as in ditask, a task's own `topology` and `parallel_workers` are not used"),
            (
                has_address && matches!(self.scope, LaunchScope::All { is_remote: true, .. }),
                "the backend chooses the nodes, so each listens on its own address and not on the one given",
            ),
        ]
        .into_iter()
        .filter(|(applies, _)| *applies)
        .map(|(_, warning)| warning.to_owned())
        .collect()
    }
}

impl Layout {
    /// Completes a job that has runyard's own flags.
    pub fn apply_to(&self, job: &mut Job) -> Result<(), Invalid> {
        let DitaskNode { package, module, function, workers, .. } = &self.nodes[0];
        let layout = serde_json::to_string(self).map_err(|error| Invalid::new(error.to_string()))?;
        if layout.len() > limits::ARGUMENT_BYTES - 100 {
            return Err(Invalid::new("the workers' ids and attachments pass the limit of 128 KiB")
                .help("start fewer workers with each command"));
        }
        // The arguments are for those who read the job, and for the snapshot's checks.
        let words = ["-m", "runyard._ditask", &format!("{module}.{function}"), &package.to_string_lossy()];
        job.command = Some(Command::Words(words.map(String::from).into()));
        job.env.insert(VARIABLE.to_owned(), layout);
        job.name.get_or_insert_with(|| module.rsplit('.').next().unwrap_or(module).to_owned());
        // ditask sets no variables, and leaves those of a launcher above it alone.
        job.runtime.get_or_insert_with(|| "plain".to_owned());
        job.procs = Some(Procs::Count(workers.len() as u32));
        if job.nodes.is_none() {
            job.nodes = Some(self.nodes.len().to_string().parse().map_err(Invalid::new)?);
        }
        Ok(())
    }
}

impl DitaskWorker {
    /// Whether it attaches to another command.
    pub fn dials_out(&self) -> bool {
        self.attach_to.iter().any(|attachment| matches!(attachment, AttachmentSpec::Address(_)))
    }
}
