//! The state as a hash, each journal as a stream, and each snapshot as one or more strings.

use std::ops::RangeInclusive;
use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
use bytes::Bytes;
use redis::cmd;

use super::commit::CommitScript;
use super::connection_set::ConnectionSet;
use super::out_of_memory::reserve_memory;
use super::redisbloom;
use super::staging::{CHUNK_BYTES, StagedGeneration, StagingKey, upload_parts};
use super::state::{UnreadableState, encode_state};
use crate::model::generation::{Generation, Slot};
use crate::model::state::State;
use crate::store::commit::{Conflict, UploadedParts};
use crate::store::contract::{CommitRequest, FilterStore, Journal, UploadContent};

/// Redis's allocator rounds a string up by as much as a quarter, but one of this size hardly at all.
const COMPACT_PART_BYTES: usize = CHUNK_BYTES - 64;

#[async_trait]
impl FilterStore for ConnectionSet {
    async fn read_state(&self) -> Result<Option<Arc<State>>> {
        let key = self.names().state();
        let has_document = self.state_reader.lock().has_document();
        if has_document {
            let recent: Option<Vec<u8>> = self.run_command(cmd("HGET").arg(&key).arg("recent")).await?;
            if let Some(state) = recent.and_then(|recent| self.state_reader.lock().decode_recent(&recent)) {
                return Ok(Some(Arc::new(state)));
            }
        }
        let (document, recent): (Option<Vec<u8>>, Option<Vec<u8>>) =
            self.run_command(cmd("HMGET").arg(&key).arg("document").arg("recent")).await?;
        let Some(document) = document else { return Ok(None) };
        Ok(Some(Arc::new(self.state_reader.lock().decode_state(&document, &recent.unwrap_or_default())?)))
    }

    async fn recover_state(&self) -> Result<Option<Arc<State>>> {
        match self.read_state().await {
            Err(error) if error.is::<UnreadableState>() => {
                self.run_command::<()>(cmd("DEL").arg(self.names().state())).await?;
                Ok(None)
            }
            outcome => outcome,
        }
    }

    async fn commit(&self, request: CommitRequest<'_>) -> Result<Result<(), Conflict>> {
        let CommitRequest { leader, expected_revision, commit, state, progress } = request;
        let last_write =
            self.last_write.lock().take().filter(|last| Some(last.revision) == expected_revision);
        let encoded = encode_state(state, last_write)?;
        let mut script = CommitScript::new(self.names());
        // The operations outlive the script, since dropping an upload deletes its keys.
        for operation in &commit.operations {
            script.add_operation(operation)?;
        }
        script.set_epochs(encoded.epochs, progress);
        let outcome = script.execute(self, leader, expected_revision, &encoded.fields).await?;
        if outcome.is_ok() {
            *self.last_write.lock() = Some(encoded.write);
        }
        Ok(outcome)
    }

    async fn has_native_filters(&self) -> Result<bool> {
        redisbloom::is_module_loaded(self).await
    }

    async fn upload(self: Arc<Self>, content: UploadContent<'_>) -> Result<UploadedParts> {
        let [main, compact] = [content.main, content.compact].map(Option::unwrap_or_default);
        let native_bytes =
            content.native.map_or(0, |filter| filter.split_dump().iter().map(|part| part.len()).sum());
        let _upload_guard = self.upload_lock.lock().await;
        reserve_memory(&self, main.len() + compact.len() + native_bytes).await?;
        let main_parts = upload_parts(&self, &main, main.len()).await?;
        let compact_parts = upload_parts(&self, &compact, COMPACT_PART_BYTES).await?;
        let filter = match content.native {
            Some(filter) => Some(redisbloom::upload_filter(&self, filter).await?),
            None => None,
        };
        Ok(UploadedParts {
            main_part_count: main_parts.len(),
            compact_part_count: compact_parts.len(),
            handle: Arc::new(StagedGeneration {
                main_parts,
                compact_parts,
                filter,
                journal: StagingKey::new(&self),
            }),
        })
    }

    async fn has_generation(&self, resource: &str, generation: &Generation) -> Result<bool> {
        let keys = self.names().list_generation_keys(resource, generation);
        Ok(self.run_command::<usize>(cmd("EXISTS").arg(&keys)).await? == keys.len())
    }

    async fn read_snapshot(&self, resource: &str, slot: Slot) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        for index in 0.. {
            let key = self.names().snapshot(resource, slot, index);
            let length: usize = self.run_command(cmd("STRLEN").arg(&key)).await?;
            if length == 0 {
                break;
            }
            bytes.reserve_exact(length);
            for start in (0..length).step_by(CHUNK_BYTES) {
                let read = cmd("GETRANGE").arg(&key).arg(start).arg(start + CHUNK_BYTES - 1).take();
                bytes.extend(self.run_command::<Vec<u8>>(&read).await?);
            }
        }
        Ok(bytes)
    }

    async fn dump_native_filter(&self, resource: &str) -> Result<Vec<u8>> {
        redisbloom::dump_bloom_filter(self, &self.names().filter(resource)).await
    }

    async fn read_journal(
        &self,
        resource: &str,
        journal: Journal,
        sequences: RangeInclusive<u64>,
        limit: usize,
    ) -> Result<Vec<Bytes>> {
        let key = match journal {
            Journal::Current => self.names().journal(resource),
            Journal::Previous => self.names().previous_journal(resource),
        };
        let range = cmd("XRANGE").arg(key).arg(sequences.into_inner()).arg(("COUNT", limit)).take();
        let entries: Vec<(String, (String, Vec<u8>))> = self.run_command(&range).await?;
        Ok(entries.into_iter().map(|(_id, (_field, encoded))| encoded.into()).collect())
    }
}
