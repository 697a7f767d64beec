//! A resource under one version of its table's schema. A schema change replaces it.

use std::sync::Arc;

use nullgate_shared::key::KeyRule;
use nullgate_shared::problem::Problem;
use nullgate_shared::protocol::ResourcePolicy;

use super::budget::Reservation;
use super::context::LookupContext;
use super::fetch::Fetcher;
use super::row_reader::RowReader;
use crate::config::ResourceConfig;
use crate::model::cache::LookupKind;
use crate::mysql::schema::table::{Table, Unservable};
use crate::mysql::sql::projection::Projection;
use crate::mysql::{Source, Workload};
use crate::replica::ResourceReplica;
use crate::telemetry::metrics::ResourceMetrics;

/// A resource's configuration, validated against its table's schema.
pub struct ResourceDefinition {
    pub config: ResourceConfig,
    pub rule: KeyRule,
    pub projection: Arc<Projection>,
}

impl ResourceDefinition {
    pub fn new(table: Table, config: &ResourceConfig) -> Result<Self, Unservable> {
        let describe_failure = |reason| Unservable::new(config, &reason);
        let rule = table.key.build_rule(config).map_err(describe_failure)?;
        let projection = Projection::new(Arc::new(table), config).map_err(describe_failure)?;
        Ok(Self { config: config.clone(), rule, projection: Arc::new(projection) })
    }

    /// Builds the definition from the table's current schema. The outer error is a failure to read the schema.
    pub async fn read_from_source(
        source: &dyn Source,
        config: &ResourceConfig,
    ) -> anyhow::Result<Result<Self, Unservable>> {
        Ok(source.inspect_table(Workload::Admin, config).await?.and_then(|table| Self::new(table, config)))
    }
}

pub struct Resource {
    pub replica: Arc<ResourceReplica>,
    pub projection: Arc<Projection>,
    /// Admits every key of the columns' types, whatever `min_key`, `max_key` and `pattern` say.
    pub unrestricted_rule: KeyRule,
    rows: Fetcher,
    existence: Fetcher,
    pub(super) context: Arc<LookupContext>,
    pub(super) metrics: Arc<ResourceMetrics>,
}

impl Resource {
    /// Shares the filter replica of `previous`, if that has the same keys.
    /// With a remote store, spawns the tasks that batch its cache reads.
    pub fn new(
        name: &str,
        definition: ResourceDefinition,
        context: &Arc<LookupContext>,
        metrics: &Arc<ResourceMetrics>,
        previous: Option<&Self>,
    ) -> Self {
        let ResourceDefinition { config, rule, projection } = definition;
        let policy = ResourcePolicy {
            rule,
            max_staleness: config.max_staleness,
            is_public: config.serves_rows_publicly(),
        };
        let replica = Arc::new(ResourceReplica::new(
            name,
            policy,
            config.stale_if_error,
            &projection.table,
            previous.map(|previous| &*previous.replica),
        ));
        let build_fetcher = |kind| {
            Fetcher::new(RowReader {
                cache: projection.build_cache_spec(name, &config, kind),
                context: context.clone(),
                projection: projection.clone(),
                replica: replica.clone(),
                metrics: metrics.clone(),
            })
        };
        let (rows, existence) = (build_fetcher(LookupKind::Row), build_fetcher(LookupKind::Existence));
        let unrestricted_rule =
            KeyRule(projection.table.key.columns.iter().map(|key| key.kind.into()).collect());
        Self {
            replica,
            projection,
            unrestricted_rule,
            rows,
            existence,
            context: context.clone(),
            metrics: metrics.clone(),
        }
    }

    /// Reserves `bytes` of the origin's byte budget, for a response that is assembled from rows.
    pub fn reserve(&self, bytes: usize) -> Result<Reservation, Problem> {
        self.context.budget.reserve(bytes)
    }

    pub(super) fn get_fetcher(&self, kind: LookupKind) -> &Fetcher {
        if kind == LookupKind::Row { &self.rows } else { &self.existence }
    }

    pub fn get_name(&self) -> &str {
        &self.replica.name
    }

    pub fn get_rule(&self) -> &KeyRule {
        &self.replica.policy.rule
    }

    pub fn get_table(&self) -> &Table {
        &self.projection.table
    }
}
