//! The components that need no TorchX. Each gives the application that TorchX's own would.

use std::path::Path;

use runyard_core::Invalid;
use runyard_core::job::{Env, Nodes};

use super::app::{App, AppResource, AppRole, DEFAULT_IMAGE};
use super::{TorchxConfig, named_resources, syntax};
use crate::argparse::{Flags, Grammar, Parsed, Whole, boolean, value};

/// Where the first replica's torchrun listens, in TorchX's macros. The port follows.
pub(super) const FIRST_HOST: &str = "$${${rank0_env}:=localhost}:";
const DEBUG_VARIABLES: [(&str, &str); 4] = [
    ("CUDA_LAUNCH_BLOCKING", "1"),
    ("NCCL_DESYNC_DEBUG", "1"),
    ("TORCH_DISTRIBUTED_DEBUG", "DETAIL"),
    ("TORCH_SHOW_CPP_STACKTRACES", "1"),
];

/// A name, a default and a line of help.
type Parameter = (&'static str, Option<&'static str>, &'static str);
const SCRIPT: Parameter = ("script", None, "The Python file to run");
const MODULE: Parameter = ("m", None, "The module to run");
const IMAGE: Parameter = ("image", Some(DEFAULT_IMAGE), "The container image");
const NAME: Parameter = ("name", Some("/"), "RUN, or EXPERIMENT/RUN");
const HOST: Parameter = ("h", None, "A named resource, in place of --cpu, --gpu and --memMB");
const CPU: Parameter = ("cpu", Some("1"), "CPUs of a replica");
const GPU: Parameter = ("gpu", Some("0"), "GPUs of a replica");
const MEMORY: Parameter = ("memMB", Some("1024"), "MiB of a replica");
const ENV: Parameter = ("env", None, "Variables, as A=1,B=2");
const RETRIES: Parameter = ("max_retries", Some("0"), "Restarts");
const MOUNTS: Parameter = ("mounts", None, "Such as type=bind,src=/data,dst=/data,readonly");
const DEBUG: Parameter = ("debug", Some("False"), "Set torch's and NCCL's variables for debugging");
const REPLICAS: Parameter = ("num_replicas", Some("1"), "Replicas");

pub struct BuiltInComponent {
    pub name: &'static str,
    pub summary: &'static str,
    pub parameters: &'static [Parameter],
    /// The name of the parameter that takes the remaining words.
    rest: Option<&'static str>,
    build: fn(&ComponentCall<'_>) -> Result<App, Invalid>,
}

pub const BUILT_INS: [BuiltInComponent; 7] = [
    BuiltInComponent {
        name: "dist.ddp",
        summary: "Run a script as torchrun would",
        parameters: &[
            SCRIPT,
            MODULE,
            IMAGE,
            NAME,
            HOST,
            ("cpu", Some("2"), CPU.2),
            GPU,
            MEMORY,
            ("j", Some("1x2"), "PROCS, NODESxPROCS or MIN:MAXxPROCS"),
            ENV,
            RETRIES,
            ("rdzv_port", Some("29500"), "No effect: runyard gathers the nodes"),
            ("rdzv_backend", Some("c10d"), "No effect: runyard gathers the nodes"),
            MOUNTS,
            DEBUG,
            ("tee", Some("3"), "No effect: all output is kept, and labelled"),
        ],
        rest: Some("script_args"),
        build: ddp,
    },
    BuiltInComponent {
        name: "dist.spmd",
        summary: "Like dist.ddp, sized by a named resource",
        parameters: &[
            SCRIPT,
            MODULE,
            IMAGE,
            NAME,
            ("h", Some("gpu.small"), "A named resource"),
            ("j", Some("1x1"), "NODESxPROCS, or NODES for a worker on each GPU"),
            ENV,
            RETRIES,
            MOUNTS,
            DEBUG,
        ],
        rest: Some("args"),
        build: spmd,
    },
    BuiltInComponent {
        name: "utils.binary",
        summary: "Run a program",
        parameters: &[
            ("entrypoint", None, "The program"),
            ("name", Some("torchx_utils_binary"), "The run's name"),
            REPLICAS,
            CPU,
            GPU,
            MEMORY,
            HOST,
        ],
        rest: Some("args"),
        build: |call| {
            let role = AppRole {
                image: "<NONE>".to_owned(),
                ..call.role("binary", call.required("entrypoint")?, call.rest.clone())?
            };
            Ok(app(call.required("name")?, role))
        },
    },
    BuiltInComponent {
        name: "utils.echo",
        summary: "Print a message",
        parameters: &[("msg", Some("hello world"), "The message"), IMAGE, REPLICAS],
        rest: None,
        build: |call| Ok(app("echo", call.role("echo", "echo", vec![call.required("msg")?.to_owned()])?)),
    },
    BuiltInComponent {
        name: "utils.python",
        summary: "Run Python",
        parameters: &[
            MODULE,
            ("c", None, "The code to run"),
            SCRIPT,
            IMAGE,
            ("name", Some("torchx_utils_python"), "The run's name"),
            CPU,
            GPU,
            MEMORY,
            HOST,
            REPLICAS,
        ],
        rest: Some("args"),
        build: python,
    },
    BuiltInComponent {
        name: "utils.sh",
        summary: "Run a command through sh",
        parameters: &[IMAGE, REPLICAS, CPU, GPU, MEMORY, HOST, ENV, RETRIES, MOUNTS],
        rest: Some("args"),
        build: |call| {
            let mut role = call.role(
                "sh",
                "sh",
                vec!["-c".to_owned(), syntax::join(call.rest.iter().map(String::as_str))],
            )?;
            call.add_log_level(&mut role.env);
            Ok(app("sh", role))
        },
    },
    BuiltInComponent {
        name: "utils.touch",
        summary: "Touch a file",
        parameters: &[("file", None, "Its path"), IMAGE],
        rest: None,
        build: |call| Ok(app("touch", call.role("touch", "touch", vec![call.required("file")?.to_owned()])?)),
    },
];

pub enum Evaluated {
    App(App),
    Help(String),
    /// It names a resource that only the user's TorchX could know. The error is for when there is none.
    NeedsTorchx(Invalid),
}

impl BuiltInComponent {
    /// `variable` reads the command's own environment.
    pub fn evaluate(
        &self,
        words: &[String],
        config: &TorchxConfig,
        variable: &dyn Fn(&str) -> Option<String>,
    ) -> Result<Evaluated, Invalid> {
        let names = Vec::from_iter(self.parameters.iter().map(|parameter| parameter.0));
        let short = [("-m", "m"), ("-c", "c"), ("-h", "h"), ("-j", "j")];
        let short = Vec::from_iter(short.into_iter().filter(|(_, name)| names.contains(name)));
        let grammar = Grammar { tool: self.name, with_values: &names, switches: &["help"], short: &short };
        let Parsed { flags: given, rest, .. } = grammar.parse(words, &|_| None).map_err(|mut invalid| {
            let has_rest = self.rest.is_some() && invalid.message.starts_with("unknown");
            invalid.help = invalid.help.map(|help| {
                if has_rest {
                    format!("if it is the program's own, put `--` before it; else {help}")
                } else {
                    help
                }
            });
            invalid
        })?;
        if given.contains_key("help") {
            return Ok(Evaluated::Help(self.help()));
        }
        if let (Some(word), None) = (rest.first(), self.rest) {
            return Err(Invalid::new(format!("{} takes no argument `{word}`", self.name))
                .help(format!("see `runyard torchx run {} --help`", self.name)));
        }

        let mut flags: Flags = self
            .parameters
            .iter()
            .filter_map(|(name, default, _)| Some((*name, (*default)?.to_owned())))
            .collect();
        let mut rest = rest.to_vec();
        for (key, value) in config.section(&format!("component:{}", self.name)) {
            match names.iter().find(|name| name.eq_ignore_ascii_case(&key)) {
                Some(name) => drop(flags.insert(name, value)),
                None if self.rest != Some(&key) => {
                    return Err(Invalid::unknown(
                        &format!("key of [component:{}] in .torchxconfig", self.name),
                        &key,
                        names,
                    ));
                }
                None if rest.is_empty() => rest = value.split_whitespace().map(str::to_owned).collect(),
                None => {}
            }
        }
        flags.extend(given);
        if let Some(name) =
            flags.get("h").filter(|name| !name.is_empty() && named_resources::find(name).is_none())
        {
            return Ok(Evaluated::NeedsTorchx(Invalid::unknown(
                "named resource",
                name,
                named_resources::names(),
            )));
        }
        let changed = self
            .parameters
            .iter()
            .filter(|(name, default, _)| flags.get(name).map(String::as_str) != *default);
        let warnings = changed
            .filter_map(|(name, _, help)| {
                Some(format!("--{name} has no effect{}", help.strip_prefix("No effect")?))
            })
            .collect();
        let app = (self.build)(&ComponentCall { component: self.name, flags, rest, variable })?;
        Ok(Evaluated::App(App { warnings, ..app }))
    }

    fn help(&self) -> String {
        let rest = self.rest.map(|name| format!(" [-- {}...]", name.to_uppercase())).unwrap_or_default();
        let mut help =
            format!("{}\n\nUsage: runyard torchx run [OPTIONS] {} [FLAGS]{rest}\n", self.summary, self.name);
        for (name, default, about) in self.parameters {
            let flag = format!("{}{name} VALUE", if name.len() == 1 { "-" } else { "--" });
            help += &format!(
                "\n  {flag:22}{about}{}",
                default.map(|default| format!(" [default: {default}]")).unwrap_or_default()
            );
        }
        help
    }
}

struct ComponentCall<'a> {
    component: &'a str,
    flags: Flags,
    rest: Vec<String>,
    variable: &'a dyn Fn(&str) -> Option<String>,
}

impl ComponentCall<'_> {
    fn text(&self, name: &str) -> Option<&str> {
        self.flags.get(name).map(String::as_str)
    }

    fn required(&self, name: &str) -> Result<&str, Invalid> {
        self.text(name).ok_or_else(|| {
            Invalid::new(format!("{} needs --{name}", self.component))
                .help("give it after the component's name")
        })
    }

    fn number(&self, name: &str) -> Result<Option<u32>, Invalid> {
        Ok(value(&self.flags, name)?.map(|Whole(number)| number))
    }

    /// The flag of these that is given, with its value.
    fn one_of(&self, names: &[&'static str]) -> Result<(&'static str, &str), Invalid> {
        match Vec::from_iter(names.iter().filter_map(|name| Some((*name, self.text(name)?))))[..] {
            [only] if !only.1.is_empty() => Ok(only),
            _ => {
                Err(Invalid::new(format!("{} needs exactly one of --{}", self.component, names.join(", --")))
                    .help("give one, like `--script train.py`"))
            }
        }
    }

    /// With what the parameters that many components share say.
    fn role(&self, name: &str, entrypoint: &str, args: Vec<String>) -> Result<AppRole, Invalid> {
        // TorchX takes a zero for "the usual".
        let amount = |name, zero, unset| {
            Ok::<_, Invalid>(self.number(name)?.map_or(unset, |count| if count == 0 { zero } else { count }))
        };
        let resource = match self.text("h").and_then(named_resources::find) {
            Some(named) => named,
            None => {
                AppResource::new(amount("cpu", 2, 1)?, amount("gpu", 0, 0)?, amount("memMB", 1024, 1024)?)
            }
        };
        Ok(AppRole {
            name: name.to_owned(),
            image: self.text("image").unwrap_or_default().to_owned(),
            entrypoint: entrypoint.to_owned(),
            args,
            env: syntax::pairs(self.text("env").unwrap_or_default())?,
            num_replicas: self.number("num_replicas")?.unwrap_or(1).into(),
            max_retries: self.number("max_retries")?.unwrap_or(0),
            resource,
            mounts: syntax::mounts(
                self.text("mounts").unwrap_or_default(),
                (self.variable)("HOME").as_deref(),
            )?,
            ..AppRole::default()
        })
    }

    fn add_log_level(&self, env: &mut Env) {
        env.entry("LOGLEVEL".to_owned())
            .or_insert_with(|| (self.variable)("LOGLEVEL").unwrap_or("WARNING".to_owned()));
    }
}

fn app(name: &str, role: AppRole) -> App {
    App { name: name.to_owned(), roles: vec![role], ..App::default() }
}

fn python(call: &ComponentCall<'_>) -> Result<App, Invalid> {
    let (flag, program) = call.one_of(&["script", "m", "c"])?;
    let words = (flag != "script").then(|| format!("-{flag}")).into_iter().chain([program.to_owned()]);
    let mut role = call.role("python", "python", words.chain(call.rest.clone()).collect())?;
    role.env.extend((flag == "m").then(|| ("HYDRA_MAIN_MODULE".to_owned(), program.to_owned())));
    Ok(app(call.required("name")?, role))
}

fn ddp(call: &ComponentCall<'_>) -> Result<App, Invalid> {
    let shape = call.required("j")?.to_lowercase();
    let (nodes, procs) = shape.split_once('x').unwrap_or(("1", &shape));
    distributed(call, nodes, procs)
}

fn spmd(call: &ComponentCall<'_>) -> Result<App, Invalid> {
    let (shape, host) = (call.required("j")?.to_lowercase(), call.required("h")?);
    match (shape.split_once('x'), named_resources::find(host).unwrap_or_default().gpu) {
        (Some((nodes, procs)), _) => distributed(call, nodes, procs),
        (None, 0.0) => Err(Invalid::new(format!("{host} has no GPUs to count the workers by"))
            .help(format!("write -j {shape}xPROCS"))),
        (None, gpus) => distributed(call, &shape, &gpus.to_string()),
    }
}

fn distributed(call: &ComponentCall<'_>, nodes: &str, procs: &str) -> Result<App, Invalid> {
    let bad_shape =
        |help| Invalid::new(format!("-j cannot be `{}`", call.text("j").unwrap_or_default())).help(help);
    let range: Nodes = nodes.parse().map_err(bad_shape)?;
    procs.parse::<runyard_core::job::Procs>().map_err(bad_shape)?;
    let (flag, program) = call.one_of(&["script", "m"])?;
    let stem = if flag == "m" {
        program.rsplit('.').next()
    } else {
        Path::new(program).file_stem().and_then(|stem| stem.to_str())
    };
    let (stem, name) = (stem.unwrap_or(program), call.required("name")?);
    let (experiment, name) = name.split_once('/').unwrap_or(("", name));

    let (backend, tee) =
        (call.text("rdzv_backend").unwrap_or("c10d"), call.number("tee")?.unwrap_or(3).to_string());
    let port = value::<Whole<u16>>(&call.flags, "rdzv_port")?.map_or(29_500, |port| port.0);
    let endpoint = if range.get() == 1 { "localhost:0".to_owned() } else { format!("{FIRST_HOST}{port}") };
    let mut after = vec![
        "--rdzv_id",
        "${app_id}",
        "--nnodes",
        nodes,
        "--nproc_per_node",
        procs,
        "--tee",
        &tee,
        "--role",
        "",
    ];
    after.extend((backend == "static").then_some(["--node_rank", "${replica_id}"]).into_iter().flatten());
    after.extend(
        (flag == "m")
            .then_some("-m")
            .into_iter()
            .chain([program])
            .chain(call.rest.iter().map(String::as_str)),
    );
    let before = syntax::join(["torchrun", "--rdzv_backend", backend, "--rdzv_endpoint"]);

    let mut role = call.role(
        stem,
        "bash",
        vec!["-c".to_owned(), format!("{before} {endpoint} {}", syntax::join(after))],
    )?;
    (role.num_replicas, role.min_replicas) = (range.get().into(), Some(range.fewest().into()));
    let experiment = if experiment.is_empty() { "default-experiment" } else { experiment };
    role.env.insert("TORCHX_TRACKING_EXPERIMENT_NAME".to_owned(), experiment.to_owned());
    call.add_log_level(&mut role.env);
    let debug = call.required("debug")?;
    if boolean(debug)
        .ok_or_else(|| Invalid::new(format!("--debug cannot be `{debug}`")).help("write True or False"))?
    {
        role.env.extend(DEBUG_VARIABLES.map(|(name, value)| (name.to_owned(), value.to_owned())));
    }
    Ok(app(if name.is_empty() { stem } else { name }, role))
}
