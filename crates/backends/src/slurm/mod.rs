//! Nodes from Slurm: a batch job, or steps in the allocation that the client is already in.

mod array;
mod client;
mod container;
mod detour;
mod element;
mod flags;
mod handle;
mod observe;
mod options;
mod replies;
pub mod requeue;
mod script;
mod submit;

use std::net::SocketAddr;
use std::os::unix::net::UnixStream;

use runyard_backend::batch::{self, Batch, Queue};
use runyard_core::Site;

use runyard_backend::{
    Backend, Batches, Capabilities, Description, Error, Health, Images, Launched, Live, Nodes, Request,
    Result, Submitted, Urgency,
};
use runyard_core::job::Options;
use runyard_core::plan::Placement;
use runyard_core::state::Outcome;
use runyard_host::Environment;

use self::handle::Handle;
use self::options::{ImageTool, SlurmOptions};
use self::script::BatchScript;

#[derive(Clone)]
pub(crate) struct Slurm(pub Environment);

impl Backend for Slurm {
    fn describe(&self) -> Result<Description> {
        let (capabilities, options) = (Capabilities::remote(Images::Optional), SlurmOptions::specs());
        Ok(Description::new("A Slurm cluster, with a folder that its nodes share", capabilities, options))
    }

    fn site_defaults(&self, site: &Site) -> Options {
        site.slurm_defaults()
    }

    fn apply_site(&self, site: &Site, options: &mut Options) {
        if let Some(names) = SlurmOptions::of(options).partition {
            options["partition"] = site.slurm_partitions(&names).into();
        }
    }

    fn place(&self, _: &str, _: &Options, placement: &mut Placement) {
        placement.has_small_defaults = true;
    }

    fn probe(&self, options: &Options) -> Health {
        let partitions = match client::run(&self.0, "sinfo", &["--noheader", "--format=%R"]) {
            Ok(partitions) => partitions,
            Err(failure) => {
                return Health::unusable(
                    failure.words,
                    "run this on the cluster's login node, or load its Slurm module",
                );
            }
        };
        let partitions: Vec<&str> = partitions.split_whitespace().collect();
        if let Some(unknown) = SlurmOptions::of(options)
            .partition
            .as_ref()
            .and_then(|wanted| wanted.split(',').find(|name| !partitions.contains(name)))
        {
            return Health::unusable(
                format!("there is no partition {unknown}"),
                format!("use one of: {}", partitions.join(", ")),
            );
        }
        let version = client::run(&self.0, "sinfo", &["--version"]).unwrap_or_default();
        let images = ImageTool::detect(&self.0)
            .map_or("no Pyxis or Apptainer for images".to_owned(), |runner| {
                format!("images through {runner}")
            });
        Health::usable(format!("{}; partitions {}; {images}", version.trim(), partitions.join(", ")))
    }

    fn cluster(&self, _: &Options) -> Result<Option<String>> {
        let unnamed = || {
            Error::backend_with_help("`scontrol show config` gives no ClusterName", "see `runyard doctor`")
        };
        client::cluster(&self.0).ok_or_else(unnamed).map(Some)
    }

    fn render(&self, request: &Request<'_>) -> Result<String> {
        Ok(BatchScript::new(request, script::allocation(&self.0, &request.plan.options), true)?.text)
    }

    fn submit(&self, request: &Request<'_>) -> Result<Submitted> {
        let allocation = script::allocation(&self.0, &request.plan.options);
        let script = BatchScript::new(request, allocation.clone(), false)?;
        let job = match &allocation {
            Some(allocation) => submit::as_steps(request, &script).map(|()| allocation.job.clone()),
            None => submit::as_job(request, &script),
        }?;
        let handle = Handle {
            job,
            borrowed: allocation.is_some(),
            user: client::user(),
            cluster: client::cluster(&self.0),
        };
        Ok(Submitted::new(&handle.job, &handle))
    }

    /// Steps in an allocation overlap, and so wait for nothing.
    fn queue(&self, options: &Options) -> Queue {
        if script::allocation(&self.0, options).is_some() { Queue::Machine } else { Queue::Cluster }
    }

    fn needs_cleanup(&self) -> bool {
        false
    }

    fn observe(&self, runs: &[&Launched]) -> Vec<Result<Nodes>> {
        observe::all(&self.0, runs)
    }

    fn cancel(&self, run: &Launched, urgency: Urgency) -> Result<()> {
        let state = run.record.state()?;
        let ids = observe::live_ids(run)?;
        // A plain scancel would signal workers' children too, and allow Slurm's KillWait in place of the grace.
        let has_agents = state.lease.is_some() && !state.is_requeued() && !observe::is_queued(run);
        let has_told_leader = has_agents && state.cancel;
        if has_told_leader {
            client::cancel(&self.0, &ids, Some("--signal=URG"))?;
        }
        // An urgent cancel must also end a job whose agents are stuck.
        if !has_told_leader || urgency == Urgency::Immediate {
            client::cancel(&self.0, &ids, None)?;
        }
        if state.lease.is_none() && !ids.is_empty() {
            array::end_unless_begun(run)?;
        }
        Ok(())
    }

    /// Agents that have met leave together. Otherwise one may be hanging on to the allocation.
    fn release(&self, run: &Launched) -> Result<()> {
        let state = run.record.state()?;
        if state
            .outcome()
            .and_then(Outcome::cause)
            .is_some_and(|cause| cause.rank.is_none() && cause.exit_code == runyard_core::cause::exit::BROKEN)
        {
            client::cancel(&self.0, &observe::live_ids(run)?, None)?;
        }
        Ok(())
    }

    fn live(&self) -> &dyn Live {
        self
    }

    fn batches(&self) -> Option<&dyn Batches> {
        Some(self)
    }
}

impl Live for Slurm {
    fn ask_for_stacks(&self, run: &Launched) -> Result<u32> {
        let request = run.note_request_for_stacks()?;
        client::cancel(&self.0, &observe::live_ids(run)?, Some("--signal=URG"))?;
        Ok(request)
    }

    fn detour(&self, run: &Launched, addresses: &[SocketAddr]) -> Result<Option<UnixStream>> {
        detour::open(run, addresses).map(Some)
    }
}

impl Batches for Slurm {
    fn render_batch(&self, batch: &Batch<'_>) -> Result<String> {
        match batch.requests.first().map(|request| self.queue(&request.plan.options)) {
            Some(Queue::Cluster) => array::render(batch),
            _ => batch.render_each(self),
        }
    }

    fn submit_batch(&self, batch: &Batch<'_>, accept: &mut dyn FnMut(Submitted)) -> Result<()> {
        array::submit(&self.0, batch, accept)
    }

    fn cancel_all(&self, runs: &[&Launched], urgency: Urgency) -> Result<()> {
        batch::cancel_each(self, &array::withdraw(&self.0, runs)?, urgency)
    }
}
