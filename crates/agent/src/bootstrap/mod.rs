//! Some frameworks need more than variables: every worker's port, a tracker, or mpirun's daemons.
//!
//! Such a worker starts as `runyard meet`. The first leaves a hub in the background, on the master port. Each learns
//! its variables there, and then becomes the user's program. So it keeps its own logs, stacks, signals and exit status,
//! and the gang's state machine knows nothing of any framework.

mod client;
mod daemon_launcher;
mod link;
mod mpi;
mod server;
mod shims;
mod tracker;

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use runyard_core::job::Env;
use runyard_core::secret::Secret;
use runyard_host::binary;
use runyard_host::program::Program;
use runyard_proto::bootstrap::{BOOTSTRAP_SPEC_VARIABLE, BootstrapSpec};

pub use self::client::attend;
pub use self::shims::{launch_daemon, stand_in_for_rank};

/// Names the node's scratch folder, which has the secret.
const FOLDER_VARIABLE: &str = "RUNYARD_MEETING_DIR";
const SECRET_FILE: &str = "secret";

/// What each process of a meeting starts with.
#[derive(Clone)]
struct Context {
    bootstrap_spec: BootstrapSpec,
    folder: PathBuf,
    secret: Secret,
}

impl Context {
    fn from_env() -> io::Result<Self> {
        let variable =
            |name| std::env::var(name).map_err(|_| io::Error::other("only an agent can start this command"));
        let folder = PathBuf::from(variable(FOLDER_VARIABLE)?);
        let secret = Secret::new(&std::fs::read_to_string(folder.join(SECRET_FILE))?)?;
        Ok(Self {
            bootstrap_spec: serde_json::from_str(&variable(BOOTSTRAP_SPEC_VARIABLE)?)?,
            folder,
            secret,
        })
    }

    /// A file of this attempt's meeting.
    fn file(&self, name: &str) -> PathBuf {
        self.folder.join(format!("{name}.{}", self.bootstrap_spec.hub.port()))
    }
}

/// The program that attends the meeting, and then becomes `program`.
pub(crate) fn before(
    program: Program,
    scratch: Option<&Path>,
    secret: &Secret,
    env: &mut Env,
) -> io::Result<Program> {
    let scratch = scratch.ok_or_else(|| io::Error::other("this node has no writable /tmp; set TMPDIR"))?;
    // In a file, because programs print their variables.
    match File::options().write(true).create_new(true).mode(0o600).open(scratch.join(SECRET_FILE)) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
        file => file?.write_all(secret.expose().as_bytes())?,
    }
    env.insert(FOLDER_VARIABLE.to_owned(), scratch.to_string_lossy().into_owned());
    let mut arguments = binary::command()?;
    arguments.extend(["meet", "worker", "--"].map(OsString::from));
    arguments.extend([program.path.into()].into_iter().chain(program.arguments));
    Ok(Program { path: arguments[0].clone().into(), arguments })
}

fn block_on<T>(work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}

/// The agent takes a worker's last line for the cause of its failure.
fn report(ended: io::Result<u8>) -> u8 {
    ended.unwrap_or_else(|error| {
        let _ = writeln!(io::stderr(), "runyard: {error}");
        1
    })
}
