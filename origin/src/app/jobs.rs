//! Requesting jobs from the leader, and reading their progress and results.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use crate::base::task::run_blocking;
use crate::model::job::Job;
use crate::model::state::ResourceState;
use crate::mysql::schema::table::Table;
use crate::mysql::{Source, Workload};
use crate::replica::TRANSFER_TIMEOUT;
use crate::store::StoreClient;
use crate::store::filters::FilterReader;

pub const JOB_POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct JobProgress {
    pub pending: Vec<Job>,
    /// The default while the store has no state. `None` if the leader doesn't replicate the resource.
    pub state: Option<ResourceState>,
}

pub struct Jobs {
    pub source: Arc<dyn Source>,
    pub client: Arc<StoreClient>,
}

impl Jobs {
    pub async fn read_progress(&self, resource: &str) -> Result<JobProgress> {
        let connection = self.client.get_connection()?;
        // In this order, the state includes the result of every job that is no longer pending.
        let jobs = connection.list_jobs().await?;
        let state = match connection.read_state().await? {
            Some(state) => state.resources.get(resource).filter(|state| state.key_id.is_some()).cloned(),
            None => Some(ResourceState::default()),
        };
        let pending = jobs.into_iter().filter(|(_, name)| name == resource).map(|(job, _)| job).collect();
        Ok(JobProgress { pending, state })
    }

    /// Waits until a leader has applied all that MySQL has committed, and then requests `job` if that leader
    /// replicates `resource`. Returns the progress just before the request.
    pub async fn request_job(&self, job: Job, resource: &str) -> Result<JobProgress> {
        let position = self.source.read_position(Workload::Admin).await?;
        loop {
            // The leader replaces a state that is unreadable.
            let state = self.client.get_connection()?.read_state().await.unwrap_or_default();
            if state.is_some_and(|state| position.is_reached_by(&state.checkpoint)) {
                break;
            }
            sleep(JOB_POLL_INTERVAL).await;
        }
        let progress = self.read_progress(resource).await?;
        if progress.state.is_some() {
            self.client.get_connection()?.request_job(job, resource).await?;
        }
        Ok(progress)
    }

    /// The main filter of `resource`, whose table is `table`, as a snapshot at the journal's head.
    pub async fn export_snapshot(&self, resource: &str, table: &Table) -> Result<Vec<u8>> {
        let connection = self.client.get_connection()?.open_dedicated_connection(TRANSFER_TIMEOUT).await?;
        let snapshot = FilterReader::new(&*connection, resource)
            .read_current_filter(table.key_id, &table.key.folding)
            .await;
        let snapshot = snapshot.with_context(|| format!("can't read the filter of `{resource}`"))?;
        Ok(run_blocking(|| snapshot.encode()))
    }
}
