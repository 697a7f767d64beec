//! A write through the origin: the statement, then the wait until every reader will see it.

use std::sync::Arc;
use std::time::Duration;

use nullgate_shared::problem::Problem;
use tokio::time::timeout;

use super::fetch::build_source_down_problem;
use super::resource::Resource;
use crate::mysql::Source;
use crate::mysql::sql::write::{Write, Written};
use crate::mysql::sql::write_fault::WriteFault;
use crate::replica::ReadBarrier;
use crate::telemetry::logging::warn_throttled;

/// How long a committed write waits for the leader to apply it.
const CONFIRMATION_TIMEOUT: Duration = Duration::from_secs(2);

pub enum WriteError {
    Fault(WriteFault),
    /// The write was not sent.
    NotSent(Problem),
    /// MySQL failed, before or after the commit.
    OutcomeUnknown,
}

pub struct Writer {
    source: Arc<dyn Source>,
    barrier: Arc<ReadBarrier>,
}

impl Writer {
    pub fn new(source: Arc<dyn Source>, barrier: Arc<ReadBarrier>) -> Self {
        Self { source, barrier }
    }

    /// Executes `write`. Returns its result, and whether every origin and edge already serves it.
    pub async fn write(&self, resource: &Resource, write: Write) -> Result<(Written, bool), WriteError> {
        if self.barrier.is_source_down() {
            return Err(WriteError::NotSent(build_source_down_problem()));
        }
        let written = match self.source.write_row(&resource.projection, resource.get_rule(), write).await {
            Ok(outcome) => outcome.map_err(WriteError::Fault)?,
            Err(error) => {
                warn_throttled!(resource = resource.get_name(), "a write failed: {error:#}");
                return Err(WriteError::OutcomeUnknown);
            }
        };
        let is_confirmed = timeout(CONFIRMATION_TIMEOUT, self.barrier.wait_for_commit()).await.is_ok();
        Ok((written, is_confirmed))
    }
}
