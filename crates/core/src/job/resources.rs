//! What one node needs: amounts, or the name that the site has for them.

use std::fmt;

use schemars::JsonSchema;
use serde::de::{self, Deserializer, MapAccess, Visitor};
use serde::{Deserialize, Serialize};

use crate::units::{Amount, Memory};

/// What one node needs.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "resources, such as {cpus: 4, gpus: 1, memory: 16G}")]
#[non_exhaustive]
pub struct Resources {
    /// Resources that the site defines. Amounts beside it replace the site's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpus: Option<Amount>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpus: Option<Amount>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<Memory>,
}

impl Resources {
    pub fn named(name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..Self::default() }
    }

    /// These resources, with gaps filled from `defaults`.
    pub fn or(&self, defaults: &Self) -> Self {
        Self {
            name: self.name.clone().or_else(|| defaults.name.clone()),
            cpus: self.cpus.or(defaults.cpus),
            gpus: self.gpus.or(defaults.gpus),
            memory: self.memory.or(defaults.memory),
        }
    }
}

pub(super) fn named_or_given<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Resources, D::Error> {
    deserializer.deserialize_any(NamedOrGiven)
}

pub(super) struct NamedOrGiven;

impl<'de> Visitor<'de> for NamedOrGiven {
    type Value = Resources;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("resources such as {cpus: 4, gpus: 1, memory: 16G}, or a name from the site")
    }

    fn visit_unit<E: de::Error>(self) -> Result<Resources, E> {
        Ok(Resources::default())
    }

    fn visit_str<E: de::Error>(self, name: &str) -> Result<Resources, E> {
        Ok(Resources::named(name))
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Resources, A::Error> {
        Resources::deserialize(de::value::MapAccessDeserializer::new(map))
    }
}

impl JsonSchema for NamedOrGiven {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "NamedOrGivenResources".into()
    }

    fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({"anyOf": [generator.subschema_for::<Resources>(), {"type": "string"}]})
    }
}
