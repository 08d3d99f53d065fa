//! What a Python caller says to its broker.

use runyard_core::job::Retries;
use runyard_core::units::{Amount, Memory, Span};
use runyard_tasks::calls::{Bytes, Key};
use runyard_tasks::{ResourceRequest, TaskSpec, WHOLE};
use serde::Deserialize;

pub(super) enum CallerMessage {
    /// Without bytes, it is in the file of its key.
    Put(Key, Option<Bytes>),
    Call {
        key: Key,
        spec: Key,
        name: String,
        inputs: Vec<Key>,
        arguments: Bytes,
    },
    Release(Vec<Key>),
    Cancel(Key),
    Fetch(Key),
    Spec(Key, Result<TaskSpec, String>),
    Finish,
}

/// What `Executor.options` takes.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Options {
    cpus: Option<Amount>,
    gpus: Option<Amount>,
    memory: Option<Memory>,
    retries: Option<Retries>,
    timeout: Option<Span>,
    #[serde(default)]
    speculate: bool,
}

/// None until a message is whole. One that makes no sense counts as the last.
pub(super) fn decode(unread: &mut &[u8]) -> Option<CallerMessage> {
    let mut rest = *unread;
    let (length, kind, key) = (take_u32(&mut rest)?, *rest.split_off_first()?, take_u32(&mut rest)?);
    let body = rest.split_off(..length as usize)?;
    *unread = rest;
    Some(match kind {
        0 => CallerMessage::Put(key, (!body.is_empty()).then(|| Bytes(body.to_vec()))),
        1 => call(key, body).unwrap_or(CallerMessage::Finish),
        2 => CallerMessage::Release(keys(body)),
        3 => CallerMessage::Cancel(key),
        4 => CallerMessage::Fetch(key),
        5 => CallerMessage::Spec(key, spec(body)),
        _ => CallerMessage::Finish,
    })
}

fn call(key: Key, mut body: &[u8]) -> Option<CallerMessage> {
    let (spec, inputs, name) = (take_u32(&mut body)?, take_u32(&mut body)?, *body.split_off_first()?);
    let inputs = keys(body.split_off(..4 * inputs as usize)?);
    let name = String::from_utf8_lossy(body.split_off(..name.into())?).into_owned();
    Some(CallerMessage::Call { key, spec, name, inputs, arguments: Bytes(body.to_vec()) })
}

fn keys(mut bytes: &[u8]) -> Vec<Key> {
    std::iter::from_fn(|| take_u32(&mut bytes)).collect()
}

fn take_u32(bytes: &mut &[u8]) -> Option<u32> {
    Some(u32::from_le_bytes(bytes.split_off(..4)?.try_into().ok()?))
}

fn spec(json: &[u8]) -> Result<TaskSpec, String> {
    // Read from a value, an error names no line of a file that the user has never seen.
    let value: serde_json::Value = serde_json::from_slice(json).map_err(|error| error.to_string())?;
    let Options { cpus, gpus, memory, retries, timeout, speculate } =
        Options::deserialize(value).map_err(|error| error.to_string())?;
    if let Some(gpus) = gpus.filter(|gpus| gpus.thousandths() > WHOLE && gpus.thousandths() % WHOLE != 0) {
        return Err(format!(
            "a task has a part of one GPU or whole GPUs, and not {gpus}\n  help: ask for {}",
            gpus.rounded_up()
        ));
    }
    if timeout.is_some_and(|timeout| timeout.0.is_zero()) {
        return Err("with a time-out of zero, every task fails\n  help: leave it out for no limit".to_owned());
    }
    let need = ResourceRequest {
        cpus: cpus.map(Amount::thousandths),
        gpus: gpus.map_or(0, Amount::thousandths),
        memory: memory.map(|memory| memory.0),
    };
    Ok(TaskSpec {
        need,
        retries: retries.map_or(0, |retries| retries.0),
        timeout: timeout.map(|timeout| timeout.0),
        speculate,
        ..TaskSpec::default()
    })
}
