//! One node's side of the gang: it finds or becomes the lead, obeys it, and fences itself when it has none.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;

use runyard_core::Plan;
use runyard_core::cause::exit;
use runyard_core::state::{Lease, Outcome, Versioned};
use runyard_wire::control::{Directive, Join, NodeFacts, Order, Report, Urgency};

use super::timing::{FENCE, LAST_WORD, LEASE, PING, REJOIN};
use super::{Action, DialError, Discovery, Now, Route, StoreReply};

const FIRST_RETRY: Duration = Duration::from_millis(20);
const SLOWEST_RETRY: Duration = Duration::from_secs(2);
/// How long an agent with no plan waits for its lead to appear.
const ENDPOINT_PATIENCE: Duration = Duration::from_secs(600);

/// A lease that has just been won.
#[derive(Debug)]
pub(super) struct Mandate {
    pub plan: Arc<Plan>,
    pub latest: Versioned,
    /// When the winning write was sent.
    pub since: Duration,
    pub predecessor: Option<Lease>,
}

#[derive(Debug)]
enum Link {
    Resting {
        until: Duration,
    },
    Loading,
    Claiming(Box<Mandate>),
    Dialling,
    Following {
        vouched: Duration,
        next_ping: Duration,
        lead_clock: Duration,
    },
    /// The lead is gone, and workers are being killed.
    Draining,
    Left,
}

#[derive(Debug)]
pub(super) struct Member {
    node: NodeFacts,
    discovery: Discovery,
    link: Link,
    /// The newest epoch heard of. Older orders are refused.
    epoch: u64,
    /// Workers that have not been cleared.
    workers: BTreeSet<u32>,
    cancel: Option<Urgency>,
    /// Another's lease, and since when it has looked like that.
    watched: Option<(Lease, Duration)>,
    /// Where the lead of `epoch` has answered before.
    reached: Option<String>,
    /// That address has since refused a connection, so that lead's process has ended.
    refuted: bool,
    retry: Duration,
    give_up_at: Duration,
    obstacle: String,
}

impl Member {
    pub fn new(now: Now, node: NodeFacts, discovery: Discovery) -> Self {
        let patience = match &discovery {
            Discovery::Store { plan, .. } => plan.placement.gather_timeout.0,
            Discovery::Endpoint(_) => ENDPOINT_PATIENCE,
        };
        Self {
            node,
            discovery,
            link: Link::Resting { until: now.clock },
            epoch: 0,
            workers: BTreeSet::new(),
            cancel: None,
            watched: None,
            reached: None,
            refuted: false,
            retry: FIRST_RETRY,
            give_up_at: now.clock + patience,
            obstacle: "the run's store does not answer".to_owned(),
        }
    }

    pub fn deadline(&self, store_busy: bool) -> Option<Duration> {
        match self.link {
            Link::Left => None,
            Link::Following { vouched, next_ping, .. } => Some(next_ping.min(vouched + FENCE)),
            Link::Resting { until } if !store_busy => Some(until.min(self.give_up_at)),
            _ => Some(self.give_up_at),
        }
    }

    pub fn check_deadlines(&mut self, now: Now, out: &mut Vec<Action>) {
        match self.link {
            Link::Following { vouched, .. } if now.clock >= vouched + FENCE => self.lose_lead(now, out),
            Link::Following { .. } | Link::Left => {}
            _ if now.clock < self.give_up_at => {}
            _ if self.cancel.is_some() => self.leave(exit::CANCELLED, None, out),
            _ => {
                self.leave(exit::BROKEN, Some(format!("gave up on finding the lead: {}", self.obstacle)), out)
            }
        }
    }

    pub fn advance(&mut self, now: Now, store_busy: bool, out: &mut Vec<Action>) {
        match &mut self.link {
            Link::Resting { until } if now.clock >= *until && !store_busy => match &self.discovery {
                Discovery::Store { .. } => {
                    self.link = Link::Loading;
                    out.push(Action::Load);
                }
                Discovery::Endpoint(endpoint) => {
                    self.link = Link::Dialling;
                    out.push(Action::Dial(vec![endpoint.clone()]));
                }
            },
            Link::Following { next_ping, lead_clock, .. } if now.clock >= *next_ping => {
                *next_ping = now.clock + PING;
                out.push(Action::Report(Report::Ping { sent: now.clock, echo: *lead_clock }));
            }
            _ => {}
        }
    }

    /// Returns the mandate if this agent has won the lease.
    pub fn on_store(&mut self, now: Now, reply: StoreReply, out: &mut Vec<Action>) -> Option<Mandate> {
        if !matches!(self.link, Link::Loading | Link::Claiming(_)) {
            return None;
        }
        match (reply, std::mem::replace(&mut self.link, Link::Loading)) {
            (StoreReply::Saved { version }, Link::Claiming(mut mandate)) => {
                mandate.latest.version = version;
                self.learn_epoch(mandate.latest.state.epoch);
                let own = IpAddr::V4(Ipv4Addr::LOCALHOST);
                self.join(now, own, own, out);
                return Some(*mandate);
            }
            (StoreReply::Latest(latest), _) => self.on_latest(now, *latest, out),
            (StoreReply::Failed(error), _) => self.rest(now, format!("the run's store fails: {error}")),
            (StoreReply::Saved { .. }, _) => self.link = Link::Resting { until: now.clock },
        }
        None
    }

    fn on_latest(&mut self, now: Now, mut latest: Versioned, out: &mut Vec<Action>) {
        self.learn_epoch(latest.state.epoch);
        let Discovery::Store { plan, launch, addresses } = &self.discovery else { return };
        if latest.state.ended.is_some() || latest.state.launch != *launch {
            return self.leave(latest.state.outcome().map_or(0, Outcome::exit_code), None, out);
        }
        if let Some(lease) = latest.state.lease.as_ref().filter(|lease| lease.addresses != *addresses) {
            self.watched.take_if(|(watched, _)| watched != lease);
            let (_, since) = self.watched.get_or_insert_with(|| (lease.clone(), now.clock));
            if now.clock < *since + LEASE && !self.refuted {
                let known = self.reached.clone().map(|target| vec![target]);
                out.push(Action::Dial(
                    known.unwrap_or_else(|| lease.addresses.iter().map(ToString::to_string).collect()),
                ));
                self.link = Link::Dialling;
                return;
            }
        }
        let (node, name) = (self.node.number.unwrap_or(0), self.node.name.clone());
        let predecessor =
            latest.state.lease.replace(Lease { node, name, addresses: addresses.clone(), renewed: now.wall });
        latest.state.epoch = self.epoch + 1;
        out.push(Action::Save(Box::new(latest.clone())));
        self.link =
            Link::Claiming(Box::new(Mandate { plan: plan.clone(), latest, since: now.clock, predecessor }));
    }

    fn learn_epoch(&mut self, epoch: u64) {
        if epoch > self.epoch {
            (self.epoch, self.reached, self.refuted) = (epoch, None, false);
        }
    }

    pub fn on_dialled(&mut self, now: Now, route: Result<Route, DialError>, out: &mut Vec<Action>) {
        if !matches!(self.link, Link::Dialling) {
            return;
        }
        match route {
            Ok(route) => {
                self.reached = Some(route.target);
                self.join(now, route.address, route.lead_address, out);
            }
            Err(error) => {
                self.refuted = error.refused && self.reached.is_some();
                if self.refuted && matches!(self.discovery, Discovery::Endpoint(_)) {
                    return self.leave(
                        exit::BROKEN,
                        Some(format!("has lost the lead: {}", error.message)),
                        out,
                    );
                }
                self.rest(now, error.message);
            }
        }
    }

    fn join(&mut self, now: Now, address: IpAddr, lead_address: IpAddr, out: &mut Vec<Action>) {
        self.link =
            Link::Following { vouched: now.clock, next_ping: now.clock + PING, lead_clock: Duration::ZERO };
        out.push(Action::Report(Report::Join(Join {
            node: self.node.clone(),
            epoch: self.epoch,
            address,
            lead_address,
        })));
        out.extend(self.cancel.map(|urgency| Action::Report(Report::Cancel { urgency })));
    }

    pub fn on_order(&mut self, now: Now, order: Order, out: &mut Vec<Action>) {
        let Link::Following { vouched, lead_clock, .. } = &mut self.link else { return };
        if order.epoch < self.epoch {
            return self.lose_lead(now, out);
        }
        self.epoch = order.epoch;
        match order.directive {
            Directive::Pong { sent, echo } => {
                (*vouched, *lead_clock) = (echo.max(*vouched), sent);
                // The wait for a lease starts afresh after every sign that this member has backed the lead.
                (self.watched, self.retry) = (None, FIRST_RETRY);
                self.give_up_at = now.clock + FENCE + REJOIN;
            }
            Directive::PickPort { ticket } => out.push(Action::PickPort { ticket }),
            Directive::Start(start) => {
                self.workers.extend(start.workers.iter().map(|worker| worker.rank));
                out.push(Action::Start(start));
            }
            Directive::Stop { ranks, grace } => out.push(Action::Stop { ranks, grace }),
            Directive::Exit { code } => self.leave(code, None, out),
            Directive::Refuse { reason } => {
                self.leave(exit::BROKEN, Some(format!("was turned away: {reason}")), out)
            }
        }
    }

    pub fn on_local(&mut self, now: Now, report: Report, out: &mut Vec<Action>) {
        if let Report::Cleared { ranks } = &report {
            for rank in ranks {
                self.workers.remove(rank);
            }
        }
        match (&self.link, report) {
            (Link::Following { .. }, report) => out.push(Action::Report(report)),
            (Link::Draining, Report::Stuck { process }) => {
                self.leave(exit::BROKEN, Some(format!("could not end {process} with SIGKILL")), out);
            }
            (Link::Draining, _) if self.workers.is_empty() => self.link = Link::Resting { until: now.clock },
            _ => {}
        }
    }

    pub fn on_cancel(&mut self, now: Now, urgency: Urgency, out: &mut Vec<Action>) {
        self.cancel = self.cancel.max(Some(urgency));
        match self.link {
            Link::Following { .. } => out.push(Action::Report(Report::Cancel { urgency })),
            _ => self.give_up_at = self.give_up_at.min(now.clock + LAST_WORD),
        }
    }

    /// Workers never run without a lead, so joining one always means having none.
    pub fn lose_lead(&mut self, now: Now, out: &mut Vec<Action>) {
        if !matches!(self.link, Link::Following { .. }) {
            return;
        }
        out.push(Action::HangUp);
        self.rest(now, "the connection to it was lost".to_owned());
        if self.cancel.is_some() {
            self.give_up_at = now.clock + LAST_WORD;
        }
        if !self.workers.is_empty() {
            self.link = Link::Draining;
            out.push(Action::Stop { ranks: self.workers.iter().copied().collect(), grace: Duration::ZERO });
        }
    }

    fn rest(&mut self, now: Now, obstacle: String) {
        self.link = Link::Resting { until: now.clock + self.retry };
        self.retry = (self.retry * 2).min(SLOWEST_RETRY);
        self.obstacle = obstacle;
    }

    fn leave(&mut self, code: u8, complaint: Option<String>, out: &mut Vec<Action>) {
        self.link = Link::Left;
        out.push(Action::Exit { code, complaint });
    }
}
