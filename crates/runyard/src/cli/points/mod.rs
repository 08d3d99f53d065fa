//! What the commands share when their subject is a sweep.

mod table;

use std::io;
use std::sync::atomic::Ordering;

use runyard_core::cause::exit;

pub(super) use self::table::{csv, table};
use super::foreground::{FollowArgs, cancel_signals};
use super::hangup::Hangup;
use super::{Context, print, summary};
use crate::{Error, Goal, PointStatus, Result, Sweep, SweepStatus, Urgency};

/// Calls `start`, and then follows the sweep or detaches from it.
pub(super) fn start_and_follow(
    following: &FollowArgs,
    goal: Option<&Goal>,
    context: &Context,
    start: impl FnOnce() -> Result<Sweep>,
) -> Result<u8> {
    interrupt_on_signals(context)?;
    let hangup = Hangup::watch(context)?;
    let mut sweep = start()?;
    runyard_remote::caller::tell_of(sweep.id());
    if following.detach && !context.terminal.interrupted.load(Ordering::Relaxed) {
        if following.json { print::json(&sweep.last_status()?) } else { print::out(sweep.id()) }?;
        return Ok(0);
    }
    hangup.follow(sweep.id(), sweep.is_local(), None);
    let status = match sweep.wait(tell) {
        Err(Error::Interrupted) => return give_up(sweep, context),
        status => status?,
    };
    let code = conclude(&status);
    match goal.map(|goal| best(&status, goal, following.json)) {
        Some(Ok(())) => return Ok(code),
        // The runs have been made, so this is no bad input, and their table is still of use.
        Some(Err(Error::Invalid(invalid))) => print::err(&format!("error: {invalid}")),
        Some(Err(error)) => return Err(error),
        None => {}
    }
    // The sweep's status matters more than whether anyone still reads.
    let _ = if following.json { print::json(&status) } else { table(&status) };
    Ok(code.max(goal.is_some().into()))
}

fn interrupt_on_signals(context: &Context) -> io::Result<()> {
    let mut signals = signal_hook::iterator::Signals::new(cancel_signals())?;
    let terminal = context.terminal.clone();
    std::thread::spawn(move || {
        signals.forever().for_each(|_| terminal.interrupted.store(true, Ordering::Relaxed));
    });
    Ok(())
}

/// Cancels the points that this command started, and kills them if it is interrupted again.
fn give_up(mut sweep: Sweep, context: &Context) -> Result<u8> {
    sweep.keep_only_started();
    let mut urgency = Urgency::Graceful;
    loop {
        context.terminal.interrupted.store(false, Ordering::Relaxed);
        match (sweep.cancel(urgency)?, urgency) {
            (0, _) => {}
            (count, Urgency::Graceful) => print::note(&format!(
                "cancelling the {count} point(s) that this command started; press Ctrl-C again to kill their workers now"
            )),
            (count, Urgency::Immediate) => print::note(&format!("killing {count} point(s)")),
        }
        match sweep.wait(|_| {}) {
            Err(Error::Interrupted) => urgency = Urgency::Immediate,
            ended => return ended.map(|_| exit::CANCELLED),
        }
    }
}

/// Says that a point has ended.
pub(super) fn tell(point: &PointStatus) {
    let Some(run) = &point.run else { return };
    let cause = run.cause.as_ref().map(|cause| format!(": {}", cause.message)).unwrap_or_default();
    print::note(&print::plain(&format!("[{}] {}{cause}", values(point), summary::headline(run))));
}

fn values(point: &PointStatus) -> String {
    Vec::from_iter(point.values.iter().map(|(name, value)| format!("{name}={value}"))).join(" ")
}

/// Such as `train-sweep-3f9a1c07: 3 succeeded, 1 failed`.
pub(super) fn headline(status: &SweepStatus) -> String {
    let states: Vec<String> = status.points.iter().map(PointStatus::state).collect();
    let counts = ["succeeded", "failed", "lost", "cancelled", "running", "pending", "unsubmitted"]
        .map(|state| (states.iter().filter(|own| *own == state).count(), state));
    let counts =
        counts.iter().filter(|(count, _)| *count > 0).map(|(count, state)| format!("{count} {state}"));
    let mixed = if status.mixes_code() { "; its points ran different versions of the code" } else { "" };
    format!("{}: {}{mixed}", status.id, Vec::from_iter(counts).join(", "))
}

/// Prints the end of a sweep on stderr, and returns the status to exit with.
pub(super) fn conclude(status: &SweepStatus) -> u8 {
    let mut lines = vec![headline(status)];
    if let Some(run) = status.points.iter().flat_map(|point| &point.run).find(|run| run.cause.is_some()) {
        lines.push(format!("  more: runyard why {}", run.id));
    }
    match status.exit_code {
        None => lines.push("  help: repeat the `runyard sweep` command to submit the rest".to_owned()),
        Some(0) => {}
        Some(_) => lines
            .push(format!("  help: `runyard resume {}` starts those that did not succeed again", status.id)),
    }
    print::note(&lines.join("\n"));
    status.exit_code.unwrap_or(1)
}

pub(super) fn best(status: &SweepStatus, goal: &Goal, json: bool) -> Result<()> {
    let point = status.best(goal)?;
    if status.exit_code != Some(0) {
        print::note(&format!("only points that have succeeded count; {}", headline(status)));
    } else if status.mixes_code() {
        print::note(&headline(status));
    }
    let Some(run) = point.run.as_ref().filter(|_| !json) else { return Ok(print::json(point)?) };
    let score = point.metrics.get(&goal.metric).map(table::in_full).unwrap_or_default();
    let written =
        run.work_dir.as_ref().map(|folder| ["working folder".to_owned(), folder.display().to_string()]);
    let code = status.mixes_code().then(|| ["code".to_owned(), point.versions()]);
    let rows = [
        ["run".to_owned(), run.id.clone()],
        ["values".to_owned(), values(point)],
        [goal.metric.clone(), score],
        ["output".to_owned(), run.output_dir.display().to_string()],
    ];
    Ok(print::table(rows.into_iter().chain(written).chain(code))?)
}
