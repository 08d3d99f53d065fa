//! Works out what only Docker knows of a launch's end, and keeps it in the record, which outlasts the containers.

use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use bollard::query_parameters::LogsOptions;
use futures_util::StreamExt;
use futures_util::future::join_all;
use jiff::Timestamp;
use runyard_backend::request::{LOG_FLAG, shell_line, text};
use runyard_backend::{Launched, Result};
use runyard_core::cause::{Cause, CauseKind, exit};
use runyard_core::log_failure;
use runyard_core::state::{Outcome, State};
use runyard_core::units::{Memory, Span};
use runyard_record::read_json;
use serde_json::json;

use super::containers::{Container, label};
use super::daemon::{Daemon, unless_gone};

const LINES_KEPT: u32 = 200;
const DROP_ENTRY_POINT: &str = "if it does not run its arguments, leave it out with `-o entrypoint=false`";

/// How one container stands.
#[derive(Debug, Default)]
struct ContainerEnd {
    node: String,
    is_running: bool,
    /// None if it runs, or was never started.
    finished: Option<Timestamp>,
    status: i64,
    out_of_memory: bool,
    memory_limit: Option<Memory>,
    /// The image's own, if it was kept.
    entry_point: Option<String>,
}

/// Like [`outcome`], and keeps it in the record with the containers' logs.
pub(super) async fn examine(
    daemon: &Daemon,
    run: &Launched,
    containers: &[Container],
) -> Result<Option<Outcome>> {
    keep_logs(daemon, run, containers).await;
    let (outcome, path) =
        (outcome(daemon, run, containers).await?, run.record.docker_report(run.header.launch.number));
    // The record may be read-only.
    log_failure!(
        write_once(&path, json!(outcome).to_string().as_bytes()),
        "this client's finding is not kept"
    );
    Ok(read_json(&path).unwrap_or(outcome))
}

/// The first client to examine a launch decides, since a later one may find containers that the first has killed.
pub(super) async fn outcome(
    daemon: &Daemon,
    run: &Launched,
    containers: &[Container],
) -> Result<Option<Outcome>> {
    let ends = join_all(containers.iter().map(|container| end_of(daemon, run, container))).await;
    let ends: Vec<ContainerEnd> = ends.into_iter().filter_map(Result::transpose).collect::<Result<_>>()?;
    let timeout = run.record.plan()?.placement.gather_timeout;
    let outcome = explain(&run.record.state()?, &ends, timeout).map(Outcome::Failed);
    Ok(read_json(&run.record.docker_report(run.header.launch.number)).unwrap_or(outcome))
}

async fn end_of(daemon: &Daemon, run: &Launched, container: &Container) -> Result<Option<ContainerEnd>> {
    let inspected =
        unless_gone(daemon.api.inspect_container(&container.id, None).await, "inspect a container")?;
    Ok(inspected.map(|inspected| {
        let state = inspected.state.unwrap_or_default();
        let is_running = state.running == Some(true);
        let limit = inspected.host_config.and_then(|config| u64::try_from(config.memory?).ok());
        let is_the_images = |words: &Vec<String>| {
            words.first().is_some_and(|program| !program.starts_with(&text(run.record.dir())))
        };
        ContainerEnd {
            node: container.label(label::NODE).to_owned(),
            is_running,
            // Docker writes "never" as the year 1.
            finished: state
                .finished_at
                .and_then(|time| time.parse().ok())
                .filter(|time| *time > Timestamp::UNIX_EPOCH),
            status: state.exit_code.unwrap_or_default(),
            out_of_memory: state.oom_killed == Some(true),
            memory_limit: limit.filter(|bytes| *bytes > 0).map(Memory),
            entry_point: inspected
                .config
                .and_then(|config| config.entrypoint)
                .filter(is_the_images)
                .map(shell_line),
        }
    }))
}

fn explain(state: &State, ends: &[ContainerEnd], timeout: Span) -> Option<Cause> {
    if let Some(end) = ends.iter().find(|end| end.out_of_memory && end.status == i64::from(exit::KILLED)) {
        let advice = end.memory_limit.map(|limit| format!(" at its limit of {limit}; raise --memory"));
        let message =
            format!("the container of {} ran out of memory{}", end.node, advice.unwrap_or_default());
        return Some(Cause::new(CauseKind::Oom, message).on(&end.node));
    }
    if state.progress.started.is_some() || state.cancel || state.progress.outcome == Some(Outcome::Cancelled)
    {
        return None;
    }
    let failed =
        |end: &ContainerEnd, message: String| Some(Cause::new(CauseKind::Start, message).on(&end.node));
    if let Some(end) = ends.iter().find(|end| !end.is_running && end.finished.is_none()) {
        return failed(end, format!("the submission was cut short before {} was started", end.node));
    }
    // Agents that gave up on a missing node have left too, and are not to blame.
    let first_to_stop = ends.iter().filter(|end| !end.is_running).min_by_key(|end| end.finished);
    if let Some(end) = first_to_stop.filter(|_| state.progress.outcome.is_none()) {
        let advice =
            end.entry_point.as_ref().map(|line| format!("; its entry point is `{line}`: {DROP_ENTRY_POINT}"));
        let (node, status, advice) = (&end.node, end.status, advice.unwrap_or_default());
        return failed(
            end,
            format!("the container of {node} exited with status {status} before the run began{advice}"),
        );
    }
    let leads = |end: &ContainerEnd| state.lease.as_ref().is_some_and(|lease| lease.name == end.node);
    let (end, line) = ends
        .iter()
        .filter(|end| end.is_running && !leads(end))
        .find_map(|end| Some((end, end.entry_point.as_ref()?)))?;
    failed(
        end,
        format!(
            "the entry point `{line}` has not started the agent on {} within {timeout}; raise `-o gather_timeout`, or, \
             {DROP_ENTRY_POINT}",
            end.node
        ),
    )
}

/// Keeps what the containers printed outside of any worker. Losing it must not hold up their removal.
pub(super) async fn keep_logs(daemon: &Daemon, run: &Launched, containers: &[Container]) {
    let read = async |container: &Container| {
        let tail =
            if container.command.contains(LOG_FLAG) { "all".to_owned() } else { LINES_KEPT.to_string() };
        let options = LogsOptions { stdout: true, stderr: true, tail, ..Default::default() };
        let (mut pieces, mut bytes) = (daemon.api.logs(&container.id, Some(options)).boxed(), Vec::new());
        while let Some(Ok(piece)) = pieces.next().await {
            bytes.extend(piece.into_bytes());
        }
        let node = container.label(label::NODE);
        String::from_utf8_lossy(&bytes).lines().map(|line| format!("{node}: {line}\n")).collect::<String>()
    };
    let mut containers: Vec<&Container> = containers.iter().collect();
    // A cause shows the end of this log, so those that stopped by themselves go last.
    containers.sort_by_key(|container| (!container.is_running, container.label(label::NODE)));
    let log = join_all(containers.into_iter().map(read)).await.concat();
    if !log.is_empty()
        && let Err(error) = write_once(&run.record.backend_log(run.header.launch.number), log.as_bytes())
        && error.kind() != io::ErrorKind::AlreadyExists
    {
        tracing::debug!(%error, "cannot keep the containers' logs");
    }
}

fn write_once(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut draft = tempfile::Builder::new()
        .permissions(std::fs::Permissions::from_mode(0o644))
        .tempfile_in(path.parent().unwrap_or(path))?;
    draft.write_all(bytes)?;
    runyard_record::sync(draft.as_file())?;
    Ok(draft.persist_noclobber(path).map(drop)?)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn stopped(node: &str, second: i64, status: i64) -> ContainerEnd {
        ContainerEnd {
            node: node.into(),
            finished: Timestamp::from_second(second).ok(),
            status,
            ..ContainerEnd::default()
        }
    }

    fn explained(started: bool, ends: &[ContainerEnd]) -> Option<(CauseKind, String)> {
        let mut state = State::default();
        state.progress.started = started.then_some(Timestamp::UNIX_EPOCH);
        explain(&state, ends, Span(Duration::from_secs(9))).map(|cause| (cause.kind, cause.node.unwrap()))
    }

    #[test]
    fn memory_is_blamed_only_for_a_container_that_it_killed() {
        let greedy = |status| ContainerEnd { out_of_memory: true, ..stopped("b", 2, status) };
        assert_eq!(explained(true, &[stopped("a", 1, 125), greedy(137)]), Some((CauseKind::Oom, "b".into())));
        assert_eq!(explained(true, &[greedy(125)]), None);
        assert_eq!(explained(true, &[stopped("a", 1, 137)]), None);
    }

    #[test]
    fn before_the_run_begins_the_first_to_stop_is_blamed() {
        let waiting = ContainerEnd {
            node: "c".into(),
            is_running: true,
            entry_point: Some("init".into()),
            ..ContainerEnd::default()
        };
        let ends = [waiting, stopped("a", 2, 1), stopped("b", 1, 0)];
        assert_eq!(explained(false, &ends), Some((CauseKind::Start, "b".into())));
        assert_eq!(explained(false, &ends[..1]), Some((CauseKind::Start, "c".into())));
    }
}
