//! The end of the batch script. It waits for the agents, asks Slurm why they left, and requeues the job if the run is
//! to go on.
//!
//! Agents cannot do that: a container has no `scontrol`, and to them preemption and `scancel` are the same SIGTERM.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use nix::sys::signal::{SigSet, Signal};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::Pid;
use runyard_backend::Result;
use runyard_core::Plan;
use runyard_core::cause::{Cause, CauseKind, exit};
use runyard_core::event::EventKind;
use runyard_core::job::RestartScope;
use runyard_core::log_failure;
use runyard_core::state::{self, Outcome, State, Wait};
use runyard_core::streams::Streams;
use runyard_host::Environment;
use runyard_record::Record;
use runyard_webhook::{Notifier, tell_untold_end};

use super::client::{self, CommandError};
use super::options::SlurmOptions;
use super::script::step_name;
use super::{observe, submit};

/// An srun waits for a dead node until Slurm notices, minutes later. So the record is looked at as well.
const LOOK: Duration = Duration::from_secs(3);
/// How long the webhook has to take the notice of a restart, once the job is requeued.
const NOTICE_TIME: Duration = Duration::from_secs(2);

enum Notification {
    StepsEnded(u8),
    Terminated,
}

/// What Slurm says of this job.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum SlurmJobState {
    Running,
    /// It has been chosen to give way, and runs on for its grace time.
    Warned,
    /// Slurm has put it back in the queue itself.
    Requeued,
    Preempted,
    OutOfTime,
    Cancelled,
}

#[derive(Debug, PartialEq)]
enum Decision {
    Requeue,
    /// Every agent has died, which costs a restart.
    Restart,
    /// Slurm has seen to it.
    Wait,
    End(Outcome),
    /// A client will explain it, with what Slurm says by then.
    Nothing,
}

struct Requeue {
    environment: Environment,
    record: Record,
    plan: Plan,
    notifier: Option<Notifier>,
    launch: u32,
    job: String,
    /// As the record had it when this allocation began.
    requeues: u32,
}

/// Returns the status for the batch script.
pub fn run(environment: Environment, record: Record, launch: u32, steps: Vec<i32>) -> Result<u8> {
    let (sender, news) = mpsc::channel();
    // Slurm's commands inherit the block, and so outlive the signal that follows a requeue.
    let (terminate, to_loop) = (SigSet::from(Signal::SIGTERM), sender.clone());
    // A signal that asks for a checkpoint may be sent to the batch script as well.
    (terminate | Signal::SIGUSR1 | Signal::SIGUSR2).thread_block().map_err(std::io::Error::from)?;
    std::thread::spawn(
        move || while terminate.wait().is_ok() && to_loop.send(Notification::Terminated).is_ok() {},
    );
    std::thread::spawn(move || {
        sender.send(Notification::StepsEnded(steps.into_iter().map(wait_for).max().unwrap_or(0)))
    });
    let job = environment.var("SLURM_JOB_ID").unwrap_or_default().to_owned();
    let requeues = record.state()?.progress.requeues;
    let (plan, warn) = (record.plan()?, |warning| tracing::warn!("{warning}"));
    let notifier = record.webhook()?.map(|webhook| Notifier::new(webhook, &plan, &environment, warn));
    let requeue = Requeue { plan, notifier, environment, record, launch, job, requeues };

    let (mut has_requeued, mut is_done) = (false, false);
    let status = loop {
        match news.recv_timeout(LOOK) {
            Ok(Notification::StepsEnded(status)) => break status,
            // Slurm may kill this process before the workers have finished their checkpoint.
            Ok(Notification::Terminated) if !has_requeued => {
                let standing = requeue
                    .ask()
                    .filter(|it| matches!(it, SlurmJobState::Preempted | SlurmJobState::OutOfTime));
                has_requeued = standing.is_some()
                    && requeue
                        .record
                        .state()
                        .is_ok_and(|state| requeue.decide(&state, standing) == Decision::Requeue)
                    && requeue.requeue().is_ok();
            }
            Ok(Notification::Terminated) => {}
            Err(RecvTimeoutError::Timeout) if !is_done => {
                is_done = requeue
                    .record
                    .state()
                    .is_ok_and(|state| state.ended.is_some() || state.progress.requeues > requeues);
            }
            Err(_) => break exit::BROKEN,
        }
    };
    requeue.conclude(has_requeued)?;
    requeue.notifier.iter().for_each(|notifier| notifier.finish(NOTICE_TIME));
    tell_untold_end(&requeue.record, launch, None, &requeue.environment);
    Ok(requeue.record.state()?.outcome().map_or(status, Outcome::exit_code))
}

fn wait_for(step: i32) -> u8 {
    loop {
        match waitpid(Pid::from_raw(step), None) {
            Ok(WaitStatus::Exited(_, code)) => return code as u8,
            Err(nix::Error::EINTR) => {}
            _ => return exit::BROKEN,
        }
    }
}

fn agents_gone() -> Cause {
    Cause::new(CauseKind::NodeLost, "every agent has gone")
}

impl Requeue {
    fn decide(&self, state: &State, standing: Option<SlurmJobState>) -> Decision {
        let progress = &state.progress;
        let has_asked = progress.requeues > self.requeues;
        let has_run = has_asked || progress.allocated.is_some();
        let was_signalled = progress.waiting.as_ref().is_some_and(|wait| wait.signalled);
        match standing {
            _ if state.ended.is_some() || state.launch != self.launch => Decision::Nothing,
            _ if state.cancel => Decision::End(Outcome::Cancelled),
            Some(SlurmJobState::Requeued) => Decision::Wait,
            // The leader had decided the end, and could not finish.
            _ if progress.outcome.is_some() => Decision::Nothing,
            Some(SlurmJobState::Warned | SlurmJobState::Preempted) => Decision::Requeue,
            Some(SlurmJobState::OutOfTime) if self.plan.recovery.allocation_time.is_some() && has_run => {
                Decision::Requeue
            }
            Some(SlurmJobState::OutOfTime) => Decision::End(Outcome::Failed(observe::out_of_time())),
            // A node that cannot run an agent cancels the job, and has said why.
            Some(SlurmJobState::Cancelled) if progress.started.is_none() => Decision::Nothing,
            Some(SlurmJobState::Cancelled) => Decision::End(Outcome::Cancelled),
            // Someone has signalled the agents by hand.
            Some(SlurmJobState::Running) if has_asked && was_signalled => Decision::End(Outcome::Cancelled),
            None if was_signalled => Decision::Nothing,
            _ if has_asked => Decision::Requeue,
            _ if progress.started.is_some()
                && progress.clone().spend_restart(&self.plan, &agents_gone()).is_ok() =>
            {
                Decision::Restart
            }
            _ => Decision::Nothing,
        }
    }

    fn conclude(&self, has_requeued: bool) -> Result<()> {
        let state = self.record.state()?;
        if state.ended.is_some() {
            return Ok(());
        }
        let standing = if has_requeued { Some(SlurmJobState::Requeued) } else { self.ask() };
        let decision = self.decide(&state, standing);
        let cause = match (&state.progress.waiting, &decision) {
            (_, Decision::Nothing) => {
                // The client that would write the end may not come for days.
                let lost = Outcome::Lost(agents_gone());
                tell_untold_end(&self.record, self.launch, standing.and(Some(lost)), &self.environment);
                return Ok(());
            }
            (_, Decision::End(outcome)) => return self.change(|state| state.close(outcome.clone())),
            (_, Decision::Restart) => self.spend_restart()?,
            (Some(wait), _) => wait.cause.clone(),
            (None, _) => Cause::new(CauseKind::Preempted, "the scheduler took the nodes back"),
        };
        self.change(|state| {
            state.progress.waiting.get_or_insert_with(|| Wait::new(cause.clone())).requeued = true;
            state.progress.allocated = None;
        })?;
        if decision != Decision::Wait
            && let Err(failure) = self.requeue()
        {
            let mut cause = cause;
            cause.message += &format!("; the job could not be requeued: {}", failure.words);
            self.change(|state| state.close(Outcome::Failed(cause.clone())))?;
        }
        Ok(())
    }

    fn change(&self, change: impl Fn(&mut State)) -> Result<()> {
        let ours = |state: &mut State| {
            if state.launch == self.launch && state.ended.is_none() {
                change(state);
            }
        };
        Ok(state::update(&mut self.record.store(), ours).map(drop)?)
    }

    fn spend_restart(&self) -> Result<Cause> {
        let cause = agents_gone();
        self.change(|state| _ = state.progress.spend_restart(&self.plan, &cause))?;
        let state = self.record.state()?;
        let (scope, restart, of) = (RestartScope::Job, state.progress.restarts, self.plan.restarts);
        let event = EventKind::Restarting { cause: cause.clone(), scope, restart, of };
        self.notifier.iter().for_each(|notifier| notifier.tell_event(&event, &state));
        let mut streams = self.record.streams(&Record::journal_name(self.launch, 0));
        streams.event(&event.now())?;
        Ok(cause)
    }

    fn ask(&self) -> Option<SlurmJobState> {
        let arguments = [
            "--noheader",
            "--states=all",
            &format!("--jobs={}", self.job),
            "--Format=JobID:|,State:|,Reason:|,PreemptTime:|,RestartCnt:",
        ];
        let reply = client::with_retry(|| client::run(&self.environment, "squeue", &arguments)).ok()?;
        // The last element of an array has the array's own id, so all of its elements are listed.
        let [_, state, reason, preempted, restarts] =
            super::replies::fields::<5>(&reply).find(|[id, ..]| *id == self.job)?;
        let before =
            self.environment.var("SLURM_RESTART_COUNT").and_then(|count| count.parse().ok()).unwrap_or(0);
        let is_preempted = preempted.parse::<i64>().is_ok();
        Some(match state {
            _ if restarts.parse::<u32>().is_ok_and(|restarts| restarts > before) => SlurmJobState::Requeued,
            "PENDING" | "REQUEUED" | "REQUEUE_HOLD" => SlurmJobState::Requeued,
            "RUNNING" if is_preempted => SlurmJobState::Warned,
            "RUNNING" => SlurmJobState::Running,
            _ if is_preempted || state == "PREEMPTED" => SlurmJobState::Preempted,
            _ if reason == "TimeLimit" || state == "TIMEOUT" => SlurmJobState::OutOfTime,
            _ => SlurmJobState::Cancelled,
        })
    }

    fn requeue(&self) -> Result<(), CommandError> {
        let unhealthy = self.record.state().map(|state| state.progress.unhealthy).unwrap_or_default();
        let excluded = SlurmOptions::of(&self.plan.options).exclude;
        let excluded =
            (!unhealthy.is_empty()).then(|| Vec::from_iter(excluded.into_iter().chain(unhealthy)).join(","));
        // An element of an array is requeued alone only under this name.
        let element = ["SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID"].map(|name| self.environment.var(name));
        let job = if let [Some(array), Some(index)] = element {
            format!("{array}_{index}")
        } else {
            self.job.clone()
        };
        if client::with_retry(|| client::run(&self.environment, "scontrol", &["requeue", &job])).is_err() {
            // A request that seemed to fail may have gone through.
            if self.ask() == Some(SlurmJobState::Requeued) {
                return Ok(());
            }
            return self.submit_again(excluded);
        }
        if let Some(excluded) = excluded {
            // Slurm refuses if that leaves too few nodes, and the job then takes its chances with the same.
            let _ = client::run(
                &self.environment,
                "scontrol",
                &["update", &format!("JobId={job}"), &format!("ExcNodeList={excluded}")],
            );
        }
        Ok(())
    }

    /// The follow-up has the same script, and so the same tag by which clients find it.
    fn submit_again(&self, excluded: Option<String>) -> Result<(), CommandError> {
        let mut header = self.record.header().map_err(|error| CommandError { words: error.to_string() })?;
        let mut sbatch = submit::submitter(&self.environment, "sbatch");
        sbatch.arg("--parsable").args(excluded.map(|nodes| format!("--exclude={nodes}")));
        // A site's defaults were variables of the first submission.
        let SlurmOptions { partition, account, .. } = SlurmOptions::of(&self.plan.options);
        for (theirs, flag, own) in
            [("SLURM_JOB_PARTITION", "partition", partition), ("SLURM_JOB_ACCOUNT", "account", account)]
        {
            let used = self.environment.var(theirs).filter(|_| own.is_none());
            sbatch.args(used.map(|value| format!("--{flag}={value}")));
        }
        let reply = client::output(sbatch.arg(self.record.batch_script(&step_name(&header.launch.tag))))?;
        if let Ok(job) = submit::job_id(&reply) {
            header.launch.handle["job"] = job.clone().into();
            header.launch.backend_id = Some(job);
            log_failure!(self.record.write_header(&header), "cannot record the id of the follow-up job");
        }
        Ok(())
    }
}
