//! Leaves no link into the project for processes that will not descend from the agent, such as those of `srun`.

use std::collections::VecDeque;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use runyard_core::links;

use super::calls::{HeldSyscall, PathIntent};
use super::detach::Detacher;

/// What these start has the working folder.
const SLURM: [&str; 3] = ["srun", "sbatch", "salloc"];
/// What these start has the working folder if an argument names it, or if it is the daemon of an MPI.
const OTHERS: [&str; 7] = ["ssh", "rsh", "pdsh", "docker", "podman", "systemd-run", "tmux"];
const MPI_DAEMONS: [&str; 3] = ["orted", "prted", "hydra_pmi_proxy"];
/// How much is copied, and how many links are replaced. The rest become unreadable.
const COPIED_BYTES: u64 = 1 << 30;
const REPLACED_LINKS: usize = 50_000;

impl Detacher {
    pub(super) fn before_start_of(&self, program: &Path, held: &HeldSyscall<'_>) -> io::Result<()> {
        let is_one_of = |names: &[&str]| names.iter().any(|name| program.ends_with(name));
        let signs = [&self.top, &self.links.snapshot].map(|top| top.to_string_lossy());
        let leads_here = |argument: PathBuf| {
            signs
                .iter()
                .map(|sign| &**sign)
                .chain(MPI_DAEMONS)
                .any(|sign| argument.to_string_lossy().contains(sign))
        };
        // A search of PATH tries each folder.
        if (is_one_of(&SLURM) || (is_one_of(&OTHERS) && held.program_arguments().any(leads_here)))
            && program.is_file()
        {
            self.seal(program)?;
        }
        Ok(())
    }

    fn seal(&self, launcher: &Path) -> io::Result<()> {
        let Ok(mut is_sealed) = self.is_sealed.lock() else { return Ok(()) };
        if *is_sealed {
            return Ok(());
        }
        let (mut folders, mut bytes, mut count, mut broken) = (VecDeque::from([self.top.clone()]), 0, 0, 0);
        let exposed = |path: &Path| {
            links::source_of(path).filter(|source| {
                source.starts_with(&self.links.project) && !self.links.is_never_copied(source)
            })
        };
        while let Some(folder) = folders.pop_front() {
            for path in Vec::from_iter(fs::read_dir(folder)?.flatten().map(|entry| entry.path())) {
                if let Some(source) = exposed(&path).filter(|_| count < REPLACED_LINKS) {
                    count += 1;
                    match source.metadata().ok().filter(fs::Metadata::is_file) {
                        Some(file) if bytes + file.len() > COPIED_BYTES => {}
                        Some(file) => {
                            bytes += file.len();
                            self.detach(&path, &source, PathIntent::Update)?;
                        }
                        None => self.open_up(&path)?,
                    }
                }
                if exposed(&path).is_some() {
                    broken += 1;
                    super::break_link(&path)?;
                } else if path.symlink_metadata().is_ok_and(|entry| entry.is_dir()) {
                    folders.push_back(path);
                }
            }
        }
        if broken > 0 {
            tracing::warn!(
                "the agent on {} cannot keep {}'s writes out of the project, so {broken} of its large ignored files cannot be read; \
                 use --in-place, or keep them outside the project",
                runyard_host::host_name(),
                launcher.file_name().unwrap_or_default().display()
            );
        }
        *is_sealed = true;
        Ok(())
    }
}
