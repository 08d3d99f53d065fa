//! Has the nodes write one version to the output folder.

use std::collections::BTreeMap;

use runyard_proto::kept_state::{FORMAT, Manifest, Order, Part};

use super::choice::{self, Candidate};
use super::context::Context;
use super::requests::Request;

#[derive(Debug)]
pub(super) struct Write {
    pub request: Request,
    role: usize,
    stage: Stage,
}

#[derive(Debug)]
enum Stage {
    Listing,
    Writing { candidate: Candidate, nodes: Vec<u32> },
    Publishing(Manifest),
}

impl Write {
    /// Of whichever version the nodes' memory has whole.
    pub fn newest(cx: &mut Context<'_>, role: usize) -> Self {
        Self { request: Request::list_holdings(cx, role, None), role, stage: Stage::Listing }
    }

    pub fn of(cx: &mut Context<'_>, role: usize, candidate: Candidate) -> Self {
        let mut shares: BTreeMap<u32, Vec<Part>> = BTreeMap::new();
        for part in candidate.parts().unwrap_or_default() {
            let load = |node: &&u32| shares.get(*node).map_or(0, Vec::len);
            if let Some(node) = candidate.holders[&part].iter().min_by_key(load) {
                shares.entry(*node).or_default().push(part);
            }
        }
        let (folder, nodes) = (cx.folder_of(role), shares.keys().copied().collect());
        let request = Request::send(cx, shares, |request_id, parts| Order::Write {
            request_id,
            folder: folder.clone(),
            version: candidate.version.clone(),
            step: candidate.step,
            parts,
        });
        Self { request, role, stage: Stage::Writing { candidate, nodes } }
    }

    /// Gives a result once there is one, with the copy unless there was nothing new to write.
    pub fn advance(&mut self, cx: &mut Context<'_>) -> Option<Result<Option<Manifest>, String>> {
        if !self.request.is_answered() {
            return None;
        }
        let Request { holdings, copies, mut files, error, has_lost_a_node, .. } =
            std::mem::take(&mut self.request);
        if let Some(error) = error {
            return Some(Err(error));
        }
        match std::mem::replace(&mut self.stage, Stage::Listing) {
            Stage::Listing => {
                let is_new = |it: &Candidate| copies.iter().all(|copy| copy.version != it.version);
                let Some(candidate) = choice::in_memory(&holdings).into_iter().next().filter(is_new) else {
                    return Some(Ok(None));
                };
                *self = Self::of(cx, self.role, candidate);
            }
            _ if has_lost_a_node => return Some(Err("a node was lost meanwhile".to_owned())),
            Stage::Writing { candidate: Candidate { version, step, ranks, digest, .. }, nodes } => {
                files.sort_by_key(|file| file.part);
                let (manifest, folder) = (
                    Manifest { format: FORMAT, step, ranks, version, digest, files },
                    cx.folder_of(self.role),
                );
                // Each node may have an output folder of its own, which a client merges later.
                self.request =
                    Request::send(cx, nodes.into_iter().map(|node| (node, ())), |request_id, ()| {
                        Order::Publish { request_id, folder: folder.clone(), manifest: manifest.clone() }
                    });
                self.stage = Stage::Publishing(manifest);
            }
            Stage::Publishing(manifest) => return Some(Ok(Some(manifest))),
        }
        self.advance(cx)
    }
}
