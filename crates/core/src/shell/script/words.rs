//! One word of a script: its quotes and its expansions.

use super::{HereDocument, OUTPUT, Parser, ScriptWord, VARIABLE};
use crate::shell::{MARK, Quote, Reading, ShellPosition, is_in_name};

impl Parser<'_> {
    pub(super) fn word(&mut self) -> ScriptWord {
        let (start, first, mut word) = (self.at, self.places.len(), ScriptWord::default());
        let mut is_in_brackets = false;
        loop {
            if self.take("<(") || self.take(">(") {
                self.nested(|parser| parser.commands(true));
                word.text.push(OUTPUT);
                continue;
            }
            let Some(c) = self.peek().filter(|c| !" \t\n;&|()<>".contains(*c)) else { break };
            self.next();
            let earlier = self.places.len();
            match c {
                '\'' => self.single_quoted(&mut word),
                '"' => self.double_quoted(&mut word),
                '$' if self.take("'") => self.c_quoted(&mut word),
                _ => self.common(c, Quote::None, &mut word),
            }
            // An array's subscript is arithmetic.
            if is_in_brackets {
                self.evaluate(earlier..self.places.len());
            }
            is_in_brackets = (is_in_brackets || c == '[') && c != ']';
        }
        (word.span, word.places) = (start..self.at, first..self.places.len());
        word
    }

    fn own_place(&mut self, reading: Reading, word: &mut ScriptWord) {
        word.own.push(self.place(reading));
        word.text.push(MARK);
    }

    /// What means the same with double quotes and without.
    fn common(&mut self, c: char, quote: Quote, word: &mut ScriptWord) {
        match c {
            MARK => self.own_place(Reading::Word(quote), word),
            '\\' => self.escaped(quote, word),
            '$' => self.expansion(quote, word),
            '`' => self.backquoted(word),
            _ => word.text.push(c),
        }
    }

    fn escaped(&mut self, quote: Quote, word: &mut ScriptWord) {
        match self.next() {
            Some('\n') => return,
            Some(MARK) => {
                word.own.push(self.places.len());
                word.text.push(MARK);
                self.places
                    .push(ShellPosition { is_joined: true, ..ShellPosition::new(Reading::Code, None) });
            }
            Some(c) if quote == Quote::None || "$`\"\\".contains(c) => word.text.push(c),
            other => word.text.extend(['\\'].into_iter().chain(other)),
        }
        word.is_quoted = true;
    }

    fn single_quoted(&mut self, word: &mut ScriptWord) {
        word.is_quoted = true;
        while let Some(c) = self.peek().filter(|c| *c != '\'') {
            self.next();
            if c == MARK { self.own_place(Reading::Word(Quote::Single), word) } else { word.text.push(c) }
        }
        self.expect("'");
    }

    /// Bash's `$'...'`, which is a dollar and ordinary quotes to dash.
    fn c_quoted(&mut self, word: &mut ScriptWord) {
        let (start, first) = (self.at, self.places.len());
        self.single_quoted(word);
        let quoted = &self.text[start..self.at];
        self.is_unclear |= quoted.contains("\\'");
        let is_joined = quoted.contains("\\\0");
        self.places[first..].iter_mut().for_each(|place| place.is_joined = is_joined);
        self.evaluate(first..self.places.len());
    }

    fn double_quoted(&mut self, word: &mut ScriptWord) {
        word.is_quoted = true;
        while let Some(c) = self.peek().filter(|c| *c != '"') {
            self.next();
            self.common(c, Quote::Double, word);
        }
        self.expect("\"");
    }

    /// Call after a `$`.
    fn expansion(&mut self, quote: Quote, word: &mut ScriptWord) {
        if self.take("((") {
            self.arithmetic('(', "))");
        } else if self.take("[") {
            self.arithmetic('[', "]");
        } else if self.take("(") {
            // Shells disagree on where a body is that a substitution leaves open.
            let outer = std::mem::take(&mut self.here_documents);
            self.nested(|parser| parser.commands(true));
            self.is_unclear |= !std::mem::replace(&mut self.here_documents, outer).is_empty();
        } else if self.take("{") {
            let places = self.nested(|parser| parser.parameter(quote));
            self.evaluate(places);
            return word.text.push(VARIABLE);
        } else if self.take("$") || self.take("#") || self.take("?") {
        } else {
            let is_variable = self.peek().is_some_and(|c| is_in_name(c) || "@*".contains(c));
            return word.text.push(if is_variable { VARIABLE } else { '$' });
        }
        word.text.push(OUTPUT);
    }

    /// The inside of `${...}`.
    fn parameter(&mut self, quote: Quote) {
        let (start, mut inside) = (self.at, ScriptWord::default());
        while let Some(c) = self.peek().filter(|c| *c != '}') {
            self.next();
            match c {
                '\'' => {
                    self.is_unclear |= quote != Quote::None;
                    self.single_quoted(&mut inside);
                }
                '"' => self.double_quoted(&mut inside),
                _ => self.common(c, quote, &mut inside),
            }
        }
        // A subscript or an offset is arithmetic, and `${!x}` and `${x@P}` evaluate x.
        let operator = self.text[start..self.at].trim_start_matches(is_in_name);
        let is_offset =
            operator.strip_prefix(':').is_some_and(|rest| !rest.starts_with(['-', '=', '?', '+']));
        if operator.starts_with(['!', '@']) {
            self.count_names(start..self.at);
        } else if is_offset || operator.starts_with('[') {
            self.count_names(self.at - operator.len()..self.at);
        }
        self.expect("}");
    }

    /// Call after the opening brackets.
    pub(super) fn arithmetic(&mut self, opener: char, end: &str) {
        let (start, mut inside, mut open) = (self.at, ScriptWord::default(), 0);
        let places = self.nested(|parser| {
            while let Some(c) = parser.peek().filter(|c| open > 0 || !end.starts_with(*c)) {
                parser.next();
                open += i32::from(c == opener) - i32::from(end.starts_with(c));
                match c {
                    MARK => parser.own_place(Reading::Arithmetic, &mut inside),
                    _ => parser.common(c, Quote::Double, &mut inside),
                }
            }
        });
        self.evaluate(places);
        self.count_names(start..self.at);
        self.expect(end);
    }

    fn backquoted(&mut self, word: &mut ScriptWord) {
        let mut is_escaped = false;
        let length = self.rest().find(|c| {
            let is_end = c == '`' && !is_escaped;
            is_escaped = c == '\\' && !is_escaped;
            is_end
        });
        let end = length.map_or(self.text.len(), |length| self.at + length);
        // Backslashes are taken off before the command is read.
        let has_backslash = self.text[self.at..end].contains('\\');
        let outer = std::mem::take(&mut self.here_documents);
        let places = self.within(end, |parser| parser.commands(false));
        self.is_unclear |= !std::mem::replace(&mut self.here_documents, outer).is_empty();
        if has_backslash {
            self.evaluate(places);
        }
        self.expect("`");
        word.text.push(OUTPUT);
    }

    /// Call at the start of the body's first line.
    pub(super) fn here_document(&mut self, document: &HereDocument) {
        let bare = |line: &'_ str| {
            let line = line.strip_suffix('\n').unwrap_or(line);
            if document.strips_tabs { line.trim_start_matches('\t') } else { line }.to_owned()
        };
        let body = Vec::from_iter(
            self.rest().split_inclusive('\n').take_while(|line| bare(line) != document.delimiter),
        );
        let end = self.at + body.iter().map(|line| line.len()).sum::<usize>();
        // Such a line goes on in the next, which then ends nothing.
        self.is_unclear |= !document.is_literal && body.last().is_some_and(|line| line.ends_with("\\\n"));
        let mut inside = ScriptWord::default();
        let places = self.within(end, |parser| {
            while let Some(c) = parser.next() {
                match c {
                    MARK if document.is_literal => {
                        inside.own.push(parser.places.len());
                        parser.places.push(ShellPosition::new(Reading::Code, None));
                    }
                    _ if document.is_literal => {}
                    _ => parser.common(c, Quote::Double, &mut inside),
                }
            }
        });
        inside.own.iter().for_each(|place| self.places[*place].quote = Quote::None);
        let could_end = |line: String| {
            line.split_once(MARK).zip(line.rsplit_once(MARK)).is_some_and(|((before, _), (_, after))| {
                document.delimiter.starts_with(before) && document.delimiter.ends_with(after)
            })
        };
        let delimiter = body.iter().any(|line| could_end(bare(line))).then_some(&document.delimiter);
        self.places[places.clone()].iter_mut().for_each(|place| place.delimiter = delimiter.cloned());
        if document.is_code {
            self.evaluates_variables |= inside.text.contains(VARIABLE);
            self.evaluate(places);
        }
        let last_line = self.rest().find('\n').map_or(self.text.len(), |length| self.at + length + 1);
        self.skip_to(last_line, Reading::Code);
    }
}
