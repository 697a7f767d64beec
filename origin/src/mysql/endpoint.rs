//! The parsed MySQL URL, from which pools are created.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use secrecy::{ExposeSecret, SecretString};
use sqlx::ConnectOptions;
use sqlx::mysql::MySqlConnectOptions;
use url::Url;

use super::pool::Pool;
use super::primary::Primary;

/// The server's address and credentials. Each workload creates its own [`Pool`], so none starves another.
#[derive(Clone)]
pub struct Endpoint {
    pub url: Url,
    pub options: MySqlConnectOptions,
    pub database: String,
    primary: Arc<Primary>,
}

impl Endpoint {
    /// `unrelated_sources` is the setting `mysql_unrelated_sources`.
    pub fn new(url: &SecretString, unrelated_sources: Vec<String>) -> Result<Self> {
        const INVALID_URL_MESSAGE: &str =
            "the MySQL URL must look like mysql://user:password@host:3306/database";
        let url = Url::parse(url.expose_secret()).context(INVALID_URL_MESSAGE)?;
        ensure!(url.scheme() == "mysql", INVALID_URL_MESSAGE);
        let options =
            MySqlConnectOptions::from_url(&url).context(INVALID_URL_MESSAGE)?.disable_statement_logging();
        let database = options.get_database().context(INVALID_URL_MESSAGE)?.to_owned();
        Ok(Self { url, options, database, primary: Arc::new(Primary::new(unrelated_sources)) })
    }

    /// Creates a pool of at most `size` connections, each use of which is limited to `timeout`.
    pub fn create_pool(&self, size: usize, timeout: Duration) -> Pool {
        Pool::new(self.options.clone(), self.primary.clone(), size, timeout)
    }

    /// Creates a small pool for schema reads and other infrequent queries.
    pub fn create_admin_pool(&self) -> Pool {
        self.create_pool(2, Duration::from_secs(5))
    }
}
