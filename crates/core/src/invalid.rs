//! The error for input that cannot be run.

use std::fmt;

/// Of each end of a long message. What lies between them is a value that it quotes.
const QUOTED_BYTES: usize = 1_000;

/// Bad input, found before anything started.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Invalid {
    pub message: String,
    /// What to do about it.
    pub help: Option<String>,
    /// The keys that lead to the offending value, such as `roles`, `actor`, `after`.
    pub field: Vec<String>,
    /// The file, line and text of that value, ready to print.
    pub excerpt: Option<String>,
}

impl Invalid {
    pub fn new(message: impl Into<String>) -> Self {
        let mut message = message.into();
        if message.len() > 4 * QUOTED_BYTES {
            let [start, end] =
                [QUOTED_BYTES, message.len() - QUOTED_BYTES].map(|at| message.floor_char_boundary(at));
            message.replace_range(start..end, "...");
        }
        Self { message, help: None, field: Vec::new(), excerpt: None }
    }

    pub fn help(mut self, help: impl Into<String>) -> Self {
        self.help = Some(help.into());
        self
    }

    /// Places the error below `key`. Call it from the innermost key outwards.
    pub fn at(mut self, key: &str) -> Self {
        self.field.insert(0, key.to_owned());
        self
    }

    /// A name that is not among the `known` ones.
    pub fn unknown<'a>(what: &str, name: &str, known: impl IntoIterator<Item = &'a str>) -> Self {
        let known: Vec<&str> = known.into_iter().collect();
        let help = match nearest(name, known.iter().copied()) {
            Some(nearest) => format!("did you mean `{nearest}`?"),
            None if known.is_empty() => format!("leave it out: there is no {what} to choose"),
            None => format!("use one of: {}", known.join(", ")),
        };
        Self::new(format!("unknown {what} `{name}`")).help(help)
    }
}

impl fmt::Display for Invalid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        if let Some(excerpt) = &self.excerpt {
            write!(f, "\n{excerpt}")?;
        }
        if let Some(help) = &self.help {
            write!(f, "\n  help: {help}")?;
        }
        Ok(())
    }
}

impl std::error::Error for Invalid {}

/// [`Invalid::at`] for a result.
pub trait At {
    fn at(self, key: &str) -> Self;
}

impl<T> At for Result<T, Invalid> {
    fn at(self, key: &str) -> Self {
        self.map_err(|invalid| invalid.at(key))
    }
}

/// The candidate that `typed` is most likely a slip for.
pub fn nearest<'a>(typed: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typed = typed[..typed.floor_char_boundary(QUOTED_BYTES)].to_lowercase();
    candidates
        .into_iter()
        .map(|candidate| (strsim::jaro_winkler(&typed, &candidate.to_lowercase()), candidate))
        .filter(|(likeness, _)| *likeness > 0.78)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, candidate)| candidate)
}
