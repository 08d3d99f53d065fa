//! What a backend is given in order to find a run again.

use runyard_core::state;
use runyard_host::Environment;
use runyard_record::{Header, Record};
use serde::de::DeserializeOwned;

use crate::Result;

/// A run that was submitted.
#[derive(Debug, Clone)]
pub struct Launched {
    pub record: Record,
    pub header: Header,
    /// Of the client that asks, which need not be the one that submitted.
    pub environment: Environment,
}

impl Launched {
    /// What `submit` returned. None if the client died before it was written down: look for the launch's tag.
    pub fn handle<T: DeserializeOwned>(&self) -> Option<T> {
        T::deserialize(&self.header.launch.handle).ok()
    }

    /// For [`crate::Live::ask_for_stacks`], where the record is the run's store.
    pub fn note_request_for_stacks(&self) -> Result<u32> {
        Ok(state::update(&mut self.record.store(), |state| state.stacks_asked += 1)?.stacks_asked)
    }

    pub fn tag(&self) -> &str {
        &self.header.launch.tag
    }
}
