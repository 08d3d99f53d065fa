use std::num::NonZeroU32;

use runyard_core::job::{Grid, parse_axis};
use runyard_core::{Invalid, Job};

use super::run;
use crate::cli::{Context, points, print};
use crate::{Code, Goal, Result, SweepOptions};

/// Run a job once for each point of a grid. Run it again to finish what is left
#[derive(clap::Args)]
#[command(
    override_usage = "runyard sweep [OPTIONS] --grid NAME=VALUES... PROGRAM [ARGS]...\n       runyard sweep [OPTIONS] -f FILE",
    after_help = "Examples:\n  runyard sweep --grid lr=0.1,0.01 --grid seed=1,2 \\\n    train.py --lr {lr} --seed {seed}\n  runyard status last --best val_loss:min",
    mut_arg("no_stdin", |arg| arg.hide(true)),
    mut_arg("detach", |arg| arg.help("Print the sweep's id and return, leaving it to run")),
    mut_arg("json", |arg| arg.help("Print the sweep's status as JSON: at once with --detach, else last"))
)]
#[group(skip)]
pub struct Args {
    /// A name and its values, such as lr=0.1,0.01. Each value takes the place of {NAME} in turn
    #[arg(long, value_name = "NAME=VALUES", value_parser = parse_axis)]
    grid: Vec<(String, Vec<String>)>,

    /// How many points may run at once [default: all on a cluster; on one machine, what its CPUs or GPUs allow]
    #[arg(long, value_name = "N")]
    max_parallel: Option<NonZeroU32>,

    /// After an edit, finish the sweep with the code that it began with
    #[arg(long, group = "code")]
    keep_code: bool,

    /// After an edit, finish the sweep with the code as it is now. Points that have succeeded keep their results
    #[arg(long, group = "code")]
    new_code: bool,

    /// Run every point again, as a new sweep with the code as it is now
    #[arg(long, group = "code")]
    rerun: bool,

    /// At the end, show only the best point, such as by val_loss:min
    #[arg(long, value_name = "METRIC:min|max", conflicts_with_all = ["detach", "dry_run"])]
    best: Option<Goal>,

    #[command(flatten)]
    run: run::Args,
}

pub fn run(args: &Args, context: &Context) -> Result<u8> {
    let mut flagged = Grid::new();
    for (name, values) in &args.grid {
        if flagged.insert(name.clone(), values.clone()).is_some() {
            let help = format!("give all its values at once, like {name}=1,2");
            return Err(Invalid::new(format!("--grid has `{name}` twice")).help(help).into());
        }
    }
    args.run.with_job(context, |mut job| {
        job.grid.extend(flagged.clone());
        start(args, &job, context).map_err(|error| match error {
            // The job file has no line to show for a flag's value.
            crate::Error::Invalid(mut invalid)
                if invalid.field.first().is_some_and(|key| key == "grid")
                    && invalid
                        .field
                        .get(1)
                        .map_or(!flagged.is_empty(), |name| flagged.contains_key(name)) =>
            {
                invalid.field.clear();
                invalid.into()
            }
            other => other,
        })
    })
}

fn start(args: &Args, job: &Job, context: &Context) -> Result<u8> {
    if let Some(status) = args.run.submit_elsewhere(job, context)? {
        return Ok(status);
    }
    let (client, submission) = args.run.destination(context)?;
    let flags = [(args.keep_code, Code::Keep), (args.new_code, Code::New), (args.rerun, Code::Rerun)];
    let code = flags.into_iter().find(|(is_given, _)| *is_given).map(|(_, code)| code).unwrap_or_default();
    let mut options = SweepOptions::default();
    (options.max_parallel, options.code) = (args.max_parallel, code);
    let following = &args.run.following;
    if !args.run.dry_run {
        return points::start_and_follow(following, args.best.as_ref(), context, || {
            client.sweep(job, &submission, &options)
        });
    }
    let dry_run = client.dry_run_sweep(job, &submission, &options)?;
    print::note(&format!(
        "{} would have {} point(s) on {}",
        dry_run.id,
        dry_run.points.len(),
        dry_run.backend
    ));
    if following.json { print::json(&dry_run) } else { print::out(dry_run.request.trim_end()) }?;
    Ok(0)
}
