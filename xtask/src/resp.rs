//! A client for an origin's Redis-protocol listener.

use std::sync::Arc;
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Cmd, FromRedisValue, RedisResult};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::Mutex;

use crate::origin::INTERNAL_TOKEN;

/// Enables the listener, on a free port. It must precede every TOML section.
pub const RESP_CONFIG: &str = "resp_listen = \"127.0.0.1:0\"\n";

/// A resource setting with the key names of `xtask/peers/article.py`.
pub const RENAMED_KEYS_CONFIG: &str =
    "resp = { filter_key = 'bf:user_ids', row_prefix = 'user:', null_sentinel = '@@EMPTY@@' }\n";

/// Longer than a read's barrier and SELECT together, even on a paused origin.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(10);

/// Its clones share one connection, which it reopens after a failure.
#[derive(Clone)]
pub struct RespClient {
    pub port: u16,
    connection: Arc<Mutex<Option<MultiplexedConnection>>>,
}

impl RespClient {
    pub fn new(port: u16) -> Self {
        Self { port, connection: Arc::default() }
    }

    pub fn format_url(&self) -> String {
        format!("redis://:{INTERNAL_TOKEN}@127.0.0.1:{}", self.port)
    }

    /// Opens an authenticated connection for raw bytes.
    pub async fn open_stream(&self) -> anyhow::Result<TcpStream> {
        let (mut stream, mut reply) = (TcpStream::connect(("127.0.0.1", self.port)).await?, [0; 5]);
        stream.set_nodelay(true)?;
        stream.write_all(&redis::cmd("AUTH").arg(INTERNAL_TOKEN).get_packed_command()).await?;
        stream.read_exact(&mut reply).await?;
        anyhow::ensure!(&reply == b"+OK\r\n", "AUTH failed with {}", reply.escape_ascii());
        Ok(stream)
    }

    async fn get_connection(&self) -> RedisResult<MultiplexedConnection> {
        let mut current = self.connection.lock().await;
        if let Some(connection) = &*current {
            return Ok(connection.clone());
        }
        let config = AsyncConnectionConfig::new().set_response_timeout(Some(RESPONSE_TIMEOUT));
        let client = redis::Client::open(self.format_url())?;
        let connection = client.get_multiplexed_async_connection_with_config(&config).await?;
        *current = Some(connection.clone());
        Ok(connection)
    }

    pub async fn query<T: FromRedisValue>(&self, command: &Cmd) -> RedisResult<T> {
        let result = command.query_async(&mut self.get_connection().await?).await;
        if result.as_ref().is_err_and(|error| error.code().is_none()) {
            *self.connection.lock().await = None;
        }
        result
    }

    pub async fn run_command<T: FromRedisValue>(&self, command_line: &str) -> RedisResult<T> {
        self.query(&parse_command(command_line)).await
    }
}

/// Builds a command from space-separated words.
pub fn parse_command(command_line: &str) -> Cmd {
    Cmd::new().arg(Vec::from_iter(command_line.split(' '))).take()
}
