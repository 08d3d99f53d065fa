//! Tells when a program has failed because it took torchrun's variables for a launcher that it did not expect.

use runyard_core::job::Env;

pub(crate) const NESTED_TORCHRUN: &str = "each of this run's workers has started a torchrun of its own; run the script without torchrun, \
     or use `--runtime torchrun` to have one for the whole job, or `--runtime plain` if they are meant to be separate";
const LIGHTNING: &str = "with RANK set, Lightning starts no processes itself, so give `-j` as many as it expects, or use \
     `--runtime plain`";
const TAKEN_FOR_A_GANG: &str =
    "runyard sets RANK as torchrun does, so if this program works under plain python, use `--runtime plain`";

const NO_NCCL: [&str; 2] = ["have NCCL built in", "ProcessGroupNCCL is only supported with GPUs"];
/// The frames in which a program that has found RANK joins its peers and takes its GPU.
const JOINING: [&str; 4] =
    ["in init_process_group", "in init_device_mesh", "in set_device", "nn/parallel/distributed.py\""];

/// The size of the gang that a worker's variables tell PyTorch of.
pub(super) fn world_size(env: &Env) -> Option<u32> {
    env.get("RANK").and(env.get("WORLD_SIZE"))?.parse().ok()
}

/// What to add to the cause of a worker that has printed this.
pub(super) fn hint(stderr: &str, world_size: u32) -> Option<&'static str> {
    let last = &stderr[stderr.rfind("Traceback (most recent call last)")?..];
    let has_any = |signs: &[&str]| signs.iter().any(|sign| last.contains(sign));
    if last.contains("torch/distributed/run.py\"") {
        (world_size > 1).then_some(NESTED_TORCHRUN)
    } else if last.contains("in Lightning, but the product") {
        Some(LIGHTNING)
    } else {
        let is_in_training = last.contains("in forward");
        (has_any(&NO_NCCL) || (world_size == 1 && has_any(&JOINING) && !is_in_training))
            .then_some(TAKEN_FOR_A_GANG)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_failures_that_the_variables_can_explain_get_a_hint() {
        for (file, function, error, alone, in_a_gang) in [
            ("torch/distributed/run.py", "main", "ChildFailedError:", None, Some(NESTED_TORCHRUN)),
            (
                "a.py",
                "f",
                "ValueError: You set `devices=2` in Lightning, but the product",
                Some(LIGHTNING),
                Some(LIGHTNING),
            ),
            (
                "a.py",
                "f",
                "RuntimeError: Distributed package doesn't have NCCL built in",
                Some(TAKEN_FOR_A_GANG),
                Some(TAKEN_FOR_A_GANG),
            ),
            (
                "torch/cuda/__init__.py",
                "set_device",
                "AttributeError: _cuda_setDevice",
                Some(TAKEN_FOR_A_GANG),
                None,
            ),
            (
                "torch/nn/parallel/distributed.py",
                "__init__",
                "ValueError: device_ids",
                Some(TAKEN_FOR_A_GANG),
                None,
            ),
            ("torch/nn/parallel/distributed.py", "forward", "RuntimeError: shapes", None, None),
            ("a.py", "f", "ValueError: bad batch", None, None),
        ] {
            let stderr = format!(
                "Traceback (most recent call last):\n  File \"/{file}\", line 1, in {function}\n{error}\n"
            );
            assert_eq!((hint(&stderr, 1), hint(&stderr, 2)), (alone, in_a_gang), "{stderr}");
        }
    }
}
