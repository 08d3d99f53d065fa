//! One node's side of the gang: it finds or becomes the leader, obeys it, and fences itself when it has none.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;

use runyard_core::Plan;
use runyard_core::cause::exit;
use runyard_core::state::{Lease, Outcome, Versioned};
use runyard_proto::control::{
    AgentMessage, Join, LeaderCommand, LeaderMessage, NodeCommand, NodeFacts, Urgency,
};

use runyard_proto::kept_state::Order;

use crate::failover::{Predecessor, PreviousLeader};
use crate::timing::{CANCEL_NOTIFY_TIMEOUT, REDIAL, STANDBY_LEASE, Timing};
use crate::{Action, DialError, Disconnect, Discovery, Now, Replacement, Route, StoreReply};

const FIRST_RETRY: Duration = Duration::from_millis(20);
const SLOWEST_RETRY: Duration = Duration::from_secs(2);
/// How long an agent with no plan waits for its leader to appear.
const ENDPOINT_TIMEOUT: Duration = Duration::from_secs(600);

/// A lease that has just been won.
#[derive(Debug)]
pub(super) struct LeaseGrant {
    pub plan: Arc<Plan>,
    pub replacement: Replacement,
    pub latest: Versioned,
    /// When the winning write was sent.
    pub since: Duration,
    pub predecessor: Option<Predecessor>,
    pub has_led_or_followed: bool,
    pub may_resign: bool,
}

#[derive(Debug)]
enum LeaderLink {
    Resting {
        until: Duration,
    },
    Loading,
    Claiming(Box<LeaseGrant>),
    Dialling,
    Following {
        joined: Duration,
        /// Until when the leader's answers let workers run.
        vouched: Option<Duration>,
        next_ping: Duration,
        leader_clock: Duration,
    },
    /// The leader is gone, and workers are being killed.
    Draining,
    Left,
}

#[derive(Debug)]
pub(super) struct Member {
    node: NodeFacts,
    discovery: Discovery,
    pub timing: Timing,
    /// Under the quick times, a takeover may be waiting for this member until then.
    hurries_until: Option<Duration>,
    link: LeaderLink,
    /// The newest epoch heard of. Older orders are refused.
    epoch: u64,
    /// Workers that have not been cleared.
    workers: BTreeSet<u32>,
    cancel: Option<Urgency>,
    /// The backend is taking this node away.
    is_leaving: bool,
    has_led_or_followed: bool,
    /// The run restarts because it keeps its state.
    keeps_state: bool,
    /// Its workers are paused until a ping sent since then is answered.
    resumed_at: Option<Duration>,
    /// It has resigned as the leader, and does not take its own lease back before then.
    stands_back_until: Option<Duration>,
    /// Another's lease, and since when it has looked like that.
    watched: Option<(Lease, Duration)>,
    /// Where the leader of `epoch` has answered before.
    reached: Option<String>,
    /// That address has since refused a connection. So would a firewall.
    refuted: bool,
    /// How the connection to that leader ended. A clean end and then a refusal mean that its process has ended.
    disconnect: Disconnect,
    retry: Duration,
    give_up_at: Duration,
    last_error: String,
}

impl Member {
    pub fn new(now: Now, node: NodeFacts, discovery: Discovery) -> Self {
        let (timeout, node_timeout) = match &discovery {
            Discovery::Store { plan, .. } => (plan.placement.gather_timeout.0, plan.recovery.node_timeout),
            Discovery::Endpoint(_) => (ENDPOINT_TIMEOUT, Default::default()),
        };
        Self {
            node,
            discovery,
            timing: Timing::new(node_timeout),
            hurries_until: None,
            link: LeaderLink::Resting { until: now.clock },
            epoch: 0,
            workers: BTreeSet::new(),
            cancel: None,
            is_leaving: false,
            has_led_or_followed: false,
            keeps_state: false,
            resumed_at: None,
            stands_back_until: None,
            watched: None,
            reached: None,
            refuted: false,
            disconnect: Disconnect::Broken,
            retry: FIRST_RETRY,
            give_up_at: now.clock + timeout,
            last_error: "the run's store does not answer".to_owned(),
        }
    }

    pub fn deadline(&self, store_busy: bool) -> Option<Duration> {
        match self.link {
            LeaderLink::Left => None,
            LeaderLink::Following { joined, vouched, next_ping, .. } => {
                Some(next_ping.min(vouched.unwrap_or(joined + self.timing.fence)))
            }
            LeaderLink::Resting { until } if !store_busy => Some(until.min(self.give_up_at)),
            _ => Some(self.give_up_at),
        }
    }

    pub fn check_deadlines(&mut self, now: Now, out: &mut Vec<Action>) {
        match self.link {
            LeaderLink::Following { joined, vouched, .. }
                if now.clock >= vouched.unwrap_or(joined + self.timing.fence) =>
            {
                tracing::debug!("the leader has not answered for {:?}", self.timing.fence);
                self.lose_leader(now, Disconnect::Broken, out)
            }
            LeaderLink::Following { .. } | LeaderLink::Left => {}
            _ if now.clock < self.give_up_at => {}
            _ if self.cancel.is_some() => self.leave(exit::CANCELLED, None, out),
            _ if self.is_leaving => self.leave(exit::REQUEUED, None, out),
            _ => self.leave(
                exit::BROKEN,
                Some(format!("gave up on finding the leader: {}", self.last_error)),
                out,
            ),
        }
    }

    pub fn advance(&mut self, now: Now, store_busy: bool, out: &mut Vec<Action>) {
        match &mut self.link {
            LeaderLink::Resting { until } if now.clock >= *until && !store_busy => match &self.discovery {
                Discovery::Store { .. } => {
                    self.link = LeaderLink::Loading;
                    out.push(Action::Load);
                }
                Discovery::Endpoint(endpoint) => {
                    self.link = LeaderLink::Dialling;
                    out.push(Action::Dial(vec![endpoint.clone()], None));
                }
            },
            LeaderLink::Following { next_ping, leader_clock, .. } if now.clock >= *next_ping => {
                *next_ping = now.clock + self.timing.ping;
                out.push(Action::ToLeader(AgentMessage::Ping { sent: now.clock, echo: *leader_clock }));
            }
            _ => {}
        }
    }

    /// Returns the lease grant if this agent has won the lease.
    pub fn on_store(&mut self, now: Now, reply: StoreReply, out: &mut Vec<Action>) -> Option<LeaseGrant> {
        if !matches!(self.link, LeaderLink::Loading | LeaderLink::Claiming(_)) {
            return None;
        }
        match (reply, std::mem::replace(&mut self.link, LeaderLink::Loading)) {
            (StoreReply::Saved { version }, LeaderLink::Claiming(mut grant)) => {
                tracing::debug!(epoch = grant.latest.state.epoch, "now the leader");
                grant.latest.version = version;
                self.learn_epoch(grant.latest.state.epoch);
                let own = IpAddr::V4(Ipv4Addr::LOCALHOST);
                self.join(now, own, own, out);
                return Some(*grant);
            }
            (StoreReply::Latest(latest), _) => self.on_latest(now, *latest, out),
            (StoreReply::Failed { message, .. }, _) => {
                self.rest(now, format!("the run's store fails: {message}"))
            }
            (StoreReply::Saved { .. }, _) => self.link = LeaderLink::Resting { until: now.clock },
        }
        None
    }

    fn on_latest(&mut self, now: Now, mut latest: Versioned, out: &mut Vec<Action>) {
        self.learn_epoch(latest.state.epoch);
        let Discovery::Store { plan, launch, addresses, replacement } = &self.discovery else { return };
        if latest.state.ended.is_some() || latest.state.launch != *launch {
            return self.leave(latest.state.outcome().map_or(0, Outcome::exit_code), None, out);
        }
        let NodeFacts { number, name, agent, .. } = self.node.clone();
        let mut unchanged_since = now.clock;
        let state = match &latest.state.lease {
            // The agent that this one replaces is dead.
            Some(lease) if lease.agent == agent && lease.addresses != *addresses => PreviousLeader::Dead,
            Some(lease) if lease.holder_end.is_some() => PreviousLeader::Dead,
            Some(lease) if lease.agent == agent => {
                if self.stands_back_until.is_some_and(|until| now.clock < until) {
                    return self.rest(now, "no other node has taken the lead".to_owned());
                }
                PreviousLeader::Lapsed
            }
            Some(lease) => {
                self.watched.take_if(|(watched, _)| watched != lease);
                let (_, since) = self.watched.get_or_insert_with(|| (lease.clone(), now.clock));
                unchanged_since = *since;
                let is_standby = lease.standbys.contains(&agent);
                let wait = if is_standby { STANDBY_LEASE } else { self.timing.lease };
                // Behind a firewall that refuses, a node would take the lease before the leader had replaced it.
                let has_ended =
                    self.refuted && (self.hurries_until.is_none() || self.disconnect == Disconnect::Clean);
                if now.clock < *since + wait && !has_ended {
                    let published = || lease.addresses.iter().map(ToString::to_string).collect();
                    out.push(Action::Dial(
                        self.reached.clone().map_or_else(published, |target| vec![target]),
                        self.reached.as_ref().filter(|_| self.hurries(now)).map(|_| REDIAL),
                    ));
                    self.link = LeaderLink::Dialling;
                    return;
                }
                if self.refuted && self.disconnect == Disconnect::Clean {
                    PreviousLeader::Dead
                } else if is_standby {
                    PreviousLeader::Silent
                } else {
                    PreviousLeader::Unknown
                }
            }
            None => PreviousLeader::Dead,
        };
        let lease = Lease {
            node: number.unwrap_or(0),
            name,
            agent,
            addresses: addresses.clone(),
            renewed: now.wall,
            standbys: Vec::new(),
            holder_end: None,
            is_taking_over: plan.recovery.quick_takeover
                && latest.state.progress.may_lose_a_node(plan)
                && !latest.state.progress.roster.is_empty(),
        };
        tracing::debug!(epoch = self.epoch + 1, previous_leader = ?state, "claiming the lease");
        let predecessor =
            latest.state.lease.replace(lease).map(|lease| Predecessor { lease, state, unchanged_since });
        latest.state.epoch = self.epoch + 1;
        out.push(Action::Save(Box::new(latest.clone())));
        self.link = LeaderLink::Claiming(Box::new(LeaseGrant {
            plan: plan.clone(),
            replacement: *replacement,
            latest,
            since: now.clock,
            predecessor,
            has_led_or_followed: self.has_led_or_followed,
            may_resign: self.stands_back_until.is_none(),
        }));
    }

    fn learn_epoch(&mut self, epoch: u64) {
        if epoch > self.epoch {
            (self.epoch, self.reached, self.refuted) = (epoch, None, false);
        }
    }

    pub fn on_dialled(&mut self, now: Now, route: Result<Route, DialError>, out: &mut Vec<Action>) {
        if !matches!(self.link, LeaderLink::Dialling) {
            return;
        }
        match route {
            Ok(route) => {
                self.reached = Some(route.target);
                self.join(now, route.address, route.leader_address, out);
            }
            Err(error) => {
                self.refuted = error.refused && self.reached.is_some();
                if self.refuted && matches!(self.discovery, Discovery::Endpoint(_)) {
                    return self.leave(
                        exit::BROKEN,
                        Some(format!("has lost the leader: {}", error.message)),
                        out,
                    );
                }
                self.rest(now, error.message);
            }
        }
    }

    fn join(&mut self, now: Now, address: IpAddr, leader_address: IpAddr, out: &mut Vec<Action>) {
        self.link = LeaderLink::Following {
            joined: now.clock,
            vouched: None,
            next_ping: now.clock + self.timing.ping,
            leader_clock: Duration::ZERO,
        };
        out.push(Action::ToLeader(AgentMessage::Join(Join {
            node: self.node.clone(),
            epoch: self.epoch,
            address,
            leader_address,
        })));
        out.extend(self.cancel.map(|urgency| Action::ToLeader(AgentMessage::Cancel { urgency })));
        out.extend(self.is_leaving.then_some(Action::ToLeader(AgentMessage::Leaving)));
    }

    pub fn on_message(&mut self, now: Now, message: LeaderMessage, out: &mut Vec<Action>) {
        let LeaderLink::Following { joined, vouched, leader_clock, next_ping } = &mut self.link else {
            return;
        };
        if message.epoch < self.epoch {
            tracing::debug!(theirs = message.epoch, ours = self.epoch, "refusing an order of an old epoch");
            return self.lose_leader(now, Disconnect::Broken, out);
        }
        self.epoch = message.epoch;
        match message.command {
            LeaderCommand::Pong { sent, echo, node_timeout, is_quick, valid_for } => {
                self.timing = Timing::new(node_timeout).quickened(is_quick);
                self.hurries_until = is_quick.then_some(now.clock + self.timing.lease);
                *next_ping = (*next_ping).min(now.clock + self.timing.ping);
                (*vouched, *leader_clock) = (Some(echo.max(*joined) + valid_for).max(*vouched), sent);
                // The wait for a lease starts afresh after every sign that this member has backed the leader.
                (self.watched, self.retry) = (None, FIRST_RETRY);
                let could_return = matches!(&self.discovery, Discovery::Store { plan, .. } if plan.may_lose_a_node() || self.keeps_state);
                self.give_up_at = now.clock + self.timing.fence + self.timing.rejoin(could_return);
                self.has_led_or_followed = true;
                out.extend(self.resumed_at.take_if(|time| echo >= *time).map(|_| Action::Pause(false)));
                // A first answer may have run out on its way.
                self.check_deadlines(now, out);
            }
            LeaderCommand::Node(command) => {
                if let NodeCommand::Start(start) = &command {
                    self.workers.extend(start.own_workers().iter().map(|worker| worker.rank));
                }
                if let NodeCommand::KeptState(Order::Begin(begin)) = &command {
                    self.keeps_state = begin.restarts_unasked;
                }
                out.push(Action::Node(command));
            }
            LeaderCommand::Exit { code } => self.leave(code, None, out),
            LeaderCommand::Refuse { reason } => {
                self.leave(exit::BROKEN, Some(format!("was turned away: {reason}")), out)
            }
        }
    }

    pub fn on_local(&mut self, now: Now, message: AgentMessage, out: &mut Vec<Action>) {
        if let AgentMessage::Cleared { ranks } = &message {
            for rank in ranks {
                self.workers.remove(rank);
            }
        }
        match (&self.link, message) {
            (LeaderLink::Following { .. }, message) => out.push(Action::ToLeader(message)),
            (LeaderLink::Draining, AgentMessage::Stuck { process }) => {
                self.leave(exit::BROKEN, Some(format!("could not end {process} with SIGKILL")), out);
            }
            (LeaderLink::Draining, _) if self.workers.is_empty() => {
                self.link = LeaderLink::Resting { until: now.clock }
            }
            _ => {}
        }
    }

    pub fn on_cancel(&mut self, now: Now, urgency: Urgency, out: &mut Vec<Action>) {
        self.cancel = self.cancel.max(Some(urgency));
        self.say_before_going(now, AgentMessage::Cancel { urgency }, out);
    }

    pub fn on_leave(&mut self, now: Now, out: &mut Vec<Action>) {
        self.is_leaving = true;
        self.say_before_going(now, AgentMessage::Leaving, out);
    }

    fn say_before_going(&mut self, now: Now, message: AgentMessage, out: &mut Vec<Action>) {
        match self.link {
            LeaderLink::Following { .. } => out.push(Action::ToLeader(message)),
            _ => self.give_up_at = self.give_up_at.min(now.clock + CANCEL_NOTIFY_TIMEOUT),
        }
    }

    pub fn on_resumed(&mut self, now: Now, out: &mut Vec<Action>) {
        if let LeaderLink::Following { next_ping, .. } = &mut self.link {
            (*next_ping, self.resumed_at) = (now.clock, Some(now.clock));
            out.push(Action::Pause(true));
        }
    }

    pub fn stand_back(&mut self, now: Now) {
        self.stands_back_until = Some(now.clock + self.timing.resignation());
    }

    /// Workers never run without a leader, so joining one always means having none.
    pub fn lose_leader(&mut self, now: Now, disconnect: Disconnect, out: &mut Vec<Action>) {
        if !matches!(self.link, LeaderLink::Following { .. }) {
            return;
        }
        out.push(Action::HangUp);
        (self.disconnect, self.resumed_at) = (disconnect, None);
        self.rest(now, "the connection to it was lost".to_owned());
        if self.cancel.is_some() || self.is_leaving {
            self.give_up_at = now.clock + CANCEL_NOTIFY_TIMEOUT;
        }
        if !self.workers.is_empty() {
            self.link = LeaderLink::Draining;
            out.push(Action::Node(NodeCommand::kill(self.workers.iter().copied().collect())));
        }
    }

    fn hurries(&self, now: Now) -> bool {
        self.hurries_until.is_some_and(|until| now.clock < until)
    }

    fn rest(&mut self, now: Now, last_error: String) {
        self.link = LeaderLink::Resting { until: now.clock + self.retry };
        self.retry = (self.retry * 2).min(if self.hurries(now) { self.timing.ping } else { SLOWEST_RETRY });
        self.last_error = last_error;
    }

    fn leave(&mut self, code: u8, error: Option<String>, out: &mut Vec<Action>) {
        self.link = LeaderLink::Left;
        out.push(Action::Exit { code, error });
    }
}
