//! The `runyard` binary, used as people use it.

mod conformance;
mod harness;
