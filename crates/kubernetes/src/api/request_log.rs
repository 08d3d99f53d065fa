//! Puts each call of the API in the diagnostic log, without its query, headers or body.

use std::error::Error;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};
use std::time::Instant;

use futures_util::future::BoxFuture;
use http::{Request, Response, StatusCode};
use tower::{BoxError, Service};

/// The flag is set when the server refuses the credentials.
pub(super) struct RequestLog<S>(pub S, pub Arc<AtomicBool>);

impl<S, In, Out> Service<Request<In>> for RequestLog<S>
where
    S: Service<Request<In>, Response = Response<Out>, Error = BoxError>,
    S::Future: Send + 'static,
{
    type Response = Response<Out>;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Response<Out>, BoxError>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let (method, uri, began) = (request.method().clone(), request.uri().clone(), Instant::now());
        tracing::trace!("sending {method} {}", uri.path());
        let (answer, is_refused) = (self.0.call(request), self.1.clone());
        Box::pin(async move {
            let answer = answer.await;
            let (path, took) = (uri.path(), began.elapsed());
            match &answer {
                Ok(response) => {
                    is_refused.fetch_or(response.status() == StatusCode::UNAUTHORIZED, Ordering::Relaxed);
                    tracing::debug!(status = response.status().as_u16(), ?took, "{method} {path}")
                }
                Err(error) => {
                    tracing::debug!(error = ?kind_of(&**error), ?took, "{method} {path} has failed")
                }
            }
            answer
        })
    }
}

/// The error's own words may hold what a kubeconfig's program for credentials was given, or has printed.
fn kind_of(error: &(dyn Error + 'static)) -> io::ErrorKind {
    let mut causes = std::iter::successors(Some(error), |&error| error.source());
    causes.find_map(|cause| cause.downcast_ref::<io::Error>()).map_or(io::ErrorKind::Other, io::Error::kind)
}
