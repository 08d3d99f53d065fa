//! Splits batches of messages into frames.

/// A batch is sent in frames of about this much payload.
const FRAME_BYTES: usize = 1 << 20;
const FRAME_ENTRIES: usize = 4_096;

/// Splits a batch so that no frame passes the wire's limit unless one payload does.
pub fn frames<T>(mut batch: &[T], payload: impl Fn(&T) -> usize) -> impl Iterator<Item = &[T]> {
    std::iter::from_fn(move || {
        let sizes = batch.iter().take(FRAME_ENTRIES).scan(0, |bytes, entry| {
            *bytes += payload(entry);
            Some(*bytes)
        });
        let count = sizes.take_while(|bytes| *bytes <= FRAME_BYTES).count().max(1);
        batch.split_off(..count)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_payloads_get_frames_of_their_own() {
        let batch = [1, 2, 5 * FRAME_BYTES, FRAME_BYTES - 1, 1, 1];
        assert_eq!(Vec::from_iter(frames(&batch, |bytes| *bytes).map(<[_]>::len)), [2, 1, 2, 1]);
    }
}
