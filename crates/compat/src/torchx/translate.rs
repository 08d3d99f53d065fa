//! An application and a scheduler's options, as a job.

use runyard_core::job::{self, Env, Nodes, Options, Resources, RestartScope, Restarts, Spares};
use runyard_core::units::{Amount, Memory};
use runyard_core::{Invalid, Job};
use serde_json::{Value, json};

use super::app::{App, AppMount, AppResource, AppRole, DEFAULT_IMAGE, RetryPolicy};
use super::config::TRACKERS;
use super::named_resources::INSTANCE_TYPE;
use super::role::{self, FIRST_HOST_VARIABLE, REPLICA_VARIABLE, RoleWork};
use super::{TorchxConfig, TorchxRun, handle, syntax};
use crate::text::Text;
use crate::torchrun::definition;

const RUNTIME: &str = "torchx";

/// What the command finds where it runs.
pub struct TorchxEnvironment<'a> {
    pub config: &'a TorchxConfig,
    pub variables: &'a Env,
    pub folder: &'a str,
    /// It then takes the place of TorchX's default one.
    pub site_has_image: bool,
}

#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct TorchxTranslation {
    pub job: Job,
    /// Each field or option that has no effect.
    pub warnings: Vec<String>,
    pub log_dir: Option<String>,
    /// To be made a link to the snapshot.
    pub job_dir: Option<String>,
}

struct TorchxTranslator<'a> {
    run: &'a TorchxRun,
    here: &'a TorchxEnvironment<'a>,
    done: TorchxTranslation,
    options: Options,
    prepends_folder: bool,
    shares_out_gpus: bool,
    has_several_roles: bool,
}

pub fn translate(
    app: &App,
    run: &TorchxRun,
    here: &TorchxEnvironment<'_>,
) -> Result<TorchxTranslation, Invalid> {
    if app.roles.is_empty() {
        return Err(
            Invalid::new(format!("the application {} has no roles", app.name)).help("give its AppDef one")
        );
    }
    let (done, options) = Default::default();
    let mut translator = TorchxTranslator {
        run,
        here,
        done,
        options,
        prepends_folder: false,
        shares_out_gpus: true,
        has_several_roles: app.roles.len() > 1,
    };
    translator.done.warnings.clone_from(&app.warnings);
    translator.settings()?;
    translator.tracking();
    translator.unused("the application", &app.others);
    for (number, role) in app.roles.iter().enumerate() {
        let about = |mut invalid: Invalid| {
            invalid.message = format!("the role {}: {}", role.name, invalid.message);
            invalid
        };
        let translated = translator.role(number, role).map_err(about)?;
        if translator.done.job.roles.insert(role.name.clone(), translated).is_some() {
            return Err(about(Invalid::new("another has that name").help("give each its own")));
        }
    }

    let TorchxTranslator { mut done, options, .. } = translator;
    let first_host = if run.scheduler.backend == "local" { "localhost" } else { "{first_addr}" };
    let variables = [(FIRST_HOST_VARIABLE, first_host), (REPLICA_VARIABLE, "{node_rank}")];
    let variables = variables.map(|(name, value)| (name.to_owned(), value.to_owned()));
    done.job.runtimes.insert(RUNTIME.to_owned(), definition(&[], variables.into()));
    done.job.runtime = Some(RUNTIME.to_owned());
    done.job.name = Some(app.name.chars().take(runyard_core::limits::NAME_CHARS).collect());
    done.job.options.extend((!options.is_empty()).then(|| (run.scheduler.backend.clone(), options)));
    done.warnings.dedup();
    Ok(done)
}

impl TorchxTranslator<'_> {
    fn settings(&mut self) -> Result<(), Invalid> {
        let (mut settings, job) = (self.run.settings.clone(), &mut self.done.job);
        let has_workspace = self.run.workspace.as_deref() != Some("");
        job.in_place = !has_workspace;
        match self.run.scheduler.backend.as_str() {
            "local" => {
                self.done.log_dir = settings.take("log_dir");
                self.prepends_folder = settings.take_switch("prepend_cwd")?;
                self.shares_out_gpus = settings.take_switch("auto_set_cuda_visible_devices")?;
            }
            "docker" => {
                if settings.take_switch("privileged")? {
                    return Err(Invalid::new("runyard starts no privileged container")
                        .help("pass in what it needs, as with `-cfg devices=/dev/infiniband`"));
                }
                for pair in syntax::list(&settings.take("env").unwrap_or_default()) {
                    let (name, value) = pair.split_once(':').ok_or_else(|| {
                        Invalid::new(format!("the option env cannot have `{pair}`"))
                            .help("write it like env=A:1;B:2")
                    })?;
                    job.env.extend(Text::literal(value).known().map(|value| (name.to_owned(), value)));
                }
                for pattern in syntax::list(&settings.take("copy_env").unwrap_or_default()) {
                    let glob = globset::Glob::new(pattern).map_err(|error| {
                        Invalid::new(format!("copy_env: {error}")).help("write it like copy_env=HF_*")
                    })?;
                    let matcher = glob.compile_matcher();
                    let is_new = |name: &&String| {
                        matcher.is_match(name) && !job.env.contains_key(*name) && !job.secrets.contains(name)
                    };
                    job.secrets.extend(Vec::from_iter(self.here.variables.keys().filter(is_new).cloned()));
                }
                if !has_workspace {
                    self.done.warnings.push(
                        "with no workspace, workers start in the current folder, which is mounted".to_owned(),
                    );
                }
            }
            "slurm" => {
                self.done.job_dir = settings.take("job_dir");
                job.in_place |= self.done.job_dir.is_none();
                self.options.insert("new_job".to_owned(), true.into());
                let own = settings.take("flags").map(|flags| {
                    shlex::split(&flags)
                        .ok_or_else(|| Invalid::new("the option flags has an open quote").help("close it"))
                });
                let named = ["time", "comment", "mail-user", "mail-type"]
                    .map(|name| settings.take(name).map(|value| format!("--{name}={value}")));
                let flags =
                    Vec::from_iter(named.into_iter().flatten().chain(own.transpose()?.unwrap_or_default()));
                self.options.extend((!flags.is_empty()).then(|| ("flags".to_owned(), flags.into())));
            }
            "kubernetes" => {
                // As under TorchX, an app keeps what it writes to its own volumes.
                job.output_dir = Some(runyard_core::job::OutputDir::None);
                self.options.insert("user".to_owned(), "image".into());
                self.options.extend(
                    settings
                        .take("queue")
                        .map(|queue| ("pod_group".to_owned(), json!({"volcano": {"queue": queue}}))),
                );
            }
            _ => {}
        }
        if self.run.scheduler.has_containers() {
            let unused = [
                settings.take("image_repo").map(|_| "image_repo"),
                settings.take_switch("quiet")?.then_some("quiet"),
            ];
            let unused = unused.into_iter().flatten().map(|name| {
                format!(
                    "the option {name} has no effect: the code travels with the run, and no image is built"
                )
            });
            self.done.warnings.extend(unused);
        }
        // The rest have the backend's own names, and it checks them.
        self.options.extend(settings.0.into_iter().map(|(name, value)| (name, value.into())));
        Ok(())
    }

    /// What `torchx.tracker` reads in a worker.
    fn tracking(&mut self) {
        let TorchxEnvironment { config, variables, .. } = self.here;
        let given = |name: &str, otherwise: Option<String>| {
            Some((name.to_owned(), variables.get(name).cloned().or(otherwise)?))
        };
        let configured = Vec::from_iter(config.section(TRACKERS).into_keys()).join(",");
        let trackers = given("TORCHX_TRACKERS", Some(configured)).filter(|(_, names)| !names.is_empty());
        let configs = trackers.iter().flat_map(|(_, names)| names.split(',')).filter_map(|name| {
            given(
                &format!("TORCHX_TRACKER_{}_CONFIG", name.to_uppercase()),
                config.section(&format!("tracker:{name}")).remove("config"),
            )
        });
        let all = configs
            .chain(trackers.clone())
            .chain(given("TORCHX_PARENT_RUN_ID", self.run.parent_run_id.clone()));
        self.done.job.env.extend(all.filter_map(|(name, value)| Some((name, Text::literal(value).known()?))));
        self.done.job.env.insert("TORCHX_JOB_ID".to_owned(), handle(&self.run.scheduler.name, "{run_id}"));
    }

    fn role(&mut self, number: usize, role: &AppRole) -> Result<job::Role, Invalid> {
        let (fewest, most) = (role.min_replicas.unwrap_or(role.num_replicas), role.num_replicas);
        let nodes: Nodes = format!("{fewest}:{most}")
            .parse()
            .map_err(|help| Invalid::new("its replicas cannot be counted").help(help))?;
        let backend = self.run.scheduler.backend.as_str();
        let image_root = match backend {
            "local" => self.here.folder,
            "slurm" => ".",
            _ => "",
        };
        let RoleWork { mut process, workers } = role::work(role, nodes, image_root)?;
        let needs_shell = process.words.iter().chain(process.env.values()).any(|text| text.known().is_none());
        if backend == "local" && (needs_shell || self.prepends_folder || process.env.contains_key("PATH")) {
            let mut folders = [process.env.shift_remove("PATH"), Some(Text::literal(self.here.folder))];
            folders.rotate_left(self.prepends_folder.into());
            let mut path = Text::default();
            folders
                .into_iter()
                .flatten()
                .flat_map(|folder| [folder, Text::literal(":")])
                .for_each(|part| path.append(part));
            path.append(Text::variable("PATH"));
            process.env.insert("PATH".to_owned(), path);
        }
        if workers.is_some() && process.env.values().any(|text| text.known().is_none()) {
            process.words = crate::torchrun::with_interpreter(process.words);
        }

        let mut translated = job::Role::default();
        let (command, env) = process.finish()?;
        (translated.command, translated.env, translated.nodes) = (Some(command), env, Some(nodes));
        self.done.job.secrets.retain(|name| !role.env.contains_key(name));
        translated.resources = self.resources(role)?;
        translated.image = self.image(role);
        translated.restart_scope = match role.retry_policy {
            // Only its own torchrun restarts, which the other roles never notice.
            RetryPolicy::Application
                if self.has_several_roles
                    && role.max_retries == 0
                    && workers.as_ref().is_some_and(|it| it.restarts > 0) =>
            {
                Some(RestartScope::Role)
            }
            RetryPolicy::Application => None,
            RetryPolicy::Replica if workers.is_none() => Some(RestartScope::Worker),
            _ => Some(RestartScope::Role),
        };
        if role.retry_policy == RetryPolicy::HotSpare {
            (translated.nodes, translated.spares) =
                (fewest.to_string().parse().ok(), Some(Spares(nodes.get() - nodes.fewest())));
        }
        let job = &mut self.done.job;
        let restarts = [
            role.max_retries,
            workers.as_ref().map_or(0, |workers| workers.restarts),
            job.restarts.map_or(0, |restarts| restarts.0),
        ];
        job.restarts = restarts.into_iter().max().filter(|most| *most > 0).map(Restarts);
        if let Some(workers) = workers {
            let name = format!("{RUNTIME}-{number}");
            job.runtimes.insert(name.clone(), definition(&["torch", RUNTIME], workers.variables));
            (translated.procs, translated.runtime) = (Some(workers.procs), Some(name));
        }
        role.mounts.iter().try_for_each(|mount| self.mount(mount))?;
        self.unused(&format!("the role {}", role.name), &role.others);
        Ok(translated)
    }

    fn image(&mut self, role: &AppRole) -> Option<String> {
        let is_default = role.image.starts_with(DEFAULT_IMAGE.trim_end_matches(|c| c != ':'));
        if ["", "<NONE>"].contains(&&*role.image) || (is_default && self.here.site_has_image) {
            return None;
        }
        if self.run.scheduler.backend == "slurm" && !is_default {
            self.done.warnings.push(format!("as in TorchX, slurm runs on the host and not in {}; for a container, put --image before the component", role.image));
        }
        self.run.scheduler.has_containers().then(|| role.image.clone())
    }

    fn resources(&mut self, role: &AppRole) -> Result<Resources, Invalid> {
        let AppResource { cpu, gpu, mebibytes, capabilities, devices } = &role.resource;
        let amount = |count: f64| {
            (count > 0.0).then(|| count.to_string().parse::<Amount>().map_err(Invalid::new)).transpose()
        };
        let mut resources = Resources::default();
        (resources.cpus, resources.gpus) = (amount(*cpu)?, amount(*gpu)?.filter(|_| self.shares_out_gpus));
        resources.memory = (*mebibytes > 0.0).then_some(Memory((*mebibytes * 1_048_576.0) as u64));

        let mut unused = Vec::from_iter(capabilities.keys().chain(devices.keys()).map(String::as_str));
        if self.run.scheduler.backend == "kubernetes" {
            let mut pod = json!({});
            if let Some(kind) = capabilities.get(INSTANCE_TYPE) {
                pod["spec"]["nodeSelector"] = json!({INSTANCE_TYPE: kind});
            }
            let mut resources_patch = if devices.is_empty() { json!({}) } else { json!({"limits": devices}) };
            // As in TorchX. No machine gives a pod all that it is sold with.
            let requests = [("cpu", cpu * 1000.0, 100.0, "m"), ("memory", *mebibytes, 1024.0, "M")];
            for (name, amount, reserved, unit) in requests.into_iter().filter(|it| it.1 > 0.0) {
                resources_patch["requests"][name] =
                    format!("{}{unit}", (amount - reserved).max(0.0) as u64).into();
            }
            if resources_patch != json!({}) {
                pod["spec"]["containers"] = json!([{"name": "main", "resources": resources_patch}]);
            }
            if pod != json!({}) {
                self.options.entry("roles".to_owned()).or_insert(Value::Null)[&role.name] =
                    json!({"pod_patch": pod});
            }
            unused.retain(|name| *name != INSTANCE_TYPE && !devices.contains_key(*name));
        }
        if !unused.is_empty() {
            self.done.warnings.push(format!(
                "on {}, the role {} cannot ask for {}",
                self.run.scheduler.name,
                role.name,
                unused.join(", ")
            ));
        }
        Ok(resources)
    }

    /// Every role gets every mount.
    fn mount(&mut self, mount: &AppMount) -> Result<(), Invalid> {
        let (AppMount::Bind { dst_path: target, .. }
        | AppMount::Volume { dst_path: target, .. }
        | AppMount::Device { dst_path: target, .. }) = mount;
        let mode = |read_only: &bool| if *read_only { ":ro" } else { "" };
        let refuse = |what: &str, help: &str| {
            Err(Invalid::new(format!("{what} cannot be mounted at {target} on {}", self.run.scheduler.name))
                .help(help))
        };
        match (mount, self.run.scheduler.backend.as_str()) {
            _ if !self.run.scheduler.has_containers() => {
                self.done
                    .warnings
                    .push(format!("as in TorchX, {} mounts nothing at {target}", self.run.scheduler.name));
            }
            (AppMount::Bind { src_path, read_only, .. }, _) => {
                let mount: job::Mount =
                    format!("{src_path}:{target}{}", mode(read_only)).parse().map_err(Invalid::new)?;
                match self.done.job.mounts.iter().find(|other| other.target == mount.target) {
                    None => self.done.job.mounts.push(mount),
                    Some(other) if *other == mount => {}
                    Some(_) => {
                        return refuse(
                            "a second folder",
                            "all roles share their mounts; give each folder its own path",
                        );
                    }
                }
            }
            (AppMount::Volume { src, read_only, .. }, "kubernetes") => {
                self.add_to("claims", format!("{src}:{target}{}", mode(read_only)))
            }
            (AppMount::Volume { src, .. }, _) => {
                return refuse(
                    &format!("the volume {src}"),
                    "bind its folder, which `docker volume inspect` names",
                );
            }
            (AppMount::Device { src_path, permissions, .. }, "docker")
                if src_path == target && permissions.contains('r') && permissions.contains('w') =>
            {
                self.add_to("devices", src_path.clone());
            }
            (AppMount::Device { .. }, "docker") => {
                return refuse("a renamed or restricted device", "leave out its dst and perm");
            }
            (AppMount::Device { .. }, _) => {
                return refuse(
                    "a device",
                    "it would take a privileged pod; ask for it in the Resource's `devices`",
                );
            }
        }
        Ok(())
    }

    fn add_to(&mut self, option: &str, item: String) {
        let mut items: Vec<Value> = match self.options.shift_remove(option) {
            Some(Value::Array(items)) => items,
            other => other.iter().filter_map(Value::as_str).flat_map(syntax::list).map(Value::from).collect(),
        };
        items.retain(|other| *other != item);
        items.push(item.into());
        self.options.insert(option.to_owned(), items.into());
    }

    fn unused(&mut self, whose: &str, fields: &indexmap::IndexMap<String, Value>) {
        let is_set = |value: &Value| ![Value::Null, json!({}), json!([]), json!("")].contains(value);
        let set = fields.iter().filter(|(_, value)| is_set(value));
        self.done.warnings.extend(set.map(|(name, _)| {
            format!("`{name}` of {whose} has no effect; a backend's options are given with -cfg")
        }));
    }
}
