//! Carries the client's stdin to a run's only pod.

use std::io::Read;

use futures_util::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::{AttachParams, ListParams};
use runyard_core::event::EventKind;
use runyard_core::log_failure;
use runyard_core::streams::Streams;
use runyard_record::Record;
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc;

use crate::api::cluster::{ApiResult, ask};
use crate::api::pods;
use crate::api::run::ClusterRun;

pub async fn carry(run: ClusterRun) {
    let mut changes = run.cluster.watch::<Pod>(ListParams::default().labels(&run.selector()));
    while let Some(pod) = changes.next().await {
        if !pods::is_running(&pod) {
            continue;
        }
        // A short run may be over already.
        if let Err(error) = attach(&run, &pod).await
            && run.record.state().is_ok_and(|state| state.ended.is_none())
        {
            let warning = EventKind::warning(format!("stdin cannot reach the worker: {}", error.message));
            log_failure!(
                run.record.streams(&Record::journal_name(run.launch, 0)).event(&warning.now()),
                "cannot record that stdin is cut off"
            );
        }
        return;
    }
}

async fn attach(run: &ClusterRun, pod: &Pod) -> ApiResult<()> {
    let params =
        AttachParams::default().container(pods::container(pod)).stdin(true).stdout(false).stderr(false);
    let mut attached = ask(run.cluster.api::<Pod>().attach(&pod.name_any(), &params)).await?;
    let Some(mut worker) = attached.stdin() else { return Ok(()) };
    let mut blocks = read_stdin();
    while let Some(block) = blocks.recv().await {
        if worker.write_all(&block).await.is_err() {
            return Ok(());
        }
    }
    // Either fails only when the pod has ended.
    let _ = worker.shutdown().await;
    let _ = attached.join().await;
    Ok(())
}

/// On a thread of its own, since a read of a terminal cannot be given up.
fn read_stdin() -> mpsc::Receiver<Vec<u8>> {
    let (sender, blocks) = mpsc::channel(1);
    std::thread::spawn(move || {
        let (mut stdin, mut block) = (runyard_backend::Stdin.for_attach(), vec![0; 32 << 10]);
        while let Ok(count @ 1..) = stdin.read(&mut block)
            && sender.blocking_send(block[..count].to_vec()).is_ok()
        {}
    });
    blocks
}
