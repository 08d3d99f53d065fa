//! The handshake, signed frames, and the messages that they carry.

use runyard_core::secret::Secret;
use runyard_proto::control::{AgentMessage, LeaderMessage};
use runyard_tasks::{calls, protocol};
use runyard_wire::{Link, Purpose, authenticate, connect};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, duplex, join};

pub fn wire(input: &[u8]) {
    let secret = Secret::new("sixteen letters.").unwrap();
    tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(async {
        assert!(
            authenticate(join(input, Vec::new()), &secret).await.is_err(),
            "a dialler got in with no secret"
        );
        assert!(connect(join(input, Vec::new()), &secret, Purpose::Control).await.is_err());
        damaged_frames(input, &secret).await;
    });
    json::<AgentMessage>(input);
    json::<LeaderMessage>(input);
    packed::<Vec<protocol::ToRunner>>(input);
    packed::<Vec<protocol::FromRunner>>(input);
    packed::<Vec<calls::CallerRequest>>(input);
    packed::<Vec<calls::Reply>>(input);
}

/// Each pair of bytes flips bits at one place of a stream. Just the frames before the first change arrive.
async fn damaged_frames(input: &[u8], secret: &Secret) {
    const FRAMES: usize = 4;
    let (dialler, mut listener) = duplex(1 << 16);

    let (dialled, authenticated) =
        tokio::join!(Link::connect(dialler, secret, Purpose::Control), authenticate(&mut listener, secret));
    let (mut sender, keys) = (dialled.unwrap().sender, authenticated.unwrap().1);
    for number in 0..FRAMES {
        sender.send(&number).await.unwrap();
    }
    sender.close().await.unwrap();
    let mut sent = Vec::new();
    listener.read_to_end(&mut sent).await.unwrap();

    let mut damaged = sent.clone();
    input.as_chunks().0.iter().take(3).for_each(|[at, bits]| damaged[usize::from(*at) % sent.len()] ^= bits);
    let intact = sent.iter().zip(&damaged).take_while(|(sent, damaged)| sent == damaged).count();
    let (mut receiver, _) = keys.attach(&damaged[..], Vec::new());
    for number in 0..intact / (sent.len() / FRAMES) {
        assert_eq!(receiver.receive::<usize>().await.unwrap(), number);
    }
    assert!(receiver.receive::<usize>().await.is_err());
}

fn json<T: Serialize + DeserializeOwned + PartialEq + std::fmt::Debug>(input: &[u8]) {
    let Ok(message) = serde_json::from_slice::<T>(input) else { return };
    assert_eq!(serde_json::from_slice::<T>(&serde_json::to_vec(&message).unwrap()).unwrap(), message);
}

pub fn packed<T: Serialize + DeserializeOwned>(input: &[u8]) {
    let Ok(message) = postcard::from_bytes::<T>(input) else { return };
    let bytes = postcard::to_stdvec(&message).unwrap();
    assert_eq!(postcard::to_stdvec(&postcard::from_bytes::<T>(&bytes).unwrap()).unwrap(), bytes);
}
