use runyard_core::Invalid;
use runyard_core::event::EventKind;

use super::Subject;
use crate::cli::remote::{self, StdinUse};
use crate::cli::{Context, points, print, summary, tasks};
use crate::{Goal, Result, SweepStatus};

/// Show how a run or a sweep stands
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  runyard status last --json\n  runyard status last --best val_loss:min")]
pub struct Args {
    #[command(flatten)]
    subject: Subject,

    /// Print a sweep's points as CSV
    #[arg(long, conflicts_with_all = ["json", "best"])]
    csv: bool,

    /// Show only a sweep's best point, such as by val_loss:min
    #[arg(long, value_name = "METRIC:min|max")]
    best: Option<Goal>,
}

pub fn run(args: &Args, context: &Context) -> Result<u8> {
    if let Some(status) = remote::relay(context, Some(&args.subject.name), StdinUse::None)? {
        return Ok(status);
    }
    if let Some(mut sweep) = args.subject.find_sweep(context)? {
        return show_sweep(args, &sweep.reconcile()?).map(|()| 0);
    }
    let mut run = args.subject.find(context)?;
    let mut status = run.reconcile()?;
    status.warnings.extend(run.record().gaps().into_iter().flatten().map(|gap| gap.to_string()));
    if args.csv || args.best.is_some() {
        let help = status.sweep.map_or("leave it out".to_owned(), |sweep| format!("its sweep is {sweep}"));
        let message = format!("--csv and --best are for a sweep, and {} is one run", status.id);
        return Err(Invalid::new(message).help(help).into());
    }
    if args.subject.json {
        print::json(&status)?;
        return Ok(0);
    }
    let state = [
        ("id", Some(status.id.clone())),
        ("name", Some(status.name.clone())),
        ("sweep", status.sweep.clone()),
        ("state", Some(status.state.to_string())),
        ("reason", status.reason.clone()),
        ("exit status", status.exit_code.map(|code| code.to_string())),
        ("cause", status.cause.as_ref().map(ToString::to_string)),
        ("tasks", status.tasks.as_ref().map(|task_counts| task_counts.counts.to_string())),
    ];
    let training = summary::training(&status).into_iter().map(|(name, text)| (name, Some(text)));
    let details = [
        ("restarts", Some(status.restarts.to_string())),
        ("backend", Some(status.backend.clone())),
        ("backend id", status.backend_id.clone()),
        ("submitted", Some(print::local_time(status.submitted))),
        ("time", status.elapsed().map(print::duration)),
        ("command", status.command.clone()),
        ("commit", status.commit.clone()),
        ("record", Some(status.dir.display().to_string())),
        ("output", Some(status.output_dir.display().to_string())),
        ("working folder", status.work_dir.as_ref().map(|folder| folder.display().to_string())),
    ];
    let warnings = status.warnings.iter().map(|warning| ("warning", Some(warning.clone())));
    print::table(
        state
            .into_iter()
            .chain(training)
            .chain(details)
            .chain(warnings)
            .filter_map(|(name, value)| Some([name.to_owned(), value?])),
    )?;
    if status.stalled {
        run.fetch_logs()?;
        let stacks = run.events()?.into_iter().rev().find_map(|event| match event.kind {
            EventKind::Stalled { groups, .. } => Some(summary::stacks(&groups)),
            _ => None,
        });
        print::out(&format!("\n{}", stacks.unwrap_or_default().join("\n")))?;
    }
    if let Some(task_counts) = &status.tasks {
        print::out("")?;
        tasks::print_stages(task_counts)?;
        let failures = tasks::failures(task_counts, false);
        if !failures.is_empty() {
            print::out(&format!("\n{}", failures.join("\n")))?;
        }
    }
    Ok(0)
}

fn show_sweep(args: &Args, status: &SweepStatus) -> Result<()> {
    match &args.best {
        Some(goal) => points::best(status, goal, args.subject.json)?,
        None if args.subject.json => print::json(status)?,
        None if args.csv => points::csv(status)?,
        None => {
            points::table(status)?;
            print::note(&points::headline(status));
        }
    }
    Ok(())
}
