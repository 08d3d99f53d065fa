//! One launch in its cluster, as a client sees it.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::ResourceExt;
use kube::api::{DeleteParams, ListParams};
use runyard_backend::{Error, Intent, Launched, Result, Urgency};
use runyard_core::Plan;
use runyard_core::cause::Cause;
use runyard_core::log_failure;
use runyard_core::state::{self, State};
use runyard_record::{Launch, Record, read_json, replace_json};

use super::cluster::{Cluster, ClusterAddress, ask};
use super::names::{self, NodeSlot};
use super::pods;
use super::store::{self, ClusterStore};
use crate::observe::diagnosis;

const ADDRESS_NOTE: &str = "address.json";
/// The server at which `cancel` last found nothing of an older runyard's run.
const DOUBT_NOTE: &str = "not-found-at.json";
const ARCHITECTURE_NOTE: &str = "architecture";

#[derive(Clone)]
pub struct ClusterRun {
    pub cluster: Cluster,
    pub record: Record,
    pub plan: Arc<Plan>,
    pub launch: u32,
    pub tag: String,
    pub name: String,
    pub intent: Intent,
}

impl ClusterRun {
    pub fn new(cluster: Cluster, record: &Record, plan: Plan, launch: &Launch) -> Self {
        Self {
            cluster,
            record: record.clone(),
            name: names::launch(&plan.run_id, launch.number),
            plan: Arc::new(plan),
            launch: launch.number,
            tag: launch.tag.clone(),
            intent: Intent::Reconcile,
        }
    }

    pub async fn find(run: &Launched) -> Result<Self> {
        Self::find_to(run, Intent::Reconcile).await
    }

    pub async fn find_to(run: &Launched, intent: Intent) -> Result<Self> {
        let (found, is_certain) = Self::look_for(run, intent).await?;
        if is_certain { Ok(found) } else { Err(found.doubt()) }
    }

    /// A user who has been told that this cluster has nothing of the run can insist that it is the right one.
    pub async fn find_to_cancel(run: &Launched, urgency: Urgency) -> Result<Self> {
        let (found, is_certain) = Self::look_for(run, Intent::Reconcile).await?;
        if !is_certain {
            let (note, server) = (found.note(DOUBT_NOTE)?, &found.cluster.server);
            if urgency != Urgency::Immediate || read_json(&note).ok().as_ref() != Some(server) {
                replace_json(&note, server)?;
                return Err(found.doubt());
            }
            found.note_address(&found.cluster.full_address().await?)?;
        }
        Ok(found)
    }

    /// Also returns whether the cluster is known to be the run's.
    async fn look_for(run: &Launched, intent: Intent) -> Result<(Self, bool)> {
        let plan = run.record.plan()?;
        let known = noted_address(&run.record).or_else(|| run.handle());
        let address = known.clone().unwrap_or_else(|| ClusterAddress::of(&plan.options));
        let cluster = Cluster::reach(&address, &run.environment).await?;
        let found = Self { intent, ..Self::new(cluster, &run.record, plan, &run.header.launch) };
        let is_certain = known.is_none() || address.server.is_some() || found.confirm_cluster().await?;
        Ok((found, is_certain))
    }

    /// An older runyard did not note the server, so only the run's own objects show that this is its cluster.
    async fn confirm_cluster(&self) -> Result<bool> {
        let state = ask(self.cluster.api::<ConfigMap>().get_metadata_opt(&self.name)).await?;
        if state.is_some_and(|map| map.labels().get(names::TAG) == Some(&self.tag)) {
            // Without the note, the next command only asks again.
            log_failure!(
                self.note_address(&self.cluster.full_address().await?),
                "cannot note the cluster's address"
            );
            return Ok(true);
        }
        Ok(self.record.state()?.ended.is_some())
    }

    fn doubt(&self) -> Error {
        let id = &self.plan.run_id;
        let force = if self.record.kubernetes_dir().join(DOUBT_NOTE).exists() { " --force" } else { "" };
        Error::backend_with_help(
            format!(
                "the cluster at {} has nothing of {id}, whose record does not say which cluster it went to",
                self.cluster.server.url
            ),
            format!(
                "set KUBECONFIG as it was when the run was submitted; if it is, and the run's Job was deleted, use \
                 `runyard cancel{force} {id}`"
            ),
        )
    }

    /// Written before anything is made, so that the run is found though its client dies and the context changes.
    pub fn note_address(&self, address: &ClusterAddress) -> io::Result<()> {
        replace_json(&self.note(ADDRESS_NOTE)?, address)
    }

    pub fn note_architecture(&self, architecture: &str) -> io::Result<()> {
        std::fs::write(self.note(ARCHITECTURE_NOTE)?, architecture)
    }

    pub fn noted_architecture(&self) -> Option<String> {
        std::fs::read_to_string(self.record.kubernetes_dir().join(ARCHITECTURE_NOTE))
            .ok()
            .filter(|name| !name.is_empty())
    }

    /// The path of a file that this backend is to write in the record. A client that only reads is refused.
    pub fn note(&self, name: &str) -> io::Result<PathBuf> {
        if self.intent == Intent::Read {
            return Err(io::Error::other("this is a plain read"));
        }
        let dir = self.record.kubernetes_dir();
        match fs_err::create_dir(&dir) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
            _ => Ok(dir.join(name)),
        }
    }

    pub fn selector(&self) -> String {
        format!("{}={}", names::TAG, self.tag)
    }

    pub fn slots(&self) -> Vec<NodeSlot> {
        NodeSlot::all(&self.name, &self.plan)
    }

    pub fn store(&self) -> ClusterStore {
        ClusterStore { cluster: self.cluster.clone(), name: self.name.clone() }
    }

    /// Those that have been replaced too.
    pub async fn pods(&self) -> Result<Vec<Pod>> {
        Ok(self.cluster.list(&self.selector()).await?)
    }

    /// The record's state, brought up to date.
    pub async fn latest_state(&self) -> Result<State> {
        let recorded = self.record.state()?;
        if recorded.ended.is_some() {
            return Ok(recorded);
        }
        match self.cluster.get::<ConfigMap>(&self.name).await? {
            Some(map) => Ok(self.record_state(&store::state_in(&map)?)?),
            None => self.last_state().await,
        }
    }

    /// For a run whose Job has gone: the record's state, with the end that its agents left behind, if they did.
    pub async fn last_state(&self) -> Result<State> {
        let left = self.cluster.get::<ConfigMap>(&names::outcome(&self.name)).await?;
        match left.and_then(|map| store::state_in(&map).ok()) {
            Some(state) => Ok(self.record_state(&state)?),
            None => Ok(self.record.state()?),
        }
    }

    /// The later of the cluster's state and the record's. Unless this is a plain read, the record gets it.
    pub fn record_state(&self, theirs: &State) -> io::Result<State> {
        let age = |state: &State| {
            // A leader's last write gives up the lease.
            let renewed = state.lease.as_ref().map_or(jiff::Timestamp::MAX, |lease| lease.renewed);
            (state.ended.is_some(), state.epoch, renewed)
        };
        let merge = |ours: &mut State| {
            if ours.launch == theirs.launch && ours.ended.is_none() && age(theirs) >= age(ours) {
                let cancel = ours.cancel || theirs.cancel;
                *ours = theirs.clone();
                ours.cancel = cancel;
            }
        };
        if self.intent == Intent::Reconcile {
            return state::update(&mut self.record.store(), merge);
        }
        let mut state = self.record.state()?;
        merge(&mut state);
        Ok(state)
    }

    /// A deleted pod takes the reason with it, so that is noted while it can be seen.
    pub fn note_removal(&self, pod: &Pod) {
        if let (Some(node), Some(cause)) = (pods::node(pod), diagnosis::removal(pod)) {
            // Without the note, the cause is only less exact.
            log_failure!(
                self.note(&self.removal_note(node)).and_then(|path| replace_json(&path, &cause)),
                "cannot note why a pod was removed"
            );
        }
    }

    pub fn noted_removal(&self, node: u32) -> Option<Cause> {
        read_json(&self.record.kubernetes_dir().join(self.removal_note(node))).ok()
    }

    fn removal_note(&self, node: u32) -> String {
        format!("launch{}.node{node}.removal", self.launch)
    }

    pub async fn cancel(&self, urgency: Urgency) -> Result<()> {
        if let Some(state) = self.store().stop(urgency, store::cancel).await? {
            self.record_state(&state)?;
        }
        Ok(())
    }

    pub fn ask_for_stacks(&self) -> Result<u32> {
        Ok(state::update(&mut self.store(), |state| state.stacks_asked += 1)?.stacks_asked)
    }

    /// The cluster removes what these own.
    pub async fn delete(&self) -> Result<()> {
        let (how, which) = (DeleteParams::background(), ListParams::default().labels(&self.selector()));
        ask(self.cluster.api::<Job>().delete_collection(&how, &which)).await?;
        for name in [self.name.clone(), names::outcome(&self.name)] {
            let which = which.clone().fields(&format!("metadata.name={name}"));
            ask(self.cluster.api::<ConfigMap>().delete_collection(&how, &which)).await?;
        }
        Ok(())
    }
}

/// A resumed run goes where it went before, since its output is there.
pub fn address_of(record: &Record, plan: &Plan) -> ClusterAddress {
    noted_address(record).unwrap_or_else(|| ClusterAddress::of(&plan.options))
}

fn noted_address(record: &Record) -> Option<ClusterAddress> {
    read_json(&record.kubernetes_dir().join(ADDRESS_NOTE)).ok()
}
