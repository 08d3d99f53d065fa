//! The items of a stage, each with the number that names its task.

use std::borrow::Cow;
use std::ops::Range;

/// Items as bytes, each ended by a NUL, which is the one byte that no argument can hold.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct List {
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl List {
    /// The inverse of [`Self::as_bytes`].
    pub fn from_bytes(bytes: Vec<u8>) -> Self {
        let ends = bytes.iter().enumerate().filter(|(_, byte)| **byte == 0).map(|(at, _)| at + 1).collect();
        Self { bytes, ends }
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }
}

/// The items in such bytes.
pub fn split(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    bytes.split_inclusive(|byte| *byte == 0).map(|item| &item[..item.len() - 1])
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Items {
    /// The stage is one task, which has no item.
    None,
    /// Each number is its own item, padded with zeros to that many digits.
    Numbers(Range<u64>, usize),
    /// Numbered from 0.
    Listed(std::sync::Arc<List>),
}

impl Items {
    pub fn numbers(&self) -> Range<u64> {
        match self {
            Self::None => 0..1,
            Self::Numbers(numbers, _) => numbers.clone(),
            Self::Listed(list) => 0..list.ends.len() as u64,
        }
    }

    /// The items with these numbers, each ended by a NUL.
    pub fn bytes(&self, numbers: Range<u64>) -> Cow<'_, [u8]> {
        match self {
            Self::None => Cow::Borrowed(&[]),
            Self::Numbers(_, digits) => {
                numbers.flat_map(|number| format!("{number:0digits$}\0").into_bytes()).collect()
            }
            Self::Listed(list) => {
                let start_of = |number: u64| number.checked_sub(1).map_or(0, |last| list.ends[last as usize]);
                Cow::Borrowed(&list.bytes[start_of(numbers.start)..start_of(numbers.end)])
            }
        }
    }
}
