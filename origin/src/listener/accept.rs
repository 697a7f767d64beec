//! The accept loop, and the lifetime of its connections.

use std::io::Write;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::idle::{Phase, Timeouts};
use crate::base::clock;
use crate::config::Config;
use crate::telemetry::logging::warn_throttled;
use crate::telemetry::metrics::Metrics;

/// Idle connections are closed sooner once at most one slot in this many is free.
const NEAR_LIMIT_DIVISOR: usize = 5;
const BACKLOG: u32 = 4096;
/// Longer than the slowest write.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(15);
/// The proxy snippets abandon a check after this long.
const LINGER_TIMEOUT: Duration = Duration::from_secs(2);
/// Caddy and Traefik accept a head of 1 MiB, and a check may repeat its URL.
const MAX_LINGER_BYTES: u64 = 4 << 20;

pub struct Listener {
    socket: TcpListener,
    timeouts: Timeouts,
    max_connections: usize,
    refused_connections: Counter,
}

pub struct Accepted {
    pub stream: TcpStream,
    pub peer: IpAddr,
    /// The protocol updates it, and the listener closes the connection once its timeout has passed.
    pub phase: Arc<Mutex<Phase>>,
    pub client_timeout: Duration,
    /// Once it is cancelled, the connection should finish its requests in flight and close.
    pub stop: CancellationToken,
}

impl Listener {
    pub fn bind(address: SocketAddr, config: &Config, metrics: &Metrics) -> Result<Self> {
        let listen = || {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            socket.listen(BACKLOG)
        };
        Ok(Self {
            socket: listen().with_context(|| format!("can't listen on {address}"))?,
            timeouts: Timeouts { client: config.client_timeout, idle: config.idle_timeout },
            max_connections: config.max_connections.get(),
            refused_connections: metrics.refused_connections.clone(),
        })
    }

    /// Runs `serve_connection` in a task for each connection until `stop`, and then waits for those tasks.
    /// A connection past `max_connections` gets `refusal` and is closed.
    pub async fn serve<F>(
        self,
        stop: &CancellationToken,
        refusal: &str,
        serve_connection: impl Fn(Accepted) -> F,
    ) where
        F: Future<Output = ()> + Send + 'static,
    {
        let slots = Arc::new(Semaphore::new(self.max_connections));
        let connections = TaskTracker::new();
        while let Some(accepted) = stop.run_until_cancelled(self.socket.accept()).await {
            let Ok((stream, peer)) =
                accepted.inspect_err(|error| warn_throttled!("can't accept a connection: {error}"))
            else {
                sleep(Duration::from_millis(50)).await;
                continue;
            };
            let Ok(slot) = slots.clone().try_acquire_owned() else {
                self.refused_connections.inc();
                // Without reading or waiting, so that it is closed at once.
                stream.into_std().and_then(|mut stream| stream.write_all(refusal.as_bytes())).ok();
                continue;
            };
            stream.set_nodelay(true).ok();
            let phase = Arc::new(Mutex::new(Phase::AwaitingClient(clock::get_monotonic_time())));
            let expiry =
                wait_for_idle_timeout(phase.clone(), self.timeouts, slots.clone(), self.max_connections);
            // A child token, so that connections don't contend for the lock of `stop` on each poll.
            let (client_timeout, stop) = (self.timeouts.client, stop.child_token());
            let serving = serve_connection(Accepted { stream, peer: peer.ip(), phase, client_timeout, stop });
            connections.spawn(async move {
                tokio::select! {
                    biased;
                    () = serving => {}
                    () = expiry => {}
                }
                drop(slot);
            });
        }
        drop(self);
        connections.close();
        timeout(DRAIN_TIMEOUT, connections.wait()).await.ok();
    }
}

/// Discards the rest of a rejected request. Closing with unread input resets the connection, and the client may
/// get the reset instead of the error. A proxy then marks the origin as down.
pub async fn close_lingering(mut stream: TcpStream) {
    let discard_input = async {
        stream.shutdown().await?;
        tokio::io::copy(&mut stream.take(MAX_LINGER_BYTES), &mut tokio::io::sink()).await
    };
    timeout(LINGER_TIMEOUT, discard_input).await.ok();
}

/// Returns once the connection has been inactive for the timeout of its `phase`.
async fn wait_for_idle_timeout(
    phase: Arc<Mutex<Phase>>,
    timeouts: Timeouts,
    slots: Arc<Semaphore>,
    max_connections: usize,
) {
    loop {
        let is_near_limit = slots.available_permits() <= max_connections / NEAR_LIMIT_DIVISOR;
        let phase = *phase.lock();
        let Some(delay) = timeouts.get_poll_delay(phase, clock::get_monotonic_time(), is_near_limit) else {
            return;
        };
        sleep(delay).await;
    }
}
