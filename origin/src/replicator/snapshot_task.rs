//! Writing a snapshot in the background, while replication continues.

use anyhow::anyhow;
use futures_util::FutureExt;
use nullgate_shared::folding::KeyFolding;
use tokio_util::task::AbortOnDropHandle;

use super::context::SessionContext;
use crate::model::generation::Generation;
use crate::store::Upload;
use crate::store::filters::{FilterReader, MainForms, upload_filters};

#[derive(Debug, thiserror::Error)]
pub(super) enum SnapshotError {
    /// The stored filter is corrupt, so only a rebuild helps.
    #[error("can't read the filter: {0:#}")]
    Unreadable(anyhow::Error),
    /// The upload failed. The old snapshot and a longer journal remain valid.
    #[error("the upload failed: {0:#}")]
    NotStored(anyhow::Error),
}

pub(super) struct SnapshotTask {
    /// The part of the generation's `journal_bytes` that the snapshot includes.
    pub journal_bytes: u64,
    /// Whether it started after a request to publish.
    pub is_requested: bool,
    task: AbortOnDropHandle<Result<Upload, SnapshotError>>,
}

impl SnapshotTask {
    /// `generation` must be as committed, with no entry still in an unwritten commit.
    pub fn start(
        context: &SessionContext,
        resource: &str,
        generation: &Generation,
        folding: KeyFolding,
        is_requested: bool,
    ) -> Self {
        let journal_bytes = generation.journal_bytes;
        let (connection, resource, generation) =
            (context.transfers.clone(), resource.to_owned(), generation.clone());
        let task = tokio::spawn(async move {
            let filters =
                FilterReader::new(&*connection, &resource).read_filters(&generation, &folding).await;
            let filters = filters.map_err(SnapshotError::Unreadable)?;
            let forms = MainForms { snapshot: generation.stores_main_snapshot(), native: false };
            upload_filters(&connection, &filters, forms).await.map_err(SnapshotError::NotStored)
        });
        Self { journal_bytes, is_requested, task: AbortOnDropHandle::new(task) }
    }

    /// `None` while the task is running.
    pub fn poll_outcome(&mut self) -> Option<Result<Upload, SnapshotError>> {
        let outcome = (&mut self.task).now_or_never()?;
        Some(outcome.unwrap_or_else(|panic| Err(SnapshotError::Unreadable(anyhow!(panic)))))
    }
}
