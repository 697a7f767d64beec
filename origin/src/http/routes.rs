//! The routes of both listeners, each with the services that it needs. A new configuration replaces them
//! all at once, and requests in flight finish on the old ones.

use std::sync::Arc;

use anyhow::Result;
use arc_swap::ArcSwap;

use super::check::CheckRoute;
use super::client::TrustedProxies;
use super::edge::{self, EdgeRoutes};
use super::internal::Internal;
use super::jobs::JobRoutes;
use super::monitoring::{self, Monitoring};
use super::public::Public;
use super::writes::Writes;
use crate::app::Services;
use crate::config::Config;
use crate::config::secrets::{Secret, Tokens};

pub struct Secrets {
    edge_secret: Secret,
    pub tokens: Tokens,
}

impl Secrets {
    pub fn from_env() -> Result<Self> {
        let secrets = Self { edge_secret: Secret::read_edge_secret()?, tokens: Tokens::from_env()? };
        if !secrets.edge_secret.is_set() {
            tracing::info!("NULLGATE_EDGE_SECRET is not set, so no Worker can use this origin's filters");
        }
        Ok(secrets)
    }
}

pub struct Routes {
    secrets: Secrets,
    pub(super) public: Arc<ArcSwap<Public>>,
    pub(super) internal: Arc<ArcSwap<Internal>>,
}

impl Routes {
    pub fn new(config: &Config, secrets: Secrets, services: Services) -> Self {
        let (public, internal) = build_handlers(config, &secrets, services);
        let (public, internal) = (ArcSwap::from_pointee(public), ArcSwap::from_pointee(internal));
        Self { secrets, public: Arc::new(public), internal: Arc::new(internal) }
    }

    pub fn replace(&self, config: &Config, services: Services) {
        let (public, internal) = build_handlers(config, &self.secrets, services);
        self.public.store(Arc::new(public));
        self.internal.store(Arc::new(internal));
    }
}

fn build_handlers(config: &Config, secrets: &Secrets, services: Services) -> (Public, Internal) {
    let Services {
        registry,
        limiter,
        reads,
        guarding,
        writer,
        exclusion,
        edge_feed,
        health,
        traffic,
        explainer,
        jobs,
        metrics,
    } = services;
    let body_timeout = config.client_timeout;
    let edge_routes = EdgeRoutes {
        feed: edge_feed,
        limiter,
        reads: reads.clone(),
        guarding: guarding.clone(),
        metrics: metrics.clone(),
        body_timeout,
    };
    let trusted_proxies = TrustedProxies(config.trusted_proxies.clone());
    let public = Public {
        reads: reads.clone(),
        check: CheckRoute::new(guarding, trusted_proxies.clone(), &metrics),
        edge_routes: edge::build_router(edge_routes),
        edge_secret: secrets.edge_secret.clone(),
        edge_forwards: metrics.edge_forwards.clone(),
        cors: config.cors_origins.clone(),
        trusted_proxies,
    };
    let monitoring =
        Monitoring { tokens: secrets.tokens.clone(), registry: registry.clone(), health, traffic };
    let internal = Internal {
        tokens: secrets.tokens.clone(),
        reads,
        jobs: JobRoutes { registry: registry.clone(), jobs, export_lock: Default::default() },
        writes: Writes { registry, writer, exclusion, body_timeout },
        explainer,
        monitoring: monitoring::build_router(monitoring),
    };
    (public, internal)
}
