//! The machine sizes that TorchX has names for.

use super::app::AppResource;

pub(super) const INSTANCE_TYPE: &str = "node.kubernetes.io/instance-type";
const EFA: &str = "vpc.amazonaws.com/efa";
const NEURON: &str = "aws.amazon.com/neurondevice";
/// What an AWS instance leaves for containers of each GiB that it is sold with.
const USABLE_MIB: u32 = 983;

/// CPUs, GPUs and MiB.
const GENERIC: [(&str, u32, u32, u32); 10] = [
    ("cpu.nano", 1, 0, 512),
    ("cpu.micro", 1, 0, 1 << 10),
    ("cpu.small", 1, 0, 2 << 10),
    ("cpu.medium", 2, 0, 4 << 10),
    ("cpu.large", 2, 0, 8 << 10),
    ("cpu.xlarge", 8, 0, 32 << 10),
    ("gpu.small", 8, 1, 32 << 10),
    ("gpu.medium", 16, 2, 64 << 10),
    ("gpu.large", 32, 4, 128 << 10),
    ("gpu.xlarge", 64, 8, 256 << 10),
];
/// CPUs, GPUs, GiB, network adapters and Trainium devices. A name is `aws_` and the instance type.
const AWS: [(&str, [u32; 5]); 26] = [
    ("aws_t3.medium", [2, 0, 4, 0, 0]),
    ("aws_m5.2xlarge", [8, 0, 32, 0, 0]),
    ("aws_p3.2xlarge", [8, 1, 61, 0, 0]),
    ("aws_p3.8xlarge", [32, 4, 244, 0, 0]),
    ("aws_p3.16xlarge", [64, 8, 488, 0, 0]),
    ("aws_p3dn.24xlarge", [96, 8, 768, 1, 0]),
    ("aws_p4d.24xlarge", [96, 8, 1152, 4, 0]),
    ("aws_p4de.24xlarge", [96, 8, 1152, 4, 0]),
    ("aws_p5.48xlarge", [192, 8, 2048, 32, 0]),
    ("aws_g4dn.xlarge", [4, 1, 16, 0, 0]),
    ("aws_g4dn.2xlarge", [8, 1, 32, 0, 0]),
    ("aws_g4dn.4xlarge", [16, 1, 64, 0, 0]),
    ("aws_g4dn.8xlarge", [32, 1, 128, 1, 0]),
    ("aws_g4dn.12xlarge", [48, 4, 192, 1, 0]),
    ("aws_g4dn.16xlarge", [64, 1, 256, 1, 0]),
    ("aws_g4dn.metal", [96, 8, 384, 1, 0]),
    ("aws_g5.xlarge", [4, 1, 16, 0, 0]),
    ("aws_g5.2xlarge", [8, 1, 32, 0, 0]),
    ("aws_g5.4xlarge", [16, 1, 64, 0, 0]),
    ("aws_g5.8xlarge", [32, 1, 128, 1, 0]),
    ("aws_g5.12xlarge", [48, 4, 192, 1, 0]),
    ("aws_g5.16xlarge", [64, 1, 256, 1, 0]),
    ("aws_g5.24xlarge", [96, 4, 384, 1, 0]),
    ("aws_g5.48xlarge", [192, 8, 768, 1, 0]),
    ("aws_trn1.2xlarge", [8, 0, 32, 0, 1]),
    ("aws_trn1.32xlarge", [128, 0, 512, 8, 16]),
];

pub(super) fn names() -> impl Iterator<Item = &'static str> {
    GENERIC.iter().map(|entry| entry.0).chain(AWS.iter().map(|entry| entry.0))
}

pub(super) fn find(name: &str) -> Option<AppResource> {
    if ["NULL", "MISSING"].contains(&name) {
        return Some(AppResource::default());
    }
    if let Some((_, cpus, gpus, mebibytes)) = GENERIC.into_iter().find(|entry| entry.0 == name) {
        return Some(AppResource::new(cpus, gpus, mebibytes));
    }
    let (_, [cpus, gpus, gibibytes, adapters, trainium]) = AWS.into_iter().find(|entry| entry.0 == name)?;
    let devices = [(EFA, adapters), (NEURON, trainium)].into_iter().filter(|(_, count)| *count > 0);
    Some(AppResource {
        capabilities: [(INSTANCE_TYPE.to_owned(), name.trim_start_matches("aws_").into())].into(),
        devices: devices.map(|(name, count)| (name.to_owned(), count)).collect(),
        ..AppResource::new(cpus, gpus, gibibytes * USABLE_MIB)
    })
}
