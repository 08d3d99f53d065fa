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
pub use self::builtins::{BUILT_INS, BuiltInComponent, Evaluated};
pub use self::config::TorchxConfig;
pub use self::handle::{AppHandle, SESSION, handle};
pub use self::ignore::exclusions;
pub use self::run::TorchxRun;
pub use self::schedulers::{RunOption, SCHEDULERS, SchedulerSettings, TorchxScheduler};
pub use self::translate::{TorchxEnvironment, TorchxTranslation, translate};
