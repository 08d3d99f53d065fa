//! Lets restarted workers see the checkpoint that another node has just written, and write where a quota was full.

use runyard_proto::control::StartKind;

use super::hook::{Hook, Node, StartOrder};
use crate::worker::spawn::ProcessSpec;
use crate::{folders, nfs};

pub(super) struct Nfs;

impl Hook for Nfs {
    fn prepare(&mut self, _: &Node, StartOrder { start, .. }: &StartOrder, _: &mut ProcessSpec) {
        if start.kind == StartKind::Work && start.workers.iter().any(|worker| worker.attempt > 0) {
            nfs::forget_absences_and_refusals(folders::places(start));
        }
    }
}
