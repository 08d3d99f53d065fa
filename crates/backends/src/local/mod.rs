//! Nodes on this machine: one real agent each, connected over loopback.

mod agents;
pub(crate) mod gpus;

use std::fs::File;
use std::io::{self, IsTerminal};
use std::net::SocketAddr;
use std::process::{Child, Stdio};
use std::time::Duration;

use nix::sys::signal::Signal;
use runyard_backend::batch::Queue;
use runyard_backend::request::{shell_line, text};
use runyard_backend::{
    Backend, Capabilities, Description, Error, Health, Launched, Live, Nodes, Request, Result, Submitted,
    Urgency,
};
use runyard_core::Invalid;
use runyard_core::job::Options;
use runyard_core::plan::Placement;
use runyard_core::units::Span;
use runyard_host::gpus::Gpus;
use runyard_host::{Environment, processes, program};
use runyard_record::open_log;

use self::agents::{Agents, TAG_VARIABLE};

const MAX_NODES: u32 = 256;
const MAX_WORKERS: u32 = 4_096;

#[derive(Clone)]
pub(crate) struct Local(pub Environment);

impl Backend for Local {
    fn describe(&self) -> Result<Description> {
        let mut capabilities = Capabilities::default();
        capabilities.remote = false;
        let mut description = Description::new("Processes on this machine", capabilities, Vec::new());
        description.poll_seconds = 1;
        Ok(description)
    }

    fn probe(&self, _: &Options) -> Health {
        let gpus = Gpus::discover(|name| self.0.under(&[], name)).devices.len();
        Health::usable(format!("{} CPU(s) and {gpus} GPU(s) can be used", runyard_host::cpus()))
    }

    fn place(&self, _: &str, _: &Options, placement: &mut Placement) {
        placement.reserves_resources = false;
        // Nothing queues here, so an agent that is this late is dead.
        placement.gather_timeout = Span(Duration::from_secs(20));
    }

    fn render(&self, request: &Request<'_>) -> Result<String> {
        let agents: String =
            agent_commands(request)?.iter().map(|command| shell_line(command) + " &\n").collect();
        Ok(agents + &request.workers_comment())
    }

    fn submit(&self, request: &Request<'_>) -> Result<Submitted> {
        let commands = agent_commands(request)?;
        let path = request.record.backend_log(request.launch.number);
        let log = open_log(&path)?;
        tracing::debug!(count = commands.len(), log = %path.display(), "starting agents");
        let (mut children, mut tethers) = (Vec::new(), Vec::new());
        let started = commands.iter().try_for_each(|command| {
            let stdout = if request.foreground {
                let (tether, stdout) = io::pipe()?;
                tethers.push(tether);
                stdout.into()
            } else {
                log.try_clone()?.into()
            };
            children.push(spawn(command, request, stdout, log.try_clone()?)?);
            Ok::<_, io::Error>(())
        });
        if let Err(error) = started {
            // No worker starts before every agent has.
            for mut child in children {
                let _ = child.kill().and_then(|()| child.wait());
            }
            return Err(Error::backend(format!("cannot start {}: {error}", request.binary.path().display())));
        }
        let agents = Agents::of(children.iter().map(|child| child.id() as i32));
        let mut submitted = Submitted::new(children[0].id().to_string(), &agents);
        submitted.tethers = tethers;
        // A program that submits many runs must not collect zombies.
        std::thread::spawn(move || children.iter_mut().for_each(|child| drop(child.wait())));
        Ok(submitted)
    }

    fn queue(&self, _: &Options) -> Queue {
        Queue::Machine
    }

    fn is_local(&self) -> bool {
        true
    }

    fn observe(&self, runs: &[&Launched]) -> Vec<Result<Nodes>> {
        runs.iter().map(|run| Agents::find(run).observe(run)).collect()
    }

    fn cancel(&self, run: &Launched, urgency: Urgency) -> Result<()> {
        Agents::find(run).signal(if urgency == Urgency::Immediate {
            Signal::SIGQUIT
        } else {
            Signal::SIGTERM
        })
    }

    fn release(&self, run: &Launched) -> Result<()> {
        Agents::find(run).release(run)
    }

    fn live(&self) -> &dyn Live {
        self
    }
}

impl Live for Local {
    fn ask_for_stacks(&self, run: &Launched) -> Result<u32> {
        let request = run.note_request_for_stacks()?;
        Agents::find(run).signal(Signal::SIGURG).map(|()| request)
    }
}

fn agent_commands(request: &Request<'_>) -> Result<Vec<Vec<String>>> {
    let plan = request.plan;
    let is_too_large =
        plan.nodes() > MAX_NODES || plan.workers().is_some_and(|workers| workers > MAX_WORKERS);
    if is_too_large && plan.placement.own_node.is_none() {
        return Err(Invalid::new(format!(
            "one machine takes at most {MAX_NODES} nodes and {MAX_WORKERS} workers"
        ))
        .help("use fewer, or a cluster's backend")
        .at("nodes")
        .into());
    }
    // Setup lines may supply the program, and the agent supplies itself.
    let is_runyard = |words: Vec<String>| words.first().is_some_and(|program| program == "runyard");
    // A snapshot that is only planned has what the project has.
    let folder =
        request.snapshot.map_or(plan.placement.work_dir.clone().into(), |snapshot| snapshot.scope().here());
    for role in
        plan.roles.iter().filter(|role| plan.setup_of(role).is_empty() && !is_runyard(role.command.words()))
    {
        program::resolve(&role.command, &folder, request.environment.under(&[&role.env], "PATH"))
            .map_err(|missing| plan.blame(role, missing.invalid.at("command")))?;
    }
    let agent = |number: u32, more: Vec<String>| {
        let mut command = vec![text(request.binary.path())];
        command.extend(request.agent_arguments());
        command.extend(["--node".to_owned(), number.to_string()].into_iter().chain(more));
        command.extend(request.foreground.then(|| "--tethered".to_owned()));
        let stdin = if io::stdin().is_terminal() { "--stdin=terminal" } else { "--stdin=inherit" };
        command.extend(request.stdin.then(|| stdin.to_owned()));
        command
    };
    if let Some(own) = &plan.placement.own_node {
        let listen = own.loopback.map(|address| format!("--listen={}", SocketAddr::new(address, 0)));
        let address = own.address.map(|address| format!("--address={address}"));
        return Ok(vec![agent(own.number, listen.into_iter().chain(address).collect())]);
    }
    let command = |(number, grant): (u32, Option<String>)| {
        let mut more =
            Vec::from(["--name", &format!("node{number}"), "--listen", "127.0.0.1:0"].map(String::from));
        more.extend(grant.into_iter().flat_map(|grant| ["--env".to_owned(), grant]));
        agent(number, more)
    };
    Ok((0..)
        .zip(gpus::share(plan, |env| Gpus::discover(|name| request.environment.under(&[env], name)))?)
        .map(command)
        .collect())
}

/// A worker is outside the terminal's job control. Given the terminal itself, it would go on reading after Ctrl-Z.
fn stdin() -> io::Result<Stdio> {
    if !io::stdin().is_terminal() {
        return Ok(Stdio::inherit());
    }
    let (reader, mut writer) = io::pipe()?;
    std::thread::spawn(move || io::copy(&mut runyard_backend::Stdin, &mut writer));
    Ok(reader.into())
}

fn spawn(words: &[String], request: &Request<'_>, stdout: Stdio, stderr: File) -> io::Result<Child> {
    let mut command = request.environment.command(&words[0]);
    command.args(&words[1..]).env(TAG_VARIABLE, &request.launch.tag).stdout(stdout).stderr(stderr);
    command.stdin(if request.stdin { stdin()? } else { Stdio::null() });
    // Away from the terminal, Ctrl-C reaches the client alone, which stops the workers in order.
    processes::detach(&mut command, !request.foreground);
    command.spawn()
}
