//! What a new leader makes of the state that the last one left.

use std::time::Duration;

use runyard_core::Plan;
use runyard_core::cause::{Cause, CauseKind};
use runyard_core::event::EventKind;
use runyard_core::job::RestartScope;
use runyard_core::state::{Lease, Progress, Wait};

use crate::fences::{Fence, Fences};
use crate::state_cache::StateCache;
use crate::timing::{KILL, STALLED_HANDOVER, STANDBY_HANDOVER, Timing};
use crate::{Now, budget};

#[derive(Debug)]
pub(super) struct Predecessor {
    pub lease: Lease,
    pub state: PreviousLeader,
    /// It has neither renewed the lease nor had this agent's backing since then.
    pub unchanged_since: Duration,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum PreviousLeader {
    /// It may be alive and cut off.
    Unknown,
    /// The same, but it had made this agent a standby.
    Silent,
    Dead,
    /// It is this very agent, whose lease ran out.
    Lapsed,
}

/// Fences the agents that may still have workers from the last leader.
pub(super) fn inherited_fences(
    now: Duration,
    plan: &Plan,
    progress: &Progress,
    predecessor: Option<&Predecessor>,
) -> Fences {
    let (mut fences, timing) = (Fences::default(), Timing::of(plan));
    for agent in &progress.roster {
        let until = match predecessor.map(|it| (it.state, &it.lease, it.unchanged_since)) {
            Some((PreviousLeader::Dead, lease, _)) if lease.agent == *agent => now + KILL,
            Some((_, lease, since)) if lease.is_taking_over => {
                (since + STALLED_HANDOVER).max(now + timing.handover())
            }
            Some((PreviousLeader::Dead | PreviousLeader::Lapsed, ..)) => now + timing.silence,
            Some((PreviousLeader::Silent, _, since)) => since + STANDBY_HANDOVER,
            Some((.., since)) if plan.recovery.quick_takeover && progress.may_lose_a_node(plan) => {
                (since + STALLED_HANDOVER).max(now + timing.handover())
            }
            _ => now + timing.handover(),
        };
        fences.raise(*agent, Fence { slot: None, until });
    }
    fences
}

/// Pays for the loss of the last leader, whose workers have all been killed. Returns the cause if the run cannot.
pub(super) fn settle(
    now: Now,
    plan: &Plan,
    cache: &mut StateCache,
    Predecessor { lease, state, .. }: &Predecessor,
) -> Result<Vec<EventKind>, Box<Cause>> {
    let progress = cache.progress();
    if progress.started.is_none() || progress.outcome.is_some() || progress.waiting.is_some() {
        return Ok(Vec::new());
    }
    let mut roles = plan.node_ranges();
    let (cause, can_go_on) = if *state == PreviousLeader::Lapsed {
        (
            node_lost(&lease.name, "as the leader, it was cut off from the run's store or the others"),
            progress.may_lose_a_node(plan),
        )
    } else {
        let can_go_on = plan.tasks.is_some()
            || roles.any(|(role, nodes)| nodes.contains(&lease.node) && role.can_spare_a_node());
        let reason = lease.holder_end.as_deref().unwrap_or(Cause::LEADER_GONE);
        (node_lost(&lease.name, reason), can_go_on)
    };
    cache.steps_mut().iter_mut().for_each(|steps| steps.unheard = Some(steps.latest.attempt));
    let sequel = if can_go_on && budget::is_free_loss(now, plan, cache) {
        EventKind::Interrupted { reason: "going on under a new leader".into(), cause: Some(cause.clone()) }
    } else {
        let restarting = budget::spend(plan, cache, &cause, RestartScope::Job).ok_or(cause.clone())?;
        cache.progress_mut().waiting = Some(Wait::new(cause.clone()));
        restarting
    };
    Ok(vec![EventKind::Failed { cause, consequence: false }, sequel])
}

pub(super) fn node_lost(name: &str, reason: &str) -> Cause {
    Cause::new(CauseKind::NodeLost, format!("{name} was lost: {reason}")).on(name)
}
