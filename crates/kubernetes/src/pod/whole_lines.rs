//! Keeps a line whole in a pod's log, which people and Kubeflow's clients read as it is.
//!
//! An unbuffered `print("loss", 0.3)` is four writes, and each would be a line of the transcript.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use runyard_core::event::Event;
use runyard_core::streams::{Origin, Streams};
use runyard_core::sync::lock;
use runyard_core::usage::Usage;

/// A prompt or a progress bar has no end of line to wait for.
const HOLD: Duration = Duration::from_millis(200);
const HELD_BYTES: usize = 16 << 10;

pub struct WholeLines<S: Streams> {
    /// None once this is dropped, so that the streams end then, and not on the timer's thread.
    shared: Arc<Mutex<Option<Held<S>>>>,
    timer: mpsc::SyncSender<()>,
    keeps_usage: bool,
}

struct Held<S> {
    streams: S,
    beginnings: BTreeMap<Origin, Vec<u8>>,
}

impl<S: Streams> Held<S> {
    fn release(&mut self) -> io::Result<()> {
        std::mem::take(&mut self.beginnings)
            .iter()
            .try_for_each(|(origin, bytes)| self.streams.output(*origin, bytes))
    }
}

fn with<S>(
    shared: &Mutex<Option<Held<S>>>,
    act: impl FnOnce(&mut Held<S>) -> io::Result<()>,
) -> io::Result<()> {
    lock(shared).as_mut().map_or(Ok(()), act)
}

impl<S: Streams + Send + 'static> WholeLines<S> {
    pub fn new(streams: S, keeps_usage: bool) -> io::Result<Self> {
        let shared = Arc::new(Mutex::new(Some(Held { streams, beginnings: BTreeMap::new() })));
        let ((timer, started), theirs) = (mpsc::sync_channel(1), shared.clone());
        std::thread::Builder::new().name("lines".into()).spawn(move || {
            for () in started {
                std::thread::sleep(HOLD);
                // The next write meets the same error, and reports it.
                let _ = with(&theirs, |held| held.release().and_then(|()| held.streams.flush()));
            }
        })?;
        Ok(Self { shared, timer, keeps_usage })
    }
}

impl<S: Streams> Streams for WholeLines<S> {
    fn output(&mut self, origin: Origin, bytes: &[u8]) -> io::Result<()> {
        with(&self.shared, |held| {
            let mut whole = held.beginnings.remove(&origin).unwrap_or_default();
            whole.extend_from_slice(bytes);
            let end = whole.iter().rposition(|byte| *byte == b'\n').map_or(0, |place| place + 1);
            if (1..HELD_BYTES).contains(&(whole.len() - end)) {
                held.beginnings.insert(origin, whole.split_off(end));
                let _ = self.timer.try_send(());
            }
            held.streams.output(origin, &whole)
        })
    }

    fn close(&mut self, origin: Origin) -> io::Result<()> {
        with(&self.shared, |held| {
            held.beginnings.remove(&origin).map_or(Ok(()), |bytes| held.streams.output(origin, &bytes))?;
            held.streams.close(origin)
        })
    }

    fn event(&mut self, event: &Event) -> io::Result<()> {
        with(&self.shared, |held| held.release().and_then(|()| held.streams.event(event)))
    }

    fn usage(&mut self, usage: &Usage) -> io::Result<()> {
        if self.keeps_usage { with(&self.shared, |held| held.streams.usage(usage)) } else { Ok(()) }
    }

    fn flush(&mut self) -> io::Result<()> {
        with(&self.shared, |held| held.streams.flush())
    }
}

impl<S: Streams> Drop for WholeLines<S> {
    fn drop(&mut self) {
        if let Some(mut held) = lock(&self.shared).take() {
            let _ = held.release();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::BufRead;

    use runyard_core::streams::Stream;
    use runyard_core::transcript::Transcript;

    use super::*;

    #[test]
    fn writes_are_joined_and_an_unfinished_line_still_comes() {
        let (reader, writer) = io::pipe().unwrap();
        let mut lines = io::BufReader::new(reader).lines().map(Result::unwrap);
        let mut streams = WholeLines::new(Transcript(writer), true).unwrap();
        let origin = Origin { attempt: 0, rank: 3, stream: Stream::Stdout };
        // No timer fires among these writes.
        let timer = std::mem::replace(&mut streams.timer, mpsc::sync_channel(1).0);
        ["loss", " ", "0.3", "\ngo on"]
            .iter()
            .for_each(|text| streams.output(origin, text.as_bytes()).unwrap());
        assert_eq!(lines.next().unwrap(), "[3] loss 0.3");
        streams.timer = timer;
        streams.output(origin, b"?").unwrap();
        assert_eq!(lines.next().unwrap(), "[3+] go on?");
        streams.output(origin, b"bye").unwrap();
        drop(streams);
        assert_eq!(Vec::from_iter(lines), ["[3+] bye"]);
    }
}
