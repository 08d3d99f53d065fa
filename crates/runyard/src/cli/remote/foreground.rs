//! Gives a command on another machine this process's terminal, streams and signals.

use std::io::{self, IsTerminal, Read, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use nix::sys::signal::Signal;
use ratatui::crossterm::terminal;
use runyard_core::cause::exit;
use runyard_record::StdinSource;
use runyard_remote::{Call, Control, Known, KnownRun, Listener, Output, Stdin, Terminal};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGWINCH};
use signal_hook::iterator::Signals;

use super::Remote;
use crate::Result;
use crate::cli::foreground::stop_signals;
use crate::cli::print;
use crate::cli::raw_stdio::RawStdio;

#[derive(Default, Clone, Copy, PartialEq)]
pub(in crate::cli) enum StdinUse {
    #[default]
    None,
    /// The command starts a run that cannot get it.
    Withheld,
    /// A worker may get it, line by line.
    Worker,
    /// The command takes each key, if it has a terminal.
    Keys,
}

#[derive(Default)]
pub(in crate::cli) struct Attention {
    pub stdin: StdinUse,
    /// What to remember of the run that it submits, but for its id and time.
    pub run: Option<KnownRun>,
    /// Its stdout is of no use here.
    pub is_quiet: bool,
}

struct Screen {
    stdio: [RawStdio; 2],
    run: Option<(Known, KnownRun)>,
    is_quiet: bool,
}

impl Listener for Screen {
    fn output(&mut self, stream: Output, bytes: &[u8]) -> io::Result<()> {
        if self.is_quiet && stream == Output::Stdout {
            Ok(())
        } else {
            self.stdio[stream as usize].write_all(bytes)
        }
    }

    fn submitted(&mut self, id: &str) {
        let Some((known, run)) = &self.run else { return };
        if let Err(error) =
            known.add(&KnownRun { id: id.to_owned(), submitted: jiff::Timestamp::now(), ..run.clone() })
        {
            print::note(&format!("warning: later commands will need `--on {}`: {error}", run.host));
        }
    }
}

/// A raw terminal's input. While the connection is down, Ctrl-C is for this process.
struct Keys(Arc<OnceLock<Control>>);

impl Read for Keys {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = runyard_backend::Stdin.read(buffer)?;
        if buffer[..count].contains(&b'\x03') && self.0.get().is_some_and(|control| !control.is_connected()) {
            signal_hook::low_level::raise(SIGINT)?;
        }
        Ok(count)
    }
}

impl Remote<'_> {
    /// Returns the command's exit status.
    pub fn attend(&self, mut call: Call, Attention { stdin, run, is_quiet }: Attention) -> Result<u8> {
        let (stdio, _) = RawStdio::standard()?;
        let reads = matches!(stdin, StdinUse::Worker | StdinUse::Keys);
        let streams =
            [reads && io::stdin().is_terminal(), !is_quiet && stdio[0].is_terminal(), stdio[1].is_terminal()];
        let is_interactive = stdin == StdinUse::Keys && streams == [true; 3];
        let (columns, rows) =
            streams.contains(&true).then(terminal::size).and_then(Result::ok).unwrap_or((80, 24));
        call.terminal =
            streams.contains(&true).then_some(Terminal { rows, columns, streams, is_interactive });
        call.joins_output = !is_quiet && stdio[0].is_same_file(&stdio[1]);
        let own = runyard_backend::Stdin;
        call.stdin = match stdin {
            _ if reads && (streams[0] || own.may_have_data() || stdin == StdinUse::Keys) => {
                Stdin::Stream(own.open())
            }
            StdinUse::Withheld if own.may_have_data() => Stdin::Withheld,
            _ => Stdin::Empty,
        };
        let steering = Arc::new(OnceLock::new());
        if is_interactive {
            call.stdin = Stdin::Stream(Box::new(Keys(steering.clone())));
        }
        let known = run.as_ref().map(|_| self.context.known()).transpose()?;
        // A password is asked for before the terminal is raw, and a mistyped host is not remembered.
        if is_interactive || known.is_some() {
            self.host.log_in(0)?;
        }
        known.iter().try_for_each(|known| known.add_host(self.host.name()))?;

        let signals = Signals::new(stop_signals().chain([SIGWINCH]))?;
        let drafts = call.download.clone();
        let running = call.start(&self.host, self.context.terminal.clone());
        let (control, was_interrupted) = (running.control.clone(), Arc::new(AtomicBool::new(false)));
        let _ = steering.set(control.clone());
        let (host, interrupted, is_submitting) =
            (self.host.name().to_owned(), was_interrupted.clone(), run.is_some());
        std::thread::spawn(move || {
            let signal = pass_signals(signals, &control, &host, is_submitting, &interrupted);
            control.leave();
            let _ = (terminal::disable_raw_mode(), drafts.map(std::fs::remove_dir_all));
            signal_hook::low_level::emulate_default_handler(signal)
        });
        is_interactive.then(terminal::enable_raw_mode).transpose()?;
        let ended = running.wait(&mut Screen { stdio, run: known.zip(run), is_quiet });
        let _ = terminal::disable_raw_mode();
        // A shell script that shared the Ctrl-C stops only if this process dies of it.
        let is_in_a_script = nix::unistd::getpgrp() != nix::unistd::getpid();
        if is_in_a_script && matches!(ended, Ok(exit::CANCELLED)) && was_interrupted.load(Ordering::Relaxed) {
            signal_hook::low_level::emulate_default_handler(SIGINT)?;
        }
        if matches!(ended, Err(crate::Error::Interrupted)) {
            // The other thread is ending this process.
            std::thread::sleep(std::time::Duration::from_secs(5));
        }
        ended
    }
}

/// Returns the signal of which this process is to die without waiting for the command.
fn pass_signals(
    mut signals: Signals,
    control: &Control,
    host: &str,
    is_submitting: bool,
    was_interrupted: &AtomicBool,
) -> i32 {
    let mut has_cancelled = false;
    for signal in &mut signals {
        if signal == SIGWINCH {
            terminal::size().into_iter().for_each(|(columns, rows)| control.resize(rows, columns));
            continue;
        }
        was_interrupted.fetch_or(signal == SIGINT, Ordering::Relaxed);
        if signal == SIGHUP || !is_submitting || !control.may_have_started() {
            runyard_backend::Stdin.hang_up();
            control.signal(Signal::SIGHUP);
            return signal;
        }
        let is_repeated = std::mem::replace(&mut has_cancelled, true);
        // `timeout` sends SIGTERM twice. Only a person insists.
        if is_repeated && signal == SIGTERM {
            continue;
        }
        if !control.is_connected() {
            if is_repeated {
                print::note(&format!(
                    "nothing is cancelled on {host}; use `runyard cancel` when it can be reached"
                ));
                return signal;
            }
            print::note(&format!(
                "cancelling as soon as {host} can be reached; press Ctrl-C again to leave the run going"
            ));
        }
        control.signal(if signal == SIGTERM {
            Signal::SIGINT
        } else {
            Signal::try_from(signal).unwrap_or(Signal::SIGINT)
        });
    }
    SIGTERM
}
