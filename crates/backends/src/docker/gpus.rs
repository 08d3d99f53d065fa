//! Gives each container GPUs of its own.

use std::path::Path;

use runyard_core::job::Env;
use runyard_core::{Invalid, Plan};
use runyard_host::Environment;
use runyard_host::gpus::Gpus;

use crate::local::gpus::share;

/// One node's GPUs, as this machine names them.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct NodeGpus {
    pub variable: &'static str,
    pub devices: Vec<String>,
    pub amd: bool,
}

impl NodeGpus {
    /// The agent's `--env`. NVIDIA's runtime shows only the granted devices, and numbers them from 0.
    pub fn visible(&self) -> String {
        let renumbered = (0..self.devices.len()).map(|number| number.to_string()).collect();
        format!("{}={}", self.variable, if self.amd { self.devices.clone() } else { renumbered }.join(","))
    }
}

pub(super) fn of_this_machine(plan: &Plan, environment: &Environment) -> Result<Vec<NodeGpus>, Invalid> {
    let amd = Path::new("/dev/kfd").exists() && !Path::new("/dev/nvidiactl").exists();
    grants(plan, amd, |env| Gpus::discover(|name| environment.under(&[env], name)))
}

pub(super) fn grants(
    plan: &Plan,
    amd: bool,
    discover: impl Fn(&Env) -> Gpus,
) -> Result<Vec<NodeGpus>, Invalid> {
    let asked: u32 = plan
        .roles
        .iter()
        .filter_map(|role| Some(role.nodes.saturating_mul(role.resources.gpus?.rounded_up())))
        .fold(0, u32::saturating_add);
    // The daemon may have GPUs that this process cannot see. If it has not, it says so.
    let available = |env: &Env| {
        let mut gpus = discover(env);
        if gpus.devices.is_empty() {
            gpus.devices = (0..asked.min(u8::MAX.into())).map(|number| number.to_string()).collect();
        }
        gpus
    };
    let shares = share(plan, available)?;
    let roles = plan.node_ranges().flat_map(|(role, nodes)| nodes.map(move |_| role));
    let grant = |(env, share): (&Env, Option<String>)| {
        let Gpus { variable, devices } = available(env);
        let own = |(_, list): (&str, &str)| list.split_terminator(',').map(str::to_owned).collect();
        NodeGpus {
            variable,
            devices: share.as_deref().and_then(|share| share.split_once('=')).map_or(devices, own),
            amd,
        }
    };
    Ok(roles.map(|role| &role.env).zip(shares).map(grant).collect())
}
