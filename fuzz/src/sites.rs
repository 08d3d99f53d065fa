//! Team files: their interpolations, and their patterns in Python's syntax.

use runyard_core::job::Command;
use runyard_core::site::{Machine, Origins, PathMap, Team};
use runyard_core::yaml::Source;
use runyard_core::{Job, Site, limits};

use crate::{accepted, sections};

struct Login;

impl Machine for Login {
    fn variable(&self, name: &str) -> Option<String> {
        ["USER", "HOME"].contains(&name).then(|| "/ada".to_owned())
    }

    fn host_name(&self) -> String {
        "login1".to_owned()
    }

    fn full_host_name(&self) -> String {
        "login1.hpc.example.org".to_owned()
    }

    fn kernel_release(&self) -> String {
        "6.1.0-aws".to_owned()
    }

    fn has_path(&self, path: &str) -> bool {
        path == "/scratch"
    }

    fn slurm_cluster(&self) -> Option<String> {
        Some("campus".to_owned())
    }
}

pub fn team(input: &[u8]) {
    let Some(team) = accepted(Team::parse(Source::new("team.yaml", String::from_utf8_lossy(input)))) else {
        return;
    };
    accepted(team.detect(&Login));
    for cluster in team.clusters().into_iter().take(3) {
        let mut site = Site::default();
        site.cluster = cluster.to_owned();
        if accepted(team.read(&mut site, &mut Origins::new(), &Login)).is_some() {
            // Workers get it as JSON.
            assert_eq!(serde_json::from_str::<Site>(&serde_json::to_string(&site).unwrap()).unwrap(), site);
            PathMap::new(&site, |_| true).expect("reading the site has checked its mappers");
        }
    }
}

pub fn mappers(input: &[u8]) {
    let [pattern, replacement, text] = sections(input);
    let mut site = Site::default();
    site.reference_dir = Some("/data sets".to_owned());
    site.dataset_mappers.insert(pattern, replacement.clone());
    let Some(paths) = accepted(PathMap::new(&site, |_| true)) else { return };
    if let Some(mapped) = accepted(paths.path(&text)) {
        assert!(mapped.len() <= limits::ARGUMENT_BYTES + text.len());
        assert!(replacement != r"\g<0>" || mapped == text || paths.used_reference());
    }
    if text.contains(' ') {
        let mut job = Job::default();
        job.command = Some(Command::Shell(text));
        accepted(site.apply(&job, &paths, false));
    }
}
