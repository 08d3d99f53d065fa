//! Answers one worker. `python/runyard/state/_agent.py` has its side.

use std::io::{self, BufRead, BufReader, IoSlice};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::PoisonError;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use runyard_core::sync::lock;
use runyard_proto::control::AgentMessage;
use runyard_proto::kept_state::{Begin, Commit, Label, Part, Position, Report, Timings, Version};
use serde::Deserialize;
use serde_json::{Value, json};

use super::transfer::Peer;
use super::{Held, Holdings, Service};

/// For the other ranks to keep the last step. After that, the worker goes on without keeping this one.
const PEERS_WAIT: Duration = Duration::from_secs(2);
const STRICT_WAIT: Duration = Duration::from_secs(30);
/// A mirror that has just been lost is no news.
const MIRROR_FAILURES: u32 = 5;

#[derive(Deserialize)]
#[serde(tag = "ask", rename_all = "kebab-case")]
enum Ask {
    Attach {
        rank: u32,
        attempt: u32,
    },
    /// One of those to restore from.
    Part {
        index: usize,
    },
    /// For slots of these sizes: the rank's own part, and its piece of the shared tensors.
    Open {
        position: Position,
        step: u64,
        sizes: Vec<u64>,
        headroom: u64,
        is_last: bool,
    },
    /// The slots are filled. It is answered only if it `waits`.
    Commit {
        digest: Option<u32>,
        timings: Timings,
        is_last: bool,
        if_succeeds: bool,
        waits: bool,
    },
    /// For the run's events, or with `is_warning` for its state.
    Say {
        message: String,
        is_warning: bool,
    },
}

struct Session<'a> {
    service: &'a Service,
    /// Among all of the run's.
    rank: u32,
    begin: Begin,
    restore: Vec<Held>,
    open: Vec<Held>,
    /// The last version that was committed, and whether the worker has waited for it in vain.
    pending: Option<(Version, bool)>,
    mirror: Option<Peer>,
    mirror_failures: u32,
}

type Answer = (Value, Vec<RawFd>);

pub(super) fn serve(service: &Service, stream: UnixStream) -> io::Result<()> {
    stream.set_nonblocking(false)?;
    let mut session: Option<Session> = None;
    for line in BufReader::new(&stream).lines() {
        let answer = match (serde_json::from_str(&line?)?, &mut session) {
            (Ask::Attach { rank, attempt }, _) => {
                Session::attach(service, rank, attempt).map(|new| Some(session.insert(new).greeting()))
            }
            (ask, Some(session)) => session.answer(ask),
            (_, None) => return Ok(()),
        };
        let answer = answer.unwrap_or_else(|error| Some((json!({"error": error.to_string()}), Vec::new())));
        if let Some((value, files)) = answer {
            let (text, rights) = (value.to_string(), [ControlMessage::ScmRights(&files)]);
            let rights = &rights[..usize::from(!files.is_empty())];
            sendmsg::<()>(
                stream.as_raw_fd(),
                &[IoSlice::new(text.as_bytes())],
                rights,
                MsgFlags::MSG_NOSIGNAL,
                None,
            )?;
        }
    }
    Ok(())
}

impl<'a> Session<'a> {
    fn attach(service: &'a Service, rank: u32, attempt: u32) -> io::Result<Self> {
        let (mut holdings, mut has_asked) = (lock(&service.holdings), false);
        let (begin, restore) = loop {
            let worker = holdings.workers.get_mut(&rank).filter(|worker| worker.attempt == attempt);
            let worker =
                worker.ok_or_else(|| io::Error::other("this process belongs to no running worker"))?;
            if !std::mem::replace(&mut has_asked, true) {
                if std::mem::replace(&mut worker.has_attached, true) {
                    return Err(io::Error::other(
                        "this worker keeps a state already, and can keep only one; call runyard.keep once with all the \
                         objects and use its loops in turn, and let runyard start each process, with -j or with roles",
                    ));
                }
                service.report(Report::Attached { rank: rank - worker.first_rank, attempt });
            }
            if let Some((begin, parts)) = worker.begin.take() {
                break (begin, parts?);
            }
            holdings = service.changed.wait(holdings).unwrap_or_else(PoisonError::into_inner);
        };
        let (open, pending, mirror, mirror_failures) = Default::default();
        Ok(Self { service, rank, begin, restore, open, pending, mirror, mirror_failures })
    }

    fn greeting(&self) -> Answer {
        let Begin { rank, ranks, piece, pieces, pace, is_strict, .. } = &self.begin;
        let greeting = json!({
            "rank": rank, "ranks": ranks, "piece": piece, "pieces": pieces, "pace": pace, "is_strict": is_strict,
            "parts": self.restore.len(),
        });
        (greeting, Vec::new())
    }

    fn answer(&mut self, ask: Ask) -> io::Result<Option<Answer>> {
        match ask {
            Ask::Part { index } => {
                let Held { slot, bytes, .. } = self.restore.get(index).ok_or(io::ErrorKind::InvalidInput)?;
                Ok(Some((json!({"offset": slot.offset, "bytes": bytes}), vec![slot.file.as_raw_fd()])))
            }
            Ask::Open { position, step, sizes, headroom, is_last } => {
                self.service.headroom.fetch_max(headroom * u64::from(self.begin.pieces), Ordering::Relaxed);
                self.open(Version { position, lineage: self.begin.lineage }, step, &sizes, is_last).map(Some)
            }
            Ask::Commit { digest, timings, is_last, if_succeeds, waits } => {
                self.commit(digest, timings, is_last, if_succeeds).unwrap_or_else(|error| self.warn(&error));
                Ok(waits.then(|| (json!({}), Vec::new())))
            }
            Ask::Say { message, is_warning } => {
                let message = if is_warning {
                    AgentMessage::Warning { message }
                } else {
                    AgentMessage::Note { message }
                };
                self.service.to_leader.send(message);
                Ok(None)
            }
            Ask::Attach { .. } => Ok(None),
        }
    }

    fn warn(&self, error: &io::Error) {
        self.service
            .to_leader
            .send(AgentMessage::Warning { message: format!("a step could not be kept: {error}") });
    }

    fn open(&mut self, version: Version, step: u64, sizes: &[u64], is_last: bool) -> io::Result<Answer> {
        (self.restore, self.open) = (Vec::new(), Vec::new());
        let is_undecided = |holdings: &mut Holdings| {
            self.pending.as_ref().is_some_and(|(pending, _)| !holdings.verdicts.has_decided(pending))
        };
        let wait = match self.pending {
            Some((_, true)) => Duration::ZERO,
            _ if self.begin.is_strict => STRICT_WAIT,
            _ => PEERS_WAIT,
        };
        let waited =
            self.service.changed.wait_timeout_while(lock(&self.service.holdings), wait, is_undecided);
        let (mut holdings, timeout) = waited.unwrap_or_else(PoisonError::into_inner);
        holdings.workers.entry(self.rank).and_modify(|worker| worker.if_succeeds = None);
        let (pace, wanted) =
            (holdings.pace.unwrap_or(self.begin.pace), holdings.verdicts.wanted_after(&version).cloned());
        drop(holdings);
        if let Some((_, has_waited)) = self.pending.as_mut().filter(|_| timeout.timed_out())
            && std::mem::replace(has_waited, true)
        {
            self.service.report(Report::Waiting);
        }
        if !is_last && (timeout.timed_out() || wanted.is_some()) {
            return Ok((json!({"pace": pace, "wanted": wanted}), Vec::new()));
        }

        let (began, Begin { rank, ranks, piece, pieces, .. }) = (Instant::now(), &self.begin);
        let parts = [Part::Rank(*rank), Part::Shared { piece: *piece, of: *pieces }].into_iter().zip(sizes);
        let take = |(part, &bytes)| {
            let label = Label { version: version.clone(), part, step, ranks: *ranks, digest: None };
            Ok(Held { label, bytes, slot: self.service.take_slot(part, version.lineage, bytes)? })
        };
        match parts.map(take).collect() {
            Ok(open) => self.open = open,
            Err(error) if is_last => return Err(error),
            Err(error) => {
                self.warn(&error);
                return Ok((json!({"pace": pace}), Vec::new()));
            }
        }
        let slots = self.open.iter().map(|Held { slot, .. }| json!([slot.id, slot.offset, slot.capacity()]));
        let answer =
            json!({"pace": pace, "slots": Vec::from_iter(slots), "setup": began.elapsed().as_secs_f64()});
        Ok((answer, self.open.iter().map(|held| held.slot.file.as_raw_fd()).collect()))
    }

    fn commit(
        &mut self,
        digest: Option<u32>,
        timings: Timings,
        is_last: bool,
        if_succeeds: bool,
    ) -> io::Result<()> {
        let mut parts = std::mem::take(&mut self.open);
        parts.iter_mut().for_each(|held| held.label.digest = digest);
        let own = parts.first().cloned().ok_or(io::ErrorKind::InvalidInput)?;
        let Label { version, step, .. } = own.label.clone();
        let mut commit = Commit { rank: self.begin.rank, version, step, digest, timings, is_last };
        if if_succeeds {
            lock(&self.service.holdings)
                .workers
                .entry(self.rank)
                .and_modify(|it| it.if_succeeds = Some((commit, parts)));
            return Ok(());
        }
        parts.into_iter().try_for_each(|held| self.service.mark(held))?;
        let began = Instant::now();
        self.send_to_mirror(own);
        commit.timings.delay += began.elapsed().as_secs_f64();
        self.pending = Some((commit.version.clone(), false));
        self.service.report(Report::Committed(commit));
        Ok(())
    }

    /// Without the mirror, a version still outlives any worker.
    fn send_to_mirror(&mut self, own: Held) {
        let Some(address) = self.begin.mirror else { return };
        let peer = self.mirror.take().map_or_else(|| Peer::connect(self.service, address), Ok);
        match peer.and_then(|mut peer| peer.put(&own).map(|()| peer)) {
            Ok(peer) => (self.mirror, self.mirror_failures) = (Some(peer), 0),
            Err(error) => {
                tracing::debug!(%error, %address, "cannot mirror kept state");
                self.mirror_failures += 1;
                if self.mirror_failures == MIRROR_FAILURES {
                    self.begin.mirror = None;
                    let message = format!(
                        "kept state cannot be copied to another node, so a lost node costs the steps since the last copy in the output folder: {error}"
                    );
                    self.service.to_leader.send(AgentMessage::Warning { message });
                }
            }
        }
    }
}
