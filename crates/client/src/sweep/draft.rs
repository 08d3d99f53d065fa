//! Plans every point of a grid, and finds the key by which each is known. Nothing is written here.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::num::NonZeroU32;
use std::path::Path;
use std::rc::Rc;

use jiff::Timestamp;
use runyard_backend::batch::{self, Batch, Queue};
use runyard_backend::staging::snapshot::{self, Reach, Scope};
use runyard_backend::{Batches, Request, Result};
use runyard_backends::Origin;
use runyard_core::job::Point;
use runyard_core::plan::{ItemSource, StagePlan, name_of};
use runyard_core::{Job, Plan, items};
use runyard_record::{Home, Launch, Record, SweepHeader};
use serde::Serialize;
use sha2::{Digest, Sha256};

use super::{Code, Sweep, SweepOptions, identity, queue};
use crate::prepare::Prepared;
use crate::{Client, Submission, code};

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

/// A sweep whose every point has been checked.
pub(super) struct SweepDraft {
    pub sweep: Sweep,
    pub prepared: Prepared,
    pub points: Vec<Planned>,
    /// What the code is, also where no snapshot is taken of it.
    pub scope: Scope,
    pub foreground: bool,
}

pub(super) struct Planned {
    pub job: Job,
    pub plan: Plan,
    /// The items that its key was made from, for its record.
    pub lists: Vec<(StagePlan, Rc<SweepList>)>,
    pub call: Option<std::path::PathBuf>,
}

pub(super) struct SweepList {
    pub items: Vec<u8>,
    digest: String,
}

/// Each source is read once, however many points have it. One may be stdin.
#[derive(Default)]
struct SweepLists(HashMap<String, Option<Rc<SweepList>>>);

impl SweepLists {
    /// A list that cannot be read here is the nodes' to find.
    fn of(&mut self, plan: &Plan, here: &Path) -> Vec<(StagePlan, Rc<SweepList>)> {
        let stages = plan.tasks.iter().flat_map(|tasks| &tasks.stages);
        let listed = stages.filter(|stage| {
            stage.is_first() && matches!(stage.items, ItemSource::Lines(_) | ItemSource::Glob(_))
        });
        let read = |stage: &StagePlan| {
            let items = items::read(stage, here).ok()?;
            Some(Rc::new(SweepList { digest: hex::encode(Sha256::digest(&items)), items }))
        };
        let list = |stage: &StagePlan| {
            Some((
                stage.clone(),
                self.0.entry(stage.items.to_string()).or_insert_with(|| read(stage)).clone()?,
            ))
        };
        listed.filter_map(list).collect()
    }
}

impl Client {
    pub(super) fn draft(
        &self,
        job: &Job,
        submission: &Submission,
        options: &SweepOptions,
        is_dry_run: bool,
    ) -> Result<SweepDraft> {
        let (values, here) = (job.points()?, self.environment.folder()?);
        for name in job.unused_grid_names()? {
            self.reporter
                .warn(&format!("the job has no {{{name}}}, so its values reach it only in a variable"));
        }
        let mut bare = job.clone();
        bare.grid.clear();
        let jobs = Vec::from_iter(values.iter().map(|point| bare.at(point)));
        let words = BTreeSet::from_iter(jobs.iter().flat_map(code::words_of));
        let prepared = self.prepare(&jobs[0], submission, Some(&words), is_dry_run)?;
        let (paths, backend) = (self.paths(prepared.capabilities)?, &prepared.entry.name);
        let cluster = match prepared.backend.cluster(&prepared.plan.options) {
            Err(_) if is_dry_run => None,
            cluster => cluster?,
        };
        let place = identity::PointOrigin {
            project: here,
            site: &self.site.site.cluster,
            cluster: cluster.as_deref(),
        };

        let reruns = self.reruns();
        let (mut points, mut keyed, mut lists) = (Vec::new(), Vec::new(), SweepLists::default());
        for (job, point) in jobs.into_iter().zip(values) {
            self.reporter.check_interrupted()?;
            let plan = self.plan_like(&prepared, &job, &Home::new_id(&name_of(&job)), &paths)?;
            let mut lists = lists.of(&plan, here);
            let job_key = identity::job_key(&job, &point, backend);
            let key =
                identity::point_key(&job_key, &place, lists.iter().map(|(_, list)| list.digest.as_str()));
            let key = match (reruns.get(&key), options.code) {
                (count, Code::Rerun) => identity::rerun_key(&key, count.unwrap_or(&0) + 1),
                (Some(count), _) => identity::rerun_key(&key, *count),
                (None, _)
                    if reruns.contains_key(&job_key)
                        && lists.is_empty()
                        && self.is_same_point(&job_key, &place) =>
                {
                    job_key
                }
                (None, _) => key,
            };
            keyed.push((key, point));
            // The nodes may see other files: through a mount, or once the setup lines have run.
            lists.retain(|(stage, _)| {
                let is_mounted = |path: &String| {
                    plan.mounts.iter().any(|mount| Path::new(path).starts_with(&mount.target))
                };
                prepared.capabilities.shared_folder
                    && match &stage.items {
                        ItemSource::Lines(path) => !is_mounted(path),
                        ItemSource::Glob(pattern) => !is_mounted(pattern) && plan.setup.is_empty(),
                        _ => false,
                    }
            });
            let call = submission
                .call
                .as_ref()
                .map(|folder| here.join(folder).join(format!("{}.zip", points.len())));
            points.push(Planned { job, plan, lists, call });
        }
        let (name, asked) = (name_of(job), options.max_parallel.map(NonZeroU32::get));
        let record = self.home.sweep(&identity::sweep_id(&name, &keyed));
        let header = SweepHeader {
            name,
            backend: backend.clone(),
            built_in: prepared.entry.origin == Origin::BuiltIn,
            max_parallel: match prepared.backend.queue(&prepared.plan.options) {
                Queue::Machine => Some(queue::limit(&prepared, asked, &self.environment)?),
                _ => asked,
            },
            submitted: Timestamp::now(),
            code: record.header().ok().and_then(|header| header.code),
            points: keyed,
        };
        let scope = match &prepared.snapshot {
            Some(snapshot) => snapshot.scope().clone(),
            None => code::scope(here, &[], &words, Reach::Container, &self.environment),
        };
        let (sweep, foreground) = (Sweep::new(self.clone(), header, record), submission.foreground);
        Ok(SweepDraft { sweep, prepared, points, scope, foreground })
    }

    /// For each point that a sweep lists, how often it has been rerun.
    fn reruns(&self) -> BTreeMap<String, u32> {
        let sweeps = self.home.sweeps().into_iter().filter(|sweep| sweep.home().root() == self.home.root());
        let mut reruns = BTreeMap::new();
        for (key, _) in sweeps.flat_map(|sweep| sweep.header()).flat_map(|header| header.points) {
            let (key, count) = identity::split_rerun_key(&key);
            let most = reruns.entry(key.to_owned()).or_default();
            *most = count.max(*most);
        }
        reruns
    }

    /// Stored sweeps may know a point by its job alone. Its record then says where it ran.
    fn is_same_point(&self, job_key: &str, place: &identity::PointOrigin<'_>) -> bool {
        let stored = || {
            let record = self.home.sweep("").runs_of(job_key).ok()?.1?;
            let plan = record.plan().ok()?;
            let project = snapshot::manifest(&record)
                .ok()?
                .map_or(plan.placement.work_dir.into(), |manifest| manifest.scope.here());
            let handle = record.header().ok()?.launch.handle;
            let is_same_cluster = place.cluster.is_none_or(|cluster| handle["cluster"] == cluster);
            Some(
                project == place.project
                    && plan.site.unwrap_or_default().cluster == place.site
                    && is_same_cluster,
            )
        };
        stored().unwrap_or(false)
    }

    pub(super) fn render_all(
        &self,
        SweepDraft { sweep, prepared, points, foreground, .. }: &SweepDraft,
    ) -> Result<String> {
        let tag = batch::new_tag();
        let launch = |(place, point): (usize, &Planned)| {
            (self.home.record(&point.plan.run_id), super::submit::launch(0, &tag, place))
        };
        let launches: Vec<(Record, Launch)> = points.iter().enumerate().map(launch).collect();
        let mut requests = Vec::new();
        for (point, (record, launch)) in points.iter().zip(&launches) {
            let mut request = Request::new(
                &point.plan,
                record,
                launch,
                &prepared.binary,
                &self.environment,
                self.reporter.as_ref(),
            );
            request.snapshot = prepared.snapshot.as_ref();
            request.foreground = *foreground && !prepared.capabilities.shared_folder;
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
        let draft = self.draft(job, submission, options, true)?;
        let (request, id) = (self.render_all(&draft)?, draft.sweep.id().to_owned());
        let SweepHeader { backend, max_parallel, points, .. } = draft.sweep.header;
        let points = points.into_iter().map(|(_, point)| point).collect();
        let plans = draft.points.into_iter().map(|point| point.plan).collect();
        Ok(SweepDryRun { id, backend, max_parallel, points, plans, request })
    }
}
