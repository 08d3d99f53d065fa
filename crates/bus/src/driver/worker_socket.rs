//! The hub's end of a worker's socket.
//!
//! tokio's own streams always watch for room to write. On a Unix socket that wakes the hub each time that a worker has
//! read a message, and so doubles its wake-ups. This one watches only while it is full.

use std::io::{self, ErrorKind, IoSlice};

use bytes::{Buf, BytesMut};
use socket2::Socket;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::UnixStream;

use crate::frames::WriteQueue;

const BUFFER_BYTES: usize = 1 << 20;

pub(super) struct WorkerSocket(AsyncFd<Socket>);

impl WorkerSocket {
    pub fn new(stream: UnixStream) -> io::Result<Self> {
        let socket = Socket::from(stream.into_std()?);
        socket.set_send_buffer_size(BUFFER_BYTES)?;
        watch(socket, Interest::READABLE).map(Self)
    }

    /// Into the buffer's spare capacity, of which it must have some.
    pub async fn read(&self, buffer: &mut BytesMut) -> io::Result<usize> {
        loop {
            let mut ready = self.0.readable().await?;
            let Ok(count) = ready.try_io(|socket| socket.get_ref().recv(buffer.spare_capacity_mut())) else {
                continue;
            };
            let length = buffer.len() + count.as_ref().unwrap_or(&0);
            // SAFETY: the kernel has filled that much of the spare capacity.
            unsafe { buffer.set_len(length) };
            if length < buffer.capacity() {
                ready.clear_ready();
            } else {
                // Or a sender that never pauses would use up its credit before its receivers get any.
                tokio::task::yield_now().await;
            }
            return count;
        }
    }

    /// All of it, unless the socket is full.
    pub fn try_write(&self, write_queue: &mut WriteQueue) -> io::Result<()> {
        while write_queue.has_remaining() {
            let mut slices = [IoSlice::new(&[]); 64];
            let count = write_queue.chunks_vectored(&mut slices);
            let written = self.0.get_ref().send_vectored(&slices[..count])?;
            write_queue.advance(written);
        }
        Ok(())
    }

    /// Calls `write` until it does not find the socket full.
    pub async fn until_written(&self, write: impl Fn() -> io::Result<()>) -> io::Result<()> {
        match write() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                let watched = watch(self.0.get_ref().try_clone()?, Interest::WRITABLE)?;
                watched.async_io(Interest::WRITABLE, |_| write()).await
            }
            written => written,
        }
    }
}

fn watch(socket: Socket, interest: Interest) -> io::Result<AsyncFd<Socket>> {
    // SAFETY: a `Socket` owns one descriptor, and nothing here replaces it.
    Ok(unsafe { AsyncFd::register_with_interest(socket, interest) }?)
}
