//! Carries parts of kept state between agents.

use std::io;
use std::net::SocketAddr;
use std::os::unix::fs::FileExt;

use runyard_proto::kept_state::{Label, Part, Version};
use runyard_tasks::calls::Bytes;
use runyard_wire::objects::{ObjectChunk, SILENCE, next_piece};
use runyard_wire::{Error, Keys, Link, Purpose, connect_tcp};
use serde::{Deserialize, Serialize};
use tokio::runtime::Runtime;
use tokio::time::timeout;

use super::{Held, Service};

#[derive(Serialize, Deserialize)]
enum Message {
    /// Answered with a part, or a refusal.
    Get(Version, Part),
    /// That many bytes follow. Unless it was asked for, it is answered with whether it was taken.
    Part(Label, u64),
    Done(Result<(), String>),
}

fn runtime() -> io::Result<Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}

fn refusal(reason: impl Into<String>) -> Error {
    io::Error::other(reason.into()).into()
}

async fn in_time<T>(work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    timeout(SILENCE, work).await.map_err(io::Error::from)?
}

/// A connection to another agent, for a thread that may block.
pub(super) struct Peer {
    link: Link,
    runtime: Runtime,
}

impl Peer {
    pub fn connect(service: &Service, address: SocketAddr) -> Result<Self, Error> {
        let runtime = runtime()?;
        let connect =
            async { Link::connect(connect_tcp(address).await?, &service.secret, Purpose::KeptState).await };
        Ok(Self { link: runtime.block_on(connect)?, runtime })
    }

    pub fn put(&mut self, held: &Held) -> Result<(), Error> {
        self.runtime.block_on(async {
            send(&mut self.link, held).await?;
            match in_time(self.link.receiver.receive()).await? {
                Message::Done(result) => result.map_err(refusal),
                _ => Err(refusal("it has not said whether it took the copy")),
            }
        })
    }

    pub fn get(&mut self, service: &Service, version: &Version, part: Part) -> Result<(), Error> {
        self.runtime.block_on(async {
            self.link.sender.send(&Message::Get(version.clone(), part)).await?;
            match in_time(self.link.receiver.receive()).await? {
                Message::Part(label, bytes) => {
                    receive(&mut self.link, service, label, bytes).await?.map_err(refusal)
                }
                _ => Err(refusal("it has that part no more")),
            }
        })
    }
}

/// Answers one connection until it ends.
pub(super) fn serve(service: &Service, stream: std::net::TcpStream, keys: Keys) -> Result<(), Error> {
    runtime()?.block_on(async {
        let mut link = Link::authenticated(tokio::net::TcpStream::from_std(stream)?, keys);
        loop {
            let result = match link.receiver.receive().await? {
                Message::Get(version, part) => match service.find(&version, part) {
                    Ok(held) => {
                        send(&mut link, &held).await?;
                        continue;
                    }
                    Err(error) => Err(error.to_string()),
                },
                Message::Part(label, bytes) => receive(&mut link, service, label, bytes).await?,
                Message::Done(_) => return Ok(()),
            };
            link.sender.send(&Message::Done(result)).await?;
        }
    })
}

async fn send(link: &mut Link, Held { label, bytes, slot }: &Held) -> Result<(), Error> {
    in_time(link.sender.send(&Message::Part(label.clone(), *bytes))).await?;
    for piece in slot.pieces(0, *bytes) {
        in_time(link.sender.send_packed(&ObjectChunk::Data(Bytes(piece?)))).await?;
    }
    Ok(())
}

/// With no room for it, the part is still read, so that the connection stays in step.
async fn receive(
    link: &mut Link,
    service: &Service,
    label: Label,
    bytes: u64,
) -> Result<Result<(), String>, Error> {
    let (slot, mut at) = (service.take_slot(label.part, label.version.lineage, bytes), 0);
    while at < bytes {
        let ObjectChunk::Data(Bytes(piece)) = next_piece(link, SILENCE).await? else {
            return Err(refusal("the part was cut short"));
        };
        slot.iter().try_for_each(|slot| slot.file.write_all_at(&piece, slot.offset + at))?;
        at += piece.len() as u64;
    }
    Ok(slot.and_then(|slot| service.mark(Held { label, bytes, slot })).map_err(|error| error.to_string()))
}
