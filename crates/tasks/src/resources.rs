//! What a task needs, what a node has, and what is left of that.

use serde::{Deserialize, Serialize};

/// One CPU or one GPU. Amounts of both are in thousandths.
pub const WHOLE: u32 = 1_000;
/// Devices of a node beyond this many are not used.
pub const MOST_GPUS: u32 = u64::BITS;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ResourceRequest {
    /// None is the node's [`Capacity::usual_cpus`].
    pub cpus: Option<u32>,
    /// A part of one device, or whole devices.
    pub gpus: u32,
    /// In bytes. None is the node's memory in proportion to the task's CPUs.
    pub memory: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Capacity {
    pub cpus: u32,
    /// Whole devices.
    pub gpus: u32,
    pub memory: u64,
    /// The most tasks that run at once.
    pub slots: u32,
    /// What a task gets that asks for no CPUs.
    pub usual_cpus: u32,
}

/// What a running task holds.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Grant {
    pub cpus: u32,
    pub memory: u64,
    /// How much it holds of each of its devices.
    pub gpu_share: u32,
    /// A bit for each place in the node's list of devices.
    pub devices: u64,
}

impl Grant {
    pub fn device_places(&self) -> impl Iterator<Item = usize> + use<> {
        let first = Some(self.devices).filter(|bits| *bits != 0);
        std::iter::successors(first, |bits| Some(bits & (bits - 1)).filter(|rest| *rest != 0))
            .map(|bits| bits.trailing_zeros() as usize)
    }
}

/// A [`ResourceRequest`], worked out for one node.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Share {
    pub cpus: u32,
    pub gpus: u32,
    pub memory: u64,
}

impl Share {
    /// No more in any respect than either.
    pub fn least(self, other: Self) -> Self {
        Self {
            cpus: self.cpus.min(other.cpus),
            gpus: self.gpus.min(other.gpus),
            memory: self.memory.min(other.memory),
        }
    }
}

impl Capacity {
    /// Whether the task would fit if nothing else ran.
    pub fn holds(&self, need: ResourceRequest) -> bool {
        need.cpus.unwrap_or(self.usual_cpus) <= self.cpus
            && need.gpus.div_ceil(WHOLE) <= self.gpus.min(MOST_GPUS)
            && need.memory.unwrap_or(0) <= self.memory
    }

    pub(crate) fn share(&self, need: ResourceRequest) -> Share {
        let cpus = need.cpus.unwrap_or(self.usual_cpus);
        let in_proportion = || (self.memory / u64::from(self.cpus.max(1))).saturating_mul(cpus.into());
        Share { cpus, gpus: need.gpus, memory: need.memory.unwrap_or_else(in_proportion) }
    }
}

/// What is free on a node.
#[derive(Debug, Clone)]
pub(crate) struct Available {
    pub cpus: u32,
    pub memory: u64,
    pub slots: u32,
    devices: Vec<u32>,
}

impl Available {
    pub fn all_of(capacity: &Capacity) -> Self {
        let devices = vec![WHOLE; capacity.gpus.min(MOST_GPUS) as usize];
        Self { cpus: capacity.cpus, memory: capacity.memory, slots: capacity.slots, devices }
    }

    pub fn gpus(&self) -> u32 {
        self.devices.iter().sum()
    }

    /// What the task would be given, if it fits.
    pub fn offer(&self, share: Share) -> Option<Grant> {
        if self.slots == 0 || share.cpus > self.cpus || share.memory > self.memory {
            return None;
        }
        let places = self.devices.iter().copied().zip(0..);
        let devices = match share.gpus {
            0 => 0,
            // The fullest device that will do, which keeps others whole.
            part @ ..WHOLE => 1 << places.filter(|(free, _)| *free >= part).min()?.1,
            gpus => {
                let count = gpus.div_ceil(WHOLE);
                let whole = places.filter(|(free, _)| *free == WHOLE).take(count as usize);
                Some(whole.fold(0u64, |bits, (_, place): (_, u32)| bits | 1 << place))
                    .filter(|bits| bits.count_ones() == count)?
            }
        };
        Some(Grant { cpus: share.cpus, memory: share.memory, gpu_share: share.gpus.min(WHOLE), devices })
    }

    pub fn take(&mut self, grant: &Grant) {
        self.cpus -= grant.cpus;
        self.memory -= grant.memory;
        self.slots -= 1;
        grant.device_places().for_each(|place| self.devices[place] -= grant.gpu_share);
    }

    pub fn give_back(&mut self, grant: &Grant) {
        self.cpus += grant.cpus;
        self.memory += grant.memory;
        self.slots += 1;
        grant.device_places().for_each(|place| self.devices[place] += grant.gpu_share);
    }
}
