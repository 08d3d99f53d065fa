//! A container for each node, on a network for each run, through Docker's Engine API.

mod containers;
mod daemon;
mod gpus;
mod images;
mod observe;
mod options;
mod podman;
mod postmortem;
mod release;
mod render;
mod submit;
mod tunnel;

use std::os::unix::net::UnixStream;

use runyard_backend::batch::Queue;
use runyard_backend::{
    Backend, Capabilities, Description, Health, Images, Intent, Launched, Live, Nodes, Request, Result,
    Submitted, Urgency, Wake, Watch,
};
use runyard_core::job::Options;
use runyard_host::Environment;

use self::daemon::{Daemon, DaemonAddress, blocking};
use self::render::{ClientHost, Rendered};

#[derive(Clone)]
pub(crate) struct Docker(pub Environment);

impl Backend for Docker {
    fn describe(&self) -> Result<Description> {
        let capabilities = Capabilities::remote(Images::Required);
        let mut description = Description::new(
            "A Docker container for each node",
            capabilities,
            options::DockerOptions::specs(),
        );
        description.poll_seconds = 2;
        Ok(description)
    }

    fn probe(&self, _: &Options) -> Health {
        blocking(async { Daemon::connect(DaemonAddress::from_environment(&self.0)?).await?.health().await })
            .unwrap_or_else(Health::from)
    }

    fn render(&self, request: &Request<'_>) -> Result<String> {
        let shown = Rendered::new(request, &ClientHost::this(request)?)?.shown()?;
        Ok(format!("{}\n{}", shown.trim_end(), request.workers_comment()))
    }

    fn submit(&self, request: &Request<'_>) -> Result<Submitted> {
        blocking(submit::submit(request))
    }

    fn queue(&self, _: &Options) -> Queue {
        Queue::Machine
    }

    fn observe(&self, runs: &[&Launched]) -> Vec<Result<Nodes>> {
        observe::all(runs, Intent::Read)
    }

    fn reconcile(&self, runs: &[&Launched]) -> Vec<Result<Nodes>> {
        observe::all(runs, Intent::Reconcile)
    }

    fn cancel(&self, run: &Launched, urgency: Urgency) -> Result<()> {
        blocking(async { release::cancel(&Daemon::of(run).await?, run, urgency).await })
    }

    fn release(&self, run: &Launched) -> Result<()> {
        blocking(async { release::release(&Daemon::of(run).await?, run).await })
    }

    fn live(&self) -> &dyn Live {
        self
    }
}

impl Live for Docker {
    fn ask_for_stacks(&self, run: &Launched) -> Result<u32> {
        let request = run.note_request_for_stacks()?;
        blocking(async {
            let daemon = Daemon::of(run).await?;
            daemon.signal(&daemon.containers(&containers::label::tagged(run.tag())).await?, "SIGURG").await
        })?;
        Ok(request)
    }

    fn watch(&self, run: &Launched, wake: Wake) -> Result<Option<Watch>> {
        Ok(Some(observe::watch(run.clone(), wake)?))
    }

    fn tunnel(&self, run: &Launched, node: u32, port: u16) -> Result<Option<UnixStream>> {
        tunnel::open(run, node, port).map(Some)
    }
}
