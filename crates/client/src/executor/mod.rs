//! The broker behind a Python `Executor`: it stands between that caller and whichever agent leads its run.

mod caller;
mod caller_message;
mod leader;

use std::collections::{HashMap, HashSet};
use std::io;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use runyard_backend::Urgency;
use runyard_core::log_failure;
use runyard_tasks::TaskSpec;
use runyard_tasks::calls::{
    CallFailure, CallerRequest, FileName, Key, Lineage, LineageEffect, NewCall, Reply, Value,
};
use runyard_wire::objects::FetchError;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use self::caller::Outbox;
pub use self::caller::refuse;
use self::caller_message::CallerMessage;
use self::leader::{Connection, Transfer};
use crate::Run;
use crate::dial::RunAccess;

/// Events that are taken in before anything is sent.
const ROUND: usize = 256;
/// How long a run whose caller has finished may take to be reached, so that it ends as succeeded and not as cancelled.
const LAST_CALL: Duration = Duration::from_secs(2);

enum BrokerEvent {
    Caller(Vec<CallerMessage>),
    CallerGone,
    Connected(Connection),
    Replies(Vec<Reply>),
    Uploaded(FileName, Result<(), String>),
    Downloaded(FileName, Result<(), FetchError>),
    /// With its size, if it has come.
    Saved(FileName, Option<u64>),
    Disconnected,
    /// The run has ended, or cannot be reached, for this reason.
    Broken(String),
}

type Events = mpsc::UnboundedSender<BrokerEvent>;

/// Serves a caller on a thread of its own. Whoever has this must follow the run, which keeps its record up to date.
pub struct Broker {
    events: Events,
    thread: std::thread::JoinHandle<io::Result<()>>,
}

impl Broker {
    /// `folder` is the caller's, for the files of large values.
    pub fn start(run: &Run, socket: UnixStream, folder: PathBuf) -> io::Result<Self> {
        let ((events, inbox), run) = (mpsc::unbounded_channel(), run.share());
        let (runtime, own) =
            (tokio::runtime::Builder::new_current_thread().enable_all().build()?, events.clone());
        let thread = std::thread::Builder::new().name("broker".into()).spawn(move || {
            let served = runtime.block_on(serve(run, socket, folder, own, inbox));
            // A tunnel may still be opening.
            runtime.shutdown_background();
            served
        })?;
        Ok(Self { events, thread })
    }

    /// The run has ended. Calls that have not are failed with this explanation.
    pub fn stop(self, explanation: String) -> io::Result<()> {
        let _ = self.events.send(BrokerEvent::Broken(explanation));
        self.thread.join().map_err(|_| io::Error::other("the broker has failed"))?
    }
}

struct BrokerState {
    lineage: Lineage,
    folder: PathBuf,
    specs: HashMap<Key, TaskSpec>,
    outbox: Outbox,
    leader: Option<Connection>,
    /// Keys whose values the caller waits for, and those that it has files of.
    fetching: HashSet<Key>,
    fetched: HashSet<Key>,
    /// When the caller, which has finished, stops waiting for a leader to tell.
    finished: Option<Instant>,
    has_told_finish: bool,
}

async fn serve(
    mut run: Run,
    socket: UnixStream,
    folder: PathBuf,
    events: Events,
    mut inbox: mpsc::UnboundedReceiver<BrokerEvent>,
) -> io::Result<()> {
    let (outbox, writer) = caller::connect(socket, run.id(), events.clone())?;
    let target =
        RunAccess { backend: run.backend().map_err(io::Error::other)?, launched: run.view.launched.clone() };
    tokio::spawn(leader::keep_connected(target, events));
    let (lineage, specs, leader, fetching, fetched, finished, has_told_finish) = Default::default();
    let mut state =
        BrokerState { lineage, folder, specs, outbox, leader, fetching, fetched, finished, has_told_finish };
    let (mut round, mut is_cancelled) = (Vec::new(), false);
    let explanation = 'serving: loop {
        let last_call =
            state.finished.filter(|_| state.leader.is_none() && !state.has_told_finish && !is_cancelled);
        let mut must_cancel = tokio::select! {
            _ = inbox.recv_many(&mut round, ROUND) => false,
            () = async { sleep_until(last_call.unwrap_or_else(Instant::now)).await }, if last_call.is_some() => true,
        };
        for event in round.drain(..) {
            match event {
                BrokerEvent::Broken(explanation) => break 'serving explanation,
                BrokerEvent::CallerGone if state.finished.is_none() => {
                    // It may have been killed, and so could not.
                    log_failure!(fs_err::remove_dir_all(&state.folder), "the caller's values are left");
                    must_cancel = true;
                }
                event => state.receive(event),
            }
        }
        if must_cancel && !std::mem::replace(&mut is_cancelled, true) {
            cancel(&mut run);
        }
        state.act();
    };
    state.act();
    state.outbox.broken(&explanation);
    drop(state);
    let _ = writer.await;
    if !is_cancelled && run.record().state().is_ok_and(|state| state.ended.is_none()) {
        cancel(&mut run);
    }
    Ok(())
}

/// Off the runtime's thread, since a backend may have a runtime of its own.
fn cancel(run: &mut Run) {
    std::thread::scope(|scope| {
        scope.spawn(|| {
            if let Err(error) = run.cancel(Urgency::Immediate) {
                run.client.reporter.warn(&format!("cannot cancel {}: {error}", run.id()));
            }
        });
    });
}

impl BrokerState {
    fn receive(&mut self, event: BrokerEvent) {
        match event {
            BrokerEvent::Caller(batch) => batch.into_iter().for_each(|message| self.hear(message)),
            BrokerEvent::Connected(leader) => {
                (self.leader, self.has_told_finish) = (Some(leader), false);
                self.lineage.connected();
                self.fetching.iter().for_each(|key| self.lineage.fetch(*key));
            }
            BrokerEvent::Disconnected => {
                self.leader = None;
                self.lineage.disconnected();
            }
            BrokerEvent::Replies(replies) => replies.into_iter().for_each(|reply| match reply {
                Reply::Slots(slots) => self.outbox.slots(slots),
                reply => self.lineage.reply(reply),
            }),
            BrokerEvent::Uploaded(file, kept) => {
                let at = self.leader.as_ref().map(|leader| kept.map(|()| leader.address));
                at.into_iter().for_each(|at| self.lineage.uploaded(file, at));
            }
            BrokerEvent::Downloaded(file @ FileName { key, .. }, result) if self.fetching.contains(&key) => {
                match result {
                    Ok(()) => {
                        self.fetching.remove(&key);
                        self.fetched.insert(key);
                        self.outbox.downloaded(key);
                    }
                    Err(FetchError::Lost(reason)) => {
                        self.lineage.lose(file, &reason);
                        self.lineage.fetch(key);
                    }
                    Err(FetchError::Unwritable(reason)) => self.located(key, Err(CallFailure::Other(reason))),
                }
            }
            BrokerEvent::Saved(file, size) => self.lineage.saved(file, size),
            BrokerEvent::Downloaded(..) | BrokerEvent::CallerGone | BrokerEvent::Broken(_) => {}
        }
    }

    fn hear(&mut self, message: CallerMessage) {
        match message {
            CallerMessage::Put(key, Some(bytes)) => self.lineage.put(key, bytes),
            CallerMessage::Put(key, None) => {
                self.lineage.put_file(key, self.outgoing(key).metadata().map_or(0, |file| file.len()))
            }
            CallerMessage::Call { key, spec, name, inputs, arguments } => {
                let spec = self.specs.get(&spec).copied().unwrap_or_default();
                self.lineage.call(key, NewCall { name, spec, inputs, arguments: Arc::new(arguments) });
            }
            CallerMessage::Release(keys) => keys.into_iter().for_each(|key| {
                self.fetching.remove(&key);
                if self.fetched.remove(&key) {
                    let _ = std::fs::remove_file(self.incoming(key));
                }
                self.lineage.release(key);
            }),
            CallerMessage::Cancel(key) => self.lineage.cancel(key),
            CallerMessage::Fetch(key) if self.fetched.contains(&key) => self.outbox.downloaded(key),
            CallerMessage::Fetch(key) if self.fetching.insert(key) => self.lineage.fetch(key),
            CallerMessage::Fetch(_) => {}
            CallerMessage::Spec(key, spec) => {
                self.outbox.spec_read(key, spec.as_ref().err());
                self.specs.extend(spec.map(|spec| (key, spec)));
            }
            CallerMessage::Finish => self.finished = Some(Instant::now() + LAST_CALL),
        }
    }

    fn act(&mut self) {
        let mut requests = self.lineage.take_requests();
        while let Some(effect) = self.lineage.next_effect() {
            match effect {
                LineageEffect::Ended(key, result) => self.outbox.ended(key, &result),
                LineageEffect::Uncancelled(key) => self.outbox.uncancelled(key),
                LineageEffect::Located(key, result) => self.located(key, result),
                LineageEffect::Upload(file) => self.send_on(Transfer::Upload(file, self.outgoing(file.key))),
                LineageEffect::Save(file, holder) => {
                    self.send_on(Transfer::Save(file, holder, self.outgoing(file.key)))
                }
                LineageEffect::Discard(file, holder) => self.send_on(Transfer::Discard(file, holder)),
                LineageEffect::Forget(key) => drop(std::fs::remove_file(self.outgoing(key))),
            }
        }
        if let Some(leader) = &self.leader {
            if self.finished.is_some() && !std::mem::replace(&mut self.has_told_finish, true) {
                requests.push(CallerRequest::Finish);
            }
            leader.request(requests);
        }
        self.outbox.flush();
    }

    fn located(&mut self, key: Key, result: Result<Value, CallFailure>) {
        match result {
            Ok(Value::Large(file, holder)) => {
                self.send_on(Transfer::Download(file, holder, self.incoming(key)))
            }
            _ if self.fetching.remove(&key) => self.outbox.fetched(key, &result),
            _ => {}
        }
    }

    /// Without a leader, what matters is asked for again when there is one.
    fn send_on(&self, transfer: Transfer) {
        self.leader.iter().for_each(|leader| leader.send_on(transfer.clone()));
    }

    fn outgoing(&self, key: Key) -> PathBuf {
        self.folder.join(key.to_string())
    }

    fn incoming(&self, key: Key) -> PathBuf {
        self.folder.join(format!("{key}.value"))
    }
}
