//! One HTTP connection, within limits on its header size and its buffers.

use std::net::IpAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::response::Response;
use futures_util::FutureExt;
use http::Request;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use nullgate_shared::layer::Hop;
use nullgate_shared::problem::Problem;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_io_timeout::TimeoutWriter;
use tokio_util::io::{InspectReader, InspectWriter};

use crate::base::clock;
use crate::listener::{Accepted, Phase, close_lingering};

/// The request line and the headers together. Past it, hyper answers 431.
const MAX_HEAD_BYTES: usize = 32 * 1024;
/// What a connection may buffer in each direction. An answer waits outside it, within the byte budget.
const BUFFER_BYTES: usize = 2 * MAX_HEAD_BYTES;

pub async fn serve_connection<F>(accepted: Accepted, handle: impl Fn(IpAddr, Request<Incoming>) -> F)
where
    F: Future<Output = Response>,
{
    let Accepted { mut stream, peer, phase, client_timeout, stop } = accepted;
    let mut http = http1::Builder::new();
    http.header_read_timeout(None).max_buf_size(BUFFER_BYTES).max_header_size(MAX_HEAD_BYTES);
    // Most answers are tiny, and copying one costs less than a vectored write.
    http.writev(false);
    let service_phase = phase.clone();
    let service = service_fn(move |request| {
        let phase = service_phase.clone();
        *phase.lock() = Phase::Answering;
        handle(peer, request).map(move |response| {
            *phase.lock() = Phase::Idle(clock::get_monotonic_time());
            Ok::<_, !>(response)
        })
    });
    let result = {
        let io = TokioIo::new(instrument_stream(&mut stream, &phase, client_timeout));
        let mut connection = pin!(http.serve_connection(io, service));
        match stop.run_until_cancelled(connection.as_mut()).await {
            Some(result) => result,
            None => {
                connection.as_mut().graceful_shutdown();
                connection.await
            }
        }
    };
    if result.is_err_and(|error| error.is_parse()) {
        close_lingering(stream).await;
    }
}

/// Wraps `stream` so that it updates `phase`, and fails a write that stalls for `write_timeout`.
fn instrument_stream<'a>(
    stream: &'a mut TcpStream,
    phase: &Arc<Mutex<Phase>>,
    write_timeout: Duration,
) -> impl AsyncRead + AsyncWrite + Unpin + use<'a> {
    let mut stream = TimeoutWriter::new(stream);
    stream.set_timeout(Some(write_timeout));
    let (reading, writing) = (phase.clone(), phase.clone());
    let stream = InspectReader::new(stream, move |_| reading.lock().record_read(clock::get_monotonic_time));
    Box::pin(InspectWriter::new(stream, move |_| writing.lock().record_write(clock::get_monotonic_time)))
}

/// The 503 for a connection past `max_connections`.
pub fn format_refusal() -> String {
    let problem = Problem::overloaded("the server is at its limit of connections");
    let headers: String = problem
        .build_headers(Hop::Origin)
        .iter()
        .map(|(name, value)| format!("{name}: {value}\r\n"))
        .collect();
    let (status, body) = (problem.status, problem.build_body());
    format!("HTTP/1.1 {status}\r\n{headers}connection: close\r\ncontent-length: {}\r\n\r\n{body}", body.len())
}
