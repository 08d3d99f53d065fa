//! Podman answers Docker's API, and reads some of a request otherwise.

use std::path::Path;

use bollard::models::{
    HostConfig, Mount, SystemInfo, SystemInfoCgroupDriverEnum, SystemInfoCgroupVersionEnum, SystemVersion,
};
use runyard_core::{Invalid, Plan};

use super::daemon::is_rootless;
use super::render::Rendered;

/// Earlier ones drop every request for a device.
const FIRST_WITH_CDI: (u32, u32) = (5, 4);

#[derive(Debug, Clone, Copy)]
pub(super) struct Podman {
    version: (u32, u32),
}

impl Podman {
    pub fn of(daemon: &SystemVersion) -> Option<Self> {
        let engine = daemon.components.iter().flatten().find(|part| part.name.starts_with("Podman"))?;
        let mut numbers = engine.version.split('.').map(|number| number.parse().unwrap_or(0));
        Some(Self { version: (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)) })
    }

    /// Refuses what it would get wrong in silence.
    pub fn check(self, plan: &Plan, rendered: &Rendered) -> Result<(), Invalid> {
        if let Some(mount) = plan.mounts.iter().find(|mount| !Path::new(&mount.source).exists()) {
            return Err(Invalid::new(format!("cannot mount {}, which does not exist", mount.source))
                .help("make that folder, or correct the mount"));
        }
        for settings in rendered.containers.iter().filter_map(|(_, body)| body.host_config.as_ref()) {
            if settings.device_requests.is_some() && self.version < FIRST_WITH_CDI {
                let (major, minor) = self.version;
                return Err(Invalid::new(format!(
                    "the daemon is Podman {major}.{minor}, which would start the containers without their GPUs"
                ))
                .help("use Podman 5.4 or later, or Docker, or run without GPUs with `--gpus 0`"));
            }
            let unfit = settings.mounts.iter().flatten().filter(|mount| needs_bind(mount));
            if let Some(path) = unfit.flat_map(paths).find(|path| path.contains(':')) {
                return Err(Invalid::new(format!(
                    "Podman cannot mount {path}: it takes no colon in a mount that has a comma or a quote"
                ))
                .help("use another folder"));
            }
        }
        Ok(())
    }

    /// Unlike Docker, it does not say so.
    pub fn drops_limits(plan: &Plan, info: &SystemInfo) -> bool {
        plan.roles.iter().any(|role| role.resources.cpus.is_some() || role.resources.memory.is_some())
            && is_rootless(info)
            && info.cgroup_version == Some(SystemInfoCgroupVersionEnum::_1)
    }

    /// Makes the settings mean what they do to Docker.
    pub fn adapt(settings: &mut HostConfig, info: &SystemInfo) {
        for request in settings.device_requests.iter_mut().flatten() {
            request.driver = Some("cdi".to_owned());
            request.device_ids.iter_mut().flatten().for_each(|id| id.insert_str(0, "nvidia.com/gpu="));
        }
        let bind = |mount: Mount| {
            let [source, target] = paths(&mount);
            format!("{source}:{target}{}", if mount.read_only == Some(true) { ":ro" } else { "" })
        };
        let mounts = settings.mounts.get_or_insert_default();
        settings.binds = Some(mounts.extract_if(.., |mount| needs_bind(mount)).map(bind).collect());
        // Its own limit, where it can set one, is 2048 threads, which a node's data loaders pass.
        if !is_rootless(info) || info.cgroup_driver == Some(SystemInfoCgroupDriverEnum::SYSTEMD) {
            settings.pids_limit = Some(-1);
        }
    }
}

/// Podman joins a mount's fields to a line of CSV, and quotes none.
fn needs_bind(mount: &Mount) -> bool {
    paths(mount).iter().any(|path| path.contains([',', '"', '\n']))
}

fn paths(mount: &Mount) -> [&str; 2] {
    [&mount.source, &mount.target].map(|path| path.as_deref().unwrap_or_default())
}
