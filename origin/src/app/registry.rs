//! The configured resources by name, each under its table's current schema.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use arc_swap::ArcSwap;
use nullgate_shared::problem::Problem;

use crate::config::ResourceConfig;
use crate::lookup::{LookupContext, Resource, ResourceDefinition};
use crate::model::resource_spec::ResourceSpec;
use crate::mysql::Source;
use crate::mysql::schema::table::{Table, Unservable};
use crate::replica::{Catalog, ResourceReplica};
use crate::store::StoreClient;
use crate::telemetry::logging::warn_throttled;
use crate::telemetry::metrics::{Metrics, ResourceMetrics};

/// A configured resource, and what its table's schema made of it.
pub struct InspectedResource {
    pub name: String,
    pub config: ResourceConfig,
    pub definition: Result<ResourceDefinition, Unservable>,
}

pub struct Registry {
    registrations: BTreeMap<String, Registration>,
    pub(super) context: Arc<LookupContext>,
}

pub struct Registration {
    pub config: ResourceConfig,
    pub metrics: Arc<ResourceMetrics>,
    current: ArcSwap<Result<Arc<Resource>, Unservable>>,
}

impl Registration {
    /// The resource under its current schema, or a 503 if its table can't be served.
    pub fn get_resource(&self) -> Result<Arc<Resource>, Problem> {
        let current = self.current.load();
        current
            .as_ref()
            .as_ref()
            .cloned()
            .map_err(|_| Problem::unavailable("the resource's table has changed and can't be served"))
    }

    pub fn get_unservable_reason(&self) -> Option<String> {
        self.current.load().as_ref().as_ref().err().map(Unservable::to_string)
    }
}

impl Registry {
    /// Each resource keeps the filter replica that it has in `previous`.
    pub fn new(
        resources: Vec<InspectedResource>,
        context: Arc<LookupContext>,
        metrics: &Metrics,
        previous: Option<&Self>,
    ) -> Self {
        let register = |InspectedResource { name, config, definition }| {
            let metrics = Arc::new(metrics.get_resource_metrics(&name));
            let previous = previous.and_then(|previous| previous.get(&name)?.get_resource().ok());
            let resource = definition.map(|definition| {
                Arc::new(Resource::new(&name, definition, &context, &metrics, previous.as_deref()))
            });
            (name, Registration { config, metrics, current: ArcSwap::from_pointee(resource) })
        };
        Self { registrations: resources.into_iter().map(register).collect(), context }
    }

    pub(super) fn list_specs(&self) -> Vec<ResourceSpec> {
        self.iter().map(|(name, registration)| ResourceSpec::new(name, &registration.config)).collect()
    }

    /// Stores this origin's resource specs, so that the leader replicates them.
    pub(super) async fn announce_resources(&self, client: &StoreClient) -> Result<()> {
        client.get_connection()?.announce_resources(&self.list_specs()).await
    }

    pub fn get(&self, name: &str) -> Option<&Registration> {
        self.registrations.get(name)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&String, &Registration)> {
        self.registrations.iter()
    }

    /// The resources that can be served now.
    pub fn list_servable_resources(&self) -> impl Iterator<Item = Arc<Resource>> {
        self.registrations.values().filter_map(|registration| registration.get_resource().ok())
    }

    /// Reloads the schemas that are marked stale, and those of unservable tables, which may have been fixed.
    pub async fn refresh_schemas(&self, source: &dyn Source) -> Result<()> {
        let mut outcome = Ok(());
        for (name, registration) in &self.registrations {
            let current = registration.get_resource().ok();
            let is_stale = match &current {
                Some(current) => current.replica.take_schema_stale(),
                None => true,
            };
            if !is_stale {
                continue;
            }
            let is_unchanged = |table: &Table| {
                current.as_ref().is_some_and(|current| current.get_table().layout_id == table.layout_id)
            };
            match ResourceDefinition::read_from_source(source, &registration.config).await {
                Ok(Ok(definition)) if is_unchanged(&definition.projection.table) => {}
                Ok(Ok(definition)) => {
                    tracing::info!(resource = name, "serving the table's new schema");
                    let resource = Resource::new(
                        name,
                        definition,
                        &self.context,
                        &registration.metrics,
                        current.as_deref(),
                    );
                    registration.current.store(Arc::new(Ok(Arc::new(resource))));
                }
                Ok(Err(unservable)) => {
                    warn_throttled!(resource = name, "{unservable}");
                    registration.current.store(Arc::new(Err(unservable)));
                }
                // One table that is locked must not keep the others from being read.
                Err(error) => outcome = Err(error),
            }
        }
        outcome
    }
}

impl Catalog for Registry {
    fn list_replicas(&self) -> Vec<Arc<ResourceReplica>> {
        self.list_servable_resources().map(|resource| resource.replica.clone()).collect()
    }

    fn is_served_at_edge(&self, resource: &str) -> bool {
        self.get(resource).is_some_and(|registration| registration.config.is_served_at_edge())
    }
}
