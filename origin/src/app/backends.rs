//! The MySQL server and the store that a configuration names.

use std::sync::Arc;

use anyhow::Result;

use crate::config::Config;
use crate::mysql::{MysqlServer, Source};
use crate::store::Store;
use crate::telemetry::metrics::PositionReads;

pub struct Backends {
    pub mysql: Arc<MysqlServer>,
    pub store: Arc<Store>,
}

impl Backends {
    /// Opens no connection.
    pub fn new(config: &Config, position_reads: PositionReads) -> Result<Self> {
        let mysql =
            MysqlServer::new(&config.mysql_url, config.mysql_unrelated_sources.clone(), position_reads)?;
        Ok(Self { store: Store::new(config, mysql.get_database())?, mysql: Arc::new(mysql) })
    }
}
