//! Kubeflow's manifests as the job for the backend in use.

use runyard_backend::{Error, Images};
use runyard_compat::kubeflow::{GROUP, KubeflowManifest, KubeflowManifests, NodeKind, VERSION, translate};
use runyard_core::Job;
use runyard_core::yaml::Source;

use crate::{Client, Reporter, Result, Submission};

const KUBERNETES: &str = "kubernetes";

/// `flags` is the job that the command line alone would make.
pub fn job(
    sources: &[Source],
    mut flags: Job,
    client: &Client,
    submission: &Submission,
    is_dry_run: bool,
    reporter: &dyn Reporter,
) -> Result<Job> {
    let manifests = KubeflowManifests::read(sources)?;
    let (train_job, entry) = (&manifests.train_job, client.backend_named(submission.backend.as_deref())?);
    let description = client.describe(entry.build().as_ref())?;
    let target = match description.capabilities.images {
        _ if entry.name == KUBERNETES => NodeKind::Pods,
        Images::Required => NodeKind::Containers,
        Images::Optional | Images::Never => NodeKind::Hosts,
    };
    flags.options.insert(entry.name.clone(), submission.options.clone());

    let wanted = train_job.runtime_ref()?;
    let runtime = match manifests.runtime(&wanted) {
        Some(runtime) => runtime,
        None if target != NodeKind::Pods => manifests.stock_runtime(&wanted)?,
        None => {
            let mut place = Job::default();
            let namespace = train_job.namespace().map(|name| ("namespace".to_owned(), name.into()));
            place.options.insert(entry.name.clone(), namespace.into_iter().collect());
            let options = client.options(&place, submission, &entry, &description.options)?;
            let fetch = |path: &dyn Fn(&str) -> String| {
                runyard_kubernetes::fetch_object(&options, client.environment(), path)
            };
            // Every user may ask this, and a cluster without Trainer has no runtimes.
            let lacks_trainer = || matches!(fetch(&|_| format!("/apis/{GROUP}/{VERSION}")), Ok(None));
            match fetch(&|namespace| wanted.api_path(namespace)) {
                Ok(Some(object)) => KubeflowManifest::new(object),
                Ok(None) => manifests.stock_runtime(&wanted)?,
                Err(_) if lacks_trainer() => manifests.stock_runtime(&wanted)?,
                Err(error) => {
                    let problem = error.to_string().lines().next().unwrap_or_default().to_owned();
                    let problem = format!("the cluster cannot be asked for its {}: {problem}", wanted.name);
                    if !is_dry_run {
                        return Err(Error::backend_with_help(
                            problem,
                            "give the runtime's manifest with another -f",
                        ));
                    }
                    reporter.warn(&problem);
                    manifests.stock_runtime(&wanted)?
                }
            }
        }
    };
    let translation = translate(train_job, &runtime, target, &flags)?;
    if !manifests.others.is_empty() {
        reporter.warn(&format!("runyard does not apply these objects: {}", manifests.others.join(", ")));
    }
    translation.warnings.iter().for_each(|warning| reporter.warn(warning));
    Ok(translation.job)
}
