//! Tells of the errors that NVIDIA's driver has logged while a worker ran that then failed.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use runyard_proto::control::AgentMessage;

use super::hook::{Ending, Hook, Node};

const MOST_TOLD: usize = 2;

/// The meanings of the commonest, by NVIDIA's catalogue of Xid errors.
const MEANINGS: [(&[u32], &str); 5] = [
    (&[13, 31, 43], "a kernel has faulted, most often through a bug in the program"),
    (&[48, 63, 64, 94, 95], "the GPU's memory has errors"),
    (&[74], "an NVLink has failed"),
    (&[79], "the GPU has fallen off the bus"),
    (&[119, 120], "the GPU's firmware has failed"),
];
/// The driver logs this when it clears up after any process that was killed.
const CLEAN_UP: u32 = 45;

/// The kernel's log, where this user may read it.
#[derive(Default)]
pub(super) struct Xid(Option<File>);

impl Hook for Xid {
    fn on_spawn(&mut self, _: &Node, _: u32, _: i32) {
        if self.0.is_none() && Path::new("/dev/nvidiactl").exists() {
            let log = File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/kmsg");
            self.0 = log.and_then(|mut log| log.seek(SeekFrom::End(0)).map(|_| log)).ok();
        }
    }

    fn on_worker_exit(&mut self, node: &Node, _: u32, ending: &mut Ending) {
        let Some(log) = self.0.as_mut().filter(|_| !ending.status.success()) else { return };
        let (mut record, mut errors) = ([0; 8_192], Vec::new());
        loop {
            match log.read(&mut record) {
                Ok(length @ 1..) => errors.extend(error_in(&String::from_utf8_lossy(&record[..length]))),
                // Records were overwritten before they were read, and the next read goes on after them.
                Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => {}
                _ => break,
            }
        }
        errors.dedup();
        for error in errors.into_iter().take(MOST_TOLD) {
            let message = format!("before a worker failed on {}, {error}", runyard_host::host_name());
            node.to_leader.send(AgentMessage::Warning { message });
        }
    }
}

fn error_in(record: &str) -> Option<String> {
    let (device, rest) = record.split_once("NVRM: Xid (")?.1.split_once("): ")?;
    let number: u32 = rest.split([',', '\n']).next()?.parse().ok().filter(|number| *number != CLEAN_UP)?;
    let meaning = MEANINGS
        .iter()
        .find(|(numbers, _)| numbers.contains(&number))
        .map(|(_, meaning)| format!(": {meaning}"));
    Some(format!(
        "NVIDIA's driver logged Xid {number} for the GPU at {device}{}",
        meaning.unwrap_or_default()
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_xid_is_found_among_the_kernels_records() {
        let record = |text| error_in(&format!("4,1021,88120441,-;{text}\n"));
        assert_eq!(
            record("NVRM: Xid (PCI:0000:3b:00): 79, pid=4242, name=python, GPU has fallen off the bus.")
                .unwrap(),
            "NVIDIA's driver logged Xid 79 for the GPU at PCI:0000:3b:00: the GPU has fallen off the bus"
        );
        assert_eq!(record("NVRM: Xid (PCI:0000:3b:00): 45, Ch 00000010"), None);
        assert_eq!(record("NVRM: GPU at PCI:0000:3b:00: GPU-1234"), None);
    }
}
