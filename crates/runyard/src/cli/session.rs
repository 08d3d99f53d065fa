//! What `exec`, `attach` and `forward` share.

use runyard_client::sessions::{Answer, Connector, Session, Target};

use super::{Context, print};
use crate::{Result, Run};

#[derive(clap::Args)]
pub(super) struct WorkerArgs {
    /// A run's id, the start of one, or `last`
    #[arg(value_name = "RUN")]
    pub name: String,

    /// Which worker. In a job of tasks, which node
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub rank: u32,
}

impl WorkerArgs {
    /// Gives `serve` the session, once the worker has started. Returns the status to exit with.
    pub fn with_session(
        &self,
        context: &Context,
        target: &Target,
        serve: impl FnOnce(Run, Connector, Session) -> Result<u8>,
    ) -> Result<u8> {
        let mut run = context.client()?.find(&self.name)?;
        let waiting = format!("waiting for rank {} of {} to start", self.rank, run.id());
        match run.open_session(self.rank, target, || print::note(&waiting))? {
            (connector, Answer::Open(session)) => serve(run, connector, session),
            (_, Answer::Refused(status, reason)) => {
                print::err(&format!("error: {reason}"));
                Ok(status)
            }
            (_, Answer::NotStarted) => unreachable!("it waits for the start"),
        }
    }
}
