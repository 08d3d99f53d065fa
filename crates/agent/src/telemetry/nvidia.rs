//! Asks nvidia-smi, on one more thread: it hangs when a GPU is in trouble, and nothing else may wait for it.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use procfs::process::Stat;
use runyard_host::processes;

use super::nvidia_smi::{GPUS, GpuReadings, HOLDINGS, parse};

/// How long a sample waits for an answer. A later one goes into the next sample.
const BRIEF: Duration = Duration::from_secs(1);
const QUERY_TIMEOUT: Duration = Duration::from_secs(30);
/// The tool runs for at most one part in this many of the time, and an answer stands until the next is due.
const PAUSE_FACTOR: u32 = 100;
const LONGEST_REST: Duration = Duration::from_secs(60);
const REST_AFTER_FAILURE: Duration = Duration::from_secs(300);

/// The process group of the last nvidia-smi.
static GROUP: AtomicI32 = AtomicI32::new(-1);

/// Whether a child of the agent is the tool, for which no worker's end may wait.
pub(crate) fn owns(child: &Stat) -> bool {
    child.pgrp == GROUP.load(Ordering::Relaxed)
}

pub(super) struct Nvidia {
    devices: Vec<String>,
    /// There is never a second question while one is open.
    question: Option<Receiver<(Option<GpuReadings>, Duration)>>,
    rest_until: Instant,
    last: GpuReadings,
}

impl Nvidia {
    pub fn new(devices: Vec<String>) -> Self {
        Self { devices, question: None, rest_until: Instant::now(), last: GpuReadings::default() }
    }

    pub fn read(&mut self) -> GpuReadings {
        let is_new = self.question.is_none();
        if is_new && !self.devices.is_empty() && Instant::now() >= self.rest_until {
            let ((answers, question), devices) = (mpsc::channel(), self.devices.clone());
            let asker =
                std::thread::Builder::new().name("nvidia".into()).spawn(move || ask(&devices, &answers));
            self.question = asker.ok().map(|_| question);
        }
        let wait = if is_new { BRIEF } else { Duration::ZERO };
        match self.question.as_ref().map(|question| question.recv_timeout(wait)) {
            Some(Ok((readings, took))) => {
                let rest = if readings.is_some() {
                    (took * PAUSE_FACTOR).min(LONGEST_REST)
                } else {
                    REST_AFTER_FAILURE
                };
                (self.question, self.rest_until) = (None, Instant::now() + rest);
                self.last = readings.unwrap_or_default();
            }
            Some(Err(_)) if !is_new => self.last = GpuReadings::default(),
            _ => {}
        }
        self.last.clone()
    }
}

fn ask(devices: &[String], answers: &Sender<(Option<GpuReadings>, Duration)>) {
    let began = Instant::now();
    let readings = query(GPUS)
        .filter(|gpus| !gpus.is_empty())
        .map(|gpus| parse(devices, &gpus, &query(HOLDINGS).unwrap_or_default()));
    let _ = answers.send((readings.filter(|readings| !readings.gpus.is_empty()), began.elapsed()));
}

/// Returns only once the tool has gone. The agent's main thread collects its status, as it does every child's.
fn query(fields: &str) -> Option<String> {
    let mut command = Command::new(which::which("nvidia-smi").ok()?);
    command.args([fields, "--format=csv,noheader,nounits"]).process_group(0);
    let tool = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().ok()?;
    let (group, mut pipe, deadline) = (tool.id() as i32, tool.stdout?, Instant::now() + QUERY_TIMEOUT);
    GROUP.store(group, Ordering::Relaxed);
    if let Some(answer) = crate::pipe::read_by(&mut pipe, deadline) {
        return Some(String::from_utf8_lossy(&answer).into_owned());
    }
    tracing::debug!("nvidia-smi does not finish, and is killed");
    processes::signal(-group, Signal::SIGKILL);
    let _ = std::io::copy(&mut pipe, &mut std::io::sink());
    None
}
