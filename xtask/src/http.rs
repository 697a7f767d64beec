//! An HTTP client for one listener or Worker.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use reqwest::header::HeaderMap;
use reqwest::{Client, Method};
use serde_json::Value;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpSocket, TcpStream};

#[derive(Clone)]
pub struct HttpClient {
    pub port: u16,
    client: Client,
    headers: Vec<(String, String)>,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: String,
}

/// The results of a series of requests.
#[derive(Debug, Default)]
pub struct Flood {
    /// Reply counts by status and responder, such as `edge filter`.
    pub replies: BTreeMap<(u16, String), u64>,
    /// In ascending order.
    pub latencies: Vec<Duration>,
    pub elapsed: Duration,
}

/// Returns the query string that requests `ids` in one batch.
pub fn format_batch_query(ids: impl IntoIterator<Item = u64>) -> String {
    format!("?keys={}", ids.into_iter().map(|id| id.to_string()).collect::<Vec<_>>().join(","))
}

impl HttpClient {
    pub fn new(port: u16) -> Self {
        let client = Client::builder()
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            // workerd closes a connection that is idle for 5 s, which fails a request sent at that moment.
            .pool_idle_timeout(Duration::from_secs(2))
            .timeout(Duration::from_secs(30));
        Self { port, client: client.build().expect("the client needs no TLS"), headers: Vec::new() }
    }

    /// Returns a client that sets the header `name` to `value` in every request.
    pub fn with_header(&self, name: &str, value: &str) -> Self {
        let mut api = self.clone();
        api.headers.retain(|(existing_name, _)| existing_name != name);
        api.headers.push((name.to_owned(), value.to_owned()));
        api
    }

    pub fn with_bearer_token(&self, token: &str) -> Self {
        self.with_header("authorization", &format!("Bearer {token}"))
    }

    /// Returns a client that sends `address` in `cf-connecting-ip`, as Cloudflare does to a Worker.
    pub fn with_client_address(&self, address: &str) -> Self {
        self.with_header("cf-connecting-ip", address)
    }

    /// Returns a client with the headers that a proxy sends to the check route for a GET of `target`.
    pub fn with_forwarded_target(&self, target: &str) -> Self {
        self.with_header("x-forwarded-method", "GET").with_header("x-forwarded-uri", target)
    }

    pub fn format_url(&self, path: &str) -> String {
        format!("http://127.0.0.1:{}{path}", self.port)
    }

    pub fn build_request(&self, method: &str, path: &str) -> reqwest::RequestBuilder {
        let request = self
            .client
            .request(Method::from_bytes(method.as_bytes()).expect("a valid method"), self.format_url(path));
        self.headers.iter().fold(request, |request, (name, value)| request.header(name, value))
    }

    pub async fn get(&self, path: impl AsRef<str>) -> Result<Reply> {
        Reply::fetch(self.build_request("GET", path.as_ref())).await
    }

    pub async fn send(&self, method: &str, path: &str, body: impl ToString) -> Result<Reply> {
        Reply::fetch(self.build_request(method, path).body(body.to_string())).await
    }

    /// Sends a GET and never reads the response, so the server buffers it until the returned stream is
    /// dropped.
    pub async fn get_without_reading(&self, path: &str) -> Result<TcpStream> {
        let socket = TcpSocket::new_v4()?;
        socket.set_recv_buffer_size(4_096)?;
        let mut stream = socket.connect(([127, 0, 0, 1], self.port).into()).await?;
        stream.write_all(format!("GET {path} HTTP/1.1\r\nhost: test\r\n\r\n").as_bytes()).await?;
        Ok(stream)
    }

    /// Sends a GET for each of `paths`, at most `concurrency` at a time.
    pub async fn flood(&self, concurrency: usize, paths: impl Iterator<Item = String>) -> Result<Flood> {
        Flood::run(concurrency, paths.map(|path| self.build_request("GET", &path))).await
    }
}

impl Reply {
    /// Sends `request`, and reads the whole response.
    pub async fn fetch(request: reqwest::RequestBuilder) -> Result<Self> {
        let response = request.send().await?;
        Ok(Self {
            status: response.status().as_u16(),
            headers: response.headers().clone(),
            body: response.text().await?,
        })
    }

    /// Returns the value of the header `name`, or an empty string.
    pub fn get_header(&self, name: &str) -> &str {
        self.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
    }

    /// Parses the body, or returns `null` if it isn't JSON.
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_default()
    }

    /// Returns the hop and layer from `Cache-Status`, such as `origin cache`.
    pub fn get_responder(&self) -> String {
        let status = self.get_header("cache-status").trim_prefix("nullgate-");
        format!(
            "{} {}",
            status.split(';').next().unwrap_or_default(),
            status.rsplit('=').next().unwrap_or_default()
        )
    }
}

impl Flood {
    /// Sends `requests`, at most `concurrency` at a time.
    pub async fn run(
        concurrency: usize,
        requests: impl Iterator<Item = reqwest::RequestBuilder>,
    ) -> Result<Self> {
        Self::collect_replies(concurrency, stream::iter(requests)).await
    }

    /// Sends `requests_per_second` for `duration`, without waiting for earlier responses.
    pub async fn run_at_rate(
        requests_per_second: f64,
        duration: Duration,
        build_request: impl Fn() -> reqwest::RequestBuilder,
    ) -> Result<Self> {
        let start = tokio::time::Instant::now();
        let requests =
            stream::iter(0..(requests_per_second * duration.as_secs_f64()) as u32).then(async |index| {
                tokio::time::sleep_until(
                    start + Duration::from_secs_f64(f64::from(index) / requests_per_second),
                )
                .await;
                build_request()
            });
        Self::collect_replies(usize::MAX, requests).await
    }

    async fn collect_replies(
        concurrency: usize,
        requests: impl Stream<Item = reqwest::RequestBuilder>,
    ) -> Result<Self> {
        let start = Instant::now();
        let timed_replies = requests.map(async |request| {
            let sent_at = Instant::now();
            anyhow::Ok((Reply::fetch(request).await?, sent_at.elapsed()))
        });
        let record_reply = async |mut flood: Self, (reply, latency): (Reply, Duration)| {
            *flood.replies.entry((reply.status, reply.get_responder())).or_default() += 1;
            flood.latencies.push(latency);
            Ok(flood)
        };
        let mut flood =
            timed_replies.buffer_unordered(concurrency).try_fold(Self::default(), record_reply).await?;
        flood.elapsed = start.elapsed();
        flood.latencies.sort();
        Ok(flood)
    }

    pub fn count_by_status(&self, expected_status: u16) -> u64 {
        self.replies
            .iter()
            .filter(|((status, _), _)| *status == expected_status)
            .map(|(_, count)| count)
            .sum()
    }

    /// Asserts that every status is 200 or 503, the only ones allowed for an existing row during a fault.
    pub fn assert_served_or_shed(&self) {
        assert!(self.replies.keys().all(|(status, _)| [200, 503].contains(status)), "{:?}", self.replies);
    }

    /// Counts the replies whose responder starts with `prefix`.
    pub fn count_by_responder(&self, prefix: &str) -> u64 {
        self.replies
            .iter()
            .filter(|((_, responder), _)| responder.starts_with(prefix))
            .map(|(_, count)| count)
            .sum()
    }

    pub fn get_latency_percentile(&self, percent: usize) -> Duration {
        self.latencies[(self.latencies.len() - 1) * percent / 100]
    }

    pub fn get_requests_per_second(&self) -> f64 {
        self.latencies.len() as f64 / self.elapsed.as_secs_f64()
    }
}
