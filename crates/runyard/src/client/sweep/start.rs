//! Decides what each point needs: nothing, a resume or a new run.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use jiff::Timestamp;
use runyard_backends::batch::{self, Batch, Queue};
use runyard_backends::travel::packed::Packed;
use runyard_backends::travel::{Snapshot, snapshot};
use runyard_backends::{Origin, Request};
use runyard_core::job::Point;
use runyard_core::plan::name_of;
use runyard_core::record::{Home, Launch, Record, SweepHeader};
use runyard_core::state::RunState;
use runyard_core::{Invalid, Job, Plan};
use serde::Serialize;

use super::code::{self, Fingerprint};
use super::enrol::Enrolment;
use super::{Member, Sweep, identity, queue};
use crate::client::launch::unwritable;
use crate::client::prepare::{Prepared, check_secrets, here};
use crate::client::refresh::View;
use crate::{Client, Result, Submission};

const CHANGES_NAMED: usize = 3;

#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct SweepOptions {
    /// Default: no limit on a cluster, and what its CPUs and GPUs allow on one machine.
    pub max_parallel: Option<NonZeroU32>,
    /// Gives every point that has ended a new run.
    pub rerun: bool,
}

/// What a sweep would submit if none of its points had run.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct SweepDryRun {
    pub id: String,
    pub backend: String,
    pub max_parallel: Option<u32>,
    pub points: Vec<Point>,
    /// One for each point.
    pub plans: Vec<Plan>,
    /// What the backend would be sent, in its own form.
    pub request: String,
}

/// A sweep whose every point has been checked. Nothing is written yet.
struct Draft {
    sweep: Sweep,
    prepared: Prepared,
    plans: Vec<Plan>,
}

impl Client {
    fn draft(&self, job: &Job, submission: &Submission, options: &SweepOptions) -> Result<Draft> {
        if submission.call.is_some() {
            return Err(Invalid::new("a Python function cannot be swept").help("put it in a script").into());
        }
        let points = job.points()?;
        for name in job.unused_grid_names()? {
            self.reporter.warn(&format!("the job has no {{{name}}}, so its values only repeat the run"));
        }
        let mut bare = job.clone();
        bare.grid.clear();
        let prepared = self.prepare(&bare.at(&points[0]), submission)?;
        let (paths, backend) = (self.paths(prepared.capabilities)?, &prepared.entry.name);
        let (mut plans, mut keyed) = (Vec::new(), Vec::new());
        for point in points {
            self.reporter.go_on()?;
            let job = bare.at(&point);
            plans.push(self.plan_like(&prepared, &job, &Home::new_id(&name_of(&job)), &paths)?);
            keyed.push((identity::point_key(&job, &point, backend), point));
        }
        let (name, asked) = (name_of(job), options.max_parallel.map(NonZeroU32::get));
        let record = self.home.sweep(&identity::sweep_id(&name, &keyed));
        let header = SweepHeader {
            name,
            backend: backend.clone(),
            built_in: prepared.entry.origin == Origin::BuiltIn,
            max_parallel: match prepared.backend.queue(&prepared.plan.options) {
                Queue::Machine => Some(queue::limit(&prepared, asked)?),
                _ => asked,
            },
            submitted: Timestamp::now(),
            code: None,
            points: keyed,
        };
        Ok(Draft { sweep: Sweep::new(self.clone(), header, record), prepared, plans })
    }

    fn render_all(&self, Draft { sweep, prepared, plans }: &Draft) -> Result<String> {
        let tag = batch::new_tag();
        let launch = |(place, plan): (usize, &Plan)| {
            (self.home.record(&plan.run_id), super::enrol::launch(0, &tag, place))
        };
        let launches: Vec<(Record, Launch)> = plans.iter().enumerate().map(launch).collect();
        let mut requests = Vec::new();
        for (plan, (record, launch)) in plans.iter().zip(&launches) {
            let mut request = Request::new(plan, record, launch, &prepared.binary, self.reporter.as_ref());
            request.snapshot = prepared.snapshot.as_ref();
            requests.push(request);
        }
        let (id, dir, limit) = (sweep.id(), sweep.record.dir(), sweep.header.max_parallel);
        prepared.backend.render_batch(&Batch {
            sweep: id,
            tag: &tag,
            dir,
            requests: &requests,
            limit,
            going: &[],
        })
    }

    /// Plans and renders every point of the job's grid. It needs no cluster, and writes nothing.
    pub fn dry_run_sweep(
        &self,
        job: &Job,
        submission: &Submission,
        options: &SweepOptions,
    ) -> Result<SweepDryRun> {
        let draft = self.draft(job, submission, options)?;
        let (request, id) = (self.render_all(&draft)?, draft.sweep.id().to_owned());
        let SweepHeader { backend, max_parallel, points, .. } = draft.sweep.header;
        let points = points.into_iter().map(|(_, point)| point).collect();
        Ok(SweepDryRun { id, backend, max_parallel, points, plans: draft.plans, request })
    }

    /// Starts the points of the job's grid that have no run, and resumes those that did not succeed.
    ///
    /// Only `backend` and `options` of the submission are read.
    pub fn sweep(&self, job: &Job, submission: &Submission, options: &SweepOptions) -> Result<Sweep> {
        let draft = self.draft(job, submission, options)?;
        if queue::is_needed(draft.prepared.backend.as_ref(), &draft.prepared.plan, &draft.sweep.header) {
            // Nobody will be there to hear a refusal later.
            self.render_all(&draft)?;
        }
        let Draft { mut sweep, prepared, plans } = draft;
        let _turn = sweep.take_turn()?;
        let is_new = !sweep.record.exists();
        sweep.start(job, &prepared, plans, options.rerun).inspect_err(|_| {
            if is_new && sweep.started.is_empty() {
                let _ = runyard_core::record::remove_tree(sweep.record.dir());
            }
        })?;
        if let Err(error) = self.home.remember() {
            self.reporter.warn(&format!("this sweep will be found at this site only: {error}"));
        }
        Ok(sweep)
    }
}

impl Sweep {
    fn start(&mut self, job: &Job, prepared: &Prepared, plans: Vec<Plan>, rerun: bool) -> Result<()> {
        let (client, here) = (self.client.clone(), here()?);
        self.settle()?;
        self.record.write_header(&self.header).map_err(unwritable)?;
        let is_fresh = |member: &Member| member.state().is_none_or(|state| rerun && state.has_ended());
        let kept =
            self.members.iter().filter(|member| !is_fresh(member)).filter_map(|member| member.view.as_ref());
        self.warn_of_changes(
            Vec::from_iter(code::changes(&here, kept.map(|view| &view.launched.record))),
            prepared,
        );

        let (mut packed, mut fingerprint) = (None, None);
        if self.members.iter().any(is_fresh) {
            let (dir, snapshot) = (self.record.dir(), prepared.snapshot.as_ref());
            packed =
                snapshot.map(|snapshot| Packed::new(snapshot, dir, client.reporter.as_ref())).transpose()?;
            // A folder that is too big for a snapshot may still be run in. It only goes without the warning.
            let in_place = snapshot.is_none().then(|| client.scan(&here, &[], &prepared.plan).ok()).flatten();
            fingerprint = snapshot
                .or(in_place.as_ref())
                .map(|code| Fingerprint::new(code, snapshot.is_none(), dir))
                .transpose()
                .map_err(unwritable)?;
        }
        let add_code = |record: &Record| {
            packed.iter().try_for_each(|packed| packed.link_into(record))?;
            fingerprint.iter().try_for_each(|fingerprint| fingerprint.link_into(record))
        };
        let (paths, mut bare) = (client.paths(prepared.capabilities)?, job.clone());
        bare.grid.clear();
        let enrolment =
            Enrolment::new(self, prepared.backend.clone(), &prepared.plan, prepared.binary.clone())?;
        enrolment.carry_out(self, |sweep, enrolment| {
            for (place, (member, mut plan)) in sweep.members.iter().zip(plans).enumerate() {
                client.reporter.go_on()?;
                let replan = |id: &str| client.plan_like(prepared, &bare.at(&member.values), id, &paths);
                if is_fresh(member) {
                    while !enrolment.add_new(sweep, place, &plan, &add_code)? {
                        plan = replan(&Home::new_id(&plan.name))?;
                    }
                } else if let Some(view) = member.view.as_ref().filter(|_| member.can_resume()) {
                    enrolment.add_resumed(sweep, place, replan(view.launched.record.id())?, &|_| Ok(()))?;
                }
            }
            Ok(())
        })
    }

    fn warn_of_changes(&self, changes: Vec<std::path::PathBuf>, prepared: &Prepared) {
        let mut names: Vec<String> =
            changes.iter().take(CHANGES_NAMED).map(|file| file.display().to_string()).collect();
        names.extend(
            (changes.len() > CHANGES_NAMED).then(|| format!("and {} more", changes.len() - CHANGES_NAMED)),
        );
        let resumed = match prepared.snapshot {
            Some(_) => format!("keep their old code, unless by `runyard resume {} --new-code`", self.id()),
            None => "run the new code".to_owned(),
        };
        if !names.is_empty() {
            self.client.reporter.warn(&format!(
                "the code has changed since points of this sweep were started ({}); points that are resumed \
                 {resumed}, and --rerun starts all afresh",
                names.join(", ")
            ));
        }
    }

    /// Starts the points that ended without success again, each under its run's id. `new_code` takes their
    /// snapshot afresh.
    pub fn resume(&mut self, new_code: bool) -> Result<()> {
        let (client, _turn) = (self.client.clone(), self.take_turn()?);
        self.settle()?;
        let mut plans = Vec::new();
        for (place, member) in self.members.iter().enumerate().filter(|(_, member)| member.can_resume()) {
            if let Some(view) = &member.view {
                plans.push((place, view.launched.record.plan()?, view.launched.record.clone()));
            }
        }
        plans.iter().try_for_each(|(_, plan, _)| check_secrets(plan))?;
        let Some((_, first, _)) = plans.first_mut() else {
            let advice = if self.members.iter().any(|member| member.view.is_none()) {
                "repeat the `runyard sweep` command to submit the points that have no run"
            } else {
                "repeat the `runyard sweep` command with --rerun to start it afresh"
            };
            let message = format!("no point of {} has failed, so there is none to resume", self.id());
            return Err(Invalid::new(message).help(advice).into());
        };
        let backend = self.backend()?;
        let binary = client.agent_binary(first, backend.describe()?.capabilities)?;
        let first = first.clone();

        // Points that were started from one folder share its new snapshot.
        let (mut code, mut sources) = (BTreeMap::new(), Vec::new());
        for (_, plan, record) in &plans {
            let manifest = if new_code { snapshot::manifest(record)? } else { None };
            let source = manifest.map(|manifest| (manifest.root, manifest.include));
            if let Some(source @ (root, include)) =
                source.as_ref().filter(|source| !code.contains_key(*source))
            {
                let snapshot: Snapshot = client.scan(root, include, plan)?;
                let packed = Packed::new(&snapshot, self.record.dir(), client.reporter.as_ref())?;
                code.insert(
                    source.clone(),
                    (Fingerprint::new(&snapshot, false, self.record.dir())?, packed, snapshot),
                );
            }
            sources.push(source);
        }
        Enrolment::new(self, backend, &first, binary)?.carry_out(self, |sweep, enrolment| {
            for ((place, plan, _), source) in plans.into_iter().zip(sources) {
                client.reporter.go_on()?;
                let replace_code = |record: &Record| {
                    let Some((fingerprint, packed, snapshot)) = source.as_ref().map(|source| &code[source])
                    else {
                        return Ok(());
                    };
                    // What a run has written to its working folder stays there, so the new code goes in beside it.
                    if snapshot::remove_code(record)? {
                        snapshot.copy_into(record, client.reporter.as_ref())?;
                    } else {
                        packed.link_into(record)?;
                    }
                    Ok(fingerprint.link_into(record)?)
                };
                enrolment.add_resumed(sweep, place, plan, &replace_code)?;
            }
            Ok(())
        })
    }

    /// Claims alone keep a point from running twice. Taking turns also keeps two submitters to one limit.
    fn take_turn(&self) -> Result<std::fs::File> {
        let turn = self.record.turn().map_err(unwritable)?;
        let mut has_told = false;
        // Some file systems have no locks.
        while let Err(std::fs::TryLockError::WouldBlock) = turn.try_lock() {
            if !std::mem::replace(&mut has_told, true) {
                self.client
                    .reporter
                    .note(&format!("waiting for another command that is submitting {}", self.id()));
            }
            self.client.reporter.go_on()?;
            std::thread::sleep(super::POLL);
        }
        if turn.try_lock().is_ok() {
            self.record.remove_drafts();
        }
        Ok(turn)
    }

    /// Refreshes, and waits until the backend has let go of every run that has ended.
    fn settle(&mut self) -> Result<()> {
        self.refresh()?;
        for place in 0..self.members.len() {
            let lingers = |view: &&View| view.state.ended.is_some() && view.has_questions();
            if let Some(view) = self.members[place].view.as_ref().filter(lingers) {
                let mut run = self.run(view.clone());
                run.wait()?;
                self.members[place].view = Some(run.view);
            }
        }
        Ok(())
    }
}

impl Member {
    fn can_resume(&self) -> bool {
        self.state().is_some_and(|state| state.has_ended() && state != RunState::Succeeded)
    }
}
