//! TorchX's `AppDef`, as `dataclasses.asdict` gives it.

use indexmap::IndexMap;
use runyard_core::job::Env;
use serde::Deserialize;
use serde_json::Value;

/// What TorchX's own components run in, unless they are given an image.
pub(super) const DEFAULT_IMAGE: &str = "ghcr.io/pytorch/torchx:0.7.0";

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct App {
    pub(super) name: String,
    pub(super) roles: Vec<AppRole>,
    /// Of a built-in component's flags that have no effect.
    #[serde(skip)]
    pub(super) warnings: Vec<String>,
    /// `metadata`, and what a later TorchX has added.
    #[serde(flatten)]
    pub(super) others: IndexMap<String, Value>,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub(super) struct AppRole {
    pub name: String,
    pub image: String,
    pub entrypoint: String,
    pub args: Vec<String>,
    pub env: Env,
    pub num_replicas: i64,
    pub min_replicas: Option<i64>,
    pub max_retries: u32,
    pub retry_policy: RetryPolicy,
    pub resource: AppResource,
    /// A run's nodes reach each other on every port, and TorchX publishes none beyond them.
    pub port_map: IndexMap<String, u16>,
    pub mounts: Vec<AppMount>,
    #[serde(flatten)]
    pub others: IndexMap<String, Value>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub(super) enum RetryPolicy {
    #[default]
    Application,
    Role,
    Replica,
    HotSpare,
}

/// An amount that is not above zero is not asked for.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub(super) struct AppResource {
    pub cpu: f64,
    pub gpu: f64,
    #[serde(rename = "memMB")]
    pub mebibytes: f64,
    pub capabilities: IndexMap<String, Value>,
    pub devices: IndexMap<String, u32>,
}

impl AppResource {
    pub fn new(cpu: u32, gpu: u32, mebibytes: u32) -> Self {
        Self { cpu: cpu.into(), gpu: gpu.into(), mebibytes: mebibytes.into(), ..Self::default() }
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(untagged)]
pub(super) enum AppMount {
    Device { src_path: String, dst_path: String, permissions: String },
    Bind { src_path: String, dst_path: String, read_only: bool },
    Volume { src: String, dst_path: String, read_only: bool },
}
