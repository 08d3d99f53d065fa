//! Makes a launch's network and containers, or else nothing.

use std::collections::BTreeSet;

use bollard::errors::Error as ApiError;
use bollard::models::{ContainerCreateBody, NetworkCreateRequest};
use bollard::query_parameters::CreateContainerOptions;
use futures_util::future::join_all;
use runyard_backend::{Error, Request, Result, Submitted};
use runyard_host::Environment;

use super::daemon::{Daemon, DaemonAddress, is_rootless, words};
use super::podman::Podman;
use super::render::{self, ClientHost, Rendered};
use super::{images, release};

/// How many containers are made at once.
const BATCH: usize = 16;

pub(super) async fn submit(request: &Request<'_>) -> Result<Submitted> {
    let mut machine = ClientHost::this(request)?;
    let mut rendered = Rendered::new(request, &machine)?;
    let daemon = Daemon::connect(DaemonAddress::from_environment(request.environment)?).await?;
    if let Some(podman) = daemon.podman {
        podman.check(request.plan, &rendered)?;
    }
    let images: BTreeSet<&str> = request.plan.roles.iter().filter_map(|role| role.image.as_deref()).collect();
    for image in images {
        images::provide(&daemon, image, request).await?;
    }
    let launch = async {
        let (info, network) = tokio::join!(
            daemon.info(),
            create_network(&daemon, rendered.network.as_ref(), request.environment)
        );
        network?;
        let info = info?;
        if is_rootless(&info) {
            machine = machine.clone().rootless();
            rendered = Rendered::new(request, &machine)?;
        }
        if daemon.podman.is_some() {
            let settings = rendered.containers.iter_mut().filter_map(|(_, body)| body.host_config.as_mut());
            settings.for_each(|settings| Podman::adapt(settings, &info));
            if Podman::drops_limits(request.plan, &info) {
                request.reporter.warn("rootless Podman on cgroup v1 holds no node to --cpus or --memory");
            }
        }
        if let Some(home) = machine.home(request.record) {
            fs_err::create_dir_all(&home)?;
        }
        // Each request is seen through: one that was abandoned might make its container after the clearing up.
        for batch in rendered.containers.chunks(BATCH) {
            request.reporter.check_interrupted()?;
            let started =
                join_all(batch.iter().map(|(name, body)| start(&daemon, name, body.clone(), request)));
            started.await.into_iter().collect::<Result<()>>()?;
        }
        Ok(())
    };
    let (launched, ()): (Result<()>, ()) = tokio::join!(launch, release::sweep(&daemon, request.environment));
    if launched.is_err()
        && let Err(error) = daemon.remove(&request.launch.tag).await
    {
        request.reporter.warn(&format!("could not clear up after the submission: {error}"));
    }
    launched.map(|()| Submitted::new(render::name(request), &daemon.address))
}

async fn create_network(
    daemon: &Daemon,
    network: Option<&NetworkCreateRequest>,
    environment: &Environment,
) -> Result<()> {
    let Some(network) = network else { return Ok(()) };
    let lacks_addresses = |error: &ApiError| words(error).contains("address pool");
    let mut created = daemon.api.create_network(network.clone()).await;
    if created.as_ref().is_err_and(lacks_addresses) {
        release::sweep(daemon, environment).await;
        created = daemon.api.create_network(network.clone()).await;
    }
    created.map(drop).map_err(|error| Error::Backend {
        message: format!("Docker could not make the run's network: {}", words(&error)),
        help: lacks_addresses(&error).then(|| {
            "share one with `-o network=bridge`, or give the daemon more `default-address-pools`".to_owned()
        }),
    })
}

async fn start(
    daemon: &Daemon,
    name: &str,
    mut body: ContainerCreateBody,
    request: &Request<'_>,
) -> Result<()> {
    let secret = |name: &String| Some(format!("{name}={}", request.environment.var(name)?));
    body.env.get_or_insert_default().extend(request.plan.secrets.iter().filter_map(secret));
    let options = CreateContainerOptions { name: Some(name.to_owned()), ..Default::default() };
    let refusal = |error| refusal(&words(&error), &daemon.address, request);
    let created = daemon.api.create_container(Some(options), body).await.map_err(refusal)?;
    created.warnings.iter().for_each(|warning| request.reporter.warn(&format!("Docker says: {warning}")));
    daemon.api.start_container(&created.id, None).await.map_err(refusal)
}

fn refusal(words: &str, address: &DaemonAddress, request: &Request<'_>) -> Error {
    let is_about_mount = words.contains("bind source path does not exist") || words.contains("is not shared");
    let is_ours = request.shared_folders().iter().any(|folder| words.contains(folder))
        && !request.plan.mounts.iter().any(|mount| words.ends_with(&mount.source));
    // Podman makes the folders that it lacks, and then finds no agent in them.
    let agent = request.agent_command().swap_remove(0);
    let lacks_agent = words.contains(&agent) && words.to_lowercase().contains("no such file");
    let help = if (is_about_mount && is_ours) || lacks_agent {
        Some(format!(
            "the daemon at {} must see this folder at the same path: use a daemon on this machine, or keep \
             RUNYARD_HOME (and the working folder, with --in-place) where both see it",
            address.host
        ))
    } else if is_about_mount {
        Some("make that folder, or correct the mount".to_owned())
    } else if words.contains("could not select device driver") {
        Some("install the NVIDIA Container Toolkit, or run without GPUs with `--gpus 0`".to_owned())
    } else if words.contains("unresolvable CDI devices") {
        Some(
            "describe the GPUs with `nvidia-ctk cdi generate`, or run without them with `--gpus 0`"
                .to_owned(),
        )
    } else if words.contains("unable to start container process") && words.contains("exec: ") {
        Some("if that is the image's entry point, leave it out with `-o entrypoint=false`".to_owned())
    } else {
        None
    };
    Error::Backend { message: format!("Docker could not start a container: {words}"), help }
}
