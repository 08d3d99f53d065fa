//! `torchx log`.

use fancy_regex::Regex;
use runyard_compat::torchx::AppHandle;
use runyard_core::streams::Stream;
use runyard_record::Filter;

use super::replicas;
use crate::Result;
use crate::cli::Context;
use crate::cli::console::Style;
use crate::cli::raw_stdio::RawStdio;
use crate::cli::routes::{OutputRoute, Router, Test};

#[derive(clap::Args)]
pub struct Args {
    /// SCHEDULER://SESSION/ID[/ROLE[/REPLICA,...]]
    identifier: AppHandle,

    /// Only lines in which this is found
    #[arg(long)]
    regex: Option<Regex>,

    /// Go on until the application ends
    #[arg(short, long)]
    tail: bool,

    #[arg(long, default_value = "combined")]
    streams: StreamChoice,

    /// Leave out the role and the replica before each line
    #[arg(long)]
    raw: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum StreamChoice {
    Stdout,
    Stderr,
    Combined,
}

pub fn run(args: &Args, context: &Context) -> Result<()> {
    let mut run = context.client()?.find(&args.identifier.run)?;
    run.fetch_logs()?;
    let plan = run.plan()?;
    let replicas = replicas::select(&args.identifier, &plan)?;
    let [stdout, _] = RawStdio::standard()?.0;
    let console = context.console(&plan, Style::default(), stdout.twice()?).without_news();
    let mut router = Router::new(console, |origin, place| {
        let is_wanted = !matches!(
            (args.streams, origin.stream),
            (StreamChoice::Stdout, Stream::Stderr) | (StreamChoice::Stderr, Stream::Stdout)
        );
        let Some(replica) = replicas.iter().find(|replica| is_wanted && replica.ranks.contains(&origin.rank))
        else {
            return OutputRoute::default();
        };
        let prefix = replica.prefix(place.local_rank);
        let prefix = if args.raw { prefix.rsplit(' ').next().unwrap_or_default().to_owned() } else { prefix };
        let shown_if = args.regex.as_ref().map(|regex| -> Test<'_> {
            Box::new(|line| {
                regex.is_match(String::from_utf8_lossy(line).trim_end_matches('\n')).unwrap_or(false)
            })
        });
        OutputRoute { is_shown: true, prefix: Some(prefix), shown_if, ..OutputRoute::default() }
    });
    let mut reader = run.record().reader(Filter::default());
    if args.tail || run.last_status().state.has_ended() {
        run.follow(&mut reader, &mut router)?;
    } else {
        reader.read(&mut router)?;
    }
    Ok(router.finish()?)
}
