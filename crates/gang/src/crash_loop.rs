//! Notices attempts that keep dying young.

use std::time::Duration;

use runyard_core::cause::Cause;
use runyard_core::units::Span;

const YOUNG: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub(super) struct CrashLoop {
    /// Attempts in a row that died young.
    young: u32,
    /// How many of the last of those died the same way, and which.
    pub alike: u32,
    way: String,
}

impl CrashLoop {
    pub fn note(&mut self, age: Duration, cause: &Cause) {
        if age >= YOUNG {
            return *self = Self::default();
        }
        let way = cause.gist();
        self.alike = if way == self.way { self.alike + 1 } else { 1 };
        (self.young, self.way) = (self.young + 1, way);
    }

    /// How long to wait before the next attempt. One young death may be chance.
    pub fn pause(&self) -> Duration {
        let doubled = |times| FIRST_PAUSE.saturating_mul(2u32.saturating_pow(times)).min(LONGEST_PAUSE);
        self.young.checked_sub(2).map_or(Duration::ZERO, doubled)
    }

    pub fn warning(&self) -> String {
        format!(
            "{} attempts in a row have died the same way within {} of their start, which restarts will not cure",
            self.alike,
            Span(YOUNG)
        )
    }
}

#[cfg(test)]
mod tests {
    use runyard_core::cause::CauseKind;

    use super::*;

    #[test]
    fn pauses_double_up_to_a_limit_and_end_with_an_attempt_that_lasts() {
        let mut crash_loop = CrashLoop::default();
        let mut die = |age: u64, message: String| {
            crash_loop.note(Duration::from_secs(age), &Cause::new(CauseKind::Exit, message));
            (crash_loop.pause().as_secs(), crash_loop.alike)
        };
        let pauses: Vec<u64> = (0..50).map(|port| die(1, format!("port {port}")).0).collect();
        assert_eq!((&pauses[..9], pauses[49]), (&[0, 1, 2, 4, 8, 16, 32, 60, 60][..], 60));
        assert_eq!([die(1, "port 7".into()), die(1, "other".into())], [(60, 51), (60, 1)]);
        assert_eq!([die(10, "other".into()), die(1, "other".into())], [(0, 0), (0, 1)]);
    }
}
