//! Asks git which files are the project's, and gives a snapshot enough of a repository to say what it is.

use std::ffi::OsStr;
use std::fs;
use std::io::{self, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use flate2::Compression;
use flate2::write::ZlibEncoder;
use runyard_host::Environment;

/// These would point git at another repository, as they do in a hook.
const VARIABLES: [&str; 5] =
    ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY"];
const SHA256_DIGITS: usize = 64;

/// None where git is missing, or fails.
fn ask_with(environment: &Environment, folder: &Path, arguments: &[&str], stdin: Stdio) -> Option<Vec<u8>> {
    let mut git = environment.command("git");
    VARIABLES.iter().for_each(|name| _ = git.env_remove(name));
    let output = git.args(arguments).current_dir(folder).stdin(stdin).output().ok()?;
    output.status.success().then_some(output.stdout)
}

fn ask(environment: &Environment, folder: &Path, arguments: &[&str]) -> Option<Vec<u8>> {
    ask_with(environment, folder, arguments, Stdio::null())
}

fn line(environment: &Environment, folder: &Path, arguments: &[&str]) -> Option<String> {
    Some(String::from_utf8(ask(environment, folder, arguments)?).ok()?.trim_end_matches('\n').to_owned())
}

fn paths(list: &[u8]) -> impl Iterator<Item = &Path> {
    list.split(|byte| *byte == 0)
        .filter(|path| !path.is_empty())
        .map(|path| Path::new(OsStr::from_bytes(path)))
}

/// The top of the work tree that holds `folder`. A repository that ignores the folder, as one of dotfiles in the
/// home folder does, is not the project's.
pub fn repository_of<'a>(environment: &Environment, folder: &'a Path) -> Option<&'a Path> {
    let top = folder.ancestors().find(|above| above.join(".git").exists())?;
    if let Some(mirror) = super::sent::mirror_of(folder) {
        return top.starts_with(mirror).then_some(top);
    }
    let is_ignored = || {
        ask(environment, folder, &["ls-files", "-z"]).is_some_and(|tracked| tracked.is_empty())
            && ask(environment, folder, &["check-ignore", "--quiet", "."]).is_some()
    };
    (top == folder || !is_ignored()).then_some(top)
}

/// The commit that is checked out.
pub fn commit(environment: &Environment, folder: &Path) -> Option<String> {
    line(environment, repository_of(environment, folder)?, &["rev-parse", "--verify", "--quiet", "HEAD"])
}

/// The files below `folder` that git tracks or would add, those of submodules too. None if it cannot say.
pub(super) fn files(environment: &Environment, folder: &Path) -> Option<Vec<PathBuf>> {
    repository_of(environment, folder)?;
    let list = ask(environment, folder, &["ls-files", "-z", "--cached", "--others", "--exclude-standard"])?;
    let mut files = Vec::new();
    for path in paths(&list) {
        let whole = folder.join(path);
        // git lists a submodule, or any repository within, as one entry.
        if whole.join(".git").exists() && !whole.is_symlink() {
            files.extend(self::files(environment, &whole)?.iter().map(|inner| path.join(inner)));
        } else {
            files.push(path.to_owned());
        }
    }
    Some(files)
}

/// Makes `copy` a repository at a commit of `source`, with none of its configuration.
///
/// Where nodes can see the project, it borrows the history. `is_copied` then says which tracked files to compare.
pub(super) fn imitate(
    environment: &Environment,
    source: &Path,
    commit: &str,
    copy: &Path,
    is_copied: Option<&dyn Fn(&Path) -> bool>,
) -> io::Result<()> {
    let write = |name: &str, content: &[u8]| {
        let path = copy.join(".git").join(name);
        fs::create_dir_all(path.parent().unwrap_or(copy)).and_then(|()| fs::write(&path, content))
    };
    let head = match line(environment, source, &["symbolic-ref", "--quiet", "HEAD"]) {
        Some(branch) => {
            write(&branch, format!("{commit}\n").as_bytes()).map(|()| format!("ref: {branch}\n"))?
        }
        None => format!("{commit}\n"),
    };
    write("HEAD", head.as_bytes())?;
    fs::create_dir_all(copy.join(".git/refs"))?;
    if commit.len() == SHA256_DIGITS {
        write("config", b"[core]\nrepositoryformatversion = 1\n[extensions]\nobjectformat = sha256\n")?;
    }
    let content = ask(environment, source, &["cat-file", "commit", commit]).unwrap_or_default();
    let mut object = ZlibEncoder::new(Vec::new(), Compression::fast());
    write!(object, "commit {}\0", content.len())?;
    object.write_all(&content)?;
    write(&format!("objects/{}/{}", &commit[..2], &commit[2..]), &object.finish()?)?;

    let common =
        line(environment, source, &["rev-parse", "--git-common-dir"]).map(|common| source.join(common));
    let (Some(is_copied), Some(common)) = (is_copied, common) else {
        return write("shallow", format!("{commit}\n").as_bytes());
    };
    write("objects/info/alternates", &[common.join("objects").as_os_str().as_bytes(), b"\n"].concat())?;
    fs::read(common.join("shallow")).map_or(Ok(()), |shallow| write("shallow", &shallow))?;
    let tags = ask(environment, source, &["for-each-ref", "--format=%(objectname) %(refname)", "refs/tags"]);
    write("packed-refs", &tags.unwrap_or_default())?;
    ask(environment, copy, &["read-tree", "HEAD"]);
    // What the snapshot leaves out must not show as deleted.
    let (tracked, mut absent) =
        (ask(environment, copy, &["ls-files", "-z"]).unwrap_or_default(), tempfile::tempfile_in(copy)?);
    let is_absent = |path: &&Path| !is_copied(path) && fs::symlink_metadata(source.join(path)).is_ok();
    let list = Vec::from_iter(
        paths(&tracked).filter(is_absent).map(|path| [path.as_os_str().as_bytes(), b"\0"].concat()),
    );
    if !list.is_empty() {
        absent.write_all(&list.concat())?;
        absent.rewind()?;
        ask_with(environment, copy, &["update-index", "-z", "--skip-worktree", "--stdin"], absent.into());
    }
    Ok(())
}
