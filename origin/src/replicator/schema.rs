//! A resource's schema as the replicator uses it, and reading it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use nullgate_shared::journal::Id;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::build::FilterSettings;
use super::context::SessionContext;
use crate::config::ResourceConfig;
use crate::model::backing::Backing;
use crate::mysql::Workload;
use crate::mysql::binlog::WatchedTable;
use crate::mysql::schema::table::Unservable;
use crate::mysql::sql::shape::Shape;

const PROBE_INTERVAL: Duration = Duration::from_millis(250);

/// The table's schema as read at one time.
#[derive(Clone)]
pub(super) struct Schema {
    pub table: WatchedTable,
    pub settings: FilterSettings,
    pub shape_ids: Vec<Id>,
}

impl Schema {
    /// `configs` has the resource's configuration on each origin. The outer error is a failure to read the schema
    /// for any reason but a table lock.
    pub async fn read(
        context: &SessionContext,
        configs: &[ResourceConfig],
    ) -> Result<Result<Self, Unservable>> {
        let config = &configs[0];
        let table = match context.get_source().inspect_table(Workload::Replication, config).await {
            Ok(table) => table,
            Err(error) => Err(Unservable::from_lock_timeout(config, error)?),
        };
        Ok(table.map(|table| {
            let backing = Backing::choose(table.filter, context.has_native_filters);
            let settings = FilterSettings { kind: table.filter, backing, error_rate: config.error_rate };
            // An origin that lists a missing column serves no rows.
            let shapes: Vec<_> =
                configs.iter().filter_map(|config| Shape::new(&table, config).ok()).collect();
            let served: Option<Vec<_>> = shapes.iter().map(|shape| shape.columns.clone()).collect();
            let table = WatchedTable::new(Arc::new(table), served.map(|columns| columns.concat()));
            Self { table, settings, shape_ids: shapes.iter().map(|shape| shape.id).collect() }
        }))
    }
}

/// Polls a table in the background until it can be served, so that the session never waits for its lock.
pub(super) struct TableProbe(AbortOnDropHandle<()>);

impl TableProbe {
    pub fn start(context: &SessionContext, config: &ResourceConfig) -> Self {
        let (source, config) = (context.replicator.source.clone(), config.clone());
        Self(AbortOnDropHandle::new(tokio::spawn(async move {
            while !matches!(source.inspect_table(Workload::Admin, &config).await, Ok(Ok(_))) {
                sleep(PROBE_INTERVAL).await;
            }
        })))
    }

    pub fn has_succeeded(&self) -> bool {
        self.0.is_finished()
    }
}
