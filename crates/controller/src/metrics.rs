//! What the controller tells Prometheus and the kubelet about itself.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use kube::api::DynamicObject;
use kube::runtime::reflector::Store;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::status::{COMPLETE, FAILED, STALLED, SUSPENDED};
use crate::train_job::TrainJob;

/// A TrainJob's state is the first of these conditions that it has.
const STATES: [&str; 4] = [COMPLETE, FAILED, SUSPENDED, STALLED];
const ACTIVE: &str = "Active";

type Label = [(&'static str, &'static str); 1];

pub struct ControllerMetrics {
    registry: Registry,
    pub leader: Gauge,
    pub launches: Counter,
    passes: Family<Label, Counter>,
    pass_seconds: Histogram,
    by_state: Family<Label, Gauge>,
    train_jobs: OnceLock<Store<DynamicObject>>,
    is_ready: AtomicBool,
}

impl ControllerMetrics {
    pub fn new() -> Self {
        let mut metrics = Self {
            registry: Registry::with_prefix("runyard_controller"),
            leader: Gauge::default(),
            launches: Counter::default(),
            passes: Family::default(),
            pass_seconds: Histogram::new(exponential_buckets(0.001, 4.0, 9)),
            by_state: Family::default(),
            train_jobs: OnceLock::new(),
            is_ready: AtomicBool::new(false),
        };
        let registry = &mut metrics.registry;
        registry.register("leader", "1 if this replica leads", metrics.leader.clone());
        registry.register("launches", "Launches whose Jobs this replica has made", metrics.launches.clone());
        registry.register("reconciles", "Passes over a TrainJob, by result", metrics.passes.clone());
        registry.register("reconcile_duration_seconds", "How long a pass took", metrics.pass_seconds.clone());
        registry.register(
            "trainjobs",
            "TrainJobs that the leader manages, by state",
            metrics.by_state.clone(),
        );
        metrics
    }

    pub fn count_from(&self, train_jobs: Store<DynamicObject>) {
        self.train_jobs.get_or_init(|| train_jobs);
    }

    pub fn observe(&self, result: &'static str, time: Duration) {
        self.passes.get_or_create(&[("result", result)]).inc();
        self.pass_seconds.observe(time.as_secs_f64());
    }

    pub fn set_ready(&self, is_ready: bool) {
        self.is_ready.store(is_ready, Ordering::Relaxed);
    }

    pub fn is_ready(&self) -> bool {
        self.is_ready.load(Ordering::Relaxed)
    }

    pub fn encode(&self) -> String {
        if let Some(train_jobs) = self.train_jobs.get() {
            let state = |object: &DynamicObject| {
                let status = TrainJob(object).status();
                STATES.into_iter().find(|state| status.is(state)).unwrap_or(ACTIVE)
            };
            let ours = train_jobs.state_filter(|object| TrainJob(object).is_ours());
            let states: Vec<&str> = ours.iter().map(|object| state(object)).collect();
            for state in STATES.into_iter().chain([ACTIVE]) {
                let count = states.iter().filter(|theirs| **theirs == state).count();
                self.by_state.get_or_create(&[("state", state)]).set(count as i64);
            }
        }
        let mut text = String::new();
        // Writing to a String does not fail.
        let _ = prometheus_client::encoding::text::encode(&mut text, &self.registry);
        text
    }
}
