//! Carries workers' output to the record.

pub(crate) mod pump;
pub(crate) mod spill;
