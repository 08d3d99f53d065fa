//! How each stage's tasks got on.

use runyard_core::event::EventKind;

use super::{HistoryClock, Track};

const MOST_POINTS: usize = 400;

/// For each stage, how many tasks had ended at what time. Each launch is a piece of its own.
pub(super) fn ended(clock: &HistoryClock<'_>) -> Vec<Track> {
    let mut tracks: Vec<Track> = Vec::new();
    for launch in clock.0 {
        let samples = launch.events.iter().filter_map(|event| match &event.kind {
            EventKind::Tasks { stages } => Some((clock.seconds(event.time), stages)),
            _ => None,
        });
        let samples: Vec<_> = samples.collect();
        let thinned = samples.iter().rev().step_by(samples.len() / MOST_POINTS + 1).rev();
        for (place, stage) in samples.first().into_iter().flat_map(|(_, stages)| stages.iter().enumerate()) {
            if tracks.len() == place {
                tracks.push(Track { name: stage.name.clone(), pieces: Vec::new() });
            }
            let points = thinned
                .clone()
                .filter_map(|(time, stages)| Some([*time, stages.get(place)?.counts.ended().into()]));
            tracks[place].pieces.push(points.collect());
        }
    }
    tracks
}
