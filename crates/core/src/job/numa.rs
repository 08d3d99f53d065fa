//! Which CPUs a worker is kept to.

use std::fmt;
use std::str::FromStr;

use crate::units::scalar;

/// Each starts from the NUMA node of the worker's GPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum NumaBinding {
    /// All of that node's CPUs.
    Node,
    /// All of its socket's.
    Socket,
    /// An equal share of its cores, which no other worker has.
    Exclusive,
    /// One of its groups of cores that share a last-level cache.
    CoreComplex,
}

const NAMES: [(NumaBinding, &str); 4] = [
    (NumaBinding::Node, "node"),
    (NumaBinding::Socket, "socket"),
    (NumaBinding::Exclusive, "exclusive"),
    (NumaBinding::CoreComplex, "core-complex"),
];

scalar!(NumaBinding, "node, socket, exclusive or core-complex", {"enum": ["node", "socket", "exclusive", "core-complex"]});

impl FromStr for NumaBinding {
    type Err = String;

    fn from_str(typed: &str) -> Result<Self, String> {
        let wanted = typed.trim().to_lowercase().replace('_', "-");
        let found = NAMES.iter().find(|(_, name)| *name == wanted).map(|(binding, _)| *binding);
        found
            .ok_or_else(|| format!("`{typed}` is not a binding; use node, socket, exclusive or core-complex"))
    }
}

impl fmt::Display for NumaBinding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        NAMES.iter().filter(|(binding, _)| binding == self).try_for_each(|(_, name)| f.write_str(name))
    }
}
