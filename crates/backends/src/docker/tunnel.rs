//! A connection to a container's port, through the daemon. A rootless or virtual one has no route to its networks.

use std::os::unix::net::UnixStream;
use std::sync::mpsc;

use bollard::container::LogOutput;
use bollard::exec::{CreateExecOptions, StartExecOptions, StartExecResults};
use futures_util::StreamExt;
use runyard_backend::staging::Binary;
use runyard_backend::{Error, Launched, Result};
use runyard_core::log_failure;
use tokio::io::AsyncWriteExt;

use super::containers::label;
use super::daemon::{Daemon, blocking, refused};
use super::render::node_name;

pub(super) fn open(run: &Launched, node: u32, port: u16) -> Result<UnixStream> {
    let ((ours, theirs), (answer, answered), run) = (UnixStream::pair()?, mpsc::channel(), run.clone());
    ours.set_nonblocking(true)?;
    let work = async move |answer: &mpsc::Sender<Result<()>>| {
        let StartExecResults::Attached { mut output, mut input } = start_relay(&run, node, port).await?
        else {
            return Err(Error::backend("the daemon does not attach to the tunnel"));
        };
        let (reader, mut writer) = tokio::net::UnixStream::from_std(ours)?.into_split();
        let _ = answer.send(Ok(()));
        let inward = async {
            let mut reader = tokio::io::BufReader::with_capacity(1 << 18, reader);
            log_failure!(tokio::io::copy_buf(&mut reader, &mut input).await, "a tunnel has broken");
        };
        let outward = async {
            while let Some(Ok(LogOutput::StdOut { message })) = output.next().await
                && writer.write_all(&message).await.is_ok()
            {}
        };
        tokio::select! { () = inward => {}, () = outward => {} }
        Ok(())
    };
    std::thread::spawn(move || blocking(work(&answer)).or_else(|error| answer.send(Err(error))));
    answered.recv().map_err(|_| Error::backend("the tunnel has ended"))?.map(|()| theirs)
}

async fn start_relay(run: &Launched, node: u32, port: u16) -> Result<StartExecResults> {
    let (daemon, name) = (Daemon::of(run).await?, node_name(node));
    let containers = daemon.containers(&label::tagged(run.tag())).await?;
    let container = containers.iter().find(|container| container.label(label::NODE) == name);
    let container = container.ok_or_else(|| Error::backend(format!("{name} has no container")))?;
    let mut command = Binary::staged_command(&run.record);
    command.extend(["relay".to_owned(), port.to_string()]);
    let (attach_stdin, attach_stdout) = (Some(true), Some(true));
    let relay = CreateExecOptions { cmd: Some(command), attach_stdin, attach_stdout, ..Default::default() };
    let relay = daemon.api.create_exec(&container.id, relay).await.map_err(refused("open a tunnel"))?;
    let options = StartExecOptions { output_capacity: Some(1 << 18), ..Default::default() };
    daemon.api.start_exec(&relay.id, Some(options)).await.map_err(refused("open a tunnel"))
}
