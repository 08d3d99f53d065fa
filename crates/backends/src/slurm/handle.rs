//! How a launch is found again.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Handle {
    pub job: String,
    /// The job is the user's own allocation, and only steps in it are the run's.
    pub borrowed: bool,
    pub user: u32,
    /// Two clusters may share one home.
    pub cluster: Option<String>,
}
