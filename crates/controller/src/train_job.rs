//! What the controller reads from a TrainJob, and what it calls the TrainJob's objects.

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use runyard_compat::kubeflow::{DEFAULT_MANAGER, GROUP, KubeflowManifest, TRAIN_JOB, VERSION};
use runyard_record::Home;
use serde_json::{Value, json};

use crate::status::{self, TrainJobStatus};

/// On each of a TrainJob's objects: its name.
pub const LABEL: &str = "runyard/train-job";
const ID_CHARS: usize = 10;

pub fn resource() -> ApiResource {
    resource_of(TRAIN_JOB)
}

pub fn resource_of(kind: &str) -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk(GROUP, VERSION, kind))
}

#[derive(Clone, Copy)]
pub struct TrainJob<'a>(pub &'a DynamicObject);

impl<'a> TrainJob<'a> {
    pub fn name(self) -> &'a str {
        self.0.metadata.name.as_deref().unwrap_or_default()
    }

    pub fn namespace(self) -> &'a str {
        self.0.metadata.namespace.as_deref().unwrap_or_default()
    }

    pub fn uid(self) -> &'a str {
        self.0.metadata.uid.as_deref().unwrap_or_default()
    }

    /// Every replica arrives at the same one, so an object that is made again is refused. A namesake has another.
    pub fn run_id(self) -> String {
        let suffix: String = self.uid().chars().filter(char::is_ascii_alphanumeric).take(ID_CHARS).collect();
        format!("{}-{suffix}", Home::slug(self.name()))
    }

    pub fn tag(self, launch: u32) -> String {
        format!("{}-{launch}", self.uid())
    }

    pub fn is_ours(self) -> bool {
        self.0.data["spec"]["managedBy"].as_str().is_none_or(|manager| manager == DEFAULT_MANAGER)
    }

    pub fn is_to_be_suspended(self) -> bool {
        self.0.data["spec"]["suspend"] == true
    }

    pub fn runtime_name(self) -> Option<&'a str> {
        self.0.data["spec"]["runtimeRef"]["name"].as_str()
    }

    pub fn status(self) -> TrainJobStatus {
        serde::Deserialize::deserialize(&self.0.data["status"]).unwrap_or_default()
    }

    /// When it was made, or last resumed. None while its status says that it is suspended.
    pub fn active_since(self) -> Option<Timestamp> {
        match self.status().condition(status::SUSPENDED) {
            Some(condition) => (condition.status != "True").then_some(condition.last_transition_time.0),
            None => self.0.creation_timestamp().map(|time| time.0),
        }
    }

    pub fn deadline(self) -> Option<Timestamp> {
        let seconds =
            self.0.data["spec"]["activeDeadlineSeconds"].as_i64().filter(|_| !self.is_to_be_suspended())?;
        self.active_since()?.checked_add(SignedDuration::from_secs(seconds)).ok()
    }

    pub fn manifest(self) -> KubeflowManifest {
        KubeflowManifest::new(
            json!({"kind": TRAIN_JOB, "metadata": self.0.metadata, "spec": self.0.data["spec"]}),
        )
    }

    pub fn reference(self) -> Value {
        json!({"apiVersion": format!("{GROUP}/{VERSION}"), "kind": TRAIN_JOB, "name": self.name(), "uid": self.uid()})
    }
}
