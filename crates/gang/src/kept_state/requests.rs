//! Questions to several nodes, and their answers so far.

use std::collections::{BTreeMap, BTreeSet};

use runyard_proto::kept_state::{FileEntry, Label, Manifest, Order, Report};

use super::context::Context;

#[derive(Debug, Default)]
pub(super) struct Request {
    id: u64,
    awaited: BTreeSet<u32>,
    pub holdings: BTreeMap<u32, Vec<Label>>,
    /// Of the agents that listen.
    pub ports: BTreeMap<u32, u16>,
    pub copies: Vec<Manifest>,
    /// Why other copies cannot be read.
    pub unreadable: Vec<String>,
    pub files: Vec<FileEntry>,
    pub error: Option<String>,
    pub has_lost_a_node: bool,
}

impl Request {
    /// Sends each of `orders` to its node, with this request's id.
    pub fn send<T>(
        cx: &mut Context<'_>,
        orders: impl IntoIterator<Item = (u32, T)>,
        order: impl Fn(u64, T) -> Order,
    ) -> Self {
        let mut request = Self { id: cx.next_id(), ..Self::default() };
        for (node, detail) in orders {
            if cx.membership.entry(node).is_none() {
                request.has_lost_a_node = true;
            } else {
                request.awaited.insert(node);
                cx.order(node, order(request.id, detail));
            }
        }
        request
    }

    /// Asks every node of a role what it holds, and the first of them for the copies in `folder`.
    pub fn list_holdings(cx: &mut Context<'_>, role: usize, first: Option<u32>) -> Self {
        let (nodes, folder) = (cx.nodes_of(role), cx.folder_of(role));
        let first = first.filter(|node| nodes.contains(node)).or(nodes.first().copied());
        let orders =
            nodes.into_iter().map(|node| (node, Some(folder.clone()).filter(|_| Some(node) == first)));
        Self::send(cx, orders, |request_id, folder| Order::ListHoldings { request_id, folder })
    }

    pub fn on_report(&mut self, node: u32, report: &Report) {
        match report {
            Report::Holdings { request_id, labels, copies, port } if self.takes(node, *request_id) => {
                self.holdings.insert(node, labels.clone());
                self.ports.extend((*port != 0).then_some((node, *port)));
                self.copies.extend(copies.iter().flatten().cloned());
                self.unreadable.extend(copies.iter().filter_map(|copy| copy.clone().err()));
            }
            Report::Done { request_id, result } if self.takes(node, *request_id) => match result {
                Ok(files) => self.files.extend_from_slice(files),
                Err(error) => self.error = Some(error.clone()),
            },
            _ => {}
        }
    }

    fn takes(&mut self, node: u32, id: u64) -> bool {
        id == self.id && self.awaited.remove(&node)
    }

    pub fn on_node_lost(&mut self, node: u32) {
        self.has_lost_a_node |= self.awaited.remove(&node) | self.holdings.remove(&node).is_some();
    }

    pub fn is_answered(&self) -> bool {
        self.awaited.is_empty()
    }
}
