//! Pooled connections with a timeout on every use.
//!
//! sqlx's own pool pings after each use, with no timeout. That would cost every read a round trip, and
//! permanently leak a slot for each connection that hangs after a failover.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use deadpool::managed::{self, Metrics, Object, PoolError, RecycleError, RecycleResult};
use parking_lot::RwLock;
use sqlx::Connection as _;
use sqlx::mysql::MySqlConnectOptions;
use tokio::time::{Instant, sleep_until, timeout};

use super::connection::Connection;
use super::errors::as_server_error;
use super::grants;
use super::primary::Primary;
use super::release::Product;

/// Limits the rate of connection attempts after a failure.
const RECONNECT_DELAY: Duration = Duration::from_millis(50);

/// A connection that has been idle for longer may have been closed by the server.
const MAX_IDLE_WITHOUT_PING: Duration = Duration::from_secs(1);

struct Connector {
    options: MySqlConnectOptions,
    use_timeout: Duration,
    primary: Arc<Primary>,
    failed_at: RwLock<Option<Instant>>,
}

impl managed::Manager for Connector {
    type Type = Connection;
    type Error = sqlx::Error;

    async fn create(&self) -> sqlx::Result<Connection> {
        let failed_at = *self.failed_at.read();
        if let Some(failed_at) = failed_at {
            sleep_until(failed_at + RECONNECT_DELAY).await;
        }
        // The server must time out first, or abandoned statements would accumulate there beyond the pool size.
        Connection::open(&self.options, self.use_timeout / 2).await
    }

    async fn recycle(&self, connection: &mut Connection, metrics: &Metrics) -> RecycleResult<sqlx::Error> {
        if self.primary.is_excluded(&connection.server) {
            return Err(RecycleError::message("the server is no longer the primary"));
        }
        if metrics.last_used() > MAX_IDLE_WITHOUT_PING {
            timeout(self.use_timeout / 4, connection.sql.ping())
                .await
                .map_err(|_| RecycleError::message("ping timed out"))??;
        }
        Ok(())
    }
}

#[derive(Clone)]
pub struct Pool {
    connections: managed::Pool<Connector>,
    lifetime: Duration,
}

impl Pool {
    pub(super) fn new(
        options: MySqlConnectOptions,
        primary: Arc<Primary>,
        size: usize,
        use_timeout: Duration,
    ) -> Self {
        let pool =
            managed::Pool::builder(Connector { options, use_timeout, primary, failed_at: RwLock::default() })
                .max_size(size)
                .build();
        Self {
            connections: pool.expect("a pool without timeouts of its own needs no runtime"),
            lifetime: Duration::MAX,
        }
    }

    /// Closes a connection after use once it is older than `lifetime`.
    pub fn with_connection_lifetime(self, lifetime: Duration) -> Self {
        Self { lifetime, ..self }
    }

    /// Creates a pool for the same server that opens a new connection for each use.
    pub(super) fn create_single_use_pool(&self) -> Self {
        let Connector { options, use_timeout, primary, .. } = self.connections.manager();
        Self::new(options.clone(), primary.clone(), 1, *use_timeout).with_connection_lifetime(Duration::ZERO)
    }

    /// Runs `work` on a connection to the primary.
    pub async fn run<T>(&self, work: impl AsyncFnOnce(&mut Connection) -> Result<T>) -> Result<T> {
        self.run_on_any_server(async |connection| {
            ensure!(
                !self.get_primary().is_excluded(&connection.server),
                "this MySQL is not known to be the primary"
            );
            work(connection).await
        })
        .await
    }

    pub(super) fn get_primary(&self) -> &Primary {
        &self.connections.manager().primary
    }

    pub(super) async fn read_product(&self) -> Result<Product> {
        self.run(async |connection| Ok(connection.release.product)).await
    }

    /// Advice with the statement that grants `privileges` to this pool's account.
    pub async fn format_grant_advice(&self, privileges: &str) -> Result<String> {
        self.run(async |connection| grants::format_grant_advice(&mut connection.sql, privileges).await).await
    }

    /// Runs `work` on whichever server the URL resolves to. Any failure other than an error from the server
    /// closes that connection and the idle ones, which are likely to be connected to the same server.
    pub(super) async fn run_on_any_server<T>(
        &self,
        work: impl AsyncFnOnce(&mut Connection) -> Result<T>,
    ) -> Result<T> {
        let Connector { options, use_timeout, .. } = self.connections.manager();
        let mut in_use = CloseOnDrop(None);
        let attempt = async {
            let connection = self.connections.get().await.map_err(|error| match error {
                PoolError::Backend(cause) => anyhow::Error::from(cause),
                other => anyhow!("{other}"),
            });
            let describe_failure =
                || format!("can't connect to MySQL at {}:{}", options.get_host(), options.get_port());
            let connection = in_use.0.insert(connection.with_context(describe_failure)?);
            work(connection).await
        };
        let outcome = timeout(*use_timeout, attempt).await.unwrap_or_else(|_| {
            Err(anyhow!(
                "MySQL at {}:{} timed out after {use_timeout:?}",
                options.get_host(),
                options.get_port()
            ))
        });
        if outcome.as_ref().is_err_and(|error| as_server_error(error).is_none()) {
            self.connections.retain(|_, _| false);
            *self.connections.manager().failed_at.write() = Some(Instant::now());
        } else if in_use
            .0
            .as_ref()
            .is_some_and(|connection| Object::metrics(connection).age() < self.lifetime)
        {
            in_use.return_to_pool();
        }
        outcome
    }
}

/// Closes a connection that was not returned to the pool, since it may be in the middle of a statement.
struct CloseOnDrop(Option<Object<Connector>>);

impl CloseOnDrop {
    /// Dropping a pooled connection returns it.
    fn return_to_pool(mut self) {
        self.0 = None;
    }
}

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        if let Some(connection) = self.0.take() {
            drop(Object::take(connection));
        }
    }
}
