//! A YAML document whose values know their lines, and keep the text that they were typed as.

use indexmap::IndexMap;
use serde_json::Value;
use serde_saphyr::{Location, Spanned};

use crate::Invalid;
use crate::yaml::{Entries, Raw, Source};

const MERGE_KEY: &str = "<<";

#[derive(Debug, Clone)]
pub(super) struct YamlNode {
    pub content: Content,
    /// Of its key, if it has one.
    pub location: Location,
}

#[derive(Debug, Clone)]
pub(super) enum Content {
    Null,
    Text(String),
    /// A number or a boolean, with its spelling: `1.10` and `no` are often meant as text.
    Typed(Value, String),
    List(Vec<YamlNode>),
    Map(IndexMap<String, YamlNode>),
}

impl YamlNode {
    pub fn parse(source: &Source) -> Result<Self, Invalid> {
        Self::build(source.parse_unmerged()?, source)
    }

    fn build(raw: Spanned<Raw>, source: &Source) -> Result<Self, Invalid> {
        let content = match raw.value {
            Raw::Scalar(Value::Null) => Content::Null,
            Raw::Scalar(Value::String(text)) => Content::Text(text),
            Raw::Scalar(value) => {
                let spelling = source.text_at(raw.defined).map_or_else(|| value.to_string(), str::to_owned);
                Content::Typed(value, spelling)
            }
            Raw::List(items) => Content::List(
                items.into_iter().map(|item| Self::build(item, source)).collect::<Result<_, _>>()?,
            ),
            Raw::Map(entries) => Content::Map(Self::merge(entries, source)?),
        };
        Ok(Self { content, location: raw.defined })
    }

    /// Merged keys come first, as in OmegaConf. The order decides what the mappers do.
    fn merge(entries: Entries, source: &Source) -> Result<IndexMap<String, Self>, Invalid> {
        let (mut merged, mut own) = (IndexMap::new(), Vec::new());
        for (key, value) in entries {
            let node = Self { location: key.defined, ..Self::build(value, source)? };
            if key.value != MERGE_KEY {
                own.push((key.value, node));
                continue;
            }
            for base in node.items().iter().rev() {
                let Content::Map(entries) = &base.content else {
                    let mut invalid = Invalid::new("only keys with their values can be merged")
                        .help("write it like `<<: *common`, after `common: &common {...}`");
                    invalid.excerpt = source.excerpt(key.defined);
                    return Err(invalid);
                };
                merged.extend(entries.clone());
            }
        }
        merged.retain(|key, _| own.iter().all(|(own, _)| own != key));
        merged.extend(own);
        Ok(merged)
    }

    /// A list's items. One value stands for a list of one.
    pub fn items(&self) -> &[Self] {
        match &self.content {
            Content::Null => &[],
            Content::List(items) => items,
            _ => std::slice::from_ref(self),
        }
    }

    pub fn entries(&self) -> Result<Vec<(&str, &Self)>, Invalid> {
        match &self.content {
            Content::Null => Ok(Vec::new()),
            Content::Map(entries) => Ok(entries.iter().map(|(key, node)| (key.as_str(), node)).collect()),
            _ => Err(Invalid::new("wrong type").help("write keys with their values here, like {key: value}")),
        }
    }

    pub fn text(&self) -> Result<&str, Invalid> {
        match &self.content {
            Content::Null => Ok(""),
            Content::Text(text) | Content::Typed(_, text) => Ok(text),
            _ => Err(Invalid::new("wrong type")
                .help("write text here; quote it if it has braces, brackets or `: `")),
        }
    }

    /// The value of a key, or the item at an index.
    pub fn child(&self, key: &str) -> Option<&Self> {
        match &self.content {
            Content::Map(entries) => entries.get(key),
            Content::List(items) => items.get(key.parse::<usize>().ok()?),
            _ => None,
        }
    }

    /// A key as the file spells it, and its value.
    pub fn entry_like(&self, key: &str) -> Option<(&str, &Self)> {
        let Content::Map(entries) = &self.content else { return None };
        let like = || entries.iter().find(|(spelled, _)| normal(spelled) == normal(key));
        entries.get_key_value(key).or_else(like).map(|(key, node)| (key.as_str(), node))
    }

    pub fn to_json(&self) -> Value {
        match &self.content {
            Content::Null => Value::Null,
            Content::Text(text) => text.as_str().into(),
            // JSON would turn `1.10` into 1.1.
            Content::Typed(value, spelling) if value.is_f64() => spelling.as_str().into(),
            Content::Typed(value, _) => value.clone(),
            Content::List(items) => items.iter().map(Self::to_json).collect(),
            Content::Map(entries) => entries.iter().map(|(key, node)| (key, node.to_json())).collect(),
        }
    }
}

/// `Runs-Dir` means `runs_dir`.
pub(super) fn normal(key: &str) -> String {
    key.trim().to_lowercase().replace('-', "_")
}
