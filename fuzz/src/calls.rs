//! What a Python `Executor` sends to its broker.

use crate::caller_message::decode;

/// A stream gives the same messages wherever a read cuts it.
pub fn calls(input: &[u8]) {
    let count = |unread: &mut &[u8]| std::iter::from_fn(|| decode(unread)).count();
    let mut whole = input;
    let expected = count(&mut whole);

    let cut = input.last().map_or(0, |place| usize::from(*place) % input.len());
    let mut first = &input[..cut];
    let early = count(&mut first);
    let mut second = &input[cut - first.len()..];
    assert_eq!((early + count(&mut second), second), (expected, whole));
}
