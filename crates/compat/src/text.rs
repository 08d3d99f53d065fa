//! An argument or a variable's value, with references to what is only known later.

use std::fmt;

/// What planning would replace, were it not escaped.
const PLACEHOLDERS: [&str; 2] = [RUN_ID, "{output_dir}"];
const RUN_ID: &str = "{run_id}";

#[derive(Debug, Clone, PartialEq)]
enum TextPart {
    Literal(String),
    /// Known only on the node. If it is not set there, the reference stays as it was written.
    Variable(String),
    RunId,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Text(Vec<TextPart>);

impl Text {
    pub fn literal(text: impl Into<String>) -> Self {
        Self(vec![TextPart::Literal(text.into())])
    }

    pub fn variable(name: &str) -> Self {
        Self(vec![TextPart::Variable(name.to_owned())])
    }

    pub fn run_id() -> Self {
        Self(vec![TextPart::RunId])
    }

    /// As Python's `string.Template.safe_substitute` does: `$$` is a `$`, and an unknown `$name` is left alone.
    pub fn substitute(text: &str, look_up: impl Fn(&str) -> Option<Self>) -> Self {
        Self::fill(text, |after| {
            let end = after.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(after.len());
            let braced = after.strip_prefix('{').and_then(|rest| rest.split_once('}'));
            let (name, rest) = braced.unwrap_or(after.split_at(end));
            Some((look_up(name)?, rest))
        })
    }

    /// With `value` in place of each `mark` in its literal parts.
    pub fn replace(&self, mark: &str, value: &Self) -> Self {
        let mut replaced = Self::default();
        for part in &self.0 {
            let TextPart::Literal(text) = part else {
                replaced.0.push(part.clone());
                continue;
            };
            for (place, piece) in text.split(mark).enumerate() {
                if place > 0 {
                    replaced.append(value.clone());
                }
                replaced.push_str(piece);
            }
        }
        replaced
    }

    /// As the kubelet does: `$$` is a `$`, and a reference to an unknown name is left alone.
    pub fn expand(text: &str, look_up: impl Fn(&str) -> Option<Self>) -> Self {
        Self::fill(text, |after| {
            let (name, rest) = after.strip_prefix('(')?.split_once(')')?;
            Some((look_up(name).unwrap_or_else(|| Self::literal(format!("$({name})"))), rest))
        })
    }

    /// `reference` is given what follows a `$`. If that starts with a reference, it gives the value and the rest.
    fn fill<'a>(mut text: &'a str, reference: impl Fn(&'a str) -> Option<(Self, &'a str)>) -> Self {
        let mut filled = Self::default();
        while let Some((before, after)) = text.split_once('$') {
            let dollar = || (Self::literal("$"), after.strip_prefix('$').unwrap_or(after));
            let (value, rest) = reference(after).unwrap_or_else(dollar);
            filled.push_str(before);
            filled.append(value);
            text = rest;
        }
        filled.push_str(text);
        filled
    }

    fn push_str(&mut self, text: &str) {
        match self.0.last_mut() {
            Some(TextPart::Literal(last)) => last.push_str(text),
            _ if text.is_empty() => {}
            _ => self.0.push(TextPart::Literal(text.to_owned())),
        }
    }

    pub fn append(&mut self, other: Self) {
        for part in other.0 {
            match part {
                TextPart::Literal(text) => self.push_str(&text),
                variable => self.0.push(variable),
            }
        }
    }

    pub fn bytes(&self) -> usize {
        let bytes = |part: &TextPart| match part {
            TextPart::Literal(text) | TextPart::Variable(text) => text.len(),
            TextPart::RunId => RUN_ID.len(),
        };
        self.0.iter().map(bytes).sum()
    }

    /// For a job's list of words or its `env`. None if it depends on the node.
    pub fn known(&self) -> Option<String> {
        self.0.iter().try_fold(String::new(), |before, part| match part {
            TextPart::Literal(text) => Some(before + &escape(text)),
            // After these, it would not be taken for a placeholder.
            TextPart::RunId if !before.ends_with(['$', '{']) => Some(before + RUN_ID),
            _ => None,
        })
    }

    /// One word of a shell line. No part of it is ever read as code.
    pub fn quoted(&self) -> String {
        let quote = |part: &TextPart| match part {
            TextPart::Literal(text) => format!("'{}'", escape(text).replace('\'', r"'\''")),
            TextPart::Variable(name) => format!(r#""${{{name}-\$({name})}}""#),
            TextPart::RunId => r#""$RUNYARD_RUN_ID""#.to_owned(),
        };
        if self.0.is_empty() { "''".to_owned() } else { self.0.iter().map(quote).collect() }
    }
}

/// As it would be written in a manifest.
impl fmt::Display for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|part| match part {
            TextPart::Literal(text) => f.write_str(text),
            TextPart::Variable(name) => write!(f, "$({name})"),
            TextPart::RunId => f.write_str(RUN_ID),
        })
    }
}

/// Another tool's input means no placeholder: Python's `f"{output_dir}/model"` must arrive as it is.
fn escape(text: &str) -> String {
    PLACEHOLDERS.iter().fold(text.to_owned(), |text, placeholder| {
        let mut pieces = text.split(placeholder);
        let first = pieces.next().unwrap_or_default().to_owned();
        pieces.fold(first, |before, after| match before.ends_with('$') {
            true => before + placeholder + after,
            false => before + "{" + placeholder + "}" + after,
        })
    })
}
