//! Finding the Redis primaries: one server, the one that Sentinel names, or a cluster's.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{
    AsyncConnectionConfig, Client, ConnectionAddr, ConnectionInfo, InfoDict, IntoConnectionInfo, RedisError,
    Value, cmd,
};
use secrecy::{ExposeSecret, SecretString};

use super::layout::KeyNames;
use crate::config::Sentinel;
use crate::store::contract::Unreachable;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);

/// The configured Redis, and the names of Nullgate's keys in it.
pub struct Endpoint {
    pub(super) names: KeyNames,
    server: ConnectionInfo,
    sentinel: Option<(String, Vec<ConnectionInfo>)>,
    /// The cluster's primaries as last seen. Any of them can be queried when the configured one is down.
    cluster_nodes: Mutex<Vec<ConnectionAddr>>,
}

#[derive(Debug, PartialEq)]
pub(super) struct Topology {
    pub primaries: Vec<ConnectionAddr>,
    /// The last slot of each range and the index of its primary, in order. Empty outside a cluster.
    pub slots: Vec<(u16, usize)>,
}

/// The connection that a topology was learned from, kept for querying it again.
pub(super) enum Discovery {
    Single,
    Sentinel(MultiplexedConnection),
    Cluster(MultiplexedConnection, ConnectionAddr),
}

fn parse_url(url: &SecretString) -> Result<ConnectionInfo> {
    let info = url.expose_secret().into_connection_info();
    let info = info.map_err(|_| {
        anyhow!("a Redis URL must look like redis://:password@host:6379, or rediss:// for TLS")
    })?;
    Ok(info.set_tcp_settings(TcpSettings::default().set_nodelay(true)))
}

async fn connect(info: ConnectionInfo, timeout: Duration) -> Result<MultiplexedConnection> {
    let address = info.addr().to_string();
    let config = AsyncConnectionConfig::new()
        .set_connection_timeout(Some(CONNECT_TIMEOUT))
        .set_response_timeout(Some(timeout));
    let connection = Client::open(info)?.get_multiplexed_async_connection_with_config(&config).await;
    connection.map_err(|error| describe_failure(&format!("can't connect to Redis at {address}"), &error))
}

/// Prefixes `error` with `context`. The result is [`Unreachable`] unless the configuration is the likely cause.
pub(super) fn describe_failure(context: &str, error: &RedisError) -> anyhow::Error {
    let message = format!("{context}: {error}");
    // A rejected TLS certificate is an I/O error too.
    let is_outage =
        (error.is_io_error() && !message.contains("certificate")) || error.code() == Some("LOADING");
    if is_outage { Unreachable(message).into() } else { anyhow!(message) }
}

impl Endpoint {
    pub fn new(url: &SecretString, sentinel: Option<&Sentinel>, namespace: &str) -> Result<Self> {
        let parse_sentinel = |sentinel: &Sentinel| {
            anyhow::Ok((sentinel.name.clone(), sentinel.urls.iter().map(parse_url).collect::<Result<_>>()?))
        };
        Ok(Self {
            names: KeyNames::new(namespace),
            server: parse_url(url)?,
            sentinel: sentinel.map(parse_sentinel).transpose()?,
            cluster_nodes: Mutex::default(),
        })
    }

    pub(super) async fn connect_to_node(
        &self,
        address: &ConnectionAddr,
        timeout: Duration,
    ) -> Result<MultiplexedConnection> {
        connect(self.server.clone().set_addr(address.clone()), timeout).await
    }

    /// Queries each Sentinel or known node in turn, until one returns the topology.
    pub(super) async fn discover_topology(&self) -> Result<(Discovery, Topology)> {
        let candidates = match &self.sentinel {
            Some((_, sentinels)) => sentinels.clone(),
            None => {
                let others = self
                    .cluster_nodes
                    .lock()
                    .clone()
                    .into_iter()
                    .map(|node| self.server.clone().set_addr(node));
                [self.server.clone()].into_iter().chain(others).collect()
            }
        };
        let mut outcome = Err(anyhow!("`redis_sentinel.urls` is empty"));
        for candidate in candidates {
            outcome = self.discover_from(candidate).await;
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    async fn discover_from(&self, candidate: ConnectionInfo) -> Result<(Discovery, Topology)> {
        let address = candidate.addr().clone();
        let mut connection = connect(candidate, CONNECT_TIMEOUT).await?;
        let mut discovery = if self.sentinel.is_some() {
            Discovery::Sentinel(connection)
        } else {
            let info = cmd("INFO").arg("cluster").query_async::<InfoDict>(&mut connection).await;
            let info =
                info.map_err(|error| describe_failure(&format!("Redis at {address} refused INFO"), &error))?;
            if info.get("cluster_enabled") == Some(1) {
                Discovery::Cluster(connection, address)
            } else {
                check_for_hidden_shards(&mut connection).await?;
                Discovery::Single
            }
        };
        let topology = self.query_topology(&mut discovery).await?;
        Ok((discovery, topology))
    }

    pub(super) async fn query_topology(&self, discovery: &mut Discovery) -> Result<Topology> {
        let single = |primary| Topology { primaries: vec![primary], slots: Vec::new() };
        match (discovery, &self.sentinel) {
            (Discovery::Cluster(connection, queried), _) => {
                let topology =
                    parse_cluster_slots(cmd("CLUSTER").arg("SLOTS").query_async(connection).await?, queried)?;
                self.cluster_nodes.lock().clone_from(&topology.primaries);
                Ok(topology)
            }
            (Discovery::Sentinel(connection), Some((name, _))) => {
                let primary: Option<_> =
                    cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(name).query_async(connection).await?;
                let (host, port) =
                    primary.with_context(|| format!("Sentinel knows no primary named `{name}`"))?;
                Ok(single(replace_host_and_port(self.server.addr(), host, port)))
            }
            _ => Ok(single(self.server.addr().clone())),
        }
    }
}

/// A hidden shard can fail over undetected, and restore the sentinel of a row that exists.
async fn check_for_hidden_shards(connection: &mut MultiplexedConnection) -> Result<()> {
    // The two names are in different slots, and the script touches neither.
    let probe =
        cmd("EVAL").arg("return 1").arg(2).arg("nullgate:a").arg("nullgate:b").exec_async(connection).await;
    let spans_slots =
        |error: RedisError| error.code() == Some("CROSSSLOT") || error.to_string().contains("CROSSSLOT");
    ensure!(
        !probe.is_err_and(spans_slots),
        "this Redis is sharded behind one address, so a failover of one shard would go unnoticed. \
         Turn on its OSS Cluster API, or use a database without clustering"
    );
    Ok(())
}

fn parse_cluster_slots(reply: Vec<Vec<Value>>, queried: &ConnectionAddr) -> Result<Topology> {
    let mut ranges = Vec::new();
    for range in reply {
        let [_, last, Value::Array(primary), ..] = &range[..] else { continue };
        let [host, port, ..] = &primary[..] else { continue };
        let host: Option<String> = redis::from_redis_value_ref(host)?;
        let address =
            replace_host_and_port(queried, host.unwrap_or_default(), redis::from_redis_value_ref(port)?);
        ranges.push((redis::from_redis_value_ref::<u16>(last)?, address));
    }
    ensure!(!ranges.is_empty(), "the Redis cluster has no slots assigned");
    ranges.sort_by_key(|(last, _)| *last);

    let mut topology = Topology { primaries: Vec::new(), slots: Vec::new() };
    for (last, address) in ranges {
        let known = topology.primaries.iter().position(|primary| *primary == address);
        topology.slots.push((last, known.unwrap_or(topology.primaries.len())));
        if known.is_none() {
            topology.primaries.push(address);
        }
    }
    Ok(topology)
}

/// The address of another server with the TLS settings of `known`. An empty `new_host` keeps the host.
fn replace_host_and_port(known: &ConnectionAddr, new_host: String, new_port: u16) -> ConnectionAddr {
    let mut address = known.clone();
    if let ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } = &mut address {
        *port = new_port;
        if !new_host.is_empty() {
            *host = new_host;
        }
    }
    address
}
