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
mod client;

pub use runyard_backends::{self as backends, Backend, Error, Registry, Reporter, Result, Urgency};
pub use runyard_core::{self as core, Job, Plan, Site};

pub use crate::client::{
    Activity, Client, Code, DryRun, Goal, Listing, LoadedSite, NodeActivity, PointStatus, Removed, Run,
    Status, Submission, Sweep, SweepDryRun, SweepOptions, SweepStatus, history,
};
