//! Talks to the API server about a run's objects.

pub(crate) mod cluster;
mod kubeconfig;
pub(crate) mod names;
pub(crate) mod pods;
mod request_log;
pub(crate) mod run;
pub(crate) mod store;
pub(crate) mod tunnel;
