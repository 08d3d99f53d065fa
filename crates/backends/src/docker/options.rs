//! What `-o` can set.

use runyard_backend::options::{Kind, OptionSpec};

pub(super) fn specs() -> Vec<OptionSpec> {
    vec![
        OptionSpec::new("pull", Kind::Text, "When to pull the image")
            .choices(&["missing", "always", "never"])
            .default("missing"),
        OptionSpec::new("entrypoint", Kind::Flag, "Start the agent through the image's entry point")
            .default("true"),
        OptionSpec::new(
            "shm_size",
            Kind::Size,
            "The size of /dev/shm; else the node's memory limit, else half of this machine's memory",
        ),
        OptionSpec::new("network", Kind::Text, "An existing network to use, in place of one for the run"),
        OptionSpec::new("devices", Kind::List, "Device files to pass in, such as /dev/infiniband"),
        // Nothing queues here, so the wait is shorter than on a cluster.
        OptionSpec::new(
            "gather_timeout",
            Kind::Duration,
            "How long containers may take to start their agents",
        )
        .default("2m"),
    ]
}
