//! OmegaConf's `${oc.env:NAME}`, `${oc.env:NAME,default}` and `${other.key}`.

use std::collections::HashSet;

use super::Machine;
use super::tree::{Content, YamlNode};
use crate::{Invalid, limits};

/// The keys that lead from the top of the file to a value.
type Place = Vec<String>;

pub(super) struct Interpolator<'a> {
    root: &'a YamlNode,
    machine: &'a dyn Machine,
    /// The values that are being resolved, the outermost first.
    chain: Vec<Place>,
    /// Interpolations that are open within those.
    depth: usize,
    values: usize,
    bytes: usize,
    /// Every key that an interpolation has led through.
    pub referenced: HashSet<Place>,
}

impl<'a> Interpolator<'a> {
    pub fn new(root: &'a YamlNode, machine: &'a dyn Machine) -> Self {
        Self { root, machine, chain: Vec::new(), depth: 0, values: 0, bytes: 0, referenced: HashSet::new() }
    }

    /// Resolves `node`, which is at `place`, and all below it. An error's field starts at the top of the file.
    pub fn resolve(&mut self, node: &YamlNode, place: &[String]) -> Result<YamlNode, Invalid> {
        let below = |key: &str| [place, &[key.to_owned()]].concat();
        let content = match &node.content {
            Content::Text(text) => self.resolve_text(text, place).map_err(|mut invalid| {
                if invalid.field.is_empty() {
                    invalid.field = place.to_vec();
                }
                invalid
            })?,
            Content::List(items) => Content::List(
                (items.iter().enumerate())
                    .map(|(index, item)| self.resolve(item, &below(&index.to_string())))
                    .collect::<Result<_, _>>()?,
            ),
            Content::Map(entries) => Content::Map(
                (entries.iter().map(|(key, value)| Ok((key.clone(), self.resolve(value, &below(key))?))))
                    .collect::<Result<_, Invalid>>()?,
            ),
            other => other.clone(),
        };
        self.values += 1;
        Ok(YamlNode { content, location: node.location })
    }

    fn resolve_text(&mut self, mut text: &str, place: &[String]) -> Result<Content, Invalid> {
        if text == "???" {
            return Err(Invalid::new("`???` marks a value that is still to be given").help("give it"));
        }
        if let Some(start) = self.chain.iter().position(|earlier| earlier == place) {
            let keys: Vec<String> = self.chain[start..].iter().map(|place| place.join(".")).collect();
            return Err(Invalid::new(format!("it refers to itself: {} -> {}", keys.join(" -> "), keys[0]))
                .help("write one of these values out"));
        }
        self.chain.push(place.to_vec());
        let content = self.pieces(&mut text, place, Mode::Value);
        self.chain.pop();
        content
    }

    /// Reads text and interpolations up to what ends them in `mode`. A lone interpolation keeps its type.
    fn pieces(&mut self, rest: &mut &str, place: &[String], mode: Mode) -> Result<Content, Invalid> {
        let mut joined = String::new();
        while !mode.is_end(rest) {
            let after_slashes = rest.trim_start_matches('\\');
            let slashes = rest.len() - after_slashes.len();
            if let Some(inner) = rest.strip_prefix("${") {
                *rest = inner;
                let value =
                    YamlNode { content: self.interpolation(rest, place)?, location: self.root.location };
                if joined.is_empty() && mode.is_end(rest) {
                    return Ok(value.content);
                }
                joined += value.text().map_err(|_| {
                    Invalid::new("a list or a map cannot be part of a text").help("refer to one of its items")
                })?;
            } else if slashes > 0 && mode.escapes(after_slashes) {
                joined += &"\\".repeat(slashes / 2);
                let escaped = slashes % 2;
                joined += &after_slashes[..escaped];
                *rest = &after_slashes[escaped..];
            } else {
                let length = rest.chars().next().ok_or_else(unclosed)?.len_utf8().max(slashes);
                joined += &rest[..length];
                *rest = &rest[length..];
            }
        }
        self.bytes += joined.len();
        Ok(Content::Text(joined))
    }

    /// `rest` starts after the `${`, and is left after the `}`.
    fn interpolation(&mut self, rest: &mut &str, place: &[String]) -> Result<Content, Invalid> {
        if self.depth >= limits::YAML_DEPTH
            || self.values > limits::YAML_EXPANSION
            || self.bytes > limits::YAML_TEXT_BYTES
        {
            let (depth, values) = (limits::YAML_DEPTH, limits::YAML_EXPANSION);
            return Err(Invalid::new(format!(
                "interpolations pass the limit of {depth} levels, {values} values or 4 MiB"
            ))
            .help("simplify the file"));
        }
        self.depth += 1;
        let content = self.reference_or_call(rest, place);
        self.depth -= 1;
        content
    }

    fn reference_or_call(&mut self, rest: &mut &str, place: &[String]) -> Result<Content, Invalid> {
        let name = text_of(&self.pieces(rest, place, Mode::Name)?).trim().to_owned();
        if take(rest, '}') {
            return self.follow(&name, place);
        }
        if name != "oc.env" {
            return Err(Invalid::new(format!("runyard has no resolver `{name}`")).help(SHELL_ADVICE));
        }
        let mut arguments = Vec::new();
        while take(rest, ':') || take(rest, ',') {
            arguments.push(self.argument(rest, place)?);
        }
        if !take(rest, '}') {
            return Err(unclosed());
        }
        let (name, default) = match &arguments[..] {
            [name] => (text_of(name), None),
            [name, default] => (text_of(name), Some(default.clone())),
            _ => {
                return Err(Invalid::new("oc.env takes a name and at most one default")
                    .help("put a default that has commas in quotes"));
            }
        };
        self.machine.variable(name).map(Content::Text).or(default).ok_or_else(|| {
            Invalid::new(format!("the variable {name} is not set"))
                .help(format!("export {name}, or give a default: ${{oc.env:{name},DEFAULT}}"))
        })
    }

    fn argument(&mut self, rest: &mut &str, place: &[String]) -> Result<Content, Invalid> {
        *rest = rest.trim_start();
        if let Some(quote) = ['\'', '"'].into_iter().find(|quote| take(rest, *quote)) {
            let content = self.pieces(rest, place, Mode::Quoted(quote))?;
            *rest = rest[1..].trim_start();
            return Ok(content);
        }
        let content = self.pieces(rest, place, Mode::Argument)?;
        *rest = rest.trim_start();
        Ok(if text_of(&content).eq_ignore_ascii_case("null") { Content::Null } else { content })
    }

    /// `a.b` and `a[b]` start at the top of the file. Each leading dot goes one level up from `place`.
    fn follow(&mut self, reference: &str, place: &[String]) -> Result<Content, Invalid> {
        let keys = reference.trim_start_matches('.');
        let start = match reference.len() - keys.len() {
            0 => &[],
            dots => &place[..place.len().saturating_sub(dots)],
        };
        let keys = keys.split(['.', '[']).map(|key| key.trim_end_matches(']').to_owned());
        let keys: Place = start.iter().cloned().chain(keys).collect();
        // The way may lead through a value that is itself an interpolation.
        let (mut node, mut walked) = (self.root, 0);
        while let Some(child) = keys.get(walked).and_then(|key| node.child(key)) {
            (node, walked) = (child, walked + 1);
            self.referenced.insert(keys[..walked].to_vec());
        }
        let missing = || Invalid::new(format!("the file has no key `{reference}`")).help(SHELL_ADVICE);
        if walked < keys.len() && !matches!(node.content, Content::Text(_)) {
            return Err(missing());
        }
        let resolved = self.resolve(node, &keys[..walked])?;
        let found = keys[walked..].iter().try_fold(&resolved, |node, key| node.child(key));
        Ok(found.ok_or_else(missing)?.content.clone())
    }
}

const SHELL_ADVICE: &str = "write ${oc.env:NAME} for a variable, ${cluster.key} or ${.key} for another value, \
                            and \\${NAME} to leave it to a shell";

#[derive(Clone, Copy)]
enum Mode {
    /// A whole value of the file.
    Value,
    /// A key or a resolver's name.
    Name,
    Argument,
    Quoted(char),
}

impl Mode {
    fn is_end(self, rest: &str) -> bool {
        match self {
            Self::Value => rest.is_empty(),
            Self::Name => rest.starts_with([':', '}']),
            Self::Argument => rest.trim_start().starts_with([',', '}']),
            Self::Quoted(quote) => rest.starts_with(quote),
        }
    }

    /// Whether backslashes before `next` are escapes. Others are text, so that a regex needs no doubling.
    fn escapes(self, next: &str) -> bool {
        next.starts_with("${")
            || match self {
                Self::Value | Self::Name => false,
                Self::Argument => next.starts_with(['(', ')', '[', ']', '{', '}', ':', '=', ',', ' ']),
                Self::Quoted(quote) => next.starts_with(quote),
            }
    }
}

fn take(rest: &mut &str, expected: char) -> bool {
    rest.strip_prefix(expected).map(|after| *rest = after).is_some()
}

fn text_of(content: &Content) -> &str {
    match content {
        Content::Text(text) | Content::Typed(_, text) => text,
        _ => "",
    }
}

fn unclosed() -> Invalid {
    Invalid::new("an interpolation is not closed").help("add its `}`, or write \\${ for the two characters")
}
