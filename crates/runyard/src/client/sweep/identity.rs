//! What makes two points, or two sweeps, the same.

use std::collections::BTreeMap;

use runyard_core::Job;
use runyard_core::job::{Command, Env, Point, Procs, Role};
use runyard_core::plan::name_of;
use runyard_core::record::Home;
use serde_json::json;
use sha2::{Digest, Sha256};

fn sorted(map: &Env) -> Vec<(&String, &String)> {
    BTreeMap::from_iter(map).into_iter().collect()
}

/// `job` has the point's values filled in. Only what it computes counts: a point that failed for lack of memory or
/// time is the same point when it is given more.
///
/// Records hold these keys, so what is hashed here must not change.
pub(super) fn point_key(job: &Job, point: &Point, backend: &str) -> String {
    let role = |name: &str, command: &Option<Command>, role: &Role| {
        let nodes = role.nodes.or(job.nodes).map_or(1, |nodes| nodes.get());
        let procs = role.procs.or(job.procs).unwrap_or(Procs::Count(1)).to_string();
        json!([name, command, nodes, procs, sorted(&role.env), role.image.as_ref().or(job.image.as_ref())])
    };
    let mut roles: Vec<_> = job.roles.iter().map(|(name, own)| role(name, &own.command, own)).collect();
    roles.push(role("", &job.command, &Role::default()));
    let mut mounts: Vec<_> = job.mounts.iter().map(|mount| (&mount.source, &mount.target)).collect();
    mounts.sort_unstable();
    let all = json!([
        backend,
        name_of(job),
        roles,
        sorted(&job.env),
        job.setup,
        mounts,
        job.in_place,
        sorted(point)
    ]);
    hex::encode(&Sha256::digest(all.to_string())[..12])
}

/// Such as `train-sweep-3f9a1c07`.
pub(super) fn sweep_id(name: &str, points: &[(String, Point)]) -> String {
    let mut keys: Vec<&str> = points.iter().map(|(key, _)| key.as_str()).collect();
    keys.sort_unstable();
    format!("{}-sweep-{}", Home::slug(name), hex::encode(&Sha256::digest(keys.concat())[..4]))
}
