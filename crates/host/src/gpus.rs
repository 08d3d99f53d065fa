//! The GPUs that a process here may use, found without loading a driver.

use std::fs;
use std::path::{Path, PathBuf};

use itertools::Itertools;
use nix::unistd::{AccessFlags, access};

/// Innermost first: on AMD, HIP_ and CUDA_ number the devices that ROCR_ has left. Narrowing the innermost one that
/// is set, and no other, therefore keeps the rest valid.
const VARIABLES: [&str; 3] = ["HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"];

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Gpus {
    /// The one variable to set in order to hand out some of these.
    pub variable: &'static str,
    /// Numbers or UUIDs.
    pub devices: Vec<String>,
}

impl Gpus {
    pub fn discover(variable: impl Fn(&str) -> Option<String>) -> Self {
        Self::discover_under(Path::new("/"), variable)
    }

    pub fn discover_under(root: &Path, variable: impl Fn(&str) -> Option<String>) -> Self {
        if let Some((variable, list)) = VARIABLES.into_iter().find_map(|name| Some((name, variable(name)?))) {
            // CUDA stops at a number that the machine lacks. With no device files, as under WSL, that is not known.
            let count = Some(nvidia_devices(root)).filter(|count| *count > 0 && variable == VARIABLES[1]);
            let exists =
                |device: &String| count.zip(device.parse().ok()).is_none_or(|(count, number)| count > number);
            return Self { variable, devices: parse_list(&list).into_iter().take_while(exists).collect() };
        }
        let (variable, count) = match (nvidia_devices(root), amd_devices(root).len()) {
            (0, amd @ 1..) => ("ROCR_VISIBLE_DEVICES", amd),
            (nvidia, _) => ("CUDA_VISIBLE_DEVICES", nvidia),
        };
        // Drivers number the usable devices from 0, whatever their files are called.
        Self { variable, devices: (0..count).map(|number| number.to_string()).collect() }
    }

    /// The NUMA node that each is attached to.
    pub fn numa_nodes(&self, root: &Path) -> Result<Vec<usize>, String> {
        let mut cards = nvidia_cards(root);
        cards.extend(amd_devices(root).into_iter().map(|folder| (String::new(), folder)));
        let numa_node = |device: &String| {
            let by_uuid = || cards.iter().find(|(uuid, _)| uuid.starts_with(device));
            let (_, folder) = device.parse().map_or_else(|_| by_uuid(), |number: usize| cards.get(number))?;
            // A machine with one NUMA node says -1.
            Some(fs::read_to_string(folder.join("numa_node")).ok()?.trim().parse().unwrap_or(0))
        };
        let unknown = |device| format!("the driver does not say where GPU {device} is attached");
        self.devices.iter().map(|device| numa_node(device).ok_or_else(|| unknown(device))).collect()
    }
}

/// As CUDA reads it: the list ends at the first entry that is no device, such as `-1`.
fn parse_list(list: &str) -> Vec<String> {
    let is_device =
        |entry: &&str| entry.parse::<u32>().is_ok() || entry.starts_with("GPU-") || entry.starts_with("MIG-");
    list.split(',').map(str::trim).take_while(is_device).unique().map(str::to_owned).collect()
}

/// `access` is subject to the device cgroup, by which Slurm and containers grant GPUs. Opening would wake the GPU.
fn is_usable(device: &Path) -> bool {
    access(device, AccessFlags::R_OK | AccessFlags::W_OK).is_ok()
}

fn nvidia_devices(root: &Path) -> usize {
    if !is_usable(&root.join("dev/nvidiactl")) {
        return 0;
    }
    let is_gpu = |entry: &fs::DirEntry| {
        entry.file_name().to_str().and_then(|name| name.strip_prefix("nvidia")?.parse::<u32>().ok()).is_some()
    };
    entries(root.join("dev")).filter(|entry| is_gpu(entry) && is_usable(&entry.path())).count()
}

/// Each usable one's UUID and PCI folder, in the order of the bus, which is CUDA's for cards of one kind.
fn nvidia_cards(root: &Path) -> Vec<(String, PathBuf)> {
    let card = |entry: fs::DirEntry| {
        let text = fs::read_to_string(entry.path().join("information")).ok()?;
        let field = |name| text.lines().find_map(|line| Some(line.strip_prefix(name)?.trim()));
        let folder = root.join("sys/bus/pci/devices").join(entry.file_name());
        let is_ours = is_usable(&root.join(format!("dev/nvidia{}", field("Device Minor:")?)));
        is_ours.then_some((field("GPU UUID:")?.to_owned(), folder))
    };
    entries(root.join("proc/driver/nvidia/gpus"))
        .filter_map(card)
        .sorted_by(|(_, a), (_, b)| a.cmp(b))
        .collect()
}

/// Each usable one's PCI folder, in the driver's order.
fn amd_devices(root: &Path) -> Vec<PathBuf> {
    let usable_gpu = |entry: fs::DirEntry| {
        let properties = fs::read_to_string(entry.path().join("properties")).unwrap_or_default();
        let property =
            |name| properties.lines().find_map(|line| line.strip_prefix(name)?.trim().parse::<u32>().ok());
        let (number, minor) =
            (entry.file_name().to_str()?.parse::<u32>().ok()?, property("drm_render_minor")?);
        let is_ours = property("simd_count")? > 0 && is_usable(&root.join(format!("dev/dri/renderD{minor}")));
        is_ours.then(|| (number, root.join(format!("sys/class/drm/renderD{minor}/device"))))
    };
    let gpus = entries(root.join("sys/class/kfd/kfd/topology/nodes")).filter_map(usable_gpu);
    gpus.sorted().map(|(_, folder)| folder).collect()
}

fn entries(folder: PathBuf) -> impl Iterator<Item = fs::DirEntry> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn machine(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        root
    }

    fn discover(files: &[(&str, &str)], variables: &[(&str, &str)]) -> (&'static str, String) {
        let root = machine(files);
        let variable =
            |name: &str| variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.to_string());
        let gpus = Gpus::discover_under(root.path(), variable);
        (gpus.variable, gpus.devices.join(","))
    }

    #[test]
    fn a_device_list_wins_over_device_files() {
        let files = ["dev/nvidiactl", "dev/nvidia0", "dev/nvidia1", "dev/nvidia2"].map(|file| (file, ""));
        for (list, devices) in [
            ("0,1,2,3,4,5,6,7", "0,1,2"),
            ("2, 0", "2,0"),
            ("GPU-a1,MIG-b2", "GPU-a1,MIG-b2"),
            ("1,-1,2", "1"),
            ("", ""),
            ("NoDevFiles", ""),
        ] {
            assert_eq!(
                discover(&files, &[("CUDA_VISIBLE_DEVICES", list)]),
                ("CUDA_VISIBLE_DEVICES", devices.into())
            );
        }
    }

    #[test]
    fn granted_devices_are_numbered_from_zero() {
        let files = [("dev/nvidiactl", ""), ("dev/nvidia3", ""), ("dev/nvidia7", ""), ("dev/nvidia-uvm", "")];
        assert_eq!(discover(&files, &[]), ("CUDA_VISIBLE_DEVICES", "0,1".into()));
    }

    #[test]
    fn a_granted_gpus_numa_node_is_found_by_number_or_uuid() {
        let root = machine(&[
            ("proc/driver/nvidia/gpus/0000:07:00.0/information", "GPU UUID: \t GPU-a1\nDevice Minor: \t 2\n"),
            ("proc/driver/nvidia/gpus/0000:47:00.0/information", "GPU UUID: \t GPU-b2\nDevice Minor: \t 1\n"),
            ("proc/driver/nvidia/gpus/0000:b7:00.0/information", "GPU UUID: \t GPU-c3\nDevice Minor: \t 0\n"),
            ("sys/bus/pci/devices/0000:47:00.0/numa_node", "-1\n"),
            ("sys/bus/pci/devices/0000:b7:00.0/numa_node", "3\n"),
            ("dev/nvidia0", ""),
            ("dev/nvidia1", ""),
        ]);
        let nodes = |list: &str| Gpus { variable: "", devices: parse_list(list) }.numa_nodes(root.path());
        assert_eq!(nodes("1,0,GPU-c"), Ok(vec![3, 0, 3]));
        assert_eq!(nodes("2"), Err("the driver does not say where GPU 2 is attached".into()));
    }

    #[test]
    fn amd_narrows_one_variable() {
        let files = [
            ("sys/class/kfd/kfd/topology/nodes/0/properties", "simd_count 0\ndrm_render_minor 0\n"),
            ("sys/class/kfd/kfd/topology/nodes/1/properties", "simd_count 416\ndrm_render_minor 128\n"),
            ("sys/class/kfd/kfd/topology/nodes/2/properties", "simd_count 416\ndrm_render_minor 129\n"),
            ("dev/dri/renderD129", ""),
        ];
        assert_eq!(discover(&files, &[]), ("ROCR_VISIBLE_DEVICES", "0".into()));
        assert_eq!(discover(&[], &[("ROCR_VISIBLE_DEVICES", "4,5")]), ("ROCR_VISIBLE_DEVICES", "4,5".into()));
        let both = [("ROCR_VISIBLE_DEVICES", "4,5"), ("CUDA_VISIBLE_DEVICES", "0,1")];
        assert_eq!(discover(&[], &both), ("CUDA_VISIBLE_DEVICES", "0,1".into()));
    }
}
