//! Lets a link that has another tool's name act as that tool.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

pub(super) const TOOLS: [&str; 3] = ["torchrun", "torchx", "ditask"];
/// These read their own flags, which clap would get wrong.
const UNPARSED: [&str; 2] = ["torchrun", "torchx"];

/// The Python of the environment that has this link in its `bin`, if it was called by its path and is not activated.
pub(super) fn python_beside() -> Option<String> {
    let link = PathBuf::from(std::env::args_os().next()?);
    let folder =
        link.parent().filter(|folder| !folder.as_os_str().is_empty() && link.ends_with("torchrun"))?;
    let python = std::path::absolute(folder.join("python3")).ok().filter(|python| python.exists())?;
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    let first =
        std::env::split_paths(&search_path).map(|folder| folder.join("python3")).find(|it| it.exists());
    (first.as_ref() != Some(&python)).then_some(python)?.into_os_string().into_string().ok()
}

/// The arguments as if `runyard TOOL` had been typed.
pub(super) fn arguments(command: impl FnOnce() -> clap::Command) -> Vec<OsString> {
    let mut words = Vec::from_iter(std::env::args_os());
    let called =
        words.first().and_then(|path| TOOLS.into_iter().find(|tool| Path::new(path).ends_with(tool)));
    // Under a hard link or a copy, the binary starts its own agents by that name too.
    let is_internal =
        |word: &OsString| command().find_subcommand(word).is_some_and(clap::Command::is_hide_set);
    if let Some(tool) = called.filter(|_| !words.get(1).is_some_and(is_internal)) {
        words.splice(..1, ["runyard".into(), tool.into()]);
    }
    // No flag before the command takes a value.
    let command = (1..words.len()).find(|at| !words[*at].as_encoded_bytes().starts_with(b"-"));
    if let Some(at) = command.filter(|at| UNPARSED.iter().any(|tool| words[*at] == *tool)) {
        words.insert(at + 1, "--".into());
    }
    words
}
