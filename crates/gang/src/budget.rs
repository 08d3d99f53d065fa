//! What a lost node costs. Both a leader and its successor decide that, from the store alone.

use runyard_core::Plan;
use runyard_core::cause::Cause;
use runyard_core::event::EventKind;
use runyard_core::job::RestartScope;

use crate::Now;
use crate::state_cache::StateCache;
use crate::timing::LOSS_RESET_AFTER;

/// Uses a restart, if one is left.
pub(super) fn spend(
    plan: &Plan,
    cache: &mut StateCache,
    cause: &Cause,
    scope: RestartScope,
) -> Option<EventKind> {
    if !cache.progress().has_restart(plan) {
        return None;
    }
    if let Err(reason) = cache.progress_mut().spend_restart(plan, cause) {
        reason.into_iter().for_each(|reason| cache.warn(reason));
        return None;
    }
    let mut cause = cause.clone();
    cause.stderr.clear();
    Some(EventKind::Restarting { cause, scope, restart: cache.progress().restarts, of: plan.restarts })
}

/// Whether a loss that the run can do without is free. A program that brings down every node it is given must not
/// go on for ever.
pub(super) fn is_free_loss(now: Now, plan: &Plan, cache: &mut StateCache) -> bool {
    let (ran, (count, last)) = (cache.ran(now), cache.progress().free_losses);
    let count = if ran >= last + LOSS_RESET_AFTER { 1 } else { count + 1 };
    cache.progress_mut().free_losses = (count, ran);
    count <= 2 * plan.nodes()
}
