//! Many runs that are submitted together, as a sweep's are.

/// The launch's tag of the run at `place` in a batch. A backend that knows the place then knows the run.
pub fn tag(batch: &str, place: usize) -> String {
    format!("{batch}{place:04x}")
}
