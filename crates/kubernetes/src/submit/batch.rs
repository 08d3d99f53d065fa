//! Submits a sweep's runs, and under a limit the [throttle](super::throttle) that holds them back.

use std::collections::{BTreeMap, HashSet};

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use kube::api::{DeleteParams, ListParams};
use runyard_backend::batch::Batch;
use runyard_backend::staging::packed;
use runyard_backend::{Launched, Result, Submitted};
use serde_json::{Value, json};

use super::throttle::{self, SWEEP, ThrottleSpec};
use super::{limit_ranges, quotas, upload};
use crate::api::cluster::{Cluster, ask};
use crate::api::names;
use crate::api::run::{ClusterRun, address_of};
use crate::options::KubernetesOptions;
use crate::render::account::AccountObjects;
use crate::render::bundle::Bundle;
use crate::render::manifests::{self, Manifests};
use crate::render::template;
use crate::submit;

/// Its objects, label and flag say `gate`, which clusters and released agents know it by.
const THROTTLE: &str = "gate";

/// Gives each run's manifests in turn. Runs that share their code share one bundle of it.
struct Maker<'a> {
    batch: &'a Batch<'a>,
    last: Option<(Option<Option<u64>>, Manifests)>,
}

impl Maker<'_> {
    fn make(&mut self, place: usize) -> Result<&mut Manifests> {
        let Batch { sweep, requests, .. } = *self.batch;
        let request = &requests[place];
        // A run that is resumed is also sent the files that it has written.
        let code = (request.launch.number == 0).then(|| packed::identity(request.record));
        let mut manifests = match self.last.take() {
            Some((same, last)) if code.is_some() && same == code => {
                Manifests::with_bundles(request, last.bundles)?
            }
            _ => {
                packed::unpack(request.record)?;
                Manifests::new(request)?
            }
        };
        for job in &mut manifests.jobs {
            job["metadata"]["labels"][SWEEP] = sweep.into();
        }
        Ok(&mut self.last.insert((code, manifests)).1)
    }
}

fn is_held(batch: &Batch<'_>, place: usize) -> bool {
    batch.limit.is_some_and(|limit| !batch.going.is_empty() || place >= limit as usize)
}

/// The queue that Kueue would give the first of these Jobs that names none.
async fn default_queue(cluster: &Cluster, jobs: &[Value]) -> Result<Option<String>> {
    let queue = |job: &Value| job["metadata"]["labels"][names::KUEUE_QUEUE].as_str().map(String::from);
    let Some(job) = jobs.iter().find(|job| queue(job).is_none()) else { return Ok(None) };
    Ok(queue(&cluster.dry_run(job).await?))
}

struct ThrottleObjects {
    name: String,
    orders: ThrottleSpec,
    /// Holds the orders. It owns all else but the Job, which owns it.
    map: Value,
    access: AccountObjects,
    job: Value,
}

impl ThrottleObjects {
    fn new(batch: &Batch<'_>, agent: &Bundle) -> Result<Option<Self>> {
        let is_needed = |limit: &u32| !batch.going.is_empty() || batch.requests.len() > *limit as usize;
        let Some(limit) = batch.limit.filter(is_needed) else { return Ok(None) };
        let (name, options) =
            (format!("runyard-gate-{}", batch.tag), KubernetesOptions::of(&batch.requests[0].plan.options));
        let labels = json!({names::MANAGED_BY: "runyard", SWEEP: batch.sweep, names::PART: THROTTLE});
        let object = |version: &str, kind: &str, body| {
            manifests::object(version, kind, &name, &labels, &options, body)
        };
        let jobs = batch.requests.iter().flat_map(|request| {
            let launch = names::launch(&request.plan.run_id, request.launch.number);
            (0..request.plan.roles.len()).map(move |role| names::job(&launch, role))
        });
        let rules = json!([
            {"apiGroups": [""], "resources": ["configmaps"], "resourceNames": [name], "verbs": ["get"]},
            {"apiGroups": ["batch"], "resources": ["jobs"], "verbs": ["get", "list"]},
            {"apiGroups": ["batch"], "resources": ["jobs"], "resourceNames": Vec::from_iter(jobs), "verbs": ["patch"]},
        ]);
        let mut pod = pod(batch, &name, agent)?;
        let access = AccountObjects::new(&name, rules, [&mut pod], object);
        // It keeps no state, so a pod that is evicted is simply replaced.
        let spec = json!({"backoffLimit": i32::MAX, "ttlSecondsAfterFinished": 0, "template": pod});
        let orders = ThrottleSpec {
            sweep: batch.sweep.to_owned(),
            batch: batch.tag.to_owned(),
            limit,
            is_complete: false,
        };
        Ok(Some(Self {
            map: object("v1", "ConfigMap", json!({"data": orders.data()})),
            access,
            job: object("batch/v1", "Job", json!({"spec": spec})),
            name,
            orders,
        }))
    }

    async fn create(&self, cluster: &Cluster, first: &Manifests, batch: &Batch<'_>) -> Result<()> {
        let owner = cluster.create(&self.map).await?;
        self.access.grant(cluster, |object| manifests::owned(object, &owner)).await?;
        let job = limit_ranges::fitted(cluster, &self.job).await;
        submit::dry_run(cluster, &job).await?;
        let point = limit_ranges::all_fitted(cluster, &first.jobs).await;
        quotas::check(cluster, batch.requests[0].plan, &point, Some(&job)).await?;
        upload::upload(cluster, &first.bundles[0], &owner, batch.requests[0].reporter).await?;
        upload::add_owner(cluster, &self.name, &cluster.create(&job).await?).await?;
        Ok(())
    }
}

fn pod(batch: &Batch<'_>, name: &str, agent: &Bundle) -> Result<Value> {
    let arguments = ["throttle".into(), format!("--gate={name}")];
    let mut pod = template::small(&batch.requests[0], template::pieces(agent).collect(), &arguments)?;
    let own = json!({"metadata": {"labels": {names::RUN: null, SWEEP: batch.sweep, names::PART: THROTTLE}}});
    template::merge(&mut pod, &own);
    Ok(pod)
}

pub fn render(batch: &Batch<'_>) -> Result<String> {
    let (mut maker, mut yaml) = (Maker { batch, last: None }, String::new());
    for place in 0..batch.requests.len() {
        let manifests = maker.make(place)?;
        if place == 0
            && let Some(ThrottleObjects { map, access, job, .. }) =
                ThrottleObjects::new(batch, &manifests.bundles[0])?
        {
            yaml += &manifests::documents([&map].into_iter().chain(access.objects()).chain([&job]))?;
        }
        if is_held(batch, place) {
            manifests.jobs.iter_mut().for_each(|job| throttle::hold(job, None));
        }
        yaml += &manifests.to_yaml()?;
    }
    Ok(yaml)
}

pub async fn submit(batch: &Batch<'_>, accept: &mut dyn FnMut(Submitted)) -> Result<()> {
    let Some(first) = batch.requests.first() else { return Ok(()) };
    let cluster = Cluster::reach(&address_of(first.record, first.plan), first.environment).await?;
    let (mut maker, mut throttle, mut accepted) = (Maker { batch, last: None }, None, 0);
    let all = async {
        let mut queue = None;
        for (place, request) in batch.requests.iter().enumerate() {
            request.reporter.check_interrupted()?;
            let manifests = maker.make(place)?;
            if place == 0 && is_held(batch, batch.requests.len() - 1) {
                queue = default_queue(&cluster, &manifests.jobs).await?;
            }
            if is_held(batch, place) {
                manifests.jobs.iter_mut().for_each(|job| throttle::hold(job, queue.as_deref()));
            }
            // The throttle comes first, so that a client that is killed leaves no Job held for ever.
            if place == 0
                && let Some(new) = ThrottleObjects::new(batch, &manifests.bundles[0])?
            {
                throttle.insert(new).create(&cluster, manifests, batch).await?;
            }
            accept(submit::submit(request, manifests).await?);
            accepted += 1;
        }
        Ok(())
    };
    let result = all.await;
    // If this fails too, the throttle leaves by itself in the end.
    if let Some(ThrottleObjects { name, orders, .. }) = throttle {
        let (own, data) = (
            ListParams::default().fields(&format!("metadata.name={name}")),
            ThrottleSpec { is_complete: true, ..orders }.data(),
        );
        if accepted == 0 && delete_throttles(&cluster, own).await.is_err() {
            tracing::debug!("cannot delete the throttle");
        }
        if accepted > 0 && cluster.patch::<ConfigMap>(&name, json!({"data": data})).await.is_err() {
            tracing::debug!("cannot tell the throttle that the batch is complete");
        }
    }
    result
}

/// A throttle whose own pod cannot start would otherwise outlast a sweep that is cancelled.
pub async fn close_throttles(cancelled: &[&Launched]) -> Result<()> {
    let tags: HashSet<&str> = cancelled.iter().map(|run| run.tag()).collect();
    let sweeps: BTreeMap<_, _> =
        cancelled.iter().filter_map(|run| Some((run.header.sweep.as_ref()?, run))).collect();
    for (sweep, run) in sweeps {
        let cluster = ClusterRun::find(run).await?.cluster;
        let with = |label: &str| ListParams::default().labels(&format!("{SWEEP}={sweep},{label}"));
        let held = ask(cluster.api::<Job>().list_metadata(&with(throttle::HELD))).await?;
        if held.iter().flat_map(|job| job.labels().get(names::TAG)).all(|tag| tags.contains(tag.as_str())) {
            delete_throttles(&cluster, with(&format!("{}={THROTTLE}", names::PART))).await?;
        }
    }
    Ok(())
}

async fn delete_throttles(cluster: &Cluster, which: ListParams) -> Result<()> {
    ask(cluster.api::<Job>().delete_collection(&DeleteParams::background(), &which)).await?;
    ask(cluster.api::<ConfigMap>().delete_collection(&DeleteParams::background(), &which)).await?;
    Ok(())
}
