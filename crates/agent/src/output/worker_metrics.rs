//! One worker's stream of metrics: what it appends itself, and what is taken from its printed lines and its files.

use std::sync::Arc;

use jiff::Timestamp;
use runyard_core::printed_metrics::Extractor;
use runyard_core::streams::Stream;
use runyard_record::metrics;
use serde_json::{Map, Value};

/// Of a longer printed line, only the start is searched.
const LINE_BYTES: usize = 4 << 10;

#[derive(Default)]
pub(crate) struct WorkerMetrics {
    pub extractor: Option<Arc<Extractor>>,
    /// Told once, when a loss is no longer a number.
    pub on_divergence: Option<Box<dyn FnOnce(String) + Send>>,
    /// The unfinished lines of stdout and stderr.
    printed: [Vec<u8>; 2],
    last_values: Map<String, Value>,
    /// The worker's own line has not ended, so others wait.
    is_in_line: bool,
    waiting: Vec<u8>,
}

/// A line of the stream.
pub(crate) fn line(seconds: f64, mut values: Map<String, Value>) -> Vec<u8> {
    values.insert("@time".to_owned(), seconds.into());
    format!("{}\n", Value::Object(values)).into_bytes()
}

impl WorkerMetrics {
    /// Call with all that the worker prints. A progress bar's redraws are lines too.
    pub fn on_printed(&mut self, stream: Stream, bytes: &[u8]) {
        let Some(extractor) = &self.extractor else { return };
        let unfinished = &mut self.printed[usize::from(stream == Stream::Stderr)];
        for piece in bytes.split_inclusive(|byte| b"\n\r".contains(byte)) {
            unfinished.extend(piece.iter().take(LINE_BYTES.saturating_sub(unfinished.len())));
            if let Some(end @ (b'\n' | b'\r')) = piece.last() {
                let values = extractor.values_in(String::from_utf8_lossy(unfinished).trim_end());
                unfinished.clear();
                if !values.is_empty() && (*end == b'\n' || values != self.last_values) {
                    self.last_values.clone_from(&values);
                    self.waiting.extend(line(Timestamp::now().as_microsecond() as f64 / 1e6, values));
                }
            }
        }
    }

    pub fn add(&mut self, lines: &[u8]) {
        self.waiting.extend(lines);
    }

    /// Call with all that goes into the stream.
    pub fn on_written(&mut self, bytes: &[u8]) {
        self.is_in_line = !bytes.ends_with(b"\n");
        let is_suspect = |text: &[u8]| {
            ["NaN", "nan", "nf"].iter().any(|word| memchr::memmem::find(text, word.as_bytes()).is_some())
        };
        if self.on_divergence.is_none() || !is_suspect(bytes) {
            return;
        }
        let lines = bytes.split(|byte| *byte == b'\n').filter(|line| is_suspect(line));
        let found = lines.filter_map(metrics::parse).find_map(|values| {
            let is_lost = |value| metrics::number(value).is_some_and(|number| !number.is_finite());
            // A best loss starts out infinite.
            let is_loss =
                |name: &str| name.contains("loss") && !name.contains("best") && !name.contains("scale");
            let (name, value) =
                values.iter().find(|(name, value)| is_loss(&name.to_lowercase()) && is_lost(value))?;
            let step = values
                .get("step")
                .and_then(Value::as_u64)
                .map(|step| format!(" at step {step}"))
                .unwrap_or_default();
            Some(format!("{name} became {}{step}", value.as_str()?))
        });
        if let Some((message, tell)) = found.and_then(|message| Some((message, self.on_divergence.take()?))) {
            tell(message);
        }
    }

    /// The lines that can go into the stream now. Once the worker `has_ended`, that is all of them.
    pub fn take(&mut self, has_ended: bool) -> Vec<u8> {
        if has_ended {
            [Stream::Stdout, Stream::Stderr].into_iter().for_each(|stream| self.on_printed(stream, b"\r"));
        }
        match (self.is_in_line && !self.waiting.is_empty(), has_ended) {
            (true, false) => Vec::new(),
            (true, true) => [b"\n", &*std::mem::take(&mut self.waiting)].concat(),
            (false, _) => std::mem::take(&mut self.waiting),
        }
    }
}
