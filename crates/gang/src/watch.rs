//! Decides that a gang is hung. The leader asks the nodes about progress only when the time-out may have passed.

use std::time::Duration;

use runyard_core::plan::Recovery;
use runyard_core::units::Span;
use runyard_proto::control::ProgressAges;

#[derive(Debug)]
pub(super) struct HangDetector {
    timeout: Option<Duration>,
    startup: Option<Duration>,
    /// When workers were last started or stopped.
    began: Duration,
    next_round: Option<Duration>,
    round: Option<Round>,
}

#[derive(Debug)]
struct Round {
    request_id: u64,
    sent: Duration,
    awaited: usize,
    output: Option<Duration>,
    heartbeat: Option<Duration>,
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
        Self { timeout, startup, began: Duration::ZERO, next_round: None, round: None }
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
        self.round = Some(Round { request_id, sent: now, awaited: nodes, output: None, heartbeat: None });
    }

    pub fn on_activity(&mut self, now: Duration, request_id: u64, activity: ProgressAges) -> Option<Hang> {
        let round = self.round.as_mut().filter(|round| round.request_id == request_id)?;
        let when = |age: Option<Duration>| age.map(|age| now.saturating_sub(age));
        round.output = round.output.max(when(activity.output));
        round.heartbeat = round.heartbeat.max(when(activity.heartbeat));
        round.awaited -= 1;
        let Round { sent, output, heartbeat, .. } = self.round.take_if(|round| round.awaited == 0)?;

        let progress = heartbeat.or(output).filter(|time| *time >= self.began);
        let (since, allowed, lacking) = match (progress, heartbeat) {
            (Some(time), Some(_)) => (time, self.timeout?, "no heartbeat for"),
            (Some(time), None) => (time, self.timeout?, "no output for"),
            (None, _) => (self.began, self.startup?, "no output or heartbeat in the first"),
        };
        // An answer may have been slow, so only what held when the question was sent is certain.
        if since + allowed <= sent {
            return Some(Hang { quiet_for: now - since, symptom: format!("{lacking} {}", Span(allowed)) });
        }
        // Start-up may end at any moment, and the shorter time-out then applies.
        self.next_round = Some((since + allowed).min(now + self.timeout.unwrap_or(allowed)));
        None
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
            let activity = ProgressAges { output: output.map(seconds), heartbeat: heartbeat.map(seconds) };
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

    #[test]
    fn start_up_has_its_own_allowance() {
        assert_eq!(ask(130, [(None, None); 2]), Err(140));
        assert_eq!(ask(155, [(Some(70), None); 2]), Err(160));
        assert_eq!(ask(160, [(None, None); 2]), Ok("no output or heartbeat in the first 1m".into()));
    }
}
