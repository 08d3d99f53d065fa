//! The names by which Kubeflow's objects are known.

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
