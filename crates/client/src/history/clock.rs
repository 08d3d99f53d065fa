//! A run's own time, which leaves out the pauses between its launches.

use jiff::Timestamp;
use runyard_core::event::Event;

/// One submission or resume.
pub(super) struct LaunchSpan {
    pub began: Timestamp,
    pub ended: Timestamp,
    /// Whether `ended` is more than the last that was heard of it.
    pub has_known_end: bool,
    pub events: Vec<Event>,
}

pub(super) struct HistoryClock<'a>(pub &'a [LaunchSpan]);

impl HistoryClock<'_> {
    pub fn seconds(&self, time: Timestamp) -> f64 {
        let within =
            |launch: &LaunchSpan| time.min(launch.ended).duration_since(launch.began).as_millis().max(0);
        self.0.iter().map(within).sum::<i128>() as f64 / 1e3
    }
}
