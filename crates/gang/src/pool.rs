//! Chooses which of a role's nodes work, and leaves out those that keep failing.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use runyard_core::cause::Cause;
use runyard_core::plan::RolePlan;

/// After this many failures in a row, a node gives way to a spare.
const REPLACED: u32 = 2;
/// After this many, a role with a range would rather be smaller.
const SHUNNED: u32 = 3;

#[derive(Debug)]
pub(super) struct Pool {
    nodes: Range<u32>,
    fewest: usize,
    most: usize,
    /// Their health command has failed.
    pub unfit: HashSet<u32>,
    strikes: HashMap<u32, u32>,
    /// The last failure that was held against a node: that node, the rank and the message.
    last: Option<(u32, u32, String)>,
    /// A failure that has followed its rank to another node, and so is the program's.
    programs_own: Option<String>,
}

impl Pool {
    pub fn new(role: &RolePlan, nodes: Range<u32>) -> Self {
        let (unfit, strikes, last, programs_own) = Default::default();
        let (fewest, most) = (role.fewest_nodes() as usize, role.working_nodes() as usize);
        Self { nodes, fewest, most, unfit, strikes, last, programs_own }
    }

    pub fn nodes(&self) -> Range<u32> {
        self.nodes.clone()
    }

    /// Holds a failure against a node.
    pub fn blame(&mut self, node: u32, cause: &Cause) {
        let failure = cause.rank.map(|rank| (node, rank, cause.message.clone()));
        if let (Some((there, rank, message)), Some((_, same_rank, same_message))) = (&self.last, &failure)
            && *there != node
            && (rank, message) == (same_rank, same_message)
        {
            self.programs_own = Some(message.clone());
            self.strikes.remove(there);
        }
        if self.programs_own.as_ref() != Some(&cause.message) {
            self.last = failure;
            self.strikes.retain(|other, strikes| *other == node || *strikes >= REPLACED);
            *self.strikes.entry(node).or_default() += 1;
        }
    }

    pub fn keeps_failing(&self, node: u32) -> bool {
        self.disgrace(node) > 0
    }

    fn disgrace(&self, node: u32) -> u32 {
        self.strikes.get(&node).map_or(0, |strikes| (*strikes).min(SHUNNED).saturating_sub(REPLACED - 1))
    }

    /// The working nodes in rank order, or None if there are too few. Each keeps its place in `before` if it can.
    pub fn choose(&self, before: &[u32], is_usable: impl Fn(u32) -> bool) -> Option<Vec<u32>> {
        let usual: Vec<u32> = self.nodes.clone().take(self.most).collect();
        let place_of: HashMap<u32, usize> =
            if before.is_empty() { &usual } else { before }.iter().copied().zip(0..).collect();
        let mut chosen: Vec<u32> =
            self.nodes.clone().filter(|node| is_usable(*node) && !self.unfit.contains(node)).collect();
        chosen.sort_by_key(|node| (self.disgrace(*node), !place_of.contains_key(node)));
        let welcome = chosen.partition_point(|node| self.disgrace(*node) <= SHUNNED - REPLACED);
        let chosen = chosen.get(..welcome.clamp(self.fewest, self.most))?;

        let mut places = vec![None; chosen.len()];
        let mut newcomers = Vec::new();
        for node in chosen {
            match place_of.get(node).and_then(|place| places.get_mut(*place)) {
                Some(place) => *place = Some(*node),
                None => newcomers.push(*node),
            }
        }
        let mut newcomers = newcomers.into_iter();
        places.into_iter().map(|place| place.or_else(|| newcomers.next())).collect()
    }
}

#[cfg(test)]
mod tests {
    use runyard_core::cause::CauseKind;

    use super::*;

    fn pool(fewest: usize, most: usize, nodes: u32) -> Pool {
        let (unfit, strikes, last, programs_own) = Default::default();
        Pool { nodes: 0..nodes, fewest, most, unfit, strikes, last, programs_own }
    }

    fn crash(rank: u32) -> Cause {
        let mut cause = Cause::new(CauseKind::Exit, "ECC error");
        cause.rank = Some(rank);
        cause
    }

    #[test]
    fn a_spare_takes_the_lost_place_and_keeps_it() {
        let pool = pool(3, 3, 4);
        assert_eq!(pool.choose(&[], |node| node != 1), Some(vec![0, 3, 2]));
        assert_eq!(pool.choose(&[0, 3, 2], |_| true), Some(vec![0, 3, 2]));
        assert_eq!(pool.choose(&[0, 3, 2], |node| node > 1), None);
    }

    #[test]
    fn a_range_closes_its_gap_with_the_last_node_and_grows_at_the_end() {
        let pool = pool(2, 4, 4);
        assert_eq!(pool.choose(&[0, 1, 2, 3], |node| node != 1), Some(vec![0, 3, 2]));
        assert_eq!(pool.choose(&[0, 3, 2], |_| true), Some(vec![0, 3, 2, 1]));
    }

    #[test]
    fn a_failing_node_is_replaced_and_then_done_without_but_used_in_need() {
        let mut pool = pool(1, 2, 3);
        let choices = [0; 3].map(|_| {
            pool.blame(0, &crash(0));
            [2, 1, 0].map(|last| pool.choose(&[0, 1], |node| node <= last).unwrap())
        });
        assert_eq!(choices[0], [vec![0, 1], vec![0, 1], vec![0]]);
        assert_eq!(choices[1], [vec![2, 1], vec![0, 1], vec![0]]);
        assert_eq!(choices[2], [vec![2, 1], vec![1], vec![0]]);
    }

    #[test]
    fn a_failure_that_follows_its_rank_is_no_nodes_fault() {
        let mut pool = pool(1, 1, 2);
        [0, 0, 1, 1, 1].into_iter().for_each(|node| pool.blame(node, &crash(0)));
        assert!(!pool.keeps_failing(0) && !pool.keeps_failing(1));
    }
}
