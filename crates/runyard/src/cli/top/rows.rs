//! The cells of `top`'s tables, live or in a snapshot.

use runyard_core::plan::DEFAULT_ROLE;
use runyard_core::steps::step_time;
use runyard_core::usage::{NodeUsage, Total, Usage, WorkerUsage};
use runyard_record::OutputLine;

use crate::cli::print::{self, mebibytes};
use crate::{Activity, NodeActivity, Status};

pub const RUNS: [&str; 13] = [
    "RUN",
    "STATE",
    "TIME",
    "TASKS",
    "STEP",
    "STEP TIME",
    "CPU",
    "MEMORY",
    "GPU",
    "GPU MEMORY",
    "RESTARTS",
    "BACKEND",
    "CAUSE",
];
pub const NODES: [&str; 7] = ["NODE", "ATTEMPT", "CPU", "MEMORY", "GPU", "GPU MEMORY", "WHOLE MACHINE"];
/// What a worker's first cell starts with.
pub const INDENT: &str = "  ";

pub fn run(status: &Status, total: Option<Total>) -> [String; 13] {
    let [cpu, memory, gpu, gpu_memory] = total.map(figures).unwrap_or_default();
    let cause = status.cause.as_ref().map(|cause| &cause.message).or(status.reason.as_ref());
    let cause = cause.or(status.stall.as_ref().map(|stall| &stall.message));
    let tasks = status
        .tasks
        .as_ref()
        .map(|task_counts| format!("{}/{}", task_counts.counts.ended(), task_counts.counts.total));
    [
        status.id.clone(),
        if status.stalled { "stalled".to_owned() } else { status.state.to_string() },
        status.elapsed().map(print::duration).unwrap_or_default(),
        tasks.unwrap_or_default(),
        status.step.map(|step| step.to_string()).unwrap_or_default(),
        status.step_seconds.map(step_time).unwrap_or_default(),
        cpu,
        memory,
        gpu,
        gpu_memory,
        status.restarts.to_string(),
        status.backend.clone(),
        cause.cloned().unwrap_or_default(),
    ]
}

/// Each node, and below it its workers.
pub fn nodes(activity: &Activity) -> Vec<[String; 7]> {
    let mut rows = Vec::new();
    for each in &activity.nodes {
        rows.push(node(each));
        if let Some(usage) = &each.usage {
            rows.extend(usage.workers.iter().map(|each| worker(each, usage, activity.role_of(each.rank))));
        }
    }
    rows
}

fn node(node: &NodeActivity) -> [String; 7] {
    let Some(usage) = &node.usage else {
        let why = if node.lost { "lost" } else { "no sample" };
        return [&node.name, "", why, "", "", "", ""].map(String::from);
    };
    let [cpu, memory, gpu, mut gpu_memory] = figures(Total::of([usage]));
    let room: u64 = usage.gpus.iter().filter_map(|gpu| gpu.total_mib.map(u64::from)).sum();
    if room > 0 && !gpu_memory.is_empty() {
        gpu_memory += &format!(" of {}", mebibytes(room));
    }
    let NodeUsage { cpu: busy, cpus, mib, total_mib } = usage.machine;
    let (used, total) = (mebibytes(mib.into()), mebibytes(total_mib.into()));
    let machine = format!("{:.1} of {cpus} CPUs, {used} of {total}", f64::from(busy) / 100.0);
    [node.name.clone(), String::new(), cpu, memory, gpu, gpu_memory, machine]
}

fn worker(worker: &WorkerUsage, node: &Usage, role: Option<&str>) -> [String; 7] {
    let gpu = node.gpus.iter().find(|gpu| Some(gpu.index) == worker.gpu);
    let [cpu, memory, gpu, gpu_memory] = figures(Total {
        cpu: worker.cpu.into(),
        mib: worker.mib.into(),
        gpu_busy: gpu.and_then(|gpu| gpu.busy).map(u64::from),
        gpu_mib: worker.gpu_mib.map(u64::from),
    });
    let role = role.filter(|role| *role != DEFAULT_ROLE).map(|role| format!(" ({role})")).unwrap_or_default();
    let name = format!("{INDENT}rank {}{role}", worker.rank);
    [name, worker.attempt.to_string(), cpu, memory, gpu, gpu_memory, String::new()]
}

fn figures(total: Total) -> [String; 4] {
    let percent = |figure: u64| format!("{figure}%");
    let (gpu, gpu_memory) = (total.gpu_busy.map(percent), total.gpu_mib.map(mebibytes));
    [percent(total.cpu), mebibytes(total.mib), gpu.unwrap_or_default(), gpu_memory.unwrap_or_default()]
}

pub fn output(line: &OutputLine) -> String {
    format!("[{}] {}", line.origin.rank, print::visible(&line.text))
}
