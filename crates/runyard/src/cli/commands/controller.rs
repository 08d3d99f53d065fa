use std::net::SocketAddr;

use runyard_controller::Settings;
use runyard_core::Job;
use runyard_core::job::Restarts;
use runyard_core::units::Span;

use super::key_value;
use crate::Result;
use crate::cli::Context;

/// Run a cluster's Kubeflow TrainJobs, in place of Trainer's and JobSet's controllers
#[derive(clap::Args)]
#[command(after_help = "Example:\n  runyard controller --namespace ml --restarts 3 --hang-timeout 30m")]
pub struct Args {
    /// Serve this namespace alone [default: all]
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,

    /// Where to serve /healthz, /readyz and /metrics
    #[arg(long, value_name = "ADDRESS:PORT", default_value = "127.0.0.1:8080")]
    listen: SocketAddr,

    /// This replica's name in the election. No two may share one [default: its host name and process id]
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    identity: Option<String>,

    /// An option of the kubernetes backend, for TrainJobs that do not decide it
    #[arg(short = 'o', long = "option", value_name = "KEY=VALUE", value_parser = key_value)]
    options: Vec<(String, String)>,

    /// How many failures to recover from, for TrainJobs that do not say [default: 0]
    #[arg(long, value_name = "N")]
    restarts: Option<Restarts>,

    /// A run is hung after this long with no heartbeat or output, for TrainJobs that do not say
    #[arg(long, value_name = "DURATION")]
    hang_timeout: Option<Span>,
}

pub fn run(args: Args, _: &Context) -> Result<u8> {
    let mut defaults = Job::default();
    (defaults.restarts, defaults.hang_timeout) =
        (args.restarts, args.hang_timeout.filter(|time| !time.0.is_zero()).map(Into::into));
    defaults.options.insert("kubernetes".to_owned(), super::options(&args.options));
    let own_name = || format!("{}-{}", runyard_host::host_name(), std::process::id());
    runyard_controller::run(Settings {
        binary: runyard_host::binary::path()?,
        namespace: args.namespace,
        listen: args.listen,
        identity: args.identity.unwrap_or_else(own_name),
        defaults,
        environment: crate::Environment::current(),
    })?;
    Ok(0)
}
