//! Submits jobs and follows their runs.
//!
//! ```no_run
//! use runyard::{Client, Job, Submission};
//!
//! let client = Client::from_env()?;
//! let mut run = client.submit(&Job::new(["train.py"]), &Submission::default())?;
//! println!("{}", run.wait()?.state);
//! # Ok::<(), runyard::Error>(())
//! ```

pub mod cli;

pub use runyard_backend::{Backend, Environment, Error, Reporter, Result, Urgency};
pub use runyard_backends::Registry;
pub use runyard_client::{
    Activity, Client, Code, DryRun, Goal, Listing, LoadedSite, NodeActivity, PointStatus, Removed, Run,
    Status, Submission, Sweep, SweepDryRun, SweepOptions, SweepStatus, history,
};
pub use runyard_core::{Job, Plan, Site};

/// What a backend of your own needs.
pub mod backends {
    pub use runyard_backend::*;
    pub use runyard_backends::{BackendEntry, Origin, Registry};
}

/// Jobs, plans, sites and records.
pub mod core {
    pub use runyard_core::*;
    pub use runyard_record as record;
}
