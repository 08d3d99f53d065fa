//! Builds a job's Python environment with uv, on this machine, once for each content of its requirements.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Read, Seek};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use runyard_backend::{Capabilities, Error, Result};
use runyard_core::job::Mount;
use runyard_core::plan::Requirements;
use runyard_core::{Invalid, Plan};
use runyard_host::Environment;
use runyard_record::with_path;
use sha2::{Digest, Sha256};

use crate::Client;

pub(super) const FOLDER: &str = "environments";
/// Made last.
const READY: &str = ".runyard-ready";
/// Beside the file, these also decide what is installed.
const SETTINGS: [&str; 2] = [".python-version", "uv.toml"];
const PACKAGING: [&str; 4] = ["pyproject.toml", "uv.lock", "setup.py", "setup.cfg"];
const LINES_SHOWN: usize = 15;
const POLL: Duration = Duration::from_millis(20);

/// Prints site-packages, and then each local folder that was installed as a copy.
const COPIED_FOLDERS: &str = r#"
import glob, json, os, sysconfig, urllib.parse
packages = sysconfig.get_path("purelib")
print(packages)
for record in glob.glob(os.path.join(glob.escape(packages), "*.dist-info", "direct_url.json")):
    with open(record) as file:
        origin = json.load(file)
    if "dir_info" in origin and not origin["dir_info"].get("editable"):
        print(urllib.parse.unquote(urllib.parse.urlparse(origin["url"]).path))
"#;

pub(super) struct PythonEnvironment {
    requirements: Requirements,
    /// What a container needs of this machine.
    mounts: Vec<Mount>,
}

impl PythonEnvironment {
    pub fn apply_to(&self, plan: &mut Plan) {
        plan.placement.requirements = Some(self.requirements.clone());
        let new = Vec::from_iter(self.mounts.iter().filter(|mount| !plan.mounts.contains(mount)).cloned());
        plan.mounts.extend(new);
    }

    /// With its Python first on PATH.
    pub fn activated(&self, environment: &Environment) -> Environment {
        let bin = Path::new(&self.requirements.folder).join("bin");
        let path =
            std::env::join_paths([bin].into_iter().chain(environment.paths("PATH"))).unwrap_or_default();
        let others = environment.vars().map(|(name, value)| (name.clone(), value.clone()));
        Environment::new(others.chain([("PATH".into(), path)]), "/").unwrap_or_else(|_| environment.clone())
    }
}

/// Adds a file's content, and that of each file or package that a list of requirements names.
fn read_with_includes(file: &Path, contents: &mut BTreeMap<PathBuf, Vec<u8>>) {
    let Some(content) = fs::read(file).ok().filter(|_| !contents.contains_key(file)) else { return };
    contents.insert(file.to_owned(), content.clone());
    let is_list =
        file.extension().is_some_and(|kind| ["txt", "in", "toml"].iter().any(|known| kind == *known));
    let (text, folder) =
        (String::from_utf8_lossy(if is_list { &content } else { &[] }), file.parent().unwrap_or(file));
    let lines = text.lines().map(|line| line.split('#').next().unwrap_or_default());
    let words = lines.flat_map(|line| line.split(|c: char| c.is_whitespace() || "=[\"'".contains(c)));
    for word in
        words.map(|word| word.trim_start_matches("file://").trim_start_matches("-r").trim_start_matches("-c"))
    {
        let path = runyard_core::paths::normal(&folder.join(word));
        if path.is_dir() && word.contains(['.', '/']) {
            contents.entry(path.clone()).or_default();
            PACKAGING.iter().for_each(|name| read_with_includes(&path.join(name), contents));
        } else if [".txt", ".in", ".whl", ".gz", ".zip"].iter().any(|ending| word.ends_with(ending)) {
            read_with_includes(&path, contents);
        }
    }
}

impl Client {
    /// Builds it unless `is_dry_run`, or that is done.
    pub(super) fn python_environment(
        &self,
        file: &str,
        plan: &Plan,
        capabilities: Capabilities,
        is_dry_run: bool,
    ) -> Result<PythonEnvironment> {
        let refuse =
            |message: String, help: &str| Err(Invalid::new(message).help(help).at("requirements").into());
        if !capabilities.shared_folder {
            let message =
                "this backend's nodes share no folder with this machine, where the environment would be"
                    .to_owned();
            return refuse(message, "build the requirements into the image, or install them with --setup");
        }
        let file = runyard_core::paths::normal(&self.environment.absolute(file)?);
        let folder = file.parent().unwrap_or(&file);
        let is_project = ["pyproject.toml", "uv.lock"].iter().any(|name| file.ends_with(name));
        if !is_project && !file.extension().is_some_and(|kind| kind == "txt" || kind == "in") {
            return refuse(
                format!("{} is no list of Python packages", file.display()),
                "give a pyproject.toml, a uv.lock or a requirements.txt",
            );
        }
        if let Err(error) = File::open(&file) {
            return refuse(
                format!("cannot read {}: {error}", file.display()),
                "check the path, and that git does not ignore it",
            );
        }
        let has_image = plan.roles.iter().any(|role| role.image.is_some());

        let mut contents = BTreeMap::new();
        read_with_includes(&file, &mut contents);
        let beside = SETTINGS.iter().chain(PACKAGING.iter().filter(|_| is_project));
        beside.for_each(|name| read_with_includes(&folder.join(name), &mut contents));
        // Projects share an environment that has none of their own code.
        let has_code = is_project || folder.join("src").is_dir() || contents.keys().any(|path| path.is_dir());
        let settings = self.environment.text_vars().filter(|(name, _)| name.starts_with("UV_"));
        let mut digest = Sha256::new();
        let rest = (
            nix::unistd::geteuid(),
            std::env::consts::ARCH,
            has_image,
            has_code.then_some(&file),
            Vec::from_iter(settings),
        );
        digest.update(format!("{rest:?}"));
        contents.values().for_each(|content| digest.update(Sha256::digest(content)));

        let all = self.home.root().join(FOLDER);
        let own = all.join(hex::encode(&digest.finalize()[..10]));
        let is_ready = || own.join(READY).exists() && own.join("bin/python3").exists();
        if !is_dry_run && !is_ready() {
            self.home.create_folder(FOLDER)?;
            let turn = File::create(own.with_extension("lock")).map_err(with_path(&own))?;
            // Lustre may be mounted without locks.
            while matches!(turn.try_lock(), Err(fs::TryLockError::WouldBlock)) {
                self.reporter.check_interrupted()?;
                std::thread::sleep(POLL);
            }
            if !is_ready() {
                self.reporter
                    .note(&format!("building the environment of {}, which later runs reuse", file.display()));
                self.build(&file, is_project, has_image, &own)
                    .inspect_err(|_| _ = fs::remove_dir_all(&own))?;
            }
        }

        let text = |path: &Path| path.to_string_lossy().into_owned();
        let python = own
            .join("bin/python3")
            .canonicalize()
            .ok()
            .and_then(|python| Some(python.parent()?.parent()?.to_owned()));
        if has_image
            && python
                .as_ref()
                .is_some_and(|prefix| ["/", "/usr", "/usr/local"].iter().any(|it| prefix == Path::new(it)))
        {
            let message =
                "the environment has this machine's own Python, which cannot be put into an image".to_owned();
            return refuse(
                message,
                "unset UV_PYTHON, so that uv fetches one, or name a conda environment's with it",
            );
        }
        let needed =
            python.filter(|prefix| !prefix.starts_with(&all)).into_iter().chain([all]).filter(|_| has_image);
        let mounts = needed.map(|path| Mount::read_only_at_own_path(text(&path))).collect();
        Ok(PythonEnvironment { requirements: Requirements { file: text(&file), folder: text(&own) }, mounts })
    }

    fn build(&self, file: &Path, is_project: bool, has_image: bool, own: &Path) -> Result<()> {
        let (program, folder, python) =
            (self.find_uv()?, file.parent().unwrap_or(file), own.join("bin/python3"));
        let uv = |words: &[&str]| {
            let mut uv = self.environment.command(&program);
            uv.args(words).current_dir(folder).env("VIRTUAL_ENV", own).env("UV_PROJECT_ENVIRONMENT", own);
            uv.env_remove("CONDA_PREFIX").env_remove("UV_SYSTEM_PYTHON");
            if has_image {
                // Only such a Python runs in any image, which sees it and the packages read-only.
                uv.env("UV_PYTHON_INSTALL_DIR", own.with_file_name("pythons"))
                    .env("UV_COMPILE_BYTECODE", "1");
                uv.envs(
                    self.environment
                        .var("UV_PYTHON")
                        .is_none()
                        .then_some(("UV_PYTHON_PREFERENCE", "only-managed")),
                );
            }
            uv
        };
        let install = || {
            let mut install = uv(&["pip", "install", "--python"]);
            install.arg(&python);
            install
        };
        let _ = fs::remove_dir_all(own);
        if is_project && folder.join("uv.lock").exists() {
            self.finish(file, &mut uv(&["sync", "--locked"]))?;
        } else {
            self.finish(file, uv(&["venv"]).arg(own))?;
            let is_package = is_project && fs::read_to_string(file)?.contains("[build-system]");
            self.finish(
                file,
                install().arg(if is_package { "--editable" } else { "--requirements" }).arg(if is_package {
                    folder
                } else {
                    file
                }),
            )?;
        }
        let found =
            self.finish(file, self.environment.command(&python).args(["-I", "-c", COPIED_FOLDERS]))?;
        let mut found = found.lines();
        let packages = Path::new(found.next().unwrap_or_default());
        // A copy would go on running the code as it is today.
        for copied in found {
            self.finish(file, install().args(["--no-deps", "--editable", copied]))?;
        }
        if folder.join("src").is_dir() {
            fs_err::write(
                packages.join("runyard-src.pth"),
                folder.join("src").as_os_str().as_encoded_bytes(),
            )?;
        }
        Ok(fs_err::write(own.join(READY), "")?)
    }

    /// The user's, or else one that pip installs for runyard.
    fn find_uv(&self) -> Result<PathBuf> {
        let own = self.home.root().join(FOLDER).join(format!("uv.{}", nix::unistd::geteuid()));
        if let Some(found) =
            self.environment.which("uv").or_else(|| Some(own.join("bin/uv")).filter(|it| it.exists()))
        {
            return Ok(found);
        }
        let draft = tempfile::tempdir_in(self.home.root().join(FOLDER))?;
        let mut pip = self.environment.command("python3");
        pip.args(["-m", "pip", "install", "--no-cache-dir", "--only-binary=:all:", "--target"])
            .arg(draft.path())
            .arg("uv");
        self.finish(Path::new("uv"), &mut pip).map_err(|error| match error {
            Error::Interrupted => error,
            _ => Invalid::new("there is no uv on PATH, and pip cannot install it")
                .help("install uv, which builds the environment")
                .into(),
        })?;
        // Another command may have been first.
        let _ = fs::rename(draft.path(), &own);
        Ok(own.join("bin/uv"))
    }

    /// Returns what the command prints.
    fn finish(&self, file: &Path, command: &mut Command) -> Result<String> {
        tracing::debug!(arguments = ?Vec::from_iter(command.get_args()), "building an environment");
        let mut output = tempfile::tempfile_in(self.environment.temp_dir())?;
        let mut child =
            command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output.try_clone()?).spawn()?;
        let status = loop {
            self.reporter
                .check_interrupted()
                .inspect_err(|_| _ = child.kill().and_then(|()| child.wait()))?;
            match child.try_wait()? {
                Some(status) => break status,
                None => std::thread::sleep(POLL),
            }
        };
        let mut bytes = Vec::new();
        output.rewind().and_then(|()| output.read_to_end(&mut bytes))?;
        let text = String::from_utf8_lossy(&bytes).into_owned();
        if status.success() {
            return Ok(text);
        }
        let lines = Vec::from_iter(text.lines());
        let said = lines[lines.len().saturating_sub(LINES_SHOWN)..].join("\n  ");
        let help = "correct the file, or submit from a machine that reaches the package index";
        Err(Invalid::new(format!("cannot build the environment of {}:\n  {said}", file.display()))
            .help(help)
            .into())
    }
}
