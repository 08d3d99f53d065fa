//! Finds when a job's script has run in the project itself, and so which of the files there are its outputs.

use std::ops::RangeInclusive;
use std::path::Path;

use jiff::{SignedDuration, Timestamp};
use runyard_backend::staging::snapshot::Writer;
use runyard_core::job::Command;
use runyard_core::state::{State, Store};
use runyard_record::{Header, Home, Record};

/// Files get their times from a coarser clock.
const TICK: SignedDuration = SignedDuration::from_millis(4);
/// A number after one of these chooses what a script does.
const SWITCHES: [&str; 4] = ["mode", "phase", "stage", "step"];

/// When a run's workers could write files.
pub(super) fn span(header: &Header, state: &State) -> Option<RangeInclusive<Timestamp>> {
    let started = if state.launch == 0 { state.progress.started? } else { header.created };
    Some(started - TICK..=state.ended.unwrap_or(Timestamp::MAX))
}

/// A command's script or module, and its arguments without those that only set a number.
fn invocation(command: &Command) -> Option<(String, Vec<String>)> {
    let words = command.words();
    let is_script = |word: &String| word.ends_with(".py") || word.ends_with(".sh");
    let place =
        words.iter().position(is_script).or_else(|| Some(words.iter().position(|word| word == "-m")? + 1))?;
    let script = words.get(place)?.trim_start_matches("./").to_owned();
    let mut arguments = Vec::<String>::new();
    for word in &words[place + 1..] {
        let (name, value) = word.split_once('=').map_or((None, &**word), |(name, value)| (Some(name), value));
        let option = name.or(arguments.last().map(String::as_str).filter(|last| last.starts_with('-')));
        if value.parse::<f64>().is_err()
            || option.is_some_and(|name| SWITCHES.contains(&name.trim_start_matches('-')))
        {
            arguments.extend(name.into_iter().chain([value]).map(String::from));
        } else if name.is_none() && option.is_some() {
            arguments.pop();
        }
    }
    Some((script, arguments))
}

pub(super) fn runs(home: &Home, here: &Path, command: &Command) -> Vec<(RangeInclusive<Timestamp>, Writer)> {
    let Some((script, arguments)) = invocation(command) else { return Vec::new() };
    let run = |record: Record| {
        let header = record.header().ok().filter(|header| header.work_dir.as_deref() == Some(here))?;
        let (_, theirs) =
            invocation(&Command::Shell(header.command.clone()?)).filter(|(name, _)| *name == script)?;
        let writer = if theirs == arguments { Writer::Trial } else { Writer::OtherArguments };
        Some((span(&header, &record.store().load().ok()?.state)?, writer))
    };
    home.records().into_iter().flatten().filter_map(run).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_numbers_are_no_other_invocation() {
        let of = |line: &str| invocation(&Command::Shell(line.into())).unwrap();
        for trial in
            ["./train.py --fast", "python train.py --steps 10 --fast lr=1e-3", "train.py --lr=-1 --fast"]
        {
            assert_eq!(of(trial), of("train.py --fast --lr 0.1"), "{trial}");
        }
        for (one, other) in
            [("--prepare", "--train"), ("--stage 1", "--stage=2"), ("", "fit"), ("data=a", "data=b")]
        {
            assert_ne!(of(&format!("a.py {one}")), of(&format!("a.py {other}")));
        }
        assert_ne!(of("python -m a.prepare").0, of("python -m a.train").0);
    }
}
