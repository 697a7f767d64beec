//! Origins for unit tests: the real replicator, read barrier and lookup, on the in-memory store and a fake source.
//! With tokio's clock paused, they need no server and take no real time.

use std::sync::Arc;
use std::time::Duration;

use nullgate_shared::filter::FilterKind;
use nullgate_shared::key::Key;
use nullgate_shared::layer::Layer;
use nullgate_shared::problem::Problem;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::followed_source::FollowedSource;
use super::registry::{InspectedResource, Registry};
use crate::config::{Config, ResourceConfig};
use crate::lookup::{Freshness, Lookup, LookupContext, Resource, ResourceDefinition, RowLimits};
use crate::model::cache::LookupKind;
use crate::model::state::ResourceState;
use crate::mysql::fake::FakeSource;
use crate::store::Store;
use crate::telemetry::metrics::Metrics;

pub const RESOURCE: &str = "users";
/// The table starts with the ids from 1 to this, each with the name `initial`.
pub const ROW_COUNT: u64 = 100;
pub const ABSENT_ID: u64 = 500;
const TIMEOUT: Duration = Duration::from_secs(60);

/// A source and a store, which several origins can share.
pub struct Deployment {
    pub source: FakeSource,
    pub store: Arc<Store>,
    pub config: ResourceConfig,
}

/// Dropping it is like a crash: it releases no lock.
pub struct TestOrigin {
    pub followed: FollowedSource,
    pub resource: Arc<Resource>,
    _tasks: JoinSet<()>,
}

/// Polls `condition` on the paused clock, and panics after [`TIMEOUT`].
pub async fn wait_until(mut condition: impl AsyncFnMut() -> bool) {
    let poll = async {
        while !condition().await {
            sleep(Duration::from_millis(10)).await;
        }
    };
    timeout(TIMEOUT, poll).await.expect("the condition was never met");
}

/// The result of [`TestOrigin::read_row`] for a row with `name`.
pub fn expect_row(name: &str, layer: Layer) -> Result<(Option<String>, Layer), Problem> {
    Ok((Some(name.to_owned()), layer))
}

impl Deployment {
    pub fn new(filter: FilterKind) -> Self {
        let source = FakeSource::default();
        source.modify(|server| server.rows.extend((1..=ROW_COUNT).map(|id| (id, "initial".to_owned()))));
        let config =
            ResourceConfig { filter, ..ResourceConfig::new(RESOURCE, "id", vec!["name".to_owned()]) };
        Self { source, store: Store::new(&Config::default(), "app").unwrap(), config }
    }

    /// Returns before the origin has a filter.
    pub async fn start_origin(&self) -> TestOrigin {
        let source = Arc::new(self.source.clone());
        let definition = ResourceDefinition::read_from_source(&*source, &self.config).await.unwrap();
        let resource =
            InspectedResource { name: RESOURCE.to_owned(), config: self.config.clone(), definition };
        let limits = RowLimits::from_config(&Config::default());
        let context = Arc::new(LookupContext::connect(source.clone(), &self.store, limits, None).await);
        let registry = Arc::new(Registry::new(vec![resource], context, &Metrics::new(), None));
        let followed = FollowedSource::connect(source, &self.store, registry.list_specs()).await;
        let resource = registry.get(RESOURCE).unwrap().get_resource().unwrap();
        let mut tasks = JoinSet::new();
        tasks.spawn(followed.replicator.clone().run(CancellationToken::new()));
        tasks.spawn(followed.clone().run_barrier(registry));
        TestOrigin { followed, resource, _tasks: tasks }
    }

    pub async fn start_protected_origin(&self) -> TestOrigin {
        let origin = self.start_origin().await;
        origin.wait_until_protected().await;
        origin
    }

    pub fn commit_row(&self, id: u64, name: Option<&str>) {
        self.source.modify(|server| server.commit_row(id, name));
    }

    pub async fn read_state(&self) -> ResourceState {
        let state = self.store.connect(TIMEOUT).await.unwrap().read_state().await.unwrap();
        state.map_or_default(|state| state.resources[RESOURCE].clone())
    }
}

impl TestOrigin {
    /// The lookup of a public request that arrives now.
    pub fn build_lookup(&self) -> Lookup<'_> {
        let (barrier, resource) = (&*self.followed.barrier, &*self.resource);
        Lookup {
            barrier,
            resource,
            arrival: barrier.get_arrival(),
            freshness: Freshness::Default,
            is_urgent: false,
        }
    }

    /// The name in the row `id`, and the layer that answered.
    pub async fn read_row(&self, id: u64) -> Result<(Option<String>, Layer), Problem> {
        self.read_with(id, LookupKind::Row, Freshness::Default).await
    }

    pub async fn read_with(
        &self,
        id: u64,
        kind: LookupKind,
        freshness: Freshness,
    ) -> Result<(Option<String>, Layer), Problem> {
        let answers =
            Lookup { freshness, ..self.build_lookup() }.look_up_keys(kind, &[Key::integer(id)]).await?;
        let get_name = |row: &[u8]| {
            let row: serde_json::Value = serde_json::from_slice(row).unwrap_or_default();
            row["name"].as_str().unwrap_or_default().to_owned()
        };
        Ok((answers[0].row.as_deref().map(get_name), answers[0].layer))
    }

    /// Waits until the filter answers for an id that no test inserts.
    pub async fn wait_until_protected(&self) {
        wait_until(async || self.read_row(u64::MAX).await == Ok((None, Layer::Filter))).await;
    }
}
