//! The two listeners together.

use anyhow::Result;
use tokio_util::sync::CancellationToken;

use super::connection::{format_refusal, serve_connection};
use super::routes::Routes;
use crate::config::Config;
use crate::listener::Listener;
use crate::telemetry::metrics::Metrics;

pub struct Server {
    public: Listener,
    internal: Listener,
}

impl Server {
    pub fn bind(config: &Config, metrics: &Metrics) -> Result<Self> {
        let listen = |address| Listener::bind(address, config, metrics);
        Ok(Self { public: listen(config.listen)?, internal: listen(config.internal_listen)? })
    }

    /// Serves until `stop`, then lets the requests in flight finish.
    pub async fn serve(self, routes: &Routes, stop: &CancellationToken) {
        let serve_public = |accepted| {
            let routes = routes.public.clone();
            serve_connection(accepted, move |peer, request| routes.load_full().handle_request(peer, request))
        };
        let serve_internal = |accepted| {
            let routes = routes.internal.clone();
            serve_connection(accepted, move |peer, request| routes.load_full().handle_request(peer, request))
        };
        let refusal = format_refusal();
        tokio::join!(
            self.public.serve(stop, &refusal, serve_public),
            self.internal.serve(stop, &refusal, serve_internal),
        );
    }
}
