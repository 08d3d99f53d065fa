//! `SCHEDULER://SESSION/ID`, and the replicas that may follow it.

use std::str::FromStr;

/// The middle of each handle that `runyard torchx run` prints, as in TorchX.
pub const SESSION: &str = "torchx";

pub fn handle(scheduler: &str, id: &str) -> String {
    format!("{scheduler}://{SESSION}/{id}")
}

#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct AppHandle {
    pub run: String,
    pub role: Option<String>,
    pub replicas: Vec<u32>,
}

impl FromStr for AppHandle {
    type Err = &'static str;

    /// A run's id alone will do, as will `last`.
    fn from_str(typed: &str) -> Result<Self, Self::Err> {
        const FORM: &str = "write it as SCHEDULER://SESSION/ID[/ROLE[/REPLICA,...]]";
        let path = typed
            .split_once("://")
            .map_or(Some(typed), |(_, path)| Some(path.split_once('/')?.1))
            .ok_or(FORM)?;
        let mut parts = path.splitn(3, '/');
        let mut name = || parts.next().filter(|part| !part.is_empty()).map(str::to_owned);
        let (run, role) = (name().ok_or(FORM)?, name());
        let replicas = parts
            .flat_map(|list| list.split_terminator(','))
            .map(|replica| replica.parse().map_err(|_| FORM));
        Ok(Self { run, role, replicas: replicas.collect::<Result<_, _>>()? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_empty_part_is_not_filled_by_the_next() {
        assert!("slurm://torchx//train".parse::<AppHandle>().is_err());
        let AppHandle { run, role, replicas } = "slurm://torchx/id//1".parse().unwrap();
        assert_eq!((run.as_str(), role, replicas), ("id", None, vec![1]));
    }
}
