//! Keeps a chain of calls from holding all its past arguments.
//!
//! A large value can be made again only from all that led to it. Once that outweighs it, the caller keeps a copy of the
//! value instead, and forgets how it was made.

use rustc_hash::FxHashSet;

use super::{Lineage, LineageEffect, ValueSource, ValueState};
use crate::calls::{FileName, Key, Value};

/// Values with fewer calls in a row behind them stay on their nodes, however large their arguments were.
const SHORTEST_CHAIN: u32 = 8;
/// So much is kept for a chain whatever its values' size.
const ALLOWANCE_BYTES: u64 = 16 << 20;
/// About what remembering a key costs, beside its data.
const ENTRY_BYTES: u64 = 512;

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Chain {
    /// Calls in a row since the last checkpoint.
    length: u32,
    /// Weighing visits all of them, so it is done at ever longer intervals.
    weigh_at: u32,
}

impl Lineage {
    /// With the size of the caller's file of that value, or None if it could not be fetched.
    pub fn saved(&mut self, file: FileName, size: Option<u64>) {
        if !self.saving.remove(&file.key) {
            return;
        }
        let entry = self.entry(file.key);
        entry.holds -= 1;
        let mut touched = vec![file.key];
        match (size, &entry.state) {
            (Some(size), ValueState::Ended(Ok(Value::Large(own, _)))) if *own == file => {
                touched.extend(self.spend(file.key));
                self.entry(file.key).source = ValueSource::File { size, is_checkpoint: true };
            }
            _ => self.effects.push_back(LineageEffect::Forget(file.key)),
        }
        self.tidy(touched);
    }

    pub(super) fn give_up_saving(&mut self) {
        self.effects.retain(|effect| !matches!(effect, LineageEffect::Save(..)));
        let keys = Vec::from_iter(self.saving.drain());
        keys.iter().for_each(|key| self.entry(*key).holds -= 1);
        self.tidy(keys);
    }

    /// Call when `key` has got a large value, while it still holds its inputs.
    pub(super) fn extend_chain(&mut self, key: Key) {
        let mut own = Chain::default();
        for input in self.inputs(key) {
            self.consider_saving(input);
            let Chain { length, weigh_at } = self.entries[&input].chain;
            own = Chain { length: own.length.max(length + 1), weigh_at: own.weigh_at.max(weigh_at) };
        }
        self.entry(key).chain = own;
    }

    fn consider_saving(&mut self, key: Key) {
        let entry = &self.entries[&key];
        let Chain { length, weigh_at } = entry.chain;
        let (ValueSource::Call(_), &ValueState::Ended(Ok(Value::Large(file, holder)))) =
            (&entry.source, &entry.state)
        else {
            return;
        };
        if length < weigh_at.max(SHORTEST_CHAIN) {
            return;
        }
        if self.is_worth_saving(key) {
            let entry = self.entry(key);
            (entry.holds, entry.chain) = (entry.holds + 1, Chain::default());
            self.saving.insert(key);
            self.effects.push_back(LineageEffect::Save(file, holder));
        } else {
            self.entry(key).chain.weigh_at = length + length / 2;
        }
    }

    /// The last checkpoint tells what the next will cost, so no more comes back to the caller than it has sent.
    fn is_worth_saving(&self, key: Key) -> bool {
        let (mut seen, mut rest) = (FxHashSet::default(), vec![key]);
        let (mut past, mut checkpoints) = (0, 0);
        while let Some(key) = rest.pop() {
            if self.saving.contains(&key) {
                return false;
            }
            let entry = &self.entries[&key];
            let bytes = match (&entry.source, &entry.state) {
                (ValueSource::File { size, is_checkpoint: true }, _) => {
                    checkpoints += size;
                    0
                }
                (ValueSource::File { size, .. }, _) => *size,
                (ValueSource::Call(call), _) => {
                    rest.extend(call.inputs.iter().filter(|input| seen.insert(**input)));
                    call.arguments.0.len() as u64
                }
                (ValueSource::Spent, ValueState::Ended(Ok(Value::Small(bytes)))) => bytes.0.len() as u64,
                (ValueSource::Spent, _) => 0,
            };
            past += if entry.holds == 0 { bytes + ENTRY_BYTES } else { 0 };
        }
        past > ALLOWANCE_BYTES.max(checkpoints)
    }
}
