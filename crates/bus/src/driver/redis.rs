//! Carries packets between hubs through Redis's publish and subscribe, so the server keeps no key.
//!
//! Redis drops what a subscriber misses, and sessions send that again. Channels are named after a hash of the secret,
//! and each post is encrypted. One that is replayed is a piece that has arrived already, or is for a hub that is gone.

use std::io;
use std::rc::Rc;
use std::time::Duration;

use futures_util::StreamExt;
use redis::aio::{MultiplexedConnection, PubSubStream};
use redis::{AsyncConnectionConfig, Client, RedisResult};
use runyard_core::secret::Secret;
use runyard_wire::posts::{self, Opener, Sealer};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tokio::task::spawn_local;
use tokio::time::{Instant, interval, sleep, timeout};

use super::{HubDriver, backoff};
use crate::HubId;
use crate::requests::WorkerNotice;
use crate::session::Packet;

/// A hub hears its own roll call, so one that hears nothing for three of them has lost its subscription.
const ROLL_CALL: Duration = Duration::from_secs(5);
/// How long the server has to come up, and to answer.
const REDIS_TIMEOUT: Duration = Duration::from_secs(10);
/// How long workers wait to learn of the hubs that were there first.
const INTRODUCTIONS: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
enum RedisMessage {
    RollCall(HubId),
    Packet(Packet),
}

struct RedisServer {
    client: Client,
    secret: Secret,
    /// For roll calls. Each hub's own adds its id.
    channel: String,
}

/// One connection for posts, with a key of its own.
struct Publisher {
    connection: MultiplexedConnection,
    sealer: Sealer,
}

impl RedisServer {
    fn new(client: Client, secret: &Secret) -> Self {
        Self { client, secret: secret.clone(), channel: format!("runyard:{}", posts::channel(secret)) }
    }

    fn channel_of(&self, hub: HubId) -> String {
        format!("{}:{hub:016x}", self.channel)
    }

    async fn connect(&self, hub: HubId) -> RedisResult<(Publisher, PubSubStream)> {
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(REDIS_TIMEOUT))
            .set_response_timeout(Some(REDIS_TIMEOUT));
        let connection = self.client.get_multiplexed_async_connection_with_config(&config).await?;
        let publisher =
            Publisher { connection, sealer: Sealer::new(&self.secret).map_err(io::Error::other)? };
        let mut subscriber = self.client.get_async_pubsub().await?;
        // In this order, so that no answer to a roll call can be missed.
        subscriber.subscribe(self.channel_of(hub)).await?;
        subscriber.subscribe(&self.channel).await?;
        Ok((publisher, subscriber.into_on_message()))
    }

    /// Returns how many have heard each.
    async fn publish(
        &self,
        publisher: &mut Publisher,
        posts: impl IntoIterator<Item = RedisMessage>,
    ) -> RedisResult<Vec<usize>> {
        let mut pipeline = redis::pipe();
        for post in posts {
            let channel = if let RedisMessage::Packet(packet) = &post {
                self.channel_of(packet.to)
            } else {
                self.channel.clone()
            };
            pipeline.publish(channel, publisher.sealer.seal(&post).map_err(io::Error::other)?);
        }
        pipeline.query_async(&mut publisher.connection).await
    }
}

impl HubDriver {
    pub(super) fn start_redis(self: &Rc<Self>, url: &str, secret: &Secret) -> Result<(), String> {
        self.with(|state| state.hub.has_one_inbox = true);
        spawn_local(self.clone().keep_redis(RedisServer::new(super::redis_url::client(url)?, secret)));
        Ok(())
    }

    async fn keep_redis(self: Rc<Self>, server: RedisServer) {
        let name = server.client.get_connection_info().addr().to_string();
        let (mut pauses, mut lost_at, mut has_warned) = (backoff(), Instant::now(), false);
        loop {
            let connected = timeout(2 * REDIS_TIMEOUT, server.connect(self.id)).await;
            let outcome = match connected.unwrap_or_else(|elapsed| Err(io::Error::from(elapsed).into())) {
                Ok((publisher, posts)) => self.carry_posts(&server, publisher, posts).await,
                Err(error) => Err(error),
            };
            match outcome {
                Ok(()) => (pauses, lost_at, has_warned) = (backoff(), Instant::now(), false),
                Err(error) if has_warned || (error.is_io_error() && lost_at.elapsed() < REDIS_TIMEOUT) => {}
                Err(error) => {
                    has_warned = true;
                    let trouble = format!("the bus cannot use Redis at {name}: {error}");
                    self.with(|state| {
                        state.hub.tell_all(&WorkerNotice::Warning {
                            message: format!("{trouble}; it keeps trying"),
                        });
                        state.redis_start.get_or_insert(Err(trouble));
                    });
                }
            }
            sleep(pauses.next().unwrap_or_default()).await;
        }
    }

    /// Fails if the connection was never of use, and otherwise returns when it is lost.
    async fn carry_posts(
        self: &Rc<Self>,
        server: &RedisServer,
        mut publisher: Publisher,
        mut posts: PubSubStream,
    ) -> RedisResult<()> {
        let hubs =
            server.publish(&mut publisher, [RedisMessage::RollCall(self.id)]).await?.iter().sum::<usize>();
        let (carrier, mut queue) = mpsc::unbounded_channel();
        self.with(|state| state.redis = Some(carrier));
        let driver = self.clone();
        spawn_local(async move {
            let heard = timeout(
                INTRODUCTIONS,
                driver.until(|state| (state.hub.hubs_heard() + 1 >= hubs).then_some(())),
            )
            .await;
            if heard.is_err() {
                tracing::debug!(hubs, "going on before every hub was heard through Redis");
            }
            driver.with(|state| state.redis_start = Some(Ok(())));
        });

        let reading = async {
            let mut opener = Opener::new(&server.secret);
            while let Ok(Some(post)) = timeout(3 * ROLL_CALL, posts.next()).await {
                match opener.open(post.get_payload_bytes()) {
                    Ok(RedisMessage::RollCall(hub)) => self.with(|state| state.hub.on_carrier(hub)),
                    Ok(RedisMessage::Packet(packet)) => self.receive(packet),
                    Err(_) => tracing::debug!("a message from Redis does not open with the secret"),
                }
            }
        };
        let writing = async {
            let (mut roll_calls, mut packets) = (interval(ROLL_CALL), Vec::new());
            roll_calls.reset();
            loop {
                let roll_call = tokio::select! {
                    _ = queue.recv_many(&mut packets, 16) => None,
                    _ = roll_calls.tick() => Some(RedisMessage::RollCall(self.id)),
                };
                let posts = packets.drain(..).map(RedisMessage::Packet).chain(roll_call);
                if let Err(error) = server.publish(&mut publisher, posts).await {
                    return tracing::debug!(%error, "the connection to Redis is lost");
                }
            }
        };
        tokio::select! { () = reading => {}, () = writing => {} }
        self.with(|state| state.redis = None);
        Ok(())
    }
}
