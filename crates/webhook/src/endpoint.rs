//! One POST, with its retries, its proxy and the certificates that it trusts.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use runyard_core::Plan;
use runyard_core::job::Webhook;
use runyard_host::Environment;
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Error, Proxy, Timeout};

const CONNECT_TIME: Duration = Duration::from_secs(3);
const REQUEST_TIME: Duration = Duration::from_secs(10);
const RETRY_PAUSES: [Duration; 2] = [Duration::from_millis(300), Duration::from_secs(1)];

pub(crate) struct Endpoint {
    webhook: Webhook,
    is_https: bool,
    proxy: Option<String>,
    no_proxy: String,
    certificates: Option<PathBuf>,
}

impl Endpoint {
    /// The job's variables come first, since a container has few others.
    pub fn new(webhook: Webhook, plan: &Plan, environment: &Environment) -> Self {
        let layers = Vec::from_iter(plan.roles.iter().map(|role| &role.env));
        let variable = |name: &str| {
            let names = [name.to_owned(), name.to_lowercase()];
            names.iter().filter_map(|name| environment.under(&layers, name)).find(|value| !value.is_empty())
        };
        let is_https = webhook.expose().to_lowercase().starts_with("https:");
        Self {
            webhook,
            is_https,
            proxy: variable(if is_https { "HTTPS_PROXY" } else { "HTTP_PROXY" }),
            no_proxy: variable("NO_PROXY").unwrap_or_default(),
            certificates: variable("SSL_CERT_FILE").map(PathBuf::from),
        }
    }

    /// The error is a reason that has no part of the URL.
    pub fn post(&self, json: &str) -> Result<(), String> {
        let agent = self.agent().map_err(|error| reason(&error))?;
        let mut pauses = RETRY_PAUSES.into_iter();
        loop {
            let error = match agent.post(self.webhook.expose()).content_type("application/json").send(json) {
                Ok(response) if response.status().is_success() => return Ok(()),
                Ok(response) => Error::StatusCode(response.status().as_u16()),
                Err(error) => error,
            };
            match pauses.next().filter(|_| may_retry(&error)) {
                Some(pause) => std::thread::sleep(pause),
                None => return Err(reason(&error)),
            }
        }
    }

    fn agent(&self) -> Result<Agent, Error> {
        #[expect(deprecated, reason = "the Docker and Kubernetes clients use the same provider")]
        let provider = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::Specific(Arc::new(if self.is_https { self.roots() } else { Vec::new() })))
            .unversioned_rustls_crypto_provider(Arc::new(provider));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .proxy(self.proxy.as_deref().map(|url| self.proxy_at(url)).transpose()?)
            .max_redirects(0)
            .timeout_resolve(Some(CONNECT_TIME))
            .timeout_connect(Some(CONNECT_TIME))
            .timeout_global(Some(REQUEST_TIME))
            .user_agent(concat!("runyard/", env!("CARGO_PKG_VERSION")));
        Ok(config.build().new_agent())
    }

    /// The built-in ones serve an image that has none.
    fn roots(&self) -> Vec<Certificate<'static>> {
        let named = rustls_native_certs::load_certs_from_paths(self.certificates.as_deref(), None).certs;
        let system = rustls_native_certs::load_native_certs().certs;
        let all = webpki_root_certs::TLS_SERVER_ROOT_CERTS.iter().chain(&named).chain(&system);
        all.map(|certificate| Certificate::from_der(certificate).to_owned()).collect()
    }

    /// Only the builder takes the hosts to leave out.
    fn proxy_at(&self, url: &str) -> Result<Proxy, Error> {
        let parsed = Proxy::new(url)?;
        let mut proxy = Proxy::builder(parsed.protocol()).host(parsed.host()).port(parsed.port());
        if let Some(username) = parsed.username() {
            proxy = proxy.username(username).password(parsed.password().unwrap_or_default());
        }
        for host in self.no_proxy.split(',').map(str::trim).filter(|host| !host.is_empty()) {
            proxy = proxy.no_proxy(host).no_proxy(&format!(".{}", host.trim_start_matches('.')));
        }
        proxy.build()
    }
}

/// A webhook that is slow to answer may have taken the message, and is not to get it twice.
fn may_retry(error: &Error) -> bool {
    match error {
        Error::StatusCode(status) => matches!(status, 408 | 429 | 500..),
        Error::Timeout(phase) => matches!(phase, Timeout::Resolve | Timeout::Connect),
        Error::Io(error) => error.kind() != ErrorKind::InvalidData,
        Error::HostNotFound | Error::ConnectionFailed | Error::ConnectProxyFailed(_) => true,
        _ => false,
    }
}

/// The library's own words may quote the URL.
fn reason(error: &Error) -> String {
    const NO_TLS: &str =
        "TLS failed; if its certificate is a private one, name its issuer's in SSL_CERT_FILE";
    match error {
        Error::StatusCode(status) => format!("it answered with status {status}"),
        Error::Timeout(_) => "it did not answer in time".to_owned(),
        Error::Io(error) if error.kind() == ErrorKind::InvalidData => NO_TLS.to_owned(),
        Error::Tls(_) | Error::Rustls(_) => NO_TLS.to_owned(),
        Error::Io(error) if error.raw_os_error().is_some() => format!("it cannot be reached: {error}"),
        Error::InvalidProxyUrl => "the proxy's variable is not a URL".to_owned(),
        Error::ConnectProxyFailed(_) => "the proxy would not connect to it".to_owned(),
        _ => "it cannot be reached".to_owned(),
    }
}
