//! The progress bar of a job of tasks, below their output.

use std::collections::VecDeque;
use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use jiff::Timestamp;
use runyard_core::event::{Event, EventKind};
use runyard_core::streams::{Origin, Streams};
use runyard_core::task_counts::{Counts, StageCounts};
use runyard_core::units::Span;

use crate::cli::print;

/// How often progress gets a line where it cannot be redrawn, at first and at last.
const LINE_PAUSES: [Duration; 2] = [Duration::from_secs(5), Duration::from_secs(300)];
/// The rate is taken over this many changes.
const SAMPLES: usize = 50;

/// When how many tasks had run to an end.
#[derive(Default)]
struct Rate(VecDeque<(Timestamp, u32)>);

impl Rate {
    fn note(&mut self, time: Timestamp, done: u32) {
        match self.0.back() {
            Some((_, last)) if *last == done => return,
            // A new leader has started from less.
            Some((_, last)) if *last > done => self.0.clear(),
            _ => {}
        }
        self.0.push_back((time, done));
        self.0.drain(..self.0.len().saturating_sub(SAMPLES));
    }

    /// Such as `90 of 100 succeeded, 2 running, 4.0/s, 2s left`.
    fn describe(&self, stages: &[StageCounts]) -> String {
        let counts = Counts::of(stages);
        let ends = self.0.front().zip(self.0.back());
        let rate = ends
            .map(|(first, last)| f64::from(last.1 - first.1) / last.0.duration_since(first.0).as_secs_f64());
        // The last tasks run side by side, so the rate says nothing of when they end.
        let Some(rate) = rate.filter(|rate| rate.is_normal() && *rate > 0.0 && counts.waiting > 0) else {
            return counts.to_string();
        };
        let left =
            Span(Duration::from_secs((f64::from(counts.waiting + counts.running) / rate).ceil() as u64));
        let rate = match rate {
            ..0.1 => format!("{:.0}/h", rate * 3600.0),
            ..100.0 => format!("{rate:.1}/s"),
            _ => format!("{rate:.0}/s"),
        };
        let bound = if stages.iter().all(|stage| stage.counted) { "" } else { "at least " };
        format!("{counts}, {rate}, {bound}{left} left")
    }
}

/// Passes everything on to a console, and keeps the bar out of its way.
pub struct WithProgress<'a> {
    console: &'a mut dyn Streams,
    /// None where stderr is no terminal. It clears itself when it is dropped.
    bar: Option<ProgressBar>,
    rate: Rate,
    began: Instant,
    next_line: Instant,
}

impl<'a> WithProgress<'a> {
    pub fn new(console: &'a mut dyn Streams) -> Self {
        let style = ProgressStyle::with_template("runyard: {bar:16} {wide_msg}")
            .ok()
            .filter(|_| io::stderr().is_terminal());
        let bar = style.map(|style| ProgressBar::new(1).with_style(style)).filter(|bar| !bar.is_hidden());
        let began = Instant::now();
        Self { console, bar, rate: Rate::default(), began, next_line: began + LINE_PAUSES[0] }
    }

    fn above_the_bar(&mut self, write: impl FnOnce(&mut dyn Streams) -> io::Result<()>) -> io::Result<()> {
        match self.bar.as_ref().filter(|_| !self.rate.0.is_empty()) {
            Some(bar) => bar.suspend(|| write(self.console).and_then(|()| self.console.flush())),
            None => write(self.console),
        }
    }

    fn show(&mut self, time: Timestamp, stages: &[StageCounts]) -> io::Result<()> {
        let (counts, now) = (Counts::of(stages), Instant::now());
        self.rate.note(time, counts.succeeded + counts.failed);
        if let Some(bar) = &self.bar {
            self.console.flush()?;
            bar.update(|state| {
                state.set_len(counts.total.max(1).into());
                state.set_pos(counts.ended().into());
            });
            bar.set_message(self.rate.describe(stages));
        } else if now >= self.next_line && counts.ended() < counts.total {
            self.console.flush()?;
            self.next_line = now + ((now - self.began) / 5).clamp(LINE_PAUSES[0], LINE_PAUSES[1]);
            print::note(&self.rate.describe(stages));
        }
        Ok(())
    }
}

impl Streams for WithProgress<'_> {
    fn output(&mut self, origin: Origin, bytes: &[u8]) -> io::Result<()> {
        self.above_the_bar(|console| console.output(origin, bytes))
    }

    fn close(&mut self, origin: Origin) -> io::Result<()> {
        self.above_the_bar(|console| console.close(origin))
    }

    fn event(&mut self, event: &Event) -> io::Result<()> {
        match &event.kind {
            EventKind::Tasks { stages } => self.show(event.time, stages),
            _ => self.above_the_bar(|console| console.event(event)),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.console.flush()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rate_leaves_out_what_was_done_before_a_resume() {
        let mut rate = Rate::default();
        for (second, done) in [(100, 900), (101, 900), (110, 920)] {
            rate.note(Timestamp::from_second(second).unwrap(), done);
        }
        let counts =
            Counts { total: 1_100, waiting: 176, running: 4, succeeded: 917, failed: 3, ..Counts::default() };
        let stage = StageCounts { counts, counted: true, ..StageCounts::default() };
        assert_eq!(rate.describe(&[stage]), "917 of 1100 succeeded, 3 failed, 4 running, 2.0/s, 1m30s left");
        let counts = Counts { total: 924, running: 4, succeeded: 920, ..Counts::default() };
        assert_eq!(rate.describe(&[StageCounts { counts, ..StageCounts::default() }]), counts.to_string());
    }
}
