//! `//reference` and the dataset mappers: the same path on every cluster.

use std::borrow::Cow;
use std::cell::OnceCell;

use super::Site;
use super::python_re::{Pattern, Substitution};
use crate::Invalid;
use crate::shell::Scanner;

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
        let (mut mapped, mut copied, mut shell) = (String::new(), 0, Scanner::default());
        for (word, path) in Pattern::new(PATH_IN_SHELL)?.first_groups(line)? {
            if shell.open_quote(&line[..word]).is_some() {
                continue;
            }
            let Cow::Owned(new) = self.path(&line[path.clone()])? else { continue };
            let quoted = shlex::Quoter::new().allow_nul(true).quote(&new).unwrap_or_default();
            mapped += &line[copied..path.start];
            mapped += &match shell.open_quote(&line[..path.start]) {
                Some(quote) if quoted != new => format!("{quote}{quoted}{quote}"),
                _ => quoted.into_owned(),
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
