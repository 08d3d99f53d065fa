//! Feeds the gang's state machine with what happens, and carries out what it decides.

use std::collections::HashMap;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use runyard_core::cause::exit;
use runyard_core::event::EventKind;
use runyard_core::job;
use runyard_core::secret::Secret;
use runyard_core::usage::Usage;
use runyard_gang::{
    Action, Connection, DialError, Disconnect, Discovery, DispatcherCommand, Gang, Input, Replacement, Route,
};
use runyard_host::gpus::Gpus;
use runyard_host::ports::{self, Reservation};
use runyard_host::processes::{self, DEATH_WAIT};
use runyard_proto::control::{Activity, NodeFacts, Order, Report, Urgency};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::clock::Clock;
use crate::network::{self, Halves, Outbox};
use crate::output::fallback_sink::FallbackSink;
use crate::output::log_forwarder::LogForwarder;
use crate::store_client::StoreClient;
use crate::supervise::watchdog::Guarded;
use crate::tasks::dispatcher::{Caller, Dispatcher};
use crate::telemetry::{Sampler, Watched};
use crate::worker::spawn::Spawner;
use crate::worker::stdin::{Outlook, Supplier};
use crate::worker::workers::Workers;
use crate::{Access, Config};

/// How long last messages may take to leave.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);
/// The least time between two signs of life to the watchdog.
const PULSE: Duration = Duration::from_millis(500);

pub(crate) enum Message {
    Input(Input),
    Accepted(Box<Halves>),
    /// A connection for the dispatcher.
    Called(Box<Caller>),
    Dialled(Result<(Route, Box<Halves>), DialError>),
    FromLeader(Connection, Result<Order, Disconnect>),
    StoreTrouble(io::Error),
    Spawned(Watched),
    Sampled(Usage),
    ChildEnded,
    WatchdogDied,
}

/// How tasks and threads reach the main loop.
#[derive(Clone)]
pub(crate) struct Inbox(mpsc::UnboundedSender<Message>);

impl Inbox {
    pub fn post(&self, message: Message) {
        // The loop has ended, and the process is about to.
        let _ = self.0.send(message);
    }

    pub fn send(&self, input: Input) {
        self.post(Message::Input(input));
    }
}

struct Driver {
    gang: Gang,
    clock: Clock,
    inbox: Inbox,
    secret: Secret,
    store_client: Option<StoreClient>,
    workers: Workers,
    log_forwarder: LogForwarder,
    sampler: Sampler,
    tasks_dir: Option<PathBuf>,
    dispatcher: Option<Dispatcher>,
    bus: Option<runyard_bus::Service>,
    port: Option<Reservation>,
    leader: Option<(Connection, Outbox<Report>)>,
    members: HashMap<Connection, Outbox<Order>>,
    connections: Connection,
    carriers: JoinSet<()>,
    has_doubted_secret: bool,
}

pub(crate) async fn drive(
    Guarded { lifeline, scratch, id, is_replacement }: Guarded,
    config: Config,
) -> io::Result<u8> {
    let (inbox, mut messages) = mpsc::unbounded_channel();
    let inbox = Inbox(inbox);
    forward_signals(&inbox, config.replacement)?;
    watch_lifelines(lifeline.try_clone()?, config.tethered, config.replacement, inbox.clone())?;
    let mut driver = Driver::new(config, id, is_replacement, scratch.path.clone(), inbox)?;
    let mut last_pulse: Option<Instant> = None;

    let mut message = Message::Input(Input::Tick);
    let (code, patience) = loop {
        if matches!(message, Message::WatchdogDied) {
            tracing::debug!("the watchdog has died");
            break (exit::BROKEN, DEATH_WAIT);
        }
        driver.receive(message);
        if let Some(code) = driver.act() {
            break (code, Duration::ZERO);
        }
        let is_guarded = driver.workers.need_a_fence();
        if last_pulse.map_or(is_guarded, |time| !is_guarded || time.elapsed() > PULSE) {
            // A watchdog that reads nothing has been stopped, and counts no time.
            let _ = (&lifeline).write(&[u8::from(is_guarded)]);
            last_pulse = is_guarded.then(Instant::now);
        }
        message = driver.next(&mut messages).await;
    };
    processes::kill_descendants(patience);
    let Driver { log_forwarder, leader, members, carriers, .. } = driver;
    drop((leader, members));
    if tokio::time::timeout(FLUSH_TIMEOUT, carriers.join_all()).await.is_err() {
        tracing::debug!("leaving before the last messages were sent");
    }
    log_forwarder.finish();
    Ok(code)
}

impl Driver {
    fn new(
        config: Config,
        agent: u64,
        is_replacement: bool,
        scratch: Option<PathBuf>,
        inbox: Inbox,
    ) -> io::Result<Self> {
        let mut layers = vec![&config.env];
        if let (Access::Store { plan, .. }, Some(number)) = (&config.access, config.number) {
            layers.extend(
                plan.node_ranges().find(|(_, nodes)| nodes.contains(&number)).map(|(role, _)| &role.env),
            );
        }
        let gpus = Gpus::discover(|name| runyard_host::variable(&layers, name)).devices;
        let sampler = Sampler::start(config.name.clone(), gpus.clone(), inbox.clone());
        let gpus = gpus.len() as u32;
        let Config { number, name, address, command_override, .. } = config;
        tracing::debug!(node = number, name, agent, gpus, is_replacement, "the agent starts");
        let facts =
            NodeFacts { number, name, agent, cpus: runyard_host::cpus(), gpus, address, command_override };

        let outlook = Outlook { may_restart: may_restart(&config.access), is_replacement };
        let to_workers = inbox.clone();
        let replacement =
            |stdin| Supplier::new(stdin, &outlook, move || to_workers.post(Message::ChildEnded));
        let (supplier, stdin) = config.stdin.map(replacement).transpose()?.unzip();

        let (values_dir, mut port) = (crate::objects::folder(scratch.as_deref()), 0);
        let (discovery, store_client) = match config.access {
            Access::Endpoint(endpoint) => (Discovery::Endpoint(endpoint), None),
            Access::Store { store, plan, launch, listen } => {
                let (listener, addresses) = network::listen(&listen)?;
                tokio::spawn(network::accept(listener, config.secret.clone(), values_dir, inbox.clone()));
                tracing::debug!(?addresses, "listening");
                port = addresses[0].port();
                (
                    Discovery::Store { plan, launch, addresses, replacement: config.replacement },
                    Some(StoreClient::start(store, inbox.clone())?),
                )
            }
        };
        let to_leader = inbox.clone();
        let fallback_sink = FallbackSink::new(config.record, config.streams, move |message| {
            to_leader.send(Input::Local(Report::Warning { message }))
        })?;
        let to_leader = inbox.clone();
        let enrol = move |endpoint| to_leader.send(Input::Local(Report::Bus { endpoint }));
        // Without it, only a worker that asks for the bus fails.
        let bus = scratch.as_deref().and_then(|dir| {
            runyard_bus::Service::offer(dir, config.secret.clone(), enrol)
                .inspect_err(|error| tracing::debug!(%error, "cannot offer the bus"))
                .ok()
        });
        let mut clock = Clock::new();
        Ok(Self {
            gang: Gang::new(clock.now(), facts, discovery),
            clock,
            secret: config.secret.clone(),
            store_client,
            workers: Workers::new(
                Spawner {
                    env: config.env,
                    scratch,
                    stdin,
                    withholds_stdin: config.withholds_stdin,
                    secret: config.secret,
                    port,
                    are_signalled: config.replacement.signals_workers(),
                },
                supplier.unwrap_or_default(),
                inbox.clone(),
            ),
            log_forwarder: LogForwarder::start(fallback_sink)?,
            sampler,
            tasks_dir: config.tasks_dir,
            dispatcher: None,
            bus,
            port: None,
            leader: None,
            members: HashMap::new(),
            connections: 0,
            carriers: JoinSet::new(),
            has_doubted_secret: false,
            inbox,
        })
    }

    async fn next(&mut self, messages: &mut mpsc::UnboundedReceiver<Message>) -> Message {
        let tick = self.clock.instant(self.gang.deadline().unwrap_or(Duration::MAX));
        loop {
            let sweep = self.workers.deadline();
            tokio::select! {
                biased;
                Some(message) = messages.recv() => return message,
                () = tokio::time::sleep_until(tick.into()) => return Message::Input(Input::Tick),
                () = tokio::time::sleep_until(sweep.unwrap_or(tick).into()), if sweep.is_some() => return Message::ChildEnded,
                () = tokio::task::yield_now(), if self.workers.has_queue() => self.workers.spawn_next(&self.log_forwarder),
            }
        }
    }

    fn receive(&mut self, message: Message) {
        let input = match message {
            Message::Input(input) => input,
            Message::Accepted(halves) => {
                self.connections += 1;
                let outbox =
                    network::to_member(*halves, self.connections, self.inbox.clone(), &mut self.carriers);
                self.members.insert(self.connections, outbox);
                return;
            }
            Message::Called(caller) => {
                return self.dispatcher.as_ref().map_or((), |dispatcher| dispatcher.accept(caller));
            }
            // It goes on trying, since the last run at that endpoint may be about to give way to its own.
            Message::Dialled(Err(error))
                if error.wrong_secret && self.store_client.is_none() && !self.has_doubted_secret =>
            {
                self.has_doubted_secret = true;
                let host = runyard_host::host_name();
                tracing::warn!("the agent on {host} cannot join, and keeps trying: {}", error.message);
                Input::Dialled(Err(error))
            }
            Message::Dialled(dialled) => Input::Dialled(dialled.map(|(route, halves)| {
                self.connections += 1;
                let outbox =
                    network::to_leader(*halves, self.connections, self.inbox.clone(), &mut self.carriers);
                self.leader = Some((self.connections, outbox));
                route
            })),
            Message::FromLeader(connection, order)
                if self.leader.as_ref().is_some_and(|leader| leader.0 == connection) =>
            {
                order.map_or_else(Input::LeaderClosed, Input::Order)
            }
            Message::StoreTrouble(error) => {
                return self.log_forwarder.queue(move |pipes| pipes.fallback_sink.warn(&error));
            }
            Message::Spawned(worker) => return self.sampler.watch(worker),
            Message::Sampled(usage) => {
                return self.log_forwarder.queue(move |pipes| pipes.fallback_sink.usage(&usage));
            }
            Message::ChildEnded => return self.workers.tend(&self.log_forwarder),
            Message::FromLeader(..) | Message::WatchdogDied => return,
        };
        if let Input::Closed(connection, _) = &input {
            self.members.remove(connection);
        }
        let now = self.clock.now();
        if std::mem::take(&mut self.clock.has_resumed) {
            self.gang.handle(now, Input::Resumed);
        }
        self.gang.handle(now, input);
    }

    /// Returns the exit status, when it is time to leave.
    fn act(&mut self) -> Option<u8> {
        while let Some(action) = self.gang.next_action() {
            match action {
                Action::Load => self.store_client.iter().for_each(|store_client| store_client.ask(None)),
                Action::Save(state) => {
                    self.store_client.iter().for_each(|store_client| store_client.ask(Some(state.clone())))
                }
                Action::Dial(targets) => {
                    let (secret, inbox) = (self.secret.clone(), self.inbox.clone());
                    tokio::spawn(async move {
                        inbox.post(Message::Dialled(network::dial(targets, secret).await))
                    });
                }
                // A connection that cannot take a message reports its own end.
                Action::Report(report) => {
                    _ = self.leader.as_ref().map(|(_, outbox)| outbox.send(report).is_ok())
                }
                Action::Order(connection, order) => {
                    drop(self.members.get(&connection).map(|outbox| outbox.send(order)))
                }
                Action::HangUp => self.leader = None,
                Action::Close(connection) => drop(self.members.remove(&connection)),
                Action::PickPort { request_id } => {
                    // The old port is held until the new one is picked, so the two differ.
                    let port = ports::reserve().map(|reservation| self.port.insert(reservation).port);
                    self.inbox.send(Input::Local(Report::Port { request_id, port }));
                }
                Action::Start(start) => self.workers.start(*start),
                Action::Stop { ranks, grace, checkpoint, is_finished } => {
                    self.workers.stop(&ranks, grace, checkpoint, is_finished, &self.log_forwarder)
                }
                Action::Pause(is_paused) => self.workers.pause(is_paused),
                Action::Probe { request_id } => {
                    self.inbox.send(Input::Local(Report::Activity { request_id, activity: self.activity() }))
                }
                Action::TakeStacks { request_id, native } => self.workers.take_stacks(request_id, native),
                Action::Dispatcher(DispatcherCommand::Begin { plan, launch, epoch }) => {
                    self.dispatcher =
                        Dispatcher::start(plan, launch, epoch, self.tasks_dir.clone(), self.inbox.clone())
                }
                Action::Dispatcher(command) => {
                    self.dispatcher.as_ref().map_or((), |dispatcher| dispatcher.send(command))
                }
                Action::Directory(directory, address) => {
                    self.bus.as_ref().map_or((), |bus| bus.update(*directory, address))
                }
                Action::Event(kind) => self.record(kind),
                Action::Exit { code, complaint } => {
                    if let Some(complaint) = complaint {
                        let message = format!("the agent on {} {complaint}", runyard_host::host_name());
                        tracing::warn!("{message}");
                        self.record(EventKind::warning(message));
                    }
                    return Some(code);
                }
            }
        }
        None
    }

    fn activity(&self) -> Activity {
        let output = self.log_forwarder.last_output().map(|time| time.elapsed());
        let heartbeat = self.workers.last_heartbeat().map(|time| time.elapsed().unwrap_or_default());
        let [output, heartbeat] = [output, heartbeat].map(|age| age.map(|age| self.clock.discount(age)));
        Activity { output, heartbeat }
    }

    fn record(&self, kind: EventKind) {
        // Stamped on the log forwarder's thread, so that it follows the output that led to it.
        self.log_forwarder.queue(move |pipes| pipes.fallback_sink.event(&kind.now()));
    }
}

fn may_restart(access: &Access) -> bool {
    let Access::Store { plan, .. } = access else { return true };
    let can_be_asked = matches!(plan.recovery.signal, job::Signal::Usr1 | job::Signal::Usr2);
    plan.restarts > 0 || plan.recovery.allocation_time.is_some() || can_be_asked
}

fn forward_signals(inbox: &Inbox, replacement: Replacement) -> io::Result<()> {
    let mut handlers: Vec<(SignalKind, fn() -> Message)> = vec![
        (SignalKind::child(), || Message::ChildEnded),
        // Slurm signals every process of a job or none, and this signal harms no worker.
        (SignalKind::from_raw(libc::SIGURG), || Message::Input(Input::Local(Report::Refresh))),
        (SignalKind::user_defined1(), || {
            Message::Input(Input::Local(Report::Signalled { signal: job::Signal::Usr1 }))
        }),
        (SignalKind::user_defined2(), || {
            Message::Input(Input::Local(Report::Signalled { signal: job::Signal::Usr2 }))
        }),
        (SignalKind::quit(), || Message::Input(Input::Cancel(Urgency::Immediate))),
    ];
    let hangup = (!processes::is_ignored(Signal::SIGHUP)).then(SignalKind::hangup);
    if replacement.requeues() {
        handlers.push((SignalKind::terminate(), || Message::Input(Input::Leave)));
    }
    let terminate = (!replacement.requeues()).then(SignalKind::terminate);
    for kind in [SignalKind::interrupt()].into_iter().chain(terminate).chain(hangup) {
        handlers.push((kind, || Message::Input(Input::Cancel(Urgency::Graceful))));
    }
    for (kind, message) in handlers {
        let (mut signals, inbox) = (signal(kind)?, inbox.clone());
        tokio::spawn(async move {
            while signals.recv().await.is_some() {
                inbox.post(message());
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
    inbox: Inbox,
) -> io::Result<()> {
    let watch = move || {
        let stdout = io::stdout();
        loop {
            let mut fds = [lifeline.as_fd(), stdout.as_fd()].map(|fd| PollFd::new(fd, PollFlags::empty()));
            let _ = poll(&mut fds[..if tethered { 2 } else { 1 }], PollTimeout::NONE);
            match fds.map(|fd| fd.any() == Some(true)) {
                [true, _] => return inbox.post(Message::WatchdogDied),
                [_, true] => {
                    tethered = false;
                    inbox.send(if replacement.requeues() {
                        Input::Leave
                    } else {
                        Input::Cancel(Urgency::Graceful)
                    });
                }
                _ => {}
            }
        }
    };
    std::thread::Builder::new().name("lifeline".into()).spawn(watch).map(drop)
}
