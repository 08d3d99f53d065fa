//! Where a worker stands, and the placeholders by which a runtime's variables speak of that.

use std::net::{IpAddr, SocketAddr};

use crate::job::Env;
use crate::template::{self, Placeholder};

/// Those that only the leader can fill in, at each attempt.
pub(super) const PLACEHOLDERS: [&str; 13] = [
    "rank",
    "world_size",
    "local_rank",
    "procs",
    "node_rank",
    "nodes",
    "master_addr",
    "master_port",
    "master_endpoint",
    "first_addr",
    "role",
    "restarts",
    "max_restarts",
];

/// Where one worker stands in its role, in one attempt.
///
/// A runtime's variables name these as `{rank}`, `{world_size}`, `{local_rank}`, `{procs}`, `{node_rank}`, `{nodes}`,
/// `{master_addr}`, `{master_port}`, `{master_endpoint}`, `{first_addr}`, `{role}`, `{restarts}`, `{max_restarts}`,
/// `{run_id}` and `{output_dir}`.
#[derive(Debug, Clone)]
pub struct Position<'a> {
    pub run_id: &'a str,
    pub output_dir: &'a str,
    pub role: &'a str,
    /// Counted within the role, like everything here.
    pub rank: u32,
    pub world_size: u32,
    pub local_rank: u32,
    /// The node's workers, or the processes that its only worker is to start.
    pub procs: u32,
    pub node_rank: u32,
    pub nodes: u32,
    pub master: SocketAddr,
    /// The first node of the job's first role.
    pub first: IpAddr,
    pub restarts: u32,
    pub max_restarts: u32,
}

impl Position<'_> {
    pub fn fill<'a>(&self, templates: impl IntoIterator<Item = (&'a String, &'a String)>) -> Env {
        let values: [&dyn ToString; PLACEHOLDERS.len()] = [
            &self.rank,
            &self.world_size,
            &self.local_rank,
            &self.procs,
            &self.node_rank,
            &self.nodes,
            &self.master.ip(),
            &self.master.port(),
            &self.master,
            &self.first,
            &self.role,
            &self.restarts,
            &self.max_restarts,
        ];
        let values = values.map(ToString::to_string);
        let own = PLACEHOLDERS.into_iter().zip(values.iter().map(String::as_str));
        let placeholders: Vec<_> = (own.chain([("run_id", self.run_id), ("output_dir", self.output_dir)]))
            .map(|(name, value)| Placeholder { name, value, variable: "" })
            .collect();
        templates
            .into_iter()
            .map(|(name, value)| (name.clone(), template::fill(value, &placeholders)))
            .collect()
    }
}

/// Whether the value must be filled in for each worker.
pub(super) fn varies(value: &str) -> bool {
    braced_words(value).any(|word| PLACEHOLDERS.contains(&word))
}

/// What stands between braces that follow no `$`.
pub(super) fn braced_words(value: &str) -> impl Iterator<Item = &str> {
    let opened = value.match_indices('{').filter(|(at, _)| !value[..*at].ends_with('$'));
    opened.filter_map(|(at, _)| {
        let rest = &value[at + 1..];
        let end = rest.find(|c: char| !c.is_ascii_alphanumeric() && c != '_')?;
        rest[end..].starts_with('}').then(|| &rest[..end])
    })
}
