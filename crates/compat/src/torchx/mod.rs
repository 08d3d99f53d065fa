//! TorchX's command line, configuration and applications, as a job. It follows TorchX 0.7.

mod app;
mod builtins;
mod config;
mod handle;
mod ignore;
mod named_resources;
mod role;
mod run;
mod schedulers;
mod syntax;
mod translate;

pub use self::app::App;
pub use self::builtins::{BUILT_INS, BuiltIn, Evaluated};
pub use self::config::Config;
pub use self::handle::{Handle, SESSION, handle};
pub use self::ignore::exclusions;
pub use self::run::Run;
pub use self::schedulers::{RunOption, SCHEDULERS, Scheduler, Settings};
pub use self::translate::{Environment, Translation, translate};
