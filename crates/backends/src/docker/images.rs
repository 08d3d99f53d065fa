//! Makes sure that the daemon has an image, and that the agent can run in it.

use std::collections::HashMap;
use std::time::Duration;

use bollard::auth::DockerCredentials;
use bollard::models::{CreateImageInfo, ImageInspect};
use bollard::query_parameters::CreateImageOptions;
use docker_credential::{CredentialRetrievalError, DockerCredential};
use futures_util::StreamExt;
use runyard_backend::{Error, Request, Result};
use runyard_core::Invalid;

use super::daemon::{Daemon, config_folder, unless_gone, words};
use super::options::{DockerOptions, Pull};

/// The key under which `docker login` keeps Docker Hub's credentials.
const DOCKER_HUB: &str = "https://index.docker.io/v1/";
const INTERRUPT_CHECK: Duration = Duration::from_millis(100);

pub(super) async fn provide(daemon: &Daemon, image: &str, request: &Request<'_>) -> Result<()> {
    let policy = DockerOptions::of(&request.plan.options).pull;
    let inspect = async || unless_gone(daemon.api.inspect_image(image).await, &format!("look for {image}"));
    let mut found = inspect().await?;
    if policy == Some(Pull::Always) || (found.is_none() && policy != Some(Pull::Never)) {
        pull(daemon, image, request).await?;
        found = inspect().await?;
    }
    let missing = || {
        Error::backend_with_help(
            format!("Docker has no image {image}"),
            "build or load it, or allow `-o pull=missing`",
        )
    };
    match architecture(&found.ok_or_else(missing)?) {
        Some(theirs) if theirs != request.binary.architecture() => {
            Err(Invalid::new(format!("in the image {image}, {}", request.binary.mismatch(theirs))).into())
        }
        _ => Ok(()),
    }
}

/// As `uname -m` prints it.
fn architecture(image: &ImageInspect) -> Option<&str> {
    match image.architecture.as_deref()? {
        "" => None,
        "amd64" => Some("x86_64"),
        "arm64" => Some("aarch64"),
        other => Some(other),
    }
}

async fn pull(daemon: &Daemon, image: &str, request: &Request<'_>) -> Result<()> {
    let reporter = request.reporter;
    reporter.note(&format!("pulling {image}"));
    let options = CreateImageOptions { from_image: Some(with_tag(image)), ..Default::default() };
    let mut messages = daemon.api.create_image(Some(options), None, credentials(image, request)).boxed();
    let mut layers = Layers::default();
    // Hanging up stops the pull.
    let result = loop {
        match tokio::time::timeout(INTERRUPT_CHECK, messages.next()).await {
            _ if reporter.is_interrupted() => break Err(Error::Interrupted),
            Ok(Some(Ok(message))) => layers.note(message),
            Ok(Some(Err(error))) => {
                break Err(Error::backend_with_help(
                    format!("Docker could not pull {image}: {}", words(&error)),
                    "check the image's name, and use `docker login` if it is private",
                ));
            }
            Ok(None) => break Ok(()),
            Err(_) => {}
        }
        if let Some((step, done, total)) = layers.progress() {
            reporter.progress(&format!("{step} {image}"), done, total);
        }
    };
    reporter.progress("", 0, 0);
    result
}

/// Given no tag, the daemon would pull all of them.
fn with_tag(image: &str) -> String {
    let has_tag = image.rsplit('/').next().is_some_and(|name| name.contains(':'));
    format!("{image}{}", if has_tag { "" } else { ":latest" })
}

fn registry_of(image: &str) -> &str {
    match image.split_once('/') {
        Some(("docker.io" | "index.docker.io", _)) => DOCKER_HUB,
        Some((host, _)) if host == "localhost" || host.contains(['.', ':']) => host,
        _ => DOCKER_HUB,
    }
}

/// What `docker login` has stored. The daemon keeps none itself.
fn credentials(
    image: &str,
    Request { environment, reporter, .. }: &Request<'_>,
) -> Option<DockerCredentials> {
    let registry = registry_of(image);
    let anonymous = DockerCredentials { serveraddress: Some(registry.to_owned()), ..Default::default() };
    let config = std::fs::read(config_folder(environment).join("config.json")).ok()?;
    match docker_credential::get_credential_from_reader(&config[..], registry) {
        Ok(DockerCredential::IdentityToken(token)) => {
            Some(DockerCredentials { identitytoken: Some(token), ..anonymous })
        }
        Ok(DockerCredential::UsernamePassword(name, password)) => {
            Some(DockerCredentials { username: Some(name), password: Some(password), ..anonymous })
        }
        Err(CredentialRetrievalError::HelperCommunicationError) => {
            reporter.warn(&format!(
                "Docker's credential helper does not run, so {image} is pulled without a login"
            ));
            None
        }
        Err(_) => None,
    }
}

#[derive(Default)]
struct Layer {
    size: u64,
    downloaded: u64,
    unpacked: u64,
}

#[derive(Default)]
struct Layers(HashMap<String, Layer>);

impl Layers {
    fn note(&mut self, message: CreateImageInfo) {
        let layer = self.0.entry(message.id.unwrap_or_default()).or_default();
        let detail = message.progress_detail.unwrap_or_default();
        let [done, size] = [detail.current, detail.total].map(|bytes| bytes.unwrap_or(0).max(0) as u64);
        layer.size = layer.size.max(size);
        match message.status.as_deref() {
            Some("Downloading") => layer.downloaded = done,
            Some("Download complete") => layer.downloaded = layer.size,
            Some("Extracting") => (layer.downloaded, layer.unpacked) = (layer.size, done),
            Some("Pull complete") => (layer.downloaded, layer.unpacked) = (layer.size, layer.size),
            _ => {}
        }
    }

    /// The total grows, since the daemon tells a layer's size only when it starts on it.
    fn progress(&self) -> Option<(&'static str, u64, u64)> {
        let sum = |bytes: fn(&Layer) -> u64| self.0.values().map(bytes).fold(0, u64::saturating_add);
        let total = sum(|layer| layer.size);
        [("downloading", sum(|layer| layer.downloaded)), ("unpacking", sum(|layer| layer.unpacked))]
            .into_iter()
            .find_map(|(step, done)| (done < total).then_some((step, done, total)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_gives_one_tag_and_its_registry() {
        for (image, pulled, registry) in [
            ("python", "python:latest", DOCKER_HUB),
            ("team/train:1", "team/train:1", DOCKER_HUB),
            ("example.org:5000/train", "example.org:5000/train:latest", "example.org:5000"),
            ("localhost/train@sha256:00", "localhost/train@sha256:00", "localhost"),
        ] {
            assert_eq!((with_tag(image).as_str(), registry_of(image)), (pulled, registry));
        }
    }
}
