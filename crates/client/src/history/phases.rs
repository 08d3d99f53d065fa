//! What a stretch of time was spent on.

use serde::Serialize;

/// Where several hold at once, as with several roles, the last of these counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    Stopping,
    Queued,
    Other,
    Starting,
    Silent,
    Redone,
    Productive,
    Stalled,
}

impl Phase {
    pub const ALL: [Self; 8] = [
        Self::Productive,
        Self::Redone,
        Self::Stalled,
        Self::Queued,
        Self::Starting,
        Self::Silent,
        Self::Stopping,
        Self::Other,
    ];
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Stretch {
    pub phase: Phase,
    pub from: f64,
    pub to: f64,
}

/// Makes stretches that overlap into ones that follow each other.
pub(super) fn flatten(stretches: &[Stretch]) -> Vec<Stretch> {
    let mut edges: Vec<(f64, Phase, i32)> = (stretches.iter().filter(|stretch| stretch.from < stretch.to))
        .flat_map(|stretch| [(stretch.from, stretch.phase, 1), (stretch.to, stretch.phase, -1)])
        .collect();
    edges.sort_by(|a, b| a.0.total_cmp(&b.0));
    let (mut flat, mut open) = (Vec::<Stretch>::new(), [0; Phase::ALL.len()]);
    for (&(from, phase, change), &(to, ..)) in edges.iter().zip(edges.iter().skip(1)) {
        open[phase as usize] += change;
        let phase = Phase::ALL.into_iter().filter(|phase| open[*phase as usize] > 0).max();
        match (phase.filter(|_| from < to), flat.last_mut()) {
            (Some(phase), Some(last)) if (last.phase, last.to) == (phase, from) => last.to = to,
            (Some(phase), _) => flat.push(Stretch { phase, from, to }),
            (None, _) => {}
        }
    }
    flat
}
