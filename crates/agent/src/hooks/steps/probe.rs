//! Reads the numbers that a worker's Pythons write. `python/startup/_runyard_slots.py` has their side.

use std::fs::File;
use std::io;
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
    Recent,
}

const RECENT_STEPS: usize = 40;
const SLOTS: usize = Slot::Recent as usize + 3 * RECENT_STEPS;
/// The fewest steps from which a rank's share is judged.
const ENOUGH_STEPS: usize = 20;

pub(super) struct Probe {
    path: Option<PathBuf>,
    file: Option<File>,
    slots: [f64; SLOTS],
    /// Where it has saved last.
    pub folder: Option<String>,
}

impl Probe {
    pub fn new(path: Option<PathBuf>) -> Self {
        // A health command, or a start that clashed over a port, had the same path.
        path.iter().for_each(|path| _ = std::fs::remove_file(path));
        Self { path, file: None, slots: [0.0; SLOTS], folder: None }
    }

    pub fn hold(&mut self, is_held: bool) -> io::Result<()> {
        let Some(path) = self.path.as_ref().filter(|_| is_held || self.file.is_some()) else { return Ok(()) };
        if self.file.is_none() {
            self.file = Some(File::options().read(true).write(true).create(true).truncate(false).open(path)?);
        }
        let place = Slot::Hold as u64 * 8;
        self.file.iter().try_for_each(|file| file.write_all_at(&f64::from(is_held).to_ne_bytes(), place))
    }

    pub fn read(&mut self) {
        if self.file.is_none() {
            self.file =
                self.path.as_ref().and_then(|path| File::options().read(true).write(true).open(path).ok());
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
        let saved = std::fs::read_to_string(self.path.as_ref()?.with_added_extension("saved")).ok()?;
        let file = Path::new(saved.strip_suffix('\0')?);
        Some(checkpoints::whole(file).parent()?.to_str()?.to_owned())
    }

    pub fn is_at_a_prompt(&self) -> bool {
        self.path.as_ref().is_some_and(|path| path.with_added_extension("prompt").exists())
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

    /// The quickest first.
    fn recent(&self) -> Vec<StepShare> {
        let steps = self.slots[Slot::Recent as usize..].as_chunks().0.iter();
        let mut steps = Vec::from_iter(steps.map(|&[whole, own, data]| StepShare { whole, own, data }));
        steps.retain(|step| step.whole > 0.0);
        steps.sort_by(|a, b| a.whole.total_cmp(&b.whole));
        steps
    }

    /// The mean of the latest steps, without the slowest tenth, which may hold an evaluation or a save. A median would
    /// miss a loader that is late with every fourth batch.
    fn usual(&self) -> Option<(StepShare, usize)> {
        let steps = self.recent();
        let kept = &steps[..(steps.len() - steps.len().div_ceil(10)).max(1).min(steps.len())];
        let mean = |part: fn(&StepShare) -> f64| kept.iter().map(part).sum::<f64>() / kept.len() as f64;
        let usual =
            StepShare { whole: mean(|it| it.whole), own: mean(|it| it.own), data: mean(|it| it.data) };
        (!kept.is_empty()).then_some((usual, steps.len()))
    }

    pub fn seconds(&self) -> Option<f64> {
        self.usual().map(|(usual, _)| usual.whole)
    }

    pub fn share(&self) -> Option<StepShare> {
        let (usual, count) = self.usual().filter(|_| self.is(Slot::IsDistributed))?;
        (count >= ENOUGH_STEPS).then_some(usual)
    }
}
