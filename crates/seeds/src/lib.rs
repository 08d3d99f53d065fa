//! Chooses the seeds of a simulation or a property test.
//!
//! `RUNYARD_TEST_SEED=17` replays one seed, and `RUNYARD_TEST_SEEDS=100000` tries that many.

fn number(variable: &str) -> Option<u64> {
    let text = std::env::var(variable).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{variable} must be a whole number, and is `{text}`")))
}

/// Prints each seed as it is taken, so the last line of a failed test's output says which one to replay.
pub fn seeds(usual_count: u64) -> impl Iterator<Item = u64> {
    let many = || 0..number("RUNYARD_TEST_SEEDS").unwrap_or(usual_count);
    let range = number("RUNYARD_TEST_SEED").map_or_else(many, |seed| seed..seed + 1);
    range.inspect(|seed| println!("RUNYARD_TEST_SEED={seed}"))
}

/// A check of how often something happened over all seeds holds only for the usual ones.
pub fn are_usual() -> bool {
    number("RUNYARD_TEST_SEED").or(number("RUNYARD_TEST_SEEDS")).is_none()
}
