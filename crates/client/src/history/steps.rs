//! Which of each attempt's steps were kept, and which were done again.

use itertools::Itertools;
use runyard_core::event::EventKind;
use runyard_core::steps::{Mark, Source};
use serde::Serialize;

use super::attempt::Attempt;
use super::clock::HistoryClock;
use super::phases::Phase;

#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct AttemptSteps {
    /// The step that it went on from, where that is proven, and its last.
    pub from: Option<u64>,
    pub to: u64,
    /// When its first step began, when the last that was kept ended, and when its last did.
    pub began: f64,
    pub kept_until: f64,
    pub ended: f64,
    /// The start of each, and its end unless the attempt ended in it.
    #[serde(skip)]
    pub(super) stalls: Vec<(f64, Option<f64>)>,
    /// It went unheard for a while before it was stopped.
    #[serde(skip)]
    pub(super) may_have_more: bool,
}

/// The marks of one attempt, in order.
struct Trace<'a> {
    attempt: usize,
    marks: Vec<&'a Mark>,
    /// When each was written.
    times: Vec<f64>,
    stalls: Vec<(f64, Option<f64>)>,
}

/// The shortest time in which workers were held that is taken out of the productive time.
const SHORTEST_HOLD: f64 = 0.1;
/// Longer than the usual wait for a mark.
const LONGEST_UNHEARD: f64 = 4.0;

impl Trace<'_> {
    fn last(&self) -> &Mark {
        self.marks[self.marks.len() - 1]
    }

    /// The workers' hold that the mark at `place` tells of. An agent that was suspended cannot know whether they were
    /// too, so the time that their steps account for is taken off.
    fn hold(&self, clock: &HistoryClock<'_>, place: usize) -> Option<(f64, Option<f64>)> {
        let (earlier, now) = (self.marks[place - 1], self.times[place]);
        let held = Some(self.marks[place].held - earlier.held).filter(|held| *held >= SHORTEST_HOLD)?;
        let idle = Source::ALL.into_iter().find_map(|source| {
            let before = earlier.series(source)?;
            let mut later = self.marks[place..].iter().filter_map(|mark| mark.series(source));
            let after = later.find(|it| clock.seconds(it.at) >= now).or(self.last().series(source))?;
            let worked = after.step.checked_sub(before.step)? as f64 * before.seconds?;
            Some(clock.seconds(after.at).max(now) - clock.seconds(before.at) - worked)
        });
        // The pace is known only roughly.
        let idle = idle.unwrap_or(held).min(held);
        (idle > held / 10.0).then_some((now - idle, Some(now)))
    }

    /// When `step` ended, judging by the marks around it.
    fn time_of(&self, clock: &HistoryClock<'_>, source: Source, step: u64) -> Option<f64> {
        let last = self.last().series(source)?;
        let mut before = (last.from?, clock.seconds(last.began));
        for series in self.marks.iter().filter_map(|mark| mark.series(source)) {
            let after = (series.step, clock.seconds(series.at));
            if step <= before.0 {
                break;
            } else if step < after.0 {
                return Some(
                    before.1 + (after.1 - before.1) * (step - before.0) as f64 / (after.0 - before.0) as f64,
                );
            }
            before = after;
        }
        Some(before.1)
    }
}

/// Gives the attempts their steps. Returns how many were done again, or None if there were no steps or it is not known.
pub(super) fn account(clock: &HistoryClock<'_>, attempts: &mut [Attempt]) -> Option<u64> {
    let traces = traces(clock, attempts);
    let roles =
        traces.iter().map(|trace| attempts[trace.attempt].role.clone()).sorted().dedup().collect_vec();
    if roles.is_empty() {
        return None;
    }
    for attempt in attempts.iter_mut() {
        attempt.without_steps = if roles.contains(&attempt.role) { Phase::Starting } else { Phase::Other };
    }
    let of_each = roles.iter().map(|role| {
        let own = Vec::from_iter(traces.iter().filter(|trace| attempts[trace.attempt].role == *role));
        account_for_role(clock, &own, attempts)
    });
    Vec::from_iter(of_each).into_iter().sum()
}

fn account_for_role(
    clock: &HistoryClock<'_>,
    traces: &[&Trace<'_>],
    attempts: &mut [Attempt],
) -> Option<u64> {
    let is_proven = |source: &Source| {
        traces[0].last().series(*source).is_some()
            && traces.windows(2).all(|pair| pair[1].last().follows(pair[0].last(), *source).is_some())
    };
    let source = Source::ALL.into_iter().find(is_proven);
    // The lowest step that any later attempt went on from.
    let (mut kept, mut redone) = (u64::MAX, 0);
    for trace in traces.iter().rev() {
        let Some(series) = source.map_or(trace.last().best(), |source| trace.last().series(source)) else {
            continue;
        };
        // Reports may be an epoch apart, and the probe has seen the steps around them.
        let counted = trace.last().counted.unwrap_or(*series);
        let (began, ended) = (clock.seconds(counted.began), clock.seconds(counted.at));
        let mut kept_until = ended;
        if let Some(source) = source.filter(|_| kept <= series.step) {
            kept_until = trace.time_of(clock, source, kept).unwrap_or(began).clamp(began.min(ended), ended);
            kept_until = if kept <= series.from.unwrap_or(0) { began } else { kept_until };
            redone += match counted.seconds.filter(|_| counted != *series) {
                Some(seconds) => ((ended - kept_until) / seconds).round() as u64,
                None => series.step.saturating_sub(kept.max(series.from.unwrap_or(0))),
            };
        }
        let attempt = &mut attempts[trace.attempt];
        let stopped = attempt.stopped.filter(|_| attempt.unheard.contains(&trace.last().rank));
        // That a later attempt went on from a step proves that this one made it.
        if let Some((stopped, seconds)) = stopped.zip(series.seconds)
            && source.is_some()
            && (series.step + 1..u64::MAX).contains(&kept)
        {
            let reached = clock.seconds(series.at) + (kept - series.step) as f64 * seconds;
            kept_until = reached.min(stopped).max(ended);
        }
        let may_have_more =
            stopped.is_some_and(|it| it - trace.times[trace.times.len() - 1] > LONGEST_UNHEARD);
        kept = kept.min(series.from.unwrap_or(u64::MAX));
        let holds = (1..trace.marks.len()).filter_map(|place| trace.hold(clock, place));
        let (stalls, ended) = (holds.chain(trace.stalls.clone()).collect(), ended.max(kept_until));
        attempt.steps = Some(AttemptSteps {
            from: series.from,
            to: series.step,
            began,
            kept_until,
            ended,
            stalls,
            may_have_more,
        });
    }
    source.map(|_| redone)
}

fn traces<'a>(clock: &HistoryClock<'a>, attempts: &[Attempt]) -> Vec<Trace<'a>> {
    let mut traces: Vec<Trace<'_>> = Vec::new();
    let is_over =
        |attempt: usize, time| attempts[attempt].stopped.is_some_and(|end| end < clock.seconds(time));
    for event in clock.0.iter().flat_map(|launch| &launch.events) {
        match (&event.kind, traces.last_mut()) {
            (EventKind::Steps { mark, .. }, last) => {
                let is_its = |it: &Attempt| it.number == mark.attempt && it.ranks.contains(&mark.rank);
                let Some(attempt) = attempts.iter().rposition(is_its) else { continue };
                let now = clock.seconds(event.time);
                match last.filter(|last| last.attempt == attempt) {
                    Some(last) => {
                        last.marks.push(mark);
                        last.times.push(now);
                    }
                    None => traces.push(Trace {
                        attempt,
                        marks: vec![mark],
                        times: vec![now],
                        stalls: Vec::new(),
                    }),
                }
            }
            // One before an attempt's first step is part of its start.
            (EventKind::Stalled { stall, .. }, Some(last)) if !is_over(last.attempt, stall.since) => {
                last.stalls.push((clock.seconds(stall.since), None))
            }
            (EventKind::Recovered, Some(last)) if !is_over(last.attempt, event.time) => last
                .stalls
                .last_mut()
                .into_iter()
                .for_each(|stall| _ = stall.1.get_or_insert(clock.seconds(event.time))),
            _ => {}
        }
    }
    traces
}
