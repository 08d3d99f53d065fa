//! The connection to one namespace, and the runtime that drives it.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use futures_util::{Stream, StreamExt};
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{GetParams, ListParams, Patch, PatchParams, PostParams};
use kube::client::ClientBuilder;
use kube::config::KubeConfigOptions;
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, Config, Resource};
use runyard_backend::{Error, Result};
use runyard_core::job::Options;
use runyard_core::sync::lock;
use runyard_host::Environment;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::runtime::Runtime;
use tokio::task::JoinHandle;

use super::kubeconfig;
use super::request_log::RequestLog;
use crate::options::{KubernetesOptions, refuse};

const CONNECT_TIME: Duration = Duration::from_secs(10);
const ANSWER_TIME: Duration = Duration::from_secs(60);
/// A stream that has been silent this long is opened again, in case its connection has died unnoticed.
const SILENCE: Duration = Duration::from_secs(300);
const LANDMARK: &str = "kube-root-ca.crt";
const QUOTA_TRIES: u64 = 16;
pub const RECONNECT_PAUSE: Duration = Duration::from_secs(1);

fn runtime() -> io::Result<&'static Runtime> {
    static RUNTIME: OnceLock<Runtime> = OnceLock::new();
    if let Some(runtime) = RUNTIME.get() {
        return Ok(runtime);
    }
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
    Ok(RUNTIME.get_or_init(|| runtime))
}

pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = runtime()?;
    // Destructors call this from within the runtime.
    tokio::task::block_in_place(|| runtime.handle().block_on(work))
}

/// Work that goes on until this is dropped.
pub struct Background(JoinHandle<()>);

pub fn spawn(work: impl Future<Output = ()> + Send + 'static) -> io::Result<Background> {
    Ok(Background(runtime()?.spawn(work)))
}

impl Drop for Background {
    /// Waits, so that the process does not end halfway through a write to the record.
    fn drop(&mut self) {
        self.0.abort();
        let _ = block_on(async { Ok((&mut self.0).await) });
    }
}

/// Where a launch is. This is the backend's handle.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ClusterAddress {
    /// None for the current one, or within a cluster.
    pub context: Option<String>,
    pub namespace: Option<String>,
    /// A context's name means something only in one kubeconfig. None for a run that an older runyard submitted.
    #[serde(default)]
    pub server: Option<ApiServer>,
    /// The uid of an object that the cluster makes with the namespace. It stays when the server's URL changes.
    #[serde(default)]
    pub landmark: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ApiServer {
    pub url: String,
    /// A digest of its certificate authority, since tunnels to different clusters may have one URL.
    authority: String,
}

impl ClusterAddress {
    pub fn of(options: &Options) -> Self {
        let KubernetesOptions { context, namespace, .. } = KubernetesOptions::of(options);
        Self { context, namespace, ..Self::default() }
    }
}

/// The server's URL and the namespace, from the kubeconfig alone.
pub async fn identity(address: &ClusterAddress, environment: &Environment) -> Result<String> {
    let (config, _) = Cluster::configure(address, environment).await?;
    Ok(format!("{} {}", config.cluster_url, address.namespace.as_ref().unwrap_or(&config.default_namespace)))
}

#[derive(Clone)]
pub struct Cluster {
    pub client: Client,
    pub context: Option<String>,
    pub namespace: String,
    pub server: ApiServer,
    pub environment: Environment,
    /// The user may have logged in again since, so the kubeconfig is read anew.
    pub is_refused: Arc<AtomicBool>,
}

impl Cluster {
    /// Like [`Self::connect`], and fails if the kubeconfig now leads to another cluster than the address is of.
    pub async fn reach(address: &ClusterAddress, environment: &Environment) -> Result<Self> {
        let cluster = Self::connect(address, environment).await?;
        let Some(server) = address.server.as_ref().filter(|server| **server != cluster.server) else {
            return Ok(cluster);
        };
        if address.landmark.is_some() && cluster.landmark().await? == address.landmark {
            return Ok(cluster);
        }
        let (theirs, ours) = (&server.url, &cluster.server.url);
        Err(Error::backend_with_help(
            format!("the run is on the cluster at {theirs}, and this kubeconfig leads to another, at {ours}"),
            "set KUBECONFIG as it was when the run was submitted",
        ))
    }

    async fn landmark(&self) -> ApiResult<Option<String>> {
        Ok(ask(self.api::<ConfigMap>().get_metadata_opt(LANDMARK)).await?.and_then(|map| map.metadata.uid))
    }

    /// An address by which [`Self::reach`] knows this cluster again.
    pub async fn full_address(&self) -> ApiResult<ClusterAddress> {
        Ok(ClusterAddress {
            server: Some(self.server.clone()),
            landmark: self.landmark().await?,
            ..self.address()
        })
    }

    /// Connections are kept, since a kubeconfig may run a slow program for its credentials.
    pub async fn connect(address: &ClusterAddress, environment: &Environment) -> Result<Self> {
        static KNOWN: Mutex<BTreeMap<(ClusterAddress, Environment), Cluster>> = Mutex::new(BTreeMap::new());
        let known = || lock(&KNOWN);
        let is_valid = |cluster: &&Self| {
            !cluster.is_refused.load(Ordering::Relaxed)
                && cluster.client.valid_until().is_none_or(|end| k8s_openapi::jiff::Timestamp::now() < end)
        };
        let key = (ClusterAddress { server: None, landmark: None, ..address.clone() }, environment.clone());
        if let Some(cluster) = known().get(&key).filter(is_valid) {
            return Ok(cluster.clone());
        }
        let (config, context) = Self::configure(address, environment).await?;
        let cluster = Self::new(config, context, address.namespace.clone(), environment.clone())?;
        known().insert((cluster.address(), key.1), cluster.clone());
        Ok(cluster)
    }

    /// Also returns the context's name.
    async fn configure(
        address: &ClusterAddress,
        environment: &Environment,
    ) -> Result<(Config, Option<String>)> {
        let unusable = |error: &dyn std::error::Error| {
            Error::backend_with_help(
                format!("there is no usable kubeconfig: {error}"),
                "set KUBECONFIG, or choose one of `kubectl config get-contexts` with `-o context=NAME`",
            )
        };
        Ok(match kubeconfig::read(environment) {
            Ok(file) => {
                let context = address.context.clone().or(file.current_context.clone());
                let choice = KubeConfigOptions { context: context.clone(), ..KubeConfigOptions::default() };
                (
                    Config::from_custom_kubeconfig(file, &choice).await.map_err(|error| unusable(&error))?,
                    context,
                )
            }
            Err(error) if address.context.is_some() => return Err(unusable(&error)),
            Err(error) => (Config::incluster().map_err(|_| unusable(&error))?, None),
        })
    }

    /// In a pod. A kubeconfig in the image is the workers' business.
    pub async fn own() -> Result<Self> {
        let config = Config::incluster()
            .map_err(|error| Error::backend(format!("this pod has no way to the API server: {error}")))?;
        Self::new(config, None, None, Environment::default())
    }

    fn new(
        mut config: Config,
        context: Option<String>,
        namespace: Option<String>,
        environment: Environment,
    ) -> Result<Self> {
        (config.connect_timeout, config.read_timeout) = (Some(CONNECT_TIME), Some(SILENCE));
        let namespace = namespace.unwrap_or(config.default_namespace.clone());
        if !namespace.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-')) {
            let problem = format!("cannot be `{namespace}`");
            return Err(refuse("namespace", &problem, "use lower-case letters, digits and `-`").into());
        }
        let authority = hex::encode(
            &Sha256::digest(config.root_cert.iter().flatten().flatten().copied().collect::<Vec<u8>>())[..12],
        );
        let server = ApiServer { url: config.cluster_url.to_string(), authority };
        let builder = ClientBuilder::try_from(config).map_err(ApiError::from)?;
        let is_refused = Arc::<AtomicBool>::default();
        let client = builder
            .with_layer(&tower::layer::layer_fn(|inner| RequestLog(inner, is_refused.clone())))
            .build();
        Ok(Self { client, context, namespace, server, environment, is_refused })
    }

    pub fn address(&self) -> ClusterAddress {
        ClusterAddress {
            context: self.context.clone(),
            namespace: Some(self.namespace.clone()),
            ..ClusterAddress::default()
        }
    }

    pub fn api<K: NamespacedKind>(&self) -> Api<K> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    pub async fn get<K: NamespacedKind>(&self, name: &str) -> ApiResult<Option<K>> {
        ask(self.api().get_opt(name)).await
    }

    pub async fn list<K: NamespacedKind>(&self, labels: &str) -> ApiResult<Vec<K>> {
        Ok(ask(self.api().list(&ListParams::default().labels(labels))).await?.items)
    }

    pub async fn patch<K: NamespacedKind>(&self, name: &str, patch: Value) -> ApiResult<K> {
        ask(self.api().patch(name, &PatchParams::default(), &Patch::Strategic(patch))).await
    }

    /// Returns an owner reference to the new object.
    pub async fn create(&self, object: &Value) -> ApiResult<Value> {
        let made = self.post(object, PostParams::default()).await?["metadata"].take();
        Ok(
            json!({"apiVersion": object["apiVersion"], "kind": object["kind"], "name": made["name"], "uid": made["uid"]}),
        )
    }

    /// Makes an object unless its name is taken. Returns whether it did.
    pub async fn ensure(&self, object: &Value) -> ApiResult<bool> {
        match self.create(object).await {
            Err(error) if error.is_conflict() => Ok(false),
            made => made.map(|_| true),
        }
    }

    /// Returns an owner reference to a ConfigMap, which is made unless its name is taken.
    pub async fn create_or_find(&self, map: &Value) -> ApiResult<Value> {
        match self.create(map).await {
            Err(error) if error.is_conflict() => {
                let name = map["metadata"]["name"].as_str().unwrap_or_default();
                let found = ask(self.api::<ConfigMap>().get_metadata(name)).await?;
                Ok(json!({"apiVersion": "v1", "kind": "ConfigMap", "name": name, "uid": found.metadata.uid}))
            }
            made => made,
        }
    }

    /// The object at a path of the API, of any kind.
    pub async fn fetch(&self, path: &str) -> ApiResult<Option<Value>> {
        let (collection, name) = path.rsplit_once('/').unwrap_or_default();
        let request = kube::core::Request::new(collection).get(name, &GetParams::default());
        match ask(self.client.request(request.map_err(kube::Error::BuildRequest)?)).await {
            Err(error) if error.is_missing() => Ok(None),
            found => found.map(Some),
        }
    }

    /// Asks whether the object would be taken. Returns it with only its metadata, as the cluster would keep that.
    pub async fn dry_run(&self, object: &Value) -> ApiResult<Value> {
        self.post(object, PostParams { dry_run: true, ..PostParams::default() }).await
    }

    async fn post(&self, object: &Value, params: PostParams) -> ApiResult<Value> {
        for tries in 1..QUOTA_TRIES {
            match self.post_once(object, &params).await {
                Err(error) if error.is_quota_busy() => {
                    tokio::time::sleep(std::time::Duration::from_millis(fastrand::u64(..100 * tries))).await
                }
                answer => return answer,
            }
        }
        self.post_once(object, &params).await
    }

    /// Objects go as plain JSON, so that a user's patch may hold fields that are newer than this build.
    async fn post_once(&self, object: &Value, params: &PostParams) -> ApiResult<Value> {
        let [version, kind] = ["apiVersion", "kind"].map(|key| object[key].as_str().unwrap_or_default());
        let root = if version == "v1" { "api" } else { "apis" };
        let path = format!("/{root}/{version}/namespaces/{}/{}s", self.namespace, kind.to_lowercase());
        let request = kube::core::Request::new(path).create(params, object.to_string().into());
        let mut request = request.map_err(kube::Error::BuildRequest)?;
        // Otherwise a misspelt field is dropped in silence.
        if let Ok(strict) = format!("{}&fieldValidation=Strict", request.uri()).parse() {
            *request.uri_mut() = strict;
        }
        if let Ok(metadata_only) = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1".parse() {
            request.headers_mut().insert("accept", metadata_only);
        }
        ask(self.client.request(request)).await.map_err(|mut error| {
            // The server's own words name nothing.
            if error.is_missing() && !error.message.contains("namespaces") {
                error.message = format!("the cluster has no kind {kind} of {version}; install its CRD");
            }
            error
        })
    }

    /// Each matching object as it is now, and again at each change. It never ends: it connects again.
    pub fn watch<K: NamespacedKind>(
        &self,
        which: ListParams,
    ) -> impl Stream<Item = K> + Send + Unpin + use<K> {
        let ListParams { label_selector, field_selector, .. } = which;
        let config = watcher::Config { label_selector, field_selector, ..watcher::Config::default() };
        // A pause that grew would keep agents from hearing of a cancel long after an outage.
        let or_pause = async |object: watcher::Result<K>| {
            if object.is_err() {
                tokio::time::sleep(RECONNECT_PAUSE).await;
            }
            object.ok()
        };
        watcher(self.api(), config).touched_objects().filter_map(or_pause).boxed()
    }
}

/// A kind of object that lives in a namespace.
pub trait NamespacedKind:
    Resource<Scope = NamespaceResourceScope, DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static
{
}

impl<K> NamespacedKind for K where
    K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>
        + Clone
        + Debug
        + DeserializeOwned
        + Send
        + 'static
{
}

pub type ApiResult<T> = Result<T, ApiError>;

#[derive(Debug, Clone)]
pub struct ApiError {
    /// The HTTP status, if the server answered.
    pub code: Option<u16>,
    pub message: String,
}

impl ApiError {
    pub fn is_missing(&self) -> bool {
        self.code == Some(404)
    }

    /// The name is taken, or the version is stale.
    pub fn is_conflict(&self) -> bool {
        self.code == Some(409) && !self.is_quota_busy()
    }

    /// Nothing was made, because another request was counted against the namespace's quota at the same moment, or
    /// because the quota is too new to have been counted.
    fn is_quota_busy(&self) -> bool {
        ["cannot be fulfilled on resourcequotas", "status unknown for quota"]
            .iter()
            .any(|words| self.message.contains(words))
    }
}

/// Bounds the wait for an answer.
pub async fn ask<T>(request: impl Future<Output = kube::Result<T>>) -> ApiResult<T> {
    let message = format!("no answer within {} seconds", ANSWER_TIME.as_secs());
    let answer =
        tokio::time::timeout(ANSWER_TIME, request).await.inspect_err(|_| tracing::debug!("{message}"));
    Ok(answer.map_err(|_| ApiError { code: None, message })??)
}

impl From<kube::Error> for ApiError {
    fn from(error: kube::Error) -> Self {
        if let kube::Error::Api(status) = error {
            return Self { code: Some(status.code), message: status.message };
        }
        let mut message = error.to_string();
        for cause in std::iter::successors(std::error::Error::source(&error), |cause| cause.source()) {
            if !message.contains(&cause.to_string()) {
                message += &format!(": {cause}");
            }
        }
        Self { code: None, message }
    }
}

impl From<ApiError> for Error {
    fn from(ApiError { code, message }: ApiError) -> Self {
        let refusal = format!("Kubernetes refused: {message}");
        match code {
            None => Self::backend_with_help(
                format!("cannot reach Kubernetes: {message}"),
                "see whether `kubectl version` reaches it",
            ),
            Some(401) => Self::backend_with_help(refusal, "log in to the cluster again"),
            Some(403) if message.contains("cannot ") => {
                Self::backend_with_help(refusal, "`runyard doctor kubernetes` lists the rights that you lack")
            }
            Some(_) => Self::backend(refusal),
        }
    }
}
