//! Other tools' inputs, each turned into a [`runyard_core::Job`]. Nothing here does I/O.

pub mod kubeflow;
pub mod torchrun;
