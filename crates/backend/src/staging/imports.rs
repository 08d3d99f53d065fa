//! Keeps a queued job from importing the live code.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use itertools::Itertools;
use runyard_host::Environment;

/// Prints the folder of each editable install, and the search path that `.pth` files have added to.
const EDITABLE_INSTALLS: &str = r#"
import glob, json, os, sys, urllib.parse
for folder in filter(None, sys.path):
    print(folder)
    for record in glob.glob(os.path.join(glob.escape(folder), "*.dist-info", "direct_url.json")):
        with open(record) as file:
            origin = json.load(file)
        if origin.get("dir_info", {}).get("editable"):
            project = urllib.parse.unquote(urllib.parse.urlparse(origin["url"]).path)
            source = os.path.join(project, "src")
            print(source if os.path.isdir(source) else project)
"#;

/// The folders, relative to `root`, from which the submitter's Python would import the project's own code.
pub fn import_paths(
    root: &Path,
    is_in_snapshot: impl Fn(&Path) -> bool,
    has_package: bool,
    environment: &Environment,
) -> Vec<PathBuf> {
    let mut folders: Vec<PathBuf> =
        environment.var_os("PYTHONPATH").into_iter().flat_map(std::env::split_paths).collect();
    // Starting Python takes a while, and without a package there is nothing to install.
    if has_package && let Some(python) = environment.which("python3").or_else(|| environment.which("python"))
    {
        let asked = environment
            .command(python)
            .args(["-c", EDITABLE_INSTALLS])
            .current_dir("/")
            .stdin(Stdio::null())
            .output();
        let printed = asked.map(|output| output.stdout).unwrap_or_default();
        folders.extend(String::from_utf8_lossy(&printed).lines().map(PathBuf::from));
    }
    let real = folders.iter().filter(|folder| folder.is_absolute()).flat_map(|folder| folder.canonicalize());
    let relative = real.flat_map(|folder| folder.strip_prefix(root).map(Path::to_owned));
    relative.filter(|folder| is_in_snapshot(folder)).unique().collect()
}
