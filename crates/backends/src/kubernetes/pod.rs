//! The agent's side: what it does in a pod before it joins its run.

use std::fs::{self, File};
use std::io::{self, BufWriter, Stdout, Write};
use std::path::Path;
use std::sync::Arc;

use futures_util::StreamExt;
use jiff::Timestamp;
use k8s_openapi::api::batch::v1::Job;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use runyard_agent::{Access, Config, Listen, Supply};
use runyard_core::Plan;
use runyard_core::record::{about, read_json};
use runyard_core::secret::Secret;
use runyard_core::transcript::Transcript;
use serde_json::json;

use super::cluster::{self, Cluster, ask, block_on};
use super::names::Seat;
use super::store::{self, ClusterStore};
use super::whole_lines::WholeLines;
use super::{bundle, mirror, names};
use crate::{Error, Result, Urgency, options};

/// Unpacks the code, makes the folders and connects to the run's store. It starts threads.
pub fn prepare(launch: u32, node: u32, listen: Listen) -> Result<Config> {
    let input = Path::new(names::INPUT_DIR);
    let plan: Plan = read_json(&input.join(names::PLAN_KEY))?;
    let secret = input.join(names::SECRET_KEY);
    let secret = fs::read_to_string(&secret).and_then(|text| Secret::new(&text)).map_err(about(&secret))?;
    let (code, home) = (Path::new(names::CODE_DIR), Path::new(names::HOME_DIR));
    bundle::unpack_code(input, code).map_err(about(code))?;
    if let Some(call) = plan.placement.call.as_deref().map(Path::new) {
        bundle::unpack_call(input, call).map_err(about(call))?;
    }
    fs::create_dir_all(home).map_err(about(home))?;
    let copy = open_output(&plan, launch, node).map_err(|error| {
        Error::backend_with_help(
            format!("cannot write to the output claim: {error}"),
            "run as a user who can, with `-o user=UID:GID`",
        )
    })?;

    let store =
        ClusterStore { cluster: block_on(Cluster::own())?, name: names::launch(&plan.run_id, launch) };
    // It is needed until the process ends.
    std::mem::forget(cluster::spawn(relay_requests(store.clone()))?);
    let keeps_usage = plan.options.get("samples") != Some(&false.into());
    let identity = missing_identity(&plan);
    let mut config =
        Config::new(Access::Store { store: Box::new(store), plan: Arc::new(plan), launch, listen }, secret);
    let log = NumberedLog { stdout: BufWriter::new(io::stdout()), copy, line: Vec::new(), count: 0 };
    config.streams = Some(Box::new(WholeLines::new(Transcript(log), keeps_usage)?));
    config.supply = Supply::Replenished;
    config.env.extend(identity);
    Ok(config)
}

/// PyTorch asks for a name and a home. A user that the image or a patch has chosen may have neither.
fn missing_identity(plan: &Plan) -> Vec<(String, String)> {
    let uid = nix::unistd::getuid().to_string();
    let passwd = fs::read_to_string("/etc/passwd").unwrap_or_default();
    if passwd.lines().any(|entry| entry.split(':').nth(2) == Some(&uid)) {
        return Vec::new();
    }
    let is_missing = |name: &str| {
        std::env::var(name).ok().is_none_or(|value| value == "/")
            && plan.roles.iter().all(|role| !role.env.contains_key(name))
    };
    let identity =
        [("USER", "runyard"), ("HOME", names::HOME_DIR)].into_iter().filter(|(name, _)| is_missing(name));
    identity.map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
}

/// Before the agent exits with a status other than 0. If the run has ended, its Job is to fail and replace no pod.
/// If that Job has been deleted, the run is cancelled, for its other Jobs would wait for this pod.
///
/// A Job that fails deletes the pods that still run, and their logs. So the limit is set where the last one passes it.
pub fn fail_job(launch: u32, node: u32) {
    let limit_failures = async {
        let plan: Plan = read_json(&Path::new(names::INPUT_DIR).join(names::PLAN_KEY))?;
        let (cluster, name) = (Cluster::own().await?, names::launch(&plan.run_id, launch));
        let has_ended = store::state_in(&ask(cluster.api().get(&name)).await?)?.ended.is_some();
        let Some(seat) = Seat::all(&name, &plan).into_iter().nth(node as usize) else { return Ok(()) };
        let job = ask(cluster.api::<Job>().get_opt(&seat.job)).await?;
        let Some(Job { spec, status, .. }) = job.filter(|job| job.metadata.deletion_timestamp.is_none())
        else {
            return ClusterStore { cluster, name }
                .stop(Urgency::Graceful, |state| state.cancel = true)
                .await
                .map(drop);
        };
        if !has_ended {
            return Ok(());
        }
        let (spec, status) = (spec.unwrap_or_default(), status.unwrap_or_default());
        let uncounted = status.uncounted_terminated_pods.and_then(|pods| pods.failed).unwrap_or_default();
        let limit = status.failed.unwrap_or(0) + uncounted.len() as i32 + spec.completions.unwrap_or(1) - 1;
        // Only the first agent to leave sees none of the others counted.
        if spec.backoff_limit.is_none_or(|theirs| limit < theirs) {
            cluster.patch::<Job>(&seat.job, json!({"spec": {"backoffLimit": limit}})).await?;
        }
        Ok(())
    };
    // If this fails, the next pod finds the run ended and tries again.
    let _ = block_on(limit_failures);
}

/// Makes the output folder. On a claim, returns a file for a copy of this pod's log.
fn open_output(plan: &Plan, launch: u32, node: u32) -> io::Result<Option<BufWriter<File>>> {
    let output = Path::new(&plan.placement.output_dir);
    fs::create_dir_all(output).map_err(about(output))?;
    if options::text(&plan.options, "output_claim").is_none() {
        return Ok(None);
    }
    let path =
        names::log_copy(&plan.run_id, launch, node, &std::env::var(names::POD_VARIABLE).unwrap_or_default());
    // The run goes on without a copy.
    let copy = fs::create_dir_all(names::logs_dir(&plan.run_id)).and_then(|()| File::create_new(path));
    Ok(copy.ok().map(BufWriter::new))
}

/// SIGTERM is the kubelet's, and means that this pod alone is being taken away.
async fn relay_requests(store: ClusterStore) {
    let (mut changes, mut relayed) = (store.changes(), (None, 0));
    while let Some(map) = changes.next().await {
        let (stop, stacks) =
            (store::stop_in(&map), store::state_in(&map).map_or(0, |state| state.stacks_asked));
        if stop > relayed.0 {
            let _ = kill(
                Pid::this(),
                if stop == Some(Urgency::Immediate) { Signal::SIGQUIT } else { Signal::SIGINT },
            );
        } else if stacks > relayed.1 {
            let _ = kill(Pid::this(), Signal::SIGURG);
        }
        relayed = (stop.max(relayed.0), stacks);
    }
}

/// Numbers the transcript's lines for [`mirror`]. The copy also has the times that the cluster adds to a pod's log.
struct NumberedLog {
    stdout: BufWriter<Stdout>,
    /// Given up at its first failure, so that line N of it is always the line numbered N.
    copy: Option<BufWriter<File>>,
    line: Vec<u8>,
    count: u64,
}

impl Write for NumberedLog {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        for part in bytes.split_inclusive(|byte| *byte == b'\n') {
            if self.line.is_empty() {
                self.count += 1;
                write!(self.line, "{} ", self.count)?;
            }
            self.line.extend_from_slice(part);
            if part.ends_with(b"\n") {
                let line = &self.line;
                self.copy.take_if(|copy| {
                    write!(copy, "{} ", Timestamp::now()).and_then(|()| copy.write_all(line)).is_err()
                });
                let written = self.stdout.write_all(line);
                self.line.clear();
                written?;
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.copy.take_if(|copy| copy.flush().is_err());
        self.stdout.flush()
    }
}

impl Drop for NumberedLog {
    fn drop(&mut self) {
        let _ = writeln!(self, "{}", mirror::END).and_then(|()| self.flush());
    }
}
