//! The agent's side: what it does in a pod before it joins its run, and after.

pub(crate) mod input;
mod log;
pub(crate) mod whole_lines;

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::ConfigMap;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use runyard_backend::{Error, Result, Urgency};
use runyard_core::Plan;
use runyard_core::job::Webhook;
use runyard_core::secret::Secret;
use runyard_core::state::{State, Store};
use runyard_core::streams::Streams;
use runyard_core::transcript::Transcript;
use runyard_record::with_path;
use serde_json::json;

use self::input::{plan, secret, webhook};
use self::log::{LineCount, SharedLog};
use self::whole_lines::WholeLines;
use crate::api::cluster::{self, Cluster, ask, block_on};
use crate::api::names::{self, NodeSlot};
use crate::api::store::{self, ClusterStore};
use crate::files::work::WorkFolder;
use crate::files::{self, Keeping, sidecar, successor};
use crate::options::KubernetesOptions;
use crate::render::bundle;

/// How long a new RoleBinding may take to reach every API server.
const RIGHTS_TIME: Duration = Duration::from_secs(15);

/// What the pod's agent is started with.
pub struct AgentInput {
    pub plan: Plan,
    pub secret: Secret,
    pub webhook: Option<Webhook>,
    pub store: Box<dyn Store>,
    pub streams: Box<dyn Streams + Send>,
    pub env: Vec<(String, String)>,
    pub tasks_dir: Option<PathBuf>,
}

/// What an agent shares with those that replace it in its pod. It is made before the agent's processes part.
pub struct Container {
    plan: Plan,
    lines: LineCount,
}

impl Container {
    pub fn open() -> io::Result<Self> {
        let plan = plan()?;
        // It must stay locked until the last of those processes ends.
        std::mem::forget((Keeping::of(&plan) == Keeping::AtHome).then(sidecar::announce_agent).transpose()?);
        Ok(Self { plan, lines: LineCount::new()? })
    }
}

/// Unpacks the code, makes the folders and connects to the run's store. It starts threads.
pub fn prepare(
    Container { mut plan, lines }: Container,
    launch: u32,
    node: u32,
    is_replacement: bool,
) -> Result<(AgentInput, PodCleanup)> {
    let secret = secret()?;
    let (input, home) = (Path::new(names::INPUT_DIR), Path::new(names::HOME_DIR));
    if let Some(call) = plan.placement.call.as_deref().map(Path::new).filter(|_| !is_replacement) {
        bundle::unpack_call(input, call).map_err(with_path(call))?;
    }
    fs_err::create_dir_all(home)?;
    fs_err::create_dir_all(&plan.placement.output_dir).map_err(|error| {
        Error::backend_with_help(
            format!("cannot write to the output claim: {error}"),
            "run as a user who can, with `-o user=UID:GID`; for a new volume beside other writable claims, mount those `:ro` for one run",
        )
    })?;
    let mut work = WorkFolder::prepare(&mut plan, launch, node, is_replacement).map_err(|error| {
        Error::backend_with_help(
            format!("cannot make the working folder: {error}"),
            "if the output claim cannot hold it, `--output-dir none` leaves it in the pod",
        )
    })?;
    // The journal of tasks is of use only where every pod that may lead finds it.
    let has_journal = files::has_claim(&plan)
        || (plan.keeps_files
            && plan.nodes() == 1
            && plan.tasks.as_ref().is_some_and(|tasks| !tasks.takes_calls));
    let tasks_dir = has_journal.then(|| Path::new(&plan.placement.output_dir).join(".tasks"));

    let store =
        ClusterStore { cluster: block_on(Cluster::own())?, name: names::launch(&plan.run_id, launch) };
    block_on(check_rights(&store))?;
    if Keeping::of(&plan) == Keeping::AtHome {
        if !is_replacement {
            successor::take_over(&store, &plan, node, &mut work)?;
        }
        plan.placement.needs_its_nodes = files::why_pods_must_stay(&plan);
    }
    work.enter()?;
    // It is needed until the process ends.
    std::mem::forget(cluster::spawn(relay_requests(store.clone()))?);
    let keeps_usage = KubernetesOptions::of(&plan.options).samples != Some(false);
    let identity = missing_identity(&plan);
    let copy =
        (plan.keeps_files || files::has_claim(&plan)).then(|| lines.open_copy(&plan.run_id, launch, node));
    let copy = copy
        .and_then(|it| it.inspect_err(|error| tracing::debug!(%error, "keeping no copy of the log")).ok());
    let log = SharedLog::new(lines, copy);
    let departure = PodCleanup {
        _log: log.clone(),
        store: store.clone(),
        slot: NodeSlot::all(&store.name, &plan).into_iter().nth(node as usize),
        work,
    };
    let streams = Box::new(WholeLines::new(Transcript(log), keeps_usage)?);
    Ok((
        AgentInput {
            plan,
            secret,
            webhook: webhook()?,
            store: Box::new(store),
            streams,
            env: identity,
            tasks_dir,
        },
        departure,
    ))
}

/// An agent waits for a store that fails, but an account that has no right to it would wait for ever.
async fn check_rights(store: &ClusterStore) -> Result<()> {
    let began = Instant::now();
    loop {
        match ask(store.cluster.api::<ConfigMap>().get_metadata(&store.name)).await {
            Err(error) if error.code == Some(403) && began.elapsed() > RIGHTS_TIME => {
                return Err(Error::backend_with_help(
                    format!("Kubernetes refused: {}", error.message),
                    "have the pods' service account given the rights in runyard's deploy/kubernetes/account.yaml",
                ));
            }
            Err(error) if error.code == Some(403) => tokio::time::sleep(cluster::RECONNECT_PAUSE).await,
            _ => return Ok(()),
        }
    }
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

/// What is left to do when the agent has run.
pub struct PodCleanup {
    store: ClusterStore,
    slot: Option<NodeSlot>,
    work: WorkFolder,
    /// A client deletes the run's objects once the log has ended, so it ends only after the departure.
    _log: SharedLog,
}

impl PodCleanup {
    /// `status` is the one that the agent is to exit with.
    pub fn leave(self, status: u8) -> io::Result<()> {
        let ClusterStore { cluster, name } = &self.store;
        let state = block_on(async { store::state_in(&ask(cluster.api().get(name)).await?) }).ok();
        let ended = state.as_ref().filter(|state| state.ended.is_some());
        // Without it, the end is known only until the Job expires.
        if ended.is_some_and(|state| block_on(self.keep_outcome(state)).is_err()) {
            tracing::debug!("cannot keep the outcome beyond the Job");
        }
        let saved = self.work.leave(ended.is_some());
        // If this fails, the next pod finds the run ended and tries again.
        if status != 0 && state.is_some() && block_on(self.fail_job(ended.is_some())).is_err() {
            tracing::debug!("cannot fail the Job");
        }
        saved
    }

    async fn keep_outcome(&self, state: &State) -> Result<()> {
        let patch = json!({"metadata": {"ownerReferences": null}, "data": store::data(state)?});
        Ok(self.store.cluster.patch::<ConfigMap>(&names::outcome(&self.store.name), patch).await.map(drop)?)
    }

    /// If the run has ended, its Job is to fail and replace no pod. If that Job has been deleted, the run is
    /// cancelled, for its other Jobs would wait for this pod.
    ///
    /// A Job that fails deletes the pods that still run, and their logs. So the limit is set where the last one passes it.
    async fn fail_job(&self, has_ended: bool) -> Result<()> {
        let (Some(slot), cluster) = (&self.slot, &self.store.cluster) else { return Ok(()) };
        let job = ask(cluster.api::<Job>().get_opt(&slot.job)).await?;
        let Some(Job { spec, status, .. }) = job.filter(|job| job.metadata.deletion_timestamp.is_none())
        else {
            return self.store.stop(Urgency::Graceful, |state| state.cancel = true).await.map(drop);
        };
        if !has_ended {
            return Ok(());
        }
        let (spec, status) = (spec.unwrap_or_default(), status.unwrap_or_default());
        let uncounted = status.uncounted_terminated_pods.and_then(|pods| pods.failed).unwrap_or_default();
        let limit = status.failed.unwrap_or(0) + uncounted.len() as i32 + spec.completions.unwrap_or(1) - 1;
        // Only the first agent to leave sees none of the others counted.
        if spec.backoff_limit.is_none_or(|theirs| limit < theirs) {
            cluster.patch::<Job>(&slot.job, json!({"spec": {"backoffLimit": limit}})).await?;
        }
        Ok(())
    }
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
