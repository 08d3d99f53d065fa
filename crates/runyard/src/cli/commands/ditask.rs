mod checks;

use std::path::{Path, PathBuf};

use clap::builder::Resettable;
use runyard_compat::ditask::{
    Ditask, DitaskSpec, Flags, LaunchScope, Layout, Platform, REDIS_VARIABLE, SECRET_VARIABLE, SecretIn,
};
use runyard_core::job::{Nodes, Procs, RestartScope};
use runyard_core::secret::Secret;
use runyard_core::yaml::Source;
use runyard_core::{Invalid, Job};

use super::run;
use crate::cli::{Context, print};
use crate::{Client, Reporter, Result};

const NO_PROGRAM: &str = "ditask runs a function; name it with --package and --main";

/// Start workers that talk by topic, with the flags of DI-engine's ditask
#[derive(clap::Args)]
#[command(
    override_usage = "runyard ditask [OPTIONS]",
    after_help = "Examples:\n  runyard ditask -p . -m train.main --parallel-workers 4 --topology mesh\n  runyard ditask -m train.main --node-ids 4 --ports 50520 \\\n    --attach-to tcp://127.0.0.1:50515\n  runyard ditask -b slurm -m train.main --topology star \\\n    --platform-spec spec.json",
    mut_arg("words", |arg| {
        let refuse = |_: &str| Err::<String, _>(NO_PROGRAM);
        arg.required_unless_present(Resettable::Reset).value_parser(refuse).hide(true)
    }),
    mut_arg("module", |arg| arg.short(None).long("module").value_parser(|_: &str| Err::<String, _>(NO_PROGRAM)).hide(true)),
    mut_arg("file", |arg| arg.value_parser(|_: &str| Err::<PathBuf, _>(NO_PROGRAM)).hide(true)),
    mut_arg("shape", |arg| arg.help("Short for --nodes and --parallel-workers")),
    mut_arg("backend", |arg| arg.help("Start all nodes on this backend [default: run here, as ditask does]")),
    mut_arg("runtime", |arg| arg.help("Variables for another framework beside the bus [default: plain]")),
    mut_arg("name", |arg| arg.help("Starts the run's id [default: the module's name]"))
)]
#[group(skip)]
pub struct Args {
    #[command(flatten)]
    flags: Flags,

    /// slurm or k8s: this command is one of that platform's tasks, unless -b is given
    #[arg(long, value_name = "NAME")]
    platform: Option<String>,

    /// Each task's own flags, as JSON text or a .json file
    #[arg(long, value_name = "SPEC")]
    platform_spec: Option<String>,

    /// How many nodes to start [default: one for each task of the spec, else 1]
    #[arg(long, value_name = "N", conflicts_with = "shape")]
    nodes: Option<Nodes>,

    /// What a crash restarts [default: job]
    #[arg(long, value_name = "SCOPE", value_parser = ["job", "worker"], help_heading = "Recovery")]
    restart_scope: Option<String>,

    /// Print version
    #[arg(short, long)]
    version: bool,

    #[command(flatten, next_help_heading = "Options of runyard's own")]
    run: run::Args,
}

pub fn run(mut args: Args, context: &Context) -> Result<u8> {
    if args.version {
        print::out(concat!(
            "runyard ",
            env!("CARGO_PKG_VERSION"),
            ", with the flags of DI-engine 0.5.3's ditask"
        ))?;
        return Ok(0);
    }
    let starts_all = args.run.backend.is_some();
    args.run.backend.get_or_insert_with(|| "local".to_owned());
    args.run.with_job(context, |mut job| {
        job.nodes = job.nodes.or(args.nodes);
        job.restart_scope =
            args.restart_scope.as_ref().filter(|scope| *scope == "worker").map(|_| RestartScope::Worker);
        let (client, submission) = args.run.destination(context)?;
        let capabilities =
            client.backend_named(submission.backend.as_deref())?.build().describe()?.capabilities;
        let mut layout = args.layout(&job, starts_all, capabilities.remote)?;
        layout.warnings.iter().for_each(|warning| context.terminal.warn(warning));

        let site = &client.site().site;
        let sees_files = capabilities.shared_folder
            && job.image.is_none()
            && (!capabilities.remote || site.image.is_none());
        checks::entry_points(&layout, &job, sees_files && job.setup.is_empty() && site.setup.is_empty())?;
        if !capabilities.remote && !args.run.dry_run {
            checks::ports(&layout)?;
        }
        share_secret(&mut layout, &mut job, sees_files, &client, context)?;
        layout.apply_to(&mut job)?;
        run::start(&args.run, &job, context)
    })
}

fn share_secret(
    layout: &mut Layout,
    job: &mut Job,
    sees_files: bool,
    client: &Client,
    context: &Context,
) -> Result<()> {
    let mut workers = layout.nodes.iter().flat_map(|node| &node.workers);
    let meets_others = !layout.salt.is_empty() || workers.any(|it| it.listen.is_some() || it.dials_out());
    let mut passed =
        Vec::from_iter([SECRET_VARIABLE, REDIS_VARIABLE].into_iter().filter(|name| is_set(name)));
    let alone = format!("other commands cannot join this one unless all have the same {SECRET_VARIABLE}");
    if let Some(text) = std::env::var(SECRET_VARIABLE).ok().filter(|text| !text.is_empty()) {
        Secret::new(&text).map_err(|error| Invalid::new(format!("{SECRET_VARIABLE}: {error}")))?;
    } else if meets_others && is_set(Secret::VARIABLE) {
        client.shared_secret()?;
        passed.push(Secret::VARIABLE);
        layout.secret = Some(SecretIn::Variable(Secret::VARIABLE));
    } else if meets_others && sees_files {
        client.shared_secret()?;
        layout.secret = Some(SecretIn::File(client.home().shared_secret_file()));
    } else if meets_others || layout.nodes[0].redis.is_some() {
        context.terminal.note(&alone);
    }
    passed.retain(|name| !job.secrets.iter().any(|known| known == name));
    job.secrets.extend(passed.into_iter().map(String::from));
    Ok(())
}

fn is_set(variable: &str) -> bool {
    std::env::var(variable).is_ok_and(|value| !value.is_empty())
}

impl Args {
    fn layout(&self, job: &Job, starts_all: bool, is_remote: bool) -> Result<Layout> {
        let platform =
            self.platform.as_deref().filter(|name| !name.is_empty()).map(Platform::named).transpose()?;
        let scope = match platform.filter(|_| !starts_all) {
            Some(_) if job.nodes.is_some_and(|nodes| nodes.get() > 1) => {
                let help = "add -b to have this command start all nodes";
                return Err(Invalid::new("with --platform, a command is one task on one node")
                    .help(help)
                    .into());
            }
            Some(platform) => LaunchScope::Task(platform.position(|name| std::env::var(name).ok())?),
            None => LaunchScope::All { nodes: job.nodes.map(Nodes::get), is_remote },
        };
        let source = match self.platform_spec.as_deref().map(str::trim).filter(|spec| !spec.is_empty()) {
            Some(text) if text.starts_with(['{', '[']) => Some(Source::new("--platform-spec", text)),
            Some(path) => {
                Some(Source::read(Path::new(path)).map_err(|it| it.help("give JSON text, or a file of it"))?)
            }
            None => None,
        };
        let ditask = Ditask {
            flags: self.flags(job.procs)?,
            spec: source.as_ref().map(DitaskSpec::parse).transpose()?,
            here: std::env::current_dir()?,
            has_redis_url: is_set(REDIS_VARIABLE),
            platform,
            scope,
        };
        Ok(ditask.layout().map_err(|invalid| source.iter().fold(invalid, |it, source| source.locate(it)))?)
    }

    fn flags(&self, procs: Option<Procs>) -> Result<Flags> {
        let parallel_workers = match (procs, self.flags.parallel_workers) {
            (None, count) => count,
            (Some(Procs::Count(count)), flagged) if flagged.is_none_or(|flagged| flagged == count) => {
                Some(count)
            }
            _ => {
                let help = "give the same number in both, or use --nodes in place of -j";
                return Err(Invalid::new("-j must give the number of --parallel-workers").help(help).into());
            }
        };
        Ok(Flags { parallel_workers, ..self.flags.clone() })
    }
}
