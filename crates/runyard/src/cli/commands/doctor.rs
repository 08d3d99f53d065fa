use crate::cli::foreground::FollowArgs;
use crate::cli::remote::{self, Attention};
use runyard_backend::Health;
use runyard_backends::BackendEntry;
use runyard_core::job::Options;
use runyard_core::{Invalid, Job};
use runyard_record::Filter;
use runyard_remote::KnownRun;
use serde::Serialize;
use serde_json::json;

use super::key_value;
use crate::cli::{Context, print};
use crate::{Client, Result, Submission};

/// Say which backends can be used here, and what to do about the others
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  runyard doctor kubernetes -o namespace=ml\n  runyard doctor slurm --run",
    group = clap::ArgGroup::new("one_backend").args(["name", "run"]).multiple(true)
)]
pub struct Args {
    /// Check this backend alone, and exit with 1 if it cannot be used
    name: Option<String>,

    /// An option to check that backend with
    #[arg(short = 'o', long = "option", value_name = "KEY=VALUE", value_parser = key_value, requires = "one_backend")]
    options: Vec<(String, String)>,

    /// Print JSON
    #[arg(long)]
    json: bool,

    /// Also submit a small job that tries folders, the network, GPUs, an all-reduce, signals and requeueing
    #[arg(long, conflicts_with = "json")]
    run: bool,

    /// That job's nodes
    #[arg(long, value_name = "N", default_value_t = 2, requires = "run")]
    nodes: u32,

    /// That job's GPUs per node
    #[arg(long, value_name = "N", default_value_t = 0, requires = "run")]
    gpus: u32,

    /// That job's container image, which needs Python
    #[arg(long, requires = "run")]
    image: Option<String>,
}

#[derive(Serialize)]
struct Finding {
    name: String,
    #[serde(flatten)]
    health: Health,
}

pub fn run(args: &Args, context: &Context) -> Result<u8> {
    if let Some((remote, call)) = remote::submit::destination(context, None, None, args.name.as_deref())? {
        let run = args.run.then(|| KnownRun::on(remote.host.name()));
        return remote.attend(call, Attention { run, ..Attention::default() });
    }
    let (client, given) = (context.client()?, super::options(&args.options));
    let entries = match &args.name {
        Some(name) => vec![client.registry().find(Some(name))?],
        None if args.run => vec![client.backend_named(None)?],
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
    let is_usable = findings.iter().all(|finding| finding.health.usable);
    if args.run && is_usable {
        return try_a_job(args, &client, &entries[0], context);
    }
    Ok(u8::from(!is_usable && (args.run || args.name.is_some())))
}

fn try_a_job(args: &Args, client: &Client, entry: &BackendEntry, context: &Context) -> Result<u8> {
    print::note(concat!("this is version ", env!("CARGO_PKG_VERSION")));
    let following = FollowArgs { detach: false, no_stdin: true, json: false };
    let mut submission = following.submission();
    (submission.backend, submission.options) = (Some(entry.name.clone()), super::options(&args.options));
    let Args { nodes, gpus, image, .. } = args;
    let shares_folder = entry.build().describe()?.capabilities.shared_folder
        || submission.options.contains_key("output_claim");
    let job = json!({
        "name": "doctor", "command": ["-m", "runyard._doctor", gpus.to_string(), shares_folder.to_string()],
        "nodes": nodes, "resources": {"gpus": (*gpus > 0).then_some(gpus)}, "image": image,
        "exclude": ["*"], "output_dir": "none", "time": "10m", "signal": "USR1", "preload": "off",
    });
    let job = serde_json::from_value(job).map_err(|error| Invalid::new(error.to_string()))?;
    following.start_and_follow(context, Filter::default(), || client.submit(&job, &submission))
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
