//! Whole numbers within bounds.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use crate::limits;
use crate::units::scalar;

pub(super) fn count(typed: &str, what: &str, range: RangeInclusive<u32>) -> Result<u32, String> {
    whole(typed, &format!("a number of {what}"), range)
}

fn whole(typed: &str, expected: &str, range: RangeInclusive<u32>) -> Result<u32, String> {
    let (least, most) = (range.start(), range.end());
    let advice = || format!("`{typed}` is not {expected}; use a whole number from {least} to {most}");
    typed.trim().parse().ok().filter(|number| range.contains(number)).ok_or_else(advice)
}

/// One with a type of its own.
macro_rules! counted {
    ($(#[$doc:meta])* $name:ident($number:ty), $expected:literal, $least:literal, $most:expr) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub struct $name(pub $number);

        scalar!($name, $expected, {"type": "integer", "minimum": $least, "maximum": $most});

        impl FromStr for $name {
            type Err = String;

            fn from_str(typed: &str) -> Result<Self, String> {
                whole(typed, $expected, $least..=$most).map(|number| Self(number as $number))
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

counted!(
    /// A number of spare nodes.
    Spares(u32), "a number of spare nodes", 0, limits::NODES
);
counted!(
    /// How many failures a run may recover from.
    Restarts(u32), "a number of restarts", 0, 1_000_000
);
counted!(
    /// A worker's exit status, or 128 + N for signal N.
    Status(u8), "an exit status", 1, 255
);
counted!(
    /// Items for each task.
    Batch(u16), "a number of items for each task", 1, 10_000
);
counted!(
    /// How often a task that fails is tried again.
    Retries(u16), "a number of retries", 0, 10_000
);
counted!(
    /// The steps from one copy of the training's state to the next.
    KeepEvery(u32), "a number of steps", 1, 1_000_000_000
);
