//! Finds out how each marked place of a command will be read: as text, or as code.
//!
//! Whatever is not understood counts as code. A value that is put in as text never stands in a script itself, only a
//! reference to its variable does, so a mistake here cannot make the shell run it.

mod programs;
mod script;

use std::ops::Range;

use self::programs::Use;

/// Marks a place. No argument has a NUL of its own.
pub const MARK: char = '\0';
/// What stands in a word's text for a variable's value, and for a command's output.
const VARIABLE: char = '\x01';
const OUTPUT: char = '\x02';

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Quote {
    None,
    Single,
    /// Also the body of a here-document.
    Double,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reading {
    /// It reaches the program as it is.
    Argument,
    /// In a shell script, where a reference to a variable gives the variable's text.
    Word(Quote),
    Arithmetic,
    Code,
}

#[derive(Debug, Clone)]
pub(crate) struct ShellPosition {
    pub reading: Reading,
    /// The quotes that it stands in.
    pub quote: Quote,
    /// Even a plain value would change what stands beside it, as after `$name` or before `>`.
    pub is_joined: bool,
    /// What ends the here-document that it is in, if a value could complete that line.
    pub delimiter: Option<String>,
    /// The argument that it is part of, if that may be given several times.
    pub argument: Option<Range<usize>>,
}

/// One word of a command.
#[derive(Debug, Clone, Default)]
pub(crate) struct Places {
    pub places: Vec<ShellPosition>,
    /// It is a shell's script, and that shell has the worker's variables.
    pub is_script: bool,
}

impl ShellPosition {
    fn new(reading: Reading, argument: Option<Range<usize>>) -> Self {
        Self { reading, quote: Quote::None, is_joined: false, delimiter: None, argument }
    }

    /// What stands here is read once more, as code.
    fn evaluate(&mut self) {
        if self.reading != Reading::Arithmetic {
            self.reading = Reading::Code;
        }
    }

    /// What stands here becomes part of another script, at `inner`.
    fn nest(&mut self, inner: ShellPosition) {
        self.evaluate();
        if inner.reading == Reading::Arithmetic {
            self.reading = inner.reading;
        }
        self.is_joined |= inner.is_joined;
        self.delimiter = inner.delimiter.or(self.delimiter.take());
    }

    /// Whether the value may be written here as it is, in a script or in other code.
    pub fn takes(&self, value: &str) -> bool {
        is_plain(value) && !self.is_joined && !self.delimiter.as_ref().is_some_and(|end| end.contains(value))
    }
}

/// Such a value has no quote, space, bracket or operator with which it could leave the word or string that it is in.
pub fn is_plain(value: &str) -> bool {
    !value.is_empty() && value.chars().all(|c| c.is_alphanumeric() || "_./-+:=,@".contains(c))
}

/// Whether a [`MARK`] in these words is in a script or in other code.
pub fn marks_code(words: &[String]) -> bool {
    read(words).iter().flat_map(|word| &word.places).any(|place| place.reading != Reading::Argument)
}

/// Whether a shell is given its script in these words, and so would not pass more words on to a program.
pub(crate) fn has_script(words: &[String]) -> bool {
    let uses = programs::uses(&Vec::from_iter(words.iter().map(String::as_str)));
    uses.iter().any(|found| matches!(found, Use::Script { .. } | Use::Line { .. }))
}

pub(crate) fn read_script(script: &str) -> Vec<ShellPosition> {
    script::read(script, 0).places
}

/// The places of each word of a command that is executed with no shell in between.
pub(crate) fn read(words: &[String]) -> Vec<Places> {
    let texts = Vec::from_iter(words.iter().map(String::as_str));
    let all = |word: &str, place: ShellPosition| Places {
        places: vec![place; word.matches(MARK).count()],
        is_script: false,
    };
    let mut read = Vec::from_iter(
        words.iter().map(|word| all(word, ShellPosition::new(Reading::Argument, Some(0..word.len())))),
    );
    for found in programs::uses(&texts) {
        match found {
            // A script that is nothing but the value is meant to be run.
            Use::Script { at, .. } | Use::Code { at } if is_mark(&words[at]) => {
                read[at].places[0].argument = None;
            }
            Use::Script { at, shell } => {
                let script::Script { mut places, evaluates_variables } = script::read(&words[at], 0);
                let is_script = programs::keeps_variables(&texts[..shell]);
                places.iter_mut().filter(|_| !is_script).for_each(ShellPosition::evaluate);
                read[at] = Places { places, is_script };
                let arguments = read[at + 1..].iter_mut().flat_map(|word| &mut word.places);
                arguments.filter(|_| evaluates_variables).for_each(ShellPosition::evaluate);
            }
            Use::Code { at } => read[at] = all(&words[at], ShellPosition::new(Reading::Code, None)),
            Use::Line { from } => {
                let inner = script::read(&words[from..].join(" "), 0).places;
                let places = read[from..].iter_mut().flat_map(|word| &mut word.places);
                places.zip(inner).for_each(|(place, inner)| place.nest(inner));
            }
            Use::File { .. } | Use::Stdin => {}
        }
    }
    read
}

fn is_mark(word: &str) -> bool {
    word.strip_prefix(MARK) == Some("")
}

/// Whether a shell can read and set a variable of that name.
pub fn is_name(text: &str) -> bool {
    text.starts_with(|c: char| !c.is_ascii_digit()) && text.chars().all(is_in_name)
}

fn is_in_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}
