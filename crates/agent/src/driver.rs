//! Feeds the gang's state machine with what happens, and carries out what it decides.

use std::collections::HashMap;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use runyard_core::cause::exit;
use runyard_core::event::EventKind;
use runyard_core::job;
use runyard_core::secret::Secret;
use runyard_core::usage::Usage;
use runyard_gang::timing::Timing;
use runyard_gang::{
    Action, Connection, DialError, Disconnect, Discovery, DispatcherCommand, Gang, Input, Replacement, Route,
};
use runyard_host::Environment;
use runyard_host::gpus::Gpus;
use runyard_host::ports::{self, Reservation};
use runyard_host::processes::{self, DEATH_WAIT};
use runyard_proto::control::{AgentMessage, LeaderMessage, NodeCommand, NodeFacts, ProgressAges, Urgency};
use runyard_proto::kept_state::Order;
use runyard_webhook::{Notifier, NotifyingStore};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::clock::Clock;
use crate::folders;
use crate::hooks::hook::{Node, ProbeAnswer};
use crate::kept_state::Service;
use crate::network::{self, ControlLink, Outbox};
use crate::output::fallback_sink::FallbackSink;
use crate::output::log_forwarder::LogForwarder;
use crate::sender::QueueSender;
use crate::sessions::{Question, Sessions};
use crate::store_client::StoreClient;
use crate::supervise::file_store::FileStore;
use crate::supervise::watchdog::Guarded;
use crate::tasks::dispatcher::{Caller, Dispatcher};
use crate::telemetry::Sampler;
use crate::worker::spawn::Spawner;
use crate::worker::stdin::{AgentStdin, Outlook, Supplier};
use crate::worker::workers::Workers;
use crate::{Access, Config};

/// How long last messages may take to leave.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a notice to the webhook may keep an agent that gives up its node.
const NOTICE_TIMEOUT: Duration = Duration::from_secs(1);
/// The least time between two signs of life to the watchdog.
const PULSE: Duration = Duration::from_millis(500);

enum DriverMessage {
    Input(Input),
    Accepted(Box<ControlLink>),
    /// A connection for the dispatcher.
    Called(Box<Caller>),
    Dialled(Result<(Route, Box<ControlLink>), DialError>),
    FromLeader(Connection, Result<LeaderMessage, Disconnect>),
    Locate(Question),
    StoreTrouble(io::Error),
    WebhookTrouble(String),
    Sampled(Usage),
    /// A child has ended, or something else has happened that workers may wait for.
    Wake,
    WatchdogDied,
}

struct Driver {
    gang: Gang,
    clock: Clock,
    messages: QueueSender<DriverMessage>,
    inputs: QueueSender<Input>,
    secret: Secret,
    store_client: Option<StoreClient>,
    notifier: Option<Notifier>,
    workers: Workers,
    number: Option<u32>,
    tasks_dir: Option<PathBuf>,
    dispatcher: Option<Dispatcher>,
    port: Option<Reservation>,
    leader: Option<(Connection, Outbox<AgentMessage>)>,
    members: HashMap<Connection, Outbox<LeaderMessage>>,
    connections: Connection,
    carriers: JoinSet<()>,
    has_doubted_secret: bool,
}

pub(crate) async fn drive(
    Guarded { lifeline, scratch, supervision, files, id, is_replacement }: Guarded,
    config: Config,
) -> io::Result<u8> {
    let (sender, mut queue) = mpsc::unbounded_channel();
    // It fails once the loop has ended, and the process is about to.
    let messages = QueueSender::new(move |message: DriverMessage| _ = sender.send(message));
    forward_signals(&messages, config.replacement)?;
    watch_lifelines(lifeline.try_clone()?, config.tethered, config.replacement, messages.clone())?;
    let mut driver = Driver::new(config, id, is_replacement, scratch.path.clone(), files, messages)?;
    let mut last_pulse: Option<Instant> = None;

    let mut message = DriverMessage::Input(Input::Tick);
    let (code, kill_timeout) = loop {
        if matches!(message, DriverMessage::WatchdogDied) {
            tracing::debug!("the watchdog has died");
            break (exit::BROKEN, DEATH_WAIT);
        }
        if supervision.take_pause() {
            driver.clock.has_resumed = true;
            driver.workers.continue_helpers();
            driver.receive(DriverMessage::Input(Input::Tick));
        }
        driver.receive(message);
        if let Some(code) = driver.act() {
            break (code, Duration::ZERO);
        }
        supervision.set_stall_limit(driver.gang.timing().stall);
        if driver.workers.are_keeping {
            supervision.ask_for_replacement();
        }
        let needs_fencing = driver.workers.need_fencing();
        if last_pulse.map_or(needs_fencing, |time| !needs_fencing || time.elapsed() > PULSE) {
            // A watchdog that reads nothing is frozen, and counts no time.
            let _ = (&lifeline).write(&[u8::from(needs_fencing)]);
            last_pulse = needs_fencing.then(Instant::now);
        }
        message = driver.next(&mut queue).await;
    };
    processes::kill_descendants(kill_timeout);
    let Driver { workers, leader, members, carriers, notifier, .. } = driver;
    drop((leader, members));
    if tokio::time::timeout(FLUSH_TIMEOUT, carriers.join_all()).await.is_err() {
        tracing::debug!("leaving before the last messages were sent");
    }
    notifier.inspect(|notifier| notifier.finish(NOTICE_TIMEOUT));
    // The loop is over, so the leader can no longer write these down.
    while let Ok(message) = queue.try_recv() {
        if let DriverMessage::WebhookTrouble(warning) = message {
            workers.node.log_forwarder.queue(|pipes| pipes.sink.event(&EventKind::warning(warning).now()));
        }
    }
    workers.node.log_forwarder.finish();
    Ok(code)
}

impl Driver {
    fn new(
        config: Config,
        agent: u64,
        is_replacement: bool,
        scratch: Option<PathBuf>,
        files: FileStore,
        messages: QueueSender<DriverMessage>,
    ) -> io::Result<Self> {
        let mut layers = vec![&config.env];
        if let (Access::Store { plan, .. }, Some(number)) = (&config.access, config.number) {
            layers.extend(
                plan.node_ranges().find(|(_, nodes)| nodes.contains(&number)).map(|(role, _)| &role.env),
            );
        }
        let gpus = Gpus::discover(|name| runyard_host::variable(&layers, name)).devices;
        let sampler =
            Sampler::start(config.name.clone(), gpus.clone(), messages.with(DriverMessage::Sampled));
        let gpus = gpus.len() as u32;
        let Config { number, name, address, command_override, .. } = config;
        tracing::debug!(node = number, name, agent, gpus, is_replacement, "the agent starts");
        let boot = procfs::sys::kernel::random::boot_id().unwrap_or_default();
        let sessions =
            Sessions::new(agent, name.clone(), config.secret.clone(), messages.with(DriverMessage::Locate));
        let mut facts = NodeFacts {
            number,
            name,
            agent,
            boot,
            slurm_name: config.slurm_name.clone(),
            cpus: runyard_host::cpus(),
            gpus,
            address,
            port: 0,
            command_override,
        };

        let outlook = Outlook { may_restart: may_restart(&config.access), is_replacement };
        let (inputs, wake) = (messages.with(DriverMessage::Input), messages.with(|()| DriverMessage::Wake));
        let (to_leader, on_shortage) = (inputs.with(Input::Local), wake.clone());
        let supply = |stdin| Supplier::new(stdin, &outlook, move || on_shortage.send(()));
        // A run of several workers is given stdin only so that they share it.
        let is_a_gang = matches!(&config.access, Access::Store { plan, .. } if plan.workers() > Some(1));
        let shares_stdin = is_a_gang || config.stdin.as_ref().is_some_and(AgentStdin::is_withheld);
        let (supplier, stdin) = config.stdin.map(supply).transpose()?.unzip();

        let (values_dir, mut port) = (crate::objects::folder(scratch.as_deref()), 0);
        let kept_state = Service::new(files, config.secret.clone(), to_leader.clone())?;
        let mut notifier = None;
        let (discovery, store_client) = match config.access {
            Access::Endpoint(endpoint) => (Discovery::Endpoint(endpoint), None),
            Access::Store { mut store, plan, launch, listen } => {
                if let Some(webhook) = config.webhook {
                    let warnings = messages.with(DriverMessage::WebhookTrouble);
                    let warn = move |warning| warnings.send(warning);
                    let own = notifier.insert(Notifier::new(webhook, &plan, &Environment::current(), warn));
                    store = Box::new(NotifyingStore::new(store, own.clone()));
                }
                let (listener, addresses) = network::listen(&listen)?;
                let (members, callers) =
                    (messages.with(DriverMessage::Accepted), messages.with(DriverMessage::Called));
                tokio::spawn(network::accept(
                    listener,
                    config.secret.clone(),
                    values_dir,
                    kept_state.clone(),
                    sessions.clone(),
                    members,
                    callers,
                ));
                tracing::debug!(?addresses, "listening");
                port = addresses[0].port();
                facts.port = port;
                kept_state.port.store(port, Ordering::Relaxed);
                let (deleted_after, errors) =
                    (Timing::of(&plan).lease / 2, messages.with(DriverMessage::StoreTrouble));
                let store_client = StoreClient::start(store, deleted_after, inputs.clone(), errors)?;
                (
                    Discovery::Store { plan, launch, addresses, replacement: config.replacement },
                    Some(store_client),
                )
            }
        };
        let warnings = to_leader.clone();
        let on_trouble = move |message| warnings.send(AgentMessage::Warning { message });
        let log_forwarder =
            LogForwarder::start(FallbackSink::new(config.record, config.streams, on_trouble)?)?;
        let spawner = Spawner {
            env: config.env,
            scratch,
            stdin,
            shares_stdin,
            terminals: config.terminals,
            slurm_name: config.slurm_name.clone(),
            secret: config.secret.clone(),
            port,
            are_signalled: config.replacement.signals_workers(),
        };
        let node = Node { spawner, log_forwarder, kept_state, sessions, to_leader, wake };
        let clock = Clock::new();
        Ok(Self {
            gang: Gang::new(clock.now, facts, discovery),
            clock,
            secret: config.secret,
            store_client,
            notifier,
            workers: Workers::new(node, supplier.unwrap_or_default(), sampler),
            number,
            tasks_dir: config.tasks_dir,
            dispatcher: None,
            port: None,
            leader: None,
            members: HashMap::new(),
            connections: 0,
            carriers: JoinSet::new(),
            has_doubted_secret: false,
            messages,
            inputs,
        })
    }

    async fn next(&mut self, queue: &mut mpsc::UnboundedReceiver<DriverMessage>) -> DriverMessage {
        let tick = self.clock.instant(self.gang.deadline().unwrap_or(Duration::MAX), self.gang.timing().ping);
        loop {
            let sweep = self.workers.deadline();
            tokio::select! {
                biased;
                Some(message) = queue.recv() => return message,
                () = tokio::time::sleep_until(tick.into()) => return DriverMessage::Input(Input::Tick),
                () = tokio::time::sleep_until(sweep.unwrap_or(tick).into()), if sweep.is_some() => return DriverMessage::Wake,
                () = tokio::task::yield_now(), if self.workers.has_queue() => self.workers.spawn_next(),
            }
        }
    }

    fn receive(&mut self, message: DriverMessage) {
        let input = match message {
            DriverMessage::Input(input) => input,
            DriverMessage::Accepted(control) => {
                self.connections += 1;
                let connection = self.connections;
                let arrivals = self.inputs.with(move |arrival| match arrival {
                    Ok(message) => Input::FromAgent(connection, message),
                    Err(disconnect) => Input::Closed(connection, disconnect),
                });
                self.members.insert(connection, network::carry(*control, arrivals, &mut self.carriers));
                return;
            }
            DriverMessage::Called(caller) => {
                return self.dispatcher.as_ref().map_or((), |dispatcher| dispatcher.accept(caller));
            }
            // It goes on trying, since the last run at that endpoint may be about to give way to its own.
            DriverMessage::Dialled(Err(error))
                if error.wrong_secret && self.store_client.is_none() && !self.has_doubted_secret =>
            {
                self.has_doubted_secret = true;
                let host = runyard_host::host_name();
                tracing::warn!("the agent on {host} cannot join, and keeps trying: {}", error.message);
                Input::Dialled(Err(error))
            }
            DriverMessage::Dialled(dialled) => Input::Dialled(dialled.map(|(route, control)| {
                self.connections += 1;
                let connection = self.connections;
                let arrivals =
                    self.messages.with(move |message| DriverMessage::FromLeader(connection, message));
                self.leader = Some((connection, network::carry(*control, arrivals, &mut self.carriers)));
                route
            })),
            DriverMessage::FromLeader(connection, message)
                if self.leader.as_ref().is_some_and(|leader| leader.0 == connection) =>
            {
                message.map_or_else(Input::LeaderClosed, Input::FromLeader)
            }
            DriverMessage::Locate((rank, answer)) => return drop(answer.send(self.gang.agent_of(rank))),
            DriverMessage::StoreTrouble(error) => {
                return self.workers.node.log_forwarder.queue(move |pipes| pipes.sink.warn(&error));
            }
            DriverMessage::WebhookTrouble(message) => Input::Local(AgentMessage::Warning { message }),
            DriverMessage::Sampled(usage) => {
                return self.workers.node.log_forwarder.queue(move |pipes| pipes.sink.usage(&usage));
            }
            DriverMessage::Wake => return self.workers.poll(),
            DriverMessage::FromLeader(..) | DriverMessage::WatchdogDied => return,
        };
        if let Input::Closed(connection, _) = &input {
            self.members.remove(connection);
        }
        let now = self.clock.now(self.gang.timing().gap);
        if std::mem::take(&mut self.clock.has_resumed) {
            self.gang.handle(now, Input::Resumed);
        }
        self.gang.handle(now, input);
    }

    /// Returns the exit status, when it is time to leave.
    fn act(&mut self) -> Option<u8> {
        while let Some(action) = self.gang.next_action() {
            match action {
                Action::Load => self.store_client.iter().for_each(|store| store.ask(None)),
                Action::Save(state) => {
                    self.store_client.iter().for_each(|store| store.ask(Some(state.clone())))
                }
                Action::Dial(targets, limit) => {
                    let (secret, messages) = (self.secret.clone(), self.messages.clone());
                    tokio::spawn(async move {
                        messages.send(DriverMessage::Dialled(network::dial(targets, limit, secret).await))
                    });
                }
                // A connection that cannot take a message reports its own end.
                Action::ToLeader(message) => {
                    _ = self.leader.as_ref().map(|(_, outbox)| outbox.send(message).is_ok())
                }
                Action::ToAgent(connection, message) => {
                    _ = self.members.get(&connection).map(|outbox| outbox.send(message).is_ok())
                }
                Action::HangUp => self.leader = None,
                Action::Close(connection) => drop(self.members.remove(&connection)),
                Action::Node(command) => self.obey(command),
                Action::Pause(is_paused) => self.workers.pause(is_paused),
                Action::Dispatcher(DispatcherCommand::Begin { plan, launch, epoch }) => {
                    let events = self.inputs.with(move |event| Input::Dispatcher(epoch, event));
                    self.dispatcher =
                        Dispatcher::start(plan, launch, epoch, self.number, self.tasks_dir.clone(), events)
                }
                Action::Dispatcher(command) => {
                    self.dispatcher.as_ref().map_or((), |dispatcher| dispatcher.send(command))
                }

                Action::Event(kind) => {
                    if let (Some(notifier), Some(state)) = (&self.notifier, self.gang.state()) {
                        notifier.tell_event(&kind, state);
                    }
                    self.record(kind)
                }
                Action::Exit { code, error } => {
                    if let Some(error) = error {
                        let message = format!("the agent on {} {error}", runyard_host::host_name());
                        tracing::warn!("{message}");
                        self.record(EventKind::warning(message));
                    }
                    return Some(code);
                }
            }
        }
        None
    }

    fn obey(&mut self, command: NodeCommand) {
        self.workers.tell_hooks(&command);
        let to_leader = &self.workers.node.to_leader;
        match command {
            NodeCommand::PickPort { request_id } => {
                // The old port is held until the new one is picked, so the two differ.
                let port = ports::reserve().map(|reservation| self.port.insert(reservation).port);
                to_leader.send(AgentMessage::Port { request_id, port });
            }
            NodeCommand::Start(start) => self.workers.start(*start),
            NodeCommand::Stop(stop) => self.workers.stop(stop),
            NodeCommand::Probe { request_id } => self.answer_probe(request_id),
            NodeCommand::TakeStacks { request_id, native } => self.workers.take_stacks(request_id, native),
            NodeCommand::KeptState(Order::Begin(begin)) => self.workers.on_keeping(begin.restarts_unasked),
            // Their hooks have taken them.
            NodeCommand::Directory(..) | NodeCommand::Resumed | NodeCommand::KeptState(_) => {}
        }
    }

    fn answer_probe(&mut self, request_id: u64) {
        let ProbeAnswer { ages: mut activity, folder } = self.workers.probe();
        for age in [&mut activity.output, &mut activity.heartbeat, &mut activity.step] {
            *age = age.map(|age| self.clock.discount(age));
        }
        let to_leader = self.workers.node.to_leader.clone();
        let answer = move |write| {
            to_leader
                .send(AgentMessage::Activity { request_id, activity: ProgressAges { write, ..activity } })
        };
        let later = answer.clone();
        let looking = folder
            .map(|folder| std::thread::Builder::new().spawn(move || later(folders::last_write(folder))));
        if !matches!(looking, Some(Ok(_))) {
            answer(None);
        }
    }

    fn record(&self, kind: EventKind) {
        // Stamped on the log forwarder's thread, so that it follows the output that led to it.
        self.workers.node.log_forwarder.queue(move |pipes| pipes.sink.event(&kind.now()));
    }
}

fn may_restart(access: &Access) -> bool {
    let Access::Store { plan, .. } = access else { return true };
    let can_be_asked = matches!(plan.recovery.signal, job::Signal::Usr1 | job::Signal::Usr2);
    let is_warm = plan.recovery.may_restart_unasked && !plan.recovery.preload.is_empty();
    plan.restarts > 0 || is_warm || plan.recovery.allocation_time.is_some() || can_be_asked
}

fn on_terminate(replacement: Replacement) -> Input {
    if replacement.requeues() { Input::Leave } else { Input::Cancel(Urgency::Graceful) }
}

fn forward_signals(messages: &QueueSender<DriverMessage>, replacement: Replacement) -> io::Result<()> {
    let (local, cancel) = (|message| Some(Input::Local(message)), |urgency| Some(Input::Cancel(urgency)));
    let mut inputs = vec![
        (Signal::SIGCHLD, None),
        // Slurm signals every process of a job or none, and this signal harms no worker.
        (Signal::SIGURG, local(AgentMessage::Refresh)),
        (Signal::SIGUSR1, local(AgentMessage::Signalled { signal: job::Signal::Usr1 })),
        (Signal::SIGUSR2, local(AgentMessage::Signalled { signal: job::Signal::Usr2 })),
        (Signal::SIGQUIT, cancel(Urgency::Immediate)),
        (Signal::SIGINT, cancel(Urgency::Graceful)),
        (Signal::SIGTERM, Some(on_terminate(replacement))),
    ];
    if !processes::is_ignored(Signal::SIGHUP) {
        inputs.push((Signal::SIGHUP, cancel(Urgency::Graceful)));
    }
    for (kind, input) in inputs {
        let (mut signals, messages) = (signal(SignalKind::from_raw(kind as i32))?, messages.clone());
        tokio::spawn(async move {
            while signals.recv().await.is_some() {
                messages.send(input.clone().map_or(DriverMessage::Wake, DriverMessage::Input));
            }
        });
    }
    // Once handled, it makes a write past `ulimit -f` fail like one to a full disk. Ignoring it would pass to workers.
    drop(signal(SignalKind::from_raw(libc::SIGXFSZ))?);
    Ok(SigSet::empty().thread_set_mask()?)
}

/// Waits for the watchdog, and for a client in the foreground, to hang up.
fn watch_lifelines(
    lifeline: UnixStream,
    mut tethered: bool,
    replacement: Replacement,
    messages: QueueSender<DriverMessage>,
) -> io::Result<()> {
    let watch = move || {
        let stdout = io::stdout();
        loop {
            let mut fds = [lifeline.as_fd(), stdout.as_fd()].map(|fd| PollFd::new(fd, PollFlags::empty()));
            let _ = poll(&mut fds[..if tethered { 2 } else { 1 }], PollTimeout::NONE);
            match fds.map(|fd| fd.any() == Some(true)) {
                [true, _] => return messages.send(DriverMessage::WatchdogDied),
                [_, true] => {
                    tethered = false;
                    messages.send(DriverMessage::Input(on_terminate(replacement)));
                }
                _ => {}
            }
        }
    };
    std::thread::Builder::new().name("lifeline".into()).spawn(watch).map(drop)
}
