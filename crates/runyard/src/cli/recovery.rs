//! The options that say how a run is kept alive.

use runyard_core::Job;
use runyard_core::job::{Command, HangTimeout, KeepEvery, Signal, Spares, Status, Webhook};
use runyard_core::units::Span;

#[derive(clap::Args)]
pub(super) struct RecoveryArgs {
    /// Keep the state of a Lightning or Transformers trainer, so that a fault costs one step
    #[arg(long, help_heading = "Recovery")]
    keep_state: bool,

    /// Keep the state at every Nth step [default: as often as 2% of the time allows]
    #[arg(long, value_name = "N", help_heading = "Recovery")]
    keep_every: Option<KeepEvery>,

    /// How often kept state is written to the output folder [default: 5m]
    #[arg(long, value_name = "DURATION", help_heading = "Recovery")]
    write_every: Option<Span>,

    /// Idle nodes that take the ranks of a lost one [default: 0]
    #[arg(long, value_name = "N", help_heading = "Recovery")]
    spares: Option<Spares>,

    /// End an attempt after this long with no progress. With auto, the default, only on proof of a hang; with off, never
    #[arg(long, value_name = "DURATION|auto|off", help_heading = "Recovery")]
    hang_timeout: Option<HangTimeout>,

    /// How long the first step or heartbeat may take [default: five times --hang-timeout, and at least 1m]
    #[arg(long, value_name = "DURATION", help_heading = "Recovery")]
    startup_timeout: Option<Span>,

    /// Add nothing to the workers' Python, so that neither its steps nor its stacks are seen
    #[arg(long, help_heading = "Recovery")]
    no_probe: bool,

    /// Take a metric from printed lines, such as 'loss=loss (\S+)'. The one called step is the step
    #[arg(long = "metric", value_name = "NAME=REGEX", value_parser = metric, help_heading = "Recovery")]
    metrics: Vec<(String, String)>,

    /// Python modules to import once on each node, so that restarts do not wait for them [default: auto]
    #[arg(long, value_name = "MODULE,...|auto|off", value_delimiter = ',', help_heading = "Recovery")]
    preload: Vec<String>,

    /// The limit of one allocation. Workers get --signal one --grace before it, and the run is requeued
    #[arg(long, value_name = "DURATION", help_heading = "Recovery")]
    allocation_time: Option<Span>,

    /// What asks workers for a checkpoint: TERM, INT, HUP, USR1 or USR2 [default: TERM]
    #[arg(long, value_name = "NAME", help_heading = "Recovery")]
    signal: Option<Signal>,

    /// Exit statuses that end the run even if it has restarts left
    #[arg(long = "final-status", value_name = "N,...", value_delimiter = ',', help_heading = "Recovery")]
    final_statuses: Vec<Status>,

    /// A shell line for each node to run before each attempt. A node where it fails is left out
    #[arg(long, value_name = "LINE", help_heading = "Recovery")]
    health: Option<String>,

    /// POST JSON to this webhook when the run ends, restarts or stalls [default: RUNYARD_NOTIFY]
    #[arg(long, value_name = "URL", help_heading = "Recovery")]
    notify: Option<String>,
}

fn metric(typed: &str) -> Result<(String, String), String> {
    let (name, pattern) = typed.split_once('=').ok_or(r"write it like 'loss=loss (\S+)'")?;
    Ok((name.trim().to_owned(), pattern.to_owned()))
}

impl RecoveryArgs {
    pub fn apply_to(&self, job: &mut Job) {
        if self.spares.is_some() {
            job.roles.values_mut().for_each(|role| role.spares = None);
        }
        job.spares = self.spares.or(job.spares);
        job.hang_timeout = self.hang_timeout.or(job.hang_timeout);
        job.startup_timeout = self.startup_timeout.or(job.startup_timeout);
        job.metrics.extend(self.metrics.iter().cloned());
        job.no_probe |= self.no_probe;
        job.keep_state |= self.keep_state;
        job.keep_every = self.keep_every.or(job.keep_every);
        job.write_every = self.write_every.or(job.write_every);
        job.allocation_time = self.allocation_time.or(job.allocation_time);
        job.signal = self.signal.or(job.signal);
        job.notify = self.notify.clone().map(Webhook::new).or(job.notify.take());
        job.health = self.health.clone().map(Command::Shell).or(job.health.take());
        if !self.preload.is_empty() {
            job.preload.clone_from(&self.preload);
        }
        if !self.final_statuses.is_empty() {
            job.final_statuses.clone_from(&self.final_statuses);
        }
    }

    /// Whether a flag has set this key of the job.
    pub fn sets(&self, key: &str) -> bool {
        match key {
            "hang_timeout" => self.hang_timeout.is_some(),
            "startup_timeout" => self.startup_timeout.is_some(),
            "allocation_time" => self.allocation_time.is_some(),
            "final_statuses" => !self.final_statuses.is_empty(),
            "metrics" => !self.metrics.is_empty(),
            "preload" => !self.preload.is_empty(),
            "keep_state" => self.keep_state,
            "keep_every" => self.keep_every.is_some(),
            "write_every" => self.write_every.is_some(),
            "notify" => self.notify.is_some(),
            "health" => self.health.is_some(),
            _ => false,
        }
    }
}
