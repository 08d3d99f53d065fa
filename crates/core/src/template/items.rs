//! Puts a task's items into its stage's command.

use std::io::Write;
use std::ops::Range;

use super::{ITEM, Template, in_code, refusal};
use crate::job::Command;
use crate::plan::{ItemSource, StagePlan};
use crate::shell::{self, MARK, Places, Reading};
use crate::{Invalid, limits};

/// It holds a task's item, or a batch's items one a line.
pub const ITEM_VARIABLE: &str = "RUNYARD_ITEM";
/// Linux's usual `ARG_MAX`, less room for the variables that a task inherits.
const EXEC_BYTES: usize = (2 << 20) - (128 << 10);
/// Leaves room for a variable's name.
const PIECE_BYTES: usize = limits::ARGUMENT_BYTES - 64;

struct TemplateWord {
    template: Template,
    marked: String,
    read: Places,
    /// It reads the item's variable itself.
    names_variable: bool,
}

/// What all of a stage's tasks have in common.
pub struct ItemCommand {
    words: Vec<TemplateWord>,
    env: Vec<(String, Template)>,
    is_batched: bool,
}

/// One task's.
#[derive(Debug, Default)]
pub struct Filled {
    pub arguments: Vec<Vec<u8>>,
    /// The stage's own, and those that hold the items.
    pub variables: Vec<(String, Vec<u8>)>,
}

fn too_long(what: &str, limit: &str, items: usize) -> Invalid {
    Invalid::new(format!("with {items} item(s), {what} passes Linux's limit of {limit}"))
        .help("make the batch smaller, or give the items as arguments, with {}")
}

fn assign(script: &mut Vec<u8>, variable: &str, value: &[u8]) {
    let _ = write!(script, "{variable}='");
    script.extend(Vec::from_iter(value.split(|byte| *byte == b'\'')).join(&br"'\''"[..]));
    script.extend(b"'; ");
}

impl ItemCommand {
    pub fn of(stage: &StagePlan) -> Self {
        match &stage.command {
            Command::Words(words) => Self::new(stage, words),
            Command::Shell(line) => Self::new(stage, &["sh", "-c", line].map(str::to_owned)),
        }
    }

    /// `words` are the stage's command as it is executed.
    pub fn new(stage: &StagePlan, words: &[String]) -> Self {
        let parse = if stage.items == ItemSource::None { Template::without_item } else { Template::of_item };
        let templates = Vec::from_iter(words.iter().map(|word| parse(word)));
        let marked = Vec::from_iter(templates.iter().map(Template::marked));
        let mut read = shell::read(&marked);
        // A list may be one of commands, for `sh -c {}` to run. The names of files never are.
        if matches!(stage.items, ItemSource::Glob(_) | ItemSource::Inherited) {
            let places = read.iter_mut().flat_map(|word| &mut word.places);
            let whole_scripts = places.filter(|it| it.reading == Reading::Argument && it.argument.is_none());
            whole_scripts.for_each(|place| place.reading = Reading::Code);
        }
        let word = |((template, marked), read): ((Template, String), Places)| TemplateWord {
            names_variable: marked.contains(ITEM_VARIABLE),
            template,
            marked,
            read,
        };
        Self {
            words: templates.into_iter().zip(marked).zip(read).map(word).collect(),
            env: stage.env.iter().map(|(name, value)| (name.clone(), parse(value))).collect(),
            is_batched: stage.batch > 1,
        }
    }

    /// Refuses a command that some item would not stay text in. Call it where the items are not known yet.
    pub fn check_for_any_item(&self) -> Result<(), Invalid> {
        let mut places = self.words.iter().flat_map(|word| &word.read.places);
        match places.find(|place| matches!(place.reading, Reading::Code | Reading::Arithmetic)) {
            Some(place) => Err(refusal(place, ITEM, None, ITEM_VARIABLE)),
            None => Ok(()),
        }
    }

    /// Whether [`Self::fill`] may refuse some items and take others.
    pub fn depends_on_items(&self) -> bool {
        self.is_batched || self.check_for_any_item().is_err()
    }

    pub fn fill(&self, items: &[&[u8]]) -> Result<Filled, Invalid> {
        let (mut filled, lines) = (Filled::default(), items.join(&b'\n'));
        let fits = lines.len() + ITEM_VARIABLE.len() < limits::ARGUMENT_BYTES;
        let mut is_given = fits;
        for word in &self.words {
            if word.read.places.iter().any(|place| place.argument.is_none()) && self.is_batched {
                return Err(Invalid::new(
                    "in a batch, {} must be in an argument, which is repeated for each item",
                )
                .help(format!(
                    "pass {{}} as an argument, or read the items from {ITEM_VARIABLE}, one a line"
                )));
            }
            let is_whole = |place: &shell::ShellPosition| place.argument == Some(0..word.marked.len());
            if word.template.has_holes() && (!self.is_batched || word.read.places.iter().all(is_whole)) {
                for item in items {
                    let mut argument = Vec::new();
                    word.fill(0..word.marked.len(), item, ITEM_VARIABLE, &mut argument)?;
                    filled.arguments.push(argument);
                }
            } else if word.template.has_holes() || (word.names_variable && !fits) {
                let mut script = Vec::new();
                if word.names_variable && !fits {
                    word.read
                        .is_script
                        .then_some(())
                        .ok_or_else(|| too_long(ITEM_VARIABLE, "128 KiB", items.len()))?;
                    assign(&mut script, ITEM_VARIABLE, &lines);
                }
                word.fill_batch(items, &mut script)?;
                let script =
                    if word.read.is_script { in_pieces(script, &mut filled.variables) } else { script };
                filled.arguments.push(script);
                is_given = true;
            } else {
                filled.arguments.push(word.template.fill(b""));
            }
            is_given |= word.template.has_holes();
        }
        if !is_given {
            return Err(too_long(ITEM_VARIABLE, "128 KiB", items.len()));
        }
        filled.variables.extend(self.env.iter().map(|(name, value)| (name.clone(), value.fill(&lines))));
        filled.variables.retain(|(name, _)| name != ITEM_VARIABLE);
        filled.variables.extend((fits && !items.is_empty()).then(|| (ITEM_VARIABLE.to_owned(), lines)));
        filled.check_size(items.len())?;
        Ok(filled)
    }
}

impl Filled {
    fn check_size(&self, items: usize) -> Result<(), Invalid> {
        let sizes = || {
            let variables =
                self.variables.iter().map(|(name, value)| (name.as_str(), name.len() + 1 + value.len()));
            self.arguments.iter().map(|argument| ("an argument", argument.len())).chain(variables)
        };
        if let Some((what, _)) = sizes().find(|(_, size)| *size > limits::ARGUMENT_BYTES) {
            return Err(too_long(what, "128 KiB", items));
        }
        // Each also has a NUL and a pointer.
        if sizes().map(|(_, size)| size + 9).sum::<usize>() > EXEC_BYTES {
            return Err(too_long("the command", "2 MiB", items).help("make the batch smaller"));
        }
        Ok(())
    }
}

impl TemplateWord {
    /// Appends that part of the word, for one item.
    fn fill(&self, part: Range<usize>, item: &[u8], variable: &str, to: &mut Vec<u8>) -> Result<(), Invalid> {
        let first = self.marked[..part.start].matches(MARK).count();
        let mut pieces = self.marked[part].split(MARK);
        to.extend(pieces.next().unwrap_or_default().as_bytes());
        for (place, piece) in self.read.places[first..].iter().zip(pieces) {
            if place.reading == Reading::Argument {
                to.extend(item);
            } else {
                let text = in_code(place, std::str::from_utf8(item).ok(), variable, to).ok_or_else(|| {
                    refusal(place, ITEM, Some(&String::from_utf8_lossy(item)), ITEM_VARIABLE)
                })?;
                to.extend(text.as_bytes());
            }
            to.extend(piece.as_bytes());
        }
        Ok(())
    }

    /// Repeats the script's arguments. The script sets the items' variables itself, since as many in the environment
    /// would leave its programs no room for their arguments.
    fn fill_batch(&self, items: &[&[u8]], script: &mut Vec<u8>) -> Result<(), Invalid> {
        let mut arguments =
            Vec::from_iter(self.read.places.iter().filter_map(|place| place.argument.clone()));
        arguments.sort_by_key(|argument| argument.start);
        let (mut body, mut copied, mut is_referred_to) = (Vec::new(), 0, vec![false; items.len()]);
        for argument in arguments {
            if argument.start < copied {
                continue;
            }
            body.extend(&self.marked.as_bytes()[copied..argument.start]);
            for (number, item) in items.iter().enumerate() {
                body.extend((number > 0).then_some(b' '));
                let (start, variable) = (body.len(), format!("{ITEM_VARIABLE}_{number}"));
                self.fill(argument.clone(), item, &variable, &mut body)?;
                is_referred_to[number] |= memchr::memmem::find(&body[start..], variable.as_bytes()).is_some();
            }
            copied = argument.end;
        }
        for (number, item) in items.iter().enumerate().filter(|(number, _)| is_referred_to[*number]) {
            assign(script, &format!("{ITEM_VARIABLE}_{number}"), item);
        }
        script.extend(body.into_iter().chain(self.marked[copied..].bytes()));
        Ok(())
    }
}

/// A script that is too long for one argument travels in several variables, which it then unsets.
fn in_pieces(script: Vec<u8>, variables: &mut Vec<(String, Vec<u8>)>) -> Vec<u8> {
    if script.len() <= limits::ARGUMENT_BYTES {
        return script;
    }
    let first = variables.len();
    for piece in script.chunks(PIECE_BYTES) {
        variables.push((format!("RUNYARD_SCRIPT_{}", variables.len()), piece.to_vec()));
    }
    let names = Vec::from_iter(variables[first..].iter().map(|(name, _)| name.as_str()));
    format!("eval \"unset {}; ${}\"", names.join(" "), names.join("$")).into_bytes()
}
