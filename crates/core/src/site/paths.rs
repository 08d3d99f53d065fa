//! `//reference` and the dataset mappers: the same path on every cluster.

use std::borrow::Cow;
use std::cell::OnceCell;

use super::Site;
use super::python_re::{PythonRegex, Substitution};
use crate::Invalid;
use crate::shell::{self, MARK, Quote, Reading};

const REFERENCE: &str = "//reference";

/// Finds a path that starts a shell's word, or follows its `KEY=`, up to the first character that a shell acts on.
const PATH_IN_SHELL: &str =
    r#"(?<![^\s;&|(<>])["']?(?:[^\s=:"'$/][^\s=:"'$]*=["']?)?(/[^\s"'$`;&|<>()\\*?\[{]*)"#;

pub struct PathMap<'a> {
    site: &'a Site,
    mappers: Vec<Substitution>,
    is_folder: fn(&str) -> bool,
    /// Asked when a path first needs it.
    has_reference: OnceCell<bool>,
}

impl<'a> PathMap<'a> {
    /// `is_folder` says whether the reference folder exists.
    pub fn new(site: &'a Site, is_folder: fn(&str) -> bool) -> Result<Self, Invalid> {
        let mappers = site.dataset_mappers.iter().map(|(from, to)| Substitution::new(from, to));
        Ok(Self {
            site,
            mappers: mappers.collect::<Result<_, _>>()?,
            is_folder,
            has_reference: OnceCell::new(),
        })
    }

    /// Resolves `//reference`, and then applies each mapper to what the one before it gave.
    pub fn path<'p>(&self, path: &'p str) -> Result<Cow<'p, str>, Invalid> {
        let mut path = match path.strip_prefix(REFERENCE) {
            Some("") => Cow::Owned(self.reference_dir()?.to_owned()),
            Some(rest) if rest.starts_with('/') => {
                Cow::Owned([self.reference_dir()?.trim_end_matches('/'), rest].concat())
            }
            _ => Cow::Borrowed(path),
        };
        for mapper in &self.mappers {
            if let Some(mapped) = mapper.apply(&path)? {
                path = Cow::Owned(mapped);
            }
        }
        Ok(path)
    }

    /// Whether any path so far was in `//reference`.
    pub fn used_reference(&self) -> bool {
        self.has_reference.get().is_some()
    }

    /// Maps an argument or a variable's value that is an absolute path, alone or after `KEY=`.
    pub(super) fn word(&self, word: &str) -> Result<String, Invalid> {
        let is_key = |key: &str| !key.contains(char::is_whitespace) && !key.contains("://");
        match word.split_once('=') {
            _ if word.starts_with('/') => Ok(self.path(word)?.into_owned()),
            Some((key, path)) if path.starts_with('/') && is_key(key) => {
                Ok(format!("{key}={}", self.path(path)?))
            }
            _ => Ok(word.to_owned()),
        }
    }

    /// Maps such words of a shell line. What the site puts in is quoted, so that it stays text.
    pub(super) fn shell_line(&self, line: &str) -> Result<String, Invalid> {
        if self.mappers.is_empty() && !line.contains(REFERENCE) {
            return Ok(line.to_owned());
        }
        let found = PythonRegex::new(PATH_IN_SHELL)?.first_groups(line)?;
        let mut ends = Vec::from_iter(found.iter().map(|(_, path)| path.start));
        ends.push(line.len());
        let pieces = std::iter::once(0).chain(ends.clone()).zip(ends).map(|(start, end)| &line[start..end]);
        let marked = Vec::from_iter(pieces.map(|piece| piece.replace(MARK, " "))).join("\0");
        let (mut mapped, mut copied) = (String::new(), 0);
        for ((word, path), place) in found.into_iter().zip(shell::read_script(&marked)) {
            // Quotes that began before the word make it part of a longer text.
            if place.quote != Quote::None && !line[word..path.start].contains(['"', '\'']) {
                continue;
            }
            let Cow::Owned(new) = self.path(&line[path.clone()])? else { continue };
            let quoted = shlex::Quoter::new().allow_nul(true).quote(&new).unwrap_or_default();
            mapped += &line[copied..path.start];
            mapped += &match (place.reading, place.quote) {
                _ if shell::is_plain(&new) => new.clone(),
                (Reading::Word(Quote::None), _) => quoted.into_owned(),
                (Reading::Word(_), Quote::Single) => format!("'{quoted}'"),
                (Reading::Word(_), Quote::Double) => format!("\"{quoted}\""),
                // In a here-document.
                (Reading::Word(_), _) => new.replace('\\', r"\\").replace('$', r"\$").replace('`', r"\`"),
                _ => {
                    return Err(Invalid::new(format!(
                        "the site turns {} into {new:?}, which could be read as code where it stands",
                        &line[path]
                    ))
                    .help("put the path in a variable under `env`, and read that"));
                }
            };
            copied = path.end;
        }
        Ok(mapped + &line[copied..])
    }

    fn reference_dir(&self) -> Result<&str, Invalid> {
        let fix = || {
            format!(
                "set `reference_dir` for {} in the team file, or RUNYARD_REFERENCE_DIR",
                self.site.cluster
            )
        };
        let folder = self.site.reference_dir.as_deref().ok_or_else(|| {
            Invalid::new(format!("there is no reference folder for {REFERENCE} to stand for")).help(fix())
        })?;
        if !self.has_reference.get_or_init(|| (self.is_folder)(folder)) {
            return Err(Invalid::new(format!("the reference folder {folder} does not exist"))
                .help(format!("create or mount it, or {}", fix())));
        }
        Ok(folder)
    }
}
