//! Reads the numbers that a worker's Pythons write. `python/startup/_runyard_slots.py` has their side.

use std::collections::BTreeSet;
use std::fs::File;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use nix::fcntl::{FcntlArg, fcntl};
use runyard_core::checkpoints;
use runyard_proto::control::StepShare;

#[derive(Clone, Copy)]
pub(super) enum Slot {
    UsesTorch,
    HasOptimizer,
    /// The worker does not train or overwrite a file while this is set.
    Hold,
    WaitsForCopies,
    /// The steps made in this attempt.
    Count,
    Step,
    /// The step that the optimizer or its trainer went on from. It is negative for a state that has no count.
    Base,
    HasTrainer,
    HasLoadedWeights,
    HasBegunAgain,
    FirstTime,
    LastTime,
    /// Grows while the program works between two steps.
    Moves,
    IsDebugged,
    IsDistributed,
    /// Those of the other optimizers.
    OtherSteps,
    /// When the newest file that `torch.load` has read before the first step was written.
    NewestLoaded,
    /// Grows when the file beside the probe's names another checkpoint.
    Saves,
    /// How many parameters the optimizer has.
    Optimizer,
    /// The same of the one that the last attempt's steps were counted by.
    EarlierOptimizer,
    /// It waits for its peers to form a process group.
    IsJoining,
    /// When the newest file that `torch.load` has read was written, of those that are older than the Python.
    NewestEarlierLoaded,
    Recent,
}

const RECENT_STEPS: usize = 40;
const SLOTS: usize = Slot::Recent as usize + 4 * RECENT_STEPS;
/// The fewest steps from which a rank's share is judged.
const ENOUGH_STEPS: usize = 20;
const ENOUGH_TIMED: usize = 10;

pub(super) struct Probe {
    path: Option<PathBuf>,
    file: Option<File>,
    slots: [f64; SLOTS],
    /// Where it has saved last.
    pub folder: Option<String>,
}

impl Default for Probe {
    fn default() -> Self {
        Self { path: None, file: None, slots: [0.0; SLOTS], folder: None }
    }
}

impl Probe {
    pub fn new(path: Option<PathBuf>) -> Self {
        let probe = Self { path, ..Self::default() };
        // A health command, or a start that clashed over a port, had the same paths.
        let stale = ["died", "events", "held", "nested"].map(|ending| probe.beside(ending));
        stale.iter().chain([&probe.path]).flatten().for_each(|path| _ = std::fs::remove_file(path));
        probe
    }

    /// A file with which the worker's Pythons say more than numbers can.
    pub fn beside(&self, ending: &str) -> Option<PathBuf> {
        Some(self.path.as_ref()?.with_added_extension(ending))
    }

    /// Until `release`, the worker waits before its first step. It asks before it changes a file of the `listing`.
    pub fn hold(&mut self, listing: Option<&[u8]>) {
        if let Some((path, listing)) = self.beside("held").zip(listing) {
            std::fs::write(path, listing)
                .unwrap_or_else(|error| tracing::debug!(%error, "cannot list files"));
        }
        self.set(Slot::Hold, 1.0);
    }

    pub fn release(&mut self) {
        if self.is(Slot::Hold) {
            self.set(Slot::Hold, 0.0);
        }
    }

    pub fn set(&mut self, slot: Slot, value: f64) {
        let Some(path) = &self.path else { return };
        let file = File::options().write(true).create(true).truncate(false).open(path);
        let written = file.and_then(|file| file.write_all_at(&value.to_ne_bytes(), slot as u64 * 8));
        written.unwrap_or_else(|error| tracing::debug!(%error, "cannot write to a worker's probe"));
        self.slots[slot as usize] = value;
    }

    pub fn read(&mut self) {
        if self.file.is_none() {
            self.file = self.path.as_ref().and_then(|path| File::open(path).ok());
        }
        let (mut bytes, saves) = ([0; SLOTS * 8], self.get(Slot::Saves));
        if self.file.as_ref().is_some_and(|file| file.read_at(&mut bytes, 0).is_ok()) {
            self.slots = std::array::from_fn(|slot| f64::from_ne_bytes(bytes.as_chunks().0[slot]));
        }
        if self.get(Slot::Saves) != saves {
            self.folder = self.read_folder().or(self.folder.take());
        }
    }

    fn read_folder(&self) -> Option<String> {
        let saved = std::fs::read_to_string(self.beside("saved")?).ok()?;
        let file = Path::new(saved.strip_suffix('\0')?);
        Some(checkpoints::whole(file).parent()?.to_str()?.to_owned())
    }

    /// Whether it has started a torchrun that knows nothing of the other workers, since the last call.
    pub fn take_nested_torchrun(&self) -> bool {
        self.beside("nested").is_some_and(|path| std::fs::remove_file(path).is_ok())
    }

    pub fn is_at_a_prompt(&self) -> bool {
        self.beside("prompt").is_some_and(|path| path.exists())
    }

    pub fn get(&self, slot: Slot) -> f64 {
        self.slots[slot as usize]
    }

    pub fn is(&self, slot: Slot) -> bool {
        self.get(slot) != 0.0
    }

    pub fn time(&self, slot: Slot) -> Timestamp {
        Timestamp::from_microsecond((self.get(slot) * 1e6) as i64).unwrap_or_default()
    }

    /// The process that makes the steps, by its lock, which gives its id as this agent knows it.
    pub fn owner(&self) -> Option<i32> {
        // SAFETY: it is plain numbers, for which zero means the whole file.
        let mut lock: libc::flock = unsafe { std::mem::zeroed() };
        lock.l_type = libc::F_WRLCK as _;
        fcntl(self.file.as_ref()?, FcntlArg::F_GETLK(&mut lock)).ok()?;
        (lock.l_type != libc::F_UNLCK as libc::c_short).then_some(lock.l_pid)
    }

    /// The latest steps without the slowest tenth, which may hold an evaluation or a save, and how many there were with it.
    fn usual(&self) -> (Vec<Step>, usize) {
        let steps = self.slots[Slot::Recent as usize..].as_chunks().0.iter();
        let mut steps =
            Vec::from_iter(steps.map(|&[whole, own, data, queued]| Step { whole, own, data, queued }));
        steps.retain(|step| step.whole > 0.0);
        steps.sort_by(|a, b| a.whole.total_cmp(&b.whole));
        let count = steps.len();
        steps.truncate((count - count.div_ceil(10)).max(1));
        (steps, count)
    }

    pub fn seconds(&self) -> Option<f64> {
        let (steps, count) = self.usual();
        (count > 0).then(|| mean(&steps, |step| step.whole))
    }

    pub fn share(&self) -> Option<StepShare> {
        let (mut steps, count) = self.is(Slot::IsDistributed).then(|| self.usual())?;
        steps.retain(|step| step.own >= 0.0);
        let own = mean(&steps, |step| step.own);
        (count >= ENOUGH_STEPS && steps.len() >= ENOUGH_TIMED).then(|| StepShare {
            whole: mean(&steps, |step| step.whole),
            own,
            data: mean(&steps, |step| step.data),
            queued: mean(&steps, |step| step.queued),
            error: (mean(&steps, |step| (step.own - own).powi(2)) / (steps.len() - 1) as f64).sqrt(),
        })
    }

    /// A digest of what its Pythons have found that earlier attempts left, or zero for nothing. None if that is not known.
    /// `python/startup/_runyard_finds.py` has their side.
    pub fn finds(&self) -> Option<u32> {
        let listed = std::fs::read(self.beside("found")?).ok()?;
        let mut finds = BTreeSet::from_iter(listed.split(|byte| *byte == 0).filter(|find| !find.is_empty()));
        let is_known = finds.remove(&b"watched"[..]) && !finds.contains(&b"unknown"[..]);
        is_known.then(|| {
            if finds.is_empty() {
                0
            } else {
                BuildHasherDefault::<DefaultHasher>::default().hash_one(finds) as u32 | 1
            }
        })
    }
}

/// Seconds, as in `StepShare`. On a GPU only some steps are timed, and `own` is negative for the rest.
struct Step {
    whole: f64,
    own: f64,
    data: f64,
    queued: f64,
}

/// A median would miss a loader that is late with every fourth batch.
fn mean(steps: &[Step], part: impl Fn(&Step) -> f64) -> f64 {
    steps.iter().map(part).sum::<f64>() / steps.len() as f64
}
