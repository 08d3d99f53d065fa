//! What squeue and sacct print, as jobs.

/// Slurm's largest `MaxArraySize`.
pub(super) const MOST_ELEMENTS: usize = 4_000_001;

#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct SlurmJob {
    /// Of the whole job, if this is one part of it.
    pub id: String,
    pub state: String,
    pub reason: String,
    pub ended: Option<i64>,
    /// A job's script, or a step's name.
    pub label: String,
}

impl SlurmJob {
    pub fn has_ended(&self) -> bool {
        let ends = [
            "COMPLETED",
            "FAILED",
            "CANCELLED",
            "TIMEOUT",
            "NODE_FAIL",
            "PREEMPTED",
            "OUT_OF_MEMORY",
            "BOOT_FAIL",
            "DEADLINE",
        ];
        ends.contains(&self.state.as_str())
    }
}

pub(super) fn fields<const N: usize>(reply: &str) -> impl Iterator<Item = [&str; N]> {
    reply.lines().filter_map(|line| line.splitn(N, '|').map(str::trim).collect::<Vec<_>>().try_into().ok())
}

/// `label_of` names an array's element, given the array's script and its index.
pub(super) fn queue(reply: &str, label_of: impl Fn(&str, usize) -> Option<String>) -> Vec<SlurmJob> {
    let job = |[id, whole, state, reason, ended, preempted, array, index, label]: [&str; 9]| {
        // Until an element starts, its own id is the whole array's.
        let element = index.parse().ok().and_then(|index| label_of(label, index));
        let id = if whole.parse::<u64>().is_ok_and(|whole| whole > 0) { whole } else { id };
        // Slurm does not call a job preempted that has ended within its grace time.
        let gave_way = ["COMPLETED", "FAILED"].contains(&state) && preempted.parse::<i64>().is_ok();
        SlurmJob {
            id: if element.is_some() { format!("{array}_{index}") } else { id.to_owned() },
            state: if gave_way { "PREEMPTED" } else { state }.to_owned(),
            reason: reason.to_owned(),
            ended: ended.parse().ok(),
            label: element.unwrap_or_else(|| label.to_owned()),
        }
    };
    // In a federation, that is a cluster's copy of a job that another cluster runs.
    fields(reply).map(job).filter(|job| job.state != "REVOKED").collect()
}

pub(super) fn steps(reply: &str) -> Vec<SlurmJob> {
    let step = |[id, label]: [&str; 2]| SlurmJob {
        id: id.to_owned(),
        state: "RUNNING".to_owned(),
        label: label.to_owned(),
        ..Default::default()
    };
    fields(reply).map(step).collect()
}

pub(super) fn accounts(reply: &str) -> Vec<SlurmJob> {
    let job = |id: String, state: &str, ended: &str| SlurmJob {
        id,
        // As in `CANCELLED by 1000`.
        state: state.split(' ').next().unwrap_or(state).to_owned(),
        ended: ended.parse().ok(),
        ..Default::default()
    };
    let jobs = |[raw, shown, state, ended]: [&str; 4]| {
        let ids = if shown.contains('_') { expand(shown) } else { vec![raw.to_owned()] };
        ids.into_iter().map(|id| job(id, state, ended)).collect::<Vec<_>>()
    };
    fields(reply).flat_map(jobs).collect()
}

/// The ids in sacct's `7_3`, or in its `7_[0-2,5%4]` for elements that never started.
fn expand(ids: &str) -> Vec<String> {
    let Some((array, indexes)) = ids.split_once('_') else { return Vec::new() };
    let ranges = indexes.trim_start_matches('[').split(['%', ']']).next().unwrap_or_default().split(',');
    let range = |range: &str| {
        let (range, step) = range.split_once(':').unwrap_or((range, "1"));
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some((first.parse::<u32>().ok()?..=last.parse().ok()?).step_by(step.parse::<usize>().ok()?.max(1)))
    };
    ranges.filter_map(range).flatten().take(MOST_ELEMENTS).map(|index| format!("{array}_{index}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_of_elements_are_expanded() {
        assert_eq!(expand("7_3"), ["7_3"]);
        assert_eq!(expand("7_[0-1,4-8:4%2]"), ["7_0", "7_1", "7_4", "7_8"]);
        assert_eq!(expand("7+1"), [""; 0]);
    }
}
