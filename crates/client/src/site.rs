//! Finds the team file, and from it and the variables the site in use.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use itertools::Itertools;
use runyard_core::site::{self, Origins, Team};
use runyard_core::yaml::Source;
use runyard_core::{Invalid, Site, limits};
use runyard_host::Environment;

use crate::machine::ThisMachine;

const EXTENSIONS: [&str; 2] = ["yaml", "yml"];

/// A site, and where its values came from.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct LoadedSite {
    pub site: Site,
    pub origins: Origins,
    pub warnings: Vec<String>,
    /// It came from the run that this process is a worker of.
    pub is_inherited: bool,
    team: Option<Team>,
}

/// A site that is used from another machine.
#[derive(Debug, Clone)]
pub struct Login {
    pub host: String,
    pub cluster: String,
    pub team_file: Source,
}

/// A variable that is set and not empty.
struct Setting {
    name: &'static str,
    value: String,
}

impl Setting {
    /// The first of these that is set.
    fn of(environment: &Environment, names: &[&'static str]) -> Option<Self> {
        let set = |name: &&'static str| Some(Self { name, value: environment.var(name)?.trim().to_owned() });
        names.iter().filter_map(set).find(|setting| !setting.value.is_empty())
    }

    /// AudioCraft's variables stay set in projects that have no team file, where they mean nothing.
    fn needs_file(&self) -> bool {
        !self.name.starts_with("AUDIOCRAFT_") && self.value != site::DEFAULT
    }
}

impl LoadedSite {
    /// The site of `cluster`. Without one: in a worker its run's site, else that of RUNYARD_CLUSTER or this machine.
    pub fn load(cluster: Option<&str>, environment: &Environment) -> Result<Self, Invalid> {
        if let Some(given) = Setting::of(environment, &[site::VARIABLE]).filter(|_| cluster.is_none()) {
            return Self::of_run(&given.value);
        }
        let mut loaded = Self::default();
        let team = Setting::of(environment, &["RUNYARD_TEAM", "AUDIOCRAFT_TEAM"]);
        let flag = cluster.map(|name| Setting { name: "--cluster", value: name.to_owned() });
        let cluster = flag.or_else(|| Setting::of(environment, &["RUNYARD_CLUSTER", "AUDIOCRAFT_CLUSTER"]));
        let Self { site, origins, .. } = &mut loaded;
        let mut take = |key: &str, setting: Option<&Setting>| {
            origins.insert(key.to_owned(), setting?.name.to_owned());
            Some(setting?.value.clone())
        };
        site.runs_dir = take("runs_dir", Setting::of(environment, &["AUDIOCRAFT_DORA_DIR"]).as_ref());
        let reference_dir = Setting::of(environment, &["RUNYARD_REFERENCE_DIR", "AUDIOCRAFT_REFERENCE_DIR"]);
        site.reference_dir = take("reference_dir", reference_dir.as_ref());

        let config = Setting::of(environment, &["RUNYARD_CONFIG", "AUDIOCRAFT_CONFIG"]);
        match take("file", config.as_ref())
            .map(PathBuf::from)
            .map_or_else(|| search(team.as_ref(), environment), |path| Ok(Some(path)))?
        {
            Some(file) => {
                site.team = take("team", team.as_ref()).unwrap_or_else(|| site::DEFAULT.to_owned());
                let source = Source::read(&environment.absolute(&file).unwrap_or(file)).map_err(
                    |invalid| match config {
                        Some(config) if invalid.message.starts_with("cannot read") => {
                            invalid.help(format!("correct or unset {}", config.name))
                        }
                        _ => invalid,
                    },
                )?;
                loaded.read(Team::parse(source)?, cluster, environment)?;
            }
            None => {
                if let Some(Setting { name, value }) = cluster.filter(Setting::needs_file) {
                    return Err(Invalid::new(format!(
                        "{name} asks for `{value}`, but there is no team file"
                    ))
                    .help("write config/teams/default.yaml in the project, or set RUNYARD_CONFIG"));
                }
            }
        }
        for folder in [&mut loaded.site.runs_dir, &mut loaded.site.reference_dir].into_iter().flatten() {
            if let Ok(absolute) = environment.absolute(&*folder) {
                *folder = absolute.to_string_lossy().into_owned();
            }
        }
        Ok(loaded)
    }

    /// Where a job for this site is submitted, if that is another machine. `backend` is the one that was asked for.
    pub fn login(
        cluster: Option<&str>,
        backend: Option<&str>,
        environment: &Environment,
    ) -> Result<Option<Login>, Invalid> {
        let setting = |names: &[&'static str]| Setting::of(environment, names);
        let named =
            setting(&["RUNYARD_CONFIG", "AUDIOCRAFT_CONFIG"]).map(|config| PathBuf::from(config.value));
        let team = setting(&["RUNYARD_TEAM", "AUDIOCRAFT_TEAM"]);
        // What is wrong with the file is said when the site is loaded.
        let file = named
            .or_else(|| search(team.as_ref(), environment).ok()?)
            .filter(|_| setting(&[site::VARIABLE]).is_none());
        let source = file.and_then(|file| Source::read(&environment.resolve(file)).ok());
        let has_key = |source: &Source| source.text().to_lowercase().contains("login");
        let Some((source, Ok(team))) =
            source.filter(has_key).map(|source| (source.clone(), Team::parse(source)))
        else {
            return Ok(None);
        };
        let machine = ThisMachine::new(environment);
        let detected = team.detect(&machine).ok().map(|(name, _)| name);
        let chosen = cluster
            .map(String::from)
            .or(setting(&["RUNYARD_CLUSTER", "AUDIOCRAFT_CLUSTER"]).map(|it| it.value));
        let Some(cluster) = chosen.or(detected.map(String::from)) else { return Ok(None) };
        let Some(host) = team.text_of(&cluster, "login", &machine)? else { return Ok(None) };
        let own_backend = team.text_of(&cluster, "backend", &machine)?;
        let has_slurm = || own_backend.as_deref() == Some("slurm") && environment.which("sbatch").is_some();
        let is_there = team.is_detected(&cluster, &machine)?.unwrap_or_else(has_slurm);
        let asked = backend.or(environment.non_empty("RUNYARD_BACKEND"));
        let is_for_another = asked.is_some_and(|asked| {
            own_backend.map_or(asked == "local", |own| !own.eq_ignore_ascii_case(asked))
        });
        Ok((!is_there && !is_for_another).then_some(Login { host, cluster, team_file: source }))
    }

    fn read(
        &mut self,
        team: Team,
        cluster: Option<Setting>,
        environment: &Environment,
    ) -> Result<(), Invalid> {
        let machine = ThisMachine::new(environment);
        let (name, origin) = match &cluster {
            Some(cluster) => (cluster.value.as_str(), cluster.name.to_owned()),
            None => team.detect(&machine)?,
        };
        if let Some(whom) = machine.unanswered.get() {
            return Err(Invalid::new(format!("{whom} did not answer, so the cluster cannot be detected"))
                .help("try again, or name it with --cluster or RUNYARD_CLUSTER"));
        }
        self.site.cluster = name.to_owned();
        self.origins.insert("cluster".to_owned(), origin);
        self.warnings = team.read(&mut self.site, &mut self.origins, &machine)?;
        self.team = Some(team);
        // It reaches workers in one variable.
        if serde_json::to_vec(&self.site).is_ok_and(|json| json.len() + 64 > limits::ARGUMENT_BYTES) {
            let invalid = Invalid::new("the site's settings pass the limit of 128 KiB");
            return Err(self.locate(invalid.help("merge mappers, or move long values into files")));
        }
        Ok(())
    }

    fn of_run(json: &str) -> Result<Self, Invalid> {
        let site: Site = serde_json::from_str(json).map_err(|error| {
            Invalid::new(format!("{} does not hold a site: {error}", site::VARIABLE))
                .help("unset it; runyard sets it for workers, and RUNYARD_CLUSTER chooses a site")
        })?;
        let keys = serde_json::from_str::<runyard_core::job::Options>(json).unwrap_or_default().into_keys();
        Ok(Self {
            site,
            origins: keys.map(|key| (key, "the run's plan".to_owned())).collect(),
            is_inherited: true,
            ..Self::default()
        })
    }

    /// Points an error about one of the site's keys at its line in the team file.
    pub fn locate(&self, invalid: Invalid) -> Invalid {
        match &self.team {
            Some(team) => team.locate_in(&self.site.cluster, invalid),
            None => invalid,
        }
    }
}

/// The team's file. The default team need not have one.
fn search(team: Option<&Setting>, environment: &Environment) -> Result<Option<PathBuf>, Invalid> {
    let name = team.map_or(site::DEFAULT, |team| &team.value);
    let mut known = BTreeSet::new();
    for folder in folders(environment) {
        let is_yaml = |own: &OsStr| EXTENSIONS.iter().any(|known| own.eq_ignore_ascii_case(known));
        let files = folder.read_dir().into_iter().flatten().flatten().map(|file| file.path());
        let files = files.filter(|file| file.extension().is_some_and(is_yaml)).sorted().collect_vec();
        let team_of = |file: &PathBuf| file.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        let like = || files.iter().find(|file| team_of(file).eq_ignore_ascii_case(name));
        if let Some(file) = files.iter().find(|file| team_of(file) == name).or_else(like) {
            return Ok(Some(file.clone()));
        }
        known.extend(files.iter().map(team_of));
    }
    let Some(team) =
        team.filter(|team| team.value != site::DEFAULT && (team.needs_file() || !known.is_empty()))
    else {
        return Ok(None);
    };
    Err(Invalid::new(format!("{} asks for the team `{name}`, which has no file", team.name)).help(
        if known.is_empty() {
            format!("write config/teams/{name}.yaml in the project, or set RUNYARD_CONFIG")
        } else {
            format!("use one of: {}", Vec::from_iter(known).join(", "))
        },
    ))
}

/// `config/teams` here and in each folder above up to the repository's root, and then the user's own.
fn folders(environment: &Environment) -> Vec<PathBuf> {
    let mut folders = Vec::new();
    let here = environment.folder().unwrap_or(Path::new(""));
    // A team file runs commands, so one that anybody could have left in /tmp is no part of the project.
    let is_public =
        |folder: &Path| folder.metadata().is_ok_and(|found| found.permissions().mode() & 0o1002 == 0o1002);
    for folder in here.ancestors().take_while(|folder| !is_public(folder)) {
        folders.push(folder.join("config/teams"));
        if folder.join(".git").exists() {
            break;
        }
    }
    let path = |name| environment.path(name);
    let config = path("XDG_CONFIG_HOME").or_else(|| Some(path("HOME")?.join(".config")));
    folders.extend(config.map(|config| config.join("runyard/teams")));
    folders
}
