//! Chooses the version that an attempt goes on from, and has each node get its parts of it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::SocketAddr;

use runyard_core::event::EventKind;
use runyard_proto::kept_state::{Manifest, Order, Part};

use super::choice::{self, Candidate};
use super::context::{Context, Lineup};
use super::requests::Request;

/// A node that does not give a part may have just been lost, which the next listing shows.
const LISTINGS: u32 = 3;

#[derive(Debug)]
pub(super) struct Restore {
    pub request: Request,
    listings: u32,
    ports: BTreeMap<u32, u16>,
    /// The first is being fetched.
    candidates: VecDeque<Candidate>,
    on_disk: Option<u64>,
    last_error: Option<String>,
}

/// What an attempt begins with.
#[derive(Debug)]
pub(super) struct Restored {
    pub candidate: Option<Candidate>,
    /// For each node, the next one that listens.
    pub mirrors: BTreeMap<u32, SocketAddr>,
    pub written_step: Option<u64>,
}

impl Restore {
    pub fn begin(cx: &mut Context<'_>, lineup: &Lineup) -> Self {
        let request = Request::list_holdings(cx, lineup.role, lineup.nodes().next());
        let (ports, candidates, on_disk, last_error) = Default::default();
        Self { request, listings: 1, ports, candidates, on_disk, last_error }
    }

    /// Gives a result once there is one. An error says why the run cannot go on.
    pub fn advance(&mut self, cx: &mut Context<'_>, lineup: &Lineup) -> Option<Result<Restored, String>> {
        // Without one of its nodes the attempt is over, and what that node has may come back with it.
        if !self.request.is_answered() || lineup.nodes().any(|node| cx.membership.entry(node).is_none()) {
            return None;
        }
        let answers = std::mem::take(&mut self.request);
        match (self.candidates.pop_front(), answers.error) {
            (None, _) => {
                for error in answers.unreadable {
                    cx.warn(
                        self.last_error
                            .insert(format!("a copy of the kept state cannot be used: {error}"))
                            .clone(),
                    );
                }
                self.on_disk = answers.copies.iter().max_by_key(|it| Manifest::merit(it)).map(|it| it.step);
                self.candidates = choice::ranked(choice::in_memory(&answers.holdings), answers.copies).into();
                self.ports = answers.ports;
            }
            (Some(candidate), None) => return Some(Ok(self.finish(cx, lineup, Some(candidate)))),
            (Some(Candidate { copy: None, .. }), Some(_)) if self.listings < LISTINGS => {
                *self = Self { listings: self.listings + 1, ..Self::begin(cx, lineup) };
                return None;
            }
            (Some(candidate), Some(error)) => {
                let message = format!("the kept state of step {} cannot be used: {error}", candidate.step);
                cx.warn(message.clone());
                self.last_error = Some(message);
            }
        }
        let Some(candidate) = self.candidates.front() else {
            let folder = cx.folder_of(lineup.role);
            let refusal =
                |error| format!("{error}; there is no older one, so to begin from nothing, remove {folder}");
            return Some(
                self.last_error.take().map(refusal).map_or_else(|| Ok(self.finish(cx, lineup, None)), Err),
            );
        };
        self.request = self.fetch(cx, lineup, candidate);
        None
    }

    fn fetch(&self, cx: &mut Context<'_>, lineup: &Lineup, candidate: &Candidate) -> Request {
        let mut needs: BTreeMap<u32, BTreeSet<Part>> = BTreeMap::new();
        for (place, (node, ranks)) in lineup.places.iter().enumerate() {
            let parts = ranks.clone().flat_map(|rank| parts_for(candidate, lineup, *node, rank));
            needs.entry(*node).or_default().extend(parts);
            // A second node may be lost before the attempt has kept a step of its own.
            if let Some(mirror) = self.mirror(lineup, place).filter(|_| candidate.copy.is_none()) {
                let own = ranks.clone().filter(|rank| *rank < candidate.ranks).map(Part::Rank);
                needs.entry(mirror).or_default().extend(own);
            }
        }
        if let Some(manifest) = &candidate.copy {
            let folder = cx.folder_of(lineup.role);
            return Request::send(cx, needs, |request_id, parts| Order::Load {
                request_id,
                folder: folder.clone(),
                manifest: manifest.clone(),
                parts: parts.into_iter().collect(),
            });
        }
        let source = |node: u32, part: Part| {
            let holders = candidate.holders[&part].iter().filter(|holder| **holder != node);
            // Many nodes may need one part, so they begin with different holders.
            let addresses = Vec::from_iter(holders.filter_map(|holder| self.address(cx, *holder)));
            (part, addresses.get(node as usize % addresses.len().max(1)).copied())
        };
        let orders = needs
            .into_iter()
            .map(|(node, parts)| (node, parts.into_iter().map(|it| source(node, it)).collect()));
        let orders = Vec::from_iter(orders);
        Request::send(cx, orders, |request_id, parts| Order::Fetch {
            request_id,
            version: candidate.version.clone(),
            parts,
        })
    }

    fn address(&self, cx: &Context<'_>, node: u32) -> Option<SocketAddr> {
        Some(SocketAddr::new(cx.membership.join(node)?.address, *self.ports.get(&node)?))
    }

    /// A role of one node has a spare for that, if it has one.
    fn mirror(&self, lineup: &Lineup, place: usize) -> Option<u32> {
        let (before, after) = lineup.places.split_at(place);
        let others = after[1..].iter().chain(before).map(|(node, _)| *node);
        let spares = self.ports.keys().copied().filter(|node| *node != after[0].0);
        others.chain(spares).find(|node| self.ports.contains_key(node))
    }

    fn finish(&self, cx: &mut Context<'_>, lineup: &Lineup, candidate: Option<Candidate>) -> Restored {
        let known = cx.kept(lineup.role).and_then(|kept| kept.step);
        match &candidate {
            Some(Candidate { step, copy, .. }) => {
                let place = if copy.is_some() { "the output folder" } else { "memory" };
                cx.tell(EventKind::note(format!("going on from step {step}, which was kept in {place}")));
            }
            None if known.is_some_and(|step| step > 0) => cx.warn(format!(
                "no whole copy of the kept state is left, in memory or in {}, so the training begins from nothing",
                cx.folder_of(lineup.role)
            )),
            None => {}
        }
        let mirror =
            |(place, node): (usize, u32)| Some((node, self.address(cx, self.mirror(lineup, place)?)?));
        let mirrors = lineup.nodes().enumerate().filter_map(mirror).collect();
        let from_disk = candidate.as_ref().filter(|it| it.copy.is_some()).map(|it| it.step);
        Restored { written_step: from_disk.or(self.on_disk), candidate, mirrors }
    }
}

/// What a rank reads. With another number of ranks, its shards may be in any of their parts.
pub(super) fn parts_for(candidate: &Candidate, lineup: &Lineup, node: u32, rank: u32) -> Vec<Part> {
    let own = if candidate.ranks == lineup.ranks() { rank..rank + 1 } else { 0..candidate.ranks };
    own.map(Part::Rank).chain(candidate.shared_parts(Some(node)).unwrap_or_default()).collect()
}
