//! Rewrites what Python's patterns and replacements spell differently from the regex engine's.

use std::str::Chars;

/// What `\w`, `\d` and `\s` stand for.
#[derive(Clone, Copy)]
pub(super) enum Alphabet {
    Unicode,
    /// The ASCII part of that.
    AsciiText,
    /// Python's `(?a)`.
    AsciiFlag,
}

pub(super) struct RegexTranslation {
    pub pattern: String,
    /// The names of groups 1 and up. The engine refuses `\1` beside named groups, so it is told of no names.
    pub groups: Vec<Option<String>>,
}

pub(super) enum ReplacementPart {
    Text(String),
    Group(usize),
}

struct RegexTranslator<'a> {
    rest: Chars<'a>,
    groups: Vec<Option<String>>,
    alphabet: Alphabet,
    verbose: bool,
}

pub(super) fn pattern(typed: &str, alphabet: Alphabet) -> Result<RegexTranslation, String> {
    let mut translator =
        RegexTranslator { rest: typed.chars(), groups: Vec::new(), alphabet, verbose: false };
    let mut pattern = String::new();
    while let Some(next) = translator.rest.next() {
        pattern += &match next {
            '\\' => translator.escape(false)?,
            '[' => translator.class()?,
            '(' => translator.group()?,
            '{' => translator.repetition(),
            '}' | ']' => literal(next),
            '#' if translator.verbose => {
                translator.rest.find(|c| *c == '\n');
                continue;
            }
            _ if translator.verbose && next.is_ascii_whitespace() => continue,
            '*' | '+' | '?' if pattern.is_empty() => return Err("nothing to repeat".to_owned()),
            _ => next.to_string(),
        };
    }
    Ok(RegexTranslation { pattern, groups: translator.groups })
}

impl RegexTranslator<'_> {
    /// After a backslash.
    fn escape(&mut self, in_class: bool) -> Result<String, String> {
        if let Some(character) = octal(&mut self.rest, in_class)? {
            return Ok(literal(character));
        }
        if !in_class && let Some(number) = group_number(&mut self.rest) {
            return self.backreference(&number);
        }
        let next = self.rest.next().ok_or("it ends in a backslash")?;
        let (word, digit, space) = match self.alphabet {
            // Rust's `\w` also has combining marks.
            Alphabet::Unicode => (r"\p{L}\p{N}_", r"\d", r"\s\x1c-\x1f"),
            Alphabet::AsciiText => ("a-zA-Z0-9_", "0-9", r"\t-\r\x1c-\x20"),
            Alphabet::AsciiFlag => ("a-zA-Z0-9_", "0-9", r"\t-\r\x20"),
        };
        let set = match next.to_ascii_lowercase() {
            'w' => word,
            'd' => digit,
            _ => space,
        };
        Ok(match next {
            'w' | 'd' | 's' => format!("[{set}]"),
            'W' | 'D' | 'S' => format!("[^{set}]"),
            'b' if !in_class => {
                format!("(?:(?<=[{word}])(?![{word}])|(?<![{word}])(?=[{word}]))")
            }
            'B' if !in_class => format!("(?:(?<=[{word}])(?=[{word}])|(?<![{word}])(?![{word}]))"),
            'A' if !in_class => r"\A".to_owned(),
            'Z' | 'z' if !in_class => r"\z".to_owned(),
            'x' | 'u' | 'U' => {
                let length = [('x', 2), ('u', 4)].into_iter().find(|(c, _)| *c == next).map_or(8, |(_, n)| n);
                let digits: String =
                    self.rest.by_ref().take(length).filter(char::is_ascii_hexdigit).collect();
                let code = u32::from_str_radix(&digits, 16).ok().filter(|_| digits.len() == length);
                literal(code.and_then(char::from_u32).ok_or(format!(r"bad escape \{next}{digits}"))?)
            }
            _ if next.is_ascii_alphanumeric() => {
                literal(control(next).ok_or(format!(r"bad escape \{next}"))?)
            }
            _ => literal(next),
        })
    }

    fn backreference(&self, name: &str) -> Result<String, String> {
        Ok(format!(r"(?:\{})", group(name, &self.groups)?))
    }

    /// After a `[`. To Python, `[`, `&&`, `--` and `~~` are plain characters in there.
    fn class(&mut self) -> Result<String, String> {
        let mut class = if take(&mut self.rest, "^") { "[^" } else { "[" }.to_owned();
        let start = class.len();
        while class.len() == start || !take(&mut self.rest, "]") {
            let first = self.class_member()?;
            class += &first;
            if !self.rest.as_str().starts_with("-]") && take(&mut self.rest, "-") {
                let last = self.class_member()?;
                if first.starts_with('[') || last.starts_with('[') {
                    return Err("bad character range".to_owned());
                }
                class += &format!("-{last}");
            }
        }
        Ok(class + "]")
    }

    fn class_member(&mut self) -> Result<String, String> {
        match self.rest.next().ok_or("a `[` is not closed")? {
            '\\' => self.escape(true),
            other => Ok(literal(other)),
        }
    }

    /// After a `(`.
    fn group(&mut self) -> Result<String, String> {
        if !take(&mut self.rest, "?") {
            self.groups.push(None);
            return Ok("(".to_owned());
        }
        if take(&mut self.rest, "P<") {
            let name = until(&mut self.rest, '>')?;
            let is_name = name.starts_with(|c: char| !c.is_ascii_digit())
                && name.chars().all(|c| c.is_alphanumeric() || c == '_');
            if !is_name || self.groups.contains(&Some(name.clone())) {
                return Err(format!("bad or repeated group name `{name}`"));
            }
            self.groups.push(Some(name));
            return Ok("(".to_owned());
        }
        if take(&mut self.rest, "P=") {
            let name = until(&mut self.rest, ')')?;
            return self.backreference(&name);
        }
        if take(&mut self.rest, "(") {
            return Ok(format!("(?({})", group(&until(&mut self.rest, ')')?, &self.groups)?));
        }
        if take(&mut self.rest, "#") {
            return until(&mut self.rest, ')').map(|_| String::new());
        }
        if let Some(kind) =
            [":", "=", "!", "<=", "<!", ">"].into_iter().find(|kind| take(&mut self.rest, kind))
        {
            return Ok(format!("(?{kind}"));
        }
        self.flags()
    }

    /// After a `(?`.
    fn flags(&mut self) -> Result<String, String> {
        let flags = take_while(&mut self.rest, usize::MAX, |c| "aimsux-".contains(c));
        let theirs = flags.replace(['a', 'u', 'x'], "");
        if !flags.is_empty() && take(&mut self.rest, ")") {
            self.verbose |= flags.contains('x');
            if flags.contains('a') {
                self.alphabet = Alphabet::AsciiFlag;
            }
            return Ok(if theirs.is_empty() { theirs } else { format!("(?{theirs})") });
        }
        match take(&mut self.rest, ":") {
            true if flags.contains(['a', 'x']) => {
                Err("put the flags a and x at the start, like (?x)".to_owned())
            }
            true => Ok(format!("(?{theirs}:")),
            false => Err("unknown kind of group; a named one is (?P<name>...)".to_owned()),
        }
    }

    /// After a `{`, which is a plain character unless counts follow it.
    fn repetition(&mut self) -> String {
        let mut ahead = self.rest.clone();
        let counts = take_while(&mut ahead, usize::MAX, |c| c.is_ascii_digit() || c == ',');
        if counts.is_empty() || counts.matches(',').count() > 1 || !take(&mut ahead, "}") {
            return literal('{');
        }
        self.rest = ahead;
        format!("{{{}{counts}}}", if counts.starts_with(',') { "0" } else { "" })
    }
}

pub(super) fn replacement(typed: &str, groups: &[Option<String>]) -> Result<Vec<ReplacementPart>, String> {
    let (mut rest, mut pieces) = (typed.chars(), Vec::new());
    loop {
        pieces.push(ReplacementPart::Text(take_while(&mut rest, usize::MAX, |c| c != '\\')));
        if rest.next().is_none() {
            return Ok(pieces);
        }
        pieces.push(if let Some(character) = octal(&mut rest, false)? {
            ReplacementPart::Text(character.into())
        } else if let Some(number) = group_number(&mut rest) {
            ReplacementPart::Group(group(&number, groups)?)
        } else if take(&mut rest, "g<") {
            ReplacementPart::Group(group(&until(&mut rest, '>')?, groups)?)
        } else {
            ReplacementPart::Text(match rest.next().ok_or("it ends in a backslash")? {
                '\\' => r"\".to_owned(),
                next if next.is_ascii_alphabetic() => {
                    control(next).ok_or(format!(r"bad escape \{next}"))?.into()
                }
                next => format!(r"\{next}"),
            })
        });
    }
}

/// The number of the group that has this name or number.
fn group(name: &str, groups: &[Option<String>]) -> Result<usize, String> {
    let named = || groups.iter().position(|group| group.as_deref() == Some(name)).map(|index| index + 1);
    (name.parse().ok().filter(|number| *number <= groups.len()).or_else(named))
        .ok_or(format!("the pattern has no group {name}"))
}

/// After a backslash, digits are a character's code in a class, after a 0, or if there are three.
fn octal(rest: &mut Chars<'_>, in_class: bool) -> Result<Option<char>, String> {
    let mut ahead = rest.clone();
    let digits = take_while(&mut ahead, 3, |c| c.is_digit(8));
    if digits.is_empty() || !(in_class || digits.starts_with('0') || digits.len() == 3) {
        return Ok(None);
    }
    *rest = ahead;
    u8::from_str_radix(&digits, 8).map(|code| Some(code.into())).map_err(|_| format!(r"bad escape \{digits}"))
}

fn group_number(rest: &mut Chars<'_>) -> Option<String> {
    Some(take_while(rest, 2, |c| c.is_ascii_digit())).filter(|digits| !digits.is_empty())
}

fn control(letter: char) -> Option<char> {
    "abfnrtv"
        .chars()
        .zip("\x07\x08\x0c\n\r\t\x0b".chars())
        .find_map(|(c, code)| (c == letter).then_some(code))
}

fn literal(character: char) -> String {
    if character.is_alphanumeric() { character.into() } else { format!(r"\x{{{:x}}}", u32::from(character)) }
}

fn take(rest: &mut Chars<'_>, prefix: &str) -> bool {
    rest.as_str().strip_prefix(prefix).map(|after| *rest = after.chars()).is_some()
}

fn take_while(rest: &mut Chars<'_>, most: usize, is_wanted: impl Fn(char) -> bool) -> String {
    let taken: String = rest.clone().take(most).take_while(|c| is_wanted(*c)).collect();
    take(rest, &taken);
    taken
}

fn until(rest: &mut Chars<'_>, end: char) -> Result<String, String> {
    let taken = take_while(rest, usize::MAX, |c| c != end);
    rest.next().map(|_| taken).ok_or(format!("a `{end}` is missing"))
}
