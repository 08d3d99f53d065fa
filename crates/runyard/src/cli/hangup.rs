//! What a closed terminal does to a command in the foreground: a local run is cancelled, and any other goes on.

use std::io;
use std::sync::atomic::Ordering;
use std::sync::mpsc;
use std::time::Duration;

use nix::sys::signal::Signal;
use runyard_backend::Stdin;
use runyard_host::processes::is_ignored;
use runyard_record::StdinRelay;
use signal_hook::consts::{SIGHUP, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level::raise;

use super::{Context, print};

/// As a shell reports SIGHUP.
const HUNG_UP: i32 = 129;
const STUCK_STDERR: Duration = Duration::from_secs(1);

struct Followed {
    id: String,
    is_local: bool,
    stdin: Option<StdinRelay>,
}

/// While it lives, a hang-up waits for the submission, which it would otherwise leave half made.
pub(super) struct Hangup(mpsc::Sender<Followed>);

impl Hangup {
    /// Under `nohup` it does nothing.
    pub fn watch(context: &Context) -> io::Result<Self> {
        let (sender, submitted) = mpsc::channel();
        if is_ignored(Signal::SIGHUP) {
            return Ok(Self(sender));
        }
        let (mut signals, terminal) = (Signals::new([SIGHUP])?, context.terminal.clone());
        std::thread::spawn(move || {
            signals.forever().next();
            Stdin.hang_up();
            match submitted.recv() {
                // A cancel that was asked for is seen through.
                _ if terminal.interrupted.load(Ordering::Relaxed) => return,
                Ok(Followed { is_local: true, .. }) => return drop(raise(SIGTERM)),
                Ok(Followed { id, stdin, .. }) => {
                    let (told, telling) = mpsc::channel();
                    std::thread::spawn(move || {
                        print::note(&format!(
                            "the terminal has closed, and {id} goes on; see `runyard status {id}`"
                        ));
                        told.send(())
                    });
                    let _ = telling.recv_timeout(STUCK_STDERR);
                    stdin.iter().for_each(StdinRelay::wait_until_filled);
                }
                Err(_) => {}
            }
            std::process::exit(HUNG_UP);
        });
        Ok(Self(sender))
    }

    /// Says which run or sweep this command now follows, and by what its stdin may be on its way there.
    pub fn follow(self, id: &str, is_local: bool, stdin: Option<StdinRelay>) {
        let _ = self.0.send(Followed { id: id.to_owned(), is_local, stdin });
    }
}
