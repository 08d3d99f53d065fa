//! Decides that a gang is hung. The leader asks the nodes about progress only when the time-out may have passed.

use std::time::Duration;

use runyard_core::plan::Recovery;
use runyard_core::units::Span;
use runyard_proto::control::{ProgressAges, Startup};

#[derive(Debug)]
pub(super) struct HangDetector {
    timeout: Option<Duration>,
    startup: Option<Duration>,
    has_own_startup: bool,
    /// When workers were last started or stopped.
    began: Duration,
    next_round: Option<Duration>,
    round: Option<Round>,
}

/// With the latest time of each sign on any node.
#[derive(Debug, Default)]
struct Round {
    request_id: u64,
    sent: Duration,
    awaited: usize,
    output: Option<Duration>,
    heartbeat: Option<Duration>,
    step: Option<Duration>,
    write: Option<Duration>,
    has_regular_steps: bool,
    startup: Startup,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) struct Hang {
    pub quiet_for: Duration,
    /// Such as `no heartbeat for 10m`.
    pub symptom: String,
}

impl HangDetector {
    pub fn new(recovery: &Recovery) -> Self {
        let [timeout, startup] = [recovery.hang_timeout, recovery.startup_timeout].map(|time| Some(time?.0));
        let has_own_startup = recovery.has_own_startup_timeout;
        Self { timeout, startup, has_own_startup, began: Duration::ZERO, next_round: None, round: None }
    }

    /// Grants the allowance for start-up again.
    pub fn reset(&mut self, now: Duration) {
        (self.began, self.round) = (now, None);
        self.next_round = self.timeout.into_iter().chain(self.startup).min().map(|time| now + time);
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.next_round
    }

    pub fn open_round(&mut self, now: Duration, request_id: u64, nodes: usize) {
        self.next_round = None;
        self.round = Some(Round { request_id, sent: now, awaited: nodes, ..Round::default() });
    }

    pub fn on_activity(&mut self, now: Duration, request_id: u64, activity: ProgressAges) -> Option<Hang> {
        let round = self.round.as_mut().filter(|round| round.request_id == request_id)?;
        let when = |age: Option<Duration>| age.map(|age| now.saturating_sub(age));
        round.output = round.output.max(when(activity.output));
        round.heartbeat = round.heartbeat.max(when(activity.heartbeat));
        round.step = round.step.max(when(activity.step));
        round.write = round.write.max(when(activity.write));
        round.has_regular_steps |= activity.has_regular_steps;
        round.startup = round.startup.max(activity.startup);
        round.awaited -= 1;
        let round = self.round.take_if(|round| round.awaited == 0)?;
        let (sent, (since, allowed, lacking)) = (round.sent, self.allowance(&round)?);
        // An answer may have been slow, so only what held when the question was sent is certain.
        if since + allowed <= sent {
            return Some(Hang { quiet_for: now - since, symptom: format!("{lacking} {}", Span(allowed)) });
        }
        // Start-up may end at any moment, and the shorter time-out then applies.
        self.next_round = Some((since + allowed).min(now + self.timeout.unwrap_or(allowed)));
        None
    }

    /// From when the gang has how long to make progress, and the words for its lack. None if it has for ever.
    fn allowance(&self, round: &Round) -> Option<(Duration, Duration, &'static str)> {
        let [output, heartbeat, step, write] = [round.output, round.heartbeat, round.step, round.write]
            .map(|time| time.filter(|time| *time >= self.began));
        if step.is_some() {
            let output = output.filter(|_| !round.has_regular_steps && heartbeat.is_none());
            return Some((step.max(heartbeat).max(write).max(output)?, self.timeout?, "no step for"));
        }
        if let Some(heartbeat) = heartbeat {
            return Some((heartbeat, self.timeout?, "no heartbeat for"));
        }
        let Some(output) = output else {
            return Some((self.began, self.startup?, "no output or heartbeat in the first"));
        };
        let (startup, end) = self.startup.map(|time| (time, self.began + time))?;
        // Until then a step or a heartbeat may yet come, and a warning at an import says nothing of them.
        let is_held = round.sent < end && (self.has_own_startup || round.startup >= Startup::ImportedTorch);
        if is_held || (self.has_own_startup && round.startup == Startup::ExpectsSteps) {
            return Some((self.began, startup, "no step or heartbeat in the first"));
        }
        let is_starting = output < end && round.startup != Startup::Printed;
        Some((output, self.timeout.or(is_starting.then_some(startup))?, "no output for"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seconds(count: u64) -> Duration {
        Duration::from_secs(count)
    }

    /// Asks two nodes at `time`. Each gives the ages of its last output and heartbeat.
    fn ask(time: u64, nodes: [(Option<u64>, Option<u64>); 2]) -> Result<String, u64> {
        let mut recovery = Recovery::default();
        (recovery.hang_timeout, recovery.startup_timeout) =
            (Some(Span(seconds(10))), Some(Span(seconds(60))));
        let mut watch = HangDetector::new(&recovery);
        watch.reset(seconds(100));
        watch.open_round(seconds(time), 1, 2);
        let answer = |(output, heartbeat): (Option<u64>, Option<u64>)| {
            let activity = ProgressAges {
                output: output.map(seconds),
                heartbeat: heartbeat.map(seconds),
                ..ProgressAges::default()
            };
            watch.on_activity(seconds(time), 1, activity)
        };
        let hang = nodes.into_iter().find_map(answer);
        hang.map(|hang| hang.symptom).ok_or_else(|| watch.deadline().unwrap().as_secs())
    }

    #[test]
    fn any_workers_output_is_progress_until_one_sends_a_heartbeat() {
        assert_eq!(ask(150, [(Some(40), None), (Some(3), None)]), Err(157));
        assert_eq!(ask(150, [(Some(40), None), (Some(10), None)]), Ok("no output for 10s".into()));
        assert_eq!(ask(150, [(Some(0), None), (Some(0), Some(11))]), Ok("no heartbeat for 10s".into()));
        assert_eq!(ask(150, [(Some(40), Some(1)), (None, Some(30))]), Err(159));
    }

    /// Asks one node, that long after the start, of a run with a time-out of 10 s and one for start-up of a minute.
    fn judge(time: u64, has_timeout: bool, activity: ProgressAges) -> Option<String> {
        let mut recovery = Recovery::default();
        recovery.hang_timeout = has_timeout.then_some(Span(seconds(10)));
        (recovery.startup_timeout, recovery.has_own_startup_timeout) = (Some(Span(seconds(60))), true);
        let mut watch = HangDetector::new(&recovery);
        watch.open_round(seconds(time), 1, 1);
        watch.on_activity(seconds(time), 1, activity).map(|hang| hang.symptom)
    }

    #[test]
    fn with_regular_steps_a_write_is_progress_and_output_is_not() {
        let (old, new) = (Some(seconds(20)), Some(seconds(1)));
        let chatty =
            ProgressAges { step: old, output: new, has_regular_steps: true, ..ProgressAges::default() };
        assert_eq!(judge(100, true, chatty).unwrap(), "no step for 10s");
        assert_eq!(judge(100, true, ProgressAges { write: new, ..chatty }), None);
        assert_eq!(judge(100, true, ProgressAges { heartbeat: new, ..chatty }), None);
        assert_eq!(judge(100, true, ProgressAges { has_regular_steps: false, ..chatty }), None);
    }

    #[test]
    fn a_warning_does_not_end_the_start_up() {
        let printed =
            |age, startup| ProgressAges { output: Some(seconds(age)), startup, ..ProgressAges::default() };
        assert_eq!(judge(50, true, printed(49, Startup::Begun)), None);
        assert_eq!(judge(61, false, printed(60, Startup::Begun)).unwrap(), "no output for 1m");
        assert_eq!(judge(61, false, printed(60, Startup::ImportedTorch)).unwrap(), "no output for 1m");
        assert_eq!(judge(61, false, printed(60, Startup::Printed)), None);
        assert_eq!(judge(500, false, printed(400, Startup::ImportedTorch)), None);
        let symptom = judge(61, true, printed(0, Startup::ExpectsSteps));
        assert_eq!(symptom.unwrap(), "no step or heartbeat in the first 1m");
    }

    #[test]
    fn start_up_has_its_own_allowance() {
        assert_eq!(ask(130, [(None, None); 2]), Err(140));
        assert_eq!(ask(155, [(Some(70), None); 2]), Err(160));
        assert_eq!(ask(160, [(None, None); 2]), Ok("no output or heartbeat in the first 1m".into()));
    }
}
