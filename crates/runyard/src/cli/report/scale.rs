//! An axis: where a value lies on it, and its labels.

use std::time::Duration;

use maud::{Markup, html};
use runyard_core::units::Span;

const MOST_STEPS: f64 = 5.0;
const TIME_STEPS: [f64; 19] = [
    0.01, 0.05, 0.1, 0.2, 0.5, 1.0, 2.0, 5.0, 10.0, 20.0, 30.0, 60.0, 120.0, 300.0, 600.0, 1200.0, 1800.0,
    3600.0, 7200.0,
];
const HOUR: f64 = 3_600.0;

pub(super) struct Scale {
    low: f64,
    pub high: f64,
    pub is_logarithmic: bool,
    pub ticks: Vec<(f64, String)>,
}

impl Scale {
    pub fn linear(low: f64, high: f64) -> Self {
        let (low, high) = apart(low, high);
        let step = round_step(high / MOST_STEPS - low / MOST_STEPS);
        let largest = low.abs().max(high.abs());
        Self::stepped(low, high, step, |value| label(value, step, largest))
    }

    pub fn time(low: f64, high: f64) -> Self {
        let (low, high) = (low, high.max(low + 0.01));
        let least = (high - low) / MOST_STEPS;
        let long = [6.0, 12.0, 24.0].map(|hours| hours * HOUR);
        let step = TIME_STEPS.into_iter().chain(long).find(|step| *step >= least);
        let step = step.unwrap_or_else(|| round_step(least / 24.0 / HOUR) * 24.0 * HOUR);
        Self::stepped(low, high, step, |seconds| {
            Span(Duration::from_millis((seconds * 1e3).round() as u64)).to_string()
        })
    }

    /// Both ends are above zero.
    pub fn logarithmic(low: f64, high: f64) -> Self {
        let step = ((high.log10() - low.log10()) / MOST_STEPS).ceil().max(1.0);
        let mut scale = Self::stepped(low.log10(), high.log10(), step, |power| number(10f64.powf(power)));
        scale.ticks.iter_mut().for_each(|(power, _)| *power = 10f64.powf(*power));
        Self { is_logarithmic: true, ..scale }
    }

    fn stepped(low: f64, high: f64, step: f64, label: impl Fn(f64) -> String) -> Self {
        let values = (0..=MOST_STEPS as u32).map(|count| ((low / step).ceil() + f64::from(count)) * step);
        let ticks =
            values.filter(|value| *value - high <= step * 1e-9).map(|value| (value, label(value))).collect();
        Self { low, high, is_logarithmic: false, ticks }
    }

    /// From 0 to 1. Halves are taken, since the difference of two finite numbers may not be finite.
    pub fn share(&self, value: f64) -> f64 {
        let value = if self.is_logarithmic { value.log10() } else { value };
        ((value / 2.0 - self.low / 2.0) / (self.high / 2.0 - self.low / 2.0)).clamp(0.0, 1.0)
    }

    pub fn labels_across(&self) -> Markup {
        html! {
            div.across {
                @for (value, label) in &self.ticks { span style={ "left:" (percent(self.share(*value))) } { (label) } }
            }
        }
    }
}

/// A range with room in it, even for a value that never changes.
fn apart(low: f64, high: f64) -> (f64, f64) {
    if high - low > high.abs().max(1e-290) * 1e-9 {
        return (low, high);
    }
    let margin = if low.abs() < 1e-290 { 1.0 } else { low.abs() / 10.0 };
    ((low - margin).max(f64::MIN), (high + margin).min(f64::MAX))
}

/// The least of 1, 2 and 5 times a power of ten that is no less than `least`.
fn round_step(least: f64) -> f64 {
    let power = 10f64.powf(least.log10().floor());
    [1.0, 2.0, 5.0]
        .into_iter()
        .map(|factor| factor * power)
        .find(|step| *step >= least)
        .unwrap_or(10.0 * power)
}

/// With as many digits as tell it from its neighbours.
fn label(value: f64, step: f64, largest: f64) -> String {
    let decimals = |step: f64| (-step.log10() - 1e-9).ceil().max(0.0) as usize;
    let (unit, suffix) = match largest {
        _ if value.abs() < step / 2.0 => return "0".to_owned(),
        ..1e-3 | 1e12.. => {
            return format!("{value:.*e}", decimals(step / 10f64.powf(largest.log10().floor())));
        }
        1e9.. => (1e9, "G"),
        1e6.. => (1e6, "M"),
        1e4.. => (1e3, "k"),
        _ => (1.0, ""),
    };
    format!("{:.*}{suffix}", decimals(step / unit), value / unit)
}

/// To four significant digits, unless it is whole.
pub(super) fn number(value: f64) -> String {
    let rounded = format!("{value:.3e}").parse().unwrap_or(value);
    match value.abs() {
        size if size < 1e9 && value.fract() == 0.0 => value.to_string(),
        1e-3..1e9 => rounded.to_string(),
        _ => format!("{rounded:e}"),
    }
}

/// For a style.
pub(super) fn percent(share: f64) -> String {
    format!("{:.2}%", share * 100.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_are_round_and_differ_for_any_finite_range() {
        let labels = |scale: Scale| Vec::from_iter(scale.ticks.into_iter().map(|tick| tick.1)).join(" ");
        assert_eq!(labels(Scale::linear(-0.13, 0.31)), "-0.1 0 0.1 0.2 0.3");
        assert_eq!(labels(Scale::linear(0.0, 999_999.0)), "0 200k 400k 600k 800k");
        assert_eq!(labels(Scale::linear(3e-4, 3e-4)), "2.8e-4 3.0e-4 3.2e-4");
        assert_eq!(labels(Scale::linear(f64::MIN, f64::MAX)), "-1e308 0 1e308");
        assert_eq!(labels(Scale::logarithmic(5e-4, 20.0)), "0.001 0.01 0.1 1 10");
        assert_eq!(labels(Scale::time(0.0, 7.0 * 24.0 * HOUR)), "0s 48h 96h 144h");
        assert_eq!(Scale::linear(f64::MIN, f64::MAX).share(0.0), 0.5);
    }
}
