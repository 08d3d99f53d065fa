//! Which steps wait for which, and which end the job.

use runyard_core::Invalid;

use super::api::{Dependency, JobSetSpec};
use super::step::{NODE, Step, TRAINER};

/// Sets each step's `after` and `service`. The steps are in the runtime's order.
pub fn arrange(set: &JobSetSpec, steps: &mut [Step], warnings: &mut Vec<String>) -> Result<(), Invalid> {
    if set.startup_policy.startup_policy_order == "InOrder" {
        for place in 1..steps.len() {
            steps[place].depends_on =
                vec![Dependency { name: steps[place - 1].name.clone(), status: "Ready".to_owned() }];
        }
    }
    let has_step = |name: &str| steps.iter().any(|step| step.name == name);
    let targets = set.success_policy.iter().flat_map(|policy| &policy.target_replicated_jobs);
    // Under MPI, the nodes have become part of the trainer.
    let is_target = |step: &Step| {
        targets
            .clone()
            .any(|target| *target == step.name || (target == NODE && !has_step(NODE) && step.is(TRAINER)))
    };
    let has_targets = steps.iter().any(is_target);
    let deciding = steps.iter().filter(|step| !has_targets || is_target(step)).count();
    if deciding > 1 && set.success_policy.as_ref().is_some_and(|policy| policy.operator == "Any") {
        return Err(Invalid::new("a run cannot succeed as soon as any one of several jobs has")
            .help("use `operator: All`, or name one job in targetReplicatedJobs"));
    }
    let is_awaited = |step: &Step| {
        steps
            .iter()
            .flat_map(|step| &step.depends_on)
            .any(|on| on.name == step.name && on.status == "Complete")
    };
    let services: Vec<bool> =
        steps.iter().map(|step| has_targets && !is_target(step) && !is_awaited(step)).collect();

    for place in 0..steps.len() {
        let mut after = Vec::new();
        for on in &steps[place].depends_on {
            let Some(other) = steps.iter().position(|step| step.name == on.name) else { continue };
            let (name, theirs) = (&steps[place].name, &steps[other]);
            if on.status == "Complete" {
                after.push(on.name.clone());
            } else if services[other] {
                after.push(on.name.clone());
                if theirs.main.rest.contains_key("readinessProbe") {
                    warnings.push(format!(
                        "{name} starts once {} has, and does not wait for its readinessProbe",
                        on.name
                    ));
                }
            } else {
                after.extend(theirs.role.after.iter().cloned());
                warnings.push(format!(
                    "{name} starts together with {}, and does not wait until it is Ready",
                    on.name
                ));
            }
        }
        (steps[place].role.after, steps[place].role.service) = (after, services[place]);
    }
    Ok(())
}
