//! Nodes as pods of Indexed Jobs.
//!
//! Pods share no folder with the client. The run's store is a ConfigMap and its streams are pod logs, and the client
//! copies both into the record. [`files`] keeps what workers write.

mod api;
pub mod files;
pub mod in_cluster;
mod logs;
mod observe;
mod options;
pub mod pod;
mod render;
pub mod submit;

use std::os::unix::net::UnixStream;
use std::path::Path;

use runyard_backend::batch::{Batch, Queue, cancel_each};
use runyard_backend::{
    Backend, Batches, Capabilities, Description, Files, Folders, Health, Images, Intent, Launched, Live,
    Nodes, Quiet, Reporter, Request, Result, Submitted, Urgency, Wake, Watch,
};
use runyard_core::Plan;
use runyard_core::job::Options;
use runyard_core::plan::Placement;
use runyard_core::state::State;
use runyard_host::Environment;
use runyard_record::Record;

use self::api::cluster::{Cluster, ClusterAddress, block_on};
use self::api::run::ClusterRun;
use self::files::Keeping;
use self::logs::Logs;
use self::render::manifests::Manifests;

/// Reads one object from the cluster that a run with these options would go to. `path` is given the namespace.
pub fn fetch_object(
    options: &Options,
    environment: &Environment,
    path: impl FnOnce(&str) -> String,
) -> Result<Option<serde_json::Value>> {
    block_on(async {
        let cluster = Cluster::connect(&ClusterAddress::of(options), environment).await?;
        Ok(cluster.fetch(&path(&cluster.namespace)).await?)
    })
}

#[derive(Clone)]
pub struct Kubernetes(pub Environment);

impl Backend for Kubernetes {
    fn describe(&self) -> Result<Description> {
        let mut capabilities = Capabilities::remote(Images::Required);
        capabilities.shared_folder = false;
        Ok(Description::new(
            "Pods of a Kubernetes cluster",
            capabilities,
            options::KubernetesOptions::specs(),
        ))
    }

    fn probe(&self, options: &Options) -> Health {
        block_on(observe::probe::examine(options, &self.0)).unwrap_or_else(Health::from)
    }

    fn place(&self, run_id: &str, _: &Options, placement: &mut Placement) {
        let takes_snapshot = Path::new(&placement.work_dir).ends_with(Path::new(run_id).join("code"));
        // With no snapshot, the code is the image's, and so is the working folder.
        placement.work_dir = if takes_snapshot { api::names::CODE_DIR } else { "." }.to_owned();
        placement.call = placement.call.take().map(|_| api::names::CALL_FILE.to_owned());
        placement.output_dir = api::names::output_dir(run_id);
    }

    fn cluster(&self, options: &Options) -> Result<Option<String>> {
        // With no kubeconfig, a dry run still works, and a submission says what is wrong.
        Ok(block_on(api::cluster::identity(&ClusterAddress::of(options), &self.0)).ok())
    }

    fn render(&self, request: &Request<'_>) -> Result<String> {
        Manifests::new(request)?.to_yaml()
    }

    fn submit(&self, request: &Request<'_>) -> Result<Submitted> {
        let manifests = Manifests::new(request)?;
        block_on(submit::submit(request, &manifests))
    }

    fn queue(&self, _: &Options) -> Queue {
        Queue::Cluster
    }

    fn observe(&self, runs: &[&Launched]) -> Vec<Result<Nodes>> {
        observe::observe(runs, Intent::Read)
    }

    fn reconcile(&self, runs: &[&Launched]) -> Vec<Result<Nodes>> {
        observe::observe(runs, Intent::Reconcile)
    }

    fn cancel(&self, run: &Launched, urgency: Urgency) -> Result<()> {
        block_on(async { ClusterRun::find_to_cancel(run, urgency).await?.cancel(urgency).await })
    }

    fn release(&self, run: &Launched) -> Result<()> {
        block_on(async {
            let run = ClusterRun::find(run).await?;
            files::fetch::fetch(&run, &Quiet).await?;
            Logs::new(&run).finish().await?;
            run.delete().await
        })
    }

    fn files(&self) -> &dyn Files {
        self
    }

    fn live(&self) -> &dyn Live {
        self
    }

    fn batches(&self) -> Option<&dyn Batches> {
        Some(self)
    }
}

impl Files for Kubernetes {
    fn folders(&self, plan: &Plan, record: &Record) -> Folders {
        files::folders(plan, record)
    }

    fn journal_warning(&self, plan: &Plan) -> Option<&'static str> {
        (!plan.keeps_files && !files::has_claim(plan)).then_some(
            "with no output claim there is no journal, so a resume or the loss of the leader's pod runs every task again; \
             keep one with `-o output_claim=NAME`",
)
    }

    fn fetch_files(&self, run: &Launched, reporter: &dyn Reporter) -> Result<()> {
        if !files::fetch::is_needed(&run.record.plan()?)
            || files::fetch::is_done(&run.record, run.header.launch.number)
        {
            return Ok(());
        }
        block_on(async { files::fetch::fetch(&ClusterRun::find(run).await?, reporter).await })
    }

    fn fetch_logs(&self, run: &Launched) -> Result<()> {
        block_on(async { Logs::new(&ClusterRun::find(run).await?).fetch().await })
    }

    fn copy_output(
        &self,
        run: &Launched,
        path: &Path,
        destination: &Path,
        reporter: &dyn Reporter,
    ) -> Result<()> {
        let plan = run.record.plan()?;
        if Keeping::of(&plan) == Keeping::AtHome
            && files::fetch::is_done(&run.record, run.header.launch.number)
        {
            return files::copy::from_home(&plan, &run.record, path, destination);
        }
        block_on(async {
            files::copy::copy(&ClusterRun::find(run).await?, path, destination, reporter).await
        })
    }

    fn remove_output(&self, run: &Launched, _: &dyn Reporter) -> Result<()> {
        if !files::has_claim(&run.record.plan()?) {
            return Ok(());
        }
        block_on(async { files::copy::remove(&ClusterRun::find(run).await?).await })
    }
}

impl Live for Kubernetes {
    fn read_state(&self, run: &Launched) -> Result<Option<State>> {
        block_on(async { ClusterRun::find_to(run, Intent::Read).await?.latest_state().await }).map(Some)
    }

    fn ask_for_stacks(&self, run: &Launched) -> Result<u32> {
        block_on(ClusterRun::find(run))?.ask_for_stacks()
    }

    fn watch(&self, run: &Launched, wake: Wake) -> Result<Option<Watch>> {
        let run = block_on(ClusterRun::find(run))?;
        Ok(Some(Box::new(api::cluster::spawn(observe::follow::follow(run, wake))?)))
    }

    fn tunnel(&self, run: &Launched, node: u32, port: u16) -> Result<Option<UnixStream>> {
        block_on(async { api::tunnel::open(&ClusterRun::find(run).await?, node, port).await }).map(Some)
    }
}

impl Batches for Kubernetes {
    fn render_batch(&self, batch: &Batch<'_>) -> Result<String> {
        submit::batch::render(batch)
    }

    fn submit_batch(&self, batch: &Batch<'_>, accept: &mut dyn FnMut(Submitted)) -> Result<()> {
        block_on(submit::batch::submit(batch, accept))
    }

    fn cancel_all(&self, runs: &[&Launched], urgency: Urgency) -> Result<()> {
        // The last first, so that none starts in the place of one before it.
        cancel_each(self, &Vec::from_iter(runs.iter().rev().copied()), urgency)?;
        block_on(submit::batch::close_throttles(runs))
    }
}
