use runyard_core::cause::CauseKind;
use runyard_core::event::{Event, EventKind};
use serde::Serialize;

use super::Subject;
use crate::cli::remote::{self, StdinUse};
use crate::cli::{Context, print, summary};
use crate::{Result, Status};

const EVENTS_SHOWN: usize = 40;

/// Explain why a run failed, restarted or is still pending
#[derive(clap::Args)]
#[command(after_help = "Example:\n  runyard why last")]
pub struct Args {
    #[command(flatten)]
    subject: Subject,
}

#[derive(Serialize)]
struct WhyOutput {
    #[serde(flatten)]
    status: Status,
    events: Vec<Event>,
}

pub fn run(args: &Args, context: &Context) -> Result<u8> {
    if let Some(status) = remote::relay(context, Some(&args.subject.name), StdinUse::None)? {
        return Ok(status);
    }
    let mut run = args.subject.find(context)?;
    run.fetch_logs()?;
    let (mut events, status) = (run.events()?, run.last_status());
    // The status has the latest count.
    events.retain(|event| !event.kind.is_count());
    if args.subject.json {
        print::json(&WhyOutput { status, events })?;
        return Ok(0);
    }
    let mut lines = vec![summary::headline(&status)];
    lines.extend(summary::explanation(&status));
    lines.extend(summary::training(&status).into_iter().map(|(name, text)| format!("  {name}: {text}")));
    lines.extend(status.warnings.iter().map(|warning| format!("  warning: {warning}")));
    let last_hang = events.iter().rev().find_map(|event| match &event.kind {
        EventKind::Stacks { groups, quiet_for: Some(_), .. } => Some(("hang", groups)),
        EventKind::Stalled { groups, .. } => Some(("stall", groups)),
        _ => None,
    });
    if let Some((what, groups)) = last_hang {
        lines.push(format!("\nThe stacks at the last {what}:"));
        lines.extend(summary::stacks(groups).iter().map(|line| format!("  {line}")));
    }
    let skipped = events.len().saturating_sub(EVENTS_SHOWN);
    if !events.is_empty() {
        lines.push(String::new());
    }
    if skipped > 0 {
        lines.push(format!("({skipped} earlier events are in --json)"));
    }
    let line = |event: &Event| {
        let text = match &event.kind {
            // Its cause is the line above.
            EventKind::Restarting { scope, restart, of, .. } => {
                format!("restarting the {scope} ({})", runyard_core::event::out_of(*restart, *of))
            }
            EventKind::Interrupted { reason, cause: Some(cause) }
                if matches!(cause.kind, CauseKind::NodeLost | CauseKind::Start) =>
            {
                reason.clone()
            }
            EventKind::Failed { cause, consequence: false } if status.cause.as_ref() != Some(cause) => {
                let advice = cause.advice().map(|advice| format!("\n  help: {advice}"));
                print::plain(&cause.to_string()) + &advice.unwrap_or_default()
            }
            other => print::plain(&other.to_string()),
        };
        format!("{}  {text}", print::local_time(event.time))
    };
    lines.extend(events[skipped..].iter().map(line));
    print::out(&lines.join("\n"))?;
    Ok(0)
}
