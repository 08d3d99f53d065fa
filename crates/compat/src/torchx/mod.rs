//! TorchX's command line, configuration and applications, as a job. It follows TorchX 0.7.

mod app;
mod builtins;
mod config;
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
pub use self::ignore::exclusions;
pub use self::run::Run;
pub use self::schedulers::{RunOption, SCHEDULERS, Scheduler, Settings};
pub use self::translate::{Surroundings, Translation, translate};

/// The middle of each handle that `runyard torchx run` prints, as in TorchX.
pub const SESSION: &str = "torchx";

pub fn handle(scheduler: &str, id: &str) -> String {
    format!("{scheduler}://{SESSION}/{id}")
}
