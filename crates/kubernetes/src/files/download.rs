//! Brings files and folders out of a pod, with links that still lead somewhere.

use std::fs;
use std::io::{self, Seek, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use runyard_backend::staging::snapshot::{normal, relative};
use runyard_backend::{Error, Reporter, Result};
use runyard_core::Plan;
use runyard_record::{remove_tree, with_path};
use walkdir::WalkDir;

use super::helper_pod::HelperPod;
use super::{Keeping, PARENT_FOLDER, is_own, links};
use crate::api::names;

/// Prints `file SIZE`; `folder KIBIBYTES` and its real path; `link` and the text of one that leads nowhere; or
/// `missing` and the names beside it.
const LOOK: &str = r#"
if [ -d "$1" ]; then echo folder $(du -sk "$1/." | cut -f1); cd -P "$1"; pwd -P
elif [ -f "$1" ]; then echo file $(wc -c <"$1")
elif [ -L "$1" ]; then echo link; readlink "$1"
else echo missing; ls -A "${1%/*}" 2>/dev/null || true
fi"#;
/// In a copy of the whole of a run.
const WORKING_FOLDER: &str = "working-folder";
/// Ends a circle of links.
pub const MOST_LINKS: usize = 8;

/// A pod's folder, and where its files are on this machine.
pub struct PodFolder {
    pub in_pod: PathBuf,
    pub here: PathBuf,
}

impl PodFolder {
    pub fn new(in_pod: PathBuf, here: PathBuf) -> Self {
        Self { in_pod, here }
    }

    pub fn holds(&self, in_pod: &Path) -> Option<PathBuf> {
        Some(normal(&self.here.join(in_pod.strip_prefix(&self.in_pod).ok()?)))
    }
}

pub struct Found {
    pub source: PathBuf,
    pub is_folder: bool,
    size: u64,
}

pub struct Download<'a> {
    pub helper: &'a HelperPod,
    pub plan: &'a Plan,
    pub reporter: &'a dyn Reporter,
}

impl Download<'_> {
    fn code_dir(&self) -> PathBuf {
        match Keeping::of(self.plan) {
            Keeping::OnClaim => names::work_dir(&self.plan.run_id),
            _ => names::CODE_DIR.into(),
        }
    }

    /// If it is missing, the other names in its folder are added to `beside`.
    pub async fn look(&self, source: &Path, beside: &mut Vec<String>) -> Result<Option<Found>> {
        let mut source = source.to_owned();
        for links_followed in 0..MOST_LINKS {
            let mut answer = Vec::new();
            self.helper.run(LOOK, &[&source.to_string_lossy()], |bytes| answer.write_all(bytes)).await?;
            let answer = String::from_utf8_lossy(&answer);
            let (first, rest) = answer.split_once('\n').unwrap_or_default();
            let (kind, size) = first.split_once(' ').unwrap_or((first, ""));
            let (size, path) =
                (size.parse().unwrap_or(0_u64), Path::new(rest.strip_suffix('\n').unwrap_or(rest)));
            match kind {
                "file" => return Ok(Some(Found { source, is_folder: false, size })),
                "folder" => {
                    return Ok(Some(Found {
                        source: path.into(),
                        is_folder: true,
                        size: size.saturating_mul(1_024),
                    }));
                }
                // A helper pod has the claim alone, and not the usual path of the code.
                "link" => source = links::follow(&normal(&source), path, &self.code_dir()),
                _ => {
                    beside.extend(rest.lines().filter(|_| links_followed == 0).map(String::from));
                    break;
                }
            }
        }
        Ok(None)
    }

    async fn draft(&self, found: &Found, drafts_in: &Path) -> Result<tempfile::NamedTempFile> {
        let (source, size) = (found.source.to_string_lossy(), found.size);
        let readable = fs::Permissions::from_mode(0o666);
        let mut draft = tempfile::Builder::new()
            .permissions(readable)
            .tempfile_in(drafts_in)
            .map_err(with_path(drafts_in))?;
        let (step, mut done) = (format!("copying {source}"), 0);
        let take = |bytes: &[u8]| {
            done += bytes.len() as u64;
            self.reporter.progress(&step, done.min(size.saturating_sub(1)), size);
            draft.write_all(bytes)
        };
        let script = if found.is_folder { r#"cd "$1"; tar -cf - ."# } else { r#"cat "$1""# };
        let fetched = self.helper.run(script, &[&source], take).await;
        self.reporter.progress(&step, size, size);
        fetched?;
        if !found.is_folder && done < size {
            let message = format!("only {done} of the {size} bytes of {source} came");
            return Err(Error::backend_with_help(message, "try again"));
        }
        Ok(draft)
    }

    pub async fn file(&self, found: &Found, drafts_in: &Path, destination: &Path) -> Result<()> {
        let draft = self.draft(found, drafts_in).await?;
        runyard_record::sync(draft.as_file()).map_err(with_path(destination))?;
        Ok(draft.persist(destination).map(drop).map_err(|failed| with_path(destination)(failed.error))?)
    }

    /// `target` is a new folder, in a stage.
    pub async fn folder(&self, found: &Found, target: &Path) -> Result<()> {
        let mut draft = self.draft(found, target.parent().unwrap_or(target)).await?;
        draft.rewind()?;
        Ok(tar::Archive::new(io::BufReader::new(draft)).unpack(target)?)
    }

    /// Brings the claim's working folder, and what workers wrote above it, as two parts.
    pub async fn work(&self, stage: &Path) -> Result<Vec<PodFolder>> {
        let root = PathBuf::from(names::work_root(&self.plan.run_id));
        let Some(found) = self.look(&root, &mut Vec::new()).await? else { return Ok(Vec::new()) };
        let (work, above) = (stage.join(WORKING_FOLDER), stage.join(PARENT_FOLDER));
        self.folder(&found, &above).await?;
        let code = above.join("code");
        if code.is_dir() && !code.is_symlink() {
            fs::rename(code, &work)?
        } else {
            fs::create_dir(&work)?
        }
        for entry in fs::read_dir(&above)? {
            let path = entry?.path();
            if is_own(&path) {
                fs::remove_file(&path).or_else(|_| remove_tree(&path))?;
            }
        }
        Ok(vec![PodFolder::new(self.code_dir(), work), PodFolder::new(root, above)])
    }

    /// Moves the other parts into `copy`. A link to something in the copy then leads there, and a link to another of
    /// the run's files is replaced by that file.
    pub async fn join(&self, mut parts: Vec<PodFolder>, copy: &Path) -> Result<()> {
        let code = self.code_dir();
        let all_links = Vec::from_iter(parts.iter().map(|part| links::below(&part.here)));
        for part in parts.iter_mut().filter(|part| part.here != copy) {
            let name = part.here.file_name().unwrap_or_default().to_string_lossy().into_owned();
            let names = [name.clone()].into_iter().chain((1..).map(|number| format!("{name}-{number}")));
            let free = names.map(|name| copy.join(name)).find(|path| path.symlink_metadata().is_err());
            let free = free.unwrap_or_default();
            if WalkDir::new(&part.here).into_iter().flatten().any(|entry| !entry.file_type().is_dir()) {
                fs::rename(&part.here, &free)?;
            }
            part.here = free;
        }
        let own = [
            code.clone(),
            names::work_root(&self.plan.run_id).into(),
            self.plan.placement.output_dir.clone().into(),
        ];
        for (part, link) in
            parts.iter().zip(&all_links).flat_map(|(part, all)| all.iter().map(move |link| (part, link)))
        {
            let here = part.here.join(link);
            let (text, folder) = (fs::read_link(&here)?, here.parent().unwrap_or(copy));
            let target = links::follow(&part.in_pod.join(link), &text, &code);
            match parts.iter().find_map(|part| part.holds(&target)) {
                Some(inside) if normal(&folder.join(&text)) == inside => {}
                Some(inside) => {
                    fs::remove_file(&here)?;
                    let way = relative(&inside, &normal(folder));
                    symlink(if way.as_os_str().is_empty() { ".".into() } else { way }, &here)?;
                }
                None if own.iter().any(|folder| target.starts_with(folder)) => {
                    let Some(found) = self.look(&target, &mut Vec::new()).await? else { continue };
                    fs::remove_file(&here)?;
                    if found.is_folder {
                        self.folder(&found, &here).await?
                    } else {
                        self.file(&found, folder, &here).await?
                    }
                }
                None => {}
            }
        }
        Ok(())
    }
}
