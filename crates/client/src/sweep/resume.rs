//! Starts a sweep's points again from their records alone.

use std::collections::BTreeMap;

use runyard_backend::Result;
use runyard_backend::staging::Snapshot;
use runyard_backend::staging::packed::Packed;
use runyard_backend::staging::snapshot::{self, Reach, Scope};
use runyard_core::Invalid;

use super::Sweep;
use super::submit::BatchSubmission;
use crate::prepare::check_secrets;
use crate::{Submission, code};

impl Sweep {
    /// Starts the points that ended without success again, each under its run's id. `new_code` takes their
    /// snapshot afresh. `foreground` says that the caller stays to follow them.
    pub fn resume(&mut self, new_code: bool, foreground: bool) -> Result<()> {
        self.resume_with(new_code, &Submission { foreground, ..Submission::default() })
    }

    /// The submission's `changes` and `options` take the place of each point's own.
    pub fn resume_with(&mut self, new_code: bool, submission: &Submission) -> Result<()> {
        self.record.ensure_own()?;
        let (client, _turn) = (self.client.clone(), self.take_turn()?);
        self.settle()?;
        let (mut plans, backend) = (Vec::new(), self.backend()?);
        for (place, member) in self.members.iter().enumerate().filter(|(_, member)| member.can_resume()) {
            if let Some(view) = &member.view {
                let (record, header) = (&view.launched.record, &view.launched.header);
                let plan = client.changed_plan(&record.plan()?, header, backend.as_ref(), submission)?;
                plans.push((place, plan, record.clone()));
            }
        }
        plans.iter().try_for_each(|(_, plan, _)| check_secrets(plan, &client.environment))?;
        plans.iter().try_for_each(|(_, _, record)| client.add_default_webhook(record))?;
        let Some((_, first, _)) = plans.first_mut() else {
            let advice = if self.members.iter().any(|member| member.view.is_none()) {
                "repeat the `runyard sweep` command to submit the points that have no run"
            } else {
                "repeat the `runyard sweep` command with --rerun to start it afresh"
            };
            let message = format!("no point of {} has failed, so there is none to resume", self.id());
            return Err(Invalid::new(message).help(advice).into());
        };
        let capabilities = backend.describe()?.capabilities;
        let binary = client.agent_binary(first, capabilities)?;
        let first = first.clone();

        // Points that were started from one folder share its new snapshot.
        let (mut codes, mut scopes) = (BTreeMap::<Scope, (Packed, Option<Snapshot>)>::new(), Vec::new());
        for (_, plan, record) in &plans {
            let manifest =
                snapshot::manifest(record).or_else(|error| if new_code { Err(error) } else { Ok(None) })?;
            let is_in_place = capabilities.shared_folder
                && !plan.placement.work_dir.starts_with(&*record.dir().to_string_lossy());
            if !new_code && !is_in_place {
                code::check_variables(record, plan, capabilities, &client.environment)?;
            }
            // A point that runs in place gets the code as it is now, and its row must say so.
            let scope = match manifest {
                Some(manifest) => new_code.then_some(manifest.scope),
                None => Some(Scope { root: plan.placement.work_dir.clone().into(), ..Scope::default() })
                    .filter(|scope| is_in_place && scope.root.is_dir()),
            };
            if let Some(scope) = scope.as_ref().filter(|scope| !codes.contains_key(*scope)) {
                let snapshot = match is_in_place {
                    true => client.scan_in_place(scope.clone(), plan)?,
                    false => client.scan(scope.clone(), plan, code::reach(plan, capabilities))?,
                };
                let now = self
                    .compare(
                        snapshot.fingerprint(client.reporter.as_ref())?,
                        scope,
                        capabilities.shared_folder,
                    )
                    .now;
                let snapshot = (!is_in_place).then_some(snapshot);
                let packed =
                    Packed::new(snapshot.as_ref(), &now, self.record.dir(), client.reporter.as_ref())?;
                self.header.code = new_code.then_some(now.version).or(self.header.code.take());
                codes.insert(scope.clone(), (packed, snapshot));
            }
            scopes.push(scope);
        }
        BatchSubmission::new(self, backend, &first, binary, submission.foreground)?.carry_out(
            self,
            |sweep, batch_submission| {
                for ((place, mut plan, record), scope) in plans.into_iter().zip(scopes) {
                    client.reporter.check_interrupted()?;
                    let new = scope.map(|scope| &codes[&scope]);
                    if let Some((_, Some(snapshot))) = new {
                        code::add_links(&mut plan, snapshot, Some(&record));
                    }
                    batch_submission.add_resumed(sweep, place, plan, new.map(|(packed, _)| packed))?;
                }
                Ok(())
            },
        )
    }
}

impl crate::Client {
    /// Lists the code of a job that takes no snapshot. Of a folder too large for that, it lists what the job names.
    pub(super) fn scan_in_place(&self, scope: Scope, plan: &runyard_core::Plan) -> Result<Snapshot> {
        self.scan(scope.clone(), plan, Reach::Local).or_else(|_| {
            let mut plan = plan.clone();
            plan.exclude = vec!["*".to_owned()];
            self.scan(scope, &plan, Reach::Local)
        })
    }
}
