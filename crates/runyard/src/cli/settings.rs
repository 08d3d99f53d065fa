//! The options of `run` that a resume may give again.

use runyard_core::Job;
use runyard_core::job::{NumaBinding, Resources, Restarts, Shape};
use runyard_core::units::{Amount, Memory, Span};

use super::commands::{self, key_value};
use super::recovery::RecoveryArgs;
use crate::Submission;

#[derive(clap::Args)]
pub(super) struct SettingArgs {
    /// Nodes and workers per node. NODES may be a range, 2:4. PROCS is a number, gpu, cpu or auto [default: 1x1]
    #[arg(short = 'j', value_name = "NODESxPROCS")]
    shape: Option<Shape>,

    /// A backend's option; `runyard backends NAME` lists them
    #[arg(short = 'o', long = "option", value_name = "KEY=VALUE", value_parser = key_value)]
    options: Vec<(String, String)>,

    /// Resources per node that the site has a name for
    #[arg(long, value_name = "NAME", help_heading = "Resources")]
    resources: Option<String>,

    /// CPUs per node
    #[arg(long, value_name = "N", help_heading = "Resources")]
    cpus: Option<Amount>,

    /// GPUs per node
    #[arg(long, value_name = "N", help_heading = "Resources")]
    gpus: Option<Amount>,

    /// Memory per node, such as 200G
    #[arg(long, value_name = "SIZE", help_heading = "Resources")]
    memory: Option<Memory>,

    /// Keep each worker to the CPUs near its GPU: node, socket, exclusive or core-complex
    #[arg(long, value_name = "MODE", help_heading = "Resources")]
    numa_binding: Option<NumaBinding>,

    /// Set a variable for the workers
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = key_value, help_heading = "Environment")]
    env: Vec<(String, String)>,

    /// Pass on a variable without writing it down
    #[arg(long = "secret", value_name = "KEY", help_heading = "Environment")]
    secrets: Vec<String>,

    /// A shell line for each node to run first, such as 'module load cuda'
    #[arg(long, value_name = "LINE", help_heading = "Environment")]
    setup: Vec<String>,

    /// The container image to run in
    #[arg(long, help_heading = "Environment")]
    pub image: Option<String>,

    /// How many failures to recover from [default: 0, or as many as it takes if the script keeps its state]
    #[arg(long, value_name = "N", help_heading = "Recovery")]
    restarts: Option<Restarts>,

    /// Total running time, such as 90s, 2h30m or 1-12:00:00
    #[arg(long, value_name = "DURATION", help_heading = "Recovery")]
    time: Option<Span>,

    /// Time between the signal and SIGKILL when workers are stopped [default: 30s]
    #[arg(long, value_name = "DURATION", help_heading = "Recovery")]
    grace: Option<Span>,

    #[command(flatten)]
    recovery: RecoveryArgs,
}

impl SettingArgs {
    pub fn add_options(&self, submission: &mut Submission) {
        submission.options = commands::options(&self.options);
        let dropped = self.options.iter().filter(|(name, value)| submission.options[name] != **value);
        submission.repeated_options = dropped.map(|(name, _)| name.clone()).collect();
    }

    fn has_resources(&self) -> bool {
        self.resources.is_some() || self.cpus.is_some() || self.gpus.is_some() || self.memory.is_some()
    }

    pub fn are_for_a_role(&self) -> bool {
        self.shape.is_some() || self.has_resources()
    }

    /// Whether a flag has set this key of the job.
    pub fn set(&self, key: &str) -> bool {
        match key {
            "nodes" | "procs" => self.shape.is_some(),
            "resources" => self.has_resources(),
            "time" => self.time.is_some(),
            "numa_binding" => self.numa_binding.is_some(),
            "image" => self.image.is_some(),
            // The line might show a secret's value.
            "secrets" => true,
            _ => self.options.iter().chain(&self.env).any(|(name, _)| name == key) || self.recovery.sets(key),
        }
    }

    /// The flags that say what a role runs on.
    pub fn apply_to_role(&self, job: &mut Job) {
        let (nodes, procs, resources) = match job.roles.first_mut() {
            Some((_, role)) => (&mut role.nodes, &mut role.procs, &mut role.resources),
            None => (&mut job.nodes, &mut job.procs, &mut job.resources),
        };
        replace(nodes, &self.shape.map(|shape| shape.nodes));
        replace(procs, &self.shape.map(|shape| shape.procs));
        if let Some(name) = &self.resources {
            *resources = Resources::named(name);
        }
        replace(&mut resources.cpus, &self.cpus);
        replace(&mut resources.gpus, &self.gpus);
        replace(&mut resources.memory, &self.memory);
        job.roles.values_mut().for_each(|role| replace(&mut role.image, &self.image));
        replace(&mut job.image, &self.image);
    }

    pub fn apply_to_whole(&self, job: &mut Job) {
        for role in job.roles.values_mut() {
            role.env.retain(|name, _| self.env.iter().all(|(flagged, _)| flagged != name));
        }
        job.env.extend(self.env.iter().cloned());
        job.secrets.extend(self.secrets.iter().cloned());
        job.setup.extend(self.setup.iter().cloned());
        replace(&mut job.restarts, &self.restarts);
        replace(&mut job.time, &self.time);
        replace(&mut job.numa_binding, &self.numa_binding);
        replace(&mut job.grace, &self.grace);
        self.recovery.apply_to(job);
    }
}

pub(super) fn replace<T: Clone>(value: &mut Option<T>, flag: &Option<T>) {
    if flag.is_some() {
        value.clone_from(flag);
    }
}
