use runyard_backend::Health;
use runyard_backends::BackendEntry;
use runyard_core::Job;
use runyard_core::job::Options;
use serde::Serialize;

use super::key_value;
use crate::cli::{Context, print};
use crate::{Client, Result, Submission};

/// Say which backends can be used here, and what to do about the others
#[derive(clap::Args)]
#[command(after_help = "Example:\n  runyard doctor kubernetes -o namespace=ml")]
pub struct Args {
    /// Check this backend alone, and exit with 1 if it cannot be used
    name: Option<String>,

    /// An option to check that backend with
    #[arg(short = 'o', long = "option", value_name = "KEY=VALUE", value_parser = key_value, requires = "name")]
    options: Vec<(String, String)>,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Finding {
    name: String,
    #[serde(flatten)]
    health: Health,
}

pub fn run(args: &Args, context: &Context) -> Result<u8> {
    let (client, given) = (context.client()?, super::options(&args.options));
    let entries = match &args.name {
        Some(name) => vec![client.registry().find(Some(name))?],
        None => client.registry().entries(),
    };
    // A cluster that does not answer holds up no other.
    let findings = std::thread::scope(|scope| {
        let probes: Vec<_> =
            entries.iter().map(|entry| scope.spawn(|| probe(&client, entry, &given))).collect();
        probes.into_iter().flat_map(|probe| probe.join()).collect::<Result<Vec<Finding>>>()
    })?;
    if args.json {
        print::json(&findings)?;
    } else {
        print::table(findings.iter().flat_map(|Finding { name, health }| {
            let verdict = if health.usable { "ok" } else { "unusable" };
            let help =
                health.help.as_ref().map(|help| [String::new(), String::new(), format!("help: {help}")]);
            [[name.clone(), verdict.to_owned(), health.detail.clone()]].into_iter().chain(help)
        }))?;
    }
    Ok(u8::from(args.name.is_some() && findings.iter().any(|finding| !finding.health.usable)))
}

fn probe(client: &Client, entry: &BackendEntry, given: &Options) -> Result<Finding> {
    let backend = entry.build();
    let health = match client.describe(backend.as_ref()) {
        Ok(description) => {
            let mut submission = Submission::default();
            submission.options = given.clone();
            backend.probe(&client.options(&Job::default(), &submission, entry, &description.options)?)
        }
        Err(error) => Health::unusable(error.to_string(), "mend it, or take it off PATH"),
    };
    Ok(Finding { name: entry.name.clone(), health })
}
