//! Watches the cluster, and keeps of each object only what decisions need.

use std::fmt::Debug;
use std::future::ready;
use std::hash::Hash;
use std::sync::Arc;

use futures_util::{Stream, StreamExt, stream};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{ConfigMap, Pod, PodSpec};
use kube::api::DynamicObject;
use kube::runtime::reflector::store::Writer;
use kube::runtime::reflector::{ObjectRef, Store};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, Resource, ResourceExt};
use runyard_backend::Result;
use runyard_compat::kubeflow::{CLUSTER_RUNTIME, RUNTIME, TRAIN_JOB};
use runyard_kubernetes::in_cluster::{ApiError, NamespacedKind, names};
use serde::de::DeserializeOwned;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use crate::log::log;
use crate::seen::{Observation, PLAN_PART, STATE_PART};
use crate::status::STALLED;
use crate::train_job::{self, LABEL, TrainJob};

/// A page is held twice while it is read.
const PAGE: u32 = 100;

type Key = ObjectRef<DynamicObject>;

pub struct Cache {
    pub train_jobs: Store<DynamicObject>,
    pub jobs: Store<Job>,
    pods: Store<Pod>,
    maps: Store<ConfigMap>,
}

impl Cache {
    /// Returns once it has seen all that there is, with the TrainJobs that change, or whose objects do.
    pub async fn start(client: &Client, namespace: Option<&str>) -> (Self, impl Stream<Item = Key> + use<>) {
        let (wake, mut woken) = unbounded_channel();
        let dynamic = |kind: &str| {
            let resource = train_job::resource_of(kind);
            match namespace.filter(|_| kind != CLUSTER_RUNTIME) {
                Some(namespace) => {
                    Api::<DynamicObject>::namespaced_with(client.clone(), namespace, &resource)
                }
                None => Api::all_with(client.clone(), &resource),
            }
        };
        let sender = wake.clone();
        let changed = move |object: &DynamicObject| {
            drop(sender.send(Key::from_obj_with(object, train_job::resource())))
        };
        let api = dynamic(TRAIN_JOB);
        let train_jobs = keep(api, train_job::resource(), "", trim_train_job, changed).await;
        for kind in [RUNTIME, CLUSTER_RUNTIME] {
            let (wake, train_jobs) = (wake.clone(), train_jobs.clone());
            // A runtime is read when it is needed. Its coming only matters to the TrainJobs that wait for it.
            let changed = move |runtime: &DynamicObject| {
                let waits = |object: &DynamicObject| {
                    TrainJob(object).runtime_name() == runtime.metadata.name.as_deref()
                        && TrainJob(object).status().is(STALLED)
                };
                for object in train_jobs.state_filter(waits) {
                    let _ = wake.send(Key::from_obj_with(&object, train_job::resource()));
                }
            };
            keep(
                dynamic(kind),
                train_job::resource_of(kind),
                "",
                |runtime| runtime.data = Default::default(),
                changed,
            )
            .await;
        }
        let parts = format!("{LABEL},{} in ({STATE_PART},{PLAN_PART})", names::PART);
        let cache = Self {
            train_jobs,
            jobs: keep_children(client, namespace, LABEL, trim_job, &wake).await,
            pods: keep_children(client, namespace, LABEL, trim_pod, &wake).await,
            maps: keep_children(client, namespace, &parts, |_| (), &wake).await,
        };
        (cache, stream::poll_fn(move |context| woken.poll_recv(context)))
    }

    pub fn seen(&self, train_job: TrainJob<'_>) -> Result<Observation> {
        fn of_run<K: NamespacedKind>(store: &Store<K>, namespace: &str, run: &String) -> Vec<Arc<K>> {
            store.state_filter(|object| {
                object.labels().get(names::RUN) == Some(run)
                    && object.meta().namespace.as_deref() == Some(namespace)
            })
        }
        let (namespace, run) = (train_job.namespace(), &train_job.run_id());
        let jobs = of_run(&self.jobs, namespace, run).into_iter().map(Arc::unwrap_or_clone).collect();
        let pods = of_run(&self.pods, namespace, run).into_iter().map(Arc::unwrap_or_clone).collect();
        Observation::new(train_job, &of_run(&self.maps, namespace, run), jobs, pods)
    }
}

async fn keep_children<K: NamespacedKind + Sync>(
    client: &Client,
    namespace: Option<&str>,
    labels: &str,
    trim: fn(&mut K),
    wake: &UnboundedSender<Key>,
) -> Store<K> {
    let api = namespace
        .map_or_else(|| Api::all(client.clone()), |namespace| Api::namespaced(client.clone(), namespace));
    let wake = wake.clone();
    let changed = move |child: &K| {
        if let (Some(name), Some(namespace)) = (child.labels().get(LABEL), child.namespace()) {
            let _ = wake.send(Key::new_with(name, train_job::resource()).within(&namespace));
        }
    };
    keep(api, (), labels, trim, changed).await
}

/// Calls `changed` once the store has the change.
async fn keep<K>(
    api: Api<K>,
    kind: K::DynamicType,
    labels: &str,
    trim: fn(&mut K),
    changed: impl Fn(&K) + Send + 'static,
) -> Store<K>
where
    K: Resource + Clone + Debug + DeserializeOwned + Send + Sync + 'static,
    K::DynamicType: Clone + Eq + Hash + Send + Sync,
{
    let plural = K::plural(&kind).into_owned();
    let mut writer = Writer::new(kind);
    let (store, reader) = (writer.as_reader(), writer.as_reader());
    let config = watcher::Config::default().labels(labels).page_size(PAGE);
    let events = watcher(api, config).default_backoff().modify(move |object| {
        object.meta_mut().managed_fields = None;
        object.annotations_mut().remove("kubectl.kubernetes.io/last-applied-configuration");
        trim(object);
    });
    tokio::spawn(events.for_each(move |event| {
        match event {
            Ok(event) => {
                // What went while the watch was down is in no event.
                let before =
                    if matches!(event, watcher::Event::InitDone) { reader.state() } else { Vec::new() };
                writer.apply_watcher_event(&event);
                match &event {
                    watcher::Event::Apply(object) | watcher::Event::Delete(object) => changed(object),
                    watcher::Event::InitDone => {
                        before.iter().chain(&reader.state()).for_each(|object| changed(object))
                    }
                    _ => {}
                }
            }
            Err(watcher::Error::InitialListFailed(error) | watcher::Error::WatchStartFailed(error)) => {
                log(format!("cannot watch {plural}: {}", ApiError::from(error).message));
            }
            // Watches end, and are opened again.
            Err(_) => {}
        }
        ready(())
    }));
    // Its writer lives as long as the task, which never ends.
    let _ = store.wait_until_ready().await;
    store
}

fn trim_train_job(object: &mut DynamicObject) {
    if TrainJob(object).status().has_ended()
        && let Some(spec) = object.data.get_mut("spec").and_then(|spec| spec.as_object_mut())
    {
        spec.retain(|key, _| key == "managedBy");
    }
}

fn trim_job(job: &mut Job) {
    job.spec.iter_mut().for_each(|spec| spec.template = Default::default());
}

fn trim_pod(pod: &mut Pod) {
    pod.spec = pod.spec.take().map(|PodSpec { hostname, node_name, node_selector, .. }| PodSpec {
        hostname,
        node_name,
        node_selector,
        ..PodSpec::default()
    });
    let containers = pod.status.iter_mut().flat_map(|status| status.container_statuses.iter_mut().flatten());
    containers.for_each(|container| (container.volume_mounts, container.resources) = (None, None));
}
