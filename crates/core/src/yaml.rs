//! Reads a user's YAML or JSON file within limits, and points errors at its lines.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};
use serde::Deserialize;
use serde::de::{self, DeserializeOwned, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use serde_saphyr::budget::BudgetBreach;
use serde_saphyr::{
    Error, Location, MergeKeyPolicy, Options, RenderOptions, SnippetMode, Spanned, UserMessageFormatter,
};

use crate::{Invalid, limits};

/// Keys that are no slip of the finger, but belong elsewhere in a job.
const MISPLACED: [(&[&str], &str); 4] = [
    (&["cpus", "gpus", "memory"], "put it under `resources`, like `resources: {gpus: 1}`"),
    (&["backend"], "a job names no backend; choose one with -b or RUNYARD_BACKEND"),
    (&["cluster", "site"], "a job names no cluster; choose one with --cluster or RUNYARD_CLUSTER"),
    (
        &["restarts", "time", "grace", "secrets", "mounts", "options", "setup", "runtimes", "notify"],
        "it is for the whole job; move it out of the role",
    ),
];

/// A file's name and text.
#[derive(Debug, Clone)]
pub struct Source {
    name: String,
    text: String,
    /// Where the text starts in the file, if it is one of several documents.
    first_line: usize,
}

impl Source {
    pub fn new(name: impl Into<String>, text: impl Into<String>) -> Self {
        Self { name: name.into(), text: text.into(), first_line: 1 }
    }

    pub fn read(path: &Path) -> Result<Self, Invalid> {
        let name = path.display().to_string();
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(limits::FILE_BYTES + 1).read_to_end(&mut bytes))
            .map_err(|error| Invalid::new(format!("cannot read {name}: {error}")).help("check the path"))?;
        if bytes.len() as u64 > limits::FILE_BYTES {
            return Err(Invalid::new(format!("{name} is larger than the limit of 1 MiB"))
                .help("keep data in files of its own, and pass their paths"));
        }
        let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
        if malformed {
            let line =
                text.lines().position(|line| line.contains(char::REPLACEMENT_CHARACTER)).unwrap_or(0) + 1;
            return Err(
                Invalid::new(format!("{name}:{line}: this is not UTF-8 text")).help("save the file as UTF-8")
            );
        }
        Ok(Self::new(name, text))
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// Whether a line starts with this. It works on a file that is not valid YAML.
    pub fn has_line_starting(&self, start: &str) -> bool {
        self.text.split(['\n', '\r']).any(|line| line.starts_with(start))
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, Invalid> {
        self.parse_with(options())
    }

    /// Each of the file's documents. YAML allows their markers nowhere else at the start of a line.
    pub fn documents(&self) -> Vec<Self> {
        let mut documents: Vec<Self> = Vec::new();
        let (mut has_content, mut has_ended) = (false, false);
        let end_of_line = if self.text.contains('\n') { '\n' } else { '\r' };
        for (line, number) in self.text.split_inclusive(end_of_line).zip(self.first_line..) {
            // Files that were joined with `cat` may each have had a byte order mark.
            let line = line.trim_start_matches('\u{feff}');
            let after = |marker| {
                line.strip_prefix(marker)
                    .filter(|rest| rest.is_empty() || rest.starts_with(char::is_whitespace))
            };
            if documents.is_empty() || has_ended || after("---").is_some() {
                documents.pop_if(|_| !has_content);
                documents.push(Self { name: self.name.clone(), text: String::new(), first_line: number });
                has_content = false;
            }
            has_ended = after("...").is_some();
            let words = after("---").or(after("...")).unwrap_or(line).trim();
            has_content |= !words.is_empty() && !words.starts_with('#') && !line.starts_with('%');
            if let Some(document) = documents.last_mut() {
                document.text.push_str(line);
            }
        }
        documents.pop_if(|_| !has_content);
        documents
    }

    /// With YAML 1.1's numbers, as Kubernetes reads a manifest: `0644` is octal.
    pub fn parse_manifest<T: DeserializeOwned>(&self) -> Result<T, Invalid> {
        let mut options = options();
        (options.leading_zero_numbers_as_strings, options.legacy_octal_numbers) = (false, true);
        self.parse_with(options)
    }

    /// Leaves `<<` as a key, for a caller to whom the order of merged keys matters.
    pub(crate) fn parse_unmerged<T: DeserializeOwned>(&self) -> Result<T, Invalid> {
        let mut options = options();
        options.merge_keys = MergeKeyPolicy::AsOrdinary;
        self.parse_with(options)
    }

    fn parse_with<T: DeserializeOwned>(&self, options: Options) -> Result<T, Invalid> {
        serde_saphyr::from_str_with_options(&self.text, options).map_err(|error| {
            let mut invalid = explain(error.original_error());
            for advice in self.likely_slips() {
                invalid.help = Some(invalid.help.map_or(advice.clone(), |help| format!("{help}; {advice}")));
            }
            match error.location().and_then(|location| self.excerpt(location)) {
                Some(excerpt) => invalid.excerpt = Some(excerpt),
                None => invalid.message = format!("{}: {}", self.name, invalid.message),
            }
            invalid
        })
    }

    /// What pasting leaves in a file, and YAML reports in other words or at another line.
    fn likely_slips(&self) -> impl Iterator<Item = String> {
        let find = |is_slip: fn(&str) -> bool, what: &str| {
            Some(format!("line {} {what}", self.text.lines().position(is_slip)? + self.first_line))
        };
        [
            find(
                |line| line.contains('\u{a0}'),
                "has a no-break space, which YAML does not take for a space",
            ),
            find(|line| line.trim_start().starts_with("// "), "starts with //, and a comment starts with #"),
            find(|line| line.starts_with("```"), "is a Markdown fence: remove it"),
        ]
        .into_iter()
        .flatten()
    }

    /// Adds the line that holds the error's field, or the nearest key above it that this file has. A list's keys
    /// are the numbers of its items.
    pub fn locate(&self, mut invalid: Invalid) -> Invalid {
        let Ok(root) = serde_saphyr::from_str_with_options::<Raw>(&self.text, options()) else {
            return invalid;
        };
        let (mut value, mut location) = (&root, None);
        for name in &invalid.field {
            let found = match value {
                Raw::Map(entries) => entries
                    .iter()
                    .find(|(key, _)| key.value == *name)
                    .map(|(key, below)| (key.referenced, below)),
                Raw::List(items) => {
                    name.parse().ok().and_then(|at: usize| items.get(at)).map(|item| (item.referenced, item))
                }
                Raw::Scalar(_) => None,
            };
            let Some((place, below)) = found else { break };
            (value, location) = (&below.value, Some(place));
        }
        invalid.excerpt = invalid.excerpt.or_else(|| self.excerpt(location?));
        invalid
    }

    /// A value as it was typed.
    pub(crate) fn text_at(&self, location: Location) -> Option<&str> {
        let start = location.span().byte_offset()? as usize;
        self.text.get(start..start + location.span().byte_len()? as usize)
    }

    pub(crate) fn excerpt(&self, location: Location) -> Option<String> {
        let mut offsets = self.text.char_indices().map(|(offset, _)| offset).chain([self.text.len()]);
        let start = offsets.nth(location.span().offset() as usize)?;
        let line_end = self.text[start..].find(['\r', '\n']).map_or(self.text.len(), |length| start + length);
        let end = offsets
            .nth((location.span().len() as usize).saturating_sub(1))
            .map_or(line_end, |end| end.min(line_end));
        let text = crate::job::Webhook::hide_in(&self.text);
        let snippet = Snippet::source(&text)
            .line_start(self.first_line)
            .path(&self.name)
            .annotation(AnnotationKind::Primary.span(start..end));
        Some(Renderer::plain().render(&[Group::with_level(Level::ERROR).element(snippet)]))
    }
}

fn options() -> Options {
    let mut budget = serde_saphyr::Budget::default();
    budget.max_depth = limits::YAML_DEPTH;
    budget.max_aliases = limits::YAML_ALIASES;
    budget.max_total_scalar_bytes = limits::YAML_TEXT_BYTES;
    budget.enforce_alias_anchor_ratio = false;
    let mut options = Options::default();
    options.budget = Some(budget);
    options.alias_limits.max_total_replayed_events = limits::YAML_EXPANSION;
    options.null_as_string = true;
    options.leading_zero_numbers_as_strings = true;
    options.with_snippet = false;
    options
}

fn explain(error: &Error) -> Invalid {
    let too_much = |what: String| Invalid::new(what).help("simplify the file");
    match error {
        Error::SerdeUnknownField { field, expected, .. } => {
            let unknown = Invalid::unknown("key", field, expected.iter().copied());
            let is_misplaced =
                |(keys, _): &&(&[&str], _)| keys.contains(&field.as_str()) && expected.contains(&"command");
            MISPLACED.iter().find(is_misplaced).map_or(unknown.clone(), |(_, help)| unknown.help(*help))
        }
        Error::SerdeInvalidType { unexpected, expected, .. } => {
            Invalid::new(format!("wrong type: found {unexpected}")).help(format!("write {expected}"))
        }
        Error::Unexpected { expected, .. } => Invalid::new("wrong type").help(match *expected {
            "mapping start" => "write keys with their values here, like {key: value}".to_owned(),
            "sequence start" => "write a list here, like [a, b]".to_owned(),
            "string scalar" => "write text here; quote it if it has braces, brackets or `: `".to_owned(),
            other => format!("write a {other} here"),
        }),
        Error::InvalidScalar { ty: "boolean", .. } => Invalid::new("wrong type").help("write true or false"),
        Error::DuplicateMappingKey { key, .. } => {
            Invalid::new(format!("the key `{}` is given twice", key.as_deref().unwrap_or_default()))
                .help("remove one")
        }
        Error::Eof { .. } => {
            Invalid::new("the file is empty, or was cut short").help("check that it was saved")
        }
        Error::MultipleDocuments { .. } => Invalid::new("the file holds more than one document")
            .help("remove the `---` and all that follows it"),
        Error::Budget { breach: BudgetBreach::Depth { .. }, .. } => {
            too_much(format!("values are nested deeper than the limit of {}", limits::YAML_DEPTH))
        }
        Error::Budget { breach: BudgetBreach::Aliases { .. }, .. } => {
            too_much(format!("there are more aliases than the limit of {}", limits::YAML_ALIASES))
        }
        Error::Budget { .. } | Error::AliasReplayLimitExceeded { .. } => too_much(format!(
            "with its aliases expanded, the file passes the limit of {} values or 4 MiB",
            limits::YAML_EXPANSION
        )),
        other => {
            let mut options = RenderOptions::new(&UserMessageFormatter);
            options.snippets = SnippetMode::Off;
            let text = other.render_with_options(options);
            // The excerpt gives the place.
            let invalid = Invalid::new(text.rsplit_once(" at line ").map_or(&*text, |(message, _)| message));
            match other {
                Error::ExternalMessage { .. } => {
                    invalid.help("this is not valid YAML: check brackets and quotes, and indent with spaces")
                }
                _ => invalid,
            }
        }
    }
}

pub(crate) type Entries = Vec<(Spanned<String>, Spanned<Raw>)>;

/// Any value, with the place of each part.
pub(crate) enum Raw {
    Scalar(Value),
    List(Vec<Spanned<Raw>>),
    Map(Entries),
}

impl<'de> Deserialize<'de> for Raw {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(AnyValue)
    }
}

struct AnyValue;

macro_rules! scalars {
    ($($visit:ident($value:ty)),*) => {
        $(fn $visit<E: de::Error>(self, value: $value) -> Result<Raw, E> { Ok(Raw::Scalar(value.into())) })*
    };
}

impl<'de> Visitor<'de> for AnyValue {
    type Value = Raw;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Raw, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect::<Result<_, _>>().map(Raw::Map)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Raw, A::Error> {
        Vec::deserialize(de::value::SeqAccessDeserializer::new(list)).map(Raw::List)
    }

    fn visit_unit<E: de::Error>(self) -> Result<Raw, E> {
        Ok(Raw::Scalar(Value::Null))
    }

    scalars!(visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str));
}
