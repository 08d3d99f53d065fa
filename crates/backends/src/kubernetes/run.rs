//! One launch in its cluster, as a client sees it.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::api::{DeleteParams, ListParams};
use runyard_core::Plan;
use runyard_core::cause::Cause;
use runyard_core::record::{Launch, Record, about, read_json, replace_json};
use runyard_core::state::{self, State, Store};

use super::cluster::{Address, Cluster, ask};
use super::names::{self, Seat};
use super::store::{self, ClusterStore};
use super::{diagnosis, pods};
use crate::{Launched, Result, Urgency};

#[derive(Clone)]
pub struct ClusterRun {
    pub cluster: Cluster,
    pub record: Record,
    pub plan: Arc<Plan>,
    pub launch: u32,
    pub tag: String,
    pub name: String,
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
        }
    }

    pub async fn find(run: &Launched) -> Result<Self> {
        let plan = run.record.plan()?;
        let address = run.handle().unwrap_or_else(|| address_of(&run.record, &plan));
        Ok(Self::new(Cluster::connect(&address).await?, &run.record, plan, &run.header.launch))
    }

    /// Written before anything is made, so that the run is found though its client dies and the context changes.
    pub fn note_address(&self) -> io::Result<()> {
        replace_json(&self.note("address.json")?, &self.cluster.address())
    }

    /// The path of a file that this backend keeps in the record.
    pub fn note(&self, name: &str) -> io::Result<PathBuf> {
        let dir = notes_dir(&self.record);
        match std::fs::create_dir(&dir) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(about(&dir)(error)),
            _ => Ok(dir.join(name)),
        }
    }

    pub fn selector(&self) -> String {
        format!("{}={}", names::TAG, self.tag)
    }

    pub fn seats(&self) -> Vec<Seat> {
        Seat::all(&self.name, &self.plan)
    }

    pub fn store(&self) -> ClusterStore {
        ClusterStore { cluster: self.cluster.clone(), name: self.name.clone() }
    }

    /// Those that have been replaced too.
    pub async fn pods(&self) -> Result<Vec<Pod>> {
        Ok(self.cluster.list(&self.selector()).await?)
    }

    pub fn recorded_state(&self) -> io::Result<State> {
        Ok(self.record.store().load()?.state)
    }

    /// Copies the cluster's state into the record, unless another client has put a later one there.
    pub fn record_state(&self, theirs: &State) -> io::Result<State> {
        let age = |state: &State| {
            // A lead's last write gives up the lease.
            let renewed = state.lease.as_ref().map_or(jiff::Timestamp::MAX, |lease| lease.renewed);
            (state.ended.is_some(), state.epoch, renewed)
        };
        state::update(&mut self.record.store(), |ours| {
            if ours.launch == theirs.launch && ours.ended.is_none() && age(theirs) >= age(ours) {
                let cancel = ours.cancel || theirs.cancel;
                *ours = theirs.clone();
                ours.cancel = cancel;
            }
        })
    }

    /// A deleted pod takes the reason with it, so that is noted while it can be seen.
    pub fn note_removal(&self, pod: &Pod) {
        if let (Some(node), Some(cause)) = (pods::node(pod), diagnosis::removal(pod)) {
            // Without the note, the cause is only less exact.
            let _ = self.removal_note(node).and_then(|path| replace_json(&path, &cause));
        }
    }

    pub fn noted_removal(&self, node: u32) -> Option<Cause> {
        read_json(&self.removal_note(node).ok()?).ok()
    }

    fn removal_note(&self, node: u32) -> io::Result<PathBuf> {
        self.note(&format!("launch{}.node{node}.removal", self.launch))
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
        let which = which.fields(&format!("metadata.name={}", self.name));
        ask(self.cluster.api::<ConfigMap>().delete_collection(&how, &which)).await?;
        Ok(())
    }
}

fn notes_dir(record: &Record) -> PathBuf {
    record.dir().join("kubernetes")
}

/// A resumed run goes where it went before, since its output is there.
pub fn address_of(record: &Record, plan: &Plan) -> Address {
    read_json(&notes_dir(record).join("address.json")).unwrap_or_else(|_| Address::of(&plan.options))
}
