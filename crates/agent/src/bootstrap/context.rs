//! What the agent gives each process of the bootstrap, and how such a process ends.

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

/// Names the node's scratch folder, which has the secret.
pub(super) const FOLDER_VARIABLE: &str = "RUNYARD_BOOTSTRAP_DIR";
const SECRET_FILE: &str = "secret";

/// What each process of the bootstrap starts with.
#[derive(Clone)]
pub(super) struct BootstrapContext {
    pub spec: BootstrapSpec,
    pub folder: PathBuf,
    pub secret: Secret,
}

impl BootstrapContext {
    pub fn from_env() -> io::Result<Self> {
        let variable =
            |name| std::env::var(name).map_err(|_| io::Error::other("only an agent can start this command"));
        let folder = PathBuf::from(variable(FOLDER_VARIABLE)?);
        let secret = Secret::new(&std::fs::read_to_string(folder.join(SECRET_FILE))?)?;
        let spec: BootstrapSpec = serde_json::from_str(&variable(BOOTSTRAP_SPEC_VARIABLE)?)?;
        super::log::connect(&folder, spec.rank);
        Ok(Self { spec, folder, secret })
    }

    /// A file of this attempt's bootstrap.
    pub fn file(&self, name: &str) -> PathBuf {
        self.folder.join(format!("{name}.{}", self.spec.server.port()))
    }
}

/// The program that takes part in the bootstrap, and then becomes `program`.
pub(crate) fn wrap_program(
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
    super::log::listen(scratch);
    env.insert(FOLDER_VARIABLE.to_owned(), scratch.to_string_lossy().into_owned());
    let mut arguments = binary::command()?;
    arguments.extend(["meet", "worker", "--"].map(OsString::from));
    arguments.extend([program.path.into()].into_iter().chain(program.arguments));
    Ok(Program { path: arguments[0].clone().into(), arguments })
}

pub(super) fn block_on<T>(work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}

/// The agent takes a worker's last line for the cause of its failure.
pub(super) fn report(ended: io::Result<u8>) -> u8 {
    ended.unwrap_or_else(|error| {
        let _ = writeln!(io::stderr(), "runyard: {error}");
        1
    })
}
