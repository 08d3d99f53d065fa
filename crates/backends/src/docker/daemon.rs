//! Finds the daemon as the `docker` command does, and puts its errors into words.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use bollard::errors::Error as ApiError;
use bollard::models::{SystemInfo, SystemVersion};
use bollard::{API_DEFAULT_VERSION, ClientVersion, Docker};
use runyard_backend::{Error, Health, Launched, Result};
use runyard_core::sync::lock;
use runyard_host::Environment;
use runyard_record::read_json;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::podman::Podman;

const SYSTEM_SOCKET: &str = "/var/run/docker.sock";
/// Making a container can mean copying a whole image.
const REQUEST_SECONDS: u64 = 300;
const GREETING_TIME: Duration = Duration::from_secs(20);

/// Runs requests to their end. No connection outlives a request, so nothing is kept between calls.
pub(super) fn blocking<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(work);
    // A name lookup may still be waiting for an answer.
    runtime.shutdown_background();
    result
}

/// A run's handle: a new shell may have another DOCKER_HOST.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct DaemonAddress {
    pub host: String,
    /// The folder with `ca.pem`, `cert.pem` and `key.pem`, if the daemon speaks TLS.
    certificates: Option<PathBuf>,
}

impl DaemonAddress {
    pub fn of(run: &Launched) -> Result<Self> {
        run.handle().map_or_else(|| Self::from_environment(&run.environment), Ok)
    }

    pub fn from_environment(environment: &Environment) -> Result<Self> {
        let (config, variable) =
            (config_folder(environment), |name| environment.non_empty(name).map(String::from));
        if let Some(host) = variable("DOCKER_HOST") {
            let folder = environment.path("DOCKER_CERT_PATH").unwrap_or(config);
            let certificates =
                variable("DOCKER_TLS_VERIFY").map(|_| environment.absolute(folder)).transpose()?;
            return Ok(Self { host, certificates });
        }
        let context =
            variable("DOCKER_CONTEXT").or_else(|| text_in(&config.join("config.json"), "/currentContext"));
        if let Some(name) = context.filter(|name| !["", "default"].contains(&name.as_str())) {
            return Self::of_context(&config.join("contexts"), &name);
        }
        let rootless = variable("XDG_RUNTIME_DIR").map(|folder| format!("{folder}/docker.sock"));
        let socket =
            rootless.filter(|socket| !Path::new(SYSTEM_SOCKET).exists() && Path::new(socket).exists());
        Ok(Self {
            host: format!("unix://{}", socket.as_deref().unwrap_or(SYSTEM_SOCKET)),
            certificates: None,
        })
    }

    fn of_context(contexts: &Path, name: &str) -> Result<Self> {
        let id = hex::encode(Sha256::digest(name));
        let host = text_in(&contexts.join("meta").join(&id).join("meta.json"), "/Endpoints/docker/Host");
        let missing = || {
            Error::backend_with_help(
                format!("the Docker context `{name}` is not in {}", contexts.display()),
                "choose one from `docker context ls`, or set DOCKER_HOST",
            )
        };
        let certificates = contexts.join("tls").join(id).join("docker").canonicalize().ok();
        Ok(Self { host: host.ok_or_else(missing)?, certificates })
    }

    fn client(&self) -> Result<Docker, ApiError> {
        let (host, version) = (self.host.as_str(), API_DEFAULT_VERSION);
        match (host.split_once("://").map(|(scheme, _)| scheme), &self.certificates) {
            (Some("unix"), _) => Docker::connect_with_unix(host, REQUEST_SECONDS, version),
            (Some("tcp") | None, None) => Docker::connect_with_http(host, REQUEST_SECONDS, version),
            (Some("tcp") | None, Some(folder)) => {
                // It fails only if the program has chosen a provider already.
                #[allow(
                    deprecated,
                    reason = "one provider serves every backend, and ring is the lightest to build"
                )]
                let _ = rustls::crypto::ring::default_provider().install_default();
                let [key, certificate, authority] =
                    ["key.pem", "cert.pem", "ca.pem"].map(|name| folder.join(name));
                Docker::connect_with_ssl(host, &key, &certificate, &authority, REQUEST_SECONDS, version)
            }
            _ => Err(ApiError::UnsupportedURISchemeError { uri: host.to_owned() }),
        }
    }

    /// Asks a daemon for its version only once, since Podman searches the machine's packages for each answer.
    async fn greet(&self) -> Result<(Docker, SystemVersion), ApiError> {
        static KNOWN: Mutex<BTreeMap<DaemonAddress, SystemVersion>> = Mutex::new(BTreeMap::new());
        let (api, known) = (self.client()?, lock(&KNOWN).get(self).cloned());
        tracing::debug!("GET /{}", if known.is_some() { "_ping" } else { "version" });
        let version = match known {
            // One that was away may come back as another version.
            Some(version) => {
                api.ping().await.inspect_err(|_| drop(lock(&KNOWN).remove(self))).map(|_| version)?
            }
            None => api.version().await?,
        };
        lock(&KNOWN).insert(self.clone(), version.clone());
        Ok((api, version))
    }

    fn unreachable(&self, error: &ApiError) -> Error {
        let words = words(error);
        let help = match error {
            ApiError::UnsupportedURISchemeError { .. } => {
                "set DOCKER_HOST to a unix:// or tcp:// address, or run runyard on the daemon's machine"
            }
            _ if words.contains("Permission denied") => {
                "join the `docker` group and log in again, or use rootless Docker"
            }
            _ if self.certificates.is_some() => "check that it runs, and the files in DOCKER_CERT_PATH",
            _ => "start Docker, or set DOCKER_HOST to where it listens",
        };
        Error::backend_with_help(format!("cannot reach Docker at {}: {words}", self.host), help)
    }
}

pub(super) fn config_folder(environment: &Environment) -> PathBuf {
    environment.path("DOCKER_CONFIG").unwrap_or_else(|| environment.home().join(".docker"))
}

fn text_in(file: &Path, pointer: &str) -> Option<String> {
    Some(read_json::<Value>(file).ok()?.pointer(pointer)?.as_str()?.to_owned())
}

pub(super) struct Daemon {
    pub address: DaemonAddress,
    pub api: Docker,
    pub podman: Option<Podman>,
}

impl Daemon {
    pub async fn of(run: &Launched) -> Result<Self> {
        Self::connect(DaemonAddress::of(run)?).await
    }

    /// Agrees on the newest version of the API that both sides speak.
    pub async fn connect(address: DaemonAddress) -> Result<Self> {
        let greeting = tokio::time::timeout(GREETING_TIME, address.greet()).await;
        let (api, version) = greeting
            .unwrap_or(Err(ApiError::RequestTimeoutError))
            .map_err(|error| address.unreachable(&error))?;
        // bollard leaves the version out of its paths, and a newer daemon would answer in its own.
        let prefix = format!("/v{}", common_version(&version));
        let api = api.with_request_modifier(move |mut request| {
            let uri = request.uri();
            tracing::debug!("{} {}", request.method(), uri.path());
            if let (Some(scheme), Some(authority), Some(path)) =
                (uri.scheme(), uri.authority(), uri.path_and_query())
                && !path.path().starts_with(&prefix)
                && let Ok(versioned) = format!("{scheme}://{authority}{prefix}{path}").parse()
            {
                *request.uri_mut() = versioned;
            }
            request
        });
        Ok(Self { address, api, podman: Podman::of(&version) })
    }

    pub async fn info(&self) -> Result<SystemInfo> {
        self.api.info().await.map_err(refused("describe itself"))
    }

    pub async fn health(&self) -> Result<Health> {
        let info = self.info().await?;
        let found = format!(
            "{}{} {} answers at {}",
            if is_rootless(&info) { "rootless " } else { "" },
            if self.podman.is_some() { "Podman" } else { "Docker" },
            info.server_version.unwrap_or_default(),
            self.address.host
        );
        Ok(match info.os_type.filter(|system| system != "linux") {
            Some(system) => Health::unusable(
                format!("{found}, and runs {system} containers"),
                "switch it to Linux containers",
            ),
            None => Health::usable(found),
        })
    }
}

fn common_version(daemon: &SystemVersion) -> ClientVersion {
    let theirs = || {
        let (major, minor) = daemon.api_version.as_ref()?.split_once('.')?;
        Some(ClientVersion { major_version: major.parse().ok()?, minor_version: minor.parse().ok()? })
    };
    theirs().filter(|theirs| theirs < API_DEFAULT_VERSION).unwrap_or(*API_DEFAULT_VERSION)
}

pub(super) fn is_rootless(info: &SystemInfo) -> bool {
    info.security_options.iter().flatten().any(|option| option == "name=rootless")
}

/// The daemon's own words, or else the innermost cause.
pub(super) fn words(error: &ApiError) -> String {
    match error {
        ApiError::DockerResponseServerError { message, .. }
        | ApiError::DockerStreamError { error: message } => message.trim().to_owned(),
        ApiError::SocketNotFoundError(_) => "there is no such socket".to_owned(),
        ApiError::RequestTimeoutError => "it does not answer".to_owned(),
        _ => {
            let causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
            causes.last().map(ToString::to_string).unwrap_or_default()
        }
    }
}

pub(super) fn refused(action: &str) -> impl Fn(ApiError) -> Error {
    move |error| {
        // Its words may quote a registry's signed URL.
        tracing::debug!(status = status_of(&error), "Docker could not {action}");
        Error::backend(format!("Docker could not {action}: {}", words(&error)))
    }
}

pub(super) fn status_of(error: &ApiError) -> Option<u16> {
    match error {
        ApiError::DockerResponseServerError { status_code, .. } => Some(*status_code),
        _ => None,
    }
}

/// None if the object has gone (404), or has stopped or is being removed (409).
pub(super) fn unless_gone<T>(result: Result<T, ApiError>, action: &str) -> Result<Option<T>> {
    match result {
        Err(error) if matches!(status_of(&error), Some(404 | 409)) => Ok(None),
        result => result.map(Some).map_err(refused(action)),
    }
}
