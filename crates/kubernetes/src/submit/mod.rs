//! Makes a launch's objects, or none of them.

pub(crate) mod batch;
pub(crate) mod limit_ranges;
mod quotas;
pub(crate) mod stdin;
pub mod throttle;
pub(crate) mod upload;

use futures_util::future::{join, join_all, join3};
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use runyard_backend::{Error, Request, Result, Submitted};
use runyard_core::Invalid;
use serde_json::{Value, json};

use crate::api::cluster::{self, Cluster};
use crate::api::run::{ClusterRun, address_of};
use crate::api::{names, store};
use crate::files;
use crate::options::{KubernetesOptions, refuse};
use crate::render::manifests::{Manifests, owned};
use crate::render::{claims, template};

pub async fn submit(request: &Request<'_>, manifests: &Manifests) -> Result<Submitted> {
    let cluster = Cluster::reach(&address_of(request.record, request.plan), request.environment).await?;
    let run = ClusterRun::new(cluster, request.record, request.plan.clone(), request.launch);
    let (address, claim) = join(run.cluster.full_address(), check_claim(&run, request, manifests)).await;
    claim?;
    let address = address?;
    run.note_address(&address)?;
    run.note_architecture(template::architecture(request)?)?;
    if let Err(error) = create(&run, request, manifests).await {
        // The first error is the one to show, and is most likely also why this would fail.
        if run.delete().await.is_err() {
            tracing::debug!("cannot delete the objects of a failed submission");
        }
        return Err(error);
    }
    let image = run.plan.roles.first().and_then(|role| role.image.as_deref()).unwrap_or_default();
    if let Some(agent) = manifests.bundles.first() {
        let template = json!({"spec": template::base(&run.plan, image)?["spec"]});
        // Without it, the next run only takes longer to start.
        if upload::linger(&run.cluster, agent, template).await.is_err() {
            tracing::debug!("cannot keep the agent for the next run");
        }
    }
    request.reporter.note(&format!("the image's entry point is not run, and {}", files::notice(&run.plan)));
    let backend_id = format!("{}/{}", run.cluster.namespace, run.name);
    let mut submitted = Submitted::new(backend_id, &address);
    if request.stdin {
        submitted.attachment = Some(Box::new(cluster::spawn(stdin::carry(run))?));
    }
    Ok(submitted)
}

async fn create(run: &ClusterRun, request: &Request<'_>, manifests: &Manifests) -> Result<()> {
    let cluster = &run.cluster;
    let mut state = manifests.state.clone();
    state["data"] = store::data(&run.record.state()?)?;
    let owner = cluster.create(&state).await?;
    let create_owned = async |object: &Value| cluster.create(&owned(object, &owner)).await;

    let secret = with_values(&manifests.secret, request)?;
    let fit = |objects| limit_ranges::all_fitted(cluster, objects);
    let (jobs, supports) = join(fit(&manifests.jobs), fit(&manifests.supports)).await;
    let supports = async {
        // All are waited for, so that none is made after a clear-up.
        let objects = [&secret, &manifests.outcome].into_iter().chain(&supports);
        join_all(objects.map(&create_owned)).await.into_iter().try_for_each(|made| Ok(made.map(drop)?))
    };
    let bundles =
        manifests.bundles.iter().map(|bundle| upload::upload(cluster, bundle, &owner, request.reporter));
    let pods_may_start = async {
        manifests.access.grant(cluster, |object| owned(object, &owner)).await?;
        let (each, all) = join(
            join_all(jobs.iter().map(|job| dry_run(cluster, job))),
            quotas::check(cluster, &run.plan, &jobs, None),
        )
        .await;
        each.into_iter().chain([all]).collect()
    };
    let (supports, pods_may_start, bundles) = join3(supports, pods_may_start, join_all(bundles)).await;
    [supports, pods_may_start].into_iter().chain(bundles).collect::<Result<()>>()?;
    request.reporter.check_interrupted()?;

    for claim in &manifests.claims {
        let name = claims::name(claim);
        let origin =
            if claims::make(cluster, claim, run.launch).await? { "is new" } else { "exists already" };
        request
            .reporter
            .note(&format!("the claim {name} {origin}, and stays until `kubectl delete pvc {name}`"));
    }
    let Some((first, others)) = jobs.split_first() else { return Ok(()) };
    for job in others {
        create_owned(job).await?;
    }
    // When the first Job is deleted or expires, all else goes with it.
    upload::add_owner(cluster, &run.name, &cluster.create(first).await?).await?;
    Ok(())
}

fn with_values(secret: &Value, request: &Request<'_>) -> Result<Value> {
    let mut secret = secret.clone();
    secret["stringData"][names::SECRET_KEY] = request.record.secret()?.expose().into();
    if let Some(webhook) = request.record.webhook()? {
        secret["stringData"][names::WEBHOOK_KEY] = webhook.expose().into();
    }
    for (number, name) in request.plan.secrets.iter().enumerate() {
        let unset =
            || Invalid::new(format!("the secret {name} is not set")).help(format!("export {name} first"));
        secret["stringData"][template::secret_key(number)] =
            request.environment.var(name).ok_or_else(unset)?.into();
    }
    Ok(secret)
}

/// The cluster takes a Job whose pods it will refuse, and then only says so in events.
pub(super) async fn dry_run(cluster: &Cluster, job: &Value) -> Result<()> {
    let mut pod = job["spec"]["template"].clone();
    (pod["apiVersion"], pod["kind"]) = ("v1".into(), "Pod".into());
    pod["metadata"]["name"] = job["metadata"]["name"].clone();
    let Err(refusal) = cluster.dry_run(&pod).await else { return Ok(()) };
    let says = |words| refusal.message.contains(words);
    let refused =
        |help| Err(Error::backend_with_help(format!("Kubernetes refused: {}", refusal.message), help));
    if says("violates PodSecurity") {
        return refused(
            "this namespace allows no host folders and no root: use `-o claims=NAME:PATH`, and a user such as `-o user=1000`",
        );
    }
    if says("security context constraint") {
        return refused("this namespace chooses its pods' user: give `-o user=image`");
    }
    // A full quota empties, and a policy may forbid only pods that have no Job.
    let limit_range = [" usage per ", " limit to request ratio per "];
    if ["error looking up service account", "no PriorityClass", "must specify"]
        .into_iter()
        .chain(limit_range)
        .any(says)
    {
        return Err(refusal.into());
    }
    Ok(())
}

async fn check_claim(run: &ClusterRun, request: &Request<'_>, manifests: &Manifests) -> Result<()> {
    for claim in &manifests.claims {
        claims::check(&run.cluster, claim, run.launch).await?;
    }
    let Some(name) = &KubernetesOptions::of(&run.plan.options).output_claim else { return Ok(()) };
    if manifests.claims.iter().any(|claim| claim["metadata"]["name"] == *name) {
        return Ok(());
    }
    let Some(claim) = run.cluster.get::<PersistentVolumeClaim>(name).await? else {
        let problem = format!("names `{name}`, which is no claim in the namespace {}", run.cluster.namespace);
        return Err(refuse("output_claim", &problem, "choose one of `kubectl get pvc`").into());
    };
    let modes = claim.spec.and_then(|spec| spec.access_modes).unwrap_or_default();
    if run.plan.nodes() > 1 && !modes.iter().any(|mode| mode == "ReadWriteMany") {
        request.reporter.warn(&format!(
            "the claim {name} is not ReadWriteMany, so pods on different machines may not be able to share it"
        ));
    }
    Ok(())
}
