//! A sweep's points as rows: a table for people, and CSV for programs.

use std::io;

use serde_json::Value;

use crate::cli::print;
use crate::{PointStatus, SweepStatus};

const TABLE_METRICS: usize = 8;
const CELL_CHARS: usize = 60;

fn names(status: &SweepStatus) -> impl Iterator<Item = &String> {
    status.points.iter().take(1).flat_map(|point| point.values.keys())
}

pub(super) fn in_full(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

fn in_brief(value: &Value) -> String {
    match value.as_f64().filter(|_| value.is_f64()) {
        Some(number) => format!("{number:.5e}")
            .parse::<f64>()
            .map_or_else(|_| in_full(value), |short| format!("{short:?}")),
        None => in_full(value),
    }
}

fn cause(point: &PointStatus) -> Option<&str> {
    let run = point.run.as_ref()?;
    let cause = run.cause.as_ref().map(|cause| &cause.message).or(run.reason.as_ref());
    cause.map(String::as_str).or(point.metrics_incomplete.then_some("its last metrics were lost"))
}

pub(in crate::cli) fn table(status: &SweepStatus) -> io::Result<()> {
    let mut metrics = Vec::from_iter(status.metrics());
    if metrics.len() > TABLE_METRICS {
        print::note(&format!("{} more metrics are in --csv and --json", metrics.len() - TABLE_METRICS));
        metrics.truncate(TABLE_METRICS);
    }
    let has_causes = status.points.iter().any(|point| cause(point).is_some());
    let mut header = vec!["RUN".to_owned()];
    header.extend(names(status).cloned().chain(["STATE", "TIME"].map(String::from)));
    let mixes_code = status.mixes_code();
    header.extend(mixes_code.then(|| "CODE".to_owned()));
    header.extend(metrics.iter().copied().chain(has_causes.then_some("CAUSE")).map(String::from));
    let row = |point: &PointStatus| {
        let run = point.run.as_ref();
        let mut row = vec![run.map_or("-".to_owned(), |run| run.id.clone())];
        row.extend(point.values.values().cloned());
        row.extend([
            point.state(),
            run.and_then(|run| run.elapsed()).map(print::duration).unwrap_or_default(),
        ]);
        row.extend(mixes_code.then(|| point.versions()));
        row.extend(metrics.iter().map(|name| point.metrics.get(*name).map(in_brief).unwrap_or_default()));
        row.extend(cause(point).map(String::from));
        row.iter().map(|cell| cell.chars().take(CELL_CHARS).collect()).collect()
    };
    print::table([header].into_iter().chain(status.points.iter().map(row)))
}

pub(in crate::cli) fn csv(status: &SweepStatus) -> io::Result<()> {
    let metrics = status.metrics();
    let mut header = Vec::from(["id", "state", "exit_code", "seconds", "output_dir"].map(String::from));
    let mixes_code = status.mixes_code();
    let has_gaps = status.points.iter().any(|point| point.metrics_incomplete);
    header.extend(mixes_code.then(|| "code".to_owned()));
    header.extend(has_gaps.then(|| "metrics_incomplete".to_owned()));
    let columns = names(status)
        .map(|name| ("grid.", name.as_str()))
        .chain(metrics.iter().map(|name| ("metric.", *name)));
    for (prefix, name) in columns {
        let mut name = name.to_owned();
        while header.contains(&name) {
            name.insert_str(0, prefix);
        }
        header.push(name);
    }
    let row = |point: &PointStatus| {
        let run = point.run.as_ref();
        let own = [
            run.map(|run| run.id.clone()),
            Some(point.state()),
            run.and_then(|run| run.exit_code).map(|code| code.to_string()),
            run.and_then(|run| run.elapsed()).map(|time| format!("{:.3}", time.as_secs_f64())),
            run.map(|run| run.output_dir.display().to_string()),
        ];
        let logged = metrics.iter().map(|name| point.metrics.get(*name).map(in_full).unwrap_or_default());
        own.map(Option::unwrap_or_default)
            .into_iter()
            .chain(mixes_code.then(|| point.versions()))
            .chain(has_gaps.then(|| point.metrics_incomplete.to_string()))
            .chain(point.values.values().cloned())
            .chain(logged)
            .collect()
    };
    let mut writer = csv::Writer::from_writer(Vec::new());
    for row in [header].into_iter().chain(status.points.iter().map(row)) {
        writer.write_record(row.into_iter().map(as_text))?;
    }
    io::Write::write_all(&mut io::stdout(), &writer.into_inner().map_err(|error| error.into_error())?)
}

/// A spreadsheet would run a cell that starts like a formula.
fn as_text(cell: String) -> String {
    let is_formula = cell.starts_with(['=', '+', '-', '@', '\t', '\r']) && cell.parse::<f64>().is_err();
    if is_formula { format!("'{cell}") } else { cell }
}
