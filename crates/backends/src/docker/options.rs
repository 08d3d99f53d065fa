//! What `-o` can set.

use runyard_backend::{declare_choices, declare_options};
use runyard_core::units::{Memory, Span};

declare_choices!(
    pub enum Pull {
        Missing = "missing",
        Always = "always",
        Never = "never",
    }
);

declare_options! {
    #[allow(dead_code, reason = "`gather_timeout` only shortens the usual default, since nothing queues here")]
    pub struct DockerOptions {
        /// When to pull the image
        pull: Option<Pull> = "missing",
        /// Start the agent through the image's entry point
        entrypoint: bool = "true",
        /// The size of /dev/shm; else the node's memory limit, else half of this machine's memory
        shm_size: Option<Memory>,
        /// An existing network to use, in place of one for the run
        network: Option<String>,
        /// Device files to pass in, such as /dev/infiniband
        devices: Vec<String>,
        /// How long containers may take to start their agents
        gather_timeout: Option<Span> = "2m",
    }
}
