//! All tasks of a node share its stdout and stderr, where each line says whose it is:
//!
//! ```text
//! [encode/17] a line of that task, in attempt 0
//! [encode/17#1] a line in attempt 1
//! [encode/17+] text with no newline after it
//! ```

use std::io::Write;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Line<'a> {
    pub task: &'a str,
    pub attempt: u32,
    /// With its newline, if the task wrote one.
    pub text: &'a [u8],
}

impl<'a> Line<'a> {
    pub fn encode(&self, into: &mut Vec<u8>) {
        into.push(b'[');
        into.extend(self.task.as_bytes());
        if self.attempt > 0 {
            let _ = write!(into, "#{}", self.attempt);
        }
        let is_whole = self.text.ends_with(b"\n");
        into.extend(if is_whole { &b"] "[..] } else { b"+] " });
        into.extend(self.text);
        into.extend((!is_whole).then_some(b'\n'));
    }

    /// None for a line of no task, such as one that the setup lines printed.
    pub fn decode(line: &'a [u8]) -> Option<Self> {
        let end = memchr::memchr(b']', line)?;
        let label = std::str::from_utf8(line[..end].strip_prefix(b"[")?).ok()?;
        let text = line[end + 1..].strip_prefix(b" ")?;
        let (label, text) = match label.strip_suffix('+') {
            Some(label) => (label, text.strip_suffix(b"\n").unwrap_or(text)),
            None => (label, text),
        };
        let (task, attempt) = label.split_once('#').unwrap_or((label, "0"));
        Some(Self { task, attempt: attempt.parse().ok()?, text })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_comes_back_as_it_was() {
        for (attempt, text) in [(0, &b"[x] a\r\n"[..]), (2, b"no end \xff"), (0, b"\n")] {
            let (line, mut bytes) = (Line { task: "v1.2/17", attempt, text }, Vec::new());
            line.encode(&mut bytes);
            assert_eq!(bytes.iter().position(|byte| *byte == b'\n'), Some(bytes.len() - 1));
            assert_eq!(Line::decode(&bytes), Some(line));
        }
        assert_eq!(Line::decode(b"Loading cuda\n"), None);
    }
}
