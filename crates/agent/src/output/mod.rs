//! Carries workers' output to the record.

pub(crate) mod channel;
pub(crate) mod fallback_sink;
pub(crate) mod log_forwarder;
pub(crate) mod reported_steps;
pub(crate) mod worker_metrics;
