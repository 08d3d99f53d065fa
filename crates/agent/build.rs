//! Lists the Python files that the agent carries, with a hash of them all.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::{env, fs, io};

const FOLDERS: [&str; 3] = ["runyard", "runyard/data", "startup"];

fn main() -> io::Result<()> {
    let python = Path::new("../../python").canonicalize()?;
    let mut names = Vec::new();
    for folder in FOLDERS {
        for file in fs::read_dir(python.join(folder))? {
            names.push(format!("{folder}/{}", file?.file_name().display()));
        }
    }
    names.retain(|name| name.ends_with(".py"));
    names.sort();
    let (mut hasher, mut files) = (DefaultHasher::new(), String::new());
    for name in names {
        let path = python.join(&name);
        (&name, fs::read(&path)?).hash(&mut hasher);
        files += &format!("({name:?}, include_str!({path:?})),");
        // Watching a folder would also watch its bytecode. A new module comes with an edit of the one that imports it.
        println!("cargo::rerun-if-changed=../../python/{name}");
    }
    let code = format!(
        "const FOLDERS: &[&str] = &{FOLDERS:?}; const FILES: &[(&str, &str)] = &[{files}]; const HASH: u64 = {};",
        hasher.finish()
    );
    fs::write(Path::new(&env::var_os("OUT_DIR").unwrap_or_default()).join("python.rs"), code)
}
