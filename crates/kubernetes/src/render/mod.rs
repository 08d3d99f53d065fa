//! Turns a plan into manifests.

pub(crate) mod account;
pub(crate) mod bundle;
pub(crate) mod claims;
pub(crate) mod manifests;
pub(crate) mod pod_group;
pub(crate) mod settings;
pub(crate) mod template;
pub(crate) mod variables;
