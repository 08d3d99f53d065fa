//! How many workers a job has, and how they restart.

use std::fmt;
use std::str::FromStr;

use super::counts::count;
use crate::limits;
use crate::units::scalar;

/// A number of nodes, or a range of them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Nodes {
    fewest: u32,
    most: u32,
}

scalar!(Nodes, "a number of nodes, or a range such as 2:4", {"anyOf": [
    {"type": "integer", "minimum": 1, "maximum": limits::NODES},
    {"type": "string", "pattern": "^[0-9]+:[0-9]+$"},
]});

impl Nodes {
    /// The number, or the top of the range.
    pub fn get(self) -> u32 {
        self.most
    }

    pub fn fewest(self) -> u32 {
        self.fewest
    }
}

impl FromStr for Nodes {
    type Err = String;

    fn from_str(typed: &str) -> Result<Self, String> {
        let (fewest, most) = typed.split_once(':').unwrap_or((typed, typed));
        match [fewest, most].map(|bound| count(bound, "nodes", 1..=limits::NODES)) {
            [Ok(fewest), Ok(most)] if fewest <= most => Ok(Self { fewest, most }),
            [Ok(most), Ok(fewest)] => Err(format!("the range `{typed}` is backwards; write {fewest}:{most}")),
            [Err(message), _] | [_, Err(message)] => Err(message),
        }
    }
}

impl fmt::Display for Nodes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.fewest < self.most {
            write!(f, "{}:", self.fewest)?;
        }
        self.most.fmt(f)
    }
}

/// Workers per node.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Procs {
    #[strum(to_string = "{0}")]
    Count(u32),
    /// One for each GPU that the node may use.
    Gpu,
    /// One for each CPU that the node may use.
    Cpu,
    /// `Gpu` on a node that has one, else `Cpu`.
    Auto,
}

scalar!(Procs, "a number of workers per node, or gpu, cpu or auto", {"anyOf": [
    {"type": "integer", "minimum": 1, "maximum": limits::WORKERS_PER_NODE},
    {"enum": ["gpu", "cpu", "auto"]},
]});

impl FromStr for Procs {
    type Err = String;

    fn from_str(typed: &str) -> Result<Self, String> {
        match typed.trim().to_lowercase().as_str() {
            "gpu" => Ok(Self::Gpu),
            "cpu" => Ok(Self::Cpu),
            "auto" => Ok(Self::Auto),
            _ => count(typed, "workers per node", 1..=limits::WORKERS_PER_NODE)
                .map(Self::Count)
                .map_err(|message| message + ", or gpu, cpu or auto"),
        }
    }
}

/// `NODESxPROCS`, or `PROCS` alone for one node.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Shape {
    pub nodes: Nodes,
    pub procs: Procs,
}

impl FromStr for Shape {
    type Err = String;

    fn from_str(typed: &str) -> Result<Self, String> {
        if typed.contains(':') && typed.parse::<Nodes>().is_ok() {
            return Err(format!("a range of nodes needs the workers per node too, as in {typed}x1"));
        }
        let (nodes, procs) = typed.split_once(['x', 'X', '×']).unwrap_or(("1", typed));
        let advise =
            |message: String| if message.contains("backwards") { message } else { message + ", as in 2x4" };
        Ok(Self { nodes: nodes.parse().map_err(advise)?, procs: procs.parse().map_err(advise)? })
    }
}

/// What is restarted when a worker fails.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum RestartScope {
    /// Every role, but for finished ones that others came `after`.
    #[default]
    Job,
    Role,
    Worker,
}

scalar!(RestartScope, "job, role or worker", {"enum": ["job", "role", "worker"]});

impl FromStr for RestartScope {
    type Err = String;

    fn from_str(typed: &str) -> Result<Self, String> {
        match typed.trim().to_lowercase().as_str() {
            "job" => Ok(Self::Job),
            "role" => Ok(Self::Role),
            "worker" => Ok(Self::Worker),
            _ => Err(format!("`{typed}` is not a restart scope; use job, role or worker")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shapes() {
        let shape = |text: &str| text.parse::<Shape>().map(|shape| (shape.nodes.get(), shape.procs));
        assert_eq!(shape("2x4"), Ok((2, Procs::Count(4))));
        assert_eq!(shape("4"), Ok((1, Procs::Count(4))));
        assert_eq!(shape("2XGPU"), Ok((2, Procs::Gpu)));
        assert_eq!(shape("auto"), Ok((1, Procs::Auto)));
        assert_eq!("2:4x8".parse::<Shape>().unwrap().nodes, Nodes { fewest: 2, most: 4 });
        for text in [
            "4:2x1", "0:2x1", "2:x1", "2:4", "0x2", "2x0", "x2", "2x", "2x2x2", "-1", "5000x1", "1x2000",
            "gpux2", "",
        ] {
            assert!(shape(text).is_err(), "{text}");
        }
    }
}
