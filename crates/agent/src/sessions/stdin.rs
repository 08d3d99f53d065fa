//! Writes what a client types to a worker's stdin.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, Instant};

use runyard_core::cause::exit;
use runyard_wire::sessions::{Frame, Incoming, Outgoing};
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::unix::pipe;

use super::{Refusal, SessionWorker};
use crate::worker::stdin::empty;

/// A debugger quits, and its worker fails, when its input ends. `_runyard_prompts.py` waits as long for a first client.
const AT_PROMPT: Duration = Duration::from_secs(600);
const LOOK: Duration = Duration::from_millis(200);

pub(super) fn open(rank: u32, worker: &SessionWorker) -> Result<pipe::Sender, Refusal> {
    let pid = worker.pid.ok_or_else(|| (exit::BAD_INPUT, format!("rank {rank} has ended")))?;
    let path = format!("/proc/{pid}/fd/0");
    if !std::fs::metadata(&path).is_ok_and(|found| empty::is_one(&found)) {
        let reason =
            format!("rank {rank} has a stdin already, such as that of the command that started the run");
        return Err((exit::BAD_INPUT, reason));
    }
    File::options()
        .write(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)
        .and_then(pipe::Sender::from_file)
        .map_err(|error| (exit::BROKEN, format!("cannot open the stdin of rank {rank}: {error}")))
}

pub(super) async fn serve(
    mut pipe: pipe::Sender,
    worker: &SessionWorker,
    outgoing: &Outgoing,
    mut incoming: Incoming,
) {
    loop {
        let frame = tokio::select! {
            frame = incoming.recv() => frame,
            // The last reader has gone.
            () = hang_up(&pipe) => return drop(outgoing.send(Frame::Exited(0)).await),
        };
        let Some(Frame::Data(data)) = frame else { break };
        let _ = pipe.write_all(&data).await;
    }
    let _ = outgoing.send(Frame::End).await;
    let until = Instant::now() + AT_PROMPT;
    while worker.prompt.as_ref().is_some_and(|prompt| prompt.exists()) && Instant::now() < until {
        tokio::time::sleep(LOOK).await;
    }
}

async fn hang_up(pipe: &pipe::Sender) {
    let _ = pipe.ready(Interest::ERROR).await;
}
