use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;

use ratatui::crossterm::terminal;
use runyard_client::sessions::{Frame, Session, Target, Terminal};
use signal_hook::consts::{SIGHUP, SIGTERM, SIGWINCH};
use signal_hook::iterator::Signals;

use crate::cli::remote::{self, StdinUse};
use crate::cli::session::WorkerArgs;
use crate::cli::{Context, print};
use crate::{Error, Result};

/// Run a shell or a command in a live worker's folder, variables and container
#[derive(clap::Args)]
#[command(after_help = "Example:\n  runyard exec last --rank 0 -- ls -l")]
pub struct Args {
    #[command(flatten)]
    worker: WorkerArgs,

    /// The program and its arguments [default: a shell]
    #[arg(value_name = "COMMAND", trailing_var_arg = true)]
    words: Vec<String>,
}

pub fn run(args: &Args, context: &Context) -> Result<u8> {
    if let Some(status) = remote::relay(context, Some(&args.worker.name), StdinUse::Keys)? {
        return Ok(status);
    }
    let has_terminal = io::stdin().is_terminal() && io::stdout().is_terminal() && io::stderr().is_terminal();
    let terminal = has_terminal.then(|| {
        let (columns, rows) = terminal::size().unwrap_or((80, 24));
        Terminal { kind: std::env::var("TERM").unwrap_or_else(|_| "xterm".into()), rows, columns }
    });
    let target = Target::Command { words: args.words.clone(), terminal };
    args.worker.with_session(context, &target, |run, _, mut session| {
        let _raw = has_terminal.then(|| RawTerminal::new(&session)).transpose()?;
        let input = session.input.clone();
        std::thread::spawn(move || {
            if let Err(error) = input.send_all(io::stdin()) {
                let _ = terminal::disable_raw_mode();
                print::err(&format!("error: cannot read stdin: {error}"));
                std::process::exit(runyard_core::cause::exit::BROKEN.into());
            }
        });
        // Not through `Stdout`, which waits for the end of a line.
        let mut stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        while let Some(frame) = session.receive() {
            match frame {
                Frame::Data(data) => stdout.write_all(&data)?,
                Frame::Stderr(data) => io::stderr().write_all(&data)?,
                Frame::Exited(status) => return Ok(status),
                _ => {}
            }
        }
        let message = format!("the connection to {} has ended before the command", session.node);
        Err(Error::backend_with_help(
            message,
            format!("the run may have ended; see `runyard status {}`", run.id()),
        ))
    })
}

/// Passes every key, and each new size, to the command's terminal.
struct RawTerminal;

impl RawTerminal {
    fn new(session: &Session) -> io::Result<Self> {
        let (mut signals, input) = (Signals::new([SIGWINCH, SIGTERM, SIGHUP])?, session.input.clone());
        std::thread::spawn(move || {
            for signal in &mut signals {
                if signal != SIGWINCH {
                    drop(Self);
                    let _ = signal_hook::low_level::emulate_default_handler(signal);
                } else if let Ok((columns, rows)) = terminal::size() {
                    input.send(Frame::Resize { rows, columns });
                }
            }
        });
        terminal::enable_raw_mode().map(|()| Self)
    }
}

impl Drop for RawTerminal {
    fn drop(&mut self) {
        let _ = terminal::disable_raw_mode();
    }
}
