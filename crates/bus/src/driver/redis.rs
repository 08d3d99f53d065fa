//! Carries packets between hubs through Redis's publish and subscribe, so the server keeps no key.
//!
//! Redis drops what a subscriber misses, and sessions send that again. Channels are named after a hash of the secret,
//! and each post is signed. One that is replayed is a piece that has arrived already, or is for a hub that is gone.

use std::rc::Rc;
use std::time::Duration;

use futures_util::StreamExt;
use hmac::{Hmac, KeyInit, Mac};
use redis::aio::{MultiplexedConnection, PubSubStream};
use redis::{AsyncConnectionConfig, Client, RedisResult};
use runyard_core::secret::Secret;
use serde::{Deserialize, Serialize};
use sha2::Sha256;
use tokio::sync::mpsc;
use tokio::task::spawn_local;
use tokio::time::{Instant, interval, timeout};

use super::{Backoff, Driver};
use crate::HubId;
use crate::requests::Notice;
use crate::session::Packet;

/// A hub hears its own roll call, so one that hears nothing for three of them has lost its subscription.
const ROLL_CALL: Duration = Duration::from_secs(5);
/// How long the server has to come up, and to answer.
const PATIENCE: Duration = Duration::from_secs(10);
/// How long workers wait to learn of the hubs that were there first.
const INTRODUCTIONS: Duration = Duration::from_secs(1);
const SIGNATURE_BYTES: usize = 32;

#[derive(Serialize, Deserialize)]
enum Post {
    RollCall(HubId),
    Packet(Packet),
}

struct Server {
    client: Client,
    key: Hmac<Sha256>,
    /// For roll calls. Each hub's own adds its id.
    channel: String,
}

impl Server {
    fn new(client: Client, secret: &Secret) -> Self {
        let keyed = |key: &[u8]| Hmac::<Sha256>::new_from_slice(key).expect("HMAC takes a key of any length");
        let derive =
            |label: &str| keyed(secret.expose().as_bytes()).chain_update(label).finalize().into_bytes();
        let channel = format!("runyard:{}", hex::encode(&derive("redis channel")[..16]));
        Self { client, key: keyed(&derive("redis posts")), channel }
    }

    fn channel_of(&self, hub: HubId) -> String {
        format!("{}:{hub:016x}", self.channel)
    }

    async fn connect(&self, hub: HubId) -> RedisResult<(MultiplexedConnection, PubSubStream)> {
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(PATIENCE))
            .set_response_timeout(Some(PATIENCE));
        let publisher = self.client.get_multiplexed_async_connection_with_config(&config).await?;
        let mut subscriber = self.client.get_async_pubsub().await?;
        // In this order, so that no answer to a roll call can be missed.
        subscriber.subscribe(self.channel_of(hub)).await?;
        subscriber.subscribe(&self.channel).await?;
        Ok((publisher, subscriber.into_on_message()))
    }

    /// Returns how many have heard each.
    async fn publish(
        &self,
        publisher: &mut MultiplexedConnection,
        posts: impl IntoIterator<Item = Post>,
    ) -> RedisResult<Vec<usize>> {
        let mut pipeline = redis::pipe();
        for post in posts {
            let channel = if let Post::Packet(packet) = &post {
                self.channel_of(packet.to)
            } else {
                self.channel.clone()
            };
            let mut signed = postcard::to_stdvec(&post).unwrap_or_default();
            signed.extend(self.key.clone().chain_update(&signed).finalize().into_bytes());
            pipeline.publish(channel, signed);
        }
        pipeline.query_async(publisher).await
    }

    fn open(&self, signed: &[u8]) -> Option<Post> {
        let (post, signature) = signed.split_last_chunk::<SIGNATURE_BYTES>()?;
        self.key.clone().chain_update(post).verify_slice(signature).ok()?;
        postcard::from_bytes(post).ok()
    }
}

impl Driver {
    pub(super) fn start_redis(self: &Rc<Self>, url: &str, secret: &Secret) -> Result<(), String> {
        // No message shows the URL, which may have a password.
        let client = Client::open(url).map_err(|error| {
            format!("cannot use that Redis URL ({error}); write redis://[USER:PASSWORD@]HOST[:PORT]")
        })?;
        spawn_local(self.clone().keep_redis(Server::new(client, secret)));
        Ok(())
    }

    async fn keep_redis(self: Rc<Self>, server: Server) {
        let name = server.client.get_connection_info().addr().to_string();
        let (mut backoff, mut lost_at, mut has_complained) = (Backoff::default(), Instant::now(), false);
        loop {
            let connected = timeout(2 * PATIENCE, server.connect(self.id)).await;
            let outcome = match connected.unwrap_or_else(|elapsed| Err(std::io::Error::from(elapsed).into()))
            {
                Ok((publisher, posts)) => self.carry_posts(&server, publisher, posts).await,
                Err(error) => Err(error),
            };
            match outcome {
                Ok(()) => (backoff, lost_at, has_complained) = (Backoff::default(), Instant::now(), false),
                Err(error) if has_complained || (error.is_io_error() && lost_at.elapsed() < PATIENCE) => {}
                Err(error) => {
                    has_complained = true;
                    let trouble = format!("the bus cannot use Redis at {name}: {error}");
                    self.with(|state| {
                        state
                            .hub
                            .tell_all(&Notice::Warning { message: format!("{trouble}; it keeps trying") });
                        state.redis_start.get_or_insert(Err(trouble));
                    });
                }
            }
            backoff.wait().await;
        }
    }

    /// Fails if the connection was never of use, and otherwise returns when it is lost.
    async fn carry_posts(
        self: &Rc<Self>,
        server: &Server,
        mut publisher: MultiplexedConnection,
        mut posts: PubSubStream,
    ) -> RedisResult<()> {
        let hubs = server.publish(&mut publisher, [Post::RollCall(self.id)]).await?.iter().sum::<usize>();
        let (carrier, mut queue) = mpsc::unbounded_channel();
        self.with(|state| state.redis = Some(carrier));
        let driver = self.clone();
        spawn_local(async move {
            let _ = timeout(
                INTRODUCTIONS,
                driver.until(|state| (state.hub.hubs_heard() + 1 >= hubs).then_some(())),
            )
            .await;
            driver.with(|state| state.redis_start = Some(Ok(())));
        });

        let reading = async {
            while let Ok(Some(post)) = timeout(3 * ROLL_CALL, posts.next()).await {
                match server.open(post.get_payload_bytes()) {
                    Some(Post::RollCall(hub)) => self.with(|state| state.hub.on_carrier(hub)),
                    Some(Post::Packet(packet)) => self.receive(packet),
                    None => {}
                }
            }
        };
        let writing = async {
            let (mut roll_calls, mut packets) = (interval(ROLL_CALL), Vec::new());
            roll_calls.reset();
            loop {
                let roll_call = tokio::select! {
                    _ = queue.recv_many(&mut packets, 16) => None,
                    _ = roll_calls.tick() => Some(Post::RollCall(self.id)),
                };
                let posts = packets.drain(..).map(Post::Packet).chain(roll_call);
                if server.publish(&mut publisher, posts).await.is_err() {
                    return;
                }
            }
        };
        tokio::select! { () = reading => {}, () = writing => {} }
        self.with(|state| state.redis = None);
        Ok(())
    }
}
