//! Asks Slurm once about many runs, and explains the ends that their records do not.

use std::cell::LazyCell;
use std::collections::{BTreeSet, HashMap};

use itertools::Itertools;
use jiff::Timestamp;
use runyard_backend::request::text;
use runyard_backend::{Error, Launched, Nodes, Result};
use runyard_core::cause::{Cause, CauseKind};
use runyard_core::state::Outcome;
use runyard_host::Environment;

use super::client::{self, CommandError};
use super::replies::{self, SlurmJob};
use super::script::{CANNOT_START, step_name, unshared};
use super::{Handle, container, element};

/// NFS may hide another host's new file this long (`acdirmax`).
const NFS_DELAY_SECONDS: i64 = 60;
/// Three renewals of the lease.
const FRESH_SECONDS: i64 = 30;

type Answer<T> = Result<T, CommandError>;

/// Asking by id would fail outright on one job that Slurm has forgotten, so this asks by user.
fn queue(environment: &Environment, users: &str) -> Answer<Vec<SlurmJob>> {
    let format = "--Format=JobID:|,HetJobID:|,State:|,Reason:|,EndTime:|,PreemptTime:|,ArrayJobID:|,ArrayTaskID:|,Command:";
    let user = format!("--user={users}");
    let arguments = ["--noheader", "--all", "--array", "--states=all", &user, format];
    Ok(replies::queue(&client::run(environment, "squeue", &arguments)?, element::label))
}

/// Only steps that are running are listed.
fn steps(environment: &Environment, users: &str) -> Answer<Vec<SlurmJob>> {
    let arguments = ["--noheader", "--all", "--steps", &format!("--user={users}"), "--format=%i|%j"];
    Ok(replies::steps(&client::run(environment, "squeue", &arguments)?))
}

/// Empty where the cluster keeps no accounts.
fn accounts(environment: &Environment, ids: &[String]) -> Vec<SlurmJob> {
    let jobs = format!("--jobs={}", ids.iter().map(|id| element::whole(id)).sorted().dedup().join(","));
    let arguments =
        ["--noheader", "--parsable2", "--allocations", "--format=JobIDRaw,JobID,State,End", &jobs];
    // Unlike the other commands, it does not read the variable.
    let cluster = environment.non_empty(client::CLUSTERS).map(|name| format!("--clusters={name}"));
    let arguments = Vec::from_iter(arguments.into_iter().chain(cluster.as_deref()));
    let reply = client::run(environment, "sacct", &arguments).unwrap_or_default();
    replies::accounts(&reply)
}

fn tagged<'a>(jobs: &'a [SlurmJob], tag: &str) -> Vec<&'a SlurmJob> {
    let name = step_name(tag);
    jobs.iter().filter(|job| job.label.contains(&name)).collect()
}

/// By the tag in their labels, since a sweep asks about thousands.
fn by_tag(jobs: Vec<SlurmJob>) -> HashMap<String, Vec<SlurmJob>> {
    jobs.into_iter().into_group_map_by(|job| {
        let name = job.label.rsplit_once(&step_name("")).map_or("", |(_, name)| name);
        name.chars().take_while(char::is_ascii_hexdigit).collect()
    })
}

fn ids<'a>(jobs: impl IntoIterator<Item = &'a SlurmJob>) -> Vec<String> {
    let ids: BTreeSet<(usize, &String)> = jobs.into_iter().map(|job| (job.id.len(), &job.id)).collect();
    ids.into_iter().map(|(_, id)| id.clone()).collect()
}

/// The oldest first.
pub(super) fn jobs_tagged(environment: &Environment, tag: &str) -> Answer<Vec<String>> {
    Ok(ids(tagged(&queue(environment, &client::user().to_string())?, tag)))
}

fn user_of(run: &Launched) -> u32 {
    run.handle::<Handle>().map_or_else(client::user, |handle| handle.user)
}

fn is_borrowed(run: &Launched) -> bool {
    run.handle::<Handle>().is_some_and(|handle| handle.borrowed)
}

/// The run's own jobs or steps. An id from the record alone might by now be another job's.
pub(super) fn live_ids(run: &Launched) -> Result<Vec<String>> {
    let user = user_of(run).to_string();
    let listed = client::with_retry(|| {
        if is_borrowed(run) { steps(&run.environment, &user) } else { queue(&run.environment, &user) }
    })?;
    Ok(ids(tagged(&listed, run.tag()).into_iter().filter(|job| !job.has_ended())))
}

/// Whether the run's job waits in the queue or is suspended, whatever its record says.
pub(super) fn is_queued(run: &Launched) -> bool {
    matches!(all(&run.environment, &[run]).pop(), Some(Ok(Nodes::Pending(_))))
}

fn users_of(runs: &[&Launched]) -> String {
    runs.iter().map(|run| user_of(run).to_string()).sorted().dedup().join(",")
}

/// The jobs of all these runs, for one question.
pub(super) fn live_jobs(environment: &Environment, runs: &[&Launched]) -> Result<Vec<String>> {
    if runs.is_empty() {
        return Ok(Vec::new());
    }
    let listed = by_tag(client::with_retry(|| queue(environment, &users_of(runs)))?);
    Ok(ids(runs.iter().filter_map(|run| listed.get(run.tag())).flatten().filter(|job| !job.has_ended())))
}

pub(super) fn all(environment: &Environment, runs: &[&Launched]) -> Vec<Result<Nodes>> {
    let users = users_of(runs);
    let queue = LazyCell::new(|| queue(environment, &users).map(by_tag));
    let steps = LazyCell::new(|| steps(environment, &users).map(by_tag));
    let listed = |run: &Launched| {
        let jobs = if is_borrowed(run) { &*steps } else { &*queue };
        let jobs = jobs.as_ref().map_err(|failure| Error::from(failure.clone()))?;
        Ok::<_, Error>(jobs.get(run.tag()).map_or(&[][..], Vec::as_slice))
    };
    let cluster = LazyCell::new(|| client::cluster(environment));
    let accounts = LazyCell::new(|| {
        let forgotten = runs.iter().filter(|run| listed(run).is_ok_and(|jobs| jobs.is_empty()));
        accounts(
            environment,
            &forgotten.filter_map(|run| Some(run.handle::<Handle>()?.job)).collect::<Vec<_>>(),
        )
    });

    let observe = |run: &&Launched| {
        let jobs = listed(run)?;
        if let Some(waiting) =
            jobs.iter().find(|job| ["PENDING", "CONFIGURING", "EXPEDITING"].contains(&job.state.as_str()))
        {
            return Ok(Nodes::Pending(pending_reason(waiting)));
        }
        if let Some(held) =
            jobs.iter().find(|job| ["REQUEUE_HOLD", "SPECIAL_EXIT", "RESV_DEL_HOLD"].contains(&&*job.state))
        {
            return Ok(Nodes::Pending(Some(format!(
                "{} (it is held until `scontrol release {}`)",
                held.state, held.id
            ))));
        }
        if jobs.iter().any(|job| ["SUSPENDED", "STOPPED"].contains(&job.state.as_str())) {
            return Ok(Nodes::Pending(Some("Slurm has suspended the job".to_owned())));
        }
        if jobs.iter().any(|job| !job.has_ended()) {
            return Ok(Nodes::Alive);
        }
        let job = match (jobs.iter().max_by_key(|job| job.ended), run.handle::<Handle>()) {
            (Some(job), _) => Some(job),
            (None, Some(Handle { cluster: Some(theirs), .. }))
                if cluster.as_ref().is_some_and(|ours| *ours != theirs) =>
            {
                return Err(Error::backend(format!("this run is on the cluster {theirs}")));
            }
            (None, Some(handle)) if !handle.borrowed && has_fresh_lease(run)? => return Ok(Nodes::Alive),
            (None, Some(handle)) => {
                // An array that was cancelled whole is at first listed as one job.
                let ids = [&handle.job, element::whole(&handle.job)];
                accounts.iter().find(|job| ids.contains(&&*job.id) && job.has_ended())
            }
            (None, None) => None,
        };
        ended(run, job)
    };
    runs.iter().map(observe).collect()
}

/// Slurm lists a job for minutes after its end. So one that is missing while its leader still writes has not ended.
fn has_fresh_lease(run: &Launched) -> Result<bool> {
    let state = run.record.state()?;
    let lease = state.lease.filter(|_| state.ended.is_none());
    Ok(lease
        .is_some_and(|lease| Timestamp::now().duration_since(lease.renewed).as_secs().abs() < FRESH_SECONDS))
}

fn pending_reason(job: &SlurmJob) -> Option<String> {
    let meaning = match job.reason.as_str() {
        "None" | "" => return None,
        "Resources" => "waiting for nodes to be free",
        "Priority" => "other jobs go first",
        "PartitionTimeLimit" => "it asks for more time than the partition allows, so it will never start",
        "PartitionNodeLimit" | "PartitionConfig" => {
            "it asks for more than the partition has, so it will never start"
        }
        "JobArrayTaskLimit" | "Dependency" if job.id.contains('_') => "it waits for its turn in the sweep",
        "BeginTime" => "Slurm holds a job back for a while after a requeue, or until --begin",
        "JobHeldUser" | "JobHeldAdmin" => "it is held",
        other => return Some(other.to_owned()),
    };
    Some(format!("{} ({meaning})", job.reason))
}

/// No agent is left. `job` is what Slurm still knows.
fn ended(run: &Launched, job: Option<&SlurmJob>) -> Result<Nodes> {
    let state = run.record.state()?;
    let heard = job.and_then(|job| job.ended).or(state.lease.as_ref().map(|lease| lease.renewed.as_second()));
    if state.ended.is_none()
        && shows_writes_late(run)
        && heard.is_some_and(|heard| Timestamp::now().as_second() < heard + NFS_DELAY_SECONDS)
    {
        return Ok(Nodes::Alive);
    }
    let log = std::fs::read(run.record.backend_log(run.header.launch.number)).ok();
    let log = log.as_deref().map(String::from_utf8_lossy);
    let failed = |kind, message: &str| Some(Outcome::Failed(Cause::new(kind, message)));
    if let Some(refusal) =
        log.iter().flat_map(|log| log.lines()).find_map(|line| line.strip_prefix(CANNOT_START))
    {
        return Ok(Nodes::Gone(failed(CauseKind::Start, refusal)));
    }
    let state_in_slurm = match job.map_or("", |job| &job.state) {
        // Only the step has run out of memory, and srun says so.
        "FAILED" | "" if log.as_ref().is_some_and(|log| log.contains(": Out Of Memory")) => "OUT_OF_MEMORY",
        other => other,
    };
    Ok(Nodes::Gone(match state_in_slurm {
        "CANCELLED" => Some(Outcome::Cancelled),
        "TIMEOUT" | "DEADLINE" => Some(Outcome::Failed(out_of_time())),
        "PREEMPTED" => failed(CauseKind::Preempted, "Slurm preempted the job"),
        "NODE_FAIL" | "BOOT_FAIL" => failed(CauseKind::NodeLost, "Slurm ended the job because a node failed"),
        "OUT_OF_MEMORY" => failed(CauseKind::Oom, "Slurm ended the job because it ran out of memory"),
        "FAILED" | "COMPLETED" if log.is_none() => {
            failed(CauseKind::Start, &unshared(&text(run.record.dir())))
        }
        // Slurm has forgotten a job that it had in its queue.
        "" if state.is_requeued() => Some(Outcome::Cancelled),
        // The job's status only repeats the end that the agents or the batch script have recorded.
        "FAILED" | "COMPLETED" if state.ended.is_some() => None,
        "FAILED" | "COMPLETED" if state.progress.waiting.is_some() => state.progress.waiting.map(|wait| {
            let message = format!("{}; the job could not be requeued from its node", wait.cause.message);
            Outcome::Failed(Cause::new(wait.cause.kind, message))
        }),
        "FAILED" | "COMPLETED" if state.lease.is_none() => {
            let has_image = run.record.plan()?.roles.iter().any(|role| role.image.is_some());
            if let Some(failure) = log.as_deref().filter(|_| has_image).and_then(container::failure) {
                return Ok(Nodes::Gone(failed(CauseKind::Start, &failure)));
            }
            let advice = if has_image {
                "; if the image's entry point does not run its arguments, use `-o entrypoint=false`"
            } else {
                ""
            };
            failed(CauseKind::Start, &format!("the job ended before any agent had started{advice}"))
        }
        _ => None,
    }))
}

pub(super) fn out_of_time() -> Cause {
    Cause::new(
        CauseKind::Timeout,
        "Slurm ended the job at its time limit; with --allocation-time it would be requeued",
    )
}

fn shows_writes_late(run: &Launched) -> bool {
    use nix::sys::statfs::{FUSE_SUPER_MAGIC, NFS_SUPER_MAGIC, statfs};
    statfs(run.record.dir())
        .is_ok_and(|mount| [NFS_SUPER_MAGIC, FUSE_SUPER_MAGIC].contains(&mount.filesystem_type()))
}
