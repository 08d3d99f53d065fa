//! `runyard site path`.

use std::borrow::Cow;
use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::path::Path;

use runyard_core::site::PathMap;
use runyard_core::{Invalid, Site};

use crate::Result;

const LINE_BYTES: u64 = 1 << 20;
const BUFFER_BYTES: usize = 64 << 10;
/// Bytes that are not UTF-8 pass through the mappers as these private characters.
const ESCAPED_BYTES: u32 = 0x10_ff00;

pub fn print(site: &Site, paths: &[OsString], json: bool) -> Result<()> {
    let mut printer = Printer {
        map: PathMap::new(site, |path| Path::new(path).is_dir())?,
        out: BufWriter::with_capacity(BUFFER_BYTES, io::stdout().lock()),
        json,
    };
    for path in paths {
        if path == "-" { printer.each_line() } else { printer.path(path.as_encoded_bytes()) }?;
    }
    Ok(printer.out.flush()?)
}

struct Printer<'a> {
    map: PathMap<'a>,
    out: BufWriter<io::StdoutLock<'static>>,
    json: bool,
}

impl Printer<'_> {
    fn each_line(&mut self) -> Result<()> {
        let mut input = BufReader::with_capacity(BUFFER_BYTES, io::stdin().lock());
        let mut line = Vec::new();
        for number in 1_u64.. {
            // Whoever writes one path and waits gets its answer.
            if input.buffer().is_empty() {
                self.out.flush()?;
            }
            line.clear();
            match input.by_ref().take(LINE_BYTES).read_until(b'\n', &mut line)? as u64 {
                0 => break,
                length if length == LINE_BYTES || line.contains(&0) => {
                    return Err(Invalid::new(format!("line {number} has a NUL, or is longer than 1 MiB"))
                        .help("give one path a line, as UTF-8")
                        .into());
                }
                _ => {}
            }
            let path = line.strip_suffix(b"\n").unwrap_or(&line);
            let path = path.strip_suffix(b"\r").unwrap_or(path);
            self.path(path.strip_prefix("\u{feff}".as_bytes()).unwrap_or(path))?;
        }
        Ok(())
    }

    fn path(&mut self, path: &[u8]) -> Result<()> {
        let mapped = match std::str::from_utf8(path) {
            Ok("") => Cow::Borrowed(path),
            Ok(text) => match self.map.path(text)? {
                Cow::Borrowed(_) => Cow::Borrowed(path),
                Cow::Owned(mapped) => Cow::Owned(mapped.into_bytes()),
            },
            Err(_) => Cow::Owned(unescape(&self.map.path(&escape(path))?)),
        };
        if self.json {
            serde_json::to_writer(&mut self.out, &String::from_utf8_lossy(&mapped))
                .map_err(io::Error::from)?;
        } else {
            self.out.write_all(&mapped)?;
        }
        Ok(self.out.write_all(b"\n")?)
    }
}

fn escape(path: &[u8]) -> String {
    let escaped = |byte: &u8| char::from_u32(ESCAPED_BYTES + u32::from(*byte));
    path.utf8_chunks()
        .flat_map(|chunk| chunk.valid().chars().chain(chunk.invalid().iter().filter_map(escaped)))
        .collect()
}

fn unescape(path: &str) -> Vec<u8> {
    let bytes = |c: char| match u32::from(c).checked_sub(ESCAPED_BYTES) {
        Some(byte) => vec![byte as u8],
        None => c.to_string().into_bytes(),
    };
    path.chars().flat_map(bytes).collect()
}
