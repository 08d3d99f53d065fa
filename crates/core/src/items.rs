//! Reads a stage's items from a file's lines or from the paths that match a pattern.
//!
//! A list is bytes, with a NUL after each item. So a file's name need not be UTF-8, and may hold a newline.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::pattern::Pattern;
use crate::plan::{ItemSource, StagePlan};
use crate::template::ItemCommand;
use crate::{At, Invalid, limits};

const SPLIT: &str = "split it into several runs";

/// Where a stage's list is kept, in the folder of the journal. Every later leader takes it from there.
pub fn kept_at(tasks_dir: &Path, stage: &StagePlan) -> PathBuf {
    tasks_dir.join(format!("{}.items", stage.name))
}

/// The list of a stage with `lines` or `glob`. Relative paths start at `work_dir`.
pub fn read(stage: &StagePlan, work_dir: &Path) -> Result<Vec<u8>, Invalid> {
    let (key, list) = match &stage.items {
        ItemSource::Lines(path) => ("lines", read_lines(&work_dir.join(path), path)),
        ItemSource::Glob(pattern) => ("glob", matches(pattern, work_dir)),
        _ => return Ok(Vec::new()),
    };
    let list = list.at(key)?;
    let mut start = 0;
    for end in memchr::memchr_iter(0, &list)
        .skip(usize::from(stage.batch) - 1)
        .step_by(stage.batch.into())
        .chain([list.len()])
    {
        if end - std::mem::replace(&mut start, end) > limits::COMMAND_BYTES {
            return Err(Invalid::new("the items of one task pass the limit of 1 MiB")
                .help("use a smaller batch")
                .at("batch"));
        }
    }
    check_in_command(stage, &list).at("command")?;
    Ok(list)
}

/// So that no task starts if one of them could not.
fn check_in_command(stage: &StagePlan, list: &[u8]) -> Result<(), Invalid> {
    let command = ItemCommand::of(stage);
    let mut items = list.split_inclusive(|byte| *byte == 0).map(|item| &item[..item.len() - 1]).peekable();
    while command.depends_on_items() && items.peek().is_some() {
        command.fill(&Vec::from_iter(items.by_ref().take(stage.batch.into())))?;
    }
    Ok(())
}

fn read_lines(path: &Path, name: &str) -> Result<Vec<u8>, Invalid> {
    let file = File::open(path).map_err(|error| unreadable(name, &error))?;
    check_size(file.metadata().map_or(0, |file| file.len()), name)?;
    of_lines(file, name)
}

fn unreadable(name: &str, error: &io::Error) -> Invalid {
    Invalid::new(format!("cannot read {name}: {error}")).help("check the path")
}

/// Without a byte order mark the bytes stay as they are, since they may be the names of files.
pub fn of_lines(file: impl Read, name: &str) -> Result<Vec<u8>, Invalid> {
    // With room for a mark and the line's end.
    const LINE_BYTES: u64 = limits::ITEM_BYTES as u64 + 64;
    let unreadable = |error| unreadable(name, &error);
    let (mut text, mut start) = (DecodeReaderBytesBuilder::new().utf8_passthru(true).build(file), Vec::new());
    (&mut text).take(LINE_BYTES).read_to_end(&mut start).map_err(unreadable)?;
    let separator = if start.contains(&b'\n') || !start.contains(&b'\r') { b'\n' } else { b'\r' };
    let mut text = BufReader::new(start.as_slice().chain(text));
    let (mut list, mut count, mut size, mut buffer) = (Vec::new(), 0, 0, Vec::new());
    for number in 1_u64.. {
        buffer.clear();
        let read =
            (&mut text).take(LINE_BYTES).read_until(separator, &mut buffer).map_err(unreadable)? as u64;
        if read == 0 {
            break;
        }
        size += read;
        check_size(size, name)?;
        let mut line = &buffer[..];
        // Files that were joined have a mark each.
        while let [0xef, 0xbb, 0xbf, rest @ ..] | [rest @ .., b'\r' | b'\n'] = line {
            line = rest;
        }
        if line.contains(&0) {
            return Err(Invalid::new(format!("{name}:{number}: an item cannot hold a NUL character"))
                .help("save the list as UTF-8 text, with one item a line"));
        }
        if line.len() > limits::ITEM_BYTES || read == LINE_BYTES {
            return Err(Invalid::new(format!("{name}:{number}: the item passes the limit of 64 KiB"))
                .help("put each in a file of its own, and list the paths"));
        }
        if !line.trim_ascii().is_empty() {
            count += 1;
            check_count(count, name)?;
            list.try_reserve(line.len() + 1).map_err(|error| unreadable(error.into()).help(SPLIT))?;
            list.extend_from_slice(line);
            list.push(0);
        }
    }
    Ok(list)
}

fn check_size(bytes: u64, name: &str) -> Result<(), Invalid> {
    if bytes > limits::LIST_BYTES {
        return Err(Invalid::new(format!("{name} is larger than the limit of 1 GiB")).help(SPLIT));
    }
    Ok(())
}

fn check_count(count: u64, name: &str) -> Result<(), Invalid> {
    if count > limits::ITEMS {
        return Err(Invalid::new(format!("{name} passes the limit of {} items", limits::ITEMS)).help(SPLIT));
    }
    Ok(())
}

/// In the order of their names, and as relative as the pattern is.
fn matches(pattern: &str, work_dir: &Path) -> Result<Vec<u8>, Invalid> {
    let mut paths = Vec::new();
    Pattern::new(pattern)?.find(work_dir, &mut |path| {
        paths.push(path);
        check_count(paths.len() as u64, pattern)
    })?;
    if paths.is_empty() {
        let place =
            if pattern.starts_with('/') { String::new() } else { format!(" in {}", work_dir.display()) };
        return Err(Invalid::new(format!("nothing matches {pattern}{place}")).help("check the pattern"));
    }
    paths.sort_unstable_by(|a, b| a.as_os_str().cmp(b.as_os_str()));
    paths.dedup();
    let mut list = Vec::new();
    for path in paths.iter().map(|path| path.as_os_str().as_bytes()) {
        // A program would take it for an option.
        list.extend(if path.starts_with(b"-") { &b"./"[..] } else { b"" });
        list.extend(path);
        list.push(0);
    }
    Ok(list)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_as_people_save_it_gives_the_clean_files_items() {
        let utf16: Vec<u8> = "\u{feff}a b\r\né\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        let texts = ["a b\né", "\u{feff}a b\r\n\r\né\r\n", "a b\ré\r", "\n a b\n \t\né\n\n"]
            .map(|text| text.replace("\n a", "\na"));
        for bytes in texts.iter().map(String::as_bytes).chain([&utf16[..]]) {
            assert_eq!(of_lines(bytes, "list").unwrap(), "a b\0é\0".as_bytes(), "{bytes:?}");
        }
        assert_eq!(of_lines(&b" caf\xe9 \n"[..], "list").unwrap(), b" caf\xe9 \0");
        assert!(of_lines(&b"a\nb\0c\n"[..], "list").unwrap_err().message.starts_with("list:2: "));
    }

    #[test]
    fn a_pattern_matches_as_in_a_shell_whatever_the_folder_is_called() {
        let root = tempfile::Builder::new().prefix(".[a]*").tempdir().unwrap();
        for name in ["b.txt", "-a.txt", ".hidden.txt", "d/c.txt", "d/.git/e.txt", "f.csv"] {
            std::fs::create_dir_all(root.path().join(name).parent().unwrap()).unwrap();
            std::fs::write(root.path().join(name), "").unwrap();
        }
        let found =
            |pattern| String::from_utf8(matches(pattern, root.path()).unwrap()).unwrap().replace('\0', " ");
        assert_eq!(found("*.txt"), "./-a.txt b.txt ");
        assert_eq!(found("d/**/*.txt"), "d/c.txt ");
        assert_eq!(found(".*.txt"), ".hidden.txt ");
        assert_eq!(found("./{b,f}.*"), "./b.txt ./f.csv ");
        assert_eq!(found("*/"), "d/ ");
        std::fs::write(root.path().join(std::ffi::OsStr::from_bytes(b"caf\xe9.mp3")), "").unwrap();
        assert_eq!(matches("**/*.mp3", root.path()).unwrap(), b"caf\xe9.mp3\0");
        assert!(matches("*.wav", root.path()).unwrap_err().message.starts_with("nothing matches *.wav in "));
    }
}
