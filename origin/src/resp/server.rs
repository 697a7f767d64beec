//! The listener, and the configuration that its connections currently use.

use std::sync::Arc;

use anyhow::Result;
use arc_swap::ArcSwap;
use tokio_util::sync::CancellationToken;

use super::connection::serve_connection;
use super::keyspace::Keyspace;
use crate::app::Services;
use crate::config::Config;
use crate::config::secrets::Tokens;
use crate::listener::Listener;
use crate::telemetry::metrics::Metrics;

/// Redis's own words, which some clients match.
const REFUSAL: &str = "-ERR max number of clients reached\r\n";

pub struct RespRoutes {
    tokens: Arc<Tokens>,
    keyspace: Arc<ArcSwap<Keyspace>>,
}

impl RespRoutes {
    pub fn new(config: &Config, tokens: Tokens, services: &Services) -> Self {
        Self {
            tokens: Arc::new(tokens),
            keyspace: Arc::new(ArcSwap::from_pointee(Keyspace::new(config, services))),
        }
    }

    /// Open connections use `config` from their next pipeline on.
    pub fn replace(&self, config: &Config, services: &Services) {
        self.keyspace.store(Arc::new(Keyspace::new(config, services)));
    }
}

/// It does nothing without `resp_listen`.
pub struct RespServer(Option<Listener>);

impl RespServer {
    pub fn bind(config: &Config, metrics: &Metrics) -> Result<Self> {
        config.resp_listen.map(|address| Listener::bind(address, config, metrics)).transpose().map(Self)
    }

    /// Serves until `stop`, then lets the commands in flight finish.
    pub async fn serve(self, routes: &RespRoutes, stop: &CancellationToken) {
        let Some(listener) = self.0 else { return };
        let serve = |accepted| serve_connection(accepted, routes.tokens.clone(), routes.keyspace.clone());
        listener.serve(stop, REFUSAL, serve).await;
    }
}
