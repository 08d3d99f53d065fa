//! Finds the machine that has a run.

use std::ffi::OsString;

use runyard_core::Invalid;
use runyard_remote::{Call, KnownRun, caller};

use super::Remote;
use crate::cli::Context;
use crate::{Error, Result};

/// A run or a sweep on another machine.
pub(in crate::cli) struct Located<'a> {
    pub remote: Remote<'a>,
    /// What to call it there.
    pub name: String,
    typed: String,
    /// If it was submitted from here.
    pub known: Option<KnownRun>,
}

impl<'a> Located<'a> {
    /// None if it is here, or nowhere.
    pub fn find(context: &'a Context, typed: &str) -> Result<Option<Self>> {
        let (flag, name) = (context.invocation.on.as_deref(), typed.trim().to_lowercase());
        let Some(known) = context
            .known()
            .ok()
            .filter(|known| !caller::is_remote() && (flag.is_some() || !known.is_empty()))
        else {
            return Ok(None);
        };
        let at = |host: &str, known: Option<KnownRun>| {
            let name = known.as_ref().map_or(typed, |run| &run.id).to_owned();
            Ok(Some(Self { remote: context.remote(host)?, name, typed: typed.to_owned(), known }))
        };
        let mut found =
            if name.is_empty() { Vec::new() } else { known.find(if name == "last" { "" } else { &name }) };
        if let Some(host) = flag {
            return at(host, found.into_iter().find(|run| run.id == name));
        }

        let client = context.quiet_client()?;
        let here = match client.find_sweep(typed) {
            Ok(Some(sweep)) => sweep.last_status().ok().map(|status| (status.id, status.submitted)),
            _ => client.home().find(typed, client.environment()).ok().map(|record| {
                (
                    record.id().to_owned(),
                    record.header().map(|header| header.launch.submitted).unwrap_or_default(),
                )
            }),
        };
        if name == "last" {
            let last = found.into_iter().max_by_key(|run| run.submitted);
            let last = last.filter(|run| here.is_none_or(|(_, submitted)| submitted < run.submitted));
            return last.map_or(Ok(None), |run| at(&run.host.clone(), Some(run)));
        }
        let is_exact = found.iter().any(|run| run.id == name);
        let ids =
            Vec::from_iter(found.iter().map(|run| &run.id).chain(here.iter().map(|(id, _)| id)).cloned());
        match (&here, found.len()) {
            (Some((id, _)), count) if *id == name || count == 0 => return Ok(None),
            (_, 1) if is_exact || here.is_none() => return at(&found[0].host.clone(), found.pop()),
            (_, 1..) => {
                let help = format!("type more of it, as in: {}", ids[..ids.len().min(5)].join(", "));
                return Err(Invalid::new(format!("`{name}` starts the ids of {} runs", ids.len()))
                    .help(help)
                    .into());
            }
            _ => {}
        }
        // A sweep's point, or a run that was submitted there. A part of an id might fit a run here too.
        let looks_whole = name.rsplit_once('-').is_some_and(|(_, end)| end.len() >= 6);
        let is_shared = client.home().records()?.iter().any(|record| record.id().starts_with(&name));
        match &known.hosts()[..] {
            _ if !looks_whole || is_shared => Ok(None),
            [host] => at(host, None),
            hosts => {
                for host in hosts {
                    match context
                        .remote(host)?
                        .ask_json::<serde_json::Value>(&["status", "--json", "--", typed])
                    {
                        Ok(_) => return at(host, None),
                        Err(Error::Invalid(_)) => {}
                        Err(error) => crate::Reporter::warn(context.terminal.as_ref(), &error.to_string()),
                    }
                }
                Ok(None)
            }
        }
    }

    /// The command as it was typed, with the whole id, since `last` may be another run there.
    pub fn same_call(&self) -> Call {
        let mut call = self.remote.same_call();
        let with_id = |place: usize| {
            let mut words = call.words.clone();
            words[place] = self.name.clone().into();
            words
        };
        let names_it = |words: &Vec<OsString>| {
            let matches =
                crate::cli::command_line().try_get_matches_from([OsString::new()].iter().chain(words));
            matches.is_ok_and(|all| {
                all.subcommand().is_some_and(|(_, own)| own.get_one("name") == Some(&self.name))
            })
        };
        let places = (0..call.words.len())
            .filter(|place| call.words[*place] == *self.typed && self.typed != self.name);
        call.words = places.map(with_id).find(names_it).unwrap_or_else(|| call.words.clone());
        call
    }
}
