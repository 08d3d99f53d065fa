//! Turns a plan into the Engine API's requests. Nothing here talks to the daemon.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use bollard::models::{
    ContainerCreateBody, DeviceMapping, DeviceRequest, EndpointSettings, HostConfig, HostConfigLogConfig,
    Mount, MountType, NetworkCreateRequest, NetworkingConfig,
};
use nix::unistd::{Gid, Uid, getgroups};
use runyard_backend::request::text;
use runyard_backend::{Request, Result};
use runyard_core::Invalid;
use runyard_core::plan::RolePlan;
use runyard_record::Record;
use serde::Serialize;

use super::containers::label;
use super::gpus::{self, NodeGpus};
use super::options::DockerOptions;

const MAX_NODES: u32 = 256;

/// What rendering needs to know of this machine and its user.
#[derive(Debug, Clone)]
pub(super) struct ClientHost {
    uid: u32,
    gid: u32,
    groups: Vec<u32>,
    user_name: String,
    memory: u64,
    /// One for each node.
    gpus: Vec<NodeGpus>,
}

impl ClientHost {
    pub fn this(Request { plan, environment, .. }: &Request<'_>) -> Result<Self> {
        if plan.nodes() > MAX_NODES {
            let invalid = Invalid::new(format!("one Docker daemon takes at most {MAX_NODES} nodes"));
            return Err(invalid.help("use fewer, or a cluster's backend").at("nodes").into());
        }
        let uid = Uid::effective().as_raw();
        let name =
            ["USER", "LOGNAME"].into_iter().find_map(|name| environment.non_empty(name)).map(String::from);
        Ok(Self {
            uid,
            gid: Gid::effective().as_raw(),
            groups: getgroups().unwrap_or_default().into_iter().map(Gid::as_raw).collect(),
            user_name: name
                .unwrap_or_else(|| if uid == 0 { "root".to_owned() } else { format!("user{uid}") }),
            memory: nix::sys::sysinfo::sysinfo().map_err(std::io::Error::from)?.ram_total(),
            gpus: gpus::of_this_machine(plan, environment)?,
        })
    }

    /// A rootless daemon maps a container's root to the user, and every other id to a stranger.
    pub fn rootless(self) -> Self {
        Self { uid: 0, gid: 0, groups: Vec::new(), ..self }
    }

    /// Root keeps the image's home, where packages may be installed. No other id could write there.
    pub fn home(&self, record: &Record) -> Option<PathBuf> {
        (self.uid != 0).then(|| record.container_home())
    }
}

#[derive(Debug)]
pub(super) struct Rendered {
    pub network: Option<NetworkCreateRequest>,
    /// With their names. Secrets are not in them.
    pub containers: Vec<(String, ContainerCreateBody)>,
    secrets: Vec<String>,
}

impl Rendered {
    pub fn new(request: &Request<'_>, machine: &ClientHost) -> Result<Self> {
        let plan = request.plan;
        let mut containers = Vec::new();
        for (role, nodes) in plan.node_ranges() {
            check_image(role.image.as_deref().unwrap_or_default())
                .map_err(|invalid| plan.blame(role, invalid.at("image")))?;
            containers.extend(nodes.map(|node| {
                (format!("{}-{}", name(request), node_name(node)), container(request, machine, role, node))
            }));
        }
        let network = DockerOptions::of(&plan.options).network.is_none().then(|| NetworkCreateRequest {
            name: name(request),
            labels: Some(labels(request)),
            ..Default::default()
        });
        Ok(Self { network, containers, secrets: plan.secrets.clone() })
    }

    pub fn shown(&self) -> Result<String> {
        let mut shown =
            "# For a rootless daemon, User becomes 0:0 and the image's HOME is kept.\n".to_owned();
        if !self.secrets.is_empty() {
            shown += &format!("# Env also gets these secrets: {}\n", self.secrets.join(", "));
        }
        if let Some(network) = &self.network {
            shown += &format!("POST /networks/create\n{}\n", sorted_json(network)?);
        }
        for (name, body) in &self.containers {
            shown += &format!(
                "POST /containers/create?name={name}\n{}\nPOST /containers/{name}/start\n",
                sorted_json(body)?
            );
        }
        Ok(shown)
    }
}

fn sorted_json(body: &impl Serialize) -> std::io::Result<String> {
    let mut value = serde_json::to_value(body)?;
    value.sort_all_objects();
    Ok(format!("{value:#}"))
}

/// The name becomes part of a URL. The daemon checks the rest of its grammar.
fn check_image(image: &str) -> Result<(), Invalid> {
    let is_part = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '[')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-:@[]".contains(c))
    };
    if image.split('/').all(is_part) {
        return Ok(());
    }
    Err(Invalid::new(format!("`{image}` is not the name of a Docker image"))
        .help("write it like example.org/team/train:1"))
}

/// What the launch's network is called, and its containers' names start with.
pub(super) fn name(request: &Request<'_>) -> String {
    format!("runyard-{}-{}", request.plan.run_id, request.launch.number)
}

pub(super) fn node_name(node: u32) -> String {
    format!("node{node}")
}

fn labels(request: &Request<'_>) -> HashMap<String, String> {
    [
        (label::RUN, request.plan.run_id.clone()),
        (label::TAG, request.launch.tag.clone()),
        (label::RECORD, text(request.record.dir())),
        (label::SUBMITTER, label::this_submitter()),
    ]
    .map(|(key, value)| (key.to_owned(), value))
    .into()
}

fn container(request: &Request<'_>, machine: &ClientHost, role: &RolePlan, node: u32) -> ContainerCreateBody {
    let (options, gpus) = (DockerOptions::of(&request.plan.options), &machine.gpus[node as usize]);
    let mut command = request.agent_command();
    command.extend([
        format!("--node={node}"),
        format!("--name={}", node_name(node)),
        format!("--env={}", gpus.visible()),
        // Docker 20.10 can deadlock for good when two containers leave one network at the same moment.
        format!("--linger={}ms", node % 8 * 250),
    ]);
    let entrypoint = (!options.entrypoint).then(|| vec![command.remove(0)]);

    // Without USER, PyTorch looks the id up in the image's passwd file, and crashes.
    let mut env = vec![format!("USER={}", machine.user_name)];
    env.extend(machine.home(request.record).map(|home| format!("HOME={}", text(&home))));
    // CUDA images ask for every GPU, and get them where NVIDIA's runtime is the default.
    env.extend(gpus.devices.is_empty().then(|| "NVIDIA_VISIBLE_DEVICES=void".to_owned()));

    let mut labels = labels(request);
    labels.insert(label::NODE.to_owned(), node_name(node));
    let existing = options.network.as_deref();
    let alias = EndpointSettings { aliases: Some(vec![node_name(node)]), ..Default::default() };
    ContainerCreateBody {
        image: role.image.clone(),
        entrypoint,
        cmd: Some(command),
        env: Some(env),
        user: Some(format!("{}:{}", machine.uid, machine.gid)),
        // On the host's network, only the host's name resolves.
        hostname: (existing != Some("host")).then(|| node_name(node)),
        labels: Some(labels),
        networking_config: existing
            .is_none()
            .then(|| NetworkingConfig { endpoints_config: Some([(name(request), alias)].into()) }),
        host_config: Some(HostConfig {
            network_mode: Some(existing.map_or_else(|| name(request), str::to_owned)),
            mounts: Some(mounts(request)),
            group_add: Some(machine.groups.iter().map(u32::to_string).collect()),
            // A daemon that remaps ids would give the output to a stranger.
            userns_mode: Some("host".to_owned()),
            // Not every driver lets an agent's last words be read back.
            log_config: Some(HostConfigLogConfig { typ: Some("json-file".to_owned()), config: None }),
            ..resources(&options, role, gpus, machine.memory)
        }),
        ..Default::default()
    }
}

fn resources(options: &DockerOptions, role: &RolePlan, gpus: &NodeGpus, machine_memory: u64) -> HostConfig {
    let signed = |bytes: u64| i64::try_from(bytes).unwrap_or(i64::MAX);
    let memory = role.resources.memory.map(|memory| signed(memory.0));
    let shared_memory = options.shm_size.map(|size| signed(size.0));
    let has_gpus = !gpus.devices.is_empty();
    let mut devices = Vec::from_iter(options.devices.iter().map(String::as_str));
    if has_gpus && gpus.amd {
        devices.extend(["/dev/kfd", "/dev/dri"]);
    }
    let device = |path: &str| DeviceMapping {
        path_on_host: Some(path.to_owned()),
        path_in_container: Some(path.to_owned()),
        cgroup_permissions: Some("rwm".to_owned()),
    };
    let nvidia = DeviceRequest {
        device_ids: Some(gpus.devices.clone()),
        capabilities: Some(vec![vec!["gpu".to_owned()]]),
        ..Default::default()
    };
    HostConfig {
        nano_cpus: role.resources.cpus.map(|cpus| i64::from(cpus.thousandths()) * 1_000_000),
        memory,
        // This counts memory and swap together, so there is no swap.
        memory_swap: memory,
        // Docker's own 64 MiB is too little for a data loader. Only what is used takes memory.
        shm_size: Some(shared_memory.or(memory).unwrap_or(signed(machine_memory / 2))),
        devices: (!devices.is_empty()).then(|| devices.into_iter().map(device).collect()),
        device_requests: (has_gpus && !gpus.amd).then(|| vec![nvidia]),
        ..Default::default()
    }
}

/// Unlike `Binds`, these take any path, and the daemon refuses a source that it cannot see.
fn mounts(request: &Request<'_>) -> Vec<Mount> {
    let bind = |source: &str, target: &str, read_only: bool| Mount {
        typ: Some(MountType::BIND),
        source: Some(source.to_owned()),
        target: Some(target.to_owned()),
        read_only: read_only.then_some(true),
        ..Default::default()
    };
    let theirs = &request.plan.mounts;
    request
        .shared_folders()
        .iter()
        .filter(|folder| theirs.iter().all(|mount| Path::new(&mount.target) != Path::new(folder)))
        .map(|folder| bind(folder, folder, false))
        .chain(
            runyard_backend::staging::linked_sources(request.plan)
                .iter()
                .map(|source| bind(source, source, true)),
        )
        .chain(theirs.iter().map(|mount| bind(&mount.source, &mount.target, mount.read_only)))
        .collect()
}

#[cfg(test)]
mod tests {
    use runyard_core::Plan;
    use runyard_core::plan::Placement;
    use runyard_core::yaml::Source;
    use runyard_host::gpus::Gpus;
    use runyard_record::Launch;
    use serde_json::{Value, json};

    use super::*;
    use runyard_backend::Quiet;
    use runyard_backend::staging::Binary;

    struct Case {
        job: &'static str,
        options: Value,
        work_dir: &'static str,
        gpus: u32,
        amd: bool,
        rootless: bool,
    }

    fn case(job: &'static str) -> Case {
        Case { job, options: json!({}), work_dir: "/runs/id/code", gpus: 0, amd: false, rootless: false }
    }

    impl Case {
        fn rendered(self) -> Result<Rendered> {
            let placement = Placement::new(Path::new(self.work_dir), Path::new("/output/id"))?;
            let mut plan = Plan::new(&Source::new("job", self.job).parse()?, "id", placement)?;
            let given = serde_json::from_value(self.options).unwrap();
            plan.options = runyard_backend::options::resolve("docker", &DockerOptions::specs(), &given)?;
            let found = Gpus { variable: "V", devices: (0..self.gpus).map(|gpu| gpu.to_string()).collect() };
            let gpus = gpus::grants(&plan, self.amd, |_| found.clone())?;
            let machine = ClientHost {
                uid: 7,
                gid: 8,
                groups: vec![9],
                user_name: "ada".into(),
                memory: 8 << 30,
                gpus,
            };
            let (record, launch) = (Record::at("/runs/id"), Launch::new(0, "host".into()));
            let binary = Binary::in_place("runyard".into());
            let environment = Default::default();
            let request = Request::new(&plan, &record, &launch, &binary, &environment, &Quiet);
            Rendered::new(&request, &if self.rootless { machine.rootless() } else { machine })
        }

        /// One field of every container.
        fn field(self, pointer: &str) -> Value {
            let field = |(_, body): &(String, _)| json!(body).pointer(pointer).cloned().unwrap_or_default();
            self.rendered().unwrap().containers.iter().map(field).collect()
        }
    }

    const PLAIN: &str = "{command: x, image: i}";

    #[test]
    fn each_role_gets_its_image_and_limits() {
        let job = "roles: {a: {command: x, image: i, resources: {cpus: 0.5, memory: 1G}}, b: {command: x, image: j}}";
        assert_eq!(case(job).field("/Image"), json!(["i", "j"]));
        assert_eq!(case(job).field("/HostConfig/NanoCpus"), json!([500_000_000, null]));
        assert_eq!(case(job).field("/HostConfig/MemorySwap"), json!([1 << 30, null]));
        assert_eq!(case(job).field("/HostConfig/ShmSize"), json!([1 << 30, 4_u64 << 30]));
    }

    #[test]
    fn nodes_get_disjoint_gpus_which_they_number_from_zero() {
        let two = || Case { gpus: 4, ..case("{command: x, image: i, nodes: 2, procs: gpu}") };
        assert_eq!(two().field("/HostConfig/DeviceRequests/0/DeviceIDs"), json!([["0", "1"], ["2", "3"]]));
        assert_eq!(two().field("/Cmd/10"), json!(["--env=V=0,1", "--env=V=0,1"]));
        assert_eq!(Case { amd: true, ..two() }.field("/Cmd/10"), json!(["--env=V=0,1", "--env=V=2,3"]));
        assert_eq!(Case { amd: true, ..two() }.field("/HostConfig/Devices/0/PathOnHost")[1], "/dev/kfd");
    }

    #[test]
    fn gpus_that_this_machine_does_not_show_are_left_to_the_daemon() {
        let job =
            "roles: {a: {command: x, image: i, nodes: 2, resources: {gpus: 1}}, b: {command: x, image: i}}";
        assert_eq!(case(job).field("/HostConfig/DeviceRequests/0/DeviceIDs"), json!([["0"], ["1"], null]));
        assert_eq!(case(PLAIN).field("/HostConfig/DeviceRequests"), json!([null]));
    }

    #[test]
    fn containers_run_as_the_user() {
        assert_eq!(case(PLAIN).field("/User"), json!(["7:8"]));
        assert_eq!(case(PLAIN).field("/Env/1"), json!(["HOME=/runs/id/home"]));
        assert_eq!(Case { rootless: true, ..case(PLAIN) }.field("/User"), json!(["0:0"]));
        assert_eq!(Case { rootless: true, ..case(PLAIN) }.field("/HostConfig/GroupAdd"), json!([[]]));
    }

    #[test]
    fn the_working_folder_is_mounted_once_and_only_in_place() {
        let last = |case: Case| case.field("/HostConfig/Mounts")[0].as_array().unwrap()[2..].to_vec();
        assert!(last(case(PLAIN)).is_empty());
        assert_eq!(
            last(Case { work_dir: "/a:b", ..case(PLAIN) }),
            [json!({"Type": "bind", "Source": "/a:b", "Target": "/a:b"})]
        );
        assert_eq!(
            last(Case { work_dir: "/a", ..case("{command: x, image: i, mounts: ['/a:/a/:ro']}") }),
            [json!({"Type": "bind", "Source": "/a", "Target": "/a/", "ReadOnly": true})]
        );
    }

    #[test]
    fn an_existing_network_replaces_the_runs_own() {
        let on_host = || Case { options: json!({"network": "host"}), ..case(PLAIN) };
        assert!(on_host().rendered().unwrap().network.is_none());
        assert_eq!(on_host().field("/Hostname"), json!([null]));
        assert_eq!(case(PLAIN).field("/HostConfig/NetworkMode"), json!(["runyard-id-0"]));
    }

    #[test]
    fn only_an_images_name_reaches_a_url() {
        for image in ["a b", "a?b", "../containers/x", "/x.sif", "docker://x", ""] {
            assert!(check_image(image).is_err(), "{image}");
        }
        assert!(check_image("[::1]:5000/team/a_b-c.d:1@sha256:00").is_ok());
    }
}
