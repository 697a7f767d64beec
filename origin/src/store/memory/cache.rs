//! The row cache in memory. A key has one entry, whatever the shape.

use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use bytes::Bytes;
use nullgate_shared::journal::Id;
use nullgate_shared::key::Key;

use super::data::MemoryStore;
use super::entries::{Entry, EntryKey, hash_resource};
use crate::base::task::run_blocking;
use crate::base::{clock, id};
use crate::model::cache::{CacheCursor, CacheSpec, Cached, Fill, LEASE_TTL, LookupKind, Tag, VerifiedEpoch};
use crate::model::state::ResourceState;
use crate::store::contract::RowCache;

fn build_entry_key(spec: &CacheSpec, key: &Key) -> EntryKey {
    EntryKey::new(&spec.resource, spec.folding.canonicalize(key).into_owned())
}

impl MemoryStore {
    fn get_entry(&self, spec: &CacheSpec, tag: Tag, key: &Key, now: Duration) -> Cached {
        let is_valid = |entry: &Entry| entry.tag == spec.get_entry_tag(tag, key) && now < entry.expires_at;
        let entry = self.0.entries.map.get(&build_entry_key(spec, key)).filter(is_valid);
        match (entry.map(|entry| entry.content), spec.kind) {
            (Some(Cached::Row(_)), LookupKind::Existence) => Cached::Row(Bytes::new()),
            (Some(Cached::Row(row)), LookupKind::Row) if row.is_empty() => Cached::Miss,
            (content, _) => content.unwrap_or(Cached::Miss),
        }
    }

    fn insert_entry(&self, spec: &CacheSpec, tag: Tag, key: &Key, content: Cached, expires_at: Duration) {
        let entry = Entry { tag: spec.get_entry_tag(tag, key), shape_id: spec.shape_id, content, expires_at };
        self.0.entries.map.insert(build_entry_key(spec, key), entry);
    }

    fn delete_entries(&self, resource: &str, keys: &[Key], is_deleted: impl Fn(&Entry) -> bool) {
        for key in keys {
            let _guard = self.0.entries.write_lock.lock();
            self.0.entries.map.remove_if(&EntryKey::new(resource, key.clone()), &is_deleted);
        }
    }
}

#[async_trait]
impl RowCache for MemoryStore {
    async fn read_entries(
        &self,
        spec: &CacheSpec,
        keys: &[&Key],
        verified: VerifiedEpoch,
        min_progress: u64,
    ) -> Result<Option<(Tag, Vec<Cached>)>> {
        let is_current = |resource: &ResourceState| {
            resource.epoch == Some(verified.epoch)
                && resource.layout_id == Some(spec.layout_id)
                && resource.shapes.contains_key(&spec.shape_id)
        };
        let is_usable = self.0.committed.load().as_deref().is_some_and(|(state, progress)| {
            *progress >= min_progress
                && state.store_id == self.0.id
                && state.resources.get(&spec.resource).is_some_and(is_current)
        });
        if !is_usable {
            return Ok(None);
        }
        // The epoch is random and the others are hashes, so XOR combines them without collisions in practice.
        let id = Id(verified.epoch.0 ^ spec.layout_id.0 ^ spec.shape_id.0);
        let tag = Tag { id, store_id: self.0.id, server_id: verified.server_id, is_separate: false };
        let now = clock::get_monotonic_time();
        Ok(Some((tag, keys.iter().map(|key| self.get_entry(spec, tag, key, now)).collect())))
    }

    async fn read_entry_ttl(&self, spec: &CacheSpec, _: Tag, key: &Key) -> Result<Duration> {
        let entry = self.0.entries.map.peek(&build_entry_key(spec, key));
        Ok(entry.map_or_default(|entry| entry.expires_at.saturating_sub(clock::get_monotonic_time())))
    }

    async fn lease_entries(&self, spec: &CacheSpec, tag: Tag, keys: &[Key]) -> Result<Vec<Cached>> {
        let (lease, now) =
            (Cached::Lease(id::generate_random().to_string().into()), clock::get_monotonic_time());
        let mut entries = Vec::with_capacity(keys.len());
        for key in keys {
            let _guard = self.0.entries.write_lock.lock();
            let mut entry = self.get_entry(spec, tag, key, now);
            if entry == Cached::Miss {
                self.insert_entry(spec, tag, key, lease.clone(), now + LEASE_TTL);
                entry = lease.clone();
            }
            entries.push(entry);
        }
        Ok(entries)
    }

    async fn fill_entries(&self, spec: &CacheSpec, tag: Tag, fills: &[Fill<'_>]) -> Result<()> {
        let now = clock::get_monotonic_time();
        for fill in fills {
            // A copy, since the loaded row counts against `max_bytes_in_flight` for as long as it is referenced.
            let content =
                fill.row.as_deref().map_or(Cached::Sentinel, |row| Cached::Row(Bytes::copy_from_slice(row)));
            let _guard = self.0.entries.write_lock.lock();
            if matches!(self.get_entry(spec, tag, fill.key, now), Cached::Lease(lease) if lease == fill.lease)
            {
                self.insert_entry(spec, tag, fill.key, content, now + spec.choose_ttl(fill));
            }
        }
        Ok(())
    }

    async fn invalidate_entries(&self, resource: &str, _: &ResourceState, keys: &[Key]) -> Result<()> {
        self.delete_entries(resource, keys, |_| true);
        Ok(())
    }

    async fn invalidate_unlisted_shapes(
        &self,
        resource: &str,
        state: &ResourceState,
        keys: &[Key],
    ) -> Result<()> {
        self.delete_entries(resource, keys, |entry| !state.shapes.contains_key(&entry.shape_id));
        Ok(())
    }

    /// The map has no stable order, so a listing starts by copying all keys of the resource.
    async fn list_entry_keys(
        &self,
        resource: &str,
        cursor: &mut CacheCursor,
        count: usize,
    ) -> Result<Vec<Key>> {
        if cursor.is_at_start() {
            let resource = hash_resource(resource);
            let entry_keys = self.0.entries.map.iter().map(|(entry_key, _)| entry_key);
            let keys =
                entry_keys.filter(|entry_key| entry_key.resource == resource).map(|entry_key| entry_key.key);
            cursor.buffered = run_blocking(|| keys.collect());
        }
        Ok(cursor.buffered.split_off(cursor.buffered.len().saturating_sub(count)))
    }
}
