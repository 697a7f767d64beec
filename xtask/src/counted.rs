//! An HTTP client for an origin that counts calls and response bytes. `reqwest` doesn't expose the header
//! bytes, and would need a whole core for a fleet's calls.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, ensure};
use nullgate_shared::layer::Layer;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

pub struct CountingClient {
    port: u16,
    /// Reused in FIFO order, so that none reaches the origin's idle timeout.
    idle_connections: Mutex<VecDeque<TcpStream>>,
    pub call_count: AtomicU64,
    pub received_bytes: AtomicU64,
}

pub struct Response {
    pub status: u16,
    pub layer: Option<Layer>,
    pub body: Vec<u8>,
}

impl CountingClient {
    pub fn new(port: u16) -> Self {
        Self {
            port,
            idle_connections: Mutex::default(),
            call_count: AtomicU64::new(0),
            received_bytes: AtomicU64::new(0),
        }
    }

    /// Sends a GET for `target`, or a POST if `body` isn't empty. Each line of `headers` must end in CRLF.
    pub async fn send_request(&self, target: &str, headers: &str, body: &[u8]) -> Result<Response> {
        let idle_stream = self.idle_connections.lock().expect("the lock is not poisoned").pop_front();
        let mut stream = match idle_stream {
            Some(stream) => stream,
            None => TcpStream::connect(("127.0.0.1", self.port)).await?,
        };
        let (method, length) = (if body.is_empty() { "GET" } else { "POST" }, body.len());
        let head = format!(
            "{method} {target} HTTP/1.1\r\nhost: origin\r\n{headers}content-length: {length}\r\n\r\n"
        );
        stream.write_all(&[head.as_bytes(), body].concat()).await?;

        let mut received = Vec::with_capacity(1_024);
        let response = loop {
            ensure!(stream.read_buf(&mut received).await? > 0, "the origin closed the connection");
            if let Some(response) = parse_response(&received)? {
                break response;
            }
        };
        self.call_count.fetch_add(1, Ordering::Relaxed);
        self.received_bytes.fetch_add(received.len() as u64, Ordering::Relaxed);
        self.idle_connections.lock().expect("the lock is not poisoned").push_back(stream);
        Ok(response)
    }
}

/// Parses the response in `received`, or returns `None` if it is incomplete.
fn parse_response(received: &[u8]) -> Result<Option<Response>> {
    let mut headers = [httparse::EMPTY_HEADER; 16];
    let mut response = httparse::Response::new(&mut headers);
    let httparse::Status::Complete(head_bytes) = response.parse(received)? else { return Ok(None) };
    let get_header =
        |name| str::from_utf8(response.headers.iter().find(|header| header.name == name)?.value).ok();
    let length: usize =
        get_header("content-length").context("the response has no content-length")?.parse()?;
    let (status, layer) = (
        response.code.unwrap_or_default(),
        get_header("cache-status").and_then(Layer::from_origin_cache_status),
    );
    Ok(received.get(head_bytes..head_bytes + length).map(|body| Response {
        status,
        layer,
        body: body.to_vec(),
    }))
}
