//! Python's `re.search` and `re.sub`, since team files are shared with Python programs.

mod syntax;

use std::cell::OnceCell;
use std::ops::Range;

use fancy_regex::{Captures, Regex, RegexBuilder};

use self::syntax::{Alphabet, RegexTranslation, ReplacementPart};
use crate::{Invalid, limits};

pub(super) struct PythonRegex {
    typed: String,
    /// The same for ASCII text, which most paths are, and many times cheaper to compile and to run.
    for_ascii: Compiled,
    for_unicode: OnceCell<Result<Compiled, Invalid>>,
}

struct Compiled {
    translation: RegexTranslation,
    regex: Regex,
    /// Matches only where the search starts, and never nothing.
    advancing: OnceCell<Option<Regex>>,
}

impl Compiled {
    fn new(typed: &str, alphabet: Alphabet) -> Result<Self, Invalid> {
        let bad = |problem: String| {
            Invalid::new(format!("`{typed}` is not a regular expression: {problem}"))
                .help("write it as for Python's re, in single quotes")
        };
        let translation = syntax::pattern(typed, alphabet).map_err(bad)?;
        let regex = Regex::new(&translation.pattern).map_err(|error| {
            // Its positions are in the translation.
            bad(match error {
                fancy_regex::Error::ParseError(_, problem) => problem.to_string(),
                other => other.to_string(),
            })
        })?;
        Ok(Self { translation, regex, advancing: OnceCell::new() })
    }

    fn advancing(&self) -> Option<&Regex> {
        let pattern = || format!(r"\G(?:{})", self.translation.pattern);
        self.advancing
            .get_or_init(|| RegexBuilder::new(&pattern()).find_not_empty(true).build().ok())
            .as_ref()
    }
}

impl PythonRegex {
    pub fn new(typed: &str) -> Result<Self, Invalid> {
        let for_ascii = Compiled::new(typed, Alphabet::AsciiText)?;
        Ok(Self { typed: typed.to_owned(), for_ascii, for_unicode: OnceCell::new() })
    }

    fn compiled_for(&self, text: &str) -> Result<&Compiled, Invalid> {
        if text.is_ascii() {
            return Ok(&self.for_ascii);
        }
        let compiled = self.for_unicode.get_or_init(|| Compiled::new(&self.typed, Alphabet::Unicode));
        compiled.as_ref().map_err(Invalid::clone)
    }

    pub fn is_in(&self, text: &str) -> Result<bool, Invalid> {
        self.compiled_for(text)?.regex.is_match(text).map_err(|_| self.too_slow(text))
    }

    /// Where each match starts, and where its first group is.
    pub fn first_groups(&self, text: &str) -> Result<Vec<(usize, Range<usize>)>, Invalid> {
        let mut found = Vec::new();
        self.each_match(text, |whole, groups| {
            found.extend(groups.get(1).map(|group| (whole.start, group.range())));
            Ok(())
        })?;
        Ok(found)
    }

    /// Unlike Rust, Python takes an empty match right after another match, and a longer one where an empty one was.
    fn each_match(
        &self,
        text: &str,
        mut on_match: impl FnMut(Range<usize>, &Captures<'_, str>) -> Result<(), Invalid>,
    ) -> Result<(), Invalid> {
        let search =
            |regex: &Regex, from| regex.captures_from_pos(text, from).map_err(|_| self.too_slow(text));
        let compiled = self.compiled_for(text)?;
        let mut next = search(&compiled.regex, 0)?;
        while let Some((whole, groups)) = next.and_then(|groups| Some((groups.get(0)?.range(), groups))) {
            on_match(whole.clone(), &groups)?;
            if !whole.is_empty() {
                next = search(&compiled.regex, whole.end)?;
                continue;
            }
            let Some(following) = text[whole.end..].chars().next() else { break };
            next = match compiled.advancing().map(|regex| search(regex, whole.end)) {
                None | Some(Ok(None)) => search(&compiled.regex, whole.end + following.len_utf8())?,
                Some(longer) => longer?,
            };
        }
        Ok(())
    }

    fn too_slow(&self, text: &str) -> Invalid {
        let start: String = text.chars().take(200).collect();
        Invalid::new(format!("`{}` backtracks without end on {start}", self.typed))
            .help("simplify that pattern in the team file")
    }
}

pub(super) struct Substitution {
    pattern: PythonRegex,
    replacement: Vec<ReplacementPart>,
}

impl Substitution {
    pub fn new(pattern: &str, replacement: &str) -> Result<Self, Invalid> {
        let pattern = PythonRegex::new(pattern)?;
        let pieces =
            syntax::replacement(replacement, &pattern.for_ascii.translation.groups).map_err(|problem| {
                Invalid::new(format!("`{replacement}` is not a replacement: {problem}"))
                    .help(r"write it as for Python's re.sub, with \1 or \g<name> for a group")
            })?;
        Ok(Self { pattern, replacement: pieces })
    }

    /// Replaces every match. None if there is none.
    pub fn apply(&self, text: &str) -> Result<Option<String>, Invalid> {
        let (mut replaced, mut copied) = (None, 0);
        self.pattern.each_match(text, |whole, groups| {
            let replaced = replaced.get_or_insert_with(|| String::with_capacity(2 * text.len()));
            replaced.push_str(&text[copied..whole.start]);
            copied = whole.end;
            for piece in &self.replacement {
                replaced.push_str(match piece {
                    ReplacementPart::Text(text) => text,
                    ReplacementPart::Group(number) => groups.get(*number).map_or("", |group| group.as_str()),
                });
                if replaced.len() > limits::ARGUMENT_BYTES {
                    let pattern = &self.pattern.typed;
                    return Err(Invalid::new(format!("`{pattern}` makes a path pass the limit of 128 KiB"))
                        .help("anchor that pattern in the team file, as with ^"));
                }
            }
            Ok(())
        })?;
        Ok(replaced.map(|replaced| replaced + &text[copied..]))
    }
}
