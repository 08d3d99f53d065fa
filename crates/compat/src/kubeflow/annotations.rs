//! runyard's own settings, for which Trainer has no field.

use std::str::FromStr;

use runyard_core::{At, Invalid, Job};

use super::api::Labels;

const PREFIX: &str = "runyard/";
const JOB_KEYS: [&str; 6] =
    ["restarts", "hang-timeout", "startup-timeout", "signal", "preload", "final-statuses"];
/// Each is the Kubernetes backend's option of that name.
const OPTIONS: [&str; 3] = ["output-claim", "gather-timeout", "helper-image"];

pub fn apply(annotations: &Labels, job: &mut Job) -> Result<(), Invalid> {
    for (key, value) in annotations {
        let Some(name) = key.strip_prefix(PREFIX) else { continue };
        set(name, value, job).at(key).at("annotations").at("metadata")?;
    }
    Ok(())
}

fn set(name: &str, value: &str, job: &mut Job) -> Result<(), Invalid> {
    fn parse<T: FromStr<Err = String>>(value: &str) -> Result<T, Invalid> {
        value.parse().map_err(Invalid::new)
    }
    let items = || value.split(',').map(str::trim).filter(|item| !item.is_empty());
    match name {
        "restarts" => job.restarts = Some(parse(value)?),
        "hang-timeout" => job.hang_timeout = Some(parse(value)?),
        "startup-timeout" => job.startup_timeout = Some(parse(value)?),
        "signal" => job.signal = Some(parse(value)?),
        "preload" => job.preload = items().map(String::from).collect(),
        "final-statuses" => job.final_statuses = items().map(parse).collect::<Result<_, _>>()?,
        _ if OPTIONS.contains(&name) => {
            job.options
                .entry("kubernetes".to_owned())
                .or_default()
                .insert(name.replace('-', "_"), value.into());
        }
        _ => return Err(Invalid::unknown("setting", name, JOB_KEYS.into_iter().chain(OPTIONS))),
    }
    Ok(())
}
