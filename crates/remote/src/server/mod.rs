//! The other machine's side of one command. It stays until its client has taken all, however often that connects.

mod claim;
mod login;
mod mirror;
mod process;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use nix::sys::signal::Signal;
use runyard_core::cause::exit;

use self::claim::Claim;
pub use self::login::print_environment;
use self::mirror::Update;
use self::process::{Handle, Process};
use crate::channel::{Channel, Frame};
use crate::download;
use crate::message::{BULK, CONTROL, Event, Input, Order, Place, READY};

/// A laptop may stay closed over a long weekend.
const PATIENCE: Duration = Duration::from_secs(4 * 24 * 3600);
const LOOK: Duration = Duration::from_secs(600);

#[derive(Default)]
enum Stage {
    #[default]
    Preparing,
    Running(Arc<Handle>),
    Over,
}

#[derive(Default)]
struct Server {
    channel: Channel,
    stage: Mutex<Stage>,
    has_submitted: AtomicBool,
}

/// Serves the client on stdin and stdout, or passes it on to the server that its command has already.
pub fn serve() -> io::Result<()> {
    let _ = nix::unistd::setsid();
    let [input, output] =
        [io::stdin().as_fd(), io::stdout().as_fd()].map(|fd| fd.try_clone_to_owned().map(File::from));
    let (input, mut output) = (input?, output?);
    if std::env::var_os(claim::RELAYED).is_none() {
        output.write_all(format!("\n{READY}\n").as_bytes())?;
    }
    let Frame::Hello { token, has_heard } = Frame::read(&input)? else {
        return Err(io::ErrorKind::InvalidData.into());
    };
    let folder =
        tempfile::Builder::new().prefix("runyard-remote-").permissions(private()).tempdir_in("/tmp")?;
    let socket = folder.path().join("socket");
    let listener = UnixListener::bind(&socket)?;
    let Some(claim) = Claim::take(&token, has_heard, &socket)? else {
        drop((listener, folder));
        return claim::pass_on(&token, input, output);
    };

    let server = Arc::new(Server::default());
    let channel = server.channel.clone();
    std::thread::spawn(move || channel.connect(output).read(input, || {}));
    let channel = server.channel.clone();
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let channel = channel.clone();
            std::thread::spawn(move || channel.connect(stream.try_clone()?).read(stream, || {}));
        }
    });
    let own = server.clone();
    std::thread::spawn(move || {
        while own.channel.time_alone() < PATIENCE {
            std::thread::sleep(LOOK);
        }
        own.channel.close();
    });
    let (own, files) = (server.clone(), folder.path().to_owned());
    let work = std::thread::spawn(move || {
        let ended = own.work(&files);
        *own.stage() = Stage::Over;
        own.channel
            .send(CONTROL, &ended.map_or_else(|error| Event::Failed(error.to_string()), Event::Exited));
    });

    if !server.obey()? {
        claim.release();
    }
    server.channel.close();
    // A run on this machine would end with the command that follows it.
    if let Stage::Running(handle) = std::mem::replace(&mut *server.stage(), Stage::Over)
        && !server.has_submitted.load(Ordering::Relaxed)
    {
        handle.signal(Signal::SIGHUP);
    }
    let _ = work.join();
    Ok(())
}

fn private() -> std::fs::Permissions {
    std::os::unix::fs::PermissionsExt::from_mode(0o700)
}

impl Server {
    fn stage(&self) -> MutexGuard<'_, Stage> {
        self.stage.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns when the client has gone, with whether one of its connections may still be on its way.
    fn obey(&self) -> io::Result<bool> {
        while let Some(order) = self.channel.receive(CONTROL)? {
            let mut stage = self.stage();
            match (order, &*stage) {
                (Order::Leave { was_cut }, _) => return Ok(was_cut),
                (Order::Signal(name), Stage::Running(handle)) => {
                    name.parse().into_iter().for_each(|it| handle.signal(it))
                }
                (Order::Signal(_), Stage::Preparing) => {
                    *stage = Stage::Over;
                    self.channel.send(CONTROL, &Event::Exited(exit::CANCELLED));
                }
                (Order::Resize { rows, columns }, Stage::Running(handle)) => handle.resize(rows, columns),
                (Order::Close(stream), Stage::Running(handle)) => handle.close(stream),
                _ => {}
            }
        }
        Ok(false)
    }

    fn next_input(&self) -> io::Result<Input> {
        self.channel.receive(BULK)?.ok_or_else(|| io::Error::other("the client has gone"))
    }

    /// Returns the command's exit status.
    fn work(self: &Arc<Self>, files: &Path) -> io::Result<u8> {
        let mut variables = login::variables();
        let Input::Request(mut request) = self.next_input()? else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        let mut update =
            request.project.take().map(|mirror| Update::begin(mirror, &variables)).transpose()?;
        let turn = loop {
            match (self.next_input()?, &mut update) {
                (Input::File(Place::Project, path, bytes), Some(update)) => update.add(&path, &bytes)?,
                (Input::File(_, path, bytes), _) => mirror::append(&files.join(path), &bytes)?,
                (_, None) => break None,
                (_, Some(update)) => match update.apply(|note| self.note(note))? {
                    Ok(turn) => break Some(turn),
                    Err(missing) => self.channel.send(CONTROL, &Event::Missing(missing)),
                },
            }
        };
        let outbox = files.join("outbox");
        let folder = match update {
            Some(update) => Some(update.folder()),
            None if request.downloads => Some(fs_err::create_dir(&outbox).map(|()| outbox.clone())?),
            None => None,
        };
        request.attachments.iter_mut().for_each(|(_, copy)| *copy = files.join(&copy));
        for (name, value) in std::mem::take(&mut request.variables) {
            let copy =
                request.attachments.iter().find(|(given, _)| *given == value).map(|(_, copy)| copy.into());
            variables.insert(name, copy.unwrap_or(value));
        }

        let mut stage = self.stage();
        if !matches!(*stage, Stage::Preparing) {
            return Ok(exit::CANCELLED);
        }
        let mut process = Process::start(&request, &variables, folder.as_deref())?;
        *stage = Stage::Running(process.handle.clone());
        drop(stage);
        self.channel.send(CONTROL, &Event::Started);
        let (own, stdin) = (self.clone(), process.stdin.take());
        std::thread::spawn(move || stdin.map(|stdin| stdin.fill(|| own.next_input().ok())));
        let (own, ids) = (self.clone(), process.ids.take());
        let announcing = std::thread::spawn(move || {
            let mut turn = turn;
            for id in ids.into_iter().flat_map(|ids| BufReader::new(ids).lines().map_while(Result::ok)) {
                drop(turn.take());
                own.has_submitted.store(true, Ordering::Relaxed);
                own.channel.send(CONTROL, &Event::Submitted(id));
            }
        });
        let status = process.wait(&self.channel, || *self.stage() = Stage::Over)?;
        let _ = announcing.join();
        if request.downloads && status == 0 {
            download::send(&outbox, |part| {
                self.channel.send(CONTROL, &Event::Download(part));
                !self.channel.is_closed()
            })?;
        }
        Ok(status)
    }

    fn note(&self, text: String) {
        self.channel
            .send(CONTROL, &Event::Output(crate::Output::Stderr, format!("runyard: {text}\n").into_bytes()));
    }
}
