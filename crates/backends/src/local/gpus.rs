//! Gives each node on this machine GPUs of its own.

use std::collections::HashSet;

use runyard_core::job::{Env, Procs};
use runyard_core::plan::RolePlan;
use runyard_core::{Invalid, Plan};
use runyard_host::gpus::Gpus;

/// For each node, the `VARIABLE=DEVICES` to set, if any. `discover` finds the GPUs that a role's variables allow.
///
/// Roles that ask for a number of GPUs get it. Those with `procs: gpu` or `auto` split the rest evenly. If no role
/// does either, all nodes split them, since each node's first worker will use its GPU 0.
pub(crate) fn share(plan: &Plan, discover: impl Fn(&Env) -> Gpus) -> Result<Vec<Option<String>>, Invalid> {
    let asked = |role: &RolePlan| role.resources.gpus.map(|gpus| gpus.rounded_up() as usize);
    let per_gpu = |role: &RolePlan| asked(role).is_none() && matches!(role.procs, Procs::Gpu | Procs::Auto);
    let any_wish = plan.roles.iter().any(|role| asked(role).is_some_and(|gpus| gpus > 0) || per_gpu(role));
    let splits = |role: &RolePlan| asked(role).is_none() && (per_gpu(role) || !any_wish);
    let mut splitters: usize =
        plan.roles.iter().filter(|role| splits(role)).map(|role| role.nodes as usize).sum();

    let mut grants = vec![None; plan.nodes() as usize];
    let mut taken = HashSet::new();
    let mut roles: Vec<_> = plan.node_ranges().collect();
    roles.sort_by_key(|(role, _)| asked(role).is_none());
    for (role, nodes) in roles {
        let Gpus { variable, devices } = discover(&role.env);
        let free: Vec<String> = devices.iter().filter(|device| !taken.contains(*device)).cloned().collect();
        let each = asked(role).unwrap_or_else(|| if splits(role) { free.len() / splitters } else { 0 });
        let needed = match asked(role) {
            Some(each) => each * nodes.len(),
            None if role.procs == Procs::Gpu => splitters,
            None => 0,
        };
        if free.len() < needed {
            let invalid = Invalid::new(format!(
                "{needed} GPU(s) are needed, and this machine has {} to give",
                free.len()
            ))
            .help(format!("each node needs GPUs of its own: ask for fewer, or check {variable}"));
            return Err(
                plan.blame(role, invalid.at(if asked(role).is_some() { "resources" } else { "procs" }))
            );
        }
        splitters -= if splits(role) { nodes.len() } else { 0 };
        // With too few to split among nodes that asked for none, it is a CPU job, or one that shares on purpose.
        let untouched = asked(role).is_none()
            && (devices.is_empty() || (!any_wish && each == 0) || each == devices.len());
        for (place, node) in nodes.enumerate() {
            let own = &free[place * each..][..each];
            taken.extend(own.iter().cloned());
            grants[node as usize] = (!untouched).then(|| format!("{variable}={}", own.join(",")));
        }
    }
    Ok(grants)
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use runyard_core::plan::Placement;
    use runyard_core::yaml::Source;

    use super::*;

    fn grants(job: &str, gpus: u32) -> Result<String, Invalid> {
        let placement = Placement::new(Path::new("/"), Path::new("/"))?;
        let plan = Plan::new(&Source::new("job", job).parse()?, "id", placement)?;
        let grants = share(&plan, |_| Gpus {
            variable: "V",
            devices: (0..gpus).map(|gpu| gpu.to_string()).collect(),
        })?;
        Ok(grants.iter().map(|grant| grant.as_deref().unwrap_or("-")).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn nodes_get_disjoint_gpus() {
        for (job, gpus, expected) in [
            ("{command: x, nodes: 2, procs: gpu}", 5, "V=0,1 V=2,3"),
            ("{command: x, nodes: 2, procs: 2}", 4, "V=0,1 V=2,3"),
            ("{command: x, nodes: 2, resources: {gpus: 1}}", 4, "V=0 V=1"),
            ("{command: x, resources: {gpus: 0}}", 4, "V="),
            ("{command: x, procs: gpu}", 4, "-"),
            ("{command: x, nodes: 3}", 2, "- - -"),
            ("{command: x, nodes: 2, procs: auto}", 0, "- -"),
            ("{command: x, nodes: 2, procs: auto}", 1, "V= V="),
            (
                "roles: {a: {command: x}, b: {command: x, procs: gpu}, c: {command: x, resources: {gpus: 1}}}",
                3,
                "V= V=1,2 V=0",
            ),
        ] {
            assert_eq!(grants(job, gpus).unwrap(), expected, "{job}");
        }
    }

    #[test]
    fn too_few_gpus_are_refused() {
        let refusal = |job, gpus| grants(job, gpus).unwrap_err().message;
        assert!(refusal("{command: x, nodes: 2, procs: gpu}", 1).starts_with("2 GPU(s) are needed"));
        assert!(refusal("{command: x, nodes: 2, resources: {gpus: 2}}", 3).starts_with("4 GPU(s)"));
    }
}
