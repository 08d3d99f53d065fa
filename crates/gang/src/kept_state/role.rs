//! One role's kept state, from attempt to attempt.

use std::collections::BTreeSet;
use std::time::Duration;

use runyard_core::cause::{Cause, CauseKind};
use runyard_core::kept_state::Kept;
use runyard_proto::kept_state::{Begin, Commit, Lineage, Order, Pace, Report};

use super::commits::{Commits, Verdict};
use super::context::{Context, Lineup};
use super::restore::{self, Restore, Restored};
use super::write::Write;

const WRITE_EVERY: Duration = Duration::from_secs(300);
/// A version may be replaced, or a node lost, between the listing and the write.
const FLUSH_TRIES: u32 = 3;

#[derive(Debug)]
pub(super) struct RoleState {
    role: usize,
    attempt: Option<Attempt>,
    write: Option<Write>,
    /// The write under way is a flush, with that many more tries.
    retries: Option<u32>,
    wants_flush: bool,
    pub flush_error: Option<String>,
    last_write: Option<Duration>,
    shares: bool,
}

#[derive(Debug)]
struct Attempt {
    lineup: Lineup,
    attached: BTreeSet<u32>,
    /// Workers that wait to begin: each one's node, rank and attempt.
    waiting: Vec<(u32, u32, u32)>,
    phase: Phase,
}

#[derive(Debug)]
enum Phase {
    /// No worker has asked for its state.
    Idle,
    Restoring(Restore),
    /// The candidate of `restored` moves on to each whole version.
    Training {
        lineage: Lineage,
        restored: Restored,
        commits: Commits,
    },
}

impl RoleState {
    pub fn new(role: usize) -> Self {
        let (attempt, write, retries, wants_flush, flush_error, last_write) = Default::default();
        Self { role, attempt, write, retries, wants_flush, flush_error, last_write, shares: true }
    }

    pub fn on_lineup(&mut self, lineup: Lineup) {
        self.attempt =
            Some(Attempt { lineup, attached: BTreeSet::new(), waiting: Vec::new(), phase: Phase::Idle });
    }

    pub fn on_node_lost(&mut self, node: u32) {
        self.write.iter_mut().for_each(|write| write.request.on_node_lost(node));
        match self.attempt.take_if(|attempt| attempt.lineup.nodes().any(|it| it == node)) {
            None if let Some(Attempt { phase: Phase::Restoring(restore), .. }) = &mut self.attempt => {
                restore.request.on_node_lost(node)
            }
            _ => {}
        }
    }

    pub fn flush(&mut self) {
        self.wants_flush = true;
    }

    pub fn is_flushing(&self) -> bool {
        self.wants_flush || self.retries.is_some()
    }

    pub fn on_report(&mut self, cx: &mut Context<'_>, node: u32, report: Report) {
        self.write.iter_mut().for_each(|write| write.request.on_report(node, &report));
        let Some(attempt) = &mut self.attempt else { return };
        match (report, &mut attempt.phase) {
            (Report::Attached { rank, attempt: number }, phase) => {
                if cx.cache.progress().kept.as_ref().is_none_or(|kept| self.role < kept.role) {
                    cx.cache.progress_mut().kept =
                        Some(Kept { role: self.role, every: 1, ..Kept::default() });
                }
                if matches!(phase, Phase::Idle) {
                    *phase = Phase::Restoring(Restore::begin(cx, &attempt.lineup));
                }
                attempt.attached.insert(rank);
                attempt.waiting.push((node, rank, number));
                self.last_write.get_or_insert(cx.now.clock);
            }
            (Report::Committed(commit), _) => self.on_commit(cx, commit),
            (Report::Waiting, _) => {
                if let Some(rank) = (0..attempt.lineup.ranks()).find(|rank| !attempt.attached.contains(rank))
                {
                    cx.warn(format!(
                        "no state is kept while rank {rank} keeps none; every rank must run the same loop"
                    ));
                }
            }
            (report, Phase::Restoring(restore)) => restore.request.on_report(node, &report),
            _ => {}
        }
    }

    fn on_commit(&mut self, cx: &mut Context<'_>, commit: Commit) {
        let Some(Attempt { lineup, phase: Phase::Training { lineage, restored, commits }, .. }) =
            &mut self.attempt
        else {
            return;
        };
        if commit.version.lineage != *lineage || commit.rank >= lineup.ranks() {
            return;
        }
        match commits.add(commit, lineup) {
            None => {}
            Some(Verdict::Wanted(version, pace)) => {
                self.shares = pace.shares;
                cx.order_all(self.role, &Order::Wanted { version, pace });
            }
            Some(Verdict::Whole { candidate, is_last }) => {
                let pace @ Pace { every, step_seconds, .. } = commits.pace;
                cx.order_all(self.role, &Order::Whole { version: candidate.version.clone(), pace });
                if let Some(kept) = cx.kept(self.role) {
                    let is_first = kept.step.replace(candidate.step).is_none();
                    (kept.every, kept.step_seconds, kept.cost) = (every, step_seconds, commits.cost());
                    if is_first {
                        cx.cache.write_now(cx.now);
                    }
                }
                let interval = cx.plan.recovery.write_every.map_or(WRITE_EVERY, |time| time.0);
                let is_due = self.last_write.is_none_or(|time| cx.now.clock >= time.saturating_add(interval));
                // It follows the order above, so no node has let go of the version.
                if (is_due || is_last) && self.write.is_none() {
                    self.write = Some(Write::of(cx, self.role, candidate.clone()));
                } else {
                    self.wants_flush |= is_last;
                }
                restored.candidate = Some(candidate);
            }
        }
    }

    pub fn advance(&mut self, cx: &mut Context<'_>) {
        self.advance_restore(cx);
        self.begin_workers(cx);
        while self.advance_write(cx) {}
    }

    fn advance_restore(&mut self, cx: &mut Context<'_>) {
        let Some(Attempt { lineup, phase, .. }) = &mut self.attempt else { return };
        let Phase::Restoring(restore) = phase else { return };
        match restore.advance(cx, lineup) {
            None => {}
            Some(Err(message)) => {
                (cx.failure, self.attempt) = (Some(Cause::new(CauseKind::Start, message)), None);
            }
            Some(Ok(restored)) => {
                let lineage = (cx.cache.state().epoch, cx.next_id());
                let version = restored.candidate.as_ref().map(|it| it.version.clone());
                cx.order_all(self.role, &Order::Chosen { lineage, version });
                let mut pace = Pace { every: 1, shares: self.shares, step_seconds: None };
                if let Some(kept) = cx.kept(self.role) {
                    kept.step = restored.candidate.as_ref().map(|it| it.step);
                    (kept.reached, kept.written_step) = (0, restored.written_step);
                    (pace.every, pace.step_seconds) = (kept.every.max(1), kept.step_seconds);
                }
                let commits = Commits::new(cx.plan.recovery.keep_every, pace);
                *phase = Phase::Training { lineage, restored, commits };
            }
        }
    }

    fn begin_workers(&mut self, cx: &mut Context<'_>) {
        let Some(Attempt { lineup, waiting, phase: Phase::Training { lineage, restored, commits }, .. }) =
            &mut self.attempt
        else {
            return;
        };
        for (node, rank, attempt) in waiting.drain(..) {
            let Some((_, ranks)) =
                lineup.places.iter().find(|(it, ranks)| *it == node && ranks.contains(&rank))
            else {
                continue;
            };
            let parts = |it| restore::parts_for(it, lineup, node, rank);
            let begin = Begin {
                rank,
                attempt,
                ranks: lineup.ranks(),
                piece: rank - ranks.start,
                pieces: ranks.len() as u32,
                lineage: *lineage,
                restore: restored.candidate.as_ref().map(|it| (it.version.clone(), parts(it))),
                mirror: restored.mirrors.get(&node).copied(),
                pace: commits.pace,
                is_strict: cx.plan.recovery.keep_every == Some(1),
                restarts_unasked: cx.plan.recovery.may_restart_unasked,
            };
            cx.order(node, Order::Begin(Box::new(begin)));
        }
    }

    /// Returns whether a write has ended, so that another may begin.
    fn advance_write(&mut self, cx: &mut Context<'_>) -> bool {
        if self.write.is_none() && self.is_flushing() {
            if std::mem::take(&mut self.wants_flush) {
                (self.retries, self.flush_error) = (Some(FLUSH_TRIES - 1), None);
            }
            self.write = Some(Write::newest(cx, self.role));
        }
        let Some(result) = self.write.as_mut().and_then(|write| write.advance(cx)) else { return false };
        (self.write, self.last_write) = (None, Some(cx.now.clock));
        match (result, self.retries.take()) {
            (Ok(None), _) => {}
            (Ok(Some(copy)), _) if copy.is_finite() => {
                cx.kept(self.role).into_iter().for_each(|kept| kept.written_step = Some(copy.step));
                cx.cache.write_now(cx.now);
            }
            (Ok(Some(copy)), _) => {
                cx.kept(self.role)
                    .into_iter()
                    .for_each(|kept| _ = kept.written_step.get_or_insert(copy.step));
                cx.warn("the kept state has NaN in its weights, so a resume goes on from the last copy without, if there is one".to_owned());
            }
            (Err(_), Some(retries @ 1..)) => self.retries = Some(retries - 1),
            (Err(error), retries) => {
                let message = format!("the kept state could not be written to the output folder: {error}");
                self.flush_error = retries.map(|_| message.clone());
                cx.warn(message);
            }
        }
        if let Some(Attempt { phase: Phase::Training { commits, .. }, .. }) = &self.attempt
            && commits.has_lone_end()
            && cx.cache.progress().outcome == Some(runyard_core::state::Outcome::Succeeded)
        {
            cx.warn(
                "the ranks left their loops at different places, so the kept state is not that of the end"
                    .to_owned(),
            );
        }
        true
    }
}
