//! Holds back the end of a task, which may be its answer to a stop that has yet to reach the runner.

use std::collections::BTreeMap;
use std::time::Duration;

use runyard_gang::timing::SIGNAL_RACE;
use runyard_tasks::protocol::Ended;
use tokio::time::Instant;

/// An end waits for at most a tenth of its task's time, so that short tasks stay quick.
const SHARE: u32 = 10;
/// A timer cannot wait for less.
const SHORTEST: Duration = Duration::from_millis(1);

pub(super) struct ExitDebounce {
    longest: Duration,
    /// By when each is due, and then in the order that they came.
    held: BTreeMap<(Instant, u64), Ended>,
    count: u64,
}

impl ExitDebounce {
    /// Nothing waits unless the backend signals tasks itself.
    pub fn new(are_signalled: bool) -> Self {
        Self {
            longest: if are_signalled { SIGNAL_RACE } else { Duration::ZERO },
            held: BTreeMap::new(),
            count: 0,
        }
    }

    pub fn hold(&mut self, ended: Ended, now: Instant) {
        let wait = self.longest.min(ended.took / SHARE);
        self.count += 1;
        self.held.insert((if wait < SHORTEST { now } else { now + wait }, self.count), ended);
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.held.keys().next().map(|(due, _)| *due)
    }

    pub fn next_due(&mut self, now: Instant) -> Option<Ended> {
        self.held.first_entry().filter(|entry| entry.key().0 <= now).map(|entry| entry.remove())
    }

    /// The stop has come. The leader never hears of these ends, and so starts their tasks again.
    pub fn revoke(&mut self) {
        self.held.clear();
    }
}

#[cfg(test)]
mod tests {
    use runyard_tasks::TaskId;
    use runyard_tasks::protocol::AttemptResult;

    use super::*;

    fn after(millis: u64) -> Ended {
        let took = Duration::from_millis(millis);
        Ended { task: TaskId(0), verdict: AttemptResult::Succeeded, took, payload: Vec::new() }
    }

    #[test]
    fn an_end_waits_a_tenth_of_its_time_up_to_half_a_second_and_holds_up_no_other() {
        let (mut debounce, now) = (ExitDebounce::new(true), Instant::now());
        [60_000, 1_000, 5].into_iter().for_each(|took| debounce.hold(after(took), now));
        for (wait, took) in [(0, 5), (100, 1_000), (500, 60_000)] {
            let due = now + Duration::from_millis(wait);
            assert_eq!(debounce.deadline(), Some(due));
            assert_eq!([debounce.next_due(due), debounce.next_due(due)], [Some(after(took)), None]);
        }
    }

    #[test]
    fn no_end_waits_where_only_the_runner_signals_tasks() {
        let (mut debounce, now) = (ExitDebounce::new(false), Instant::now());
        debounce.hold(after(60_000), now);
        assert_eq!(debounce.next_due(now), Some(after(60_000)));
    }
}
