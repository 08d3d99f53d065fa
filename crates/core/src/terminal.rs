//! The terminals of a client that follows a run, and the control sequences by which programs redraw on one.

use std::str::FromStr;

/// For stdout and stderr.
pub type Terminals = [Option<Size>; 2];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Size {
    pub columns: u16,
    pub rows: u16,
}

impl std::fmt::Display for Size {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{}x{}", self.columns, self.rows)
    }
}

impl FromStr for Size {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = |(columns, rows): (&str, &str)| {
            Some(Self { columns: columns.parse().ok()?, rows: rows.parse().ok()? })
        };
        text.split_once('x').and_then(parse).ok_or("write columns and rows, like 80x24")
    }
}

/// A sequence that moves the cursor up, erases, or sets a mode such as a hidden cursor.
#[derive(Debug, Clone, Copy)]
pub struct Control {
    pub length: usize,
    pub rows_up: usize,
}

impl Control {
    pub fn at_start_of(bytes: &[u8]) -> Option<Self> {
        let rest = bytes.strip_prefix(b"\x1b[")?;
        let (number, rest) = rest.split_at(rest.iter().position(|byte| !matches!(byte, b'0'..=b'9' | b'?'))?);
        let rows_up = match rest[0] {
            b'A' | b'F' => String::from_utf8_lossy(number).parse::<u16>().unwrap_or(1).max(1),
            b'J' | b'K' | b'h' | b'l' => 0,
            _ => return None,
        };
        Some(Self { length: number.len() + 3, rows_up: rows_up.into() })
    }
}

/// The controls that `bytes` start with, as one.
pub fn leading_controls(bytes: &[u8]) -> Control {
    let mut all = Control { length: 0, rows_up: 0 };
    while let Some(next) = Control::at_start_of(&bytes[all.length..]) {
        all = Control { length: all.length + next.length, rows_up: all.rows_up + next.rows_up };
    }
    all
}

/// If `bytes` start by erasing what was drawn before, as rich does, the rows of that above the cursor.
pub fn erased_rows(bytes: &[u8]) -> Option<usize> {
    let controls = leading_controls(bytes.strip_prefix(b"\r")?);
    (controls.length > 0).then_some(controls.rows_up)
}

/// Whether `bytes` erase and draw again, and add no line.
pub fn only_redraws(bytes: &[u8]) -> bool {
    let rows_up = memchr::memchr_iter(b'\r', bytes).filter_map(|start| erased_rows(&bytes[start..]));
    erased_rows(bytes).is_some() && rows_up.sum::<usize>() >= memchr::memchr_iter(b'\n', bytes).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_redraw_is_told_from_a_new_line() {
        let redraw = "\r\x1b[2K\x1b[1A\x1b[2Kone\ntwo";
        assert!(only_redraws(redraw.as_bytes()) && only_redraws(redraw.repeat(2).as_bytes()));
        for other in ["\r\x1b[2Knews\nbar", "\r50%", "text", "\r\x1b[", ""] {
            assert!(!only_redraws(other.as_bytes()), "{other:?}");
        }
    }
}
