//! Starts a sweep's runs in turn, from a process of its own, for backends that have no queue.
//!
//! Each place under the limit is a file, whose lock that process holds while a run has the place. So the limit also
//! holds when a sweep is started again while its first process is still at work.

use std::fs::File;
use std::io::{self, Write};

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use fs_err::os::unix::fs::OpenOptionsExt;
use runyard_backend::batch::Queue;
use runyard_backend::{Backend, Launched, Result};
use runyard_core::cause::{Cause, CauseKind};
use runyard_core::job::Procs;
use runyard_core::log_failure;
use runyard_core::state::Outcome;
use runyard_core::{Invalid, Plan};
use runyard_host::gpus::Gpus;
use runyard_host::{Environment, processes};
use runyard_record::{Record, SweepHeader, open_log, read_json, with_path};
use serde::{Deserialize, Serialize};

use super::Sweep;
use crate::launch::{end_unstarted, unwritable};
use crate::prepare::Prepared;
use crate::{Client, Run, Submission};

const FIRST_POLL: Duration = Duration::from_millis(10);
const LONGEST_POLL: Duration = Duration::from_millis(250);

pub(super) fn is_needed(backend: &dyn Backend, plan: &Plan, header: &SweepHeader) -> bool {
    header.max_parallel.is_some() && backend.queue(&plan.options) != Queue::Cluster
}

fn gpus_of(plan: &Plan) -> usize {
    plan.roles
        .iter()
        .map(|role| (role.nodes * role.resources.gpus.map_or(0, |gpus| gpus.rounded_up())) as usize)
        .sum()
}

fn gpus_here(plan: &Plan, environment: &Environment) -> Gpus {
    Gpus::discover(|name| environment.under(&[&plan.roles[0].env], name))
}

/// How many runs one machine takes at a time.
pub(super) fn limit(
    Prepared { plan, capabilities, .. }: &Prepared,
    asked: Option<u32>,
    environment: &Environment,
) -> Result<u32> {
    let (each, present) = (gpus_of(plan), gpus_here(plan, environment).devices.len());
    // Only runs on the host itself can be given GPUs apart.
    let by_gpus = present.checked_div(each).filter(|_| !capabilities.remote).map(|runs| runs.max(1) as u32);
    match (asked, by_gpus) {
        (Some(asked), Some(most)) if asked > most => Err(Invalid::new(format!(
            "{asked} runs at a time need {} GPUs, and this machine has {present}",
            asked as usize * each
        ))
        .help(format!("use --max-parallel {most}, or leave out --gpus to let them share"))
        .into()),
        (Some(limit), _) | (None, Some(limit)) => Ok(limit),
        // Every run would take GPU 0.
        _ if each + present > 0 => Ok(1),
        _ => {
            let cpus = plan.roles.iter().map(|role| {
                let procs = if let Procs::Count(procs) = role.procs { procs } else { runyard_host::cpus() };
                role.nodes.saturating_mul(role.resources.cpus.map_or(procs, |cpus| cpus.rounded_up()))
            });
            Ok((runyard_host::cpus() / cpus.fold(0, u32::saturating_add).max(1)).max(1))
        }
    }
}

/// A record, and the number of one of its launches.
type Turn = (PathBuf, u32);

#[derive(Serialize, Deserialize)]
struct QueueSpec {
    limit: u32,
    turns: Vec<Turn>,
}

/// It is locked for as long as anyone means to start its runs.
pub(super) struct QueueFile {
    pub path: PathBuf,
    file: File,
    is_handed_over: bool,
}

impl QueueFile {
    pub fn create(dir: &Path, tag: &str) -> io::Result<Self> {
        let path = dir.join(format!("queue.{tag}.json"));
        let mut options = fs_err::OpenOptions::new();
        let file = File::from(options.read(true).write(true).create_new(true).mode(0o644).open(&path)?);
        // Where there are no locks, a queue counts as alive.
        let _ = file.try_lock();
        Ok(Self { path, file, is_handed_over: false })
    }

    pub fn hand_over<'a>(
        &mut self,
        sweep: &Sweep,
        backend: &dyn Backend,
        runs: impl Iterator<Item = &'a Launched>,
    ) -> Result<()> {
        let turns = runs.map(|run| (run.record.dir().to_owned(), run.header.launch.number)).collect();
        let limit = sweep.header.max_parallel.unwrap_or(u32::MAX).min(sweep.members.len() as u32);
        let orders = serde_json::to_vec(&QueueSpec { limit, turns }).map_err(io::Error::from)?;
        self.file.write_all(&orders).map_err(with_path(&self.path)).map_err(unwritable)?;
        let log = open_log(&sweep.record.dir().join("queue.log")).map_err(unwritable)?;
        let binary = sweep.client.binary()?;
        let mut command = sweep.client.environment.command(&binary);
        // The lock goes with the open file, so there is no moment at which nobody holds it.
        command.args(["throttle", "--queue"]).arg(&self.path).stdin(self.file.try_clone()?);
        command.stdout(log.try_clone()?).stderr(log);
        processes::detach(&mut command, true);
        let mut child = command.spawn().map_err(with_path(&binary))?;
        std::thread::spawn(move || child.wait());
        self.is_handed_over = true;
        if backend.queue(&Default::default()) == Queue::None {
            sweep
                .client
                .reporter
                .note("this backend has no queue, so a process on this machine starts the runs in turn");
        }
        Ok(())
    }
}

impl Drop for QueueFile {
    fn drop(&mut self) {
        if !self.is_handed_over {
            let _ = std::fs::remove_file(&self.path);
        }
    }
}

impl Client {
    /// Starts the runs of a sweep's queue, each in its turn, and returns when all have ended.
    pub fn throttle(&self, queue: &Path) -> Result<()> {
        let QueueSpec { limit, turns } = read_json(queue)?;
        let (count, turns) = (turns.len(), Arc::new(Mutex::new(turns.into_iter())));
        let (done, ended) = mpsc::channel();
        for place in 0..limit as usize {
            let path = queue.with_file_name(format!("place.{place}"));
            let (client, turns, done) = (self.clone(), turns.clone(), done.clone());
            std::thread::Builder::new().spawn(move || {
                let _lock = open_log(&path).inspect(|file| drop(file.lock()));
                // The place's last run may have outlived the process that started it.
                if let Ok((dir, number)) = read_json::<Turn>(&path)
                    && let Ok(run) = Run::open(&client, Record::at(dir))
                {
                    see_out(run, number);
                }
                while let Some(turn) = turns.lock().ok().and_then(|mut turns| turns.next()) {
                    log_failure!(
                        std::fs::write(&path, serde_json::json!(turn).to_string()),
                        "cannot note whose turn it is"
                    );
                    if let Some(run) = client.take_turn(&turn, place) {
                        see_out(run, turn.1);
                    }
                    let _ = done.send(());
                }
            })?;
        }
        drop(done);
        // Threads that still wait for a place end with the process.
        ended.iter().take(count).count();
        let _ = std::fs::remove_file(queue);
        Ok(())
    }

    /// Returns the run if it has started. Only that handle is sure to know so, since the disk may be full.
    fn take_turn(&self, (dir, number): &Turn, place: usize) -> Option<Run> {
        let record = Record::at(dir);
        let launch = || {
            let run = Run::open(self, record.clone())?;
            if run.view.state.ended.is_some() || run.view.state.launch != *number {
                return Ok(None);
            }
            // Agents that cannot write would only give up later, and with no word of why.
            record.write_header(&run.view.launched.header)?;
            let (backend, mut plan) = (run.backend()?, record.plan()?);
            let capabilities = backend.describe()?.capabilities;
            let binary = self.agent_binary(&mut plan, capabilities)?;
            if let (each @ 1.., false) = (gpus_of(&plan), capabilities.remote) {
                let Gpus { variable, devices } = gpus_here(&plan, &self.environment);
                let own = devices.chunks(each).nth(place).unwrap_or_default().join(",");
                plan.roles
                    .iter_mut()
                    .for_each(|role| drop(role.env.insert(variable.to_owned(), own.clone())));
            }
            self.launch(
                backend.as_ref(),
                capabilities,
                run.view.launched,
                &plan,
                &binary,
                &Submission::default(),
            )
            .map(Some)
        };
        launch().unwrap_or_else(|error| {
            let cause = Cause::new(CauseKind::Start, format!("it could not be started: {error}"));
            end_unstarted(&record, *number, &Outcome::Failed(cause));
            runyard_webhook::tell_untold_end(&record, *number, None, &self.environment);
            None
        })
    }
}

/// Waits for one launch only. The next may be waiting for this very place.
fn see_out(mut run: Run, number: u32) {
    let Ok(description) = run.backend().and_then(|backend| backend.describe()) else { return };
    let (mut asked, mut pause) = (Instant::now(), FIRST_POLL);
    while run.view.reload().is_ok() && run.view.state.launch == number {
        if !run.view.has_questions() || run.view.is_explanation_overdue() {
            return run.release();
        }
        if asked.elapsed() > description.poll_interval() {
            log_failure!(run.reconcile(), "cannot look at a run that has a place");
            asked = Instant::now();
        }
        std::thread::sleep(pause);
        pause = pause.mul_f32(1.2).min(LONGEST_POLL);
    }
}
