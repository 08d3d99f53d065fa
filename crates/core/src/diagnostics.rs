//! What the crates that keep a diagnostic log share.

/// Puts the error of a step that nothing depends on in the calling crate's diagnostic log.
#[macro_export]
macro_rules! log_failure {
    ($result:expr, $($message:tt)+) => {
        if let Err(error) = $result {
            ::tracing::debug!(%error, $($message)+);
        }
    };
}
