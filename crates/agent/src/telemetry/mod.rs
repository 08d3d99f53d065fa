//! Looks at what the node and its workers use, on a thread of its own.

mod downsample;
mod nvidia;
mod nvidia_smi;
mod proc_stats;

use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use runyard_core::usage::{LONGEST_GAP, Usage};

use self::downsample::Downsampler;
use self::nvidia::Nvidia;
pub(crate) use self::nvidia::owns;
use self::proc_stats::ProcStats;
use crate::sender::QueueSender;

/// The pause after a worker has started. It doubles up to [`PAUSE`].
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const PAUSE: Duration = Duration::from_secs(5);
/// A pause is also this many times the CPU time of a look, which grows with the workers' threads.
const PAUSE_FACTOR: u32 = 2_000;

pub(crate) struct Watched {
    pub rank: u32,
    pub attempt: u32,
    pub pid: i32,
    pub heartbeat: Option<PathBuf>,
}

pub(crate) struct Sampler(mpsc::Sender<Watched>);

impl Sampler {
    /// `gpus` are the numbers or UUIDs of those that the run may use.
    pub fn start(node: String, gpus: Vec<String>, samples: QueueSender<Usage>) -> Self {
        let (workers, arrivals) = mpsc::channel();
        // A run can do without samples.
        if let Err(error) = std::thread::Builder::new()
            .name("sampler".into())
            .spawn(move || sample(&node, gpus, &arrivals, &samples))
        {
            tracing::debug!(%error, "cannot start the sampler");
        }
        Self(workers)
    }

    /// Until its process has gone.
    pub fn watch(&self, worker: Watched) {
        let _ = self.0.send(worker);
    }
}

fn sample(node: &str, gpus: Vec<String>, arrivals: &Receiver<Watched>, samples: &QueueSender<Usage>) {
    let (began, mut proc_stats, mut downsampler) = (Instant::now(), ProcStats::new(), Downsampler::default());
    let (mut nvidia, mut pause, mut due) = (Nvidia::new(gpus), FIRST_PAUSE, began + FIRST_PAUSE);
    loop {
        match arrivals.recv_timeout(due.saturating_duration_since(Instant::now())) {
            Ok(worker) => {
                proc_stats.watch(worker);
                (pause, due) = (FIRST_PAUSE, due.min(Instant::now() + FIRST_PAUSE));
                continue;
            }
            Err(RecvTimeoutError::Disconnected) => return,
            Err(RecvTimeoutError::Timeout) => {}
        }
        let before = cpu_time();
        let readings = nvidia.read();
        let (machine, workers) = (proc_stats.machine(), proc_stats.workers(&readings));
        let usage =
            Usage { time: Timestamp::now(), node: node.to_owned(), machine, gpus: readings.gpus, workers };
        if downsampler.admits(began.elapsed(), &usage) {
            samples.send(usage);
        }
        pause = (pause * 2).min(PAUSE);
        // The first looks are worth their cost, or a short run would have one sample.
        let scaled = if pause < PAUSE { pause } else { cpu_time().saturating_sub(before) * PAUSE_FACTOR };
        due = Instant::now() + scaled.clamp(pause, LONGEST_GAP);
    }
}

/// Of this thread.
fn cpu_time() -> Duration {
    let micros = getrusage(UsageWho::RUSAGE_THREAD)
        .map_or(0, |used| (used.user_time() + used.system_time()).num_microseconds());
    Duration::from_micros(micros.unsigned_abs())
}
