//! Each failure or interruption, with what runyard did about it.

use jiff::Timestamp;
use runyard_core::cause::{Cause, CauseKind};
use runyard_core::event::{EventKind, out_of};
use runyard_core::stacks::Stack;
use serde::Serialize;

use super::HistoryClock;
use crate::Status;

#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Incident {
    pub time: Timestamp,
    pub seconds: f64,
    pub cause: Cause,
    /// False for a preemption or the end of an allocation that the run went on from.
    pub is_failure: bool,
    /// What runyard did next.
    pub response: Option<String>,
    pub has_ended_the_run: bool,
    pub advice: Option<&'static str>,
    /// Of a hang.
    pub stacks: Vec<Stack>,
}

pub(super) fn list(clock: &HistoryClock<'_>, status: &Status) -> Vec<Incident> {
    let new = |time, cause: &Cause, is_failure| Incident {
        time,
        seconds: clock.seconds(time),
        cause: cause.clone(),
        is_failure,
        response: None,
        has_ended_the_run: false,
        advice: cause.advice(),
        stacks: Vec::new(),
    };
    // Later events repeat a cause without its stderr.
    let is_of = |incident: &Incident, cause: &Cause| {
        incident.response.is_none()
            && (incident.cause.rank, &incident.cause.message) == (cause.rank, &cause.message)
    };
    let (mut incidents, mut stacks) = (Vec::<Incident>::new(), &Vec::new());
    for event in clock.0.iter().flat_map(|launch| &launch.events) {
        let (cause, response, is_failure) = match &event.kind {
            EventKind::Stacks { groups, quiet_for: Some(_), .. } => {
                stacks = groups;
                continue;
            }
            EventKind::Failed { cause, consequence: false } => {
                let stacks = if cause.kind == CauseKind::Hang { stacks.clone() } else { Vec::new() };
                incidents.push(Incident { stacks, ..new(event.time, cause, true) });
                continue;
            }
            EventKind::Restarting { cause, scope, restart, of } => {
                (cause, format!("restarting the {scope} (restart {})", out_of(*restart, *of)), true)
            }
            EventKind::Interrupted { cause: Some(cause), reason } => (cause, reason.clone(), false),
            _ => continue,
        };
        match incidents.last_mut().filter(|last| is_of(last, cause)) {
            Some(last) => last.response = Some(response),
            None => {
                incidents.push(Incident { response: Some(response), ..new(event.time, cause, is_failure) })
            }
        }
    }
    // A backend or a client may have found the cause, and then no event has it.
    if let Some((cause, time)) = status.cause.as_ref().zip(status.ended) {
        match incidents.iter_mut().rfind(|incident| is_of(incident, cause)) {
            Some(told) => told.has_ended_the_run = true,
            None => incidents.push(Incident { has_ended_the_run: true, ..new(time, cause, true) }),
        }
    }
    incidents
}
