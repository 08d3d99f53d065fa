//! What a lost node costs. Both a lead and its successor decide that, from the store alone.

use runyard_core::Plan;
use runyard_core::cause::Cause;
use runyard_core::event::EventKind;
use runyard_core::job::RestartScope;

use crate::Now;
use crate::ledger::Ledger;
use crate::timing::STEADY;

/// Uses a restart, if one is left.
pub(super) fn spend(
    plan: &Plan,
    ledger: &mut Ledger,
    cause: &Cause,
    scope: RestartScope,
) -> Option<EventKind> {
    if ledger.progress().restarts >= plan.restarts {
        return None;
    }
    ledger.progress_mut().restarts += 1;
    let mut cause = cause.clone();
    cause.stderr.clear();
    Some(EventKind::Restarting { cause, scope, restart: ledger.progress().restarts, of: plan.restarts })
}

/// Whether a loss that the run can do without is free. A program that brings down every node it is given must not
/// go on for ever.
pub(super) fn excuse(now: Now, plan: &Plan, ledger: &mut Ledger) -> bool {
    let (ran, (count, last)) = (ledger.ran(now), ledger.progress().excused);
    let count = if ran >= last + STEADY { 1 } else { count + 1 };
    ledger.progress_mut().excused = (count, ran);
    count <= 2 * plan.nodes()
}
