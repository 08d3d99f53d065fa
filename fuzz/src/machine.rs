//! What a node says of itself: nvidia-smi's answers, lists of devices, and the kernel's files on GPUs and CPUs.

use std::collections::BTreeSet;
use std::fs;

use crate::{nvidia_smi, sections};
use runyard_host::gpus::Gpus;
use runyard_host::numa::Hardware;

pub fn machine(input: &[u8]) {
    let [visible, answer, holdings, driver, nodes, cpus] = sections(input);
    let folder = tempfile::tempdir().unwrap();
    let write = |text: &str, files: &[&str]| {
        for path in files.iter().map(|file| folder.path().join(file)) {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
    };
    write("", &["dev/nvidia0", "dev/dri/renderD128"]);
    write(
        &driver,
        &["proc/driver/nvidia/gpus/0/information", "sys/class/kfd/kfd/topology/nodes/1/properties"],
    );
    write(&nodes, &["sys/bus/pci/devices/0/numa_node", "sys/devices/system/node/online"]);
    write(&cpus, &["sys/devices/system/node/node0/cpulist"]);
    for file in
        ["topology/physical_package_id", "topology/thread_siblings_list", "cache/index0/shared_cpu_list"]
    {
        write(&cpus, &[&format!("sys/devices/system/cpu/cpu0/{file}")]);
        write(&nodes, &[&format!("sys/devices/system/cpu/cpu1/{file}")]);
    }

    let gpus = Gpus::discover_under(folder.path(), |_| Some(visible.clone()).filter(|list| !list.is_empty()));
    assert_eq!(BTreeSet::from_iter(&gpus.devices).len(), gpus.devices.len());
    let readings = nvidia_smi::parse(&gpus.devices, &answer, &holdings);
    assert!(readings.holdings.iter().all(|holding| readings.gpus.iter().any(|gpu| gpu.index == holding.gpu)));

    let homes = gpus.numa_nodes(folder.path()).unwrap_or_default();
    let machine = Hardware { root: folder.path(), allowed: [0, 1].into() };
    for binding in ["node", "socket", "exclusive", "core-complex"] {
        for own in machine.choose(binding.parse().unwrap(), 2, &homes).unwrap_or_default() {
            assert!(!own.is_empty() && own.is_subset(&machine.allowed));
        }
    }
}
