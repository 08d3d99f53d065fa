mod path;

use std::ffi::OsString;
use std::io;

use runyard_core::Site;
use runyard_core::site::Origins;
use serde::Serialize;
use serde_json::Value;

use crate::cli::remote;
use crate::cli::{Context, print};
use crate::{Client, LoadedSite, Result};

/// Show the team's settings for this cluster, and where each came from
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  runyard site --cluster campus\n  runyard site path //reference/speech")]
pub struct Args {
    #[command(subcommand)]
    command: Option<SiteCommand>,

    /// The site to use [default: RUNYARD_CLUSTER, else the detected one]
    #[arg(long, value_name = "NAME", global = true)]
    cluster: Option<String>,

    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum SiteCommand {
    /// Print paths with //reference and the dataset mappers applied
    #[command(after_help = "Example:\n  runyard site path - < manifest.txt")]
    Path {
        /// A path, or `-` for each line of stdin
        #[arg(value_name = "PATH", required = true)]
        paths: Vec<OsString>,
    },
}

#[derive(Serialize)]
struct Shown {
    #[serde(flatten)]
    site: Site,
    origins: Origins,
}

pub fn run(args: &Args, context: &Context) -> Result<u8> {
    if let Some(status) = remote::relay_with_site(context, args.cluster.as_deref())? {
        return Ok(status);
    }
    let Some(SiteCommand::Path { paths }) = &args.command else {
        let shown = in_effect(&context.client_at(args.cluster.as_deref())?)?;
        if args.json { print::json(&shown) } else { show(&shown) }?;
        return Ok(0);
    };
    path::print(
        &LoadedSite::load(args.cluster.as_deref(), &crate::Environment::current())?.site,
        paths,
        args.json,
    )?;
    Ok(0)
}

/// The site, with the backend and the folder that a run would really get.
fn in_effect(client: &Client) -> Result<Shown> {
    let (mut site, mut origins) = (client.site().site.clone(), client.site().origins.clone());
    match client.backend_named(None) {
        Ok(entry) => {
            if !site.options.is_empty() && !client.site().is_inherited {
                let specs = client.describe(entry.build().as_ref())?.options;
                client.options(&Default::default(), &Default::default(), &entry, &specs)?;
            }
            site.backend = Some(entry.name);
        }
        // A node need not have the plugin that started it.
        Err(_) if client.site().is_inherited => {}
        Err(error) => return Err(error),
    }
    site.runs_dir = Some(client.home().root().to_string_lossy().into_owned());
    for (key, variable) in [("backend", "RUNYARD_BACKEND"), ("runs_dir", "RUNYARD_HOME")] {
        if std::env::var_os(variable).is_some_and(|value| !value.is_empty()) {
            origins.insert(key.to_owned(), variable.to_owned());
        }
    }
    if site.file.is_some() {
        origins.entry("file".to_owned()).or_insert_with(|| "the search path".to_owned());
    }
    for key in ["team", "cluster", "backend", "runs_dir"] {
        origins.entry(key.to_owned()).or_insert_with(|| "default".to_owned());
    }
    Ok(Shown { site, origins })
}

fn show(Shown { site, origins }: &Shown) -> io::Result<()> {
    fn pairs<'a, T: Serialize + 'a>(map: impl IntoIterator<Item = (&'a String, &'a T)>) -> Vec<String> {
        let shown = |value| match serde_json::to_value(value).unwrap_or_default() {
            Value::String(text) => text,
            other => other.to_string(),
        };
        map.into_iter().map(|(key, value)| format!("{key}: {}", shown(value))).collect()
    }
    let one = |value: &Option<String>| Vec::from_iter(value.clone());
    let values = [
        ("team", vec![site.team.clone()]),
        ("file", vec![site.file.clone().unwrap_or_else(|| "none".to_owned())]),
        ("cluster", vec![site.cluster.clone()]),
        ("backend", one(&site.backend)),
        ("runs_dir", one(&site.runs_dir)),
        ("reference_dir", one(&site.reference_dir)),
        ("partitions", pairs(&site.partitions)),
        ("slurm_exclude", one(&site.slurm_exclude)),
        ("dataset_mappers", pairs(&site.dataset_mappers)),
        ("node_timeout", site.node_timeout.iter().map(ToString::to_string).collect()),
        ("setup", site.setup.clone()),
        ("options", pairs(&site.options)),
        ("resources", pairs(&site.resources)),
        ("image", one(&site.image)),
        ("mounts", site.mounts.iter().map(ToString::to_string).collect()),
        ("env", pairs(&site.env)),
        ("secrets", site.secrets.clone()),
        ("runtimes", site.runtimes.keys().cloned().collect()),
    ];
    // The file's path is in the table once.
    let file = site.file.as_ref().map(|file| format!("{file}:"));
    let rows = values.into_iter().flat_map(|(key, lines)| {
        let origin = origins.get(key).cloned().unwrap_or_default();
        let origin = file.as_ref().map_or(origin.clone(), |file| origin.replace(file, "line "));
        let mut labels = Some((key.to_owned(), origin));
        lines.into_iter().map(move |line| {
            let (key, origin) = labels.take().unwrap_or_default();
            [key, line, origin]
        })
    });
    print::table([["KEY", "VALUE", "FROM"].map(String::from)].into_iter().chain(rows))
}
