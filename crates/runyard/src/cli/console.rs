//! Shows many workers' output on one stdout and stderr, in whole lines.
//!
//! A line that has no end yet is held back. A progress bar is shown at once, and a prompt after a moment; if another
//! worker then writes, that line is ended first, so lines of different workers never mix.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use memchr::memmem;
use runyard_core::Plan;
use runyard_core::event::{Event, EventKind};
use runyard_core::streams::{Origin, Stream, Streams};
use runyard_core::terminal::{erased_rows, leading_controls};

use super::raw_stdio::RawStdio;
use super::region::{LowerBars, Piece, Region};
use super::reporter::Terminal;
use crate::Reporter;

const PROMPT_AFTER: Duration = Duration::from_millis(400);
const HIDE_CURSOR: &[u8] = b"\x1b[?25l";
const SHOW_CURSOR: &[u8] = b"\x1b[?25h";
const HELD_BYTES: usize = 16 << 20;
const BUFFER_BYTES: usize = 64 << 10;

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Style {
    /// No `[RANK] `.
    pub raw: bool,
    /// Only one rank's output is shown.
    pub one_rank: bool,
    /// A reader that has gone is no error: the run goes on, and the record has it all.
    pub outlives_reader: bool,
}

impl Style {
    /// For the command that has started the run.
    pub const FOREGROUND: Self = Self { raw: false, one_rank: false, outlives_reader: true };
}

#[derive(Debug, Default)]
struct Unfinished {
    held: Vec<u8>,
    since: Option<Instant>,
    /// It grew since the last flush, so its end may be on the way.
    growing: bool,
    /// Its start was shown, and then ended by another worker's line.
    cut: bool,
    /// It is a progress bar, and another worker's has taken its place.
    replaced: Vec<u8>,
}

/// A line that is on the screen without its newline.
#[derive(Debug, Clone, Copy)]
struct Open {
    origin: Origin,
    after_return: bool,
    /// It has been redrawn, so it is a progress bar.
    is_bar: bool,
}

pub(super) struct Console<W> {
    style: Style,
    many_workers: bool,
    /// stdout and stderr. None once its reader has gone.
    outs: [Option<W>; 2],
    /// Both go to the same terminal or file.
    one_screen: bool,
    is_terminal: [bool; 2],
    /// A worker that is killed would leave it so.
    has_hidden_cursor: [bool; 2],
    /// Bytes for one of `outs`. They are written before any for the other, which keeps the order.
    buffer: (Stream, Vec<u8>),
    unfinished: BTreeMap<Origin, Unfinished>,
    open: [Option<Open>; 2],
    regions: [Region; 2],
    /// With the time of the last output.
    lower_bars: BTreeMap<Origin, (LowerBars, Instant)>,
    /// The bars below all else, by their distance from the cursor. Workers share these rows.
    footer: BTreeMap<usize, (Origin, Vec<u8>)>,
    /// While the footer is on the screen.
    footer_eraser: Option<(Stream, &'static [u8])>,
    /// By rank and stream, in place of `[RANK] `.
    prefixes: BTreeMap<(u32, Stream), String>,
    tells_news: bool,
    terminal: Arc<Terminal>,
}

impl Console<RawStdio> {
    pub fn standard(plan: &Plan, style: Style, terminal: Arc<Terminal>, stdio: [RawStdio; 2]) -> Self {
        let one_screen = stdio[0].is_same_file(&stdio[1]);
        // Lines of tasks come with their own prefixes.
        let many_workers = plan.tasks.is_none() && plan.workers().unwrap_or(plan.nodes()) > 1;
        Self {
            is_terminal: stdio.each_ref().map(RawStdio::is_terminal),
            ..Self::new(stdio, one_screen, many_workers, style, terminal)
        }
    }
}

impl<W: Write> Console<W> {
    fn new(
        outs: [W; 2],
        one_screen: bool,
        many_workers: bool,
        style: Style,
        terminal: Arc<Terminal>,
    ) -> Self {
        let (buffer, unfinished) = ((Stream::Stdout, Vec::new()), BTreeMap::new());
        Self {
            style,
            many_workers,
            outs: outs.map(Some),
            one_screen,
            is_terminal: [false; 2],
            has_hidden_cursor: [false; 2],
            buffer,
            unfinished,
            open: [None; 2],
            regions: Default::default(),
            lower_bars: BTreeMap::new(),
            footer: BTreeMap::new(),
            footer_eraser: None,
            prefixes: BTreeMap::new(),
            tells_news: !style.raw,
            terminal,
        }
    }

    pub fn without_news(self) -> Self {
        Self { tells_news: false, ..self }
    }

    pub fn set_prefix(&mut self, origin: Origin, prefix: String) {
        self.many_workers |= !prefix.is_empty();
        self.prefixes.insert((origin.rank, origin.stream), prefix);
    }

    pub fn warn(&self, message: &str) {
        self.terminal.warn(message);
    }

    /// With one worker to show, its bytes pass through unchanged.
    fn is_exact(&self) -> bool {
        !self.many_workers || (self.style.raw && self.style.one_rank)
    }

    fn screen(&self, stream: Stream) -> usize {
        if self.one_screen { 0 } else { stream as usize }
    }

    fn buffer_for(&mut self, stream: Stream) -> io::Result<&mut Vec<u8>> {
        self.erase_footer()?;
        if self.buffer.0 != stream || self.buffer.1.len() >= BUFFER_BYTES {
            self.write_buffer()?;
            self.buffer.0 = stream;
        }
        Ok(&mut self.buffer.1)
    }

    fn erase_footer(&mut self) -> io::Result<()> {
        let Some((stream, eraser)) = self.footer_eraser.take() else { return Ok(()) };
        self.buffer_for(stream).map(|buffer| buffer.extend(eraser))
    }

    /// Leaves the cursor where it was.
    fn paint_footer(&mut self) -> io::Result<()> {
        let Some(stream) = self.footer.values().next().map(|(origin, _)| origin.stream) else {
            return Ok(());
        };
        let open = self.open[self.screen(stream)];
        // Nothing goes below a prompt, where the answer is typed.
        if self.footer_eraser.is_some() || open.is_some_and(|open| !open.is_bar) {
            return Ok(());
        }
        let row = |(origin, bar): &(Origin, Vec<u8>)| [self.prefix(*origin).as_bytes(), &bar[..]].concat();
        let rows = Vec::from_iter(self.footer.values().map(row)).join(&b"\r\n"[..]);
        let (height, start, eraser): (_, &[u8], &[u8]) = match open {
            Some(_) => (self.footer.len(), b"\r\n", b"\x1b7\x1b[B\r\x1b[J\x1b8"),
            None => (self.footer.len() - 1, b"\r", b"\r\x1b[J"),
        };
        // Scrolling would spoil the saved place of the cursor, so room is made first, and no row may wrap.
        let room = [b"\x1bD".repeat(height), b"\x1b[A".repeat(height)].concat();
        self.buffer_for(stream)?
            .extend([&room[..], b"\x1b7\x1b[?7l", start, &rows, b"\x1b[?7h\x1b8"].concat());
        self.footer_eraser = Some((stream, eraser));
        Ok(())
    }

    fn remove_from_footer(&mut self, origin: Origin) -> io::Result<()> {
        self.footer.retain(|_, (owner, _)| *owner != origin);
        self.erase_footer()
    }

    /// Takes the newlines that the chosen streams have held as the ends of lines.
    fn release(&mut self, is_chosen: impl Fn(Origin, &LowerBars, Instant) -> bool) -> io::Result<()> {
        let chosen =
            self.lower_bars.iter_mut().filter(|(origin, (bars, last))| is_chosen(**origin, bars, *last));
        let texts = Vec::from_iter(chosen.map(|(origin, (bars, _))| (*origin, bars.release())));
        texts
            .iter()
            .filter(|(_, text)| !text.is_empty())
            .try_for_each(|(origin, text)| self.text(*origin, text))
    }

    fn write_buffer(&mut self) -> io::Result<()> {
        let (stream, bytes) = &mut self.buffer;
        let out = &mut self.outs[*stream as usize];
        let written = out.as_mut().map_or(Ok(()), |out| out.write_all(bytes));
        bytes.clear();
        if let (Err(error), true) = (&written, self.style.outlives_reader) {
            *out = None;
            if error.kind() != io::ErrorKind::BrokenPipe {
                self.terminal.warn(&format!(
                    "cannot write to {}: {error}; `runyard logs` has the output",
                    stream.name()
                ));
            }
            return Ok(());
        }
        written
    }

    /// Ends the open line on the screen that `stream` goes to.
    fn end_line(&mut self, stream: Stream) -> io::Result<()> {
        let screen = self.screen(stream);
        let mut region = std::mem::take(&mut self.regions[screen]);
        let rows = region.below + 1;
        if let Some(Open { origin, is_bar, .. }) = self.open[screen].take() {
            // A bar that has cleared itself leaves no line.
            if is_bar
                && self.is_on_terminal(origin.stream)
                && rows == 1
                && region.row().trim_ascii().is_empty()
            {
                return self.buffer_for(origin.stream).map(|buffer| buffer.extend(region.erase()));
            }
            self.unfinished.entry(origin).or_default().cut = true;
            // One worker's stdout may be data, to which nothing is added.
            self.buffer_for(if self.is_exact() { stream } else { origin.stream })?.extend(b"\n".repeat(rows));
        }
        Ok(())
    }

    fn is_on_terminal(&self, stream: Stream) -> bool {
        self.is_terminal[stream as usize]
    }

    /// Whether `bytes` erase progress bars, which may take several lines, and draw them again.
    fn is_redraw(&self, origin: Origin, bytes: &[u8]) -> bool {
        self.is_on_terminal(origin.stream) && erased_rows(bytes).is_some()
    }

    fn prefix(&self, origin: Origin) -> String {
        match self.prefixes.get(&(origin.rank, origin.stream)) {
            _ if self.is_exact() || self.style.raw => String::new(),
            Some(prefix) => prefix.clone(),
            None => format!("[{}] ", origin.rank),
        }
    }

    /// On a terminal, whole lines go above the progress bars of another worker or stream, which stay last.
    ///
    /// tqdm clears its bar on stderr for a line on stdout, and the record cannot keep the order of such close writes.
    fn show(&mut self, origin: Origin, bytes: &[u8]) -> io::Result<()> {
        let screen = self.screen(origin.stream);
        let are_lines = || bytes.ends_with(b"\n") && erased_rows(bytes).is_none();
        let is_lifted = |open: &mut Open| open.is_bar && open.origin != origin && are_lines();
        let is_terminal = self.is_on_terminal(origin.stream);
        let Some(bar) = self.open[screen].take_if(|open| is_terminal && is_lifted(open)) else {
            return self.show_at_cursor(origin, bytes);
        };
        let mut region = std::mem::take(&mut self.regions[screen]);
        self.buffer_for(bar.origin.stream)?.extend(region.erase());
        self.show_at_cursor(origin, bytes)?;
        let painted = region.repaint(&self.prefix(bar.origin));
        (self.open[screen], self.regions[screen]) = (Some(bar), region);
        self.buffer_for(bar.origin.stream).map(|buffer| buffer.extend(painted))
    }

    fn show_at_cursor(&mut self, origin: Origin, bytes: &[u8]) -> io::Result<()> {
        let Some(&last) = bytes.last() else { return Ok(()) };
        let (screen, is_terminal) = (self.screen(origin.stream), self.is_on_terminal(origin.stream));
        let controls = |bytes: &[u8]| if is_terminal { leading_controls(bytes).length } else { 0 };
        self.has_hidden_cursor[origin.stream as usize] |=
            is_terminal && memmem::find(bytes, HIDE_CURSOR).is_some();
        if controls(bytes) == bytes.len() && !self.is_open(origin) && leading_controls(bytes).rows_up == 0 {
            // It starts no line, and must erase none of another worker's.
            let is_harmless = self.is_exact() || [HIDE_CURSOR, SHOW_CURSOR].contains(&bytes);
            return self
                .buffer_for(origin.stream)
                .map(|buffer| buffer.extend(bytes.iter().filter(|_| is_harmless)));
        }
        let last_line = &bytes[memchr::memrchr(b'\n', bytes).map_or(0, |end| end + 1)..];
        let is_redraw = self.is_redraw(origin, bytes);
        let was_bar = self.open[screen].is_some_and(|open| open.origin == origin && open.is_bar);
        let moves_up = is_terminal && leading_controls(last_line).rows_up > 0;
        let is_bar = is_redraw
            || moves_up
            || last_line.contains(&b'\r')
            || (was_bar && last_line.len() == bytes.len());
        match self.open[screen].filter(|open| !self.is_exact() && open.origin != origin) {
            // Every rank's bars share one place, or they would scroll all else away.
            Some(open)
                if is_terminal
                    && open.is_bar
                    && (is_redraw || (is_bar && last_line.len() == bytes.len())) =>
            {
                self.open[screen] = None;
                let mut region = std::mem::take(&mut self.regions[screen]);
                self.unfinished.entry(open.origin).or_default().replaced = region.row();
                self.buffer_for(open.origin.stream)?.extend(region.erase());
            }
            Some(_) => self.end_line(origin.stream)?,
            None => {}
        }
        let confined = is_terminal.then(|| self.regions[screen].confine(origin, bytes));
        let is_ended = last_line.len() < bytes.len() && controls(last_line) == last_line.len();
        let is_above_others = self.regions[screen].below > 0;
        let still_open = (!is_ended || is_above_others).then_some(Open {
            origin,
            after_return: is_ended || last == b'\r',
            is_bar,
        });
        let mut open = std::mem::replace(&mut self.open[screen], still_open).map(|open| open.after_return);
        let bytes = confined.as_deref().filter(|_| !self.is_exact()).unwrap_or(bytes);
        if self.is_exact() || self.style.raw {
            return self.buffer_for(origin.stream).map(|buffer| buffer.extend(bytes));
        }
        let prefix = self.prefix(origin);
        let buffer = self.buffer_for(origin.stream)?;
        let mut start = 0;
        for end in memchr::memchr2_iter(b'\n', b'\r', bytes).map(|end| end + 1).chain([bytes.len()]) {
            let piece = &bytes[std::mem::replace(&mut start, end)..end];
            let (erasure, piece) = piece.split_at(controls(piece));
            buffer.extend(erasure);
            // A carriage return goes back over the prefix, so each redraw brings its own.
            let needs_prefix = match open {
                None => !piece.is_empty(),
                Some(after_return) => after_return && !matches!(piece, b"" | b"\n" | b"\r"),
            };
            if needs_prefix {
                buffer.extend(prefix.as_bytes());
            }
            buffer.extend(piece);
            open = piece.ends_with(b"\r").then_some(true);
        }
        Ok(())
    }

    fn show_held(&mut self, origin: Origin) -> io::Result<()> {
        let Some(unfinished) = self.unfinished.get_mut(&origin) else { return Ok(()) };
        unfinished.since = None;
        let held = std::mem::take(&mut unfinished.held);
        self.show(origin, &held)
    }

    fn is_open(&self, origin: Origin) -> bool {
        self.open[self.screen(origin.stream)].is_some_and(|open| open.origin == origin)
    }

    /// Leaves stderr at the start of a line, for runyard's own words.
    pub fn finish(&mut self) -> io::Result<()> {
        self.release(|_, _, _| true)?;
        self.footer.clear();
        self.erase_footer()?;
        Vec::from_iter(self.unfinished.keys().copied())
            .into_iter()
            .try_for_each(|origin| self.close(origin))?;
        if !self.style.raw {
            self.end_line(Stream::Stderr)?;
        }
        for (stream, is_hidden) in Stream::ALL.into_iter().zip(self.has_hidden_cursor) {
            self.buffer_for(stream)?.extend(SHOW_CURSOR.iter().filter(|_| is_hidden));
        }
        self.write_buffer()
    }

    fn text(&mut self, origin: Origin, mut bytes: &[u8]) -> io::Result<()> {
        if !self.footer.is_empty() && bytes.contains(&b'\n') {
            self.remove_from_footer(origin)?;
        }
        // Only a whole line can go above the bar of the other stream.
        let meets_bar = self.is_on_terminal(origin.stream)
            && !self.style.raw
            && self.open[self.screen(origin.stream)].is_some_and(|open| open.is_bar && open.origin != origin);
        if self.is_exact() && !meets_bar {
            self.show_held(origin)?;
            return self.show(origin, bytes);
        }
        if std::mem::take(&mut self.unfinished.entry(origin).or_default().cut) && !self.is_exact() {
            bytes = bytes.strip_prefix(b"\n").unwrap_or(bytes);
        }
        let replaced = std::mem::take(&mut self.unfinished.entry(origin).or_default().replaced);
        if let Some(rest) = bytes.strip_prefix(b"\n").filter(|_| !replaced.is_empty()) {
            self.show(origin, &[&replaced[..], b"\n"].concat())?;
            bytes = rest;
        }
        if self.is_redraw(origin, bytes) {
            self.show_held(origin)?;
            return self.show(origin, bytes);
        }
        let (whole, rest) = bytes.split_at(memchr::memrchr(b'\n', bytes).map_or(0, |end| end + 1));
        if !whole.is_empty() {
            self.unfinished.entry(origin).or_default().held.extend(whole);
            self.show_held(origin)?;
        }
        let unfinished = self.unfinished.entry(origin).or_default();
        unfinished.held.extend(rest);
        unfinished.growing = true;
        unfinished.since = unfinished.since.or((!rest.is_empty()).then(Instant::now));
        if unfinished.held.len() > HELD_BYTES || rest.contains(&b'\r') || self.is_open(origin) {
            self.show_held(origin)?;
        }
        Ok(())
    }
}

impl<W: Write> Streams for Console<W> {
    fn output(&mut self, origin: Origin, bytes: &[u8]) -> io::Result<()> {
        if self.style.raw || !self.is_on_terminal(origin.stream) {
            return self.text(origin, bytes);
        }
        // A bar that has ended stays above what its worker prints next.
        self.release(|other, bars, _| other != origin && other.rank == origin.rank && !bars.has_found_any)?;
        let now = Instant::now();
        let (bars, last) = self.lower_bars.entry(origin).or_insert_with(|| (LowerBars::default(), now));
        *last = now;
        for piece in bars.split(bytes) {
            match piece {
                Piece::Text(text) => self.text(origin, &text)?,
                Piece::Below(row, bar) => {
                    self.erase_footer()?;
                    self.footer.insert(row, (origin, bar));
                    self.footer.retain(|_, (_, bar)| !bar.trim_ascii().is_empty());
                }
            }
        }
        Ok(())
    }

    fn close(&mut self, origin: Origin) -> io::Result<()> {
        self.release(|other, _, _| other == origin)?;
        self.lower_bars.remove(&origin);
        self.remove_from_footer(origin)?;
        self.show_held(origin)?;
        if !self.is_exact() && self.is_open(origin) {
            self.end_line(origin.stream)?;
        }
        self.unfinished.remove(&origin);
        Ok(())
    }

    fn event(&mut self, event: &Event) -> io::Result<()> {
        let is_repeat = |message| !self.terminal.is_new_warning(message);
        match &event.kind {
            EventKind::Gathered { workers, .. } => self.many_workers |= *workers > 1,
            EventKind::Warning { message } if !self.tells_news || is_repeat(message) => {}
            news if news.is_news() && self.tells_news => {
                self.release(|_, bars, _| !bars.has_found_any)?;
                self.end_line(Stream::Stderr)?;
                writeln!(self.buffer_for(Stream::Stderr)?, "runyard: {news}")?;
            }
            _ => {}
        }
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.release(|_, _, last| last.elapsed() >= PROMPT_AFTER)?;
        let is_prompt = |(origin, line): (&Origin, &mut Unfinished)| {
            let has_rested = !std::mem::take(&mut line.growing);
            (has_rested && line.since.is_some_and(|since| since.elapsed() >= PROMPT_AFTER)).then_some(*origin)
        };
        let prompts: Vec<Origin> = self.unfinished.iter_mut().filter_map(is_prompt).collect();
        prompts.into_iter().try_for_each(|origin| self.show_held(origin))?;
        self.paint_footer()?;
        self.write_buffer()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What stdout holds after these writes, each a rank and its bytes.
    fn shown(many_workers: bool, writes: &[(u32, &str)]) -> String {
        shown_on(false, many_workers, writes)
    }

    fn shown_on(is_terminal: bool, many_workers: bool, writes: &[(u32, &str)]) -> String {
        let mut console =
            Console::new([Vec::new(), Vec::new()], false, many_workers, Style::default(), Arc::default());
        console.is_terminal = [is_terminal; 2];
        for (rank, text) in writes {
            console
                .output(Origin { attempt: 0, rank: *rank, stream: Stream::Stdout }, text.as_bytes())
                .unwrap();
        }
        console.release(|_, _, _| true).unwrap();
        console.paint_footer().unwrap();
        console.write_buffer().unwrap();
        String::from_utf8(console.outs[0].take().unwrap()).unwrap()
    }

    #[test]
    fn pieces_are_joined_into_whole_lines() {
        assert_eq!(
            shown(true, &[(0, "a"), (1, "x\ny"), (0, "b\n\nc"), (1, "z\r\n")]),
            "[1] x\n[0] ab\n[0] \n[1] yz\r\n"
        );
    }

    #[test]
    fn a_progress_bar_shows_at_once_and_gives_way() {
        assert_eq!(shown(true, &[(0, "\r10%"), (0, "\r20%")]), "[0] \r[0] 10%\r[0] 20%");
        assert_eq!(
            shown(true, &[(0, "10%\r"), (1, "x\n"), (0, "20%\r"), (0, "\n")]),
            "[0] 10%\r\n[1] x\n[0] 20%\r\n"
        );
        assert_eq!(
            shown(true, &[(0, "done\r"), (1, "x\n"), (0, "\nnext\n")]),
            "[0] done\r\n[1] x\n[0] next\n"
        );
    }

    #[test]
    fn bars_of_several_lines_replace_each_other_and_erase_no_other_line() {
        let [erase, up] = ["\r\x1b[2K", "\x1b[1A\x1b[2K"];
        let redraw = format!("{erase}{up}a\nb");
        let first = format!("[0] {erase}\x1b[2K[0] a\n[0] b");
        let after = |write: (u32, &str), then: &[(u32, &str)]| {
            let shown = shown_on(true, true, &[&[(0, redraw.as_str()), write], then].concat());
            shown.strip_prefix(&first).unwrap().to_owned()
        };
        assert_eq!(after((0, &redraw), &[]), format!("{erase}{up}[0] a\n[0] b"));
        let lifted = format!("\x1b[A\r\x1b[J[1] x\n[0] \x1b[2Ka\n[0] b{erase}{up}[0] a\n[0] b");
        assert_eq!(after((1, "x\n"), &[(0, &redraw)]), lifted);
        assert_eq!(after((1, &redraw), &[]), format!("\x1b[A\r\x1b[J{}", first.replace("[0]", "[1]")));
    }

    #[test]
    fn a_bar_that_ends_after_another_has_replaced_it_keeps_its_last_state() {
        let shown = shown_on(true, true, &[(0, "\ra"), (1, "\rb"), (0, "\n"), (1, "\n")]);
        assert!(shown.ends_with("\r\x1b[J[0] a\n[1] b\n"), "{shown:?}");
    }

    #[test]
    fn a_lower_bar_ends_no_line_however_its_bytes_are_split() {
        let bytes = "\n\rold\x1b[A\n\n\rgone\x1b[A\x1b[A\n\n\r    \r\x1b[A\x1b[A";
        let first = Vec::from_iter(bytes.split_inclusive(['\n', '\r']).map(|piece| (1, piece)));
        let rest = [(1, "\n"), (0, "line\n"), (1, "\rnew\x1b"), (1, "[A")];
        let shown = shown_on(true, true, &[&first[..], &rest].concat());
        assert_eq!(shown, "[0] line\n\x1b7\x1b[?7l\r[1] new\x1b[?7h\x1b8");
    }

    #[test]
    fn a_line_that_comes_in_pieces_goes_above_a_bar() {
        for many_workers in [false, true] {
            let shown = shown_on(true, many_workers, &[(0, "\rbar"), (1, "done"), (1, "\n")]);
            let plain = shown.replace("[0] ", "").replace("[1] ", "");
            assert_eq!(plain, "\rbar\r\x1b[Jdone\nbar");
        }
    }

    #[test]
    fn one_workers_bytes_pass_unchanged() {
        assert_eq!(shown(false, &[(0, "a\r"), (0, "b")]), "a\rb");
    }
}
