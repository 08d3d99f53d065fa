//! Takes colours and moves of the cursor out of what workers wrote to a terminal.

use std::collections::HashMap;
use std::io;

use anstream::adapter::StripBytes;
use runyard_core::event::Event;
use runyard_core::streams::{Origin, Streams};

pub(super) struct PlainText<'a> {
    to: &'a mut dyn Streams,
    /// For stdout and stderr.
    is_wanted: [bool; 2],
    strippers: HashMap<Origin, StripBytes>,
}

impl<'a> PlainText<'a> {
    pub fn new(to: &'a mut dyn Streams, is_wanted: [bool; 2]) -> Self {
        Self { to, is_wanted, strippers: HashMap::new() }
    }
}

impl Streams for PlainText<'_> {
    fn output(&mut self, origin: Origin, bytes: &[u8]) -> io::Result<()> {
        if self.is_wanted.get(origin.stream as usize) != Some(&true) {
            return self.to.output(origin, bytes);
        }
        let pieces = Vec::from_iter(self.strippers.entry(origin).or_default().strip_next(bytes));
        self.to.output(origin, &pieces.concat())
    }

    fn close(&mut self, origin: Origin) -> io::Result<()> {
        self.strippers.remove(&origin);
        self.to.close(origin)
    }

    fn event(&mut self, event: &Event) -> io::Result<()> {
        self.to.event(event)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.to.flush()
    }
}
