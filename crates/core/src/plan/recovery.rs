//! How a run notices trouble that no worker reports, and how it goes on.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::job::{Command, HangTimeout, Job, Signal};
use crate::node_timeout::NodeTimeout;
use crate::printed_metrics::{Extractor, Patterns};
use crate::template::Filler;
use crate::units::Span;
use crate::{At, Invalid, Site};

/// Without a `startup_timeout`, start-up may take this many hang time-outs, and no less than [`SHORTEST_STARTUP`].
const STARTUP_FACTOR: u32 = 5;
const SHORTEST_STARTUP: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Recovery {
    pub hang_timeout: Option<Span>,
    pub startup_timeout: Option<Span>,
    /// As against derived from `hang_timeout`.
    pub has_own_startup_timeout: bool,
    /// Nothing is reported as a stall, or ended as a hang.
    pub ignores_hangs: bool,
    pub no_probe: bool,
    #[serde(skip_serializing_if = "Patterns::is_empty")]
    pub metrics: Patterns,
    pub allocation_time: Option<Span>,
    pub signal: Signal,
    pub preload: Vec<String>,
    /// Nodes find out what to preload, for attempts after the first.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub auto_preload: bool,
    pub final_statuses: Vec<u8>,
    pub health: Option<Command>,
    #[serde(skip_serializing_if = "NodeTimeout::is_default")]
    pub node_timeout: NodeTimeout,
    /// No site has set `node_timeout`, so a silent node is given up sooner while something can take over.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub quick_takeover: bool,
    /// The job names no number of restarts, so it has them if it turns out to keep its state.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub may_restart_unasked: bool,
    /// Trainers get the callback that keeps their state.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub keep_state: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keep_every: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub write_every: Option<Span>,
}

impl Recovery {
    pub(super) fn of(job: &Job, site: &Site, grace: Span, filler: Filler<'_>) -> Result<Self, Invalid> {
        let hang_timeout = job.hang_timeout.and_then(HangTimeout::span);
        let timeouts = [("hang_timeout", hang_timeout), ("startup_timeout", job.startup_timeout)];
        if let Some((key, _)) = timeouts.iter().find(|(_, time)| time.is_some_and(|time| time.0.is_zero())) {
            return Err(Invalid::new("with a time-out of zero, every run is hung")
                .help("leave it out to wait without a limit")
                .at(key));
        }
        if let Some(time) = job.allocation_time.filter(|time| *time <= grace) {
            return Err(Invalid::new(format!(
                "an allocation of {time} leaves no time to run before the grace period of {grace}"
            ))
            .help("give a longer --allocation-time, or a shorter --grace")
            .at("allocation_time"));
        }
        if job.final_statuses.iter().any(|status| status.0 == 0) {
            return Err(Invalid::new("status 0 is success, and is never restarted")
                .help("list the statuses of failures only")
                .at("final_statuses"));
        }
        let is_name = |part: &str| !part.is_empty() && part.chars().all(|c| c.is_alphanumeric() || c == '_');
        if let Some(module) =
            job.preload.iter().find(|name| name.ends_with(".py") || !name.split('.').all(is_name))
        {
            return Err(Invalid::new(format!("`{module}` is not a module's name"))
                .help("write it as after `import`, like torch; give several as a list")
                .at("preload"));
        }
        let mode = job.preload.iter().find(|name| ["auto", "off"].contains(&name.as_str()));
        if let Some(mode) = mode.filter(|_| job.preload.len() > 1) {
            return Err(Invalid::new(format!("`{mode}` cannot be part of a list"))
                .help("give auto, off, or the modules to import")
                .at("preload"));
        }
        if let Some(health) = &job.health {
            crate::check::command(health, &job.env)
                .map_err(|invalid| invalid.help("write it like `health: nvidia-smi`").at("health"))?;
        }
        if job.keep_state && job.no_probe {
            return Err(Invalid::new(
                "`keep_state` adds a callback to the trainer, and `no_probe` says to add nothing",
            )
            .help("leave one of them out, or give the trainer runyard's KeepState callback yourself")
            .at("keep_state"));
        }
        Extractor::new(&job.metrics)?;
        let usual_startup = |hang: Span| Span(hang.0.saturating_mul(STARTUP_FACTOR).max(SHORTEST_STARTUP));
        let health = job.health.as_ref().map(|health| filler.command(health));
        Ok(Self {
            hang_timeout,
            startup_timeout: job.startup_timeout.or(hang_timeout.map(usual_startup)),
            has_own_startup_timeout: job.startup_timeout.is_some(),
            ignores_hangs: job.hang_timeout == Some(HangTimeout::Off),
            no_probe: job.no_probe,
            metrics: job.metrics.clone(),
            node_timeout: site.node_timeout.unwrap_or_default(),
            quick_takeover: site.node_timeout.is_none(),
            may_restart_unasked: job.restarts.is_none() && job.tasks.is_empty(),
            keep_state: job.keep_state,
            keep_every: job.keep_every.map(|every| every.0),
            write_every: job.write_every,
            allocation_time: job.allocation_time,
            signal: job.signal.unwrap_or_default(),
            preload: if mode.is_some() { Vec::new() } else { job.preload.clone() },
            auto_preload: !job.no_probe && job.preload.iter().all(|name| name == "auto"),
            final_statuses: job.final_statuses.iter().map(|status| status.0).collect(),
            health: health.transpose().at("health")?,
        })
    }
}
