use std::net::Ipv4Addr;

use runyard_core::Job;
use runyard_core::job::{Env, Procs, Shape};
use runyard_core::plan::DEFAULT_ROLE;
use runyard_core::runtime::{Listed, Origin, Position, Runtime};
use serde::Serialize;

use crate::cli::remote;
use crate::cli::{Context, print};
use crate::{Client, Result};

/// List the runtimes, or show what one gives a worker
#[derive(clap::Args)]
#[command(after_help = "Example:\n  runyard runtimes jax -j 4x8")]
pub struct Args {
    /// The runtime to show
    name: Option<String>,

    /// The shape of the job whose last worker is shown
    #[arg(short = 'j', value_name = "NODESxPROCS", default_value = "2x2", requires = "name")]
    shape: Shape,

    /// The site to use [default: RUNYARD_CLUSTER, else the detected one]
    #[arg(long, value_name = "NAME")]
    cluster: Option<String>,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// What a runtime gives one worker.
#[derive(Serialize)]
struct Given {
    #[serde(flatten)]
    listed: Listed,
    /// It and all that it depends on, as they are initialised.
    order: Vec<String>,
    rank: u32,
    env: Env,
    defaults: Env,
    /// Variables that only the node can fill in, and what each holds.
    at_start: Env,
    hidden: Vec<String>,
    image: Option<String>,
    setup: Vec<String>,
}

pub fn run(args: &Args, context: &Context) -> Result<u8> {
    if let Some(status) = remote::relay_with_site(context, args.cluster.as_deref())? {
        return Ok(status);
    }
    let client = context.client_at(args.cluster.as_deref())?;
    let Some(name) = &args.name else { return list(&client, args.json).map(|()| 0) };
    let given = given(&client, name, args.shape)?;
    if args.json { print::json(&given) } else { show(&given, args.shape) }?;
    Ok(0)
}

fn list(client: &Client, json: bool) -> Result<()> {
    let registry = client.runtimes();
    let runtimes = registry.initialise(registry.list().map(|listed| listed.name.as_str()));
    runtimes.map_err(|invalid| client.locate_runtime(invalid, &Job::default()))?;
    if json {
        return Ok(print::json(&Vec::from_iter(registry.list()))?);
    }
    let row = |listed: &Listed| {
        let summary = listed.summary.unwrap_or_default().to_owned();
        [listed.name.clone(), listed.depends.join(", "), origin(listed).to_owned(), summary]
    };
    let header = ["RUNTIME", "DEPENDS ON", "FROM", "GIVES"].map(String::from);
    Ok(print::table([header].into_iter().chain(registry.list().map(row)))?)
}

fn origin(listed: &Listed) -> &'static str {
    match listed.origin {
        Origin::BuiltIn => "built in",
        Origin::Registered => "this program",
        _ => "the team file",
    }
}

fn given(client: &Client, name: &str, shape: Shape) -> Result<Given> {
    let (registry, locate) = (client.runtimes(), |invalid| client.locate_runtime(invalid, &Job::default()));
    let runtimes = registry.initialise([name]).map_err(locate)?;
    let runtime = runtimes.resolve(name).map_err(locate)?;
    let order: Vec<String> = runtimes.names().map(str::to_owned).collect();
    let listed = registry.list().find(|listed| Some(&listed.name) == order.last());
    let worker = last_worker(&runtime, shape);

    let met = runtime.bootstrap.iter().flat_map(|bootstrap| bootstrap.variables()).copied();
    let files = runtime.scratch_files.iter().map(|name| (name.as_str(), "a file of the worker's own"));
    let at_start: Env = met.chain(files).map(|(name, what)| (name.to_owned(), what.to_owned())).collect();
    let mut env = runtime.variables(&worker, &Env::new());
    env.extend(worker.fill(runtime.constants()));
    env.retain(|name, _| !at_start.contains_key(name));
    Ok(Given {
        listed: listed.expect("what was asked for is initialised last").clone(),
        order,
        rank: worker.rank,
        env,
        defaults: runtime.defaults_for(worker.procs),
        at_start,
        hidden: runtime.hidden,
        image: runtime.image,
        setup: runtime.setup,
    })
}

fn last_worker(runtime: &Runtime, shape: Shape) -> Position<'static> {
    let (nodes, procs) = (shape.nodes.get(), if let Procs::Count(procs) = shape.procs { procs } else { 1 });
    let workers = if runtime.starts_processes { 1 } else { procs };
    // An address that is set aside for examples.
    let example = Ipv4Addr::new(192, 0, 2, 1);
    Position {
        run_id: "RUN",
        output_dir: "OUTPUT_DIR",
        role: DEFAULT_ROLE,
        rank: nodes * workers - 1,
        world_size: nodes * workers,
        local_rank: workers - 1,
        procs,
        node_rank: nodes - 1,
        nodes,
        master: (example, 20_000).into(),
        first: example.into(),
        restarts: 0,
        max_restarts: 0,
    }
}

fn show(given: &Given, shape: Shape) -> std::io::Result<()> {
    let pairs = |env: &Env, between: &str| {
        Vec::from_iter(env.iter().map(|(name, value)| format!("{name}{between}{value}")))
    };
    let sections = [
        ("Made of".to_owned(), if given.order.len() > 1 { vec![given.order.join(", ")] } else { Vec::new() }),
        ("Image".to_owned(), Vec::from_iter(given.image.clone())),
        ("Setup lines".to_owned(), given.setup.clone()),
        (
            format!("Rank {} of a {}x{} job gets", given.rank, shape.nodes, shape.procs),
            pairs(&given.env, "="),
        ),
        ("At the start of each attempt".to_owned(), pairs(&given.at_start, ": ")),
        ("Unless they are set".to_owned(), pairs(&given.defaults, "=")),
        ("Not inherited".to_owned(), given.hidden.clone()),
    ];
    let summary = given.listed.summary.map(|summary| format!(": {summary}")).unwrap_or_default();
    print::out(&format!("{} ({}){summary}", print::plain(&given.listed.name), origin(&given.listed)))?;
    for (title, lines) in sections.iter().filter(|(_, lines)| !lines.is_empty()) {
        print::out(&format!("\n{title}:"))?;
        lines.iter().try_for_each(|line| print::out(&format!("  {}", print::plain(line))))?;
    }
    Ok(())
}
