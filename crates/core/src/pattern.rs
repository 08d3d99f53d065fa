//! Finds the paths that match a shell's pattern. It opens only folders that could hold a match.
//!
//! The `glob` crate would do, but it leaves out names that are not UTF-8 without a word.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use globset::{GlobBuilder, GlobMatcher};

use crate::Invalid;

/// One for each name between slashes.
enum PatternPart {
    Literal(String),
    /// Only a dot in the pattern matches a leading dot.
    Name {
        matcher: GlobMatcher,
        has_dot: bool,
    },
    /// `**`, which follows no link.
    Folders,
}

pub(crate) struct Pattern {
    root: PathBuf,
    parts: Vec<PatternPart>,
}

type Found<'a> = &'a mut dyn FnMut(PathBuf) -> Result<(), Invalid>;

impl Pattern {
    pub fn new(pattern: &str) -> Result<Self, Invalid> {
        let part = |name: &str| match name {
            "**" => Ok(PatternPart::Folders),
            _ if !name.contains(['*', '?', '[', '{', '\\']) => Ok(PatternPart::Literal(name.to_owned())),
            _ => GlobBuilder::new(name).empty_alternates(true).build().map(|glob| PatternPart::Name {
                matcher: glob.compile_matcher(),
                has_dot: name.starts_with('.'),
            }),
        };
        let names = pattern.trim_start_matches('/').split('/').chain(pattern.ends_with("/**").then_some("*"));
        let parts = names.map(part).collect::<Result<_, _>>().map_err(|error| {
            Invalid::new(format!("`{pattern}` is not a pattern: {}", error.kind()))
                .help("write it like data/**/*.wav, with [[] for a [")
        })?;
        Ok(Self { root: if pattern.starts_with('/') { "/".into() } else { PathBuf::new() }, parts })
    }

    /// A relative pattern starts at `base`, and gives relative paths.
    pub fn find(&self, base: &Path, found: Found<'_>) -> Result<(), Invalid> {
        walk(base, self.root.clone(), &self.parts, found)
    }
}

fn walk(base: &Path, path: PathBuf, parts: &[PatternPart], found: Found<'_>) -> Result<(), Invalid> {
    let (part, rest) = match parts {
        [] if path.as_os_str().is_empty() => return Ok(()),
        [] => return found(path),
        [PatternPart::Literal(name)] if base.join(&path).join(name).symlink_metadata().is_err() => {
            return Ok(());
        }
        [PatternPart::Literal(name), rest @ ..] => return walk(base, path.join(name), rest, found),
        [part, rest @ ..] => (part, rest),
    };
    let unreadable = |error| {
        Invalid::new(format!("cannot look in {}: {error}", base.join(&path).display()))
            .help("narrow the pattern")
    };
    let entries = match base.join(&path).read_dir() {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => return Ok(()),
        entries => entries.map_err(unreadable)?,
    };
    for entry in entries {
        let entry = entry.map_err(unreadable)?;
        let name = entry.file_name();
        let is_hidden = name.as_encoded_bytes().starts_with(b".");
        match part {
            PatternPart::Name { matcher, has_dot } if (*has_dot || !is_hidden) && matcher.is_match(&name) => {
                walk(base, path.join(name), rest, found)?
            }
            PatternPart::Folders if !is_hidden && entry.file_type().is_ok_and(|kind| kind.is_dir()) => {
                walk(base, path.join(name), parts, found)?
            }
            _ => {}
        }
    }
    if matches!(part, PatternPart::Folders) { walk(base, path, rest, found) } else { Ok(()) }
}
