//! The gang's life cycle, as a state machine: inputs and the time go in, actions come out.
//!
//! Every agent is a [`member`]. The one that holds the lease is also the [`leader`], and its own member talks to it
//! through the same messages as the others.

mod budget;
mod crash_loop;
mod failover;
mod fences;
mod interface;
mod kept_state;
mod leader;
mod log;
mod member;
mod membership;
mod pool;
mod ranks;
mod roles;
mod runner_set;
mod state_cache;
#[cfg(test)]
mod tests;
pub mod timing;
mod watch;
mod work;

use std::collections::VecDeque;
use std::time::Duration;

use runyard_proto::control::NodeFacts;

use self::interface::OWN;
pub use self::interface::{
    Action, Connection, DialError, Disconnect, Discovery, DispatcherCommand, DispatcherEvent, Input, Now,
    Replacement, Route, StoreReply,
};
use self::leader::Leader;
use self::member::Member;

use self::state_cache::Revision;

/// One agent's view of its gang.
#[derive(Debug)]
pub struct Gang {
    member: Member,
    leader: Option<Leader>,
    /// The store is asked one thing at a time.
    store_busy: bool,
    /// What a leader that was suspended puts off, until that revision has shown whether it still leads.
    held: Option<(Revision, Vec<Input>)>,
    actions: VecDeque<Action>,
}

impl Gang {
    /// Give it an [`Input::Tick`] to begin.
    pub fn new(now: Now, node: NodeFacts, discovery: Discovery) -> Self {
        Self {
            member: Member::new(now, node, discovery),
            leader: None,
            store_busy: false,
            held: None,
            actions: VecDeque::new(),
        }
    }

    pub fn handle(&mut self, now: Now, input: Input) {
        let mut inputs = VecDeque::from([input]);
        while let Some(input) = inputs.pop_front() {
            let input = match (input, &mut self.held) {
                (input @ (Input::Store(_) | Input::Tick | Input::Resumed), _) | (input, None) => input,
                (input, Some((_, held))) => {
                    held.push(input);
                    continue;
                }
            };
            log::input(&input);
            let mut out = Vec::new();
            // Deadlines first: nothing is obeyed or vouched for under a lease that has run out.
            self.step_down_unless_entitled(now, &mut out);
            self.member.check_deadlines(now, &mut out);
            self.dispatch(now, input, &mut out);
            self.step_down_unless_entitled(now, &mut out);
            if let Some(leader) = &mut self.leader {
                leader.advance(now, &mut out);
            }
            self.step_down_unless_entitled(now, &mut out);
            self.member.advance(now, self.store_busy, &mut out);
            let is_settled = |(revision, _): &mut (Revision, _)| {
                self.leader.as_ref().is_none_or(|leader| leader.has_tried(*revision))
            };
            inputs.extend(self.held.take_if(is_settled).into_iter().flat_map(|(_, held)| held));
            for action in out {
                log::action(&action);
                self.store_busy |= matches!(action, Action::Load | Action::Save(_));
                match action {
                    Action::ToAgent(OWN, message) => inputs.push_back(Input::FromLeader(message)),
                    Action::Close(OWN) => inputs.push_back(Input::LeaderClosed(Disconnect::Clean)),
                    Action::ToLeader(message) if self.leader.is_some() => {
                        inputs.push_back(Input::FromAgent(OWN, message))
                    }
                    Action::HangUp if self.leader.is_some() => {
                        inputs.push_back(Input::Closed(OWN, Disconnect::Clean))
                    }
                    action => self.actions.push_back(action),
                }
            }
        }
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// The run's state, while this agent leads. It may be ahead of the store's.
    pub fn state(&self) -> Option<&runyard_core::state::State> {
        self.leader.as_ref().map(Leader::state)
    }

    /// The greeting of the agent that has this rank, while this agent leads.
    pub fn agent_of(&self, rank: u32) -> Option<runyard_proto::control::Join> {
        self.leader.as_ref()?.agent_of(rank)
    }

    pub fn timing(&self) -> timing::Timing {
        self.member.timing
    }

    /// When to give the next [`Input::Tick`].
    pub fn deadline(&self) -> Option<Duration> {
        let leader = self.leader.as_ref().and_then(Leader::deadline);
        self.member.deadline(self.store_busy).into_iter().chain(leader).min()
    }

    fn dispatch(&mut self, now: Now, input: Input, out: &mut Vec<Action>) {
        self.store_busy &= !matches!(input, Input::Store(_));
        match (input, &mut self.leader) {
            (Input::Tick, _) | (Input::Closed(..) | Input::Dispatcher(..), None) => {}
            (Input::Dispatcher(epoch, event), Some(leader)) => leader.on_dispatcher(now, epoch, event),
            (Input::Store(reply), Some(leader)) => leader.on_store(now, reply),
            (Input::Store(reply), None) => {
                self.leader = self.member.on_store(now, reply, out).map(|grant| Leader::new(now, grant));
            }
            (Input::FromAgent(connection, message), Some(leader)) => {
                leader.on_message(now, connection, message)
            }
            (Input::FromAgent(connection, _), None) => out.push(Action::Close(connection)),
            (Input::Closed(connection, disconnect), Some(leader)) => {
                leader.on_closed(now, connection, disconnect)
            }
            (Input::Dialled(route), _) => self.member.on_dialled(now, route, out),
            (Input::FromLeader(message), _) => self.member.on_message(now, message, out),
            (Input::LeaderClosed(disconnect), _) => self.member.lose_leader(now, disconnect, out),
            (Input::Local(message), _) => self.member.on_local(now, message, out),
            (Input::Cancel(urgency), _) => self.member.on_cancel(now, urgency, out),
            (Input::Resumed, leader) => {
                self.member.on_resumed(now, out);
                let held = self.held.take().map(|(_, held)| held).unwrap_or_default();
                self.held = leader.as_mut().map(|leader| (leader.ask_store(now), held));
            }
            (Input::Leave, _) => self.member.on_leave(now, out),
        }
    }

    fn step_down_unless_entitled(&mut self, now: Now, out: &mut Vec<Action>) {
        if let Some(leader) = self.leader.take_if(|leader| !leader.is_entitled(now)) {
            tracing::debug!(has_resigned = leader.has_resigned, "no longer the leader");
            out.extend(leader.connections().filter(|connection| *connection != OWN).map(Action::Close));
            out.extend(leader.has_dispatcher().then_some(Action::Dispatcher(DispatcherCommand::Abandon)));
            self.member.lose_leader(now, Disconnect::Broken, out);
            if leader.has_resigned {
                self.member.stand_back(now);
            }
        }
    }
}
