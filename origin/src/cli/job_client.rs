//! How a command reaches the leader: through Redis, or through the origin that has the in-memory store.

use std::sync::Arc;

use anyhow::{Context, Result};
use bytes::Bytes;
use tokio_util::sync::CancellationToken;

use super::running::RunningOrigin;
use crate::app::{Backends, InspectedResource, JobProgress, Jobs, Preflight};
use crate::config::Config;
use crate::http::{EXPORT_PATH, JOBS_PATH};
use crate::model::job::Job;
use crate::model::resource_spec::ResourceSpec;
use crate::replicator::Replicator;
use crate::store::{LOCK_TTL, StoreClient};
use crate::telemetry::metrics::PositionReads;

pub enum JobClient {
    /// This process uses the store itself, and becomes the leader if no origin is.
    Direct {
        jobs: Jobs,
        replicator: Arc<Replicator>,
        resources: Vec<InspectedResource>,
    },
    ThroughOrigin(RunningOrigin),
}

/// Where a job's result goes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Destination {
    Store,
    File,
}

impl JobClient {
    /// Without Redis and without a running origin, only a file has a use: the command then builds its own filter.
    pub async fn connect(config: &Config, destination: Destination) -> Result<Self> {
        let needs_origin = destination == Destination::Store;
        if config.redis_url.is_none() && (needs_origin || RunningOrigin::is_listening(config).await) {
            return RunningOrigin::new(config).map(Self::ThroughOrigin);
        }
        let backends = Backends::new(config, PositionReads::default())?;
        let resources = Preflight::run(config, &backends).await.into_resources()?;
        let Backends { mysql, store } = backends;
        let specs =
            config.resources.iter().map(|(name, resource)| ResourceSpec::new(name, resource)).collect();
        let replicator = Replicator::new(mysql.clone(), &store, specs).await;
        let client = Arc::new(StoreClient::connect(&store, LOCK_TTL).await);
        client.get_connection()?;
        Ok(Self::Direct { jobs: Jobs { source: mysql, client }, replicator, resources })
    }

    /// Runs `work`, and meanwhile this process's replicator if it has one.
    pub async fn run_with_replicator<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let Self::Direct { replicator, .. } = self else { return work.await };
        let stop = CancellationToken::new();
        let task = tokio::spawn(replicator.clone().run(stop.clone()));
        let outcome = work.await;
        stop.cancel();
        task.await?;
        outcome
    }

    pub async fn read_progress(&self, resource: &str) -> Result<JobProgress> {
        match self {
            Self::Direct { jobs, .. } => jobs.read_progress(resource).await,
            Self::ThroughOrigin(origin) => origin.get(&[JOBS_PATH, resource].concat()).await,
        }
    }

    /// See [`Jobs::request_job`].
    pub async fn request_job(&self, job: Job, resource: &str) -> Result<JobProgress> {
        match self {
            Self::Direct { jobs, .. } => jobs.request_job(job, resource).await,
            Self::ThroughOrigin(origin) => origin.post(&[JOBS_PATH, resource].concat(), &job).await,
        }
    }

    pub async fn export_snapshot(&self, resource: &str) -> Result<Bytes> {
        match self {
            Self::Direct { jobs, resources, .. } => {
                let inspected = resources.iter().find(|inspected| inspected.name == resource);
                let definition = inspected.and_then(|inspected| inspected.definition.as_ref().ok());
                let definition =
                    definition.with_context(|| format!("the table of `{resource}` can't be served"))?;
                jobs.export_snapshot(resource, &definition.projection.table).await.map(Bytes::from)
            }
            Self::ThroughOrigin(origin) => origin.download(&[EXPORT_PATH, resource].concat()).await,
        }
    }
}
