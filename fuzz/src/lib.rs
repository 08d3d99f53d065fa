//! Fuzz targets. Each takes any bytes, and panics if a parser does, or breaks a promise.

mod bus;
mod calls;
mod commands;
mod jobs;
mod links;
mod machine;
mod output;
mod sites;

// Parsers that are private to their crates, with the names that they expect around them.
#[allow(dead_code)]
#[path = "../../crates/bus/src/driver/address.rs"]
mod address;
#[allow(dead_code)]
#[path = "../../crates/client/src/executor/caller_message.rs"]
mod caller_message;
#[allow(dead_code)]
#[path = "../../crates/backends/src/slurm/flags.rs"]
mod flags;
#[allow(dead_code)]
#[path = "../../crates/bus/src/frames.rs"]
mod frames;
#[allow(dead_code)]
#[path = "../../crates/agent/src/telemetry/nvidia_smi.rs"]
mod nvidia_smi;
#[allow(dead_code)]
#[path = "../../crates/backends/src/slurm/options.rs"]
mod options;
#[allow(dead_code)]
#[path = "../../crates/bus/src/peer_messages.rs"]
mod peer_messages;
#[allow(dead_code)]
#[path = "../../crates/agent/src/worker/postmortem.rs"]
mod postmortem;
#[allow(dead_code)]
#[path = "../../crates/backends/src/slurm/replies.rs"]
mod replies;
#[allow(dead_code)]
#[path = "../../crates/bus/src/requests.rs"]
mod requests;
#[allow(dead_code)]
#[path = "../../crates/bus/src/session.rs"]
mod session;

type HubId = u64;
type MemberId = u64;

pub type Target = fn(&[u8]);

/// Each by the name of its folder in `seeds`.
pub const TARGETS: [(&str, Target); 19] = [
    ("scalars", jobs::scalars),
    ("job", jobs::job),
    ("template", jobs::template),
    ("options", jobs::options),
    ("items", jobs::items),
    ("kubeflow", jobs::kubeflow),
    ("team", sites::team),
    ("mappers", sites::mappers),
    ("torchrun", commands::torchrun),
    ("torchx", commands::torchx),
    ("ditask", commands::ditask),
    ("transcript", output::transcript),
    ("record", output::record),
    ("stderr", output::stderr),
    ("slurm", output::slurm),
    ("machine", machine::machine),
    ("calls", calls::calls),
    ("wire", links::wire),
    ("bus", bus::bus),
];

/// The texts of a target that takes several, between lines of `===`.
fn sections<const N: usize>(input: &[u8]) -> [String; N] {
    let text = String::from_utf8_lossy(input);
    let mut sections = text.splitn(N, "\n===\n");
    std::array::from_fn(|_| sections.next().unwrap_or_default().to_owned())
}

/// The value, or else None once the error has been shown to say something.
fn accepted<T>(result: Result<T, runyard_core::Invalid>) -> Option<T> {
    result.inspect_err(|invalid| assert!(!invalid.to_string().trim().is_empty())).ok()
}
