//! Puts bundles in the cluster, and sees that they go when nothing needs them.
//!
//! A bundle's pieces are owned by one small ConfigMap, and that by each run that uses it. The cluster's garbage
//! collector then does the counting, whichever machines the runs came from.

use std::collections::HashSet;

use futures_util::{StreamExt, stream};
use k8s_openapi::ByteString;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use kube::api::ListParams;
use runyard_backend::{Reporter, Result};
use runyard_core::sync::lock;
use serde_json::{Value, json};

use crate::api::cluster::{ApiResult, Cluster, ask};
use crate::api::names;
use crate::render::bundle::{Bundle, BundlePiece};

const AT_ONCE: usize = 4;
/// How long the agent stays after the last submission, so that the next one need not send it.
const LINGER_SECONDS: i64 = 24 * 3_600;

pub async fn upload(
    cluster: &Cluster,
    bundle: &Bundle,
    owner: &Value,
    reporter: &dyn Reporter,
) -> Result<()> {
    let head = share(cluster, &bundle.name, owner, &config_map(bundle, &bundle.name, owner)).await?;
    let sent_under = || lock(&bundle.sent_under);
    let held = match bundle.is_secret {
        true if *sent_under() == head => return Ok(()),
        true => HashSet::new(),
        false => pieces_held(cluster, bundle, &head).await?,
    };
    let missing: Vec<&BundlePiece> =
        bundle.pieces.iter().filter(|piece| !held.contains(&piece.name)).collect();

    let (mut done, total) = (0, missing.iter().map(|piece| piece.length as u64).sum());
    let sends: Vec<_> = missing.into_iter().map(|piece| send(cluster, bundle, piece, &head)).collect();
    let mut sent = stream::iter(sends).buffer_unordered(AT_ONCE);
    while let Some(bytes) = sent.next().await {
        done += bytes?;
        reporter.progress(&format!("sending {} to the cluster", bundle.what), done, total);
        reporter.check_interrupted()?;
    }
    *sent_under() = head.clone();
    Ok(())
}

async fn pieces_held(cluster: &Cluster, bundle: &Bundle, head: &Value) -> ApiResult<HashSet<String>> {
    // From the server's cache, or it would read every piece. One that it does not show yet is only shared again.
    let of_bundle = ListParams::default().match_any().labels(&format!("{}={}", names::BUNDLE, bundle.name));
    let present = ask(cluster.api::<ConfigMap>().list_metadata(&of_bundle)).await?;
    // Pieces of an earlier head are about to be collected, unless this one takes them over.
    let held =
        present.iter().filter(|piece| piece.owner_references().iter().any(|owner| head["uid"] == owner.uid));
    Ok(held.map(ResourceExt::name_any).collect())
}

/// Returns the piece's size.
async fn send(cluster: &Cluster, bundle: &Bundle, piece: &BundlePiece, head: &Value) -> Result<u64> {
    let mut object = config_map(bundle, &piece.name, head);
    let content = json!({&piece.key: ByteString(bundle.content(piece).await?)});
    if bundle.is_secret {
        (object["kind"], object["data"]) = ("Secret".into(), content);
        cluster.create(&object).await?;
    } else {
        object["binaryData"] = content;
        share(cluster, &piece.name, head, &object).await?;
    }
    Ok(piece.length as u64)
}

fn config_map(bundle: &Bundle, name: &str, owner: &Value) -> Value {
    let labels = json!({names::MANAGED_BY: "runyard", names::BUNDLE: bundle.name});
    let metadata = json!({"name": name, "labels": labels, "ownerReferences": [owner]});
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "immutable": true})
}

/// Adds an owner to a ConfigMap, making it if need be. Returns an owner reference to it.
async fn share(cluster: &Cluster, name: &str, owner: &Value, object: &Value) -> ApiResult<Value> {
    loop {
        match add_owner(cluster, name, owner).await {
            Err(error) if error.is_missing() => {}
            shared => return shared,
        }
        match cluster.create(object).await {
            // Another client has just made it.
            Err(error) if error.is_conflict() => {}
            made => return made,
        }
    }
}

pub async fn add_owner(cluster: &Cluster, name: &str, owner: &Value) -> ApiResult<Value> {
    let map: ConfigMap = cluster.patch(name, json!({"metadata": {"ownerReferences": [owner]}})).await?;
    Ok(json!({"apiVersion": "v1", "kind": "ConfigMap", "name": name, "uid": map.uid()}))
}

/// Only Jobs expire by themselves. So one that has no pods to run is made an owner of the bundle.
pub async fn linger(cluster: &Cluster, bundle: &Bundle, template: Value) -> ApiResult<()> {
    let name = &bundle.name;
    let timer = match cluster.get::<Job>(name).await? {
        Some(job) => {
            let age = job
                .creation_timestamp()
                .map_or(0, |made| k8s_openapi::jiff::Timestamp::now().duration_since(made.0).as_secs());
            let longer = json!({"spec": {"ttlSecondsAfterFinished": age.max(0) + LINGER_SECONDS}});
            cluster.patch::<Job>(name, longer).await?;
            json!({"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": job.uid()})
        }
        None => {
            let metadata =
                json!({"name": name, "labels": {names::MANAGED_BY: "runyard", names::BUNDLE: name}});
            let spec =
                json!({"completions": 0, "ttlSecondsAfterFinished": LINGER_SECONDS, "template": template});
            cluster
                .create(&json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}))
                .await?
        }
    };
    add_owner(cluster, name, &timer).await.map(drop)
}
