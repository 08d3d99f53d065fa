//! Backends that are programs of their own. Each call starts the program once.

mod call;
mod discover;
mod protocol;

use std::path::PathBuf;

use runyard_backend::{
    Backend, Description, Error, Health, Launched, Nodes, Quiet, Reporter, Request, Result, Submitted,
    Urgency,
};
use runyard_core::job::Options;
use runyard_host::Environment;
use serde::de::{DeserializeOwned, IgnoredAny};

use self::call::PluginCall;
pub(crate) use self::discover::{discover, find};
use self::protocol::{Accepted, Operation, PluginObservation, PluginRun};

#[derive(Clone)]
pub(crate) struct Plugin {
    pub path: PathBuf,
    pub environment: Environment,
}

impl Plugin {
    /// The inner error is the plugin's own refusal. The outer one means that it did not answer properly.
    fn try_ask<T: DeserializeOwned>(
        &self,
        operation: &Operation<'_>,
        reporter: &dyn Reporter,
    ) -> Result<Result<T>> {
        let (call, reply) = PluginCall::make(&self.path, &self.environment, operation, reporter)?;
        match reply.error {
            Some(refusal) => Ok(Err(refusal.into())),
            None => call.parse(reply.result).map(Ok),
        }
    }

    fn ask<T: DeserializeOwned>(&self, operation: &Operation<'_>) -> Result<T> {
        self.try_ask(operation, &Quiet)?
    }

    fn observe_all(&self, runs: &[&Launched]) -> Result<Vec<PluginObservation>> {
        let asked = runs.iter().map(|run| PluginRun::of(run)).collect::<Result<_>>()?;
        let answers: Vec<PluginObservation> = self.ask(&Operation::Observe { runs: asked })?;
        if answers.len() == runs.len() {
            return Ok(answers);
        }
        let (path, answers, runs) = (self.path.display(), answers.len(), runs.len());
        Err(Error::backend(format!("the plugin {path} gave {answers} answer(s) about {runs} run(s)")))
    }
}

impl Backend for Plugin {
    fn describe(&self) -> Result<Description> {
        let description: Description = self.ask(&Operation::Describe)?;
        if description.capabilities.remote && description.capabilities.shared_folder {
            return Ok(description);
        }
        Err(Error::backend_with_help(
            format!("the plugin {} turns off `remote` or `shared_folder`", self.path.display()),
            "a plugin's nodes run the agent from the record; only a backend in Rust can do otherwise",
        ))
    }

    fn probe(&self, options: &Options) -> Health {
        self.ask(&Operation::Probe { options }).unwrap_or_else(Health::from)
    }

    fn render(&self, request: &Request<'_>) -> Result<String> {
        self.try_ask(&Operation::Render(request.into()), request.reporter)?
    }

    fn submit(&self, request: &Request<'_>) -> Result<Submitted> {
        let answer = self.try_ask(&Operation::Submit(request.into()), request.reporter).inspect_err(|_| {
            // It was cut short, and may have started something that only the tag can find.
            let run = request.record.header().map(|header| Launched {
                record: request.record.clone(),
                header,
                environment: self.environment.clone(),
            });
            if let Err(error) = run.map_err(Error::from).and_then(|run| self.release(&run)) {
                request.reporter.warn(&format!("could not clear up after the submission: {error}"));
            }
        });
        let Accepted { backend_id, handle } = answer??;
        Ok(Submitted::new(backend_id, &handle))
    }

    fn observe(&self, runs: &[&Launched]) -> Vec<Result<Nodes>> {
        match self.observe_all(runs) {
            Ok(answers) => answers.into_iter().map(PluginObservation::into_nodes).collect(),
            Err(error) => runs.iter().map(|_| Err(Error::backend(error.to_string()))).collect(),
        }
    }

    fn cancel(&self, run: &Launched, urgency: Urgency) -> Result<()> {
        self.ask::<IgnoredAny>(&Operation::Cancel {
            run: PluginRun::of(run)?,
            urgent: urgency == Urgency::Immediate,
        })
        .map(drop)
    }

    fn release(&self, run: &Launched) -> Result<()> {
        self.ask::<IgnoredAny>(&Operation::Release { run: PluginRun::of(run)? }).map(drop)
    }
}
