//! Job files and manifests, and the small languages within them.

use std::fmt::{Debug, Display};
use std::path::Path;
use std::str::FromStr;

use runyard_compat::kubeflow::{self, KubeflowManifests, NodeKind};
use runyard_core::job::{
    Batch, Boost, ItemRange, Mount, Nodes, NumaBinding, Procs, RestartScope, Restarts, Retries, Shape,
    Signal, Spares, Status, parse_axis,
};
use runyard_core::plan::Placement;
use runyard_core::template::{ItemCommand, Template};
use runyard_core::units::{Amount, Memory, Span};
use runyard_core::yaml::Source;
use runyard_core::{Invalid, Job, Plan, limits};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{accepted, flags, sections};
use runyard_backend::options::{Kind, OptionSpec, resolve};

/// What agents read from the record is what was planned.
pub fn plan(job: &Job) -> Result<Plan, Invalid> {
    let plan = Plan::new(job, "run-1", Placement::new(Path::new("/work"), Path::new("/o'ut put"))?)?;
    assert_eq!(serde_json::from_str::<Plan>(&serde_json::to_string(&plan).unwrap()).unwrap(), plan);
    assert!((1..=limits::NODES).contains(&plan.nodes()));
    Ok(plan)
}

fn reads_back<T: FromStr<Err = String> + Display + Debug + PartialEq + Serialize + DeserializeOwned>(
    text: &str,
) {
    let Ok(value) = text.parse::<T>() else { return };
    assert_eq!(value.to_string().parse().as_ref(), Ok(&value));
    assert_eq!(serde_json::from_value::<T>(serde_json::to_value(&value).unwrap()).unwrap(), value);
}

pub fn scalars(input: &[u8]) {
    let checks = [
        reads_back::<Span>,
        reads_back::<Memory>,
        reads_back::<Amount>,
        reads_back::<Nodes>,
        reads_back::<Procs>,
        reads_back::<Spares>,
        reads_back::<Status>,
        reads_back::<Restarts>,
        reads_back::<RestartScope>,
        reads_back::<Signal>,
        reads_back::<NumaBinding>,
        reads_back::<Mount>,
        reads_back::<ItemRange>,
        reads_back::<Batch>,
        reads_back::<Retries>,
        reads_back::<Boost>,
    ];
    for text in String::from_utf8_lossy(input).lines().take(16) {
        checks.iter().for_each(|check| check(text));
        if let Ok(shape) = text.parse::<Shape>() {
            assert_eq!(format!("{}x{}", shape.nodes, shape.procs).parse(), Ok(shape));
        }
        if let Ok((name, values)) = parse_axis(text) {
            assert_eq!(format!("{name}={}", values.join(",")), text);
        }
    }
}

pub fn job(input: &[u8]) {
    let source = Source::new("job.yaml", String::from_utf8_lossy(input));
    let Some(mut job) = accepted(source.parse::<Job>()) else { return };
    if let Some(points) = accepted(job.points().map_err(|invalid| source.locate(invalid))) {
        assert!(points.len() <= limits::GRID_POINTS);
        accepted(job.unused_grid_names());
        job = job.at(&points[0]);
    }
    accepted(plan(&job).map_err(|invalid| source.locate(invalid)));
}

pub fn template(input: &[u8]) {
    const ITEM: &str = "\u{1}$(item)";
    let text = String::from_utf8_lossy(input).replace(['\0', '\u{1}'], "");
    assert_eq!(Template::of_item(&text).fill(b"{}"), Template::without_item(&text).fill(b""));
    let job = serde_json::json!({"tasks": {"map": {"command": text, "lines": "items"}}});
    let Some(plan) = accepted(plan(&serde_json::from_value(job).unwrap())) else { return };
    let filled = accepted(ItemCommand::of(&plan.tasks.unwrap().stages[0]).fill(&[ITEM.as_bytes()]));
    assert!(text == "{}" || filled.is_none_or(|it| !it.arguments[2].contains(&1)), "a shell reads an item");
}

/// The text is tried as `-o NAME=TEXT` of each kind, and as sbatch's flags.
pub fn options(input: &[u8]) {
    use Kind::*;
    let text = String::from_utf8_lossy(input);
    for kind in [Text, Flag, Integer, Duration, Size, List, Map, Yaml, Words] {
        let specs = [OptionSpec::new("flags", kind, "")];
        let given = [("flags".to_owned(), text.as_ref().into())].into();
        let Some(resolved) = accepted(resolve("slurm", &specs, &given)) else { continue };
        // A plan's options, written into a job file, mean the same.
        assert!(kind == Yaml || resolve("slurm", &specs, &resolved).as_ref() == Ok(&resolved));
        if kind == Words {
            let mut plan = plan(&Job::new(["true"])).unwrap();
            plan.options = resolved;
            let Some(flags) = accepted(flags::for_nodes(&plan, 2, &plan.roles[0].resources)) else { return };
            assert_eq!(flags["nodes"].as_deref(), Some("2"));
            let mut lines =
                flags.iter().filter_map(|(name, value)| accepted(flags::directive(name, value.as_deref())));
            assert!(lines.all(|line| !line.contains('\n')), "a flag ends its #SBATCH line");
        }
    }
}

pub fn items(input: &[u8]) {
    let Some(list) = accepted(runyard_core::items::of_lines(input, "list")) else { return };
    for item in runyard_tasks::items::split(&list) {
        assert!(!item.trim_ascii().is_empty() && item.len() <= limits::ITEM_BYTES);
        assert!(!item.contains(&b'\n') && !item.ends_with(b"\r") && !item.starts_with("\u{feff}".as_bytes()));
    }
}

pub fn kubeflow(input: &[u8]) {
    let [text, flags] = sections(input);
    let source = Source::new("manifest.yaml", text);
    let flags = Source::new("flags", flags).parse().unwrap_or_default();
    let translate = || {
        let manifests = KubeflowManifests::read(std::slice::from_ref(&source))?;
        let wanted = manifests.train_job.runtime_ref()?;
        let runtime = manifests.runtime(&wanted).map_or_else(|| manifests.stock_runtime(&wanted), Ok)?;
        for target in [NodeKind::Controller, NodeKind::Pods, NodeKind::Containers, NodeKind::Hosts] {
            let translated = kubeflow::translate(&manifests.train_job, &runtime, target, &flags);
            accepted(translated.and_then(|translation| plan(&translation.job)));
        }
        Ok(())
    };
    accepted(translate());
}
