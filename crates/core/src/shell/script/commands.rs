//! Splits a script into simple commands, and finds what each does with its words.

use super::{HereDocument, Parser, ScriptWord, VARIABLE};
use crate::shell::programs::{self, Use};
use crate::shell::{MARK, Quote, Reading, is_mark, is_name};

/// A command's name may follow them.
const KEYWORDS: &[&str] =
    &["!", "{", "if", "then", "elif", "else", "while", "until", "do", "time", "coproc", "command", "builtin"];
/// Their arguments are code, or the names of variables, in which bash evaluates a subscript.
const EVALUATING: &[&str] =
    &["let", "read", "unset", "mapfile", "readarray", "getopts", "wait", "compgen", "complete"];
const DECLARING: &[&str] = &["export", "readonly", "local", "declare", "typeset"];
const COMPARISONS: &[&str] = &["-eq", "-ne", "-lt", "-le", "-gt", "-ge"];

#[derive(Default)]
struct SimpleCommand {
    words: Vec<ScriptWord>,
    /// What `<` and `<<<` give it.
    inputs: Vec<ScriptWord>,
    /// How many places there were at the `|` before it.
    piped: Option<usize>,
}

impl SimpleCommand {
    /// From its name on.
    fn named(&self) -> &[ScriptWord] {
        let is_prefix =
            |word: &&ScriptWord| KEYWORDS.contains(&word.text.as_str()) || assigned(word).is_some();
        let skipped = match self.words.first() {
            Some(first) if first.text == "function" => 2.min(self.words.len()),
            _ => 0,
        };
        &self.words[skipped + self.words[skipped..].iter().take_while(is_prefix).count()..]
    }
}

/// The variable that the word gives a value.
fn assigned(word: &ScriptWord) -> Option<&str> {
    word.text.split_once('=').map(|(name, _)| name.trim_end_matches('+')).filter(|name| is_name(name))
}

impl Parser<'_> {
    /// Reads to the end or, in brackets, past the closing one.
    pub(super) fn commands(&mut self, is_in_brackets: bool) {
        let (mut command, mut cases) = (SimpleCommand::default(), 0_usize);
        while let Some(c) = self.peek() {
            if self.take(" ") || self.take("\t") || self.take("\\\n") {
            } else if c == '#' {
                let end = self.rest().find('\n').map_or(self.text.len(), |length| self.at + length);
                self.skip_to(end, Reading::Word(Quote::None));
            } else if "<>".contains(c) && !self.rest()[1..].starts_with('(') {
                self.redirection(&mut command);
            } else if !"\n;&|()".contains(c) {
                let word = self.word();
                // The number in `2>file` is no argument.
                if !(word.text.parse::<u8>().is_ok() && self.rest().starts_with(['<', '>'])) {
                    command.words.push(word);
                }
            } else {
                let ended = std::mem::take(&mut command);
                self.finish(&ended, &mut cases);
                // A pipe goes on over a line's end, and into brackets.
                command.piped = ended.piped.filter(|_| ended.words.is_empty());
                if self.take("||") {
                } else if self.take("|") {
                    command.piped = Some(self.places.len());
                } else if self.take("((") {
                    self.arithmetic('(', "))");
                } else if self.take("(") {
                    self.functions.extend(ended.words.last().map(|name| name.text.clone()));
                    self.nested(|parser| parser.commands(true));
                } else if self.take("\n") {
                    std::mem::take(&mut self.here_documents).iter().for_each(|it| self.here_document(it));
                } else if self.next() == Some(')') && cases == 0 {
                    if is_in_brackets {
                        return;
                    }
                    self.is_unclear = true;
                }
            }
        }
        self.finish(&command, &mut cases);
        self.is_unclear |= is_in_brackets;
    }

    fn redirection(&mut self, command: &mut SimpleCommand) {
        let operators = ["<<<", "<<-", "<<", "<&", "<>", "<", ">>", ">&", ">|", ">"];
        let operator = operators.into_iter().find(|operator| self.take(operator)).unwrap_or_default();
        while self.take(" ") || self.take("\t") {}
        let target = self.word();
        match operator {
            "<<" | "<<-" => {
                for place in &mut self.places[target.places] {
                    (place.reading, place.is_joined) = (Reading::Code, true);
                }
                self.is_unclear |= target.text.contains(char::is_control);
                let (is_literal, strips_tabs) = (target.is_quoted, operator == "<<-");
                let document =
                    HereDocument { delimiter: target.text, is_literal, strips_tabs, is_code: false };
                self.here_documents.push(document);
            }
            // Bash expands this word twice.
            ">&" | "<&" => self.evaluate(target.places),
            "<" | "<<<" => command.inputs.push(target),
            _ => drop(self.written.insert(target.text.trim_start_matches("./").to_owned())),
        }
    }

    fn finish(&mut self, command: &SimpleCommand, cases: &mut usize) {
        for word in &command.words {
            assigned(word).into_iter().for_each(|name| self.store(name, std::slice::from_ref(word)));
        }
        if let [keyword, name, ..] = &command.words[..]
            && keyword.text == "function"
        {
            self.functions.insert(name.text.clone());
        }
        let words = command.named();
        let texts = Vec::from_iter(words.iter().map(|word| word.text.as_str()));
        let Some((&name, arguments)) = texts.first().zip(words.get(1..)) else { return };
        for word in arguments {
            word.own.iter().for_each(|place| self.places[*place].argument = Some(word.span.clone()));
        }
        self.reads_input |= ["read", "mapfile", "readarray"].contains(&name);
        let mut uses = programs::uses(&texts);
        uses.push(Use::File { at: 0 });
        match name {
            "case" if texts.get(3) != Some(&"esac") && !words[0].is_quoted => *cases += 1,
            "esac" if !words[0].is_quoted => *cases = cases.saturating_sub(1),
            "eval" | "trap" => uses.push(Use::Line { from: 1 }),
            "." | "source" => uses.push(programs::file(&texts, 1)),
            "tee" => self.written.extend(texts[1..].iter().map(|it| it.trim_start_matches("./").to_owned())),
            "for" | "select" if words.len() > 2 => self.store(texts[1], &words[2..]),
            _ if name == "set" || self.functions.contains(name) => self.store("@", arguments),
            "[[" => self.is_in_test = true,
            // An alias may be any piece of a command.
            "alias" => self.is_unclear = true,
            _ if EVALUATING.contains(&name) => {
                arguments.iter().for_each(|it| self.evaluate(it.places.clone()))
            }
            _ if DECLARING.contains(&name) => {
                let is_typed =
                    texts.iter().any(|text| text.starts_with('-') && text.contains(['i', 'a', 'A', 'n']));
                for word in arguments {
                    word.own.iter().for_each(|place| self.places[*place].argument = None);
                    if is_typed || assigned(word).is_none() {
                        self.evaluate(word.places.clone());
                        self.counted.insert(assigned(word).unwrap_or(&word.text).to_owned());
                    }
                }
            }
            // To bash, a subscript may have spaces.
            _ if name != "[" && name.matches('[').count() > name.matches(']').count() => {
                self.is_unclear = true
            }
            _ => {}
        }
        arguments.iter().filter(|_| name == "let").for_each(|word| self.count_names(word.span.clone()));
        self.operands_of_tests(words);
        uses.into_iter().for_each(|found| self.apply(found, words, command));
    }

    fn store(&mut self, name: &str, words: &[ScriptWord]) {
        self.stored.extend(words.iter().flat_map(|word| &word.own).map(|place| (name.to_owned(), *place)));
    }

    /// `[[ A -eq B ]]` evaluates both sides, and `-v NAME` a subscript.
    fn operands_of_tests(&mut self, words: &[ScriptWord]) {
        let takes_names = self.is_in_test || ["test", "[", "printf"].contains(&words[0].text.as_str());
        for (at, word) in words.iter().enumerate() {
            if self.is_in_test && COMPARISONS.contains(&word.text.as_str()) {
                for side in [at.wrapping_sub(1), at + 1].into_iter().filter_map(|at| words.get(at)) {
                    side.own.iter().for_each(|place| self.places[*place].reading = Reading::Arithmetic);
                    self.evaluate(side.places.clone());
                    self.count_names(side.span.clone());
                }
            } else if let Some(name) = words.get(at + 1).filter(|_| takes_names && word.text == "-v") {
                self.evaluate(name.places.clone());
            }
            self.is_in_test &= word.text != "]]";
        }
    }

    fn apply(&mut self, found: Use, words: &[ScriptWord], command: &SimpleCommand) {
        match found {
            Use::Script { at, .. } | Use::Code { at } => {
                let word = &words[at];
                word.own.iter().for_each(|place| self.places[*place].argument = None);
                match found {
                    // A script that is nothing but the value is meant to be run.
                    _ if is_mark(&word.text) => {}
                    Use::Script { .. } => self.nest(&words[at..=at]),
                    _ => self.as_code(word),
                }
            }
            Use::Line { from } => self.nest(&words[from..]),
            Use::File { at } => {
                // Such as `source <(...)`.
                if self.text[words[at].span.clone()].starts_with("<(") {
                    self.evaluate(words[at].places.clone());
                }
                if self.was_written(&words[at]) {
                    self.evaluate(0..words[0].places.start);
                }
            }
            Use::Stdin => {
                let is_fed = command.inputs.iter().any(|input| self.was_written(input));
                self.evaluate(0..command.piped.or(is_fed.then_some(words[0].places.start)).unwrap_or(0));
                for input in &command.inputs {
                    let is_file = !self.text[..input.span.start].trim_end().ends_with("<<<");
                    if !is_file || input.places.len() > input.own.len() {
                        self.as_code(input);
                    }
                }
                self.here_documents.iter_mut().for_each(|document| document.is_code = true);
            }
        }
    }

    fn was_written(&self, path: &ScriptWord) -> bool {
        self.written.contains(path.text.trim_start_matches("./"))
    }

    fn as_code(&mut self, word: &ScriptWord) {
        self.evaluates_variables |= word.text.contains(VARIABLE);
        self.evaluate(word.places.clone());
    }

    /// The words, with their quotes taken off, are another script.
    fn nest(&mut self, words: &[ScriptWord]) {
        words.iter().for_each(|word| self.as_code(word));
        let text = Vec::from_iter(words.iter().map(|word| word.text.as_str())).join(" ");
        // Each level reads all that is in it, so only a script with something to find is worth that.
        if text.contains(MARK) && self.depth < 8 {
            let inner = super::read(&text, self.depth + 2);
            let own = words.iter().flat_map(|word| &word.own);
            own.zip(inner.places).for_each(|(place, inner)| self.places[*place].nest(inner));
        }
    }
}
