//! What travels with a run, so that nodes need nothing installed: the binary, and the code as it was submitted.

mod binary;
mod imports;
pub mod packed;
pub mod snapshot;

pub use binary::Binary;
pub use imports::import_paths;
pub use snapshot::Snapshot;
pub use snapshot::linked_sources;
