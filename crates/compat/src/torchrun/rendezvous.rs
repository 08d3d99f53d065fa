//! Where the commands on several hosts meet.

use std::time::Duration;

use runyard_core::Invalid;
use runyard_core::job::Nodes;
use runyard_core::units::Span;

use super::{NodeLauncher, RENDEZVOUS_FLAGS};
use crate::argparse::{Flags, Whole, boolean, value};

const STATIC_PORT: u16 = 29_500;
const C10D_PORT: u16 = 29_400;
const JOIN_TIMEOUT: Span = Span(Duration::from_secs(600));
/// Keys of `--rdzv-conf` for times that are fixed here, or for a store that is not used.
const WITHOUT_EFFECT: [&str; 7] = [
    "read_timeout",
    "last_call_timeout",
    "close_timeout",
    "heartbeat_timeout",
    "keep_alive_interval",
    "keep_alive_max_attempt",
    "use_libuv",
];

#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Rendezvous {
    pub host: String,
    pub port: u16,
    /// This node's number, if the user chooses it.
    pub node_rank: Option<u32>,
    /// Whether this command listens there. If nothing says, it does where the host is this machine.
    pub is_host: Option<bool>,
    /// How long to wait for the others.
    pub join_timeout: Span,
    /// The name by which other nodes' workers reach this one.
    pub local_addr: Option<String>,
    /// The flags that every host must give alike.
    pub terms: String,
}

impl Rendezvous {
    /// None if there is no other command to meet.
    pub(super) fn of(
        flags: &Flags,
        nodes: Nodes,
        launcher: NodeLauncher,
        notes: &mut Vec<String>,
    ) -> Result<Option<Self>, Invalid> {
        let given = |flag: &str| flags.get(flag).map(|value| value.trim()).filter(|value| !value.is_empty());
        let (backend, is_standalone) =
            (given("rdzv-backend").unwrap_or("static"), flags.contains_key("standalone"));
        if !["static", "c10d"].contains(&backend) && !is_standalone {
            return Err(Invalid::new(format!("--rdzv-backend={backend} is not supported"))
                .help("use c10d, with one of the job's own hosts as the endpoint"));
        }
        let is_static = backend == "static" && !is_standalone;
        let node_rank = value::<Whole<u32>>(flags, "node-rank")?.map_or(0, |rank| rank.0);
        let master_port = value::<Whole<u16>>(flags, "master-port")?.map(|port| port.0);
        let (is_host, join_timeout) = settings(given("rdzv-conf").unwrap_or_default(), notes)?;
        if is_static && node_rank >= nodes.get() {
            return Err(Invalid::new(format!(
                "--node-rank={node_rank} is past the last of {} node(s)",
                nodes.get()
            ))
            .help("count nodes from 0, and give --nnodes"));
        }

        if launcher == NodeLauncher::Backend {
            if node_rank > 0 {
                return Err(Invalid::new("with -b, one command starts every node")
                    .help("run it once, without --node-rank"));
            }
            if given("local-addr").is_some() {
                return Err(Invalid::new("--local-addr is one node's, and -b starts them all")
                    .help("use `-o interface=NAME`"));
            }
            let unused = Vec::from_iter(
                RENDEZVOUS_FLAGS[1..]
                    .iter()
                    .filter(|flag| given(flag).is_some())
                    .map(|flag| format!("--{flag}")),
            );
            notes.extend((!unused.is_empty()).then(|| {
                format!("with -b, runyard gathers the nodes, so these have no effect: {}", unused.join(", "))
            }));
            return Ok(None);
        }
        if nodes.get() == 1 {
            notes.extend(
                master_port.map(|port| {
                    format!("MASTER_PORT is a free port, chosen for each attempt, and not {port}")
                }),
            );
            return Ok(None);
        }

        let (host, port) = match given("rdzv-endpoint") {
            Some(endpoint) => endpoint_of(endpoint)?,
            None if is_static => (endpoint_of(given("master-addr").unwrap_or("127.0.0.1"))?.0, master_port),
            None => ("localhost".to_owned(), None),
        };
        if is_standalone || port == Some(0) {
            let flag = if is_standalone { "--standalone" } else { "port 0" };
            return Err(Invalid::new(format!(
                "with {flag}, the other {} node(s) could not find this one",
                nodes.get() - 1
            ))
            .help("give every host the same --rdzv-endpoint=HOST:PORT, or start all nodes with -b"));
        }
        let unused =
            [("node-rank", !is_static), ("master-addr", !is_static || given("rdzv-endpoint").is_some())];
        let unused = unused
            .into_iter()
            .chain([("master-port", unused[1].1)])
            .filter(|(flag, is_unused)| *is_unused && given(flag).is_some());
        notes.extend(
            unused.map(|(flag, _)| format!("--{flag} has no effect with this rendezvous, as in torchrun")),
        );
        let term = |flag, default| format!("--{flag}={}", given(flag).unwrap_or(default));
        let terms = [
            format!("--nnodes={nodes}"),
            term("rdzv-backend", "static"),
            term("rdzv-id", "none"),
            term("max-restarts", "0"),
            term("role", "default"),
        ];
        Ok(Some(Self {
            host,
            port: port.unwrap_or(if is_static { STATIC_PORT } else { C10D_PORT }),
            node_rank: is_static.then_some(node_rank),
            is_host: if is_static { Some(node_rank == 0) } else { is_host },
            join_timeout,
            local_addr: given("local-addr").map(str::to_owned),
            terms: terms.join(" "),
        }))
    }
}

/// `HOST`, `HOST:PORT`, `[IPV6]` or `[IPV6]:PORT`.
fn endpoint_of(typed: &str) -> Result<(String, Option<u16>), Invalid> {
    let invalid = || {
        Invalid::new(format!("`{typed}` is not an endpoint"))
            .help("write it like node1:29400, or [::1]:29400")
    };
    let (host, port) = match typed.rsplit_once(':') {
        Some((host, port)) if !typed.ends_with(']') && typed.parse::<std::net::Ipv6Addr>().is_err() => {
            (host, Some(port.parse().map_err(|_| invalid())?))
        }
        _ => (typed, None),
    };
    let host = host.trim_start_matches('[').trim_end_matches(']');
    let is_name = !host.is_empty() && host.chars().all(|c| c.is_alphanumeric() || "._-:".contains(c));
    is_name.then(|| (host.to_owned(), port)).ok_or_else(invalid)
}

/// Whether this command listens, and how long it waits.
fn settings(conf: &str, notes: &mut Vec<String>) -> Result<(Option<bool>, Span), Invalid> {
    let (mut is_host, mut join_timeout) = (None, JOIN_TIMEOUT);
    for pair in conf.split(',').filter(|pair| !pair.trim().is_empty()) {
        let invalid = |help: &str| Invalid::new(format!("--rdzv-conf cannot have `{pair}`")).help(help);
        let (key, value) =
            pair.split_once('=').ok_or_else(|| invalid("write it like join_timeout=900,is_host=1"))?;
        match (key.trim(), value.trim()) {
            ("is_host", value) => is_host = Some(boolean(value).ok_or_else(|| invalid("write 1 or 0"))?),
            ("join_timeout" | "timeout", value) => {
                let seconds: std::num::NonZeroU32 =
                    value.parse().map_err(|_| invalid("give a number of seconds"))?;
                join_timeout = Span(Duration::from_secs(seconds.get().into()));
            }
            ("store_type", "tcp") => {}
            ("store_type", _) => return Err(invalid("nodes meet over TCP; give --rdzv-endpoint=HOST:PORT")),
            (key, _) if WITHOUT_EFFECT.contains(&key) => {
                notes.push(format!(
                    "{key} in --rdzv-conf has no effect: runyard's agents keep their own times"
                ));
            }
            (key, _) => {
                let known =
                    ["is_host", "join_timeout", "timeout", "store_type"].into_iter().chain(WITHOUT_EFFECT);
                return Err(Invalid::unknown("key of --rdzv-conf", key, known));
            }
        }
    }
    Ok((is_host, join_timeout))
}
