//! The live view of `runyard top`: the terminal, its keys, and its signals.

mod feeds;
pub(super) mod rows;
mod view;

use std::io::{self, Stdout};
use std::mem::ManuallyDrop;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;

use ratatui::backend::CrosstermBackend;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use ratatui::crossterm::{cursor, execute, terminal};
use signal_hook::consts::{SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGSTOP, SIGTERM, SIGTSTP};
use signal_hook::iterator::Signals;

use self::feeds::{Feeds, ViewMessage};
use self::view::View;
use crate::Client;

/// Running times move on even when nothing is heard.
const REDRAW: Duration = Duration::from_secs(1);

/// The terminal, until it is dropped. ratatui's own `drop` panics on one that has hung up.
struct Screen(ManuallyDrop<ratatui::Terminal<CrosstermBackend<Stdout>>>);

impl Screen {
    fn take() -> io::Result<Self> {
        let screen = Self(ManuallyDrop::new(ratatui::Terminal::new(CrosstermBackend::new(io::stdout()))?));
        terminal::enable_raw_mode()?;
        execute!(io::stdout(), terminal::EnterAlternateScreen, terminal::Clear(terminal::ClearType::All))?;
        Ok(screen)
    }

    fn give_back() {
        let _ = execute!(io::stdout(), terminal::LeaveAlternateScreen, cursor::Show);
        let _ = terminal::disable_raw_mode();
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        Self::give_back();
    }
}

/// Returns the status to exit with.
pub(super) fn show(client: Client, chosen: Option<String>) -> io::Result<u8> {
    let (sender, messages) = mpsc::channel();
    forward_signals(sender.clone())?;
    // A release build aborts, and drops nothing.
    let report_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        Screen::give_back();
        report_panic(panic);
    }));
    let mut screen = Some(Screen::take()?);
    let feeds = Feeds::start(client, &sender);
    std::thread::spawn(move || while sender.send(read_input()).is_ok() {});

    let mut view = View::new(chosen);
    loop {
        if let Some(Screen(terminal)) = &mut screen {
            terminal.draw(|frame| view.draw(frame))?;
        }
        let first = match messages.recv_timeout(REDRAW) {
            Err(RecvTimeoutError::Disconnected) => return Ok(0),
            first => first.ok(),
        };
        for message in first.into_iter().chain(messages.try_iter()) {
            match message {
                ViewMessage::Runs(runs) => view.take_runs(runs),
                ViewMessage::Detail(detail) => view.take_detail(detail),
                ViewMessage::Key(key) => view.press(key),
                ViewMessage::Resized => {}
                ViewMessage::Quit(result) => return result,
                ViewMessage::Suspend | ViewMessage::Repaint => {
                    drop(screen.take());
                    if matches!(message, ViewMessage::Suspend) {
                        signal_hook::low_level::raise(SIGSTOP)?;
                    }
                    screen = Some(Screen::take()?);
                }
            }
        }
        feeds.choose(view.chosen());
    }
}

fn read_input() -> ViewMessage {
    match event::read() {
        Ok(Event::Key(key)) => match (key.code, key.modifiers.contains(KeyModifiers::CONTROL)) {
            (KeyCode::Char('q') | KeyCode::Esc, _) | (KeyCode::Char('c'), true) => ViewMessage::Quit(Ok(0)),
            (KeyCode::Char('z'), true) => ViewMessage::Suspend,
            (KeyCode::Char('l'), true) => ViewMessage::Repaint,
            (code, _) => ViewMessage::Key(code),
        },
        Ok(_) => ViewMessage::Resized,
        Err(error) => ViewMessage::Quit(Err(error)),
    }
}

fn forward_signals(sender: Sender<ViewMessage>) -> io::Result<()> {
    let mut signals = Signals::new([SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGCONT])?;
    let message = |signal| match signal {
        SIGTSTP => ViewMessage::Suspend,
        SIGCONT => ViewMessage::Repaint,
        _ => ViewMessage::Quit(Ok(128 + signal as u8)),
    };
    std::thread::spawn(move || signals.forever().all(|signal| sender.send(message(signal)).is_ok()));
    Ok(())
}
