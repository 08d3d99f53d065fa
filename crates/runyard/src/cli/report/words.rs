//! Text as the page shows it.

use jiff::SignedDuration;

use crate::cli::print;

const NODES_NAMED: usize = 4;
const LINE_CHARS: usize = 1_000;

/// Text from a job or a worker, with no escape codes and of a bounded length.
pub(super) fn text(text: &str) -> String {
    let mut text = print::visible(text);
    if let Some((end, _)) = text.char_indices().nth(LINE_CHARS) {
        text.replace_range(end.., "…");
    }
    text
}

pub(super) fn some_of<'a>(names: impl ExactSizeIterator<Item = &'a str>) -> String {
    let more = names.len().saturating_sub(NODES_NAMED);
    let named = text(&names.take(NODES_NAMED).collect::<Vec<_>>().join(", "));
    if more == 0 { named } else { format!("{named} and {more} more") }
}

pub(super) fn duration(seconds: f64) -> String {
    print::duration(SignedDuration::from_millis((seconds * 1e3) as i64))
}
