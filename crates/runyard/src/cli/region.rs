//! The rows of a terminal that the last worker to write may redraw. Those above are others', and must stay.

use std::collections::VecDeque;

use runyard_core::streams::Origin;
use runyard_core::terminal::{Control, erased_rows};

const UP: &[u8] = b"\x1b[A";
/// More than any progress bars take.
const ROWS_KEPT: usize = 100;
const ROW_BYTES: usize = 16 << 10;

pub(super) enum Piece {
    /// For the cursor's row and on.
    Text(Vec<u8>),
    /// A bar that is so many rows below the cursor.
    Below(usize, Vec<u8>),
}

/// Takes tqdm's nested and positioned bars out of one stream.
///
/// It draws one with newlines, a carriage return, the bar, and as many moves up. So a newline may end no line.
#[derive(Debug, Default)]
pub(super) struct LowerBars {
    /// Starts with newlines, whose meaning depends on what follows.
    held: Vec<u8>,
    has_text: bool,
    has_returned: bool,
    is_bar: bool,
    pub has_found_any: bool,
}

impl LowerBars {
    pub fn split(&mut self, bytes: &[u8]) -> Vec<Piece> {
        let all = [&std::mem::take(&mut self.held)[..], bytes].concat();
        let (mut rest, mut pieces, mut text) = (&all[..], Vec::new(), Vec::new());
        while let Some(&first) = rest.first() {
            let mut length = memchr::memchr2(b'\n', b'\r', rest).unwrap_or(rest.len()).max(1);
            if first == b'\n' && (self.is_bar || !self.has_text) {
                length = rest.iter().take_while(|byte| **byte == b'\n').count();
                let Some((bar, rows)) = Self::bar_at_start_of(&rest[length..]) else {
                    self.held = rest.to_vec();
                    break;
                };
                if (1..=length).contains(&rows) {
                    self.pass(&rest[..length - rows], &mut text);
                    pieces.extend((!text.is_empty()).then(|| Piece::Text(std::mem::take(&mut text))));
                    pieces.push(Piece::Below(rows, bar.iter().copied().filter(|it| *it != b'\r').collect()));
                    rest = &rest[length + bar.len() + rows * UP.len()..];
                    self.has_found_any = true;
                    continue;
                }
            }
            self.pass(&rest[..length], &mut text);
            rest = &rest[length..];
        }
        pieces.extend((!text.is_empty()).then_some(Piece::Text(text)));
        pieces
    }

    /// The bar and the number of moves up after it, which is 0 for other text. None if it is too early to tell.
    fn bar_at_start_of(bytes: &[u8]) -> Option<(&[u8], usize)> {
        if *bytes.first()? != b'\r' {
            return Some((&[], 0));
        }
        let ends = |at: &usize| matches!(bytes[*at], b'\n' | b'\r') || bytes[*at..].starts_with(UP);
        let Some(end) = (1..bytes.len()).find(ends) else {
            return (bytes.len() > ROW_BYTES).then_some((&[], 0));
        };
        let (bar, rest) = bytes.split_at(end + usize::from(bytes[end] == b'\r'));
        let rows = rest.chunks(UP.len()).take_while(|chunk| *chunk == UP).count();
        (rows > 0 || !UP.starts_with(rest)).then_some((bar, rows))
    }

    fn pass(&mut self, piece: &[u8], text: &mut Vec<u8>) {
        match piece.first() {
            None => {}
            Some(b'\n') => (self.has_text, self.has_returned, self.is_bar) = (false, false, false),
            Some(b'\r') => self.has_returned = true,
            Some(_) => (self.has_text, self.is_bar) = (true, self.has_returned),
        }
        text.extend(piece);
    }

    /// Stops waiting, and returns what was held as ordinary text.
    pub fn release(&mut self) -> Vec<u8> {
        let mut text = Vec::new();
        for byte in std::mem::take(&mut self.held) {
            self.pass(&[byte], &mut text);
        }
        text
    }
}

#[derive(Debug, Default)]
pub(super) struct Region {
    owner: Option<Origin>,
    /// Its rows above the cursor, and below it.
    above: usize,
    pub below: usize,
    /// The rows above the cursor that its last redraw replaced.
    redrawn: usize,
    /// What was last drawn on its last rows.
    rows: VecDeque<Vec<u8>>,
    /// The next text replaces the cursor's row.
    has_returned: bool,
}

impl Region {
    /// Takes note of `bytes`, and returns them with no move of the cursor to rows that are not `origin`'s.
    pub fn confine(&mut self, origin: Origin, mut bytes: &[u8]) -> Vec<u8> {
        if self.owner != Some(origin) {
            *self = Self { owner: Some(origin), rows: [Vec::new()].into(), ..Self::default() };
        }
        self.redrawn = erased_rows(bytes).unwrap_or(0);
        let mut confined = Vec::with_capacity(bytes.len());
        while !bytes.is_empty() {
            let control = Control::at_start_of(bytes);
            let text = || memchr::memchr3(b'\n', b'\r', b'\x1b', bytes).unwrap_or(bytes.len()).max(1);
            let (piece, rest) = bytes.split_at(control.map_or_else(text, |control| control.length));
            let (wanted, allowed) = control.map_or((0, 0), |it| (it.rows_up, it.rows_up.min(self.above)));
            confined.extend(if allowed == wanted { piece.to_vec() } else { UP.repeat(allowed) });
            (self.above, self.below) = (self.above - allowed, self.below + allowed);
            match piece {
                b"\n" => self.go_down(),
                b"\r" => self.has_returned = true,
                _ if control.is_none() || (self.has_returned && piece.ends_with(b"K")) => self.draw(piece),
                _ => {}
            }
            self.has_returned |= wanted > 0;
            bytes = rest;
        }
        confined
    }

    fn go_down(&mut self) {
        if self.below == 0 {
            self.rows.push_back(Vec::new());
            self.rows.drain(..self.rows.len().saturating_sub(ROWS_KEPT));
        }
        (self.above, self.below, self.has_returned) = (self.above + 1, self.below.saturating_sub(1), true);
    }

    fn draw(&mut self, text: &[u8]) {
        let Some(row) = self.rows.iter_mut().nth_back(self.below) else { return };
        if std::mem::take(&mut self.has_returned) {
            row.clear();
        }
        row.extend(text.iter().take(ROW_BYTES.saturating_sub(row.len())));
    }

    /// What was last drawn on the cursor's row.
    pub fn row(&self) -> Vec<u8> {
        self.rows.iter().nth_back(self.below).cloned().unwrap_or_default()
    }

    /// What erases the progress bars around the cursor. The rows above them are no longer the owner's.
    pub fn erase(&mut self) -> Vec<u8> {
        self.above = self.above.min(self.redrawn);
        [&UP.repeat(self.above)[..], b"\r\x1b[J"].concat()
    }

    /// What draws them again after [`Self::erase`], on the rows from the cursor's on.
    pub fn repaint(&self, prefix: &str) -> Vec<u8> {
        let bars = self.rows.iter().rev().take(self.above + 1 + self.below).rev();
        let rows = Vec::from_iter(bars.map(|row| [prefix.as_bytes(), &row[..]].concat()));
        let back = if self.has_returned || self.below > 0 { "\r" } else { "" };
        [&rows.join(&b'\n')[..], &UP.repeat(self.below), back.as_bytes()].concat()
    }
}
