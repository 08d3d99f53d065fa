//! Keeps a stage's list of items. The journal knows items by their places in it, so it must never change.

use std::path::{Path, PathBuf};
use std::{fs, io};

use runyard_core::plan::StagePlan;
use sha2::{Digest, Sha256};

use crate::{create_own_dir, replace};

#[derive(Debug)]
pub struct KeptList {
    dir: PathBuf,
    path: PathBuf,
}

impl KeptList {
    /// `dir` is the journal's folder.
    pub fn new(dir: &Path, stage: &StagePlan) -> Self {
        Self { dir: dir.to_owned(), path: runyard_core::items::kept_at(dir, stage) }
    }

    fn digest_path(&self) -> PathBuf {
        self.path.with_added_extension("sha256")
    }

    pub fn keep(&self, list: &[u8]) -> io::Result<()> {
        if !self.dir.exists() {
            create_own_dir(&self.dir)?;
        }
        replace(&self.path, list)?;
        replace(&self.digest_path(), digest(list).as_bytes())
    }

    /// The list that was kept, or else what `read` gives, which is then kept. A damaged list is replaced only by
    /// its equal.
    pub fn or_read(&self, read: impl FnOnce() -> Result<Vec<u8>, String>) -> Result<Vec<u8>, String> {
        // An older record has no digest, and one that is itself damaged says nothing.
        let wanted = fs::read_to_string(self.digest_path())
            .ok()
            .filter(|text| hex::decode(text).is_ok_and(|bytes| bytes.len() == Sha256::output_size()));
        let is_right = |list: &Vec<u8>| wanted.as_ref().is_none_or(|wanted| *wanted == digest(list));
        // A power cut may leave both files empty, or full of zeros.
        let is_blank = |list: &Vec<u8>| wanted.is_none() && list.iter().all(|byte| *byte == 0);
        match fs_err::read(&self.path) {
            Ok(list) if is_right(&list) && !is_blank(&list) => return Ok(list),
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                return Err(error.to_string());
            }
            _ => {}
        }
        let list = match read() {
            Ok(list) if is_right(&list) => list,
            Err(message) if wanted.is_none() => return Err(message),
            _ => {
                return Err(format!(
                    "{} is damaged, and its source no longer gives the same items; restore that, or start a new run",
                    self.path.display()
                ));
            }
        };
        self.keep(&list).map_err(|error| format!("cannot keep its list: {error}"))?;
        Ok(list)
    }
}

fn digest(list: &[u8]) -> String {
    hex::encode(Sha256::digest(list))
}
