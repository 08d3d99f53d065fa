//! Takes an order to start through the setup lines, to a health check, a preload or workers' processes.

use std::collections::VecDeque;
use std::process::ExitStatus;
use std::rc::Rc;
use std::time::Instant;

use procfs::process::Stat;
use runyard_core::cause::Cause;
use runyard_core::runtime::HEARTBEAT_VARIABLE;
use runyard_core::stacks::Condition;
use runyard_core::streams::{Origin, Stream};
use runyard_gang::Input;
use runyard_host::gpus::Gpus;
use runyard_host::numa;
use runyard_proto::control::{Assignment, Report, Start, StartKind};

use crate::driver::{Inbox, Message};
use crate::hooks::fork_server::ForkServer;
use crate::hooks::health::Check;
use crate::hooks::setup::{Outcome, Setup};
use crate::output::log_forwarder::LogForwarder;
use crate::telemetry::{self, Watched};
use crate::worker::spawn::{ProcessSpec, Spawned, Spawner};

pub(crate) struct Prestart {
    pub spawner: Spawner,
    inbox: Inbox,
    setup: Setup,
    check: Option<Check>,
    preload: ForkServer,
    /// Started one at a time, so that heartbeats go on while a thousand workers start.
    queue: VecDeque<(Rc<ProcessSpec>, Assignment)>,
    /// The PATH of the last workers.
    pub search_path: Option<String>,
}

impl Prestart {
    pub fn new(spawner: Spawner, inbox: Inbox) -> Self {
        let (setup, check, preload, queue, search_path) = Default::default();
        Self { spawner, inbox, setup, check, preload, queue, search_path }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.check.as_ref().map(|check| check.deadline)
    }

    pub fn has_queue(&self) -> bool {
        !self.queue.is_empty() && !self.preload.is_loading()
    }

    /// What workers that have no process yet are waiting for.
    pub fn condition(&self) -> Condition {
        if self.preload.is_loading() { Condition::Preloading } else { Condition::InSetup }
    }

    pub fn admit(&mut self, start: Start) {
        self.setup.admit(start, &self.spawner.env);
        self.obey_admitted();
    }

    /// Carries out the orders that no longer wait for the setup lines.
    fn obey_admitted(&mut self) {
        while let Some((start, outcome)) = self.setup.next_admitted() {
            let (mut process_spec, is_set_up) = match outcome {
                Outcome::Done(changes) => (self.spawner.prepare(&start, changes), true),
                Outcome::Failed(cause) => (ProcessSpec::failing(cause.clone()), false),
            };
            let Some(first) = start.workers.first() else { continue };
            self.search_path = process_spec.search_path();
            if let StartKind::Check { request_id } = start.kind {
                // A setup line that has failed is better reported by the workers.
                let complaint = self.start_check(request_id, &process_spec, first).err();
                if let Some(complaint) = complaint.map(|complaint| is_set_up.then_some(complaint)) {
                    self.inbox.send(Input::Local(Report::Checked { request_id, complaint }));
                }
                continue;
            }
            self.preload.prepare(&start, &self.spawner, &process_spec, &self.inbox);
            if start.kind == StartKind::Work {
                if let Some((binding, ranks)) = start.numa_binding {
                    let gpus = Gpus::discover(|name| runyard_host::variable(&[process_spec.env()], name));
                    match numa::bind(binding, ranks.len(), &gpus) {
                        Ok(cpus) => process_spec.cpus.extend(ranks.zip(cpus)),
                        Err(reason) => {
                            let message = format!("a node's workers are not bound to CPUs, because {reason}");
                            self.inbox.send(Input::Local(Report::Notice { message }));
                        }
                    }
                }
                let process_spec = Rc::new(process_spec);
                self.queue
                    .extend(start.workers.into_iter().map(|assignment| (process_spec.clone(), assignment)));
            }
        }
    }

    fn start_check(
        &mut self,
        request_id: u64,
        process_spec: &ProcessSpec,
        lender: &Assignment,
    ) -> Result<(), String> {
        let mut command = self.spawner.command(process_spec, None).map_err(|cause| cause.message)?;
        command.envs(&lender.env);
        self.check = Some(Check::start(request_id, command).map_err(|error| error.to_string())?);
        Ok(())
    }

    /// Starts one worker, and returns its rank and its process's id.
    pub fn spawn_next(&mut self, log_forwarder: &LogForwarder) -> Option<(u32, Result<i32, Box<Cause>>)> {
        let (process_spec, mut assignment @ Assignment { rank, attempt, .. }) = self.queue.pop_front()?;
        let metrics = crate::hooks::metrics::connect(&mut assignment, self.spawner.scratch.as_deref());
        let variables = self.spawner.variables(&process_spec, &assignment);
        let cpus = process_spec.cpus.get(&rank).copied();
        let warm = self.preload.fork(&variables, cpus, &self.inbox);
        let spawned = warm.map_or_else(|| self.spawner.spawn(&process_spec, &variables, cpus), Ok);
        let connect = |Spawned { pid, output: [stdout, stderr] }| {
            log_forwarder.queue(move |pipes| {
                for (stream, end) in
                    [(Stream::Stdout, stdout), (Stream::Stderr, stderr), (Stream::Metrics, metrics)]
                {
                    end.into_iter().for_each(|end| pipes.add(Origin { attempt, rank, stream }, end));
                }
            });
            let heartbeat = self.spawner.scratch_file(rank, attempt, HEARTBEAT_VARIABLE);
            self.inbox.post(Message::Spawned(Watched { rank, attempt, pid, heartbeat }));
            pid
        };
        Some((rank, spawned.map(connect)))
    }

    /// These workers are not to start after all.
    pub fn withdraw(&mut self, ranks: &[u32], log_forwarder: &LogForwarder) {
        self.setup.withdraw(ranks, log_forwarder);
        self.queue.retain(|(_, queued)| !ranks.contains(&queued.rank));
    }

    /// Whether a child of the agent serves every attempt, and so is no worker's stray.
    pub fn owns(&self, child: &Stat) -> bool {
        self.setup.owns(child) || self.preload.owns(child) || telemetry::owns(child)
    }

    /// Call for each child that has ended and was no worker.
    pub fn on_exit(&mut self, pid: i32, status: ExitStatus, log_forwarder: &LogForwarder) {
        self.preload.on_exit(pid);
        if let Some(check) = self.check.take_if(|check| check.pid == pid) {
            self.inbox.send(Input::Local(check.finish(Some(status))));
        }
        if self.setup.on_exit(pid, status, log_forwarder) {
            self.obey_admitted();
        }
    }

    pub fn tend(&mut self, now: Instant) {
        if let Some(check) = self.check.take_if(|check| now >= check.deadline) {
            self.inbox.send(Input::Local(check.finish(None)));
        }
    }
}
