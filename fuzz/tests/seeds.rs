//! Runs each target on its seeds, which include every input that has ever failed.

use std::fs;
use std::panic::catch_unwind;
use std::path::Path;

use runyard_fuzz::TARGETS;

#[test]
fn every_target_holds_on_its_seeds() {
    let seeds = Path::new(env!("CARGO_MANIFEST_DIR")).join("seeds");
    assert_eq!(fs::read_dir(&seeds).unwrap().count(), TARGETS.len(), "each folder of seeds has a target");
    let mut failed = Vec::new();
    for (name, target) in TARGETS {
        for seed in fs::read_dir(seeds.join(name)).unwrap().map(|entry| entry.unwrap().path()) {
            let input = fs::read(&seed).unwrap();
            failed.extend(catch_unwind(|| target(&input)).err().map(|_| seed));
        }
    }
    assert!(failed.is_empty(), "{failed:#?}");
}
