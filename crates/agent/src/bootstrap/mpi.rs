//! Open MPI with no sshd: mpirun asks the server for its daemons, and the server asks each node's daemon launcher.
//!
//! For [`Bootstrap::Mpi`], the server runs mpirun itself, on shims. A rank finds its daemon by variables alone, so each
//! shim hands its own to a worker, which is then that rank.

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use indexmap::IndexMap;
use runyard_core::job::Env;
use runyard_core::runtime::Bootstrap;
use runyard_host::{binary, scratch};
use tokio::net::UnixListener;
use tokio::process::Command;
use tokio::sync::Mutex;
use tokio::time::sleep;

use super::context::{BootstrapContext, FOLDER_VARIABLE};
use super::daemon_launcher;
use super::gathering::Gathering;
use super::link::{Arrival, BootstrapLink, DaemonCommand, MpiHost};

pub(super) const SOCKET: &str = "daemons";
/// A shim ends this long after its worker. If that one failed, the agents have stopped the others by then. If it
/// only left out MPI_Finalize, mpirun now says so and ends them, where they would have waited for ever.
const LINGER: Duration = Duration::from_secs(2);

/// Each host's name in the hostfile, and its workers' places in the gathering. The first is the server's own.
type Hosts = IndexMap<MpiHost, (String, Vec<usize>)>;

pub(super) async fn host(context: &BootstrapContext, gathering: &mut Gathering) -> io::Result<()> {
    let mut hosts = Hosts::new();
    for (place, (worker, _)) in gathering.workers.iter().enumerate() {
        // Never a real name or address, which mpirun might take for its own host's.
        let name =
            if hosts.is_empty() { "localhost".to_owned() } else { format!("runyard-node{}", hosts.len()) };
        hosts.entry(worker.mpi_host.clone()).or_insert((name, Vec::new())).1.push(place);
    }
    let runs_ranks = context.spec.kind == Bootstrap::Mpi;
    let slots = |place: &usize| if runs_ranks { 1 } else { gathering.workers[*place].0.procs };
    let line = |(name, places): &(String, Vec<_>)| {
        format!("{name} slots={}\n", places.iter().map(slots).sum::<u32>())
    };
    std::fs::write(context.file("hostfile"), String::from_iter(hosts.values().map(line)))?;

    let launcher = |(mpi_host, (name, _)): (_, &(String, _))| {
        Some((name.clone(), gathering.launchers.remove(mpi_host)?))
    };
    let launchers = hosts.iter().filter_map(launcher).map(|(name, link)| (name, Mutex::new(link))).collect();
    // An earlier attempt may have had the same port.
    let _ = std::fs::remove_file(context.file(SOCKET));
    tokio::spawn(relay_launches(
        context.clone(),
        UnixListener::bind(context.file(SOCKET))?,
        Arc::new(launchers),
    ));

    let settings = settings(context)?;
    if runs_ranks {
        return run_ranks(context, gathering, &hosts, settings).await;
    }
    gathering.release(|_| settings.clone()).await;
    std::future::pending().await
}

/// What makes mpirun use the server. Open MPI 5 reads the `PRTE_` names, and earlier ones the `OMPI_` names.
fn settings(context: &BootstrapContext) -> io::Result<Env> {
    let hostfile = context.file("hostfile").to_string_lossy().into_owned();
    // Open MPI 4's daemons insist that the first word exists on their own nodes too.
    let agent = format!("env {}/runyard meet ssh", binary::offer(&context.folder)?.display());
    let own = [
        ("RUNYARD_HOSTFILE", &*hostfile),
        ("OMPI_MCA_orte_default_hostfile", &hostfile),
        ("PRTE_MCA_prte_default_hostfile", &hostfile),
        // Under Slurm, mpirun would count the agents as its slots and start steps of its own.
        ("OMPI_MCA_ras", "^slurm"),
        ("PRTE_MCA_ras", "^slurm"),
        ("OMPI_MCA_plm", "rsh"),
        ("PRTE_MCA_plm", "ssh"),
        ("OMPI_MCA_plm_rsh_agent", &agent),
        ("PRTE_MCA_plm_ssh_agent", &agent),
        // No name server knows the hostfile's names, and one may take half a minute to say so.
        ("OMPI_MCA_if_base_do_not_resolve", "1"),
        // Only the first node can reach the server's socket.
        ("OMPI_MCA_plm_rsh_no_tree_spawn", "1"),
        ("PRTE_MCA_plm_ssh_no_tree_spawn", "1"),
        // Or it would write its lines for the user's login shell, which may be csh.
        ("OMPI_MCA_plm_rsh_assume_same_shell", "0"),
        ("PRTE_MCA_plm_ssh_assume_same_shell", "0"),
        // A daemon that detached would hide its failure.
        ("OMPI_MCA_orte_leave_session_attached", "1"),
        ("PRTE_MCA_prte_leave_session_attached", "1"),
    ];
    let defaults = [
        // Containers often have no other user.
        ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
        ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
        // mpirun warns of a user with neither this nor a passwd entry.
        ("SHELL", "/bin/sh"),
        // Nodes that share a machine would each bind their ranks to its first cores.
        ("OMPI_MCA_hwloc_base_binding_policy", "none"),
        ("PRTE_MCA_hwloc_default_binding_policy", "none"),
    ];
    let unset = defaults.into_iter().filter(|(name, _)| std::env::var_os(name).is_none());
    Ok(own.into_iter().chain(unset).map(|(name, value)| (name.to_owned(), value.to_owned())).collect())
}

/// A rank that is killed leaves its segment of shared memory, so that goes where the agent will remove it.
pub(super) fn segment_settings(context: &BootstrapContext) -> Vec<(&'static str, PathBuf)> {
    let names = ["OMPI_MCA_btl_sm_backing_directory", "OMPI_MCA_btl_vader_backing_directory"];
    let is_unset = names.iter().all(|name| std::env::var_os(name).is_none());
    let folder = is_unset.then(|| scratch::in_memory(&context.folder)).flatten();
    folder.iter().flat_map(|folder| names.map(|name| (name, folder.clone()))).collect()
}

/// Passes each request of `runyard meet ssh` to a daemon launcher, and its daemon's exit status back.
async fn relay_launches(
    context: BootstrapContext,
    listener: UnixListener,
    launchers: Arc<HashMap<String, Mutex<BootstrapLink>>>,
) {
    while let Ok((stream, _)) = listener.accept().await {
        let (secret, launchers) = (context.secret.clone(), launchers.clone());
        tokio::spawn(async move {
            let mut asker = BootstrapLink::accept(stream, &secret).await?;
            let launch: DaemonCommand = asker.receive().await.ok()?;
            tracing::debug!(host = launch.host, "mpirun asks for a daemon");
            let relay = async || {
                let unknown = || io::Error::other(format!("`{}` is not in RUNYARD_HOSTFILE", launch.host));
                // A node has one daemon at a time, so a second mpirun waits for the first.
                let mut launcher = launchers.get(&launch.host).ok_or_else(unknown)?.lock().await;
                launcher.send(&launch).await?;
                launcher.receive::<u8>().await
            };
            asker.send(&relay().await.map_err(|error| error.to_string())).await.ok()
        });
    }
}

async fn run_ranks(
    context: &BootstrapContext,
    gathering: &mut Gathering,
    hosts: &Hosts,
    settings: Env,
) -> io::Result<()> {
    let shim = format!(r#"exec "${FOLDER_VARIABLE}/bin/runyard" meet rank"#);
    let mut mpirun = Command::new("mpirun");
    mpirun.args(["-n", &gathering.workers.len().to_string(), "--map-by", "slot", "/bin/sh", "-c", &shim]);
    // Or it waits a second between the signals with which it ends the shims.
    mpirun.envs(["OMPI", "PRTE"].map(|prefix| (format!("{prefix}_MCA_odls_base_sigkill_timeout"), "0")));
    let ended = daemon_launcher::run(mpirun.envs(settings), context);
    tokio::pin!(ended);

    // mpirun fills one host after the other.
    let places: Vec<usize> = hosts.values().flat_map(|(_, places)| places.iter().copied()).collect();
    let mut shims: Vec<Option<(Env, BootstrapLink)>> = places.iter().map(|_| None).collect();
    for _ in &places {
        tokio::select! {
            Some((Arrival::Rank { rank, env }, link)) = gathering.arrivals.recv() => {
                let place = places.get(rank as usize).ok_or_else(|| io::Error::other("mpirun started too many ranks"))?;
                shims[*place] = Some((env, link));
            }
            status = &mut ended => return Err(io::Error::other(match status {
                Ok(status) => format!("mpirun ended with status {status} before the ranks began; see the first worker's stderr"),
                Err(error) => format!("cannot run mpirun: {error}; the runtime `mpi` needs Open MPI on each node's PATH"),
            })),
        }
    }
    let (variables, shims): (Vec<Env>, Vec<BootstrapLink>) = shims.into_iter().flatten().unzip();
    gathering.release(|rank| variables.get(rank as usize).cloned().unwrap_or_default()).await;
    for ((_, mut worker), shim) in gathering.workers.drain(..).zip(shims) {
        tokio::spawn(async move {
            worker.closed().await;
            sleep(LINGER).await;
            drop(shim);
        });
    }
    ended.await.map(drop)
}
