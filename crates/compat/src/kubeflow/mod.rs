//! Kubeflow Trainer's manifests (`trainer.kubeflow.org/v1alpha1`) as a job.
//!
//! Each replicated job of the runtime becomes a [`step::Step`], to which the TrainJob is applied, and then a role.

mod annotations;
mod api;
mod command;
mod frameworks;
mod manifest;
mod off_cluster;
mod order;
mod pods;
mod resources;
mod rules;
mod step;
mod stock;
mod torchtune;
mod translate;

pub use self::api::RuntimeRef;
pub use self::manifest::{Manifest, Manifests};
pub use self::translate::{Target, Translation, translate};

pub const GROUP: &str = "trainer.kubeflow.org";
pub const VERSION: &str = "v1alpha1";
pub const TRAIN_JOB: &str = "TrainJob";
pub const RUNTIME: &str = "TrainingRuntime";
pub const CLUSTER_RUNTIME: &str = "ClusterTrainingRuntime";
/// The `managedBy` of a TrainJob that does not say.
pub const DEFAULT_MANAGER: &str = "trainer.kubeflow.org/trainjob-controller";

/// The pod labels by which Kubeflow's clients find a TrainJob's steps.
pub const NAME_LABEL: &str = "jobset.sigs.k8s.io/jobset-name";
pub const STEP_LABEL: &str = "jobset.sigs.k8s.io/replicatedjob-name";
