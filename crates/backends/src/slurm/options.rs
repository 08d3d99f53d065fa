//! What `-o` can set.

use runyard_backend::options::Words;
use runyard_backend::{declare_choices, declare_options};
use runyard_core::units::Span;

declare_choices!(
    pub enum GpuFlag {
        Gres = "gres",
        GpusPerNode = "gpus-per-node",
        Off = "none",
    }
);
declare_choices!(
    pub enum MemoryFlag {
        Mem = "mem",
        MemPerCpu = "mem-per-cpu",
        Off = "none",
    }
);
declare_choices!(
    pub enum ImageTool {
        Auto = "auto",
        Pyxis = "pyxis",
        Apptainer = "apptainer",
        Singularity = "singularity",
        Off = "none",
    }
);

declare_options! {
    pub struct SlurmOptions {
        /// The partition, or several with commas
        partition: Option<String>,
        /// The account to charge
        account: Option<String>,
        /// The quality of service
        qos: Option<String>,
        /// Features that the nodes must have
        constraint: Option<String>,
        /// Nodes to avoid, such as node[07,12]
        exclude: Option<String>,
        /// The allocation's time limit, in place of one derived from --time
        time: Option<Span>,
        /// The kind of GPU, such as a100
        gpu_type: Option<String>,
        /// The sbatch flag that asks for --gpus
        gpu_flag: Option<GpuFlag> = "gres",
        /// The sbatch flag that asks for --memory
        memory_flag: Option<MemoryFlag> = "mem",
        /// Any other sbatch flags. They replace runyard's own
        flags: Words,
        /// More flags for srun
        srun_flags: Words,
        /// What runs --image
        container: Option<ImageTool> = "auto",
        /// Start the agent through the image's entry point
        entrypoint: bool = "true",
        /// Inside an allocation, submit a new job instead of using it
        new_job: bool = "false",
    }
}

impl SlurmOptions {
    /// The sbatch flags that say where a new job goes, each with its option's value.
    pub fn placement(&self) -> [(&'static str, &Option<String>); 5] {
        let Self { partition, account, qos, constraint, exclude, .. } = self;
        [
            ("partition", partition),
            ("account", account),
            ("qos", qos),
            ("constraint", constraint),
            ("exclude", exclude),
        ]
    }
}
