//! Shows and files workers' output as another tool would.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use runyard_core::event::{Event, EventKind};
use runyard_core::streams::{Origin, Stream, Streams};
use runyard_record::with_path;

use super::console::Console;
use super::lines::Splitter;
use super::raw_stdio::RawStdio;

/// Output that is held until the event that says where its worker is.
const EARLY_BYTES: usize = 16 << 20;

#[derive(Debug, Clone, Default)]
pub(super) struct WorkerLocation {
    pub node: String,
    pub local_rank: u32,
}

pub(super) type Test<'a> = Box<dyn Fn(&[u8]) -> bool + 'a>;
type Rule<'a> = Box<dyn Fn(Origin, &WorkerLocation) -> OutputRoute<'a> + 'a>;

/// Where one stream of one worker goes.
#[derive(Default)]
pub(super) struct OutputRoute<'a> {
    pub is_shown: bool,
    /// In place of the console's own.
    pub prefix: Option<String>,
    /// Only lines that pass it are shown.
    pub shown_if: Option<Test<'a>>,
    pub files: Vec<PathBuf>,
    /// Lines that pass it also go to that file, with their prefix.
    pub excerpt: Option<(Test<'a>, PathBuf)>,
}

pub(super) struct Router<'a> {
    console: Console<RawStdio>,
    route: Rule<'a>,
    routes: BTreeMap<Origin, OutputRoute<'a>>,
    places: HashMap<u32, WorkerLocation>,
    early: Vec<(Origin, Vec<u8>)>,
    early_bytes: usize,
    splitter: Splitter,
}

impl<'a> Router<'a> {
    pub fn new(
        console: Console<RawStdio>,
        route: impl Fn(Origin, &WorkerLocation) -> OutputRoute<'a> + 'a,
    ) -> Self {
        let (routes, places, early, early_bytes, splitter) = Default::default();
        Self { console, route: Box::new(route), routes, places, early, early_bytes, splitter }
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.release_early(true)?;
        Vec::from_iter(self.routes.keys().copied()).into_iter().try_for_each(|origin| self.close(origin))?;
        self.console.finish()
    }

    fn release_early(&mut self, must: bool) -> io::Result<()> {
        self.early_bytes = 0;
        for (origin, bytes) in std::mem::take(&mut self.early) {
            if must {
                self.places
                    .entry(origin.rank)
                    .or_insert(WorkerLocation { local_rank: origin.rank, ..WorkerLocation::default() });
            }
            self.output(origin, &bytes)?;
        }
        Ok(())
    }

    fn deliver_lines(&mut self, origin: Origin, lines: impl IntoIterator<Item = Vec<u8>>) -> io::Result<()> {
        let Some(route) = self.routes.get(&origin) else { return Ok(()) };
        for line in lines {
            if route.shown_if.as_ref().is_some_and(|test| test(&line)) {
                self.console.output(origin, &line)?;
            }
            if let Some((_, file)) = route.excerpt.as_ref().filter(|(test, _)| test(&line)) {
                append(
                    &self.console,
                    file,
                    &[route.prefix.as_deref().unwrap_or_default().as_bytes(), &line].concat(),
                );
            }
        }
        Ok(())
    }
}

/// The record has it all, so a file that takes no more ends nothing. None is kept open: a run may have thousands.
fn append(console: &Console<RawStdio>, path: &Path, bytes: &[u8]) {
    let write = || File::options().create(true).append(true).open(path)?.write_all(bytes);
    if let Err(error) = write()
        .or_else(|_| path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| write()))
        .map_err(with_path(path))
    {
        console.warn(&format!("cannot write to {error}; `runyard logs` has the output"));
    }
}

impl Streams for Router<'_> {
    fn output(&mut self, origin: Origin, bytes: &[u8]) -> io::Result<()> {
        if origin.stream == Stream::Metrics {
            return Ok(());
        }
        let Some(place) = self.places.get(&origin.rank) else {
            self.early.push((origin, bytes.to_vec()));
            self.early_bytes += bytes.len();
            return if self.early_bytes > EARLY_BYTES { self.release_early(true) } else { Ok(()) };
        };
        let route = self.routes.entry(origin).or_insert_with(|| {
            let route = (self.route)(origin, place);
            route.prefix.clone().into_iter().for_each(|prefix| self.console.set_prefix(origin, prefix));
            route
        });
        route.files.iter().for_each(|file| append(&self.console, file, bytes));
        if route.is_shown && route.shown_if.is_none() {
            self.console.output(origin, bytes)?;
        }
        if route.shown_if.is_some() || route.excerpt.is_some() {
            let lines = self.splitter.split(origin, bytes);
            self.deliver_lines(origin, lines)?;
        }
        Ok(())
    }

    fn close(&mut self, origin: Origin) -> io::Result<()> {
        let rest = self.splitter.rest(origin);
        self.deliver_lines(origin, rest)?;
        self.routes.remove(&origin);
        self.console.close(origin)
    }

    fn event(&mut self, event: &Event) -> io::Result<()> {
        if let EventKind::Started { first_rank, nodes, workers, .. } = &event.kind
            // One worker that starts again alone is where it was.
            && (*workers > 1 || !self.places.contains_key(first_rank))
        {
            let places = nodes.iter().flat_map(|(node, count)| {
                (0..*count).map(|local_rank| WorkerLocation { node: node.clone(), local_rank })
            });
            self.places.extend((*first_rank..).zip(places));
            self.release_early(false)?;
        }
        self.console.event(event)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.console.flush()
    }
}
