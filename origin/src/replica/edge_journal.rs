//! One resource's recent changes, read from the store once for all isolates that sync with this origin.
//!
//! After a rebuild for growth, deletes or age, the previous filter is still correct. So an isolate may apply the rest
//! of the previous journal and then the new one to it, and answer from it while the new snapshot loads.

use anyhow::Result;
use nullgate_shared::journal::{Entry, Position};
use nullgate_shared::protocol::{MAX_REPLY_CHANGES, ReplicaUpdate};
use nullgate_shared::replica::JournalGap;

use super::digest_log::DigestLog;
use crate::model::generation::{EdgeSnapshot, Generation};
use crate::model::job::Job;
use crate::store::filters::FilterReader;
use crate::store::{Journal, StoreClient};

/// The approximate size of one change in a sync reply.
const CHANGE_BYTES: u64 = 8;

#[derive(Default)]
pub(super) struct EdgeJournal {
    /// The current generation's log, and the position of its latest snapshot. The log starts at the snapshot before
    /// that one, if it has existed for that long.
    current: Option<(DigestLog, Position)>,
    /// The previous generation's log up to its last entry, if the current generation [follows](Generation::follows)
    /// it.
    previous: Option<DigestLog>,
}

impl EdgeJournal {
    /// Reads the journal up to `head`, which is of `generation`.
    pub async fn extend_to(
        &mut self,
        client: &StoreClient,
        resource: &str,
        (generation, edge_snapshot): (&Generation, EdgeSnapshot),
        head: Position,
    ) -> Result<()> {
        let snapshot = edge_snapshot.info.position;
        if let Some((mut log, _)) =
            self.current.take_if(|(log, _)| log.get_end().generation != head.generation)
        {
            if let Some(end) = generation.follows {
                // If this fails, isolates load the new snapshot instead.
                read_journal_into(&mut log, client, resource, end).await.ok();
            }
            self.previous = Some(log);
        }
        if let Some((log, last_snapshot)) = &mut self.current {
            if last_snapshot.sequence < snapshot.sequence {
                log.trim_before(*last_snapshot);
                *last_snapshot = snapshot;
                self.previous = None;
            }
            match read_journal_into(log, client, resource, head).await {
                Err(error) if error.is::<JournalGap>() => {}
                other => return other,
            }
        }
        let mut log = DigestLog::new(snapshot, edge_snapshot.digest, generation.kind.supports_deletion());
        if head.sequence >= snapshot.sequence
            && let Err(error) = read_journal_into(&mut log, client, resource, head).await
        {
            if error.is::<JournalGap>() {
                // The journal doesn't reach back to the current snapshot, so only a new one helps.
                client.get_connection()?.request_job(Job::Publish, resource).await?;
            }
            return Err(error);
        }
        self.current = Some((log, snapshot));
        Ok(())
    }

    /// The update that advances an isolate's replica from `from` towards `head`, within `change_budget`. `None` if
    /// the isolate should load a snapshot instead.
    pub fn build_update(
        &self,
        (generation, edge_snapshot): (&Generation, EdgeSnapshot),
        from: Position,
        head: Position,
        change_budget: &mut usize,
    ) -> Option<ReplicaUpdate> {
        let (log, _) = self.current.as_ref()?;
        if from.generation == head.generation {
            let changes_before_snapshot = log.count_changes(from, edge_snapshot.info.position).unwrap_or(0);
            if changes_before_snapshot
                > MAX_REPLY_CHANGES.max((edge_snapshot.info.bytes / CHANGE_BYTES) as usize)
            {
                return None;
            }
            let delta = log.build_delta(from, head, change_budget)?;
            return Some(ReplicaUpdate::Apply { reaches_head: delta.end == head, delta, renewal: None });
        }

        let previous = self.previous.as_ref().filter(|previous| previous.kind == log.kind)?;
        let (end, start) = (generation.follows?, Position::start(head.generation));
        let mut delta = previous.build_delta(from, end, change_budget)?;
        if delta.end != end {
            return Some(ReplicaUpdate::Apply { delta, reaches_head: false, renewal: None });
        }
        // The new journal starts before the old one ends. Additions are idempotent.
        let rest = log.build_delta(start, head, change_budget)?;
        delta.end = rest.end;
        delta.changes.extend(rest.changes);
        Some(ReplicaUpdate::Apply {
            reaches_head: delta.end == head,
            delta,
            renewal: Some(edge_snapshot.info),
        })
    }
}

/// Extends `log` up to `to`. The leader may retire the log's generation at any time, so both journals are tried.
async fn read_journal_into(
    log: &mut DigestLog,
    client: &StoreClient,
    resource: &str,
    to: Position,
) -> Result<()> {
    if log.count_changes(to, log.get_end()).is_some() {
        return Ok(());
    }
    let connection = client.get_connection()?;
    let reader = FilterReader::new(&*connection, resource);
    let mut replay_from = async |journal| {
        let from = log.get_end();
        let push_entry = |entry: &Entry| {
            log.push(entry);
            Ok(())
        };
        reader.replay_journal(journal, from, to, push_entry).await
    };
    match replay_from(Journal::Current).await {
        Err(error) if error.is::<JournalGap>() => replay_from(Journal::Previous).await,
        other => other,
    }
}
