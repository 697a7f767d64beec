//! Assembling an origin, at its start and for each new configuration. Only this module depends on every part.

use std::sync::Arc;

use anyhow::{Result, bail};
use arc_swap::ArcSwap;
use nullgate_shared::guard::Guards;
use tokio::task::JoinSet;
use tracing::{info, warn};

use super::backends::Backends;
use super::exclusion::Exclusion;
use super::explain::Explainer;
use super::faults::ServerFaults;
use super::followed_source::FollowedSource;
use super::guarding::GuardService;
use super::health::Health;
use super::jobs::Jobs;
use super::limiter::FleetLimiter;
use super::preflight::Preflight;
use super::readiness::Readiness;
use super::reads::ReadService;
use super::registry::{InspectedResource, Registry};
use super::tasks;
use super::traffic::Recorder;
use crate::config::Config;
use crate::lookup::{LookupContext, RowLimits, Writer};
use crate::mysql::Source;
use crate::replica::EdgeFeed;
use crate::store::StoreKind;
use crate::telemetry::metrics::Metrics;

/// What the listeners' routes call, under one configuration.
pub struct Services {
    pub registry: Arc<Registry>,
    pub limiter: Arc<FleetLimiter>,
    pub reads: Arc<ReadService>,
    pub guarding: Arc<GuardService>,
    pub writer: Writer,
    pub exclusion: Option<Arc<Exclusion>>,
    pub edge_feed: EdgeFeed,
    pub health: Arc<Health>,
    pub traffic: Arc<Recorder>,
    pub explainer: Explainer,
    pub jobs: Jobs,
    pub metrics: Arc<Metrics>,
}

pub struct Origin {
    pub followed: FollowedSource,
    pub readiness: Arc<Readiness>,
    pub metrics: Arc<Metrics>,
    backends: Backends,
    /// Only with the in-memory store.
    exclusion: Option<Arc<Exclusion>>,
    registry: Arc<ArcSwap<Registry>>,
    limiter: Arc<ArcSwap<FleetLimiter>>,
    guards: Arc<ArcSwap<Guards>>,
    faults: Arc<ServerFaults>,
    traffic: Arc<Recorder>,
}

impl Origin {
    /// Fails with every cause, and its fix, that keeps this configuration from being served. A missing or locked
    /// table, or an unreachable Redis, is none.
    pub async fn start(config: &Config) -> Result<Self> {
        let metrics = Arc::new(Metrics::new());
        let backends = Backends::new(config, metrics.position_reads.clone())?;
        let resources = Preflight::run(config, &backends).await.into_resources()?;
        let Backends { mysql, store } = &backends;
        let exclusion = match store.kind {
            StoreKind::Memory => {
                Some(Exclusion::acquire(mysql.create_origin_lock(), config.has_writable_resources()).await?)
            }
            StoreKind::Redis => None,
        };
        info!("the store is {}", store.kind);

        let limits = RowLimits::from_config(config);
        mysql.set_row_connection_limit(limits.table_reads);
        let context = Arc::new(LookupContext::connect(mysql.clone(), store, limits, None).await);
        let registry = Arc::new(ArcSwap::from_pointee(Registry::new(resources, context, &metrics, None)));
        let specs = registry.load().list_specs();
        let followed = FollowedSource::connect(mysql.clone(), store, specs).await;
        let guards = Arc::new(ArcSwap::new(config.guards.clone()));
        Ok(Self {
            readiness: Arc::new(Readiness::new(
                registry.clone(),
                followed.barrier.clone(),
                followed.client.clone(),
            )),
            faults: Arc::new(ServerFaults {
                registry: registry.clone(),
                followed: followed.clone(),
                exclusion: exclusion.clone(),
            }),
            traffic: Arc::new(Recorder::new(
                registry.clone(),
                guards.clone(),
                metrics.clone(),
                followed.client.clone(),
            )),
            limiter: Arc::new(ArcSwap::from_pointee(FleetLimiter::new(config.get_rate_limits()))),
            followed,
            exclusion,
            guards,
            metrics,
            backends,
            registry,
        })
    }

    /// Starts all background tasks except the replicator. They run until the set is dropped.
    pub fn spawn_tasks(&self) -> JoinSet<()> {
        let Self { registry, followed, .. } = self;
        let mut tasks = JoinSet::new();
        tasks.spawn(followed.clone().run_barrier(registry.clone()));
        tasks.spawn(tasks::announce_resources(registry.clone(), followed.client.clone()));
        tasks.spawn(tasks::refresh_schemas(registry.clone(), followed.source.clone()));
        tasks.spawn(tasks::poll_readiness(self.readiness.clone()));
        tasks.spawn(tasks::exchange_counts(self.limiter.clone(), followed.client.clone()));
        tasks.spawn(tasks::log_faults(self.faults.clone()));
        tasks.spawn(self.traffic.clone().run_sampling());
        tasks.spawn(self.traffic.clone().run_exchange());
        if let Some(exclusion) = &self.exclusion {
            tasks.spawn(exclusion.clone().maintain_lock());
        }
        tasks
    }

    /// Applies the resources and limits of `config`, or fails as a start would and changes nothing. Replicas,
    /// connections and rate-limit counts are kept if their settings are unchanged.
    pub async fn reload(&self, config: &Config) -> Result<()> {
        let resources = Preflight::run(config, &self.backends).await.into_resources()?;
        let (Backends { mysql, store }, old) = (&self.backends, self.registry.load_full());
        ensure_new_tables_servable(&resources, &old)?;
        let limits = RowLimits::from_config(config);
        let context = if limits == old.context.limits {
            old.context.clone()
        } else {
            Arc::new(LookupContext::connect(mysql.clone(), store, limits, Some(&old.context)).await)
        };
        if let Some(exclusion) = &self.exclusion {
            exclusion.set_writable(config.has_writable_resources()).await?;
        }
        let registry = Registry::new(resources, context, &self.metrics, Some(&old));
        // The periodic announcement retries.
        if let Err(error) = registry.announce_resources(&self.followed.client).await {
            warn!("can't announce the new resources to the leader yet: {error:#}");
        }

        if limits.table_reads != old.context.limits.table_reads {
            mysql.set_row_connection_limit(limits.table_reads);
        }
        self.readiness.update_latch();
        self.followed.replicator.set_resources(registry.list_specs());
        self.registry.store(Arc::new(registry));
        self.guards.store(config.guards.clone());
        if config.get_rate_limits() != self.limiter.load().limits {
            self.limiter.store(Arc::new(FleetLimiter::new(config.get_rate_limits())));
        }
        Ok(())
    }

    /// `config` must be the one that the origin started with, or last reloaded.
    pub fn build_services(&self, config: &Config) -> Services {
        let FollowedSource { source, barrier, client, .. } = &self.followed;
        let (registry, limiter, metrics) =
            (self.registry.load_full(), self.limiter.load_full(), &self.metrics);
        let reads = Arc::new(ReadService::new(
            registry.clone(),
            barrier.clone(),
            limiter.clone(),
            self.traffic.top.clone(),
            metrics.clone(),
        ));
        Services {
            guarding: Arc::new(GuardService::new(
                config.guards.clone(),
                registry.clone(),
                reads.clone(),
                metrics,
            )),
            writer: Writer::new(source.clone(), barrier.clone()),
            exclusion: self.exclusion.clone(),
            edge_feed: EdgeFeed::new(barrier.clone(), registry.clone(), client.clone(), config),
            health: Arc::new(Health {
                registry: registry.clone(),
                barrier: barrier.clone(),
                server_faults: self.faults.clone(),
                guards: config.guards.clone(),
                metrics: metrics.clone(),
                readiness: self.readiness.clone(),
            }),
            traffic: self.traffic.clone(),
            explainer: Explainer {
                registry: registry.clone(),
                barrier: barrier.clone(),
                guards: config.guards.clone(),
            },
            jobs: Jobs { source: source.clone(), client: client.clone() },
            limiter,
            reads,
            registry,
            metrics: metrics.clone(),
        }
    }
}

/// Fails if a resource can't be served from a table that it doesn't have in `old`, since that is likely a typo.
fn ensure_new_tables_servable(resources: &[InspectedResource], old: &Registry) -> Result<()> {
    for InspectedResource { name, config, definition } in resources {
        let is_new = old.get(name).is_none_or(|registration| registration.config.table != config.table);
        if is_new && let Err(unservable) = definition {
            bail!("resource `{name}`: {unservable}");
        }
    }
    Ok(())
}
