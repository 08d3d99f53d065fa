//! The long-lived Pythons that make an Executor's calls. `python/runyard/executor/_worker.py` is their side.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use runyard_core::secret::Secret;
use runyard_core::sync::lock;
use runyard_tasks::calls::{Bytes, CallEnd, CallFailure, CallInput, CallWork, FileName, Value};
use runyard_tasks::{Grant, TaskId, WHOLE};
use runyard_wire::objects::{FetchError, ObjectClient};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::{Mutex, mpsc};

/// The kinds of a Python's answer, beside that of an exception.
const SMALL: u8 = 0;
const LARGE: u8 = 1;

/// A Python's process id, and how its call has ended.
pub(super) type Answer = (i32, CallEnd);

/// Where large values are on this node, and how it gets others.
pub(super) struct LocalStore {
    pub folder: PathBuf,
    /// This node's agent, and the leader, each at an address that is known to work between them.
    pub own: SocketAddr,
    pub leader: SocketAddr,
    pub secret: Secret,
    /// So that calls which need one file at once fetch it once.
    pub turns: std::sync::Mutex<HashMap<FileName, Weak<Mutex<()>>>>,
}

/// What libraries read once, when they are imported. A Python serves only calls that were granted the same.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct ImportSettings {
    threads: u32,
    devices: u64,
}

impl From<&Grant> for ImportSettings {
    fn from(grant: &Grant) -> Self {
        Self { threads: (grant.cpus / WHOLE).max(1), devices: grant.devices }
    }
}

/// A call, with what a Python's variables must say of it.
pub(super) struct CallSpec {
    pub work: CallWork,
    pub attempt: u32,
    pub memory: u64,
}

struct Python {
    setting: ImportSettings,
    calls: mpsc::UnboundedSender<CallSpec>,
}

pub(super) struct Pythons {
    pub store: Arc<LocalStore>,
    answers: mpsc::UnboundedSender<Answer>,
    all: HashMap<i32, (Python, TaskId)>,
    /// The one that has waited longest is first.
    idle: Vec<i32>,
    most_idle: usize,
    started: u32,
}

impl Pythons {
    pub fn new(store: LocalStore, most_idle: usize, answers: mpsc::UnboundedSender<Answer>) -> Self {
        runyard_host::scratch::link_to_tmpdir(&store.folder);
        Self { store: Arc::new(store), answers, all: HashMap::new(), idle: Vec::new(), most_idle, started: 0 }
    }

    /// The one that was used last, whose caches are warmest.
    pub fn take_idle(&mut self, grant: &Grant) -> Option<i32> {
        let place = self.idle.iter().rposition(|pid| self.all[pid].0.setting == grant.into())?;
        Some(self.idle.remove(place))
    }

    /// Idle ones that must end before another starts for this grant: they hold memory, of its GPUs too.
    pub fn take_surplus(&mut self, grant: &Grant) -> Vec<i32> {
        let shares_a_gpu = |pid: &mut i32| self.all[pid].0.setting.devices & grant.devices != 0;
        let mut surplus: Vec<i32> = self.idle.extract_if(.., shares_a_gpu).collect();
        surplus.extend(self.idle.drain(..(self.idle.len() + 1).saturating_sub(self.most_idle)));
        surplus
    }

    /// A name for the next one's pipes, which outlast its tasks.
    pub fn next_pipes(&mut self) -> TaskId {
        self.started += 1;
        TaskId(self.started)
    }

    pub fn adopt(&mut self, pid: i32, pipes: TaskId, grant: &Grant, socket: UnixStream) {
        let (calls, queue) = mpsc::unbounded_channel();
        tokio::spawn(converse(pid, socket, queue, self.store.clone(), self.answers.clone()));
        self.all.insert(pid, (Python { setting: grant.into(), calls }, pipes));
    }

    /// Returns the name of its pipes.
    pub fn call(&self, pid: i32, call: CallSpec) -> TaskId {
        let (python, pipes) = &self.all[&pid];
        // If it has died, its end fails the task.
        let _ = python.calls.send(call);
        *pipes
    }

    pub fn rest(&mut self, pid: i32) {
        self.idle.push(pid);
    }

    /// It has ended. Returns the name of its pipes.
    pub fn forget(&mut self, pid: i32) -> Option<TaskId> {
        self.idle.retain(|idle| *idle != pid);
        Some(self.all.remove(&pid)?.1)
    }
}

async fn converse(
    pid: i32,
    socket: UnixStream,
    mut calls: mpsc::UnboundedReceiver<CallSpec>,
    store: Arc<LocalStore>,
    answers: mpsc::UnboundedSender<Answer>,
) -> io::Result<()> {
    let mut socket = BufReader::new(socket);
    while let Some(call) = calls.recv().await {
        let ending = match store.gather(&call.work).await {
            Ok(()) => {
                socket.write_all(&encode(&call, &store)).await?;
                let (length, kind) = (socket.read_u32_le().await?, socket.read_u8().await?);
                let mut body = vec![0; length as usize];
                socket.read_exact(&mut body).await?;
                decode(kind, body, Value::Large(call.work.file, store.own))
            }
            Err(ending) => ending,
        };
        let _ = answers.send((pid, ending));
    }
    Ok(())
}

fn encode(CallSpec { work, attempt, memory }: &CallSpec, store: &LocalStore) -> Vec<u8> {
    let mut call = Vec::with_capacity(work.bytes() + 256);
    call.extend([0, work.function, *attempt].into_iter().flat_map(u32::to_le_bytes));
    call.extend(memory.to_le_bytes());
    let header = call.len();
    let mut part = |is_file: bool, bytes: &[u8]| {
        call.push(is_file.into());
        call.extend((bytes.len() as u32).to_le_bytes());
        call.extend(bytes);
    };
    part(false, work.name.as_bytes());
    part(true, store.path(work.file).as_os_str().as_bytes());
    part(false, &work.arguments.0);
    for input in &work.inputs {
        match input {
            CallInput::Known(Value::Small(bytes)) => part(false, &bytes.0),
            CallInput::Known(Value::Large(file, _)) => part(true, store.path(*file).as_os_str().as_bytes()),
            CallInput::Of(_) => unreachable!("a task is assigned once its inputs are known"),
        }
    }
    let length = (call.len() - header) as u32;
    call[..4].copy_from_slice(&length.to_le_bytes());
    call
}

fn decode(kind: u8, mut body: Vec<u8>, large: Value) -> CallEnd {
    match kind {
        SMALL => CallEnd::Returned(Value::Small(Arc::new(Bytes(body)))),
        LARGE => CallEnd::Returned(large),
        _ => {
            let line: Vec<u8> =
                body.drain(..body.iter().position(|byte| *byte == 0).map_or(0, |end| end + 1)).collect();
            let line = String::from_utf8_lossy(&line).trim_end_matches('\0').to_owned();
            CallEnd::Failed(CallFailure::Raised(line, Arc::new(Bytes(body))))
        }
    }
}

impl LocalStore {
    fn path(&self, file: FileName) -> PathBuf {
        self.folder.join(file.to_string())
    }

    /// Fetches the large inputs that this node lacks.
    async fn gather(&self, work: &CallWork) -> Result<(), CallEnd> {
        for input in &work.inputs {
            let &CallInput::Known(Value::Large(file, holder)) = input else { continue };
            if self.path(file).exists() {
                continue;
            }
            let turn = self.turn(file);
            let _turn = turn.lock().await;
            match if self.path(file).exists() { Ok(()) } else { self.fetch(file, holder).await } {
                Ok(()) => {}
                Err(FetchError::Lost(reason)) => return Err(CallEnd::InputLost(file, reason)),
                Err(FetchError::Unwritable(reason)) => {
                    return Err(CallEnd::Failed(CallFailure::Other(reason)));
                }
            }
        }
        Ok(())
    }

    fn turn(&self, file: FileName) -> Arc<Mutex<()>> {
        let mut turns = lock(&self.turns);
        turns.retain(|_, turn| turn.strong_count() > 0);
        let turn = turns.get(&file).and_then(Weak::upgrade).unwrap_or_default();
        turns.insert(file, Arc::downgrade(&turn));
        turn
    }

    async fn fetch(&self, file: FileName, holder: SocketAddr) -> Result<(), FetchError> {
        let from = async |agent| {
            let got = async {
                ObjectClient::to(agent, &self.secret).await?.get(file, None, &self.path(file)).await
            };
            got.await.unwrap_or_else(|error| {
                Err(FetchError::Lost(format!("the agent at {agent} does not give it: {error}")))
            })
        };
        // The leader knows itself by the first of its addresses, which may be on another of its networks.
        if holder != self.leader && holder.port() == self.leader.port() && from(self.leader).await.is_ok() {
            return Ok(());
        }
        from(holder).await
    }
}
