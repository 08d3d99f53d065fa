//! Kubeflow Trainer's manifests (`trainer.kubeflow.org/v1alpha1`) as a job.
//!
//! Each replicated job of the runtime becomes a [`step::Step`], to which the TrainJob is applied, and then a role.

mod annotations;
mod api;
mod command;
mod earlier_keys;
mod frameworks;
mod manifest;
mod names;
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
pub use self::manifest::{KubeflowManifest, KubeflowManifests};
pub use self::names::{
    CLUSTER_RUNTIME, DEFAULT_MANAGER, GROUP, NAME_LABEL, RUNTIME, STEP_LABEL, TRAIN_JOB, VERSION,
};
pub use self::translate::{KubeflowTranslation, NodeKind, translate};
