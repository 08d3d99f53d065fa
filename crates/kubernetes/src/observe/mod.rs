//! Asks each namespace once about all of its runs.

pub(crate) mod diagnosis;
pub(crate) mod follow;
pub(crate) mod probe;

use std::collections::BTreeMap;

use itertools::Itertools;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{ConfigMap, Event, Pod};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::ListParams;
use runyard_backend::{Intent, Launched, Nodes, Result, Urgency};

use self::diagnosis::Observed;
use crate::api::cluster::{ApiResult, Cluster, ClusterAddress, ask, block_on};
use crate::api::run::ClusterRun;
use crate::api::{names, pods, store};
use crate::logs::Logs;
use crate::options::KubernetesOptions;

/// Every start takes about this long, which needs no explaining.
const USUAL_START_SECONDS: i64 = 4;

struct Objects {
    jobs: Vec<Job>,
    pods: Vec<Pod>,
    states: Vec<ConfigMap>,
}

pub fn observe(launches: &[&Launched], intent: Intent) -> Vec<Result<Nodes>> {
    let runs: Vec<_> = launches.iter().map(|run| block_on(ClusterRun::find_to(run, intent))).collect();
    let groups = runs.iter().flatten().cloned().into_group_map_by(|run| run.cluster.address());
    let mut listed: BTreeMap<ClusterAddress, ApiResult<Objects>> = BTreeMap::new();
    let observe = |(run, launched): (Result<ClusterRun>, &&Launched)| {
        block_on(async {
            let run = run?;
            let address = run.cluster.address();
            if !listed.contains_key(&address) {
                listed.insert(address.clone(), list(&run.cluster, &groups[&address]).await);
            }
            let objects = listed[&address].as_ref().map_err(Clone::clone)?;
            examine(&run, objects, launched.header.launch.submitted).await
        })
    };
    runs.into_iter().zip(launches).map(observe).collect()
}

/// In this order, each list is at least as new as what is concluded from the one before it.
async fn list(cluster: &Cluster, runs: &[ClusterRun]) -> ApiResult<Objects> {
    let tags: Vec<&str> = runs.iter().map(|run| run.tag.as_str()).collect();
    let selector = format!("{} in ({})", names::TAG, tags.join(","));
    let (jobs, pods) = (cluster.list(&selector).await?, cluster.list(&selector).await?);
    let states = match runs {
        // For a list, the server may read every ConfigMap, and the agent's pieces are large.
        [run] => Vec::from_iter(cluster.get(&run.name).await?),
        _ => cluster.list(&format!("{selector},{}=state", names::PART)).await?,
    };
    Ok(Objects { jobs, pods, states })
}

fn own<K: ResourceExt + Clone>(run: &ClusterRun, objects: &[K]) -> Vec<K> {
    objects.iter().filter(|object| object.labels().get(names::TAG) == Some(&run.tag)).cloned().collect()
}

async fn examine(run: &ClusterRun, objects: &Objects, submitted: jiff::Timestamp) -> Result<Nodes> {
    let (jobs, (mut pods, mut replaced)) = (own(run, &objects.jobs), pods::by_node(own(run, &objects.pods)));
    let state = match own(run, &objects.states).first().filter(|_| !jobs.is_empty()) {
        Some(map) => {
            let state = store::state_in(map)?;
            // The client that cancelled may not have reached the cluster.
            // And without one of its Jobs, a run could only wait.
            let lacks_a_job = jobs.len() < run.plan.roles.len() && state.ended.is_none();
            if run.intent == Intent::Reconcile
                && (run.record_state(&state)?.cancel || lacks_a_job)
                && !state.cancel
            {
                run.cancel(Urgency::Graceful).await?;
            }
            state
        }
        None => run.last_state().await?,
    };
    let slots = run.slots();
    if state.progress.started.is_some() && state.ended.is_none() && pods.len() < slots.len() {
        // They may have been made, and have met, since they were listed.
        (pods, replaced) = pods::by_node(run.pods().await?);
    }
    replaced.iter().rev().chain(pods.values()).for_each(|pod| run.note_removal(pod));
    let (noted_removal, now) = (&|node| run.noted_removal(node), Timestamp::now());
    let age = (now.as_second() - submitted.as_second()).unsigned_abs();
    let may_have_expired =
        KubernetesOptions::of(&run.plan.options).keep.is_some_and(|keep| age >= keep.0.as_secs());
    let (plan, slots, jobs, pods, replaced, state) = (&*run.plan, &slots, &jobs, &pods, &replaced, &state);
    let observed =
        Observed { plan, slots, jobs, pods, replaced, state, noted_removal, now, may_have_expired };
    let nodes = observed.judge();
    // No pod may look at another, so the next leader would wait for one that may only be cut off.
    if let Some((lease, end)) = observed.dead_leader().filter(|_| run.intent == Intent::Reconcile)
        && !matches!(nodes, Nodes::Gone(_))
    {
        run.store().end_lease(lease, end).await?;
    }
    match (&nodes, observed.laggard()) {
        (Nodes::Pending(None), Some(laggard))
            if now.as_second() - submitted.as_second() > USUAL_START_SECONDS =>
        {
            return Ok(Nodes::Pending(latest_news(&run.cluster, &laggard).await));
        }
        (Nodes::Gone(Some(outcome)), _) if run.intent == Intent::Reconcile => {
            let close = |state: &mut runyard_core::state::State| state.close(outcome.clone());
            if let Some(state) = run.store().stop(Urgency::Immediate, close).await? {
                // An agent may have written the true end just now.
                if state.outcome() != Some(outcome) {
                    run.record_state(&state)?;
                }
            }
            // An agent's last words become part of the cause. The cause stands without them.
            if Logs::new(run).fetch().await.is_err() {
                tracing::debug!("cannot fetch the pods' last lines");
            }
        }
        _ => {}
    }
    Ok(nodes)
}

/// A full quota, a volume that does not mount and a slow pull show only in events.
pub async fn latest_news(cluster: &Cluster, name: &str) -> Option<String> {
    let about = ListParams::default().fields(&format!("involvedObject.name={name}"));
    let events = ask(cluster.api::<Event>().list(&about)).await.ok()?.items;
    let is_news = |event: &Event| {
        event.type_.as_deref() == Some("Warning") || event.reason.as_deref() == Some("Pulling")
    };
    let latest = events.into_iter().filter(is_news).max_by_key(|event| event.last_timestamp.clone())?;
    Some(format!("{}: {}", latest.reason?, latest.message?))
}
