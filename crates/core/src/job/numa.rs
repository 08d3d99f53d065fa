//! Which CPUs a worker is kept to.

use std::str::FromStr;

use strum::VariantArray;

use crate::units::scalar;

/// Each starts from the NUMA node of the worker's GPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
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

scalar!(NumaBinding, "node, socket, exclusive or core-complex", {"enum": ["node", "socket", "exclusive", "core-complex"]});

impl FromStr for NumaBinding {
    type Err = String;

    fn from_str(typed: &str) -> Result<Self, String> {
        let wanted = typed.trim().to_lowercase().replace('_', "-");
        let found = Self::VARIANTS.iter().copied().find(|binding| binding.to_string() == wanted);
        found
            .ok_or_else(|| format!("`{typed}` is not a binding; use node, socket, exclusive or core-complex"))
    }
}
