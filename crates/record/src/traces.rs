//! Reads the whole of what agents noted beside events: when workers printed, and what they used.

use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use runyard_core::streams::Origin;
use runyard_core::usage::Usage;

use crate::Record;
use crate::files::parse_names;
use crate::journal::{INDEX_SUFFIX, Mark, USAGE_SUFFIX};

impl Record {
    /// The launch that a file of [`Self::journals`] belongs to.
    pub fn launch_of(journal: &Path) -> Option<u32> {
        journal.file_name()?.to_str()?.strip_prefix("launch")?.split('.').next()?.parse().ok()
    }

    pub(super) fn journals_ending(&self, suffix: &str) -> io::Result<Vec<PathBuf>> {
        parse_names(&self.agents_dir(), |name| name.ends_with(suffix).then(|| self.agents_dir().join(name)))
    }

    /// Gives `each` every sample, agent by agent. A line that cannot be read costs only itself.
    pub fn usage(&self, mut each: impl FnMut(Usage)) -> io::Result<()> {
        for path in self.journals_ending(USAGE_SUFFIX)? {
            for line in BufReader::new(fs_err::File::open(&path)?).split(b'\n') {
                serde_json::from_slice(&line?).into_iter().for_each(&mut each);
            }
        }
        Ok(())
    }

    /// Gives `each` every time at which a worker printed, agent by agent, without reading what it printed.
    pub fn output_times(&self, mut each: impl FnMut(Origin, Timestamp)) -> io::Result<()> {
        for path in self.journals_ending(INDEX_SUFFIX)? {
            let mut file = BufReader::new(fs_err::File::open(&path)?);
            let mut bytes = [0; Mark::BYTES];
            loop {
                match file.read_exact(&mut bytes) {
                    Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => break,
                    read => read?,
                }
                let mark = Mark::decode(&bytes);
                if let (false, Ok(time)) = (mark.closed, Timestamp::from_microsecond(mark.micros)) {
                    each(mark.origin, time);
                }
            }
        }
        Ok(())
    }
}
