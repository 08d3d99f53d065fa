//! Brings runyard's own containers, whose sizes no user has chosen, within the namespace's LimitRanges.

use futures_util::future::join_all;
use k8s_openapi::api::core::v1::{LimitRange, LimitRangeItem};
use runyard_core::units::kubernetes_quantity;
use serde_json::{Value, json};

use crate::api::cluster::Cluster;
use crate::api::names;
use crate::files::pods::SIDECAR;
use crate::render::template::items;

/// A copy of a Job or a pod. Any other object, and any container of the user's, is left as it is.
pub async fn fitted(cluster: &Cluster, object: &Value) -> Value {
    let mut object = object.clone();
    let pod = if object["kind"] == "Job" { &mut object["spec"]["template"] } else { &mut object };
    let is_own_pod = pod["metadata"]["labels"][names::PART].is_string();
    let containers = items(pod.pointer_mut("/spec/containers"));
    let own = Vec::from_iter(containers.filter(|container| is_own_pod || container["name"] == SIDECAR));
    if !own.is_empty() {
        // Without the right to list them, the cluster's refusal says what is wrong.
        let ranges = cluster.list::<LimitRange>("").await.unwrap_or_default();
        let bounds = ranges.into_iter().filter_map(|range| range.spec).flat_map(|spec| spec.limits);
        let applies =
            |item: &LimitRangeItem| item.type_ == "Container" || (is_own_pod && item.type_ == "Pod");
        let bounds = Vec::from_iter(bounds.filter(applies).map(|item| json!(item)));
        own.into_iter().for_each(|container| fit(&mut container["resources"], &bounds));
    }
    object
}

pub async fn all_fitted(cluster: &Cluster, objects: &[Value]) -> Vec<Value> {
    join_all(objects.iter().map(|object| fitted(cluster, object))).await
}

/// Amounts that are not stated get the namespace's defaults.
fn fit(resources: &mut Value, bounds: &[Value]) {
    for (name, steps, suffix) in [("cpu", 1000.0, "m"), ("memory", 1.0, "")] {
        let read = |amount: &Value| Some((kubernetes_quantity(amount.as_str()?)? * steps).round());
        let (Some(request), Some(limit)) =
            (read(&resources["requests"][name]), read(&resources["limits"][name]))
        else {
            continue;
        };
        let all = |key: &'static str| bounds.iter().map(move |item| &item[key][name]);
        let least = all("min").filter_map(read).fold(request, f64::max);
        let new_limit = all("max").filter_map(read).fold(limit.max(least), f64::min);
        let ratios = all("maxLimitRequestRatio").filter_map(|ratio| kubernetes_quantity(ratio.as_str()?));
        let new_request = ratios.map(|ratio| (new_limit / ratio).ceil()).fold(least, f64::max).min(new_limit);
        for (side, old, new) in [("requests", request, new_request), ("limits", limit, new_limit)] {
            if new != old {
                resources[side][name] = format!("{new}{suffix}").into();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amounts_move_no_further_than_the_bounds_demand() {
        for (bounds, request, limit) in [
            (json!([]), "10m", "1"),
            (json!([{"min": {"cpu": "100m"}}, {"min": {"cpu": "50m"}, "max": {"cpu": "4"}}]), "100m", "1"),
            (json!([{"min": {"cpu": "2"}}]), "2000m", "2000m"),
            (json!([{"max": {"cpu": "500m"}, "maxLimitRequestRatio": {"cpu": "3"}}]), "167m", "500m"),
            (json!([{"max": {"cpu": "5m"}, "min": {"memory": "1Gi"}}]), "5m", "5m"),
        ] {
            let mut resources = json!({"requests": {"cpu": "10m"}, "limits": {"cpu": "1"}});
            fit(&mut resources, bounds.as_array().unwrap());
            assert_eq!(
                resources,
                json!({"requests": {"cpu": request}, "limits": {"cpu": limit}}),
                "{bounds}"
            );
        }
    }
}
