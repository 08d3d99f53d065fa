//! Refuses a run that the namespace's quota can never hold. Its first pods would keep their GPUs while they waited for the rest.

use k8s_openapi::api::core::v1::ResourceQuota;
use kube::ResourceExt;
use runyard_backend::{Error, Result};
use runyard_core::Plan;
use runyard_core::units::kubernetes_quantity;
use serde_json::Value;

use crate::api::cluster::Cluster;

/// `jobs` has one Job for each role. A sweep's `throttle` stays until its last point has started.
pub async fn check(cluster: &Cluster, plan: &Plan, jobs: &[Value], throttle: Option<&Value>) -> Result<()> {
    let pods = plan.roles.iter().map(|role| role.fewest_nodes()).zip(jobs);
    let pods = Vec::from_iter(pods.chain(throttle.map(|job| (1, job))));
    let whose = if throttle.is_some() { "a point's pods and the sweep's throttle" } else { "the run's pods" };
    // Without the right to list them, the run waits, with the cluster's refusal as its reason.
    for quota in cluster.list::<ResourceQuota>("").await.unwrap_or_default() {
        // One with a scope may not count these pods.
        let spec = quota.spec.as_ref().filter(|spec| spec.scopes.is_none() && spec.scope_selector.is_none());
        for (name, most) in spec.into_iter().flat_map(|spec| spec.hard.iter().flatten()) {
            let needed: f64 = pods
                .iter()
                .map(|(count, job)| f64::from(*count) * charge(&job["spec"]["template"], name))
                .sum();
            // Kubernetes counts in thousandths.
            if kubernetes_quantity(&most.0).is_some_and(|most| needed - most > 0.0005) {
                let (quota, most, needed) = (quota.name_any(), &most.0, (needed * 1e3).round() / 1e3);
                return Err(Error::backend_with_help(
                    format!("{whose} need {name}={needed} in all, and the whole quota `{quota}` is {most}"),
                    "ask for less or for fewer nodes, or have the quota raised",
                ));
            }
        }
    }
    Ok(())
}

/// The least that a pod counts for under this key of a quota. A LimitRange's defaults may add to it.
fn charge(pod: &Value, key: &str) -> f64 {
    let (side, name) = match key.split_once('.') {
        _ if ["pods", "count/pods"].contains(&key) => return 1.0,
        Some((side @ ("requests" | "limits"), name)) => (side, name),
        // Kubernetes ignores an extended resource that has no prefix.
        Some(_) => return 0.0,
        None => ("requests", key),
    };
    if side == "limits" && name.contains('/') {
        return 0.0;
    }
    let amount = |container: &Value| {
        // A request that is left out equals the limit.
        let stated = [side, "limits"].map(|side| &container["resources"][side][name]);
        let stated = stated.into_iter().find(|amount| !amount.is_null())?;
        kubernetes_quantity(&stated.as_str().map_or_else(|| stated.to_string(), String::from))
    };
    pod["spec"]["containers"].as_array().into_iter().flatten().filter_map(amount).sum()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_is_charged_as_kubernetes_charges_it() {
        let pod = json!({"spec": {"containers": [
            {"resources": {"requests": {"cpu": "500m"}, "limits": {"cpu": 2, "memory": "1Ki", "nvidia.com/gpu": "8"}}},
            {"resources": {"requests": {"cpu": "1"}}},
        ]}});
        for (key, expected) in [
            ("pods", 1.0),
            ("cpu", 1.5),
            ("limits.cpu", 2.0),
            ("requests.memory", 1024.0),
            ("requests.nvidia.com/gpu", 8.0),
            ("limits.nvidia.com/gpu", 0.0),
            ("nvidia.com/gpu", 0.0),
            ("secrets", 0.0),
        ] {
            assert_eq!(charge(&pod, key), expected, "{key}");
        }
    }
}
