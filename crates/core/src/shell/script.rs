//! Reads the quotes, expansions, here-documents and commands of a script for sh or bash.

mod commands;
mod words;

use std::collections::HashSet;
use std::ops::Range;

use super::{MARK, OUTPUT, Quote, Reading, ShellPosition, VARIABLE, is_in_name, is_name};

/// Of brackets and of scripts within scripts.
const DEEPEST: usize = 32;

/// Bash evaluates what they are given, or expands it again.
const EVALUATED: [&str; 7] = ["RANDOM", "SRANDOM", "OPTIND", "SECONDS", "HISTCMD", "PS4", "BASH_ENV"];

pub(super) struct Script {
    /// One for each [`MARK`].
    pub places: Vec<ShellPosition>,
    /// It reads a variable's value as code, as in `eval "$x"`.
    pub evaluates_variables: bool,
}

#[derive(Default)]
struct ScriptWord {
    /// With its quotes taken off.
    text: String,
    span: Range<usize>,
    /// The places in it, with those in commands that it substitutes.
    places: Range<usize>,
    /// Those that are in `text`.
    own: Vec<usize>,
    is_quoted: bool,
}

/// One whose body starts on the next line.
struct HereDocument {
    delimiter: String,
    is_literal: bool,
    strips_tabs: bool,
    is_code: bool,
}

#[derive(Default)]
struct Parser<'a> {
    /// It is cut short while a part is read that ends at a known place.
    text: &'a str,
    at: usize,
    depth: usize,
    places: Vec<ShellPosition>,
    here_documents: Vec<HereDocument>,
    /// Files that the script writes, and so may run.
    written: HashSet<String>,
    /// The variables that arithmetic evaluates.
    counted: HashSet<String>,
    /// Each place that is given to a variable, with that variable's name.
    stored: Vec<(String, usize)>,
    functions: HashSet<String>,
    /// It has a `read`, which may put any place into a variable.
    reads_input: bool,
    is_in_test: bool,
    evaluates_variables: bool,
    /// Shells disagree on it, or it is not understood.
    is_unclear: bool,
}

pub(super) fn read(text: &str, depth: usize) -> Script {
    let counted = EVALUATED.map(str::to_owned).into();
    let mut parser = Parser { text, depth, counted, ..Parser::default() };
    parser.nested(|parser| parser.commands(false));
    let Parser { mut places, counted, stored, reads_input, evaluates_variables, is_unclear, .. } = parser;
    for (_, place) in stored.iter().filter(|(name, _)| evaluates_variables || counted.contains(name)) {
        places[*place].evaluate();
    }
    places
        .iter_mut()
        .filter(|_| is_unclear || (evaluates_variables && reads_input))
        .for_each(ShellPosition::evaluate);
    let marks = text.matches(MARK).count();
    if places.len() != marks {
        places = vec![ShellPosition::new(Reading::Code, None); marks];
    }
    Script { places, evaluates_variables }
}

impl<'a> Parser<'a> {
    fn rest(&self) -> &'a str {
        &self.text[self.at..]
    }

    fn peek(&self) -> Option<char> {
        self.rest().chars().next()
    }

    fn next(&mut self) -> Option<char> {
        self.peek().inspect(|c| self.at += c.len_utf8())
    }

    fn take(&mut self, start: &str) -> bool {
        let is_there = self.rest().starts_with(start);
        self.at += if is_there { start.len() } else { 0 };
        is_there
    }

    fn expect(&mut self, closer: &str) {
        self.is_unclear |= !self.take(closer);
    }

    /// Returns the places that `read` has come across.
    fn nested(&mut self, read: impl FnOnce(&mut Self)) -> Range<usize> {
        let first = self.places.len();
        if self.depth < DEEPEST {
            self.depth += 1;
            read(self);
            self.depth -= 1;
        } else {
            self.is_unclear = true;
            self.skip_to(self.text.len(), Reading::Code);
        }
        first..self.places.len()
    }

    /// Reads up to `end` and no further.
    fn within(&mut self, end: usize, read: impl FnOnce(&mut Self)) -> Range<usize> {
        let whole = self.text;
        self.text = &whole[..end];
        let places = self.nested(read);
        (self.text, self.at) = (whole, end);
        places
    }

    /// For text in which nothing has a meaning.
    fn skip_to(&mut self, end: usize, reading: Reading) {
        for (offset, _) in self.text[self.at..end].match_indices(MARK) {
            let at = self.at + offset;
            self.places.push(ShellPosition::new(reading, Some(at..at + 1)));
        }
        self.at = end;
    }

    /// Call when the mark has just been read.
    fn place(&mut self, reading: Reading) -> usize {
        let before = self.text[..self.at - 1].trim_end_matches(is_in_name);
        // A value that was pasted there may be part of the same name.
        let follows_joined = before.ends_with(MARK) && self.places.last().is_some_and(|last| last.is_joined);
        let is_joined = match reading {
            Reading::Word(Quote::Single) => false,
            Reading::Word(Quote::None) => before.ends_with(['$', '~']) || self.rest().starts_with(['<', '>']),
            _ => before.ends_with('$'),
        };
        let quote = if let Reading::Word(quote) = reading { quote } else { Quote::None };
        self.places.push(ShellPosition {
            is_joined: is_joined || follows_joined,
            quote,
            ..ShellPosition::new(reading, None)
        });
        self.places.len() - 1
    }

    /// Any name in that part of the text may be a variable that arithmetic evaluates.
    fn count_names(&mut self, part: Range<usize>) {
        let names = self.text[part].split(|c| !is_in_name(c)).filter(|word| is_name(word));
        self.counted.extend(names.map(str::to_owned));
    }

    fn evaluate(&mut self, places: Range<usize>) {
        self.places[places].iter_mut().for_each(ShellPosition::evaluate);
    }
}
