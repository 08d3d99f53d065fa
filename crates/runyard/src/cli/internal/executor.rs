use std::os::fd::{FromRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use runyard_client::executor::{self, Broker};
use runyard_record::Filter;

use crate::cli::commands::run;
use crate::cli::console::Style;
use crate::cli::raw_stdio::RawStdio;
use crate::cli::tasks::{LineFormat, Selection, TaskLines};
use crate::cli::{Context, summary};
use crate::{Result, Run, Status};

/// Hold the nodes of a Python Executor. The Python package starts this
#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// The file descriptor of a socket to the caller
    #[arg(long, value_name = "FD")]
    socket: RawFd,

    /// The caller's folder for the files of large values
    #[arg(long, value_name = "DIR")]
    folder: PathBuf,

    #[command(flatten)]
    run: run::Args,
}

pub fn run(args: &Args, context: &Context) -> Result<u8> {
    // SAFETY: the caller has passed this descriptor for this purpose, and nothing else here uses it.
    let socket = unsafe { UnixStream::from_raw_fd(args.socket) };
    fcntl(&socket, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC)).map_err(std::io::Error::from)?;
    let started = args.run.with_job(context, |mut job| {
        let (client, mut submission) = args.run.destination(context)?;
        (submission.stdin, job.takes_calls) = (false, true);
        let mut run = client.submit(&job, &submission)?;
        let broker = Broker::start(&run, socket.try_clone()?, args.folder.clone())?;
        broker.stop(match show(&mut run, context) {
            Ok(status) => {
                [vec![summary::headline(&status)], summary::explanation(&status)].concat().join("\n")
            }
            Err(error) => error.to_string(),
        })?;
        Ok(0)
    });
    started.or_else(|error| {
        Ok(executor::refuse(&socket, error.exit_code(), &error.to_string()).map(|()| error.exit_code())?)
    })
}

/// What calls print reaches the caller's console, as with the standard executors.
fn show(run: &mut Run, context: &Context) -> Result<Status> {
    let mut console = context.console(&run.plan()?, Style::FOREGROUND, RawStdio::standard()?.0);
    let mut lines = TaskLines::new(&mut console, LineFormat::Named, Selection::default());
    let status = run.follow(&mut run.record().reader(Filter::default()), &mut lines)?;
    console.finish()?;
    Ok(status)
}
