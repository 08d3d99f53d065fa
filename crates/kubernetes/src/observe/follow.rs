//! Keeps the record up to date while a client follows a run.

use std::collections::HashSet;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::ListParams;
use runyard_backend::Wake;

use crate::api::run::ClusterRun;
use crate::api::{pods, store};
use crate::logs::Logs;

/// What fails here is met again, and reported, when the client next observes or releases the run.
pub async fn follow(run: ClusterRun, wake: Wake) {
    let logs = Logs::new(&run);
    let mut states = run.store().changes();
    let mut pods = run.cluster.watch::<Pod>(ListParams::default().labels(&run.selector()));
    let (mut followed, mut readers) = (HashSet::new(), FuturesUnordered::new());
    loop {
        tokio::select! {
            Some(map) = states.next() => {
                if let Ok(state) = store::state_in(&map)
                    && run.record_state(&state).is_ok_and(|state| state.ended.is_some() || state.is_requeued())
                {
                    wake();
                }
            }
            Some(pod) = pods.next() => {
                run.note_removal(&pod);
                if pods::has_ended(&pod, Timestamp::now()) || !pods::is_intact(&pod) || pods::waiting_reason(&pod).is_some() {
                    wake();
                }
                if pods::has_started(&pod) && followed.insert(pod.name_any()) {
                    readers.push(logs.follow(pod));
                }
            }
            Some(_) = readers.next() => {}
            else => return,
        }
    }
}
