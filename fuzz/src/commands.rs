//! Other tools' command lines, with a word on each line, and the files and variables that they read.

use runyard_compat::ditask::{Ditask, DitaskSpec, LaunchScope, Platform};
use runyard_compat::torchrun::{self, Arguments, NodeLauncher};
use runyard_compat::torchx::{
    self, AppHandle, BUILT_INS, Evaluated, TorchxConfig, TorchxEnvironment, TorchxRun,
};
use runyard_core::Job;
use runyard_core::job::Env;
use runyard_core::streams::Stream;
use runyard_core::yaml::Source;

use crate::jobs::plan;
use crate::{accepted, sections};

fn words(text: &str) -> Vec<String> {
    text.lines().map(String::from).collect()
}

fn variables(text: &str) -> Env {
    text.lines()
        .filter_map(|line| line.split_once('='))
        .map(|(name, value)| (name.into(), value.into()))
        .collect()
}

fn own_flags(flag: &str) -> Option<bool> {
    (flag == "--image").then_some(true)
}

pub fn torchrun(input: &[u8]) {
    let [line, env] = sections(input);
    let (words, env) = (words(&line), variables(&env));
    let variable = |name: &str| env.get(name).cloned();
    let parsed =
        Arguments::parse_among(&words, &own_flags).and_then(|parsed| parsed.with_variables(&variable));
    let Some(arguments) = accepted(parsed) else { return };
    assert!(words.ends_with(arguments.script));
    for launcher in [NodeLauncher::User, NodeLauncher::Backend] {
        let Some(launch) = accepted(torchrun::translate(&arguments, launcher, &variable)) else { continue };
        let route = launch.logs.route(3, 1, Stream::Stderr);
        assert!(route.prefix.is_none() || route.is_filed);
        accepted(plan(&launch.job));
    }
}

pub fn torchx(input: &[u8]) {
    let [line, config, app] = sections(input);
    for handle in line.lines().flat_map(str::parse::<AppHandle>) {
        assert_eq!(torchx::handle("slurm", &handle.run).parse::<AppHandle>().unwrap().run, handle.run);
    }
    assert!(torchx::exclusions(&line).iter().all(|pattern| pattern.trim_start_matches('!').starts_with('/')));
    let Some(config) = accepted(TorchxConfig::parse(&[Source::new(".torchxconfig", config)])) else { return };
    let Some(run) = accepted(TorchxRun::parse(&words(&line), &config, &own_flags)) else { return };
    let variables = variables("HOME=/ada\nHF_TOKEN=1");
    let app = match BUILT_INS.iter().find(|built_in| Some(built_in.name) == run.component.as_deref()) {
        Some(built_in) => {
            match accepted(built_in.evaluate(&run.arguments, &config, &|name| variables.get(name).cloned())) {
                Some(Evaluated::App(app)) => app,
                _ => return,
            }
        }
        None => serde_json::from_str(&app).unwrap_or_default(),
    };
    let here =
        TorchxEnvironment { config: &config, variables: &variables, folder: "/work", site_has_image: false };
    if let Some(translation) = accepted(torchx::translate(&app, &run, &here)) {
        // A dry run prints it as a job file.
        let file = translation.job.to_file().unwrap();
        if let Some(planned) = accepted(plan(&translation.job)) {
            let again = plan(&Source::new("dry run", file).parse().unwrap()).unwrap();
            assert_eq!(again.roles, planned.roles);
        }
    }
}

pub fn ditask(input: &[u8]) {
    let [flags, spec, env] = sections(input);
    let Some(flags) = accepted(Source::new("flags", flags).parse()) else { return };
    let (spec, env) = (accepted(DitaskSpec::parse(&Source::new("spec", spec))), variables(&env));
    let mut scopes =
        Vec::from([false, true].map(|is_remote| (None, LaunchScope::All { nodes: None, is_remote })));
    for platform in [Platform::Slurm, Platform::Kubernetes] {
        let position = accepted(platform.position(|name| env.get(name).cloned()));
        scopes.extend(position.map(|position| (Some(platform), LaunchScope::Task(position))));
    }
    for (platform, scope) in scopes {
        let (flags, spec) = (Clone::clone(&flags), spec.clone());
        let ditask = Ditask { flags, platform, spec, scope, here: "/work".into(), has_redis_url: false };
        let mut job = Job::default();
        accepted(ditask.layout().and_then(|layout| layout.apply_to(&mut job)).and_then(|()| plan(&job)));
    }
}
