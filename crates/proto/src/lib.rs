//! What a run's processes say to each other. It does no I/O.

pub mod bootstrap;
pub mod control;
pub mod directory;
pub mod kept_state;
pub mod stdin;
