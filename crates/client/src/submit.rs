//! Makes a run's record and asks its backend for nodes, for the first time or again.

use runyard_backend::staging::{Binary, packed, snapshot};
use runyard_backend::{Backend, Capabilities, Error, Launched, Request, Result, Submitted};
use runyard_core::cause::{Cause, CauseKind};
use runyard_core::state::{Outcome, State};
use runyard_core::{Invalid, Job, Plan};
use runyard_record::{Launch, Record, enclosing_run};
use serde::Serialize;

use crate::launch::{
    check_snapshot, describe, discard, end_unstarted, new_launch, note_submitted, refit, settle_output,
    unwritable,
};
use crate::prepare::{Prepared, check_secrets};
use crate::refresh::RunView;
use crate::{Client, Run, Submission, code};

/// What a submission would do.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct DryRun {
    pub backend: String,
    pub plan: Plan,
    /// What the backend would be sent, in its own form.
    pub request: String,
}

impl Client {
    /// Plans and renders a job. It needs no cluster, and writes nothing.
    pub fn dry_run(&self, job: &Job, submission: &Submission) -> Result<DryRun> {
        let prepared = self.prepare(job, submission, None, true)?;
        self.check_tasks(&prepared)?;
        let Prepared { entry, backend, plan, binary, snapshot, .. } = prepared;
        let (record, launch) = (self.home.record(&plan.run_id), new_launch(0));
        let mut request = self.request(&plan, &record, &launch, &binary, submission);
        request.snapshot = snapshot.as_ref();
        Ok(DryRun { request: backend.render(&request)?, backend: entry.name, plan })
    }

    /// Starts a job. If that fails, nothing of it is left.
    pub fn submit(&self, job: &Job, submission: &Submission) -> Result<Run> {
        let (prepared, record) = loop {
            let prepared = self.prepare(job, submission, None, false)?;
            if let Some(record) = self.home.claim(&prepared.plan.run_id).map_err(unwritable)? {
                break (prepared, record);
            }
        };
        if let Err(error) = self.home.remember() {
            self.reporter.warn(&format!("this run will be listed at this site only: {error}"));
        }
        self.launch_first(prepared, record.clone(), submission).inspect_err(|_| {
            discard(&record);
            Binary::prune(&crate::binary_cache(&record));
        })
    }

    fn launch_first(&self, prepared: Prepared, record: Record, submission: &Submission) -> Result<Run> {
        let lists = self.check_tasks(&prepared)?;
        let mut header = prepared.header(&prepared.plan, &record, new_launch(0));
        let Prepared { backend, capabilities, mut plan, binary, snapshot, .. } = prepared;
        submission.note_terminals(&mut plan);
        header.parent = self.parent(capabilities);
        if let Some(call) = &submission.call {
            let call = &self.environment.resolve(call);
            record.write_call(&fs_err::read(call)?).map_err(unwritable)?;
        }
        let fill = if capabilities.remote { Record::fill } else { Record::fill_unsynced };
        lists.keep_in(&record).and_then(|()| fill(&record, &header, &plan)).map_err(unwritable)?;
        if let Some(hosting) = &submission.hosting {
            record
                .replace_secret(&runyard_wire::derive(&hosting.secret, record.id())?)
                .map_err(unwritable)?;
        }
        settle_output(&record, &header, capabilities.shared_folder)?;
        if let Some(snapshot) = &snapshot {
            self.tell_of_ignored_files(snapshot, capabilities.shared_folder);
            snapshot.copy_into(&record, false, self.reporter.as_ref())?;
        }
        let launched = Launched { record, header, environment: self.environment.clone() };
        self.launch(backend.as_ref(), capabilities, launched, &plan, &binary, submission)
    }

    pub(super) fn launch(
        &self,
        backend: &dyn Backend,
        capabilities: Capabilities,
        mut launched: Launched,
        plan: &Plan,
        binary: &Binary,
        submission: &Submission,
    ) -> Result<Run> {
        let record = &launched.record;
        packed::unpack(record)?;
        let manifest = snapshot::manifest(record).ok().flatten().filter(|_| !capabilities.remote);
        if let Some(file) = manifest.and_then(|manifest| manifest.changed_link()) {
            return Err(Invalid::new(format!(
                "{} has changed since the sweep was submitted, and was too large to copy",
                file.display()
            ))
            .help("undo the edit, or use --new-code")
            .into());
        }
        if capabilities.remote && capabilities.shared_folder {
            binary.stage(record, &crate::binary_cache(record))?;
        }
        self.reporter.check_interrupted()?;
        let request = self.request(plan, record, &launched.header.launch, binary, submission);
        let relays_stdin = request.stdin && capabilities.remote && capabilities.shared_folder;
        let Submitted { backend_id, handle, tethers, attachment, .. } = backend.submit(&request)?;

        if !capabilities.remote
            && let Err(error) = record.sync_plan()
        {
            self.reporter.warn(&format!("the run has started, but the disk may not keep its plan: {error}"));
        }
        note_submitted(&mut launched, backend_id, handle, self.reporter.as_ref());
        let record = &launched.record;
        if relays_stdin {
            let (relay, reporter) = (record.stdin(launched.header.launch.number), self.reporter.clone());
            std::thread::spawn(move || {
                relay.fill_from(runyard_backend::Stdin).inspect_err(|error| reporter.warn(&error.to_string()))
            });
        }
        if capabilities.remote
            && std::path::Path::new(&plan.placement.work_dir).starts_with(record.code_dir())
        {
            self.reporter
                .note(&format!("relative paths lead into the snapshot, {}", plan.placement.work_dir));
        }
        let mut state = State::default();
        state.launch = launched.header.launch.number;
        let view = RunView::new(launched, state);
        Ok(Run { client: self.clone(), view, tethers, _attachment: attachment })
    }

    fn parent(&self, capabilities: Capabilities) -> Option<String> {
        enclosing_run(&self.environment).filter(|_| !capabilities.remote)
    }

    fn request<'a>(
        &'a self,
        plan: &'a Plan,
        record: &'a Record,
        launch: &'a Launch,
        binary: &'a Binary,
        submission: &Submission,
    ) -> Request<'a> {
        let mut request =
            Request::new(plan, record, launch, binary, &self.environment, self.reporter.as_ref());
        request.foreground = submission.foreground;
        request.terminals = submission.terminals_for(plan);
        request.stdin = submission.foreground
            && submission.stdin
            && plan.tasks.is_none()
            && plan.nodes() == 1
            && (submission.shares_stdin || plan.workers().unwrap_or(1) == 1);
        request.withholds_stdin |= submission.stdin
            && !request.stdin
            && plan.tasks.is_none()
            && runyard_backend::Stdin.may_have_data();
        request
    }
}

impl Run {
    /// Starts an ended run again, under the same id and output folder. `new_code` takes its snapshot afresh.
    ///
    /// The run keeps its backend. The submission's `changes` and `options` take the place of its own.
    pub fn resume(&mut self, new_code: bool, submission: &Submission) -> Result<()> {
        self.record().ensure_own()?;
        self.ensure_ended("resumed")?;
        let (client, backend) = (self.client.clone(), self.backend()?);
        let capabilities = backend.describe()?.capabilities;
        let Launched { record, mut header, environment } = self.view.launched.clone();
        let old_plan = record.plan()?;
        let mut plan = client.changed_plan(&old_plan, &header, backend.as_ref(), submission)?;
        if plan.tasks.as_ref().is_some_and(|tasks| tasks.takes_calls) {
            let invalid =
                Invalid::new(format!("{} was an Executor's, whose calls ended with their caller", self.id()));
            return Err(invalid.help("run that program again").into());
        }
        if plan.placement.own_node.is_some() {
            let invalid =
                Invalid::new(format!("{} was started by a command on each of its hosts", self.id()));
            return Err(invalid.help("run those commands again").into());
        }
        check_secrets(&plan, &environment)?;
        client.add_default_webhook(&record)?;
        client.warn_without_journal(&plan, backend.as_ref());
        let binary = client.agent_binary(&mut plan, capabilities)?;
        plan.placement.had_terminals = old_plan.placement.had_terminals;
        submission.note_terminals(&mut plan);
        let has_own_code = new_code || header.project.is_none();
        if let Some(requirements) = plan.placement.requirements.clone().filter(|_| has_own_code) {
            client.python_environment(&requirements.file, &plan, capabilities, false)?.apply_to(&mut plan);
        }
        let manifest = if new_code { snapshot::manifest(&record)? } else { None };
        let reach = code::reach(&plan, capabilities);
        let snapshot = manifest.map(|manifest| client.scan(manifest.scope, &plan, reach)).transpose()?;
        if let Some(snapshot) = &snapshot {
            code::add_links(&mut plan, snapshot, header.sweep.is_some().then_some(&record));
        } else {
            if header.sweep.is_some() && !new_code {
                code::check_variables(&record, &plan, capabilities, &environment)?;
            }
            packed::unpack(&record)?;
            check_snapshot(&self.view.launched, &plan)?;
        }

        (header.launch, header.parent) = (new_launch(self.view.next_launch()), client.parent(capabilities));
        // A refusal now leaves the run as it was.
        let mut request = client.request(&plan, &record, &header.launch, &binary, submission);
        request.snapshot = snapshot.as_ref();
        backend.render(&request)?;
        if !self.view.reopen(&header.launch)? {
            return Err(Invalid::new(format!("{} has just been resumed by someone else", self.id()))
                .help("see `runyard status`")
                .into());
        }
        let number = header.launch.number;
        let (is_changed, old_command) = (plan != old_plan, header.command.clone());
        if is_changed {
            describe(&mut header, backend.as_ref(), &plan, &record);
        }
        let launch = || {
            let mut launched = Launched { record: record.clone(), header, environment };
            refit(&launched, capabilities.shared_folder)?;
            if is_changed {
                record.write_plan(&plan).map_err(unwritable)?;
            }
            if let Some(snapshot) = &snapshot {
                snapshot.copy_into(&record, launched.header.sweep.is_some(), client.reporter.as_ref())?;
            }
            let commit = match snapshot::manifest(&record) {
                Ok(Some(manifest)) => manifest.commit,
                _ if capabilities.shared_folder => {
                    snapshot::commit(&client.environment, plan.placement.work_dir.as_ref())
                }
                _ => None,
            };
            launched.header.commit = commit.or(launched.header.commit);
            client.launch(backend.as_ref(), capabilities, launched, &plan, &binary, submission)
        };
        *self = launch().inspect_err(|error| {
            let outcome = match error {
                Error::Interrupted => Outcome::Cancelled,
                _ => {
                    Outcome::Failed(Cause::new(CauseKind::Start, format!("it could not be resumed: {error}")))
                }
            };
            // Settings that a backend has refused must not stay for the next resume.
            if is_changed {
                let mut kept = old_plan.clone();
                kept.placement.clone_from(&plan.placement);
                let restore = || {
                    let mut header = record.header()?;
                    header.command = old_command;
                    record.write_plan(&kept).and_then(|()| record.write_header(&header))
                };
                runyard_core::log_failure!(restore(), "cannot give a run its old settings back");
            }
            end_unstarted(&record, number, &outcome);
        })?;
        Ok(())
    }
}
