//! Failures that many runs meet, and what to do about each.

use crate::cause::{Cause, CauseKind, NOTHING_KEPT};

/// Words in a failure, in lower case, and the advice that they call for. The first that fits is given.
const KNOWN: [(&[&str], &str); 7] = [
    (
        &[
            "cuda out of memory",
            "cuda error: out of memory",
            "hip out of memory",
            "cublas_status_alloc_failed",
        ],
        "the GPU ran out of memory: use smaller batches, mixed precision or activation checkpointing; if much is \
         reserved but unused, try -e PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
    ),
    (
        &["collective operation timeout", "watchdog caught", "nccl timeout", "watchdog got stuck"],
        "an NCCL collective timed out, so this rank was most likely waiting for another: a --hang-timeout below \
         NCCL's own (10m) names the rank that did not come, and -e NCCL_DEBUG=INFO shows network faults",
    ),
    (
        &["stale file handle", "stale nfs file handle"],
        "a file on NFS was replaced or deleted while this worker had it open: write new files under new names, and \
         leave a running job's code and environment alone; if it recurs on one node, that node's mount is broken",
    ),
    (
        &["insufficient shared memory", "out of shared memory", "unable to write to file </torch_"],
        "/dev/shm is full: use fewer data loader workers, or give the container more shared memory",
    ),
    (
        &["no space left on device", "disk quota exceeded", "pytorchstreamwriter failed writing"],
        "a disk is full or its quota is used up: delete old checkpoints, check `df` and `quota` for the output \
         folder and TMPDIR, and then resume the run",
    ),
    (
        &[
            "memoryerror",
            "cannot allocate memory",
            "can't allocate memory",
            "std::bad_alloc",
            "is killed by signal: killed",
        ],
        OUT_OF_MEMORY,
    ),
    (&["bdbquit"], "a debugger needs stdin, which only a run's one worker has, in the foreground"),
];

const OUT_OF_MEMORY: &str = "the host ran out of memory: ask for more with --memory, or use fewer workers, data loaders or samples a batch";

impl Cause {
    /// What to do about it, where the failure is a well-known one.
    pub fn advice(&self) -> Option<&'static str> {
        let known = |text: &str| {
            let text = text.to_lowercase();
            KNOWN.iter().find(|(signs, _)| signs.iter().any(|sign| text.contains(sign))).map(|known| known.1)
        };
        match self.kind {
            CauseKind::Oom => Some(OUT_OF_MEMORY),
            CauseKind::Timeout if self.message.starts_with(NOTHING_KEPT) => Some(
                "have the program save a checkpoint under $RUNYARD_OUTPUT_DIR more often than an allocation ends, or \
                 when it gets --signal, and load it when it starts; or give an --allocation-time that holds the whole run",
            ),
            // An exception's line is the whole story. Other deaths leave theirs in the last lines.
            CauseKind::Exit if !self.message.starts_with("exited with status") => known(&self.message),
            CauseKind::Exit | CauseKind::Signal | CauseKind::Start => {
                known(&self.message).or_else(|| self.stderr.iter().rev().find_map(|line| known(line)))
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn well_known_failures_get_their_own_advice() {
        for (message, expected) in [
            ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", "the GPU ran out"),
            ("killed by SIGABRT: [Rank 1] Watchdog caught collective operation timeout: WorkNCCL", "an NCCL"),
            ("OSError: [Errno 116] Stale file handle: 'shard.bin'", "a file on NFS"),
            ("RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed. ", "the host ran out"),
            ("OSError: [Errno 28] No space left on device", "a disk is full"),
            ("RuntimeError: unable to write to file </torch_1_2>: No space left on device (28)", "/dev/shm"),
            ("RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried to", "the host ran out"),
        ] {
            assert!(
                Cause::new(CauseKind::Exit, message).advice().unwrap().starts_with(expected),
                "{message}"
            );
        }
    }

    #[test]
    fn a_handled_error_earlier_in_stderr_gives_no_advice() {
        let mut cause = Cause::new(CauseKind::Exit, "ValueError: bad batch");
        cause.stderr = vec!["CUDA out of memory; halving the batch".into()];
        assert_eq!(cause.advice(), None);
        cause.message = "exited with status 3".into();
        assert!(cause.advice().is_some());
    }
}
