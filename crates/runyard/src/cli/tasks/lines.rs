//! Takes the nodes' logs apart into their tasks' lines.

use std::collections::BTreeMap;
use std::io;

use runyard_core::Invalid;
use runyard_core::event::{Event, EventKind};
use runyard_core::plan::{ItemSource, TasksPlan};
use runyard_core::streams::{Origin, Stream, Streams};
use runyard_core::task_log::Line;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LineFormat {
    /// Each line starts with `[TASK] `.
    Named,
    Raw,
    Json,
}

#[derive(Debug, Clone, Default)]
pub struct Selection {
    /// A task's name or a stage's.
    name: Option<String>,
    attempt: Option<u32>,
}

impl Selection {
    /// `typed` is a stage, a task, or in a job of one stage a number alone. An item's number gives the task that has it.
    pub fn new(tasks: &TasksPlan, typed: Option<&str>, attempt: Option<u32>) -> Result<Self, Invalid> {
        let Some(typed) = typed else { return Ok(Self { name: None, attempt }) };
        let (name, number) = match (typed.split_once('/'), &tasks.stages[..]) {
            (Some((name, number)), _) => (name, Some(number)),
            (None, [only]) if only.name != typed && typed.parse::<u64>().is_ok() => {
                (&*only.name, Some(typed))
            }
            (None, _) => (typed, None),
        };
        let Some(stage) = tasks.stages.iter().find(|stage| stage.name == name) else {
            return Err(Invalid::unknown(
                "stage",
                name,
                tasks.stages.iter().map(|stage| stage.name.as_str()),
            ));
        };
        let Some(number) = number else { return Ok(Self { name: Some(name.to_owned()), attempt }) };
        let (numbers, help) = match stage.items {
            ItemSource::None => (0..0, format!("`{name}` is one task")),
            ItemSource::Range(range) => (range.first..range.last + 1, format!("its items are {range}")),
            _ => (0..u64::MAX, format!("its tasks are numbered from {name}/0")),
        };
        let Some(number) = number.parse::<u64>().ok().filter(|number| numbers.contains(number)) else {
            return Err(Invalid::new(format!("there is no task {name}/{number}")).help(help));
        };
        let first = number - (number - numbers.start) % u64::from(stage.batch);
        Ok(Self { name: Some(format!("{name}/{first}")), attempt })
    }

    pub fn is_everything(&self) -> bool {
        self.name.is_none() && self.attempt.is_none()
    }

    fn admits(&self, line: &Line<'_>) -> bool {
        let is_named = |name: &String| {
            line.task.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        };
        self.name.as_ref().is_none_or(is_named) && self.attempt.is_none_or(|attempt| attempt == line.attempt)
    }
}

/// Gives `to` finished text, as the output of one worker.
pub struct TaskLines<'a> {
    to: &'a mut dyn Streams,
    format: LineFormat,
    selection: Selection,
    unfinished: BTreeMap<Origin, Vec<u8>>,
}

impl<'a> TaskLines<'a> {
    pub fn new(to: &'a mut dyn Streams, format: LineFormat, selection: Selection) -> Self {
        Self { to, format, selection, unfinished: BTreeMap::new() }
    }

    fn render(&self, origin: Origin, bytes: &[u8], into: &mut Vec<u8>) -> io::Result<()> {
        let line = Line::decode(bytes);
        if !line.map_or(self.selection.is_everything(), |line| self.selection.admits(&line)) {
            return Ok(());
        }
        let text = line.map_or(bytes, |line| line.text);
        let bare = text.strip_suffix(b"\n").unwrap_or(text);
        match (self.format, line) {
            (LineFormat::Raw, _) => into.extend(text),
            (LineFormat::Named, Some(line)) => {
                // A progress bar's carriage return would wipe out a name that stood only at the start.
                let whole = [bare.strip_suffix(b"\r").unwrap_or(bare), b"\n"].concat();
                for drawing in whole.split_inclusive(|byte| *byte == b'\r') {
                    into.extend([b"[", line.task.as_bytes(), b"] ", drawing].concat());
                }
            }
            (LineFormat::Named, None) => into.extend([bare, b"\n"].concat()),
            (LineFormat::Json, _) => {
                let (task, attempt) = line.map(|line| (line.task, line.attempt)).unzip();
                let (text, Origin { rank, stream, .. }) = (String::from_utf8_lossy(bare), origin);
                let line = serde_json::json!({"task": task, "attempt": attempt, "rank": rank, "stream": stream, "text": text});
                serde_json::to_writer(&mut *into, &line)?;
                into.push(b'\n');
            }
        }
        Ok(())
    }

    fn deliver(&mut self, origin: Origin, lines: &[u8]) -> io::Result<()> {
        let mut text = Vec::new();
        lines
            .split_inclusive(|byte| *byte == b'\n')
            .try_for_each(|line| self.render(origin, line, &mut text))?;
        let stream = if self.format == LineFormat::Json { Stream::Stdout } else { origin.stream };
        if text.is_empty() { Ok(()) } else { self.to.output(Origin { attempt: 0, rank: 0, stream }, &text) }
    }
}

impl Streams for TaskLines<'_> {
    fn output(&mut self, origin: Origin, bytes: &[u8]) -> io::Result<()> {
        if origin.stream == Stream::Metrics {
            return Ok(());
        }
        let mut lines = self.unfinished.remove(&origin).unwrap_or_default();
        lines.extend(bytes);
        let rest = lines.split_off(memchr::memrchr(b'\n', &lines).map_or(0, |end| end + 1));
        self.unfinished.insert(origin, rest);
        self.deliver(origin, &lines)
    }

    fn close(&mut self, origin: Origin) -> io::Result<()> {
        let rest = self.unfinished.remove(&origin).unwrap_or_default();
        self.deliver(origin, &rest)
    }

    fn event(&mut self, event: &Event) -> io::Result<()> {
        // That would make the console put ranks before the lines.
        let is_shown = !matches!(event.kind, EventKind::Gathered { .. }) && self.format != LineFormat::Json;
        if is_shown && self.selection.is_everything() { self.to.event(event) } else { Ok(()) }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.to.flush()
    }
}
