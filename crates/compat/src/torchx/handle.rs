//! `SCHEDULER://SESSION/ID`, and the replicas that may follow it.

use std::str::FromStr;

/// The middle of each handle that `runyard torchx run` prints, as in TorchX.
pub const SESSION: &str = "torchx";

pub fn handle(scheduler: &str, id: &str) -> String {
    format!("{scheduler}://{SESSION}/{id}")
}

#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Handle {
    pub run: String,
    pub role: Option<String>,
    pub replicas: Vec<u32>,
}

impl FromStr for Handle {
    type Err = &'static str;

    /// A run's id alone will do, as will `last`.
    fn from_str(typed: &str) -> Result<Self, Self::Err> {
        const FORM: &str = "write it as SCHEDULER://SESSION/ID[/ROLE[/REPLICA,...]]";
        let path = typed
            .split_once("://")
            .map_or(Some(typed), |(_, path)| Some(path.split_once('/')?.1))
            .ok_or(FORM)?;
        let mut parts = path.splitn(3, '/').filter(|part| !part.is_empty());
        let (run, role) = (parts.next().ok_or(FORM)?.to_owned(), parts.next().map(str::to_owned));
        let replicas = parts
            .flat_map(|list| list.split_terminator(','))
            .map(|replica| replica.parse().map_err(|_| FORM));
        Ok(Self { run, role, replicas: replicas.collect::<Result<_, _>>()? })
    }
}
