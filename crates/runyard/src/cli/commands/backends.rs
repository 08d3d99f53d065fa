use runyard_backend::Description;
use runyard_backend::options::OptionSpec;
use runyard_backends::{BackendEntry, Origin};
use serde::Serialize;

use crate::Result;
use crate::cli::remote;
use crate::cli::{Context, print};

/// List the backends, the default first, or show one's options
#[derive(clap::Args)]
#[command(after_help = "Example:\n  runyard backends slurm")]
pub struct Args {
    /// The backend whose options to show
    name: Option<String>,

    /// List plugins alone
    #[arg(long, conflicts_with = "name")]
    no_builtins: bool,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct ListedBackend<'a> {
    name: &'a str,
    #[serde(flatten)]
    origin: &'a Origin,
    #[serde(flatten)]
    description: Option<Description>,
}

pub fn run(args: &Args, context: &Context) -> Result<u8> {
    if let Some(status) = remote::relay_with_site(context, None)? {
        return Ok(status);
    }
    let client = context.client()?;
    if let Some(name) = &args.name {
        let entry = client.registry().find(Some(name))?;
        let description = client.describe(entry.build().as_ref())?;
        if args.json {
            print::json(&ListedBackend {
                name: &entry.name,
                origin: &entry.origin,
                description: Some(description),
            })?;
        } else {
            show(&entry, &description)?;
        }
        return Ok(0);
    }
    let mut entries = client.registry().entries();
    entries.retain(|entry| !args.no_builtins || entry.origin != Origin::BuiltIn);
    // A plugin is started only when it is used.
    let listed = entries.iter().map(|entry| {
        let description = (!matches!(entry.origin, Origin::Plugin(_)))
            .then(|| client.describe(entry.build().as_ref()).ok());
        ListedBackend { name: &entry.name, origin: &entry.origin, description: description.flatten() }
    });
    if args.json {
        print::json(&listed.collect::<Vec<_>>())?;
    } else if !entries.is_empty() {
        print::table(listed.map(|ListedBackend { name, origin, description }| match origin {
            Origin::Plugin(path) => [name.to_owned(), format!("A plugin: {}", path.display())],
            _ => [name.to_owned(), description.map(|description| description.summary).unwrap_or_default()],
        }))?;
    }
    Ok(0)
}

fn show(entry: &BackendEntry, description: &Description) -> std::io::Result<()> {
    print::out(&format!("{}: {}\n", entry.name, description.summary))?;
    if description.options.is_empty() {
        return print::out("It has no options.");
    }
    let row = |spec: &OptionSpec| {
        let kind = if spec.choices.is_empty() {
            format!("{:?}", spec.kind).to_lowercase()
        } else {
            spec.choices.join("|")
        };
        [spec.name.clone(), kind, spec.default.clone().unwrap_or_default(), spec.help.clone()]
    };
    print::table(
        [["OPTION", "TYPE", "DEFAULT", "MEANING"].map(String::from)]
            .into_iter()
            .chain(description.options.iter().map(row)),
    )
}
