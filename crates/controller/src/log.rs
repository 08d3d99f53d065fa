//! The controller's own log, on stderr.

use std::io::Write;

pub fn log(message: impl std::fmt::Display) {
    // A closed stderr is no reason to stop.
    let _ = writeln!(std::io::stderr(), "{:.3} {message}", k8s_openapi::jiff::Timestamp::now());
}
