//! The bus's frames, the messages and requests in them, and the packets of a session.

use bytes::Buf;

use crate::address::SocketAddress;
use crate::frames::{FrameDecoder, WriteQueue};
use crate::links::packed;
use crate::peer_messages::{Envelope, PeerMessage};
use crate::requests::{WorkerHello, WorkerRequest};
use crate::session::{Packet, Session, WINDOW_BYTES};

pub fn bus(input: &[u8]) {
    // However the bytes are cut, the frames that come out make up the same bytes.
    let (mut decoder, mut write_queue) = (FrameDecoder::default(), WriteQueue::default());
    for piece in input.chunks(input.last().map_or(1, |size| usize::from(*size) + 1)) {
        decoder.buffer().extend_from_slice(piece);
        while let Some(frame) = decoder.next() {
            write_queue.push_frame(frame.form, &frame.head, &frame.body);
        }
    }
    assert!(input.starts_with(&write_queue.copy_to_bytes(write_queue.remaining())));

    if let Err(message) = String::from_utf8_lossy(input).parse::<SocketAddress>() {
        assert!(message.contains("tcp://HOST:PORT"));
    }
    packed::<PeerMessage>(input);
    let _ = postcard::from_bytes::<Envelope<'_>>(input);
    let _ = (serde_json::from_slice::<WorkerHello>(input), serde_json::from_slice::<WorkerRequest>(input));

    let (mut session, mut rest) = (Session::new(0, WINDOW_BYTES), input);
    while let Ok((packet, after)) = postcard::take_from_bytes::<Packet>(rest) {
        session.unsent.push_frame(0, b"head", &"body".into());
        let queued = session.flush();
        session.receive(packet);
        while session.next_packet(1, 2).is_some() {}
        assert!(session.acknowledged_bytes <= queued);
        rest = after;
    }
}
