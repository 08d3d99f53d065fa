//! Turns `redis://` and `rediss://` into a client. No message shows the URL, which may have a password.

use std::path::Path;

use redis::{Client, ClientTlsConfig, TlsCertificates};

/// Certificates are named in the URL's query, by the same keys as in redis-py.
pub(super) fn client(text: &str) -> Result<Client, String> {
    let unusable = |error| {
        format!(
            "cannot use that Redis URL ({error}); write redis://[USER:PASSWORD@]HOST[:PORT], or rediss:// for TLS"
        )
    };
    let Some(url) = redis::parse_redis_url(text).filter(|url| url.scheme() == "rediss") else {
        return Client::open(text).map_err(unusable);
    };
    let read = |key: &str| {
        let Some((_, path)) = url.query_pairs().find(|(name, _)| name == key) else { return Ok(None) };
        if Path::new(&*path).is_relative() {
            return Err(format!("{key} in the Redis URL is read on each node, so give an absolute path"));
        }
        std::fs::read(&*path).map(Some).map_err(|error| format!("cannot read {key} at {path}: {error}"))
    };
    let client_tls = match (read("ssl_certfile")?, read("ssl_keyfile")?) {
        (Some(client_cert), key) => {
            Some(ClientTlsConfig { client_key: key.unwrap_or_else(|| client_cert.clone()), client_cert })
        }
        (None, Some(_)) => return Err("the Redis URL has ssl_keyfile; give ssl_certfile too".to_owned()),
        (None, None) => None,
    };
    #[expect(deprecated, reason = "the Docker and Kubernetes clients use the same provider")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    Client::build_with_tls(text, TlsCertificates { client_tls, root_cert: read("ssl_ca_certs")? })
        .map_err(unusable)
}
