use std::path::PathBuf;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use runyard_client::rendezvous::{Host, Joiner, Side};
use runyard_compat::torchrun::{self, Arguments, NodeLauncher, TorchrunLogs, Translated};
use runyard_core::secret::Secret;
use runyard_core::streams::{Origin, Stream};
use runyard_core::{Invalid, Job, Plan};
use runyard_record::Filter;
use signal_hook::iterator::Signals;

use super::run::compat_flags::{CompatFlags, Help};
use crate::cli::console::Style;
use crate::cli::foreground::stop_signals;
use crate::cli::raw_stdio::RawStdio;
use crate::cli::routes::{OutputRoute, Router, Test, WorkerLocation};
use crate::cli::{Context, print, summary};
use crate::{Client, Environment, Reporter, Result, Submission};

const HELP: Help = Help {
    usage: "runyard torchrun [TORCHRUN'S FLAGS] [OPTIONS] SCRIPT [ARGS]...",
    about: "Take torchrun's own flags and PET_ variables, and these options.\nWithout -b, run it on each host, as torchrun is. With -b, one command starts all nodes",
    backend: "Start every node, on this backend [default: only this host's workers]",
    example: "Examples:\n  runyard torchrun --nproc-per-node 4 train.py\n  srun -w node1,node2 runyard torchrun --nnodes 2 \\\n    --rdzv-backend c10d --rdzv-endpoint node1 train.py\n  runyard torchrun -b slurm --nnodes 2 --nproc-per-node 4 --gpus 4 train.py",
};

/// Run a torchrun command line, with causes, restarts and any backend
#[derive(clap::Args)]
pub struct Args {
    /// torchrun's own
    words: Vec<String>,
}

/// # Safety
///
/// The process must have one thread.
pub unsafe fn run(args: &Args, context: &Context) -> Result<u8> {
    let arguments = Arguments::parse_among(&args.words, &CompatFlags::flags()).inspect_err(|_| {
        let help = args.words.iter().find(|word| ["-h", "--help"].contains(&word.as_str()));
        help.map(|help| CompatFlags::of(std::slice::from_ref(help), &HELP));
    })?;
    let mut own = CompatFlags::of(&arguments.own, &HELP);
    let launcher = if own.backend().is_some() { NodeLauncher::Backend } else { NodeLauncher::User };
    let python = crate::cli::links::python_beside().filter(|_| launcher == NodeLauncher::User);
    let variable =
        |name: &str| std::env::var(name).ok().or_else(|| python.clone().filter(|_| name == "PYTHON_EXEC"));
    let Translated { mut job, rendezvous, logs, notes, .. } =
        torchrun::translate(&arguments.with_variables(&variable)?, launcher, &variable)?;
    notes.iter().for_each(|note| context.terminal.note(note));
    if own.run.following.detach && (rendezvous.is_some() || logs.folder.is_some()) {
        let reason = if logs.folder.is_some() {
            "writes the files of --log-dir"
        } else {
            "is this host's link to the others"
        };
        return Err(Invalid::new(format!("this command {reason}, so it cannot detach"))
            .help("leave out --detach")
            .into());
    }
    // Inside an sbatch script, the site's backend would submit a job of its own.
    let (client, mut submission) = own.destination("local", context)?;
    submission.shares_stdin = launcher == NodeLauncher::User;
    for (terminal, stream) in submission.terminals.iter_mut().zip(Stream::ALL) {
        terminal.take_if(|_| logs.may_file(stream));
    }
    if !own.apply_to(&mut job, &client, &mut submission)? {
        return Ok(0);
    }
    if let Some(folder) = logs.folder.as_deref().and_then(|start| start.parent()) {
        std::fs::create_dir_all(folder).map_err(|error| {
            Invalid::new(format!("cannot make {}: {error}", folder.display())).help("give another --log-dir")
        })?;
    }
    let mut command = TorchrunCommand { own, logs, launcher, client, context };
    let Some(at) = rendezvous else { return command.submit(&job, submission, None) };

    // Before anyone waits for this host.
    let plan = command.client.dry_run(&job, &submission)?.plan;
    let secret = command.client.shared_secret()?;
    // SAFETY: the caller promises one thread, and none has been started since. Programs print their variables.
    unsafe { std::env::remove_var(Secret::VARIABLE) };
    command.client = command.client.with_environment(Environment::current());
    match command.client.meet(&at, plan.nodes(), secret)? {
        Side::Host(host) => command.submit(&job, submission, Some(host)),
        Side::Joiner(joiner) => command.join(*joiner, &plan),
    }
}

struct TorchrunCommand<'a> {
    own: CompatFlags,
    logs: TorchrunLogs,
    launcher: NodeLauncher,
    client: Client,
    context: &'a Context,
}

impl TorchrunCommand<'_> {
    fn submit(&self, job: &Job, mut submission: Submission, host: Option<Host>) -> Result<u8> {
        host.iter().for_each(|host| host.prepare(&mut submission));
        let start = || self.client.submit(job, &submission);
        self.own.run.following.follow_as(
            self.context,
            |run| run.id().to_owned(),
            start,
            |run, stdio| {
                let serving = host.map(|host| host.serve(run)).transpose()?;
                let (plan, status) = (run.plan()?, run.last_status());
                if let Some(agent) =
                    status.backend_id.filter(|_| run.is_local()).and_then(|pid| pid.parse().ok())
                {
                    pass_on(checkpoint_signals(&plan), agent);
                }
                let console = self.context.console(&plan, Style::FOREGROUND, stdio);
                let mut router = Router::new(console, |origin, place| match &serving {
                    Some(serving) if serving.is_foreign(origin) => OutputRoute::default(),
                    _ => self.route(&plan.run_id, plan.nodes() > 1, origin, place),
                });
                let status = run.follow(&mut run.record().reader(Filter::default()), &mut router)?;
                router.finish()?;
                serving.into_iter().for_each(|serving| {
                    serving.finish(summary::exit_code(&status), summary::conclusion(&status))
                });
                Ok(status)
            },
        )
    }

    fn join(&self, joiner: Joiner, plan: &Plan) -> Result<u8> {
        let run_id = joiner.place().map_or(String::new(), |(run_id, node)| {
            print::note(&format!("this host is node {node} of {run_id}"));
            run_id.to_owned()
        });
        let console = self.context.console(plan, Style::FOREGROUND, RawStdio::standard()?.0);
        let mut router = Router::new(console, |origin, place| self.route(&run_id, true, origin, place));
        let stops = stop_signals();
        let on_start = |agent| pass_on(stops.chain(checkpoint_signals(plan)), agent);
        let ending = joiner.work(
            &runyard_host::binary::path()?,
            self.client.environment(),
            plan,
            on_start,
            &mut router,
        )?;
        router.finish()?;
        print::note(&ending.report);
        Ok(ending.code)
    }

    fn route(
        &self,
        run_id: &str,
        has_nodes: bool,
        origin: Origin,
        place: &WorkerLocation,
    ) -> OutputRoute<'static> {
        let route = self.logs.route(origin.rank, place.local_rank, origin.stream);
        let attempt = self.logs.folder.clone().map(|start| {
            let mut folder = start.into_os_string();
            folder.push(if has_nodes { format!("{run_id}.{}", place.node) } else { run_id.to_owned() });
            PathBuf::from(folder).join(format!("attempt_{}", origin.attempt))
        });
        let file = |name: String| Some(attempt.as_ref()?.join(format!("{name}{}.log", origin.stream.name())));
        let has_filters = !route.filters.is_empty();
        let test: Test<'_> = Box::new(move |line| {
            route.filters.iter().any(|word| memchr::memmem::find(line, word.as_bytes()).is_some())
        });
        OutputRoute {
            is_shown: route.is_shown,
            // Where one console has several nodes, it says whose each line is.
            prefix: route.prefix.or((self.launcher == NodeLauncher::User).then(String::new)),
            shown_if: None,
            files: Vec::from_iter(file(format!("{}/", place.local_rank)).filter(|_| route.is_filed)),
            excerpt: file("filtered_".to_owned()).filter(|_| has_filters).map(|file| (test, file)),
        }
    }
}

fn checkpoint_signals(plan: &Plan) -> impl Iterator<Item = i32> + use<> {
    let wanted = plan.recovery.signal.number();
    [Signal::SIGUSR1 as i32, Signal::SIGUSR2 as i32].into_iter().filter(move |signal| *signal == wanted)
}

/// A scheduler signals this process, which it has started, and not the agent.
fn pass_on(signals: impl Iterator<Item = i32>, agent: u32) {
    let signals = Vec::from_iter(signals);
    let Some(Ok(mut signals)) = (!signals.is_empty()).then(|| Signals::new(signals)) else { return };
    std::thread::spawn(move || {
        signals
            .forever()
            .try_for_each(|signal| kill(Pid::from_raw(agent as i32), Signal::try_from(signal).ok()))
    });
}
