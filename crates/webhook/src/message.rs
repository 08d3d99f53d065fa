//! The JSON that a webhook gets.

use runyard_core::cause::Cause;
use runyard_core::event::EventKind;
use runyard_core::state::{Outcome, State};
use serde_json::json;

const TEXT_CHARS: usize = 600;

pub(crate) struct Message {
    pub event: &'static str,
    pub json: String,
}

impl Message {
    pub fn of_event(id: &str, name: &str, event: &EventKind, state: &State) -> Option<Self> {
        let (event, number, verb, detail, cause) = match event {
            EventKind::Restarting { cause, restart, of, .. } => (
                "restart",
                i64::from(*restart),
                "is restarting",
                format!(" (restart {}): {cause}", runyard_core::event::out_of(*restart, *of)),
                Some(cause),
            ),
            EventKind::Stalled { stall, .. } => {
                ("stall", stall.since.as_second(), "has stalled", format!(": {}", stall.message), None)
            }
            _ => return None,
        };
        Some(Self::new((event, number), id, name, state, cause, (verb, &detail)))
    }

    pub fn of_end(id: &str, name: &str, state: &State) -> Self {
        let verb = match state.outcome() {
            Some(Outcome::Succeeded) => "succeeded",
            Some(Outcome::Failed(_)) => "failed",
            Some(Outcome::Cancelled) => "was cancelled",
            Some(Outcome::Lost(_)) | None => "was lost",
        };
        let cause = state.outcome().and_then(Outcome::cause);
        let detail = cause.map(|cause| format!(": {cause}")).unwrap_or_default();
        Self::new(("end", 0), id, name, state, cause, (verb, &detail))
    }

    fn new(
        (event, number): (&'static str, i64),
        id: &str,
        name: &str,
        state: &State,
        cause: Option<&Cause>,
        (verb, detail): (&str, &str),
    ) -> Self {
        let step = state.progress.steps.as_ref().and_then(|steps| Some(steps.latest.best()?.step));
        let at = step.map(|step| format!(" at step {step}")).unwrap_or_default();
        // A worker's output is not for a third party.
        let mut cause = json!(cause);
        cause.as_object_mut().and_then(|cause| cause.remove("stderr"));
        let json = json!({
            "event": event,
            "id": id,
            // A leader that dies cannot note what it has told, so its successor may tell that again.
            "notice_id": format!("{id}/{}/{event}/{number}", state.launch),
            "name": name,
            "state": state.run_state(),
            "step": step,
            "cause": cause,
            "text": plain_text(&format!("Run {id} {verb}{at}{}.", detail.trim_end_matches('.'))),
            "mrkdwn": false,
        });
        Self { event, json: json.to_string() }
    }
}

/// One line, in which Slack finds no mention and no link with another label.
fn plain_text(text: &str) -> String {
    let line: String = text.chars().take(TEXT_CHARS).map(|c| if c.is_control() { ' ' } else { c }).collect();
    line.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
