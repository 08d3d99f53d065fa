//! A sweep's folder, and the links that say which run each point has.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use runyard_core::Invalid;
use runyard_core::job::Point;
use runyard_core::log_failure;
use serde::{Deserialize, Serialize};

use crate::access::{self};
use crate::files::confirm_absence;
use crate::{Home, Record, open_log, read_json, replace_json, with_help, with_path};

/// `sweep.json`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SweepHeader {
    pub name: String,
    pub backend: String,
    pub built_in: bool,
    pub max_parallel: Option<u32>,
    /// When it was last started or resumed.
    pub submitted: Timestamp,
    /// The version of the code that `--new-code` last chose.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub code: Option<String>,
    /// Each with its key, which it has in every sweep that includes it.
    pub points: Vec<(String, Point)>,
}

#[derive(Debug, Clone)]
pub struct SweepRecord {
    home: Home,
    id: String,
    dir: PathBuf,
}

impl Home {
    pub fn sweep(&self, id: &str) -> SweepRecord {
        SweepRecord { home: self.clone(), id: id.to_owned(), dir: self.root().join("sweeps").join(id) }
    }

    /// Every sweep that can be found from here, in no order.
    pub fn sweeps(&self) -> Vec<SweepRecord> {
        let own = |home: Self| {
            let entries = fs::read_dir(home.root().join("sweeps")).into_iter().flatten().flatten();
            entries.filter_map(move |entry| Some(home.sweep(entry.file_name().to_str()?)))
        };
        [self.clone()].into_iter().chain(self.others()).flat_map(own).filter(SweepRecord::exists).collect()
    }
}

impl SweepRecord {
    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn home(&self) -> &Home {
        &self.home
    }

    fn header_path(&self) -> PathBuf {
        self.dir.join("sweep.json")
    }

    pub fn exists(&self) -> bool {
        confirm_absence(&self.header_path(), fs::metadata).is_ok()
    }

    /// Its points' records say who has submitted it.
    fn other_owner(&self) -> Option<u32> {
        let submitter = |(key, _): &(String, Point)| self.runs_of(key).ok()?.1?.header().ok()?.user;
        access::other_owner(&self.dir, || self.header().ok()?.points.iter().find_map(submitter))
    }

    /// Whether this user has submitted it.
    pub fn is_own(&self) -> bool {
        self.other_owner().is_none()
    }

    /// Call it before anything that would change the sweep.
    pub fn ensure_own(&self) -> Result<(), Invalid> {
        access::refuse_other(&self.id, self.other_owner())
    }

    pub fn header(&self) -> io::Result<SweepHeader> {
        read_json(&self.header_path())
            .map_err(|error| with_help(error, "repeat the `runyard sweep` command, which writes it again"))
    }

    pub fn write_header(&self, header: &SweepHeader) -> io::Result<()> {
        self.home.create_folder("sweeps")?;
        access::create_new_dir(&self.dir)?;
        replace_json(&self.header_path(), header)
    }

    /// The file by whose lock submitters take turns. It outlasts the sweep's folder, since one may be waiting.
    pub fn turn(&self) -> io::Result<File> {
        self.home.create_folder("points")?;
        let path = self.points_dir().join(format!("{}.lock", self.id));
        open_log(&path).or_else(|error| File::open(&path).map_err(|_| error))
    }

    /// Removes what a submitter that was killed has left, such as a copy of the code. For the holder of the turn.
    pub fn remove_drafts(&self) {
        for entry in fs::read_dir(&self.dir).into_iter().flatten().flatten() {
            if entry.file_name().as_encoded_bytes().starts_with(b".tmp")
                && fs::remove_file(entry.path()).is_err()
            {
                log_failure!(crate::remove_tree(&entry.path()), "cannot remove a draft");
            }
        }
    }

    fn points_dir(&self) -> PathBuf {
        self.home.root().join("points")
    }

    fn link(&self, key: &str, number: u32) -> PathBuf {
        self.points_dir().join(format!("{key}.{number}"))
    }

    /// How many runs a point has had, and the last, whose record may since have been removed.
    pub fn runs_of(&self, key: &str) -> io::Result<(u32, Option<Record>)> {
        let (mut count, mut last) = (0, None);
        loop {
            let link = self.link(key, count);
            // A later link that goes unseen is found when its number is claimed.
            match if count == 0 { confirm_absence(&link, fs::read_link) } else { fs::read_link(&link) } {
                Ok(target) => last = target.file_name().map(|id| self.home.record(&id.to_string_lossy())),
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok((count, last)),
                Err(error) => return Err(with_path(&link)(error)),
            }
            count += 1;
        }
    }

    /// Makes `record` the point's run of that number. Of clients that race, this succeeds for one, on NFS too.
    pub fn claim(&self, key: &str, number: u32, record: &Record) -> io::Result<bool> {
        let (link, target) = (self.link(key, number), Path::new("../runs").join(record.id()));
        match std::os::unix::fs::symlink(&target, &link) {
            // NFS may repeat a request whose reply was lost.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(fs::read_link(&link)? == target),
            made => made.map(|()| true).map_err(with_path(&link)),
        }
    }

    /// Takes back a claim whose record still exists. The link stays if an earlier run would take its place.
    pub fn release(&self, key: &str, number: u32) {
        if number.checked_sub(1).is_none_or(|earlier| !self.link(key, earlier).exists()) {
            log_failure!(fs_err::remove_file(self.link(key, number)), "cannot give up a point's claim");
        }
    }
}
