//! Reads the scalars that are appended to one of TensorBoard's event files.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::path::PathBuf;

use prost::Message;

/// A record has its length and that length's checksum before it, and its own checksum after it.
const HEADER_BYTES: u64 = 12;
const FOOTER_BYTES: u64 = 4;
/// A larger record holds an image or a graph.
const LARGEST_READ: u64 = 256 << 10;

/// The fields of `tensorflow.Event` and its parts that hold scalars.
#[derive(Message)]
struct Event {
    #[prost(double, tag = 1)]
    wall_time: f64,
    #[prost(int64, tag = 2)]
    step: i64,
    #[prost(message, optional, tag = 5)]
    summary: Option<Summary>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = 1)]
    values: Vec<SummaryValue>,
}

#[derive(Message)]
struct SummaryValue {
    #[prost(string, tag = 1)]
    tag: String,
    #[prost(float, optional, tag = 2)]
    simple_value: Option<f32>,
    #[prost(message, optional, tag = 8)]
    tensor: Option<Tensor>,
}

#[derive(Message)]
struct Tensor {
    #[prost(int32, tag = 1)]
    kind: i32,
    #[prost(bytes, tag = 4)]
    content: Vec<u8>,
    #[prost(float, repeated, tag = 5)]
    floats: Vec<f32>,
    #[prost(double, repeated, tag = 6)]
    doubles: Vec<f64>,
}

const FLOAT: i32 = 1;
const DOUBLE: i32 = 2;

impl SummaryValue {
    fn number(&self) -> Option<f64> {
        // By way of its shortest spelling, so that 0.1 does not become 0.10000000149.
        let widen = |number: f32| number.to_string().parse().ok();
        let Some(Tensor { kind, content, floats, doubles }) = &self.tensor else {
            return widen(self.simple_value?);
        };
        match (*kind, &floats[..], &doubles[..]) {
            (FLOAT, [number], _) => widen(*number),
            (FLOAT, [], _) => widen(f32::from_le_bytes(content[..].try_into().ok()?)),
            (DOUBLE, _, [number]) => Some(*number),
            (DOUBLE, _, []) => Some(f64::from_le_bytes(content[..].try_into().ok()?)),
            _ => None,
        }
    }
}

pub(super) struct Scalar {
    /// In Unix seconds.
    pub time: f64,
    pub step: i64,
    pub tag: String,
    pub value: f64,
}

pub(super) struct EventFile {
    pub path: PathBuf,
    position: u64,
}

impl EventFile {
    pub fn new(path: PathBuf) -> Self {
        Self { path, position: 0 }
    }

    /// Gives `each` the scalars of the whole records that it has not read before.
    pub fn read(&mut self, mut each: impl FnMut(Scalar)) -> io::Result<()> {
        let mut file = BufReader::new(File::open(&self.path)?);
        let end = file.get_ref().metadata()?.len();
        file.seek(SeekFrom::Start(self.position))?;
        while self.position + HEADER_BYTES <= end {
            let mut header = [0; HEADER_BYTES as usize];
            file.read_exact(&mut header)?;
            let length = u64::from_le_bytes(header.as_chunks().0[0]);
            let next = (self.position + HEADER_BYTES + FOOTER_BYTES).saturating_add(length);
            // On NFS, bytes that are on their way read as zeros.
            if next > end || length == 0 {
                break;
            }
            let mut record = vec![0; if length > LARGEST_READ { 0 } else { length as usize }];
            file.read_exact(&mut record)?;
            file.seek_relative((length + FOOTER_BYTES) as i64 - record.len() as i64)?;
            self.position = next;
            let Ok(Event { wall_time, step, summary: Some(summary) }) = Event::decode(&record[..]) else {
                continue;
            };
            for found in summary.values {
                if let Some(value) = found.number() {
                    each(Scalar { time: wall_time, step, tag: found.tag, value });
                }
            }
        }
        Ok(())
    }
}
