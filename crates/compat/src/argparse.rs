//! Reads flags as Python's argparse does, up to the first word that is none.

use std::fmt::Display;
use std::str::FromStr;

use indexmap::IndexMap;
use runyard_core::Invalid;

/// By their long names. A switch has an empty value.
pub type Flags = IndexMap<&'static str, String>;
/// For one of runyard's own flags, such as `-b`, whether it takes a value.
pub type OwnFlags<'a> = &'a dyn Fn(&str) -> Option<bool>;

pub(crate) struct Grammar<'a> {
    pub tool: &'a str,
    pub with_values: &'a [&'static str],
    pub switches: &'a [&'static str],
    /// Each with its dash, and the long name that it stands for.
    pub short: &'a [(&'a str, &'static str)],
}

pub(crate) struct Parsed<'a, W> {
    pub flags: Flags,
    pub own: Vec<String>,
    /// Without the `--` that may come before it.
    pub rest: &'a [W],
}

impl Grammar<'_> {
    /// A flag may be spelt with underscores or dashes, or cut short, and the last of two wins.
    pub fn parse<'a, W: ToString>(
        &self,
        mut words: &'a [W],
        own_flags: OwnFlags<'_>,
    ) -> Result<Parsed<'a, W>, Invalid> {
        let (mut flags, mut own) = (Flags::new(), Vec::new());
        while let Some((word, rest)) = words.split_first() {
            let word = word.to_string();
            if !word.starts_with('-') || word == "-" {
                break;
            }
            words = rest;
            if word == "--" {
                break;
            }
            let (typed, joined) = self.split(&word);
            let mut next = || {
                let lacking = || Invalid::new(format!("{typed} needs a value")).help("give it one");
                words.split_off_first().map(ToString::to_string).ok_or_else(lacking)
            };
            let name = match (self.exact(typed), own_flags(typed)) {
                (Some(name), _) => name,
                (None, Some(takes_value)) => {
                    own.push(word.clone());
                    own.extend((takes_value && joined.is_none()).then(next).transpose()?);
                    continue;
                }
                (None, None) => self.abbreviated(typed)?,
            };
            let value = match (self.switches.contains(&name), joined) {
                (true, None) => String::new(),
                (true, Some(_)) => {
                    return Err(Invalid::new(format!("--{name} takes no value")).help("leave it out"));
                }
                (false, Some(value)) => value.to_owned(),
                (false, None) => next()?,
            };
            flags.insert(name, value);
        }
        Ok(Parsed { flags, own, rest: words })
    }

    /// The flag, and a value in the same word: `--tee=3`, `-t=3` or `-t3`.
    fn split<'a>(&self, word: &'a str) -> (&'a str, Option<&'a str>) {
        let (typed, joined) = word.split_once('=').map_or((word, None), |(flag, value)| (flag, Some(value)));
        match word.split_at_checked(2) {
            Some((short, value)) if short != "--" && typed.len() > 2 && self.exact(typed).is_none() => {
                (short, Some(value))
            }
            _ => (typed, joined),
        }
    }

    fn known(&self) -> impl Iterator<Item = &'static str> + Clone {
        self.with_values.iter().chain(self.switches).copied()
    }

    fn exact(&self, typed: &str) -> Option<&'static str> {
        let short = self.short.iter().find(|(short, _)| *short == typed).map(|(_, name)| *name);
        short.or_else(|| self.known().find(|name| Some(dashed(name)) == typed.strip_prefix("--").map(dashed)))
    }

    fn abbreviated(&self, typed: &str) -> Result<&'static str, Invalid> {
        let start = dashed(typed.strip_prefix("--").unwrap_or(typed));
        match Vec::from_iter(self.known().filter(|name| dashed(name).starts_with(&start)))[..] {
            [name] => Ok(name),
            _ => Err(Invalid::unknown(&format!("{} flag", self.tool), &start, self.known())),
        }
    }
}

fn dashed(name: &str) -> String {
    name.replace('_', "-")
}

/// A flag's value as a `T`, if it is given.
pub(crate) fn value<T: FromStr<Err: Display>>(flags: &Flags, name: &str) -> Result<Option<T>, Invalid> {
    let parse = |typed: &String| {
        typed
            .trim()
            .parse()
            .map_err(|error| Invalid::new(format!("--{name} cannot be `{typed}`")).help(format!("{error}")))
    };
    flags.get(name).map(parse).transpose()
}

/// A whole number, with a message that says so.
pub(crate) struct Whole<T>(pub T);

impl<T: FromStr> FromStr for Whole<T> {
    type Err = &'static str;

    fn from_str(typed: &str) -> Result<Self, Self::Err> {
        typed.parse().map(Self).map_err(|_| "give it a whole number, within its range")
    }
}

/// As Python's `configparser` reads one, in any case.
pub(crate) fn boolean(typed: &str) -> Option<bool> {
    match typed.trim().to_lowercase().as_str() {
        "true" | "t" | "yes" | "y" | "on" | "1" => Some(true),
        "false" | "f" | "no" | "n" | "off" | "0" => Some(false),
        _ => None,
    }
}
