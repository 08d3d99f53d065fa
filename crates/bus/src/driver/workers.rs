//! A worker's connection to its hub.

use std::io;
use std::rc::Rc;

use bytes::Bytes;
use runyard_core::secret::Secret;
use tokio::net::UnixStream;
use tokio::sync::Notify;
use tokio::task::spawn_local;

use super::address::SocketAddress;
use super::worker_socket::WorkerSocket;
use super::{HubDriver, MIXED_TRANSPORTS, Transport};
use crate::MemberId;
use crate::frames::{FrameDecoder, WriteQueue};
use crate::requests::{Attachment, WorkerHello, WorkerNotice};

impl HubDriver {
    pub(super) async fn serve_worker(self: Rc<Self>, stream: UnixStream) -> io::Result<()> {
        let (socket, mut decoder) = (WorkerSocket::new(stream)?, FrameDecoder::default());
        let hello = loop {
            match decoder.next() {
                Some(frame) => break serde_json::from_slice(&frame.body),
                None if socket.read(decoder.buffer()).await? == 0 => return Ok(()),
                None => {}
            }
        };
        let member = match hello {
            Ok(hello) => self.admit(hello).await,
            Err(error) => Err(unreadable(&error)),
        };
        let member = match member {
            Ok(member) => member,
            Err(message) => {
                let mut last_words = WriteQueue::default();
                last_words.push_frame(
                    0,
                    &[],
                    &Bytes::from(serde_json::to_vec(&WorkerNotice::Failed { message })?),
                );
                return socket.try_write(&mut last_words);
            }
        };

        let has_output = Rc::new(Notify::new());
        self.with(|state| state.writers.insert(member, has_output.clone()));
        tokio::select! {
            biased;
            () = self.write(member, &socket, &has_output) => {}
            () = self.read(member, &socket, decoder) => {}
        }
        let marks = self.with(|state| {
            state.writers.remove(&member);
            state.hub.leave(member)
        });
        // A worker that exits cleanly waits for this socket to close, and so keeps its run alive until then.
        self.until(|state| state.hub.has_reached(&marks).then_some(())).await;
        Ok(())
    }

    async fn admit(self: &Rc<Self>, hello: WorkerHello) -> Result<MemberId, String> {
        let secret = match &hello.secret {
            Some(text) => Secret::new(text).map_err(|_| "the bus's secret needs at least 16 characters")?,
            None => self.secret.clone(),
        };
        let addresses = hello.attach_to.iter().filter_map(|attachment| match attachment {
            Attachment::Address(text) => Some(text.parse().map(|address| (text.clone(), address))),
            _ => None,
        });
        let addresses: Vec<(String, SocketAddress)> = addresses.collect::<Result<_, _>>()?;
        self.choose_transport(hello.redis.clone(), &secret).await?;

        // Each time, because the leader may be a new one.
        (self.register)(self.state.borrow().endpoint.clone());
        self.until(|state| state.hub.expects(hello.rank, hello.attempt).then_some(())).await;
        self.meet_other_nodes()?;
        let listening = match &hello.listen {
            Some(wanted) => Some(self.listen_for(hello.rank, wanted, &secret).await?),
            None => None,
        };
        for (text, address) in addresses {
            if self.state.borrow_mut().dialled_addresses.insert(text.clone()) {
                spawn_local(self.clone().attach(text, address, secret.clone()));
            }
        }
        self.with(|state| state.hub.join(hello, listening))
    }

    async fn choose_transport(self: &Rc<Self>, redis: Option<String>, secret: &Secret) -> Result<(), String> {
        let wanted = redis.clone().map_or(Transport::Sockets, Transport::Redis);
        let earlier = self.state.borrow().transport.clone();
        match (earlier, &redis) {
            (Some(earlier), _) if earlier != wanted => return Err(MIXED_TRANSPORTS.to_owned()),
            (None, Some(url)) => self.start_redis(url, secret)?,
            _ => {}
        }
        self.state.borrow_mut().transport = Some(wanted);
        if redis.is_some() { self.until(|state| state.redis_start.clone()).await } else { Ok(()) }
    }

    /// Until the worker has closed its end, or died.
    async fn read(&self, member: MemberId, socket: &WorkerSocket, mut decoder: FrameDecoder) {
        while let Ok(1..) = socket.read(decoder.buffer()).await {
            let Some(first) = decoder.next() else { continue };
            self.with(|state| {
                for frame in [first].into_iter().chain(std::iter::from_fn(|| decoder.next())) {
                    if let Err(error) = state.hub.on_frame(member, frame) {
                        state.hub.tell(member, &WorkerNotice::Failed { message: unreadable(&error) });
                    }
                }
            });
        }
    }

    /// Never ends: what a worker has emitted is still to be read when it can no longer be written to.
    async fn write(&self, member: MemberId, socket: &WorkerSocket, has_output: &Notify) {
        let write_all =
            || self.state.borrow_mut().hub.outbox(member).map_or(Ok(()), |it| socket.try_write(it));
        while socket.until_written(write_all).await.is_ok() {
            has_output.notified().await;
        }
        std::future::pending().await
    }
}

fn unreadable(error: &serde_json::Error) -> String {
    format!(
        "the agent cannot read this worker's request ({error}); use the Python package of the agent's version"
    )
}
