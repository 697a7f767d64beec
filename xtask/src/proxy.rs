//! A TCP proxy that blocks, rewrites or disconnects selected traffic, to force the order of a race.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use memchr::memmem;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinHandle;

use crate::process::find_free_port;

/// Only a connection that is about to stream the binlog sends this.
const BINLOG_MARKER: &[u8] = b"@source_heartbeat_period";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Traffic {
    Requests,
    Replies,
    Binlog,
}

struct Rule {
    traffic: Traffic,
    pattern: Vec<u8>,
    /// Replaces the match. If `None`, the traffic is blocked.
    replacement: Option<Vec<u8>>,
    match_count: watch::Sender<usize>,
}

struct ProxyState {
    rules: Mutex<Vec<Rule>>,
    upstream_port: Mutex<u16>,
    close_signal: watch::Sender<()>,
}

pub struct Proxy {
    pub port: u16,
    state: Arc<ProxyState>,
    acceptor: JoinHandle<()>,
}

/// Keeps a rule active until dropped. A blocking rule delays matching traffic, and all later traffic on that
/// connection, until then.
pub struct RuleGuard(watch::Receiver<usize>);

impl RuleGuard {
    /// Waits until the rule has matched at least once.
    pub async fn wait_for_match(&mut self) -> Result<()> {
        let first_match = tokio::time::timeout(Duration::from_secs(30), self.0.wait_for(|count| *count > 0));
        first_match
            .await
            .context("no traffic matched the rule within 30 s")?
            .map(drop)
            .context("the proxy was dropped")
    }

    pub fn get_match_count(&self) -> usize {
        *self.0.borrow()
    }
}

impl Proxy {
    pub async fn start(upstream_port: u16) -> Result<Self> {
        let port = find_free_port();
        let listener = TcpListener::bind(("127.0.0.1", port)).await?;
        let state = Arc::new(ProxyState {
            rules: Mutex::default(),
            upstream_port: Mutex::new(upstream_port),
            close_signal: watch::Sender::new(()),
        });
        let acceptor_state = state.clone();
        let acceptor = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(acceptor_state.clone().relay_connection(client));
            }
        });
        Ok(Self { port, state, acceptor })
    }

    /// Blocks `traffic` that contains `pattern` until the guard is dropped. An empty `pattern` matches
    /// everything.
    pub fn block(&self, traffic: Traffic, pattern: impl AsRef<[u8]>) -> RuleGuard {
        self.add_rule(traffic, pattern.as_ref(), None)
    }

    /// Forwards `traffic` with the first match of `pattern` replaced. `replacement` must have the same
    /// length.
    pub fn rewrite(
        &self,
        traffic: Traffic,
        pattern: impl AsRef<[u8]>,
        replacement: impl AsRef<[u8]>,
    ) -> RuleGuard {
        self.add_rule(traffic, pattern.as_ref(), Some(replacement.as_ref().to_vec()))
    }

    fn add_rule(&self, traffic: Traffic, pattern: &[u8], replacement: Option<Vec<u8>>) -> RuleGuard {
        let (match_count, receiver) = watch::channel(0);
        self.state.rules.lock().unwrap().push(Rule {
            traffic,
            pattern: pattern.to_vec(),
            replacement,
            match_count,
        });
        RuleGuard(receiver)
    }

    /// Closes the open connections.
    pub fn close_connections(&self) {
        self.state.close_signal.send_replace(());
    }

    /// Sends new connections to `upstream_port`, like a DNS change. Open connections are unaffected.
    pub fn redirect(&self, upstream_port: u16) {
        *self.state.upstream_port.lock().unwrap() = upstream_port;
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.acceptor.abort();
        self.close_connections();
    }
}

impl ProxyState {
    async fn relay_connection(self: Arc<Self>, mut client: TcpStream) -> Result<()> {
        let mut close_signal = self.close_signal.subscribe();
        let upstream_port = *self.upstream_port.lock().unwrap();
        let mut server = TcpStream::connect(("127.0.0.1", upstream_port)).await?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
        let reply_kind = Mutex::new(Traffic::Replies);
        let classify_request = |bytes: &[u8]| {
            if memmem::find(bytes, BINLOG_MARKER).is_some() {
                *reply_kind.lock().unwrap() = Traffic::Binlog;
            }
            Traffic::Requests
        };
        tokio::select! {
            result = self.forward_traffic(from_client, to_server, classify_request) => result,
            result = self.forward_traffic(from_server, to_client, |_| *reply_kind.lock().unwrap()) => result,
            _ = close_signal.changed() => Ok(()),
        }
    }

    /// Copies bytes from `reader` to `writer`, and applies to each chunk the first active rule that matches
    /// it.
    async fn forward_traffic(
        &self,
        mut reader: ReadHalf<'_>,
        mut writer: WriteHalf<'_>,
        classify: impl Fn(&[u8]) -> Traffic,
    ) -> Result<()> {
        let mut buffer = Vec::with_capacity(1 << 16);
        while reader.read_buf(&mut buffer).await? > 0 {
            let traffic = classify(&buffer);
            let is_applicable = |rule: &&Rule| rule.traffic == traffic && !rule.match_count.is_closed();
            let find_match = |rule: &Rule| {
                Some((
                    memmem::find(&buffer, &rule.pattern)?,
                    rule.replacement.clone(),
                    rule.match_count.clone(),
                ))
            };
            let matched = self.rules.lock().unwrap().iter().filter(is_applicable).find_map(find_match);
            if let Some((offset, replacement, match_count)) = matched {
                match_count.send_modify(|count| *count += 1);
                match replacement {
                    Some(bytes) => buffer[offset..offset + bytes.len()].copy_from_slice(&bytes),
                    None => match_count.closed().await,
                }
            }
            writer.write_all(&buffer).await?;
            buffer.clear();
        }
        Ok(())
    }
}
