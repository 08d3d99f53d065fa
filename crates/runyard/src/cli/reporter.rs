//! Shows a submission's notes and progress on stderr.

use std::collections::HashSet;
use std::io::IsTerminal;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use indicatif::{HumanBytes, ProgressBar, ProgressStyle};

use super::print;
use crate::Reporter;

/// A step that is over sooner shows nothing.
const QUIET_FOR: Duration = Duration::from_millis(500);
/// How often progress gets a line, where it cannot be redrawn.
const LINE_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Terminal {
    pub interrupted: AtomicBool,
    pub saw_ctrl_c: AtomicBool,
    step: Mutex<Option<ProgressStep>>,
    warned: Mutex<HashSet<String>>,
}

struct ProgressStep {
    name: String,
    show_at: Instant,
    bar: Option<ProgressBar>,
}

impl Terminal {
    /// Each warning is given once, however many nodes raise it.
    pub fn is_new_warning(&self, message: &str) -> bool {
        self.warned.lock().is_ok_and(|mut warned| warned.insert(message.to_owned()))
    }
}

impl Reporter for Terminal {
    fn note(&self, message: &str) {
        print::note(message);
    }

    fn warn(&self, message: &str) {
        if self.is_new_warning(message) {
            print::note(&format!("warning: {message}"));
        }
    }

    fn progress(&self, name: &str, done: u64, total: u64) {
        let Ok(mut current) = self.step.lock() else { return };
        // A bar clears itself when it is dropped.
        current.take_if(|step| step.name != name || done >= total);
        if done >= total {
            return;
        }
        let step = current.get_or_insert_with(|| ProgressStep {
            name: name.to_owned(),
            show_at: Instant::now() + QUIET_FOR,
            bar: None,
        });
        if Instant::now() < step.show_at {
            return;
        }
        if std::io::stderr().is_terminal() {
            let bar = step.bar.get_or_insert_with(|| {
                let style = ProgressStyle::with_template("runyard: {msg} {wide_bar} {bytes}/{total_bytes}");
                ProgressBar::new(total)
                    .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
                    .with_message(name.to_owned())
            });
            bar.set_length(total);
            bar.set_position(done);
        } else {
            step.show_at = Instant::now() + LINE_INTERVAL;
            print::note(&format!("{name}: {} of {}", HumanBytes(done), HumanBytes(total)));
        }
    }

    fn is_interrupted(&self) -> bool {
        self.interrupted.load(Ordering::Relaxed)
    }
}
