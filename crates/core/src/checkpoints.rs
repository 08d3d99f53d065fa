//! Tells a training script's saved state by its name.

use std::path::{Path, PathBuf};

use crate::paths::has_ending;

const WEIGHTS: [&str; 7] = ["ckpt", "pt", "pth", "safetensors", "h5", "keras", "msgpack"];
/// Data has these endings too, or none, so the name decides.
const OTHERS: [&str; 10] = ["bin", "distcp", "index", "joblib", "json", "npz", "pickle", "pkl", "tar", "zip"];
const STEMS: [&str; 8] = ["agent", "best", "last", "latest", "model", "policy", "state", "weights"];
/// In a folder of output, a script that finds one of these may take its work for done.
const RESULTS: [&str; 4] = ["done", "metrics", "result", "results"];
const DATA: [&str; 6] = ["cache", "data", "embed", "feature", "token", "vocab"];
const OUTPUTS: [&str; 6] = ["out", "output", "outputs", "results", "runs", "saved"];
const PROGRESS: [&str; 6] = ["best", "epoch", "last", "latest", "state", "step"];
const SERIES: [&str; 3] = ["ckpt", "checkpoint", "snapshot"];

fn is_of_a_series(path: &Path) -> bool {
    let text = path.to_string_lossy().to_lowercase();
    SERIES.iter().any(|word| text.contains(word))
}

/// Whether it lies below a folder such as `out` or `saved_models`.
pub fn is_output(path: &Path) -> bool {
    let folders = path.parent().unwrap_or(Path::new("")).to_string_lossy().to_lowercase();
    folders.split('/').any(|name| {
        name.split(|c: char| !c.is_alphabetic()).next().is_some_and(|word| OUTPUTS.contains(&word))
    })
}

/// `path` starts at the project, since the folders above that say nothing about it.
pub fn is_checkpoint(path: &Path) -> bool {
    let stem = path.file_stem().unwrap_or_default().to_string_lossy().to_lowercase();
    let is_named_so = stem
        .rsplit(|c: char| !c.is_alphabetic())
        .find(|word| !word.is_empty())
        .is_some_and(|word| STEMS.contains(&word) || (RESULTS.contains(&word) && is_output(path)));
    let is_hidden = path.iter().any(|part| part != ".." && part.as_encoded_bytes().starts_with(b"."));
    !is_hidden
        && (has_ending(path, &WEIGHTS)
            || ((has_ending(path, &OTHERS) || path.extension().is_none())
                && (is_named_so || is_of_a_series(path))))
}

/// A checkpoint that a training would go on from, as against pretrained weights, data or a cache.
pub fn is_training_state(path: &Path) -> bool {
    let stem = path.file_stem().unwrap_or_default().to_string_lossy().to_lowercase();
    let is_progress = |word: &str| SERIES.contains(&word) || PROGRESS.contains(&word);
    // One that lies deeper, such as `models/vae/model.ckpt`, is a part that is only read.
    let is_model = ["model", "weights"].contains(&&*stem)
        && path.iter().count() <= 2
        && path.extension().is_none_or(|kind| kind != "safetensors" && kind != "json");
    let is_left_there = is_output(path)
        && !DATA.iter().any(|word| stem.contains(word))
        && (!has_ending(path, &["json"]) || RESULTS.iter().any(|word| stem.ends_with(word)));
    is_checkpoint(path)
        && (is_model
            || is_left_there
            || stem.split(|c: char| !c.is_alphabetic()).any(is_progress)
            || whole(path) != path)
}

/// The same for an absolute path outside the project, where the system's files, caches and data sets are.
pub fn is_foreign_training_state(path: &Path) -> bool {
    let is_installed = path.iter().any(|part| {
        let part = part.as_encoded_bytes();
        part.starts_with(b".") || part.ends_with(b"-packages")
    });
    let name = Path::new(path.file_name().unwrap_or_default());
    let is_numbered =
        path.parent().and_then(Path::file_name).is_some_and(|folder| series(folder.as_ref()) != folder);
    let is_named_so = is_training_state(name) && (has_ending(name, &WEIGHTS) || is_of_a_series(name));
    !is_installed && (is_named_so || (is_numbered && is_checkpoint(&Path::new("checkpoint").join(name))))
}

/// A model under any of the usual names, such as `adapter_model.safetensors`. It may be pretrained, so it counts only
/// if a point writes it, and not in a cache, where it may have been downloaded.
pub fn is_saved_model(path: &Path) -> bool {
    let name = Path::new(path.file_name().unwrap_or_default());
    let stem = name.file_stem().unwrap_or_default().to_string_lossy().to_lowercase();
    let is_cached = path
        .iter()
        .map(|part| part.to_string_lossy().to_lowercase())
        .any(|part| part.starts_with('.') || part.contains("cache") || part.ends_with("-packages"));
    let is_named_so =
        stem.split(|c: char| !c.is_alphabetic()).any(|word| STEMS.contains(&word) || word == "final");
    is_checkpoint(name) && name.extension().is_some_and(|kind| kind != "json") && is_named_so && !is_cached
}

/// The numbered folder, such as `checkpoint-500`, that a file is part of. Otherwise it is the file.
pub fn whole(path: &Path) -> &Path {
    let is_numbered = |folder: &&Path| {
        let name = Path::new(folder.file_name().unwrap_or_default());
        series(name) != name
    };
    path.ancestors().skip(1).find(is_numbered).unwrap_or(path)
}

/// The same for all checkpoints of one training, such as `checkpoint-500/model.pt` and `checkpoint-1000/model.pt`.
pub fn series(path: &Path) -> PathBuf {
    if is_of_a_series(path) {
        path.to_string_lossy().replace(|c: char| c.is_ascii_digit(), "").into()
    } else {
        path.to_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn state_is_told_from_data_and_code() {
        for name in
            ["out/ckpt.pt", "out/last", "state.json", "a/checkpoint-5/x.bin", "best_model_3.pkl", "../m.pth"]
        {
            assert!(is_checkpoint(name.as_ref()), "{name}");
        }
        for name in
            ["train.bin", "meta.pkl", "checkpoint.py", "model.yaml", "model_config.json", ".git/refs/last"]
        {
            assert!(!is_checkpoint(name.as_ref()), "{name}");
        }
        for name in
            ["out/ckpt.pt", "ck/last-v1.ckpt", "model.pt", "out/checkpoint-4/config.json", "epoch=3.ckpt"]
        {
            assert!(is_training_state(name.as_ref()), "{name}");
        }
        for name in ["out/net.pth", "saved_models/policy.zip", "out/metrics.json", "weights.bin"] {
            assert!(is_training_state(name.as_ref()), "{name}");
        }
        for (name, is_state) in [
            ("/scratch/exp/ckpt.pt", true),
            ("/scratch/checkpoint-5/trainer_state.json", true),
            ("/sys/power/state", false),
            ("/data/set/state.json", false),
            ("/home/a/.cache/last.ckpt", false),
            ("/work/bert/model.safetensors", false),
        ] {
            assert_eq!(is_foreign_training_state(name.as_ref()), is_state, "{name}");
        }
        for name in [
            "out/embeddings.pt",
            "checkpoints/vae/model.ckpt",
            "processed/data.pt",
            "bert/model.safetensors",
            "checkpoints/sam_vit_h.pth",
        ] {
            assert!(!is_training_state(name.as_ref()), "{name}");
        }
        assert_eq!(series("checkpoint-5/m.pt".as_ref()), series("checkpoint-10/m.pt".as_ref()));
        assert_ne!(series("data/1.pt".as_ref()), series("data/2.pt".as_ref()));
    }
}
