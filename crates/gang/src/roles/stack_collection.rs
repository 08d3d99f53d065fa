//! A request for the workers' stacks, while the nodes answer it.

use std::collections::BTreeSet;
use std::time::Duration;

use runyard_core::stacks::Stack;

use crate::watch::Hang;

#[derive(Debug)]
pub(super) struct StackCollection {
    pub request_id: u64,
    pub until: Duration,
    pub awaited: BTreeSet<u32>,
    pub stacks: Vec<Stack>,
    pub purpose: Purpose,
}

#[derive(Debug)]
pub(super) enum Purpose {
    /// With what a client called it.
    Request(u32),
    /// The hang time-out has passed.
    Hang(Hang),
    /// It is a hang if a rank is still stopped.
    Stopped(Hang),
    /// With how long the workers had been quiet.
    Stall(Duration),
    /// Every worker of this role stands still.
    Deadlock(usize),
}
