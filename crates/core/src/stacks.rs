//! Where each worker is, with workers that are in the same place grouped together.

use std::collections::HashMap;
use std::fmt;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

/// Files of PyTorch in which a worker is waiting for others.
const COLLECTIVES: [&str; 3] = ["/torch/distributed/", "/torch/nn/parallel/", "/torch/autograd/"];
const DATA_LOADER: &str = "/torch/utils/data/dataloader.py";
const LIBRARIES: [&str; 4] = ["/site-packages/", "/dist-packages/", "/lib/python3", "<frozen "];
const RUNS_NAMED: usize = 8;

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Frame {
    pub function: String,
    pub file: String,
    pub line: Option<u32>,
}

impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}", self.function, self.file)?;
        self.line.iter().try_for_each(|line| write!(f, ":{line}"))?;
        f.write_str(")")
    }
}

/// The first stack in what Python's `faulthandler` has written: lines such as `  File "train.py", line 7 in main`.
pub fn frames_in(dump: &str) -> impl Iterator<Item = Frame> {
    let frame = |line: &str| {
        let (file, rest) = line.strip_prefix("  File \"")?.rsplit_once("\", line ")?;
        let (number, function) = rest.split_once(" in ")?;
        Some(Frame { function: function.to_owned(), file: file.to_owned(), line: number.parse().ok() })
    };
    dump.lines().skip_while(move |line| frame(line).is_none()).map_while(frame)
}

/// What the kernel says of a worker's process.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Condition {
    /// Running or sleeping.
    #[default]
    Alive,
    /// By SIGSTOP or a debugger.
    Stopped,
    /// In a call that no signal interrupts, such as a read from a file server that is away.
    InKernel,
    /// It has no process yet.
    InSetup,
    Preloading,
    /// Its node did not answer.
    Unknown,
}

/// The collective that a rank is at, by PyTorch's flight recorder: its oldest unfinished one, or else its last.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Collective {
    pub group: String,
    pub number: u64,
    pub name: String,
    pub is_finished: bool,
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = if self.is_finished { "has finished" } else { "waits in" };
        write!(f, "{state} collective {} of process group {} ({})", self.number, self.group, self.name)
    }
}

/// The main thread of one or more workers.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stack {
    pub ranks: Vec<u32>,
    pub condition: Condition,
    /// Python's, the innermost first. Empty for other programs.
    pub frames: Vec<Frame>,
    /// The native frames below those, in the first of `ranks`. They need py-spy.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub native: Vec<Frame>,
    /// Of the DataLoader's process that it waits for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub loader: Vec<Frame>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub collective: Option<Collective>,
}

/// Such as `in recv (ssl.py:12), called from load (train.py:42)`.
fn place(innermost: &Frame, frames: &[Frame]) -> String {
    let own = frames.iter().find(|frame| !LIBRARIES.iter().any(|folder| frame.file.contains(folder)));
    let short = |frame: &Frame| Frame {
        file: frame.file.rsplit('/').next().unwrap_or_default().to_owned(),
        ..frame.clone()
    };
    match own.filter(|own| *own != innermost) {
        Some(own) => format!("in {}, called from {}", short(innermost), short(own)),
        None => format!("in {}", short(innermost)),
    }
}

impl Stack {
    /// NCCL's collectives return at once, so on a GPU only the flight recorder shows that a rank waits in one.
    pub fn is_in_collective(&self) -> bool {
        self.collective.as_ref().is_some_and(|collective| !collective.is_finished)
            || self
                .frames
                .first()
                .is_some_and(|frame| COLLECTIVES.iter().any(|folder| frame.file.contains(folder)))
    }

    /// The frame in which it waits for a process of a DataLoader.
    pub fn wait_for_loader(&self) -> Option<&Frame> {
        self.frames
            .iter()
            .find(|frame| frame.file.ends_with(DATA_LOADER) && frame.function == "_try_get_data")
    }

    /// Such as `in recv (ssl.py:12), called from load (train.py:42)`.
    pub fn whereabouts(&self) -> String {
        let loader = self.wait_for_loader();
        let place = match self.loader.first() {
            Some(innermost) => Some(format!("which is {}", place(innermost, &self.loader))),
            None => loader.or(self.frames.first()).map(|innermost| place(innermost, &self.frames)),
        };
        let condition = match self.condition {
            Condition::Alive if place.is_none() => Some("alive, with no Python stack to show"),
            Condition::Alive => loader.map(|_| "waiting for a worker of a DataLoader"),
            Condition::Stopped => Some("stopped by a signal such as SIGSTOP"),
            Condition::InKernel => Some("blocked in the kernel"),
            Condition::InSetup => Some("not started: the setup lines are still running"),
            Condition::Preloading => Some("not started: the modules to preload are still being imported"),
            Condition::Unknown => Some("on a node that did not answer"),
        };
        condition.map(str::to_owned).into_iter().chain(place).join(", ")
    }

    /// Such as `ranks 0-2, 5`.
    pub fn who(&self) -> String {
        let run = |ranks: &[u32]| match ranks {
            [first, .., last] => format!("{first}-{last}"),
            _ => ranks[0].to_string(),
        };
        let mut runs: Vec<String> =
            self.ranks.chunk_by(|a, b| a + 1 == *b).take(RUNS_NAMED + 1).map(run).collect();
        if runs.len() > RUNS_NAMED {
            runs[RUNS_NAMED] = format!("... ({} in all)", self.ranks.len());
        }
        format!("rank{} {}", if self.ranks.len() == 1 { "" } else { "s" }, runs.join(", "))
    }

    /// Such as `ranks 0-2 are in all_reduce (...)`.
    pub fn sentence(&self) -> String {
        format!("{} {} {}", self.who(), if self.ranks.len() == 1 { "is" } else { "are" }, self.whereabouts())
    }
}

/// Joins equal stacks. The most suspect group comes first.
pub fn group(stacks: impl IntoIterator<Item = Stack>) -> Vec<Stack> {
    let mut groups: HashMap<_, Stack> = HashMap::new();
    for stack in stacks.into_iter().filter(|stack| !stack.ranks.is_empty()).sorted_by_key(|it| it.ranks[0]) {
        let key = (stack.condition, stack.frames.clone(), stack.loader.clone(), stack.collective.clone());
        groups.entry(key).and_modify(|group| group.ranks.extend(&stack.ranks)).or_insert(stack);
    }
    let mut groups: Vec<Stack> = groups.into_values().collect();
    groups.iter_mut().for_each(|group| group.ranks.sort_unstable());
    groups.sort_by_key(|group| (innocence(group), group.ranks[0]));
    groups
}

/// A worker that cannot run holds up the others, and so does one that never came to their collective.
fn innocence(group: &Stack) -> (bool, bool, usize) {
    (group.condition == Condition::Alive, group.is_in_collective(), group.ranks.len())
}

/// Of what [`group`] returned, the one that stands out, if one does.
pub fn odd_one(groups: &[Stack]) -> Option<&Stack> {
    match groups {
        [first, ..] if first.condition != Condition::Alive => Some(first),
        [first, second, ..] => (innocence(first) < innocence(second)).then_some(first),
        [only] => (only.ranks.len() == 1).then_some(only),
        [] => None,
    }
}

/// One line on what [`group`] returned: the odd one out, and where most of the others are.
pub fn summary(groups: &[Stack]) -> String {
    let odd = odd_one(groups);
    let most = groups.iter().skip(usize::from(odd.is_some())).max_by_key(|group| group.ranks.len());
    match (odd, most) {
        (Some(odd), Some(most)) => format!("{}, while {}", odd.sentence(), most.sentence()),
        (None, Some(most)) if groups.len() > 1 => {
            format!("no rank stands out among {} different stacks; {}", groups.len(), most.sentence())
        }
        (Some(only), None) | (None, Some(only)) => only.sentence(),
        (None, None) => "no worker is running".to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const REDUCING: &str = "/env/site-packages/torch/distributed/distributed_c10d.py";

    #[test]
    fn only_the_first_stack_of_a_dump_is_read() {
        let one = "Stack (most recent call first):\n  File \"a \"b\", line 1.py\", line 7 in load\n  File \"t.py\", line ??? in <module>\n";
        let frames: Vec<String> = frames_in(&one.repeat(2)).map(|frame| frame.to_string()).collect();
        assert_eq!(frames, ["load (a \"b\", line 1.py:7)", "<module> (t.py)"]);
    }

    fn stack(rank: u32, function: &str, file: &str) -> Stack {
        let frame = |function: &str, file: &str| Frame {
            function: function.into(),
            file: file.into(),
            line: Some(7),
        };
        let frames = vec![frame(function, file), frame("main", "/code/train.py")];
        Stack { ranks: vec![rank], frames, ..Stack::default() }
    }

    fn odd(stacks: impl IntoIterator<Item = Stack>) -> Option<String> {
        odd_one(&group(stacks)).map(Stack::sentence)
    }

    #[test]
    fn the_smallest_group_is_the_odd_one() {
        let stacks =
            [0, 1, 2, 3].map(|rank| stack(rank, if rank == 2 { "load" } else { "wait" }, "/code/a.py"));
        assert_eq!(group(stacks.clone())[1].who(), "ranks 0-1, 3");
        assert_eq!(odd(stacks).unwrap(), "rank 2 is in load (a.py:7)");
    }

    #[test]
    fn of_two_the_one_outside_the_collective_is_odd() {
        let reading = stack(1, "recv", "/usr/lib/python3.12/ssl.py");
        assert_eq!(
            odd([stack(0, "all_reduce", REDUCING), reading]).unwrap(),
            "rank 1 is in recv (ssl.py:7), called from main (train.py:7)"
        );
    }

    #[test]
    fn a_wait_for_a_data_loader_is_called_that() {
        let mut waiting = stack(0, "_try_get_data", "/env/site-packages/torch/utils/data/dataloader.py");
        waiting.frames.insert(0, stack(0, "select", "/usr/lib/python3.12/selectors.py").frames.remove(0));
        assert!(
            waiting
                .sentence()
                .starts_with("rank 0 is waiting for a worker of a DataLoader, in _try_get_data")
        );
    }

    #[test]
    fn a_stopped_worker_is_odd_whatever_its_stack() {
        let stopped = Stack { condition: Condition::Stopped, ..stack(1, "all_reduce", REDUCING) };
        assert!(odd([stack(0, "load", "a.py"), stopped]).unwrap().starts_with("rank 1 is stopped"));
    }

    #[test]
    fn the_flight_recorder_tells_apart_ranks_with_the_same_stack() {
        let at = |rank, number, is_finished| Stack {
            collective: Some(Collective {
                group: "0".into(),
                number,
                name: "nccl:all_reduce".into(),
                is_finished,
            }),
            ..stack(rank, "item", "a.py")
        };
        assert!(odd([at(0, 8, false), at(1, 7, true)]).unwrap().starts_with("rank 1 is"));
    }

    #[test]
    fn nobody_is_blamed_without_a_reason() {
        assert_eq!(odd([0, 1].map(|rank| stack(rank, "all_reduce", REDUCING))), None);
        assert_eq!(odd([stack(0, "a", "a.py"), stack(1, "b", "a.py")]), None);
    }
}
