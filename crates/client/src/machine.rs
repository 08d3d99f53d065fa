//! Answers a team file's questions about this machine. No cloud's metadata service is ever asked.

use std::cell::OnceCell;
use std::process::Stdio;
use std::sync::mpsc;
use std::time::Duration;

use runyard_core::site::Machine;
use runyard_host::Environment;

/// A name server or a Slurm controller that is down must not hang every command.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct ThisMachine {
    pub environment: Environment,
    full_host_name: OnceCell<Option<String>>,
    slurm_cluster: OnceCell<Option<String>>,
    /// What did not answer in time, so that the detected cluster may be the wrong one.
    pub unanswered: OnceCell<&'static str>,
}

impl ThisMachine {
    pub fn new(environment: &Environment) -> Self {
        Self { environment: environment.clone(), ..Self::default() }
    }

    fn ask(&self, whom: &'static str, question: fn(&Environment) -> Option<String>) -> Option<String> {
        let ((sender, answer), environment) = (mpsc::channel(), self.environment.clone());
        std::thread::spawn(move || sender.send(question(&environment)));
        answer.recv_timeout(LOOKUP_TIMEOUT).inspect_err(|_| _ = self.unanswered.set(whom)).ok()?
    }
}

impl Machine for ThisMachine {
    fn variable(&self, name: &str) -> Option<String> {
        self.environment.var_os(name).map(|value| value.to_string_lossy().into_owned())
    }

    fn host_name(&self) -> String {
        runyard_host::host_name()
    }

    fn full_host_name(&self) -> String {
        let found = self.full_host_name.get_or_init(|| self.ask("the name server", |_| look_up_host_name()));
        found.clone().unwrap_or_else(runyard_host::host_name)
    }

    fn kernel_release(&self) -> String {
        let system = nix::sys::utsname::uname();
        system.map(|system| system.release().to_string_lossy().into_owned()).unwrap_or_default()
    }

    fn has_path(&self, path: &str) -> bool {
        self.environment.resolve(path).exists()
    }

    fn slurm_cluster(&self) -> Option<String> {
        let ask = || self.variable("SLURM_CLUSTER_NAME").or_else(|| self.ask("Slurm", look_up_slurm_cluster));
        self.slurm_cluster.get_or_init(ask).clone()
    }
}

/// The name that this host's address leads back to, if it has a domain.
fn look_up_host_name() -> Option<String> {
    let addresses = dns_lookup::lookup_host(&runyard_host::host_name()).ok()?;
    let mut names = addresses.take(4).flat_map(|address| dns_lookup::lookup_addr(&address));
    names.find(|name| name.contains('.') && !name.starts_with("localhost"))
}

/// The file spares the controller a query at every command. A cluster may also have no such file.
fn look_up_slurm_cluster(environment: &Environment) -> Option<String> {
    let name_in = |config: &str| {
        let settings = config.lines().filter_map(|line| line.split('#').next()?.split_once('='));
        let mut names = settings.filter(|(key, _)| key.trim().eq_ignore_ascii_case("ClusterName"));
        Some(names.next()?.1.split_whitespace().next()?.to_owned())
    };
    let file = environment.path("SLURM_CONF").unwrap_or_else(|| "/etc/slurm/slurm.conf".into());
    std::fs::read_to_string(file).ok().and_then(|config| name_in(&config)).or_else(|| {
        tracing::debug!(arguments = ?["show", "config"], "running scontrol");
        let shown =
            environment.command("scontrol").args(["show", "config"]).stdin(Stdio::null()).output().ok()?;
        name_in(&String::from_utf8_lossy(&shown.stdout))
    })
}
