//! Finds the TrainJob and its runtime among files, and points errors at their lines.

use runyard_core::Invalid;
use runyard_core::yaml::Source;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_path_to_error::Segment;

use super::api::{self, RuntimeRef};
use super::{CLUSTER_RUNTIME, GROUP, RUNTIME, TRAIN_JOB, VERSION, earlier_keys, rules, stock};

const DOCUMENTS: usize = 1_000;
/// What a cluster adds to an object's metadata.
const BOOKKEEPING: [&str; 10] = [
    "uid",
    "resourceVersion",
    "generation",
    "creationTimestamp",
    "deletionTimestamp",
    "deletionGracePeriodSeconds",
    "managedFields",
    "ownerReferences",
    "finalizers",
    "selfLink",
];

/// One object, from a file or a cluster.
#[derive(Debug, Clone)]
pub struct KubeflowManifest {
    object: Value,
    source: Option<Source>,
    /// The keys that lead to it in its document.
    place: Vec<String>,
}

impl KubeflowManifest {
    pub fn new(object: Value) -> Self {
        Self { object, source: None, place: Vec::new() }
    }

    pub fn kind(&self) -> &str {
        self.object["kind"].as_str().unwrap_or_default()
    }

    pub fn name(&self) -> &str {
        let metadata = &self.object["metadata"];
        let stem = || Some(metadata["generateName"].as_str()?.trim_end_matches('-'));
        metadata["name"].as_str().or_else(stem).unwrap_or_default()
    }

    pub fn namespace(&self) -> Option<&str> {
        self.object["metadata"]["namespace"].as_str()
    }

    /// Of a TrainJob, whose own rules it checks.
    pub fn runtime_ref(&self) -> Result<RuntimeRef, Invalid> {
        Ok(self.train_job()?.spec.runtime_ref)
    }

    pub(super) fn train_job(&self) -> Result<api::TrainJob, Invalid> {
        let train_job = self.read()?;
        rules::train_job(self.name(), &train_job).map_err(|invalid| self.blame(invalid))?;
        Ok(train_job)
    }

    pub(super) fn runtime(&self) -> Result<api::Runtime, Invalid> {
        let runtime = self.read()?;
        rules::runtime(&runtime).map_err(|invalid| self.blame(invalid))?;
        Ok(runtime)
    }

    fn read<T: DeserializeOwned>(&self) -> Result<T, Invalid> {
        let mut object = self.object.clone();
        if let Some(keys) = object.as_object_mut() {
            keys.retain(|key, _| !["apiVersion", "kind", "status"].contains(&key.as_str()));
        }
        tidy(&mut object);
        if let Some(Value::Object(spec)) = object.get_mut("spec").filter(|_| self.kind() == TRAIN_JOB) {
            earlier_keys::upgrade(spec).map_err(|invalid| self.blame(invalid.at("spec")))?;
        }
        serde_path_to_error::deserialize(object).map_err(|error| {
            let mut invalid = explain(&error.inner().to_string());
            invalid.field.extend(error.path().iter().filter_map(|segment| match segment {
                Segment::Seq { index } => Some(index.to_string()),
                Segment::Map { key } => Some(key.clone()),
                _ => None,
            }));
            self.blame(invalid)
        })
    }

    /// Says which object and field an error is about, and shows its line.
    pub(super) fn blame(&self, mut invalid: Invalid) -> Invalid {
        let step =
            |key: &String| if key.parse::<usize>().is_ok() { format!("[{key}]") } else { format!(".{key}") };
        let path: String = invalid.field.iter().map(step).collect();
        let subject = format!("{} {}", self.kind(), self.name());
        let subject = Some(subject.trim()).filter(|subject| !subject.is_empty()).unwrap_or("a manifest");
        let path = path.strip_prefix('.').map(|path| format!(", {path}")).unwrap_or_default();
        invalid.message = format!("{subject}{path}: {}", invalid.message);
        invalid.field.splice(0..0, self.place.iter().cloned());
        self.source.iter().fold(invalid, |invalid, source| source.locate(invalid))
    }
}

/// To Kubernetes, a key whose value is null is not there.
fn tidy(value: &mut Value) {
    match value {
        Value::Object(keys) => {
            keys.retain(|_, value| !value.is_null());
            if let Some(Value::Object(metadata)) = keys.get_mut("metadata") {
                metadata.retain(|key, _| !BOOKKEEPING.contains(&key.as_str()));
            }
            keys.values_mut().for_each(tidy);
        }
        Value::Array(items) => items.iter_mut().for_each(tidy),
        _ => {}
    }
}

fn explain(error: &str) -> Invalid {
    let mut quoted = error.split('`').skip(1).step_by(2);
    if error.starts_with("unknown field") {
        let key = quoted.next().unwrap_or_default();
        return Invalid::unknown("key", key, quoted);
    }
    let Some((found, expected)) = error.rsplit_once(", expected ") else { return Invalid::new(error) };
    let found = found.split_once(": ").map_or(found, |(_, found)| found);
    Invalid::new(format!("wrong type: found {found}")).help(match expected {
        "a string" => "write text here, in quotes if it looks like a number or like yes or no",
        "a sequence" => "write a list here, like [a, b]",
        "a boolean" => "write true or false",
        "u32" => "write a whole number that is not negative, with no quotes",
        _ => "write keys with their values here, like {key: value}",
    })
}

/// What the files of one `runyard run` hold.
#[derive(Debug, Clone)]
pub struct KubeflowManifests {
    pub train_job: KubeflowManifest,
    runtimes: Vec<KubeflowManifest>,
    /// Objects of other kinds, each as `KIND NAME`.
    pub others: Vec<String>,
}

impl KubeflowManifests {
    /// Whether a file holds Kubernetes objects, and not a job.
    pub fn are_in(source: &Source) -> bool {
        let is_object = |object: Value| object.get("apiVersion").or(object.get("kind")).is_some();
        let documents = source.documents();
        let first = documents.iter().take(DOCUMENTS).find_map(|document| document.parse_manifest().ok());
        first.is_some_and(is_object) || source.has_line_starting("apiVersion")
    }

    pub fn read(sources: &[Source]) -> Result<Self, Invalid> {
        let (mut train_jobs, mut runtimes, mut others) =
            (Vec::new(), Vec::<KubeflowManifest>::new(), Vec::new());
        for manifest in objects(sources)? {
            let refuse = |invalid: Invalid, key| Err(manifest.blame(invalid.at(key)));
            let (version, ours) = (manifest.object["apiVersion"].as_str(), format!("{GROUP}/{VERSION}"));
            let kinds = [TRAIN_JOB, RUNTIME, CLUSTER_RUNTIME];
            let is_same = |other: &KubeflowManifest| {
                (other.kind(), other.name(), other.namespace())
                    == (manifest.kind(), manifest.name(), manifest.namespace())
            };
            match (kinds.contains(&manifest.kind()), version) {
                (true, version) if version != Some(&ours) => {
                    let invalid = Invalid::new("this is not the API version that runyard reads");
                    return refuse(invalid.help(format!("write `apiVersion: {ours}`")), "apiVersion");
                }
                (true, _) if manifest.kind() == TRAIN_JOB => train_jobs.push(manifest),
                (true, _) if manifest.name().is_empty() => {
                    return refuse(Invalid::new("it has no name").help("give it one"), "metadata");
                }
                (true, _) if runtimes.iter().any(is_same) => {
                    return refuse(Invalid::new("it is given twice").help("remove one"), "metadata");
                }
                (true, _) => runtimes.push(manifest),
                (false, Some(version)) if version.starts_with(GROUP) => {
                    return refuse(Invalid::unknown("kind", manifest.kind(), kinds), "kind");
                }
                (false, Some(_)) if !manifest.kind().is_empty() => {
                    others.push(format!("{} {}", manifest.kind(), manifest.name()));
                }
                (false, _) => {
                    let file = manifest.source.as_ref().map_or("", Source::name);
                    return Err(Invalid::new(format!(
                        "{file} has a document with no `apiVersion` and `kind`"
                    ))
                    .help("give one job file alone, or only Kubeflow manifests"));
                }
            }
        }
        let names: Vec<&str> = train_jobs.iter().map(KubeflowManifest::name).collect();
        if names.len() > 1 {
            return Err(Invalid::new(format!("there are {} TrainJobs: {}", names.len(), names.join(", ")))
                .help("give one to each `runyard run`"));
        }
        let none = || {
            let found = others.first().map(|other| format!(", only {other}")).unwrap_or_default();
            Invalid::new(format!("there is no TrainJob to run{found}"))
                .help(format!("add the file that has one with -f; runyard reads {GROUP}/{VERSION}"))
        };
        Ok(Self { train_job: train_jobs.pop().ok_or_else(none)?, runtimes, others })
    }

    /// The TrainJob's runtime, if the files have it.
    pub fn runtime(&self, wanted: &RuntimeRef) -> Option<KubeflowManifest> {
        let is_visible = |runtime: &KubeflowManifest| {
            let namespaces = runtime.namespace().zip(self.train_job.namespace());
            runtime.kind() == CLUSTER_RUNTIME || namespaces.is_none_or(|(theirs, ours)| theirs == ours)
        };
        let mut named = self.runtimes.iter().filter(|runtime| runtime.name() == wanted.name);
        named.find(|runtime| runtime.kind() == wanted.kind() && is_visible(runtime)).cloned()
    }

    /// The stock runtime of that name, for when nothing else has one.
    pub fn stock_runtime(&self, wanted: &RuntimeRef) -> Result<KubeflowManifest, Invalid> {
        let (kind, name) = (wanted.kind(), &wanted.name);
        let namesake = self.runtimes.iter().find(|runtime| runtime.name() == name);
        let stock = stock::runtime(name);
        let help = match (namesake, stock) {
            (Some(other), _) if other.kind() != kind => {
                format!("write `kind: {}` in runtimeRef", other.kind())
            }
            (Some(_), _) => "put the runtime in the TrainJob's namespace".to_owned(),
            (None, Some(object)) if kind == CLUSTER_RUNTIME => return Ok(KubeflowManifest::new(object)),
            (None, Some(_)) => format!("the stock runtime of that name is a {CLUSTER_RUNTIME}"),
            (None, None) => {
                let known = self.runtimes.iter().map(KubeflowManifest::name).chain(stock::NAMES);
                let choice = Invalid::unknown("runtime", name, known).help.unwrap_or_default();
                format!("give its file with another -f; otherwise, {choice}")
            }
        };
        let invalid = Invalid::new(format!("there is no {kind} `{name}`")).help(help);
        Err(self.train_job.blame(invalid.at("runtimeRef").at("spec")))
    }
}

fn objects(sources: &[Source]) -> Result<Vec<KubeflowManifest>, Invalid> {
    let too_many = || {
        Invalid::new(format!("the files pass the limit of {DOCUMENTS} objects"))
            .help("give one TrainJob and its runtime")
    };
    let mut objects = Vec::new();
    for document in sources.iter().flat_map(Source::documents) {
        let object: Value = document.parse_manifest()?;
        let found = |object: &Value, place| KubeflowManifest {
            object: object.clone(),
            source: Some(document.clone()),
            place,
        };
        // As `kubectl get -o yaml` prints several.
        match object["items"].as_array().filter(|_| object["kind"] == "List") {
            Some(items) if items.len() > DOCUMENTS => return Err(too_many()),
            Some(items) => objects.extend(
                items
                    .iter()
                    .enumerate()
                    .map(|(number, item)| found(item, vec!["items".into(), number.to_string()])),
            ),
            None if object.is_null() => {}
            None => objects.push(found(&object, Vec::new())),
        }
        if objects.len() > DOCUMENTS {
            return Err(too_many());
        }
    }
    Ok(objects)
}
