//! What makes two points, or two sweeps, the same.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use runyard_core::Job;
use runyard_core::job::{Command, Env, OutputDir, Point, Procs, Role};
use runyard_core::plan::name_of;
use runyard_record::Home;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

fn sorted(map: &Env) -> Vec<(&String, &String)> {
    BTreeMap::from_iter(map).into_iter().collect()
}

/// Where a point is from, and where it runs.
pub(super) struct PointOrigin<'a> {
    pub project: &'a Path,
    pub site: &'a str,
    pub cluster: Option<&'a str>,
}

/// `items` are the digests of its stages' lists. The code is no part of it, so that an edit can be asked about.
pub(super) fn point_key<'a>(
    job_key: &str,
    place: &PointOrigin<'_>,
    items: impl Iterator<Item = &'a str>,
) -> String {
    let all =
        json!([job_key, place.project.to_string_lossy(), place.site, place.cluster, Vec::from_iter(items)]);
    hex::encode(&Sha256::digest(all.to_string())[..12])
}

/// Each `--rerun` makes other points, so that the earlier sweep keeps its results.
pub(super) fn rerun_key(key: &str, reruns: u32) -> String {
    if reruns == 0 { key.to_owned() } else { format!("{key}-{reruns}") }
}

pub(super) fn split_rerun_key(key: &str) -> (&str, u32) {
    key.split_once('-').map_or((key, 0), |(key, reruns)| (key, reruns.parse().unwrap_or(0)))
}

/// `job` has the point's values filled in. Only what it computes counts: a point that failed for lack of memory or
/// time is the same point when it is given more.
///
/// Records hold these keys, so what is hashed here must not change. What more there is to a job goes in [`extras`].
pub(super) fn job_key(job: &Job, point: &Point, backend: &str) -> String {
    let role = |name: &str, command: &Option<Command>, role: &Role| {
        let nodes = role.nodes.or(job.nodes).map_or(1, |nodes| nodes.get());
        let procs = role.procs.or(job.procs).unwrap_or(Procs::Count(1)).to_string();
        json!([name, command, nodes, procs, sorted(&role.env), role.image.as_ref().or(job.image.as_ref())])
    };
    let mut roles: Vec<_> = job.roles.iter().map(|(name, own)| role(name, &own.command, own)).collect();
    roles.push(role("", &job.command, &Role::default()));
    let mut mounts: Vec<_> = job.mounts.iter().map(|mount| (&mount.source, &mount.target)).collect();
    mounts.sort_unstable();
    let mut all = vec![
        json!(backend),
        json!(name_of(job)),
        json!(roles),
        json!(Vec::from_iter(
            sorted(&job.env).into_iter().filter(|(name, _)| !name.starts_with("RUNYARD_GRID_"))
        )),
        json!(job.setup),
        json!(mounts),
        json!(job.in_place),
        json!(sorted(point)),
    ];
    all.extend(extras(job));
    hex::encode(&Sha256::digest(json!(all).to_string())[..12])
}

/// Nothing for a job that leaves all of these at their defaults.
fn extras(job: &Job) -> Vec<Value> {
    let mut extras = Vec::new();
    let default_runtime = job.default_runtime();
    let lone = (job.roles.is_empty()).then(|| ("", Role::default()));
    for (name, role) in job.roles.iter().map(|(name, role)| (name.as_str(), role.clone())).chain(lone) {
        let range = role.nodes.or(job.nodes).filter(|nodes| nodes.fewest() < nodes.get());
        let runtime = role.runtime.as_deref().unwrap_or(job.runtime_name()).trim().to_lowercase();
        let procs = role.procs.or(job.procs);
        // These say how many workers there are.
        let resources = role.resources.or(&job.resources);
        let cpus = resources.cpus.filter(|_| matches!(procs, Some(Procs::Cpu | Procs::Auto)));
        let gpus = resources.gpus.filter(|_| matches!(procs, Some(Procs::Gpu | Procs::Auto)));
        let own = [
            range.map(|nodes| json!({"fewest": nodes.fewest()})),
            (runtime != default_runtime).then(|| json!({"runtime": runtime})),
            (!role.after.is_empty()).then(|| json!({"after": BTreeSet::from_iter(&role.after)})),
            role.service.then(|| json!("service")),
            (job.tasks.is_empty() && (cpus.is_some() || gpus.is_some()))
                .then(|| json!({"cpus": cpus, "gpus": gpus})),
        ];
        extras.extend(own.into_iter().flatten().map(|value| json!([name, value])));
    }
    extras.extend(BTreeMap::from_iter(&job.runtimes).into_iter().map(|runtime| json!({"defines": runtime})));
    extras.extend(BTreeMap::from_iter(&job.metrics).into_iter().map(|metric| json!({"metric": metric})));
    extras.extend(job.requirements.iter().map(|file| json!({"requirements": file})));
    if let Some(OutputDir::Folder(place)) = &job.output_dir {
        extras.push(json!({"output_dir": place}));
    }
    for (name, stage) in BTreeMap::from_iter(&job.tasks) {
        let (items, after) = (
            json!([stage.range, stage.lines, stage.glob, stage.batch]),
            BTreeSet::from_iter(stage.dependencies()),
        );
        extras.push(json!({"stage": [name, stage.command, sorted(&stage.env), items, after]}));
    }
    extras
}

/// Such as `train-sweep-3f9a1c07`. Users of one home share points, but each has a sweep's folder to themselves.
pub(super) fn sweep_id(name: &str, points: &[(String, Point)]) -> String {
    let mut keys: Vec<&str> = points.iter().map(|(key, _)| key.as_str()).collect();
    keys.sort_unstable();
    let digest = Sha256::digest(format!("{}{}", keys.concat(), nix::unistd::geteuid()));
    format!("{}-sweep-{}", Home::slug(name), hex::encode(&digest[..4]))
}

#[cfg(test)]
mod tests {
    use runyard_core::yaml::Source;

    use super::*;

    fn key(job: &str) -> String {
        job_key(&Source::new("job", format!("{{name: a, {job}}}")).parse().unwrap(), &Point::new(), "local")
    }

    #[test]
    fn jobs_that_compute_different_things_are_different_points() {
        let jobs = [
            "command: x, nodes: 4",
            "command: x, nodes: '2:4'",
            "command: x, nodes: '3:4'",
            "command: x, nodes: 4, runtime: jax",
            "command: x, runtime: own, runtimes: {own: {env: {A: b}}}",
            "command: x, runtime: own, runtimes: {own: {env: {A: c}}}",
            "command: x, procs: gpu, resources: {gpus: 2}",
            "command: x, procs: gpu, resources: {gpus: 4}",
            "roles: {a: {command: x}, b: {command: z}}",
            "roles: {a: {command: x}, b: {command: z, after: a}}",
            "roles: {a: {command: x}, b: {command: z, service: true}}",
            "roles: {a: {command: x}, b: {command: z, runtime: plain}}",
            "roles: {a: {command: x, nodes: 2}}",
            "roles: {a: {command: x, nodes: '1:2'}}",
            "tasks: {a: {command: x, range: 0-9}}",
            "tasks: {a: {command: x, range: 0-8}}",
            "tasks: {a: {command: z, range: 0-9}}",
        ];
        assert_eq!(BTreeSet::from(jobs.map(key)).len(), jobs.len());
    }

    #[test]
    fn limits_and_spelt_out_defaults_make_no_new_point() {
        let more =
            "command: x, nodes: 4, runtime: torch, spares: 1, restarts: 2, resources: {gpus: 2, memory: 1G}";
        assert_eq!(key(more), key("command: x, nodes: 4"));
        assert_eq!(key("tasks: {a: {command: x, retries: 2, timeout: 1h}}"), key("tasks: {a: {command: x}}"));
    }

    #[test]
    fn keys_in_existing_records_still_match() {
        let hashed = r#"["local","a",[["","x",4,"1",[],null]],[],[],[],false,[]]"#;
        assert_eq!(key("command: x, nodes: 4"), hex::encode(&Sha256::digest(hashed)[..12]));
    }
}
