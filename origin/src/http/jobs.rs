//! The internal routes by which `verify`, `rebuild` and `publish` reach an in-memory store.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use axum::response::Response;
use http::StatusCode;
use nullgate_shared::problem::{Problem, ProblemKind};
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::respond::{self, BINARY, ProblemResponse};
use crate::app::{Jobs, Registry};
use crate::model::job::Job;
use crate::telemetry::logging::describe_error;

/// Followed by a resource's name. `GET` returns the progress, and `POST` requests the job in its body.
pub const JOBS_PATH: &str = "/_nullgate/jobs/";
/// Followed by a resource's name.
pub const EXPORT_PATH: &str = "/_nullgate/snapshots/";
/// How long a request waits for the replicator to reach MySQL's position.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

pub struct JobRoutes {
    pub registry: Arc<Registry>,
    pub jobs: Jobs,
    /// Serializes exports, since each holds a copy of a filter.
    pub export_lock: Mutex<()>,
}

fn to_problem(error: anyhow::Error) -> Problem {
    Problem::unavailable(describe_error(&error))
}

impl JobRoutes {
    pub async fn get_progress(&self, name: &str) -> Result<Response, ProblemResponse> {
        self.registry.get(name).ok_or(Problem::NO_ROUTE)?;
        respond::build_json_response(&self.jobs.read_progress(name).await.map_err(to_problem)?)
    }

    /// The read token may only publish, which reads no table.
    pub async fn request_job(
        &self,
        name: &str,
        job: Job,
        may_write: bool,
    ) -> Result<Response, ProblemResponse> {
        self.registry.get(name).ok_or(Problem::NO_ROUTE)?;
        if !may_write && job != Job::Publish {
            return Err(Problem::new(
                ProblemKind::ReadOnlyToken,
                format!("`{job}` needs the internal token"),
            )
            .into());
        }
        let outcome = timeout(REQUEST_TIMEOUT, self.jobs.request_job(job, name)).await;
        respond::build_json_response(
            &outcome.context("the replicator is behind MySQL").flatten().map_err(to_problem)?,
        )
    }

    pub async fn export_snapshot(&self, name: &str) -> Result<Response, ProblemResponse> {
        let resource = self.registry.get(name).ok_or(Problem::NO_ROUTE)?.get_resource()?;
        let _guard = self.export_lock.lock().await;
        let snapshot = self.jobs.export_snapshot(name, resource.get_table()).await.map_err(to_problem)?;
        Ok(respond::build_uncached_response(StatusCode::OK, BINARY, snapshot))
    }
}
