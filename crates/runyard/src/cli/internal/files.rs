use runyard_core::Invalid;
use runyard_kubernetes::files::{holder, sidecar};

use crate::Result;

const INDEX_VARIABLE: &str = "JOB_COMPLETION_INDEX";

/// Keep the files of a Kubernetes run that has no claim. Its pods start this
#[derive(clap::Subcommand)]
pub enum FilesCommand {
    /// Keep this pod alive, once its agent has gone, until its files are elsewhere
    Keep {
        /// The launch that this pod belongs to
        #[arg(long, value_name = "N")]
        launch: u32,

        /// The number of the first node of this pod's Job
        #[arg(long, value_name = "N")]
        first_node: u32,
    },
    /// Take the files of pods that are to end
    Hold {
        /// The launch that this pod belongs to
        #[arg(long, value_name = "N")]
        launch: u32,
    },
    /// Print a tar archive of this pod's files
    Pack {
        /// The files that are held for that pod instead
        #[arg(long, value_name = "POD")]
        held: Option<String>,
    },
}

pub fn run(part: &FilesCommand) -> Result<u8> {
    match part {
        FilesCommand::Keep { launch, first_node } => {
            let index = std::env::var(INDEX_VARIABLE).ok().and_then(|index| index.parse::<u32>().ok());
            let index = index.ok_or_else(|| Invalid::new(format!("{INDEX_VARIABLE} is not set")))?;
            sidecar::keep(*launch, first_node.saturating_add(index))
        }
        FilesCommand::Hold { launch } => holder::hold(*launch),
        FilesCommand::Pack { held: Some(pod) } => holder::pack(pod),
        FilesCommand::Pack { held: None } => sidecar::pack(),
    }?;
    Ok(0)
}
