//! What nvidia-smi is asked, and what its answers mean.

use runyard_core::usage::Gpu;

pub(super) const GPUS: &str = "--query-gpu=index,uuid,utilization.gpu,memory.used,memory.total";
pub(super) const HOLDINGS: &str = "--query-compute-apps=pid,gpu_uuid,used_memory";

#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct GpuReadings {
    pub gpus: Vec<Gpu>,
    pub holdings: Vec<GpuProcess>,
}

/// A process on a GPU. In a container, its id may be the host's, and so no worker's.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct GpuProcess {
    pub pid: i32,
    pub gpu: u32,
    pub mib: Option<u32>,
}

/// A figure that a device lacks is a word in brackets, such as `[N/A]`. Errors come on stdout too.
pub(super) fn parse(devices: &[String], gpus: &str, holdings: &str) -> GpuReadings {
    fn rows<const N: usize>(text: &str) -> impl Iterator<Item = [&str; N]> {
        text.lines().filter_map(|line| Vec::from_iter(line.split(',').map(str::trim)).try_into().ok())
    }
    let (mut readings, mut uuids) = (GpuReadings::default(), Vec::new());
    for [index, uuid, busy, used, total] in rows(gpus) {
        // The name of a MIG slice does not say whose slice it is.
        let names_it =
            |device: &String| device == index || uuid.starts_with(device) || device.starts_with("MIG-");
        if let (true, Ok(index)) = (devices.iter().any(names_it), index.parse()) {
            let [busy, mib, total_mib] = [busy, used, total].map(|figure| figure.parse().ok());
            readings.gpus.push(Gpu { index, busy, mib, total_mib });
            uuids.push((uuid, index));
        }
    }
    readings.holdings.extend(rows(holdings).filter_map(|[pid, uuid, used]| {
        let gpu = uuids.iter().find(|(known, _)| *known == uuid)?.1;
        Some(GpuProcess { pid: pid.parse().ok()?, gpu, mib: used.parse().ok() })
    }));
    readings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_runs_gpus_count_and_figures_may_be_missing() {
        let gpus = "0, GPU-aa11, 97, 40000, 81920\n1, GPU-bb22, 5, 1, 81920\n\
                    Unable to determine the device handle for GPU 0000:07:00.0: Unknown Error\n\
                    3, GPU-cc33, [N/A], [Not Supported], 40960\n";
        let holdings = "71, GPU-aa11, 39000\n72, GPU-bb22, 1\n73, GPU-cc33, [N/A]\n";
        let readings = parse(&["0".into(), "GPU-cc".into()], gpus, holdings);
        let expected = [
            Gpu { index: 0, busy: Some(97), mib: Some(40_000), total_mib: Some(81_920) },
            Gpu { index: 3, busy: None, mib: None, total_mib: Some(40_960) },
        ];
        assert_eq!(readings.gpus, expected);
        let held =
            [GpuProcess { pid: 71, gpu: 0, mib: Some(39_000) }, GpuProcess { pid: 73, gpu: 3, mib: None }];
        assert_eq!(readings.holdings, held);
    }
}
