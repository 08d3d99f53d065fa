//! Elects one replica to do the work, by a Lease.
//!
//! Each replica times the lease on its own clock. A leader that cannot renew it stops before another may take it.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::Api;
use kube::api::PostParams;
use runyard_backend::Error;
use runyard_kubernetes::in_cluster::{ApiResult, Cluster, ask};
use tokio::time::{Instant, sleep, timeout_at};

use crate::log::log;
use crate::metrics::ControllerMetrics;

const NAME: &str = "runyard-controller";
const TRY_EVERY: Duration = Duration::from_secs(2);
const RELEASE_PAUSE: Duration = Duration::from_millis(250);
/// A leader stops this long after the start of its last renewal.
const RENEW_WITHIN: Duration = Duration::from_secs(20);
/// Another takes a lease that it has watched stay the same this long.
const LEASE: Duration = Duration::from_secs(25);

pub struct Election {
    api: Api<Lease>,
    identity: String,
    metrics: Arc<ControllerMetrics>,
    /// The lease as it was last seen, and since when it has been so.
    seen: Option<(LeaseSpec, Instant)>,
    renewed: Option<Instant>,
}

impl Election {
    pub fn new(cluster: &Cluster, identity: &str, metrics: Arc<ControllerMetrics>) -> Self {
        Self { api: cluster.api(), identity: identity.to_owned(), metrics, seen: None, renewed: None }
    }

    pub async fn win(&mut self) {
        let mut said = String::new();
        loop {
            let tried = self.take().await;
            self.metrics.set_ready(tried.is_ok());
            let news = match tried {
                Ok(None) => break,
                Ok(Some(leader)) => format!("standing by: {leader} leads"),
                Err(error) => format!("cannot take the lease: {}", error.message),
            };
            if news != said {
                log(&news);
                said = news;
            }
            sleep(TRY_EVERY).await;
        }
        self.metrics.leader.set(1);
        log(format!("{} leads", self.identity));
    }

    /// Returns only when the lease is lost.
    pub async fn keep(&mut self) -> Error {
        let mut problem = "the API server did not answer".to_owned();
        loop {
            let limit = self.renewed.unwrap_or_else(Instant::now) + RENEW_WITHIN;
            let renewal = async {
                sleep(TRY_EVERY).await;
                self.take().await
            };
            match timeout_at(limit, renewal).await {
                Ok(Ok(None)) => {}
                Ok(Ok(Some(leader))) => return Error::backend(format!("{leader} has taken the lease")),
                Ok(Err(error)) if error.message == problem => {}
                Ok(Err(error)) => {
                    problem = error.message;
                    log(format!("cannot renew the lease: {problem}"));
                }
                Err(_) => return Error::backend(format!("the lease could not be renewed: {problem}")),
            }
        }
    }

    /// So that the next leader need not wait. It tries for as long as it would to renew.
    pub async fn resign(&self) {
        let tries = async {
            let mut said = String::new();
            // A renewal that was under way may still arrive, and cause a conflict.
            while let Err(error) = self.release().await {
                if error.message != said {
                    log(format!("cannot release the lease: {}", error.message));
                    said = error.message;
                }
                sleep(RELEASE_PAUSE).await;
            }
        };
        // A replica that has never led may still have had a request to lead on its way.
        let limit = self.renewed.map_or(Instant::now() + TRY_EVERY, |renewed| renewed + RENEW_WITHIN);
        if timeout_at(limit, tries).await.is_err() && self.renewed.is_some() {
            log("the lease is left to expire");
        }
    }

    async fn release(&self) -> ApiResult<()> {
        let Some(mut lease) = ask(self.api.get_opt(NAME)).await? else { return Ok(()) };
        let holder = &mut lease.spec.get_or_insert_default().holder_identity;
        if holder.take_if(|holder| *holder == self.identity).is_some() {
            ask(self.api.replace(NAME, &PostParams::default(), &lease)).await?;
        }
        Ok(())
    }

    /// Takes or renews the lease. Returns its holder, if that is another.
    async fn take(&mut self) -> ApiResult<Option<String>> {
        let began = Instant::now();
        let found = ask(self.api.get_opt(NAME)).await?;
        let mut lease = found.clone().unwrap_or_default();
        lease.metadata.name = Some(NAME.to_owned());
        let spec = lease.spec.get_or_insert_default();
        self.seen.take_if(|(seen, _)| seen != spec);
        let (_, since) = self.seen.get_or_insert_with(|| (spec.clone(), Instant::now()));
        let now = Some(MicroTime(Timestamp::now()));
        match spec.holder_identity.replace(self.identity.clone()) {
            Some(holder) if holder == self.identity => {}
            Some(holder) if !holder.is_empty() && since.elapsed() < LEASE => return Ok(Some(holder)),
            _ => {
                (spec.acquire_time, spec.lease_transitions) =
                    (now.clone(), Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1))))
            }
        }
        (spec.renew_time, spec.lease_duration_seconds) = (now, Some(LEASE.as_secs() as i32));
        match found {
            Some(_) => ask(self.api.replace(NAME, &PostParams::default(), &lease)).await?,
            None => ask(self.api.create(&PostParams::default(), &lease)).await?,
        };
        self.renewed = Some(began);
        Ok(None)
    }
}
