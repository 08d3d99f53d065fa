//! Decides what each point needs: nothing, a resume or a new run.

use std::collections::BTreeSet;
use std::num::NonZeroU32;

use runyard_backend::Result;
use runyard_backend::staging::packed::Packed;
use runyard_backend::staging::snapshot::is_variable;
use runyard_core::state::RunState;
use runyard_core::{Invalid, Job, Plan};
use runyard_record::{Home, KeptList, Record};

use super::draft::{Planned, SweepDraft};
use super::edits::Comparison;
use super::submit::BatchSubmission;
use super::{PointRun, Sweep, queue};
use crate::launch::unwritable;
use crate::prepare::Prepared;
use crate::refresh::RunView;
use crate::{Client, Run, Submission, code};

const EDITS_NAMED: usize = 10;

#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct SweepOptions {
    /// Default: no limit on a cluster, and what its CPUs and GPUs allow on one machine.
    pub max_parallel: Option<NonZeroU32>,
    pub code: Code,
}

/// What a sweep does when the code has changed since some of its points were started.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Code {
    /// It refuses to start.
    #[default]
    Same,
    /// It finishes with the code that it began with.
    Keep,
    /// It finishes with the code as it is now.
    New,
    /// Changed or not, a new sweep runs every point.
    Rerun,
}

impl Client {
    /// Starts the points of the job's grid that have no run, and resumes those that did not succeed.
    ///
    /// Only `backend`, `options`, `foreground` and `stdin` of the submission are read.
    pub fn sweep(&self, job: &Job, submission: &Submission, options: &SweepOptions) -> Result<Sweep> {
        let draft = self.draft(job, submission, options, false)?;
        if queue::is_needed(draft.prepared.backend.as_ref(), &draft.prepared.plan, &draft.sweep.header) {
            // Nobody will be there to hear a refusal later.
            self.render_all(&draft)?;
        }
        let SweepDraft { mut sweep, prepared, points, scope, .. } = draft;
        let now = match &prepared.snapshot {
            Some(snapshot) => snapshot.fingerprint(self.reporter.as_ref())?,
            None => self.scan_in_place(scope.clone(), &prepared.plan)?.fingerprint(self.reporter.as_ref())?,
        };
        let _turn = sweep.take_turn()?;
        let is_new = !sweep.record.exists();
        sweep.settle()?;
        let comparison = sweep.compare(now, &scope, prepared.capabilities.shared_folder);
        let first = sweep.choose_code(&comparison, options.code)?;
        sweep.start(&prepared, points, &comparison, first, submission).inspect_err(|_| {
            if is_new
                && sweep.started.is_empty()
                && let Err(error) = runyard_record::remove_tree(sweep.record.dir())
            {
                tracing::debug!(%error, "cannot remove the record of a sweep that never started");
            }
        })?;
        if let Err(error) = self.home.remember() {
            self.reporter.warn(&format!("this sweep will be found at this site only: {error}"));
        }
        Ok(sweep)
    }
}

/// The code that a sweep began with, and the run that has it.
struct FirstCode {
    packed: Packed,
    record: Record,
    plan: Plan,
}

impl Sweep {
    /// Returns the first code, if that is what points are to get.
    fn choose_code(&mut self, comparison: &Comparison, choice: Code) -> Result<Option<FirstCode>> {
        let is_outdated =
            |member: &&PointRun| member.record().is_some_and(|record| comparison.is_outdated(record));
        let is_accepted = self.header.code.as_ref() == Some(&comparison.now.version)
            && !self.members.iter().filter(is_outdated).any(PointRun::can_resume);
        match choice {
            _ if comparison.edits.is_empty() => Ok(None),
            Code::Same if !is_accepted => Err(refusal(comparison).into()),
            Code::Keep if self.members.iter().any(|member| member.view.is_none() || member.can_resume()) => {
                if let Some(name) = comparison.edits.values().flatten().find(|path| is_variable(path)) {
                    let message = format!("{} has changed, and --keep-code cannot undo that", name.display());
                    return Err(Invalid::new(message)
                        .help("set it as it was, or use --new-code or --rerun")
                        .into());
                }
                let own = self
                    .members
                    .iter()
                    .filter_map(|member| member.view.as_ref())
                    .filter(|view| view.launched.record.is_own());
                let first = own.filter_map(|view| Some((view, Packed::of(&view.launched.record)?)));
                let Some((view, packed)) = first.min_by_key(|(view, _)| view.launched.header.created) else {
                    return Err(Invalid::new("there is no snapshot of the code that this sweep began with")
                        .help("undo the edits, or use --new-code or --rerun")
                        .into());
                };
                let record = view.launched.record.clone();
                Ok(Some(FirstCode { packed, plan: record.plan()?, record }))
            }
            Code::New => {
                self.header.code = Some(comparison.now.version.clone());
                let going = self.members.iter().filter(is_outdated).filter_map(PointRun::going).count();
                if going > 0 {
                    let id = self.id();
                    self.client.reporter.note(&format!(
                        "{going} point(s) are queued or running with the old code; to change that, `runyard cancel {id}` and repeat this"
                    ));
                }
                Ok(None)
            }
            _ => Ok(None),
        }
    }

    fn start(
        &mut self,
        prepared: &Prepared,
        points: Vec<Planned>,
        comparison: &Comparison,
        first: Option<FirstCode>,
        submission: &Submission,
    ) -> Result<()> {
        let client = self.client.clone();
        self.record.write_header(&self.header).map_err(unwritable)?;
        // With no edit, a point that is resumed still gets a new snapshot, for the ignored inputs that it may have lacked.
        let needs_code =
            first.is_none() && self.members.iter().any(|member| member.view.is_none() || member.can_resume());
        let pack = || {
            Packed::new(
                prepared.snapshot.as_ref(),
                &comparison.now,
                self.record.dir(),
                client.reporter.as_ref(),
            )
        };
        let current = needs_code.then(pack).transpose()?;
        if let Some(snapshot) = prepared.snapshot.as_ref().filter(|_| needs_code) {
            client.tell_of_ignored_files(snapshot, prepared.capabilities.shared_folder);
        }
        let paths = client.paths(prepared.capabilities)?;
        let mut batch_submission = BatchSubmission::new(
            self,
            prepared.backend.clone(),
            &prepared.plan,
            prepared.binary.clone(),
            submission.foreground,
        )?;
        batch_submission.withholds_stdin = submission.stdin && runyard_backend::Stdin.may_have_data();
        batch_submission.carry_out(self, |sweep, batch_submission| {
            let Some(packed) = first.as_ref().map(|first| &first.packed).or(current.as_ref()) else {
                return Ok(());
            };
            let commit = packed.commit().or_else(|| prepared.commit.clone());
            for (place, (member, Planned { job, mut plan, lists, call })) in
                sweep.members.iter().zip(points).enumerate()
            {
                client.reporter.check_interrupted()?;
                let replan = |id: &str| client.plan_like(prepared, &job, id, &paths);
                let fill = |record: &Record| {
                    lists.iter().try_for_each(|(stage, list)| {
                        KeptList::new(&record.tasks_dir(), stage).keep(&list.items)
                    })?;
                    call.iter().try_for_each(|call| record.write_call(&fs_err::read(call)?))?;
                    packed.link_into(record)
                };
                let Some(record) = member.record() else {
                    loop {
                        if let Some(first) = &first {
                            let record = client.home.record(&plan.run_id);
                            code::place_like(&mut plan, &record, &first.plan, &first.record);
                        }
                        if batch_submission.add_new(sweep, place, &plan, prepared, commit.clone(), &fill)? {
                            break;
                        }
                        plan = replan(&Home::new_id(&plan.name))?;
                    }
                    continue;
                };
                if member.can_resume() {
                    let (mut plan, old) = (replan(record.id())?, record.plan());
                    // What the run wrote must stay where it looks for it.
                    let has_moved = |old: &Plan| {
                        record.code_dir().exists() && old.placement.work_dir != plan.placement.work_dir
                    };
                    let keeps_code = first.is_some()
                        || old.as_ref().is_ok_and(|old| has_moved(old) && !comparison.is_outdated(record));
                    if keeps_code {
                        code::place_like(&mut plan, record, &old?, record);
                    } else if let Ok(old) = old {
                        plan.placement.links = plan.placement.links.or(old.placement.links);
                    }
                    batch_submission.add_resumed(sweep, place, plan, (!keeps_code).then_some(packed))?;
                }
            }
            Ok(())
        })
    }

    /// Claims alone keep a point from running twice. Taking turns also keeps two submitters to one limit.
    pub(super) fn take_turn(&self) -> Result<std::fs::File> {
        let turn = self.record.turn().map_err(unwritable)?;
        let mut has_told = false;
        // Some file systems have no locks.
        while let Err(std::fs::TryLockError::WouldBlock) = turn.try_lock() {
            if !std::mem::replace(&mut has_told, true) {
                self.client
                    .reporter
                    .note(&format!("waiting for another command that is submitting {}", self.id()));
            }
            self.client.reporter.check_interrupted()?;
            std::thread::sleep(super::POLL);
        }
        if turn.try_lock().is_ok() {
            self.record.remove_drafts();
        }
        Ok(turn)
    }

    /// Refreshes, and waits until the backend has let go of every run that has ended.
    pub(super) fn settle(&mut self) -> Result<()> {
        self.refresh()?;
        for place in 0..self.members.len() {
            let lingers = |view: &&RunView| view.state.ended.is_some() && view.has_questions();
            if let Some(view) = self.members[place].view.as_ref().filter(lingers) {
                let mut run = Run::new(&self.client, view.clone());
                run.wait()?;
                self.members[place].view = Some(run.view);
            }
        }
        Ok(())
    }
}

fn refusal(comparison: &Comparison) -> Invalid {
    let files = BTreeSet::from_iter(comparison.edits.values().flatten());
    let mut names =
        Vec::from_iter(files.iter().take(EDITS_NAMED).map(|file| format!("\n  {}", file.display())));
    names.extend((files.len() > EDITS_NAMED).then(|| format!("\n  and {} more", files.len() - EDITS_NAMED)));
    let colon = if names.is_empty() { "" } else { ":" };
    Invalid::new(format!("the code has changed since points of this sweep were started{colon}{}", names.concat())).help(
        "add --keep-code to finish with the first code, --new-code to finish with the new, or --rerun to run every point again",
    )
}

impl PointRun {
    fn record(&self) -> Option<&Record> {
        self.view.as_ref().map(|view| &view.launched.record)
    }

    pub(super) fn can_resume(&self) -> bool {
        self.state().is_some_and(|state| state.has_ended() && state != RunState::Succeeded)
    }
}
