//! A client's session beside one worker: a command, a connection to a port, or the worker's stdin.
//!
//! The client sends a [`Request`] to the leader, which passes it on to that worker's agent. Then both ends send [`Frame`]s.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::mpsc;

use crate::Link;

/// Each end sends something this often.
pub const PING: Duration = Duration::from_secs(10);
const BLOCK_BYTES: usize = 64 << 10;
const QUEUED_FRAMES: usize = 8;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Request {
    pub rank: u32,
    pub target: Target,
    /// The leader has passed it on.
    pub is_relayed: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Target {
    /// With no words, a shell.
    Command {
        words: Vec<String>,
        terminal: Option<Terminal>,
    },
    Port(u16),
    Stdin,
    /// Only finds the worker.
    Nothing,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Terminal {
    /// As in TERM.
    pub kind: String,
    pub rows: u16,
    pub columns: u16,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Frame {
    /// The agent's first frame is one of these three. This has its node's name.
    Opened(String),
    /// The rank has no worker at the moment.
    NotStarted,
    /// With the status for the client to exit with.
    Refused(u8, String),
    Data(#[serde(with = "serde_bytes")] Vec<u8>),
    Stderr(#[serde(with = "serde_bytes")] Vec<u8>),
    /// No more data comes from this end.
    End,
    Resize {
        rows: u16,
        columns: u16,
    },
    Exited(u8),
    Ping,
}

pub type Outgoing = mpsc::Sender<Frame>;
pub type Incoming = mpsc::Receiver<Frame>;

/// Moves frames in tasks of their own, so that neither direction waits for the other. Both queues close with the
/// connection, and so does `Incoming` after the peer has been silent for `patience`.
pub fn carry(Link { mut receiver, mut sender }: Link, patience: Duration) -> (Outgoing, Incoming) {
    let ((outgoing, mut queue), (arrivals, incoming)) =
        (mpsc::channel(QUEUED_FRAMES), mpsc::channel(QUEUED_FRAMES));
    tokio::spawn(async move {
        while let Some(frame) = tokio::time::timeout(PING, queue.recv()).await.unwrap_or(Some(Frame::Ping)) {
            sender.send_packed(&frame).await?;
        }
        sender.close().await
    });
    // It reads to the end even if nobody listens, since closing on unread data would drop the last frames sent.
    tokio::spawn(async move {
        while let Ok(Ok(frame)) = tokio::time::timeout(patience, receiver.receive_packed()).await {
            if !matches!(frame, Frame::Ping) {
                let _ = arrivals.send(frame).await;
            }
        }
    });
    (outgoing, incoming)
}

/// Sends all that `from` gives, until it ends or fails.
pub async fn send_all(mut from: impl AsyncRead + Unpin, to: &Outgoing, frame: fn(Vec<u8>) -> Frame) {
    let mut block = vec![0; BLOCK_BYTES];
    while let Ok(count @ 1..) = from.read(&mut block).await
        && to.send(frame(block[..count].to_vec())).await.is_ok()
    {}
}
