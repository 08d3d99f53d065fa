//! Finds the versions of which every part has a whole copy.

use std::collections::{BTreeMap, BTreeSet};

use runyard_proto::kept_state::{Label, Manifest, Part, Version};

/// A version that can be restored.
#[derive(Debug, Clone)]
pub(super) struct Candidate {
    pub version: Version,
    pub step: u64,
    pub ranks: u32,
    pub digest: Option<u32>,
    /// The nodes that have each part in memory.
    pub holders: BTreeMap<Part, Vec<u32>>,
    /// If it is to be read from the output folder.
    pub copy: Option<Manifest>,
}

impl Candidate {
    fn on_disk(manifest: Manifest) -> Self {
        let Manifest { version, step, ranks, digest, files, .. } = manifest.clone();
        let holders = files.iter().map(|file| (file.part, Vec::new())).collect();
        Self { version, step, ranks, digest, holders, copy: Some(manifest) }
    }

    /// The pieces of one split of the shared tensors, by choice one that `node` has. None if no split is whole.
    pub fn shared_parts(&self, node: Option<u32>) -> Option<Vec<Part>> {
        if self.digest.is_none() {
            return Some(Vec::new());
        }
        let splits = self.holders.keys().filter_map(|part| match *part {
            Part::Shared { piece: 0, of } => {
                Some(Vec::from_iter((0..of).map(|piece| Part::Shared { piece, of })))
            }
            _ => None,
        });
        let lacks = |part: &&Part| node.is_some_and(|node| !self.holders[*part].contains(&node));
        splits
            .filter(|parts| parts.iter().all(|part| self.holders.contains_key(part)))
            .min_by_key(|parts| parts.iter().filter(lacks).count())
    }

    /// All that a copy needs.
    pub fn parts(&self) -> Option<Vec<Part>> {
        let own = (0..self.ranks).map(Part::Rank);
        let shared =
            self.shared_parts(None).filter(|_| own.clone().all(|part| self.holders.contains_key(&part)));
        Some(own.chain(shared?).collect())
    }
}

/// The whole versions in the nodes' memory, the newest first.
pub(super) fn in_memory(holdings: &BTreeMap<u32, Vec<Label>>) -> Vec<Candidate> {
    let (mut found, mut mixed) = (BTreeMap::new(), BTreeSet::new());
    for (node, label) in holdings.iter().flat_map(|(node, labels)| labels.iter().map(move |it| (*node, it))) {
        let Label { version, part, step, ranks, digest } = label.clone();
        let new =
            Candidate { version: version.clone(), step, ranks, digest, holders: BTreeMap::new(), copy: None };
        let candidate = found.entry(version.clone()).or_insert(new);
        if candidate.digest != digest {
            mixed.insert(version);
        }
        if part == Part::Rank(0) {
            candidate.step = step;
        }
        candidate.holders.entry(part).or_default().push(node);
    }
    found.into_values().rev().filter(|it| !mixed.contains(&it.version) && it.parts().is_some()).collect()
}

/// In the order in which to try them: the newest first, from memory if it is there, and copies with NaN last.
pub(super) fn ranked(mut candidates: Vec<Candidate>, copies: Vec<Manifest>) -> Vec<Candidate> {
    candidates.extend(copies.into_iter().map(Candidate::on_disk).filter(|it| it.parts().is_some()));
    let merit = |it: &Candidate| {
        (it.copy.as_ref().is_none_or(Manifest::is_finite), it.version.clone(), it.copy.is_none())
    };
    candidates.sort_by_cached_key(|it| std::cmp::Reverse(merit(it)));
    candidates
}
