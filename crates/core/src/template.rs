//! Fills in `{run_id}`, `{output_dir}`, a grid's names and a task's `{}`, and leaves all other braces alone.
//!
//! One rule serves them all: a value arrives as text, or it is refused. They are filled in at different times, so each
//! step escapes what a later one would take for a placeholder.

mod items;

use std::borrow::Cow;

pub use self::items::{Filled, ITEM_VARIABLE, ItemCommand};
use crate::Invalid;
use crate::job::Command;
use crate::shell::{self, MARK, Quote, Reading, ShellPosition};

/// Those that planning fills in.
pub(crate) const OWN: [&str; 2] = ["run_id", "output_dir"];
/// The name of `{}`.
pub(crate) const ITEM: &str = "";
/// Where a command's name may stand, these are syntax.
const KEYWORDS: [&str; 18] = [
    "if", "then", "elif", "else", "fi", "for", "in", "while", "until", "do", "done", "case", "esac",
    "select", "function", "time", "coproc", "-",
];

#[derive(Clone, Copy)]
pub(crate) struct Placeholder<'a> {
    pub name: &'a str,
    pub value: &'a str,
    /// The worker's variable that holds the same value.
    pub variable: &'a str,
}

/// Text with holes in it.
#[derive(Debug, Clone, PartialEq)]
pub struct Template {
    /// One more than there are holes.
    pieces: Vec<String>,
    /// Each is the place of its name among those that were looked for.
    holes: Vec<usize>,
}

impl Template {
    pub(crate) fn parse(text: &str, names: &[&str]) -> Self {
        let (mut pieces, mut holes, mut piece, mut rest) = (Vec::new(), Vec::new(), String::new(), text);
        while let Some((before, after)) = rest.split_once('{') {
            piece.push_str(before);
            rest = after;
            let found = names
                .iter()
                .enumerate()
                .find_map(|(place, name)| Some((place, rest.strip_prefix(name)?.strip_prefix('}')?)));
            match found {
                // `${run_id}` belongs to the shell or to Hydra.
                Some((place, after)) if !piece.ends_with('$') => {
                    if piece.ends_with('{') && after.starts_with('}') {
                        piece.push_str(names[place]);
                    } else {
                        pieces.push(std::mem::take(&mut piece));
                        holes.push(place);
                    }
                    rest = after;
                }
                _ => piece.push('{'),
            }
        }
        pieces.push(piece + rest);
        Self { pieces, holes }
    }

    /// With a hole at each `{}`.
    pub fn of_item(text: &str) -> Self {
        Self::parse(text, &[ITEM])
    }

    /// For a task that has no item: `{}` stays.
    pub fn without_item(text: &str) -> Self {
        Self { pieces: vec![Self::of_item(text).pieces.join("{}")], holes: Vec::new() }
    }

    pub fn has_holes(&self) -> bool {
        !self.holes.is_empty()
    }

    pub fn fill(&self, item: &[u8]) -> Vec<u8> {
        self.pieces.iter().map(String::as_bytes).collect::<Vec<_>>().join(item)
    }

    /// Planning refuses a NUL that is no mark.
    fn marked(&self) -> String {
        Vec::from_iter(self.pieces.iter().map(|piece| piece.replace(MARK, " "))).join("\0")
    }

    /// Text that parses to this, if there is any. None has a `$` before a hole, or braces around one.
    fn write(&self, names: &[&str]) -> Option<String> {
        let escaped = |piece: &String| {
            let (mut text, mut rest) = (String::new(), piece.as_str());
            while let Some((before, after)) = rest.split_once('{') {
                text += before;
                let is_next = |name: &&&str| after.strip_prefix(**name).is_some_and(|it| it.starts_with('}'));
                let name = names.iter().find(is_next).filter(|_| !text.ends_with('$'));
                text += &name.map_or("{".to_owned(), |name| format!("{{{{{name}}}"));
                rest = &after[name.map_or(0, |name| name.len())..];
            }
            text + rest
        };
        let mut text = escaped(&self.pieces[0]);
        for (hole, piece) in self.holes.iter().zip(&self.pieces[1..]) {
            text.extend(["{", names[*hole], "}", &escaped(piece)]);
        }
        (Self::parse(&text, names) == *self).then_some(text)
    }
}

/// For a variable's value that nothing fills in afterwards.
pub(crate) fn fill(text: &str, placeholders: &[Placeholder<'_>]) -> String {
    let template = Template::parse(text, &Vec::from_iter(placeholders.iter().map(|it| it.name)));
    let values = template.holes.iter().map(|hole| placeholders[*hole].value).chain([""]);
    template.pieces.iter().zip(values).flat_map(|(piece, value)| [piece, value]).collect()
}

/// One step of filling in.
#[derive(Clone, Copy)]
pub(crate) struct Filler<'a> {
    pub placeholders: &'a [Placeholder<'a>],
    /// The names that are filled in after this step.
    pub later: &'a [&'a str],
}

impl Filler<'_> {
    /// For a variable's value or a path.
    pub fn text(&self, text: &str) -> Result<String, Invalid> {
        self.render(&self.parse(text), &[])
    }

    pub fn shell_line(&self, line: &str) -> Result<String, Invalid> {
        Ok(self.words(&["sh", "-c", line].map(str::to_owned))?.remove(2))
    }

    pub fn command(&self, command: &Command) -> Result<Command, Invalid> {
        match command {
            Command::Words(words) => self.words(words).map(Command::Words),
            Command::Shell(line) => self.shell_line(line).map(Command::Shell),
        }
    }

    fn words(&self, words: &[String]) -> Result<Vec<String>, Invalid> {
        let templates = Vec::from_iter(words.iter().map(|word| self.parse(word)));
        let is_filled = templates.iter().flat_map(|it| &it.holes).any(|hole| *hole < self.placeholders.len());
        let read = match is_filled {
            true => shell::read(&Vec::from_iter(templates.iter().map(Template::marked))),
            false => vec![Default::default(); words.len()],
        };
        templates.iter().zip(read).map(|(template, read)| self.render(template, &read.places)).collect()
    }

    fn parse(&self, text: &str) -> Template {
        let names = self.placeholders.iter().map(|it| it.name).chain(self.later.iter().copied());
        Template::parse(text, &Vec::from_iter(names))
    }

    fn render(&self, template: &Template, places: &[ShellPosition]) -> Result<String, Invalid> {
        let (mut left, mut piece) =
            (Template { pieces: Vec::new(), holes: Vec::new() }, template.pieces[0].clone());
        for (number, (hole, next)) in template.holes.iter().zip(&template.pieces[1..]).enumerate() {
            match (self.placeholders.get(*hole), places.get(number)) {
                (None, _) => {
                    left.pieces.push(std::mem::take(&mut piece));
                    left.holes.push(hole - self.placeholders.len());
                }
                (Some(it), Some(place)) if place.reading != Reading::Argument => {
                    piece += &in_code(place, Some(it.value), it.variable, piece.as_bytes())
                        .ok_or_else(|| refusal(place, it.name, Some(it.value), it.variable))?;
                }
                (Some(it), _) => piece += it.value,
            }
            piece += next;
        }
        left.pieces.push(piece);
        left.write(self.later).ok_or_else(|| {
            let used = template.holes.iter().filter_map(|hole| self.placeholders.get(*hole));
            Invalid::new("a value's `$` or braces would join the placeholder that stands next to it").help(
                format!(
                    "put something between them, or read the value from {}",
                    Vec::from_iter(used.map(|it| it.variable)).join(" or ")
                ),
            )
        })
    }
}

/// What stands for a value in a script or other code, after `before`. None if it could not stay text there.
///
/// `value` is None where it is not UTF-8.
fn in_code<'a>(
    place: &ShellPosition,
    value: Option<&'a str>,
    variable: &str,
    before: &[u8],
) -> Option<Cow<'a, str>> {
    let pasted = value.filter(|value| place.takes(value));
    match place.reading {
        Reading::Argument => value.map(Cow::from),
        Reading::Code => pasted.map(Cow::from),
        Reading::Arithmetic => {
            // A shell would evaluate anything else, and read 010 as octal.
            let number: i64 = pasted?.parse().ok()?;
            Some(match before.last() {
                Some(b'#' | b'0'..=b'9') if number >= 0 => pasted?.into(),
                Some(b'-') if number < 0 => format!("({number})").into(),
                _ => number.to_string().into(),
            })
        }
        Reading::Word(quote) => {
            let is_inert = |value: &&str| {
                value.chars().all(|c| c.is_ascii_alphanumeric() || "_./-".contains(c))
                    && !KEYWORDS.contains(value)
            };
            Some(pasted.filter(is_inert).map_or_else(|| reference(variable, quote).into(), Cow::from))
        }
    }
}

/// The variable's value as one word, whatever it holds.
fn reference(variable: &str, quote: Quote) -> String {
    match quote {
        Quote::None => format!("\"${variable}\""),
        Quote::Single => format!("'\"${variable}\"'"),
        Quote::Double => format!("${{{variable}}}"),
    }
}

/// `value` is None where it is not known yet.
fn refusal(place: &ShellPosition, name: &str, value: Option<&str>, variable: &str) -> Invalid {
    let subject = match value {
        Some(value) => format!("its value {value:?}"),
        None => "its value, which is not known yet,".to_owned(),
    };
    let message = match place.reading {
        Reading::Arithmetic if value.is_some() && !place.is_joined => {
            format!("{{{name}}} is in a shell's arithmetic, and {subject} is not a whole number")
        }
        _ => format!("{{{name}}} stands where {subject} could be read as code, and not as text"),
    };
    Invalid::new(message).help(format!(
        "pass {{{name}}} as an argument of its own, or read the variable {variable}, \
         as in \"${variable}\" or os.environ[\"{variable}\"]"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLACEHOLDERS: &[Placeholder<'_>] = &[
        Placeholder { name: "run_id", value: "a-1", variable: "ID" },
        Placeholder { name: "output_dir", value: "/o d/{run_id}", variable: "OUT" },
    ];

    #[test]
    fn only_known_names_are_filled() {
        for (text, expected) in [
            ("--out={output_dir}/{run_id}", "--out=/o d/{run_id}/a-1"),
            ("{{run_id}}", "{run_id}"),
            ("${run_id} ${lr} {lr} {{lr}} {} {", "${run_id} ${lr} {lr} {{lr}} {} {"),
            (r#"{"id": {run_id}}"#, r#"{"id": a-1}"#),
            ("{{run_id},b}", "{a-1,b}"),
        ] {
            assert_eq!(fill(text, PLACEHOLDERS), expected);
        }
    }

    #[test]
    fn a_shell_gets_odd_values_through_a_variable() {
        let line = "# it's\nls {output_dir} \"{output_dir}/x\" '{output_dir}' {run_id} $A{run_id}";
        assert_eq!(
            Filler { placeholders: PLACEHOLDERS, later: &[] }.shell_line(line).unwrap(),
            "# it's\nls \"$OUT\" \"${OUT}/x\" ''\"$OUT\"'' a-1 $A\"$ID\""
        );
    }
}
