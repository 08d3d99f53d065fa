//! Many runs that are submitted together, as a sweep's are.

use std::path::Path;

use crate::staging::packed;
use crate::{Backend, Launched, Request, Result, Submitted, Urgency};

/// Who can hold runs back until it is their turn.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Queue {
    /// The backend keeps to a batch's limit by itself, with no client.
    Cluster,
    /// Runs start at once and share what is there, so the client starts a few at a time.
    Machine,
    /// The client submits all at once, or in turn if it is given a limit.
    None,
}

#[derive(Clone, Copy)]
pub struct Batch<'a> {
    /// The sweep's id.
    pub sweep: &'a str,
    /// Each launch's tag is made from this one by [`tag`].
    pub tag: &'a str,
    /// For files of the backend's own. In a dry run it does not exist.
    pub dir: &'a Path,
    /// A record's code may still be [packed](crate::staging::packed).
    pub requests: &'a [Request<'a>],
    /// How many may run at once, counting those that are `going`.
    pub limit: Option<u32>,
    /// The sweep's runs that were submitted earlier, and have not ended.
    pub going: &'a [Launched],
}

impl Batch<'_> {
    /// What each run would be sent by itself.
    pub fn render_each(&self, backend: &(impl Backend + ?Sized)) -> Result<String> {
        self.requests
            .iter()
            .map(|request| Ok(backend.render(request)?.trim_end().to_owned() + "\n\n"))
            .collect()
    }
}

/// For a backend that takes many runs in one request.
pub trait Batches {
    fn render_batch(&self, batch: &Batch<'_>) -> Result<String>;

    /// Submits the runs in order, and gives `accept` each that is taken. On an error, nothing is left of the rest.
    /// The batch has a limit only where the queue is [`Queue::Cluster`].
    fn submit_batch(&self, batch: &Batch<'_>, accept: &mut dyn FnMut(Submitted)) -> Result<()>;

    fn cancel_all(&self, runs: &[&Launched], urgency: Urgency) -> Result<()>;
}

/// Any backend takes a batch: as a whole if it can, and otherwise run by run.
impl Batches for dyn Backend + '_ {
    fn render_batch(&self, batch: &Batch<'_>) -> Result<String> {
        self.batches().map_or_else(|| batch.render_each(self), |own| own.render_batch(batch))
    }

    fn submit_batch(&self, batch: &Batch<'_>, accept: &mut dyn FnMut(Submitted)) -> Result<()> {
        if let Some(own) = self.batches() {
            return own.submit_batch(batch, accept);
        }
        for request in batch.requests {
            request.reporter.check_interrupted()?;
            packed::unpack(request.record)?;
            accept(self.submit(request)?);
        }
        Ok(())
    }

    fn cancel_all(&self, runs: &[&Launched], urgency: Urgency) -> Result<()> {
        self.batches().map_or_else(|| cancel_each(self, runs, urgency), |own| own.cancel_all(runs, urgency))
    }
}

/// One that cannot be cancelled does not spare the others.
pub fn cancel_each(backend: &(impl Backend + ?Sized), runs: &[&Launched], urgency: Urgency) -> Result<()> {
    let results: Vec<_> = runs.iter().map(|run| backend.cancel(run, urgency)).collect();
    results.into_iter().collect()
}

pub fn new_tag() -> String {
    format!("{:012x}", fastrand::u64(..) >> 16)
}

/// The launch's tag of the run at `place` in a batch. A backend that knows the place then knows the run.
pub fn tag(batch: &str, place: usize) -> String {
    format!("{batch}{place:04x}")
}
