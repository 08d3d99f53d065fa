//! The claims that a run makes for itself, by the option `new_claims`.

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::ResourceExt;
use runyard_backend::Result;
use runyard_core::{Invalid, Plan};
use serde_json::{Value, json};

use super::{settings, template};
use crate::api::cluster::Cluster;
use crate::api::names;
use crate::options::{KubernetesOptions, refuse};

const EXAMPLE: &str =
    "[{metadata: {name: data}, spec: {accessModes: [ReadWriteMany], resources: {requests: {storage: 1Gi}}}}]";

/// A claim with `reuse: false` is labelled with its run, and serves no other.
pub fn manifests(plan: &Plan) -> Result<Vec<Value>, Invalid> {
    let options = KubernetesOptions::of(&plan.options);
    let complete = |claim| {
        let mut claim = Value::Object(claim);
        if !claim["metadata"]["name"].is_string() {
            let help = format!("write it like {EXAMPLE}");
            return Err(refuse("new_claims", "has a claim with no name", &help));
        }
        let run = (claim["reuse"] == false).then_some(&plan.run_id);
        let labels = json!({names::MANAGED_BY: "runyard", names::RUN: run});
        let metadata = json!({"namespace": options.namespace, "labels": labels});
        let own =
            json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "reuse": null});
        template::merge(&mut claim, &own);
        Ok(claim)
    };
    settings::mappings(&options.new_claims, "new_claims", EXAMPLE)?.into_iter().map(complete).collect()
}

pub fn name(claim: &Value) -> &str {
    claim["metadata"]["name"].as_str().unwrap_or_default()
}

/// Returns whether the claim is there. Refuses one that is on its way out, or is to be this run's and is another's.
pub async fn check(cluster: &Cluster, claim: &Value, launch: u32) -> Result<bool> {
    let Some(found) = cluster.get::<PersistentVolumeClaim>(name(claim)).await? else {
        return Ok(false);
    };
    if found.metadata.deletion_timestamp.is_some() {
        return Err(Invalid::new(format!("the claim {} is being deleted", name(claim)))
            .help("wait until the pods that use it have gone")
            .into());
    }
    let Some(run) = claim["metadata"]["labels"][names::RUN].as_str() else { return Ok(true) };
    let owner = found.labels().get(names::RUN);
    // A claim that an older runyard made has no such label.
    let is_ours_unlabelled = match claim["metadata"]["ownerReferences"][0]["uid"].as_str() {
        Some(uid) => found.owner_references().iter().any(|owner| owner.uid == uid),
        None => launch > 0,
    };
    if owner.map_or(is_ours_unlabelled, |owner| owner == run) {
        return Ok(true);
    }
    let (name, whose) = (name(claim), owner.map_or("an earlier run", String::as_str));
    Err(Invalid::new(format!("the claim {name} exists already, with the files of {whose}"))
        .help(format!(
            "delete it with `kubectl delete pvc {name}`, give the job another name, or let jobs of this name share it \
             with `retentionPolicy: {{whenDeleted: Retain}}`"
        ))
        .into())
}

/// Returns whether the claim is new.
pub async fn make(cluster: &Cluster, claim: &Value, launch: u32) -> Result<bool> {
    // One that had the name may go between the two requests.
    while !cluster.ensure(claim).await? {
        if check(cluster, claim, launch).await? {
            return Ok(false);
        }
    }
    Ok(true)
}
