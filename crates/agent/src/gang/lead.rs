//! The lead: it gathers the nodes, watches that they live, and brings the run to one end.

use std::sync::Arc;
use std::time::Duration;

use runyard_core::Plan;
use runyard_core::cause::{Cause, CauseKind, exit};
use runyard_core::event::EventKind;
use runyard_core::state::Outcome;
use runyard_core::units::Span;
use runyard_wire::control::{Directive, Join, Order, Report, Urgency};

use super::ledger::Ledger;
use super::member::Mandate;
use super::ranks::Ranks;
use super::roles::{Effect, Roles};
use super::seats::Seats;
use super::timing::{AUTHORITY, LAST_SAVE, PING, SILENCE};
use super::{Action, Connection, Now, StoreReply};

const WARNINGS_KEPT: usize = 8;
const NODES_NAMED: usize = 8;

#[derive(Debug)]
pub(super) struct Lead {
    plan: Arc<Plan>,
    ledger: Ledger,
    seats: Seats,
    /// Present once every node has joined.
    roles: Option<Roles>,
    /// The end of the wait for nodes, and then of the time limit.
    limit: Option<Duration>,
    backed: Option<Duration>,
    next_roll_call: Duration,
    /// Set when the end is written, to bound the wait for the store.
    leave_by: Option<Duration>,
    dismissed: bool,
    pending: Vec<Action>,
}

impl Lead {
    pub fn new(now: Now, Mandate { plan, latest, since, predecessor }: Mandate) -> Self {
        let mut lead = Self {
            ledger: Ledger::new(latest, since),
            seats: Seats::new(plan.nodes()),
            roles: None,
            limit: Some(now.clock + plan.placement.gather_timeout.0),
            backed: None,
            next_roll_call: now.clock + PING,
            leave_by: None,
            dismissed: false,
            pending: Vec::new(),
            plan,
        };
        if let Some(lease) = predecessor.filter(|_| lead.ledger.progress().started.is_some()) {
            lead.seats.await_all_but(lease.node, now.clock);
            lead.fail(node_lost(&lease.name, "its agent, which was the lead, has gone"));
        }
        lead
    }

    /// A lead that cannot write to the store goes on while every node backs it: a full disk ends no training.
    pub fn is_entitled(&self, now: Now) -> bool {
        !self.ledger.deposed
            && now.clock < self.ledger.renewed.max(self.backed.unwrap_or_default()) + AUTHORITY
    }

    pub fn connections(&self) -> impl Iterator<Item = Connection> {
        self.seats.connections()
    }

    pub fn deadline(&self) -> Option<Duration> {
        let roles = self.roles.as_ref().and_then(Roles::deadline);
        [Some(self.next_roll_call), self.limit, self.ledger.deadline(), roles].into_iter().flatten().min()
    }

    pub fn on_store(&mut self, now: Now, reply: StoreReply) {
        self.ledger.on_reply(now, reply);
    }

    pub fn on_report(&mut self, now: Now, connection: Connection, report: Report) {
        let Some(node) = self.seats.node_of(connection) else {
            return match report {
                Report::Join(join) => self.on_join(now, connection, join),
                _ => self.pending.push(Action::Close(connection)),
            };
        };
        self.seats.hear(node, now.clock, None);
        match (report, &mut self.roles) {
            (Report::Ping { sent, echo }, _) => {
                self.seats.hear(node, now.clock, Some(echo));
                self.order(connection, Directive::Pong { sent: now.clock, echo: sent });
            }
            (Report::Cancel { urgency }, _) => self.cancel(urgency),
            (Report::Refresh, _) => self.ledger.write_now(now),
            (Report::Stuck { process }, _) => {
                self.order(connection, Directive::Exit { code: exit::BROKEN });
                self.lose(node, &format!("{process} has survived SIGKILL, so it is stuck in the kernel"));
            }
            (Report::Warning { message }, _) => {
                let warnings = &self.ledger.progress().warnings;
                if warnings.len() < WARNINGS_KEPT && !warnings.contains(&message) {
                    self.ledger.progress_mut().warnings.push(message);
                }
            }
            (Report::Port { ticket, port }, Some(roles)) => {
                roles.on_port(node, ticket, port, &mut self.ledger)
            }
            (Report::Exited { rank, failure }, Some(roles)) => {
                roles.on_exit(now, rank, failure, &mut self.ledger)
            }
            (Report::Cleared { ranks }, Some(roles)) => roles.on_cleared(&ranks, &mut self.ledger),
            _ => {}
        }
    }

    fn on_join(&mut self, now: Now, connection: Connection, join: Join) {
        self.ledger.deposed |= join.epoch > self.ledger.state().epoch;
        if self.ledger.deposed || self.dismissed {
            return self.pending.push(Action::Close(connection));
        }
        match self.seats.place_for(&join) {
            Err(reason) => self.order(connection, Directive::Refuse { reason }),
            // The agent in that seat may still have workers. This one tries again until that is settled.
            Ok(node) if self.seats.connection_of(node).is_some() => {
                self.pending.push(Action::Close(connection))
            }
            Ok(node) => {
                self.seats.take(node, connection, join, now.clock);
                self.order(connection, Directive::Pong { sent: now.clock, echo: Duration::ZERO });
            }
        }
    }

    pub fn on_closed(&mut self, connection: Connection) {
        if let Some(node) = self.seats.node_of(connection) {
            self.lose(node, "the connection to its agent was closed");
        }
    }

    fn lose(&mut self, node: u32, reason: &str) {
        let Some((connection, name)) = self.seats.vacate(node) else { return };
        self.pending.push(Action::Close(connection));
        let Some(roles) = self.roles.as_mut().filter(|_| !self.dismissed) else { return };
        let cause = node_lost(&name, reason);
        let was_needed = roles.on_node_lost(node, &cause);
        // A cut-off node is noticed long after its peers have died of it.
        if self.leave_by.is_none() && std::mem::take(&mut roles.blames_a_victim) {
            self.ledger.progress_mut().outcome = None;
        }
        if (was_needed || roles.is_ending()) && self.ledger.progress().outcome.is_none() {
            self.fail(cause);
        } else {
            self.pending.push(Action::Event(EventKind::warning(cause.message)));
        }
    }

    fn cancel(&mut self, urgency: Urgency) {
        self.conclude(Outcome::Cancelled);
        if let (Urgency::Immediate, Some(roles)) = (urgency, &mut self.roles) {
            roles.kill_all();
        }
    }

    fn fail(&mut self, cause: Cause) {
        if self.ledger.progress().outcome.is_none() {
            self.pending.push(Action::Event(EventKind::Failed { cause: cause.clone(), consequence: false }));
            self.conclude(Outcome::Failed(cause));
        }
    }

    /// The first outcome stands.
    fn conclude(&mut self, outcome: Outcome) {
        if self.ledger.progress().outcome.is_none() {
            self.ledger.progress_mut().outcome = Some(outcome);
            if let Some(roles) = &mut self.roles {
                roles.wind_up(&mut self.ledger);
            }
        }
    }

    pub fn advance(&mut self, now: Now, out: &mut Vec<Action>) {
        if now.clock >= self.next_roll_call {
            self.next_roll_call = now.clock + PING;
            for node in self.seats.silent(now.clock) {
                self.lose(node, &format!("nothing has been heard from it for {}", Span(SILENCE)));
            }
            self.backed = self.backed.max(self.seats.backed_by_all(now.clock));
        }
        if self.ledger.state().cancel {
            self.cancel(if self.ledger.state().kill { Urgency::Immediate } else { Urgency::Graceful });
        }
        if self.limit.take_if(|limit| now.clock >= *limit).is_some() {
            self.fail(self.overdue());
        }
        if self.roles.is_none() && self.seats.is_whole() && self.ledger.progress().outcome.is_none() {
            self.begin(now);
        }
        self.advance_roles(now);
        self.finish(now);
        if !self.dismissed {
            self.ledger.advance(now, out);
        }
        out.append(&mut self.pending);
    }

    fn overdue(&self) -> Cause {
        if let (Some(_), Some(time)) = (&self.roles, self.plan.time) {
            return Cause::new(CauseKind::Timeout, format!("the time limit of {time} was reached"));
        }
        let missing: Vec<String> = self.seats.missing().map(|node| node.to_string()).collect();
        let more = if missing.len() > NODES_NAMED { ", ..." } else { "" };
        let message = format!(
            "{} of {} nodes did not join within {}: node {}{more}",
            missing.len(),
            self.plan.nodes(),
            self.plan.placement.gather_timeout,
            missing[..missing.len().min(NODES_NAMED)].join(", "),
        );
        Cause::new(CauseKind::Start, message)
    }

    fn begin(&mut self, now: Now) {
        let ranks = match Ranks::assign(&self.plan, self.seats.joins()) {
            Ok(ranks) => ranks,
            Err(cause) => return self.fail(*cause),
        };
        self.limit = self.plan.time.map(|time| now.clock + time.0);
        self.ledger.progress_mut().started = Some(now.wall);
        self.pending
            .push(Action::Event(EventKind::Gathered { nodes: ranks.node_names(), workers: ranks.workers() }));
        self.pending
            .extend(ranks.shortfall(&self.plan).map(|message| Action::Event(EventKind::warning(message))));
        self.roles = Some(Roles::new(self.plan.clone(), ranks, &mut self.ledger));
    }

    fn advance_roles(&mut self, now: Now) {
        let Some(roles) = &mut self.roles else { return };
        if let Some(outcome) = roles.advance(now, &mut self.ledger) {
            self.conclude(outcome);
        }
        for effect in self.roles.as_mut().map(Roles::take_effects).unwrap_or_default() {
            match effect {
                Effect::Event(event) => self.pending.push(Action::Event(event)),
                Effect::Order(node, directive) => {
                    if let Some(connection) = self.seats.connection_of(node) {
                        self.order(connection, directive);
                    }
                }
            }
        }
    }

    /// Writes the end once no worker is left anywhere, and then lets the agents go.
    fn finish(&mut self, now: Now) {
        let Some(code) = self.ledger.progress().outcome.as_ref().map(Outcome::exit_code) else { return };
        if self.dismissed || self.seats.awaits_any() || self.roles.as_ref().is_some_and(Roles::has_workers) {
            return;
        }
        let leave_by = *self.leave_by.get_or_insert_with(|| {
            self.ledger.end(now);
            now.clock + LAST_SAVE
        });
        if self.ledger.is_saved() || now.clock >= leave_by {
            self.dismissed = true;
            for connection in self.seats.connections().collect::<Vec<_>>() {
                self.order(connection, Directive::Exit { code });
            }
        }
    }

    fn order(&mut self, connection: Connection, directive: Directive) {
        self.pending.push(Action::Order(connection, Order { epoch: self.ledger.state().epoch, directive }));
    }
}

fn node_lost(name: &str, reason: &str) -> Cause {
    Cause::new(CauseKind::NodeLost, format!("{name} was lost: {reason}")).on(name)
}
