//! Runs an agent in an image, through what the cluster has.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::Path;
use std::sync::Mutex;

use runyard_backend::options::OptionType;
use runyard_backend::request::{Request, shell_line, text};
use runyard_backend::staging::linked_sources;
use runyard_core::Invalid;
use runyard_core::plan::RolePlan;
use runyard_core::sync::lock;
use runyard_host::Environment;

use super::client;
use super::options::{ImageTool, SlurmOptions};

/// Slurm's grant of GPUs, and the node's number, which the agent needs inside.
const PASSED_IN: [&str; 3] = ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "SLURM_NODEID"];

impl fmt::Display for ImageTool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Self::CHOICES[*self as usize])
    }
}

impl ImageTool {
    /// It looks once, since a sweep asks for each of its points.
    pub fn detect(environment: &Environment) -> Option<Self> {
        static LAST: Mutex<Option<(Environment, Option<ImageTool>)>> = Mutex::new(None);
        let mut last = lock(&LAST);
        last.take_if(|(asker, _)| asker != environment);
        last.get_or_insert_with(|| (environment.clone(), Self::look(environment))).1
    }

    fn look(environment: &Environment) -> Option<Self> {
        if client::run(environment, "srun", &["--help"]).is_ok_and(|help| help.contains("--container-image"))
        {
            return Some(Self::Pyxis);
        }
        [Self::Apptainer, Self::Singularity]
            .into_iter()
            .find(|tool| environment.which(&tool.to_string()).is_some())
    }

    /// None where images are to be ignored. A dry run needs no cluster, so there it assumes Apptainer.
    pub fn choose(
        Request { plan, environment, .. }: &Request<'_>,
        dry_run: bool,
    ) -> Result<Option<Self>, Invalid> {
        let missing = || {
            Invalid::new("the job has an image, and neither Pyxis nor Apptainer was found here")
                .help("use `-o container=apptainer` if only the nodes have it, or `-o container=none` to run on the host")
                .at("image")
        };
        match SlurmOptions::of(&plan.options).container {
            _ if plan.roles.iter().all(|role| role.image.is_none()) => Ok(None),
            Some(Self::Off) => Ok(None),
            Some(Self::Auto) => {
                Self::detect(environment).or(dry_run.then_some(Self::Apptainer)).ok_or_else(missing).map(Some)
            }
            chosen => Ok(chosen),
        }
    }
}

/// Each as a source, a target, and whether it is read-only.
fn mounts(request: &Request<'_>) -> Vec<(String, String, bool)> {
    let linked = linked_sources(request.plan).into_iter().map(|path| (path.clone(), path, true));
    let own = request.shared_folders().into_iter().map(|path| (path.clone(), path, false));
    let theirs = request.plan.mounts.iter().map(|it| (it.source.clone(), it.target.clone(), it.read_only));
    linked.chain(own).chain(theirs).collect()
}

/// An image that is a file here, by a path that the nodes can use.
fn image_file(image: &str, environment: &Environment) -> Option<String> {
    let path = Path::new(image);
    let is_file = path.is_absolute()
        || image.starts_with("./")
        || [".sif", ".sqsh"].iter().any(|suffix| image.ends_with(suffix));
    environment.absolute(path).ok().filter(|_| is_file && !image.contains("://")).map(|path| text(&path))
}

/// enroot and its hooks see only the step's variables, and need these to fetch an image and to mount drivers.
fn is_for_enroot(name: &str) -> bool {
    let is_ours = ["NVIDIA_", "MELLANOX_", "ENROOT_"].iter().any(|prefix| name.starts_with(prefix))
        || ["http_proxy", "https_proxy", "no_proxy"].contains(&&*name.to_lowercase());
    is_ours && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

/// Assignments to put before srun, and its flags.
pub(super) fn pyxis(
    request: &Request<'_>,
    role: &RolePlan,
    image: &str,
    has_gpus: bool,
) -> Result<(String, Vec<String>), Invalid> {
    // enroot parts the registry from the image's name with `#`.
    let image = image_file(image, request.environment).unwrap_or_else(|| match image.split_once('/') {
        Some((host, name))
            if !image.contains(['#'])
                && !image.contains("://")
                && (host.contains(['.', ':']) || host == "localhost") =>
        {
            // An older enroot takes that alias for the registry itself.
            format!("{}#{name}", if host == "docker.io" { "registry-1.docker.io" } else { host })
        }
        _ => image.to_owned(),
    });
    let mut listed = Vec::new();
    for (source, target, read_only) in mounts(request) {
        if let Some(path) = [&source, &target].into_iter().find(|path| path.contains([',', ':'])) {
            return Err(Invalid::new(format!("Pyxis cannot mount {path}, which has a comma or a colon"))
                .help("use another folder"));
        }
        listed.push(format!("{source}:{target}{}", if read_only { ":ro" } else { "" }));
    }
    let mut assigned = BTreeMap::new();
    if has_gpus {
        // Without these, only an image that is built on CUDA's gets the driver.
        assigned.insert("NVIDIA_VISIBLE_DEVICES", "$([ -e /dev/kfd ] && echo void || echo all)".to_owned());
        assigned.insert("NVIDIA_DRIVER_CAPABILITIES", "\"${NVIDIA_DRIVER_CAPABILITIES:-all}\"".to_owned());
    }
    let declared = role.env.iter().filter(|(name, _)| is_for_enroot(name));
    assigned.extend(declared.map(|(name, value)| (name.as_str(), shell_line([value]))));
    let secrets = request.plan.secrets.iter().map(String::as_str);
    let inherited =
        request.environment.vars().filter_map(|(name, _)| name.to_str()).filter(|name| is_for_enroot(name));
    let exported = BTreeSet::from_iter(inherited.chain(assigned.keys().copied()).chain(secrets.clone()));
    let exported = if exported.is_empty() { "NONE".to_owned() } else { Vec::from_iter(exported).join(",") };
    let entrypoint = SlurmOptions::of(&request.plan.options).entrypoint;
    let flags = vec![
        format!("--export={exported}"),
        format!("--container-image={image}"),
        format!("--container-mounts={}", listed.join(",")),
        // The image's own values would win.
        format!("--container-env={}", Vec::from_iter(PASSED_IN.into_iter().chain(secrets)).join(",")),
        format!("--{}container-entrypoint", if entrypoint { "" } else { "no-" }),
    ];
    Ok((assigned.iter().map(|(name, value)| format!("{name}={value} ")).collect(), flags))
}

/// Lines of shell that end by running `agent` in the image.
pub(super) fn apptainer_lines(
    tool: ImageTool,
    request: &Request<'_>,
    image: &str,
    has_gpus: bool,
    agent: &[String],
) -> Result<Vec<String>, Invalid> {
    let mut lines = Vec::new();
    let prefix = tool.to_string().to_uppercase();
    for name in PASSED_IN.into_iter().chain(request.plan.secrets.iter().map(String::as_str)) {
        if !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_') {
            return Err(Invalid::new(format!("{tool} cannot be given a variable called `{name}`"))
                .help("use letters, digits and _")
                .at("secrets"));
        }
        lines.push(format!("[ -z \"${{{name}+set}}\" ] || export {prefix}ENV_{name}=\"${name}\""));
    }
    let verb = if SlurmOptions::of(&request.plan.options).entrypoint { "run" } else { "exec" };
    let mut words = Vec::new();
    for (source, target, read_only) in mounts(request) {
        // The value is a line of CSV.
        let [source, target] = [source, target].map(|path| path.replace('"', "\"\""));
        words.push(format!(
            "--mount=type=bind,\"src={source}\",\"dst={target}\"{}",
            if read_only { ",ro" } else { "" }
        ));
    }
    words.push(image_file(image, request.environment).unwrap_or_else(|| {
        if image.contains("://") { image.to_owned() } else { format!("docker://{image}") }
    }));
    let drivers = if has_gpus { " $([ -e /dev/kfd ] && echo --rocm || echo --nv)" } else { "" };
    lines.push(format!(
        "exec {tool} --silent {verb} --cleanenv --no-eval{drivers} {}",
        shell_line(words.iter().chain(agent))
    ));
    Ok(lines)
}

/// Why the tool has not started a container, from a job's log.
pub(super) fn failure(log: &str) -> Option<String> {
    if let Some(reason) = log.lines().find_map(|line| line.strip_prefix("FATAL:")) {
        return Some(format!("the container did not start: {}", reason.trim()));
    }
    // Pyxis reports an error of its own, or else an exit status and then enroot's indented log.
    let said = || log.lines().filter_map(|line| Some(line.split_once("error: pyxis: ")?.1));
    let first = said().next()?;
    let is_error = |line: &&str| {
        ["[ERROR] ", "curl: ", "enroot-"].iter().any(|start| line.trim_start().starts_with(start))
    };
    let is_status = first.contains("failed with error code");
    let reason = said().find(is_error).or((!is_status).then_some(first))?;
    Some(format!("the container did not start: {}", reason.trim().trim_start_matches("[ERROR] ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tools_own_reason_is_found_in_the_log() {
        let of_pyxis = |lines: &[&str]| {
            let log = lines.iter().map(|line| format!("slurmstepd-node1: error: pyxis: {line}\n"));
            failure(&String::from_iter(log))?.strip_prefix("the container did not start: ").map(String::from)
        };
        let (status, mount) =
            ("child 26 failed with error code: 1", "--container-mounts: source path does not exist: /absent");
        assert_eq!(of_pyxis(&[mount, "    [INFO] Extracting squashfs filesystem..."]).unwrap(), mount);
        assert_eq!(of_pyxis(&[status, "    [ERROR] No such file: a.sqsh"]).unwrap(), "No such file: a.sqsh");
        assert_eq!(of_pyxis(&[status, "    [INFO] Querying", "    curl: (7) x"]).unwrap(), "curl: (7) x");
        // The entry point has ended, which the general advice is about.
        assert_eq!(of_pyxis(&["container start failed with error code: 1", "    usage: train"]), None);
        assert_eq!(failure("srun: error: node1: task 0: Exited with exit code 1\n"), None);
    }
}
