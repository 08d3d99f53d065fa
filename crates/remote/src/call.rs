//! The client's side of one command.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::time::Duration;

use nix::sys::signal::Signal;
use runyard_backend::{Error, Reporter, Result};
use runyard_core::log_failure;

use crate::channel::{Channel, Frame};
use crate::download;
use crate::message::{BULK, CONTROL, Event, Input, Order, Output, Request, Terminal};
use crate::ssh::{Greeting, Host};
use crate::upload::{Attachment, Project};

const PAUSES: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(15)];
/// Of sessions that end before the server has answered, though the login has worked.
const FIRST_TRIES: u32 = 5;
/// OpenSSH allows ten sessions on each.
const MOST_CONNECTIONS: u32 = 10;
const LAST_WORDS: Duration = Duration::from_secs(1);

#[derive(Default)]
pub enum Stdin {
    #[default]
    Empty,
    /// There is input, which the command will not get. It must not seem to have ended.
    Withheld,
    Stream(Box<dyn Read + Send>),
}

/// A command for another machine.
#[derive(Default)]
pub struct Call {
    /// After the program's name.
    pub words: Vec<OsString>,
    pub variables: Vec<(OsString, OsString)>,
    /// By the path that the command has for each.
    pub attachments: Vec<(PathBuf, Attachment)>,
    pub project: Option<Project>,
    pub terminal: Option<Terminal>,
    pub joins_output: bool,
    pub stdin: Stdin,
    /// An empty folder, for the files that the command makes in its current one.
    pub download: Option<PathBuf>,
}

pub trait Listener {
    /// After an error, the command finds that stream closed.
    fn output(&mut self, stream: Output, bytes: &[u8]) -> io::Result<()>;

    fn submitted(&mut self, _id: &str) {}
}

/// Keeps stdout and stderr.
impl Listener for [Vec<u8>; 2] {
    fn output(&mut self, stream: Output, bytes: &[u8]) -> io::Result<()> {
        self[stream as usize].write_all(bytes)
    }
}

/// Steers a command from any thread.
#[derive(Clone, Default)]
pub struct Control {
    channel: Channel,
    may_have_started: Arc<AtomicBool>,
    was_cut: Arc<AtomicBool>,
    failure: Arc<Mutex<Option<Error>>>,
}

pub struct Running {
    pub control: Control,
    missing: mpsc::Sender<Vec<PathBuf>>,
    download: Option<download::Receiver>,
    reporter: Arc<dyn Reporter>,
    host: String,
}

impl Call {
    pub fn new(words: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        Self { words: words.into_iter().map(Into::into).collect(), ..Self::default() }
    }

    pub fn start(mut self, host: &Host, reporter: Arc<dyn Reporter>) -> Running {
        let (control, (missing, asked)) = (Control::default(), mpsc::channel());
        let download = self.download.clone().map(download::Receiver::new);
        let running = Running {
            control: control.clone(),
            missing,
            download,
            reporter: reporter.clone(),
            host: host.name().to_owned(),
        };
        let (own, step, telling) =
            (control.clone(), format!("sending the code to {}", host.name()), reporter.clone());
        std::thread::spawn(move || match self.send(&own.channel, &asked, &step, telling.as_ref()) {
            Ok(()) => {}
            Err(error) => own.fail(error.into()),
        });
        let host = host.clone();
        std::thread::spawn(move || {
            control.keep_connected(&host, reporter.as_ref()).map_err(|error| control.fail(error))
        });
        running
    }

    fn send(
        &mut self,
        channel: &Channel,
        asked: &mpsc::Receiver<Vec<PathBuf>>,
        step: &str,
        reporter: &dyn Reporter,
    ) -> io::Result<()> {
        let name = |(number, (path, _)): (usize, &(PathBuf, _))| {
            (path.clone(), Path::new(&number.to_string()).join(path.file_name().unwrap_or("file".as_ref())))
        };
        let attachments = Vec::from_iter(self.attachments.iter().enumerate().map(name));
        let request = Request {
            words: self.words.clone(),
            variables: self.variables.clone(),
            attachments: attachments.clone(),
            project: self.project.as_ref().map(Project::mirror),
            terminal: self.terminal,
            joins_output: self.joins_output,
            has_stdin: !matches!(self.stdin, Stdin::Empty),
            downloads: self.download.is_some(),
        };
        channel.send_deflated(BULK, &Input::Request(Box::new(request)))?;
        for ((_, name), (_, attachment)) in attachments.iter().zip(&self.attachments) {
            attachment.send(name, channel)?;
        }
        if let Some(project) = &self.project {
            let mut files = project.changed();
            loop {
                tracing::debug!(files = files.len(), "sending code");
                project.send(&files, channel, step, reporter)?;
                channel.send(BULK, &Input::Start);
                match asked.recv() {
                    Ok(missing) if missing.is_empty() => break,
                    Ok(missing) => files = missing,
                    Err(_) => return Ok(()),
                }
            }
            log_failure!(project.note_sent(), "cannot note what was sent");
        } else {
            channel.send(BULK, &Input::Start);
        }
        if let Stdin::Stream(stdin) = &mut self.stdin {
            let mut block = vec![0; 64 << 10];
            loop {
                match stdin.read(&mut block) {
                    Ok(0) => break channel.send(BULK, &Input::EndOfStdin),
                    Ok(count) if !channel.is_closed() => {
                        channel.send(BULK, &Input::Stdin(block[..count].to_vec()))
                    }
                    // A part must not pass for the whole.
                    _ => break,
                }
            }
        }
        Ok(())
    }
}

impl Control {
    pub fn may_have_started(&self) -> bool {
        self.may_have_started.load(Ordering::Relaxed)
    }

    pub fn is_connected(&self) -> bool {
        self.channel.is_connected()
    }

    /// Before the command has started, any signal ends it. One that is sent during a cut arrives after it.
    pub fn signal(&self, signal: Signal) {
        self.channel.send(CONTROL, &Order::Signal(signal.as_str().to_owned()));
    }

    pub fn resize(&self, rows: u16, columns: u16) {
        self.channel.send(CONTROL, &Order::Resize { rows, columns });
    }

    /// Tells the server that this client will not be back.
    pub fn leave(&self) {
        self.channel.send(CONTROL, &Order::Leave { was_cut: self.was_cut.load(Ordering::Relaxed) });
        self.channel.flush(CONTROL, LAST_WORDS);
        self.channel.close();
    }

    fn fail(&self, error: Error) {
        self.failure.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(error);
        self.leave();
    }

    fn keep_connected(&self, host: &Host, reporter: &dyn Reporter) -> Result<()> {
        let (token, name) = (crate::random_name(), host.name());
        let (mut pause, mut tries, mut is_down, mut has_installed) = (Duration::ZERO, 0, false, false);
        let mut number = 0;
        while !self.channel.is_closed() {
            std::thread::sleep(pause);
            pause = (pause * 2).clamp(PAUSES[0], PAUSES[1]);
            let socket = match host.log_in(number) {
                Ok(socket) => socket,
                // Trying a refused login again and again gets the address banned.
                Err(error) if !self.may_have_started() || error.to_string().contains("Permission denied") => {
                    return Err(error);
                }
                Err(error) => {
                    tracing::debug!(%error, "not connected yet");
                    continue;
                }
            };
            let mut session = host.start_server(&socket)?;
            let mut writer = session.child.stdin.take().ok_or_else(|| Error::backend("ssh has no stdin"))?;
            let was_sent = self.may_have_started.swap(true, Ordering::Relaxed);
            let _ = writer.write_all(
                &Frame::Hello { token: token.clone(), has_heard: self.channel.has_heard() }.encode(),
            );
            let connection = self.channel.connect(writer);
            match session.greeting() {
                Some(Greeting::LacksBinary(machine)) if !has_installed => {
                    drop((connection, session.last_words()));
                    self.may_have_started.store(was_sent, Ordering::Relaxed);
                    match host.install(&socket, &machine, reporter) {
                        Ok(()) => (pause, has_installed) = (Duration::ZERO, true),
                        Err(Error::Backend { .. }) if tries < FIRST_TRIES && !host.is_connected() => {
                            tries += 1
                        }
                        Err(error) => return Err(error),
                    }
                    continue;
                }
                Some(Greeting::Ready) => {
                    let on_first = || {
                        pause = Duration::ZERO;
                        if std::mem::take(&mut is_down) {
                            reporter.note(&format!("connected to {name} again"));
                        }
                    };
                    if connection.read(session.output(), on_first).is_ok() {
                        let message = format!(
                            "this command is not to be found on {name} since the connection was down"
                        );
                        return Err(Error::backend_with_help(
                            message,
                            "its run, if it had one, goes on; see `runyard list`",
                        ));
                    }
                }
                None if number < MOST_CONNECTIONS && session.was_refused() => {
                    (number, pause) = (number + 1, Duration::ZERO);
                    continue;
                }
                _ => {}
            }
            drop(connection);
            let words = session.last_words();
            self.was_cut.store(true, Ordering::Relaxed);
            tries += u32::from(!self.channel.has_heard());
            if tries > FIRST_TRIES && !self.channel.has_heard() {
                let help = format!("`runyard list --on {name}` shows whether anything has started");
                return Err(Error::backend_with_help(
                    format!("runyard does not answer on {name}: {words}"),
                    help,
                ));
            }
            if self.channel.has_heard() && !self.channel.is_closed() && !std::mem::replace(&mut is_down, true)
            {
                reporter.note(&format!(
                    "the connection to {name} is lost; all goes on there, and this tries again"
                ));
            }
        }
        Ok(())
    }
}

impl Running {
    /// Returns the command's exit status.
    pub fn wait(mut self, listener: &mut dyn Listener) -> Result<u8> {
        let ended = self.follow(listener);
        self.control.leave();
        ended
    }

    fn follow(&mut self, listener: &mut dyn Listener) -> Result<u8> {
        let (channel, mut is_closed) = (&self.control.channel, [false; 2]);
        while let Some(event) = channel.receive(CONTROL)? {
            match event {
                Event::Missing(files) => drop(self.missing.send(files)),
                Event::Started => drop(self.missing.send(Vec::new())),
                Event::Output(stream, bytes) if !is_closed[stream as usize] => {
                    match listener.output(stream, &bytes) {
                        Err(error)
                            if error.kind() == io::ErrorKind::BrokenPipe
                                || error.raw_os_error() == Some(nix::libc::EIO) =>
                        {
                            is_closed[stream as usize] = true;
                            channel.send(CONTROL, &Order::Close(stream));
                        }
                        written => written?,
                    }
                }
                Event::Output(..) => {}
                Event::Submitted(id) => listener.submitted(&id),
                Event::Download(part) => {
                    self.download
                        .as_mut()
                        .map(|download| download.take(part, self.reporter.as_ref()))
                        .transpose()?;
                }
                Event::Exited(status) => {
                    self.download.take().map(download::Receiver::finish).transpose()?;
                    return Ok(status);
                }
                Event::Failed(message) => return Err(Error::backend(format!("on {}: {message}", self.host))),
            }
        }
        let failure = self.control.failure.lock().unwrap_or_else(PoisonError::into_inner).take();
        Err(failure.unwrap_or(Error::Interrupted))
    }
}
