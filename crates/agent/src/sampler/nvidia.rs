//! Asks nvidia-smi, on one more thread: it hangs when a GPU is in trouble, and nothing else may wait for it.

use std::io::Read;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::Signal;
use procfs::process::Stat;
use runyard_core::usage::Gpu;

use crate::processes;

const GPUS: &str = "--query-gpu=index,uuid,utilization.gpu,memory.used,memory.total";
const HOLDINGS: &str = "--query-compute-apps=pid,gpu_uuid,used_memory";
/// How long a sample waits for an answer. A later one goes into the next sample.
const BRIEF: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(30);
/// The tool runs for at most one part in this many of the time, and an answer stands until the next is due.
const THRIFT: u32 = 100;
const LONGEST_REST: Duration = Duration::from_secs(60);
const REST_AFTER_FAILURE: Duration = Duration::from_secs(300);
const ANSWER_BYTES: usize = 1 << 20;

/// The process group of the last nvidia-smi.
static GROUP: AtomicI32 = AtomicI32::new(-1);

/// Whether a child of the agent is the tool, for which no worker's end may wait.
pub(crate) fn owns(child: &Stat) -> bool {
    child.pgrp == GROUP.load(Ordering::Relaxed)
}

#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct Cards {
    pub gpus: Vec<Gpu>,
    pub holdings: Vec<Holding>,
}

/// A process on a GPU. In a container, its id may be the host's, and so no worker's.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Holding {
    pub pid: i32,
    pub gpu: u32,
    pub mib: Option<u32>,
}

pub(super) struct Nvidia {
    devices: Vec<String>,
    /// There is never a second question while one is open.
    question: Option<Receiver<(Option<Cards>, Duration)>>,
    rest_until: Instant,
    last: Cards,
}

impl Nvidia {
    pub fn new(devices: Vec<String>) -> Self {
        Self { devices, question: None, rest_until: Instant::now(), last: Cards::default() }
    }

    pub fn read(&mut self) -> Cards {
        let is_new = self.question.is_none();
        if is_new && !self.devices.is_empty() && Instant::now() >= self.rest_until {
            let ((answers, question), devices) = (mpsc::channel(), self.devices.clone());
            let asker =
                std::thread::Builder::new().name("nvidia".into()).spawn(move || ask(&devices, &answers));
            self.question = asker.ok().map(|_| question);
        }
        let wait = if is_new { BRIEF } else { Duration::ZERO };
        match self.question.as_ref().map(|question| question.recv_timeout(wait)) {
            Some(Ok((cards, took))) => {
                let rest =
                    if cards.is_some() { (took * THRIFT).min(LONGEST_REST) } else { REST_AFTER_FAILURE };
                (self.question, self.rest_until) = (None, Instant::now() + rest);
                self.last = cards.unwrap_or_default();
            }
            Some(Err(_)) if !is_new => self.last = Cards::default(),
            _ => {}
        }
        self.last.clone()
    }
}

fn ask(devices: &[String], answers: &Sender<(Option<Cards>, Duration)>) {
    let began = Instant::now();
    let cards = query(GPUS)
        .filter(|gpus| !gpus.is_empty())
        .map(|gpus| parse(devices, &gpus, &query(HOLDINGS).unwrap_or_default()));
    let _ = answers.send((cards.filter(|cards| !cards.gpus.is_empty()), began.elapsed()));
}

/// Returns only once the tool has gone. The agent's main thread collects its status, as it does every child's.
fn query(fields: &str) -> Option<String> {
    let mut command = Command::new(which::which("nvidia-smi").ok()?);
    command.args([fields, "--format=csv,noheader,nounits"]).process_group(0);
    let tool = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().ok()?;
    let (group, mut pipe, deadline) = (tool.id() as i32, tool.stdout?, Instant::now() + PATIENCE);
    GROUP.store(group, Ordering::Relaxed);
    let (mut answer, mut block) = (Vec::new(), [0; 4096]);
    while answer.len() < ANSWER_BYTES {
        let left = PollTimeout::try_from(deadline.saturating_duration_since(Instant::now())).ok()?;
        match poll(&mut [PollFd::new(pipe.as_fd(), PollFlags::POLLIN)], left) {
            Ok(0) => break,
            Err(_) => continue,
            Ok(_) => {}
        }
        match pipe.read(&mut block) {
            Ok(count @ 1..) => answer.extend(&block[..count]),
            _ => return Some(String::from_utf8_lossy(&answer).into_owned()),
        }
    }
    processes::signal(-group, Signal::SIGKILL);
    let _ = std::io::copy(&mut pipe, &mut std::io::sink());
    None
}

/// A figure that a device lacks is a word in brackets, such as `[N/A]`. Errors come on stdout too.
fn parse(devices: &[String], gpus: &str, holdings: &str) -> Cards {
    fn rows<const N: usize>(text: &str) -> impl Iterator<Item = [&str; N]> {
        text.lines().filter_map(|line| Vec::from_iter(line.split(',').map(str::trim)).try_into().ok())
    }
    let (mut cards, mut uuids) = (Cards::default(), Vec::new());
    for [index, uuid, busy, used, total] in rows(gpus) {
        // The name of a MIG slice does not say whose slice it is.
        let names_it =
            |device: &String| device == index || uuid.starts_with(device) || device.starts_with("MIG-");
        if let (true, Ok(index)) = (devices.iter().any(names_it), index.parse()) {
            let [busy, mib, total_mib] = [busy, used, total].map(|figure| figure.parse().ok());
            cards.gpus.push(Gpu { index, busy, mib, total_mib });
            uuids.push((uuid, index));
        }
    }
    cards.holdings.extend(rows(holdings).filter_map(|[pid, uuid, used]| {
        let gpu = uuids.iter().find(|(known, _)| *known == uuid)?.1;
        Some(Holding { pid: pid.parse().ok()?, gpu, mib: used.parse().ok() })
    }));
    cards
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_runs_gpus_count_and_figures_may_be_missing() {
        let gpus = "0, GPU-aa11, 97, 40000, 81920\n1, GPU-bb22, 5, 1, 81920\n\
                    Unable to determine the device handle for GPU 0000:07:00.0: Unknown Error\n\
                    3, GPU-cc33, [N/A], [Not Supported], 40960\n";
        let holdings = "71, GPU-aa11, 39000\n72, GPU-bb22, 1\n73, GPU-cc33, [N/A]\n";
        let cards = parse(&["0".into(), "GPU-cc".into()], gpus, holdings);
        let expected = [
            Gpu { index: 0, busy: Some(97), mib: Some(40_000), total_mib: Some(81_920) },
            Gpu { index: 3, busy: None, mib: None, total_mib: Some(40_960) },
        ];
        assert_eq!(cards.gpus, expected);
        let held = [Holding { pid: 71, gpu: 0, mib: Some(39_000) }, Holding { pid: 73, gpu: 3, mib: None }];
        assert_eq!(cards.holdings, held);
    }
}
