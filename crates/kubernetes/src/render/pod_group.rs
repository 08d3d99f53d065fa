//! A PodGroup, by which a gang scheduler places all of a launch's pods or none.

use runyard_core::{Invalid, Plan};
use serde_json::{Value, json};

use super::template;
use crate::options::{KubernetesOptions, refuse};

/// Makes the Jobs' pods members of the group `name`, if the run has one. Returns its API version and its spec.
pub fn join(plan: &Plan, name: &str, jobs: &mut [Value]) -> Result<Option<(&'static str, Value)>, Invalid> {
    let (option, no_more) = (KubernetesOptions::of(&plan.options).pod_group, json!({}));
    let (scheduler, theirs) = match &option {
        Value::Null => return Ok(None),
        Value::String(scheduler) => Some((scheduler, &no_more)),
        Value::Object(keys) => keys.iter().next().filter(|(_, spec)| keys.len() == 1 && spec.is_object()),
        _ => None,
    }
    .map_or(("", &no_more), |(scheduler, spec)| (scheduler, spec));
    // Spares, and the rest of a range, join when there is room.
    let pods = plan.roles.iter().map(|role| (role, role.fewest_nodes()));
    let fewest: u32 = pods.clone().map(|(_, count)| count).sum();
    let mut spec = json!({"minMember": fewest, "minResources": template::amounts(plan, pods)});
    let mut templates = jobs.iter_mut().map(|job| &mut job["spec"]["template"]).peekable();
    let version = match scheduler {
        "coscheduling" => {
            templates
                .for_each(|pod| pod["metadata"]["labels"]["scheduling.x-k8s.io/pod-group"] = name.into());
            "scheduling.x-k8s.io/v1alpha1"
        }
        "volcano" => {
            let priority = templates.peek().map(|pod| &pod["spec"]["priorityClassName"]);
            template::merge(&mut spec, &json!({"priorityClassName": priority}));
            for pod in templates {
                pod["metadata"]["annotations"]["scheduling.k8s.io/group-name"] = name.into();
                // The default scheduler would place the pods one by one.
                pod["spec"]["schedulerName"] =
                    pod["spec"]["schedulerName"].as_str().unwrap_or("volcano").into();
            }
            "scheduling.volcano.sh/v1beta1"
        }
        _ => {
            let help = "write coscheduling or volcano, or one with its spec, like {volcano: {queue: team}}";
            return Err(refuse("pod_group", "names no scheduler", help));
        }
    };
    template::merge(&mut spec, theirs);
    Ok(Some((version, spec)))
}
