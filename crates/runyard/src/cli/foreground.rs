//! What `run` and `resume` share: start a run, then show it until it ends, or leave it.

use std::io;
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use nix::sys::signal::Signal;
use runyard_core::cause::exit;
use runyard_host::processes::is_ignored;
use runyard_record::Filter;
use runyard_remote::caller;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use super::console::Style;
use super::hangup::Hangup;
use super::raw_stdio::{self, RawStdio, WriteCounter};
use super::reporter::Terminal;
use super::tasks::{LineFormat, Selection, TaskLines, WithProgress};
use super::{Context, print, summary};
use crate::{Result, Run, Status, Submission, Urgency};

/// After a cancel, how long a console that takes nothing may keep this process alive.
const STALLED_CONSOLE: Duration = Duration::from_secs(3);

/// After a cancel, how long a submission has to finish or to withdraw.
const STALLED_SUBMISSION: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub(super) struct FollowArgs {
    /// Print the run's id and return, leaving it to run
    #[arg(short, long)]
    pub detach: bool,

    /// Leave stdin alone, as in a `while read` loop. Otherwise a run's only worker gets it
    #[arg(long)]
    pub no_stdin: bool,

    /// Print the run's status as JSON: at once with --detach, else last
    #[arg(long)]
    pub json: bool,
}

impl FollowArgs {
    pub fn submission(&self) -> Submission {
        let mut submission = Submission::default();
        (submission.foreground, submission.stdin) = (!self.detach, !self.no_stdin);
        submission.terminals = raw_stdio::terminals();
        submission
    }

    /// Calls `start`, and then follows the run or detaches from it. `filter` picks the output that is new.
    pub fn start_and_follow(
        &self,
        context: &Context,
        filter: Filter,
        start: impl FnOnce() -> Result<Run>,
    ) -> Result<u8> {
        self.follow_as(
            context,
            |run| run.id().to_owned(),
            start,
            |run, stdio| {
                let (plan, mut reader) = (run.plan()?, run.record().reader(filter));
                let mut console = context.console(&plan, Style::FOREGROUND, stdio);
                let status = if plan.tasks.is_some() {
                    let mut screen = WithProgress::new(&mut console);
                    run.follow(
                        &mut reader,
                        &mut TaskLines::new(&mut screen, LineFormat::Named, Selection::default()),
                    )?
                } else {
                    run.follow(&mut reader, &mut console)?
                };
                console.finish()?;
                Ok(status)
            },
        )
    }

    /// `name` gives what is printed on detaching. `show` follows the run to its end, with stdout and stderr.
    pub fn follow_as(
        &self,
        context: &Context,
        name: impl FnOnce(&Run) -> String,
        start: impl FnOnce() -> Result<Run>,
        show: impl FnOnce(&mut Run, [RawStdio; 2]) -> Result<Status>,
    ) -> Result<u8> {
        let (stdio, activity) = RawStdio::standard()?;
        let to_canceller = cancel_on_signals(context.terminal.clone(), activity)?;
        let hangup = Hangup::watch(context)?;
        let mut run = start()?;
        caller::tell_of(run.id());
        if self.detach && !context.terminal.interrupted.load(Ordering::Relaxed) {
            if self.json { print::json(&run.last_status()) } else { print::out(&name(&run)) }?;
            let _ = to_canceller.send(None);
            return Ok(0);
        }

        let _ = to_canceller.send(Some(run.share()));
        hangup.follow(run.id(), run.is_local(), Some(run.record().stdin(run.last_status().resumes)));
        print::note(&format!("{} is on {}", run.id(), place(&run)));
        let status = show(&mut run, stdio)?;
        let code = summary::conclude(&status, context.terminal.as_ref());
        if self.json {
            // The run's status matters more than whether anyone still reads.
            let _ = print::json(&status);
        }
        // A shell script that shared the Ctrl-C stops only if this process dies of it. It sees 130 either way.
        let is_in_a_script = nix::unistd::getpgrp() != nix::unistd::getpid();
        if is_in_a_script && code == exit::CANCELLED && context.terminal.saw_ctrl_c.load(Ordering::Relaxed) {
            signal_hook::low_level::emulate_default_handler(SIGINT)?;
        }
        Ok(code)
    }
}

fn place(run: &Run) -> String {
    let status = run.last_status();
    match status.backend_id.filter(|id| !run.is_local() && *id != status.id) {
        Some(id) => format!("{}, as {id}", status.backend),
        None => status.backend,
    }
}

/// The signals that cancel what a command in the foreground has started.
///
/// A login node sends SIGTERM to what is left of a session that has ended, as it does when a laptop is closed.
pub(super) fn cancel_signals() -> impl Iterator<Item = i32> {
    [SIGINT, SIGQUIT].into_iter().chain((!caller::is_remote()).then_some(SIGTERM))
}

/// The signals that stop workers on this machine. Under `nohup`, SIGHUP does not.
pub(super) fn stop_signals() -> impl Iterator<Item = i32> {
    cancel_signals().chain((!is_ignored(Signal::SIGHUP)).then_some(SIGHUP))
}

/// `timeout` sends SIGTERM twice. Only a person insists.
pub(super) fn insists(repeated: i32) -> bool {
    [SIGINT, SIGQUIT].contains(&repeated)
}

/// Signals are handled on a thread of their own, since the main one may be stuck writing to the console.
fn cancel_on_signals(
    terminal: Arc<Terminal>,
    activity: WriteCounter,
) -> io::Result<mpsc::Sender<Option<Run>>> {
    let mut signals = SignalsInfo::<WithRawSiginfo>::new(cancel_signals())?;
    let (sender, submitted) = mpsc::channel::<Option<Run>>();
    std::thread::spawn(move || {
        let mut signals = signals.forever().map(|signal| {
            let is_typed = signal.si_signo == SIGINT && signal.si_code == nix::libc::SI_KERNEL;
            terminal.saw_ctrl_c.fetch_or(is_typed, Ordering::Relaxed);
            signal.si_signo
        });
        let first = signals.next();
        terminal.interrupted.store(true, Ordering::Relaxed);
        let mut run = match submitted.recv_timeout(STALLED_SUBMISSION) {
            Ok(Some(run)) => run,
            // The run has been left to itself, so the signal is for this process alone.
            Ok(None) => return drop(first.map(signal_hook::low_level::emulate_default_handler)),
            Err(mpsc::RecvTimeoutError::Disconnected) => return,
            Err(mpsc::RecvTimeoutError::Timeout) => {
                print::err(
                    "error: the backend does not answer\n  help: once it does, `runyard cancel last` ends what it may have started",
                );
                std::process::exit(exit::CANCELLED.into());
            }
        };
        let waiter = run.share();
        cancel(&mut run, if first == Some(SIGQUIT) { Urgency::Immediate } else { Urgency::Graceful });
        std::thread::spawn(move || leave_when_stalled(waiter, &activity));
        for _ in signals.filter(|signal| insists(*signal)) {
            cancel(&mut run, Urgency::Immediate);
        }
    });
    Ok(sender)
}

fn cancel(run: &mut Run, urgency: Urgency) {
    if let Err(error) = run.cancel(urgency) {
        print::err(&format!("error: cannot cancel {}: {error}", run.id()));
        std::process::exit(exit::BROKEN.into());
    }
    let message = match urgency {
        Urgency::Graceful => format!("cancelling {}; press Ctrl-C again to kill its workers now", run.id()),
        Urgency::Immediate => format!("killing {}", run.id()),
    };
    // stderr may be stuck too.
    std::thread::spawn(move || print::note(&message));
}

fn leave_when_stalled(mut run: Run, activity: &WriteCounter) {
    while !activity.stalls_for(STALLED_CONSOLE) {}
    let code = run.wait().ok().and_then(|status| status.exit_code);
    std::process::exit(code.unwrap_or(exit::CANCELLED).into());
}
