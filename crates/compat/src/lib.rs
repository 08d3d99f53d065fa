//! Other tools' inputs, each turned into a [`runyard_core::Job`]. Nothing here does I/O.

pub mod argparse;
pub mod ditask;
pub mod kubeflow;
mod process;
mod text;
pub mod torchrun;
pub mod torchx;
