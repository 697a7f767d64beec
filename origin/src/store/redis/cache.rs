//! The row cache in Redis.
//!
//! A value is a tag in hex, followed by a row, `@@EMPTY@@`, `@@EXISTS@@` or a lease. The tag is in the value and
//! not in the key, so one `DEL` invalidates a key for readers of every epoch.

use std::time::Duration;

use anyhow::{Result, ensure};
use async_trait::async_trait;
use bytes::Bytes;
use nullgate_shared::journal::Id;
use nullgate_shared::key::Key;
use redis::{Value, cmd};

use super::connection_set::ConnectionSet;
use super::epochs::{PROGRESS_FIELD, build_tag, compute_tag_id, format_epoch, format_field};
use crate::base::id;
use crate::model::cache::{CacheCursor, CacheSpec, Cached, Fill, LEASE_TTL, LookupKind, Tag, VerifiedEpoch};
use crate::model::state::ResourceState;
use crate::store::contract::RowCache;

/// A round trip takes no further row once it has this many bytes.
const FILL_BYTES: usize = 1 << 20;
/// Redis serves other clients between two round trips.
const INVALIDATIONS_PER_ROUND_TRIP: usize = 5_000;

const SENTINEL: &[u8] = b"@@EMPTY@@";
/// Replaces a row whose existence was checked, and which was not loaded.
const EXISTS: &[u8] = b"@@EXISTS@@";
const LEASE: &str = "@@LEASE@@";

fn encode_tag(tag_id: Id) -> [u8; 16] {
    let mut hex = [0; 16];
    hex::encode_to_slice(tag_id.0.to_be_bytes(), &mut hex).expect("8 bytes have 16 hex digits");
    hex
}

fn encode_value(tag_id: Id, content: &[u8]) -> Vec<u8> {
    [&encode_tag(tag_id), content].concat()
}

fn decode_value(tag_id: Id, value: Value, kind: LookupKind) -> Cached {
    let (Value::BulkString(value), prefix) = (value, encode_tag(tag_id)) else { return Cached::Miss };
    match value.strip_prefix(&prefix) {
        Some([b'{', ..] | EXISTS) if kind == LookupKind::Existence => Cached::Row(Bytes::new()),
        // A row is a JSON object, so none can be mistaken for a sentinel or a lease.
        Some([b'{', ..]) => Cached::Row(Bytes::from(value).slice(prefix.len()..)),
        Some(SENTINEL) => Cached::Sentinel,
        Some(content) if content.starts_with(LEASE.as_bytes()) => Cached::Lease(value.into()),
        _ => Cached::Miss,
    }
}

/// Decodes the replies of the `MGET`s for `keys`.
fn decode_replies<'a>(
    spec: &CacheSpec,
    tag: Tag,
    keys: impl ExactSizeIterator<Item = &'a Key>,
    replies: impl Iterator<Item = Value>,
) -> Result<Vec<Cached>> {
    let key_count = keys.len();
    let values = replies.flat_map(|reply| reply.into_sequence().unwrap_or_default());
    let entries: Vec<_> = keys
        .zip(values)
        .map(|(key, value)| decode_value(spec.get_entry_tag(tag, key), value, spec.kind))
        .collect();
    ensure!(entries.len() == key_count, "Redis returned {} values for {key_count} keys", entries.len());
    Ok(entries)
}

impl ConnectionSet {
    fn list_entry_names<'a>(
        &self,
        spec: &CacheSpec,
        is_separate: bool,
        keys: impl IntoIterator<Item = &'a Key>,
    ) -> Vec<String> {
        let shape_id = is_separate.then_some(spec.shape_id);
        keys.into_iter()
            .map(|key| self.names().row(&spec.resource, shape_id, &spec.folding.canonicalize(key)))
            .collect()
    }

    async fn send_fills(&self, spec: &CacheSpec, tag: Tag, fills: &[Fill<'_>]) -> Result<()> {
        let mut pipelines = self.start_pipelines();
        for chunk in self.chunk_keys(fills) {
            let names = self.list_entry_names(spec, tag.is_separate, chunk.iter().map(|fill| fill.key));
            let mut script = cmd("EVAL");
            script.arg(include_str!("lua/fill.lua")).arg(names.len()).arg(&names);
            for fill in chunk {
                let content = match (&fill.row, spec.kind) {
                    (None, _) => SENTINEL,
                    (Some(row), LookupKind::Row) => row,
                    (Some(_), LookupKind::Existence) => EXISTS,
                };
                let value = encode_value(spec.get_entry_tag(tag, fill.key), content);
                script.arg(&fill.lease[..]).arg(value).arg(spec.choose_ttl(fill).as_millis() as u64);
            }
            pipelines.push(&names[0], script);
        }
        pipelines.send().await.map(drop)
    }
}

#[async_trait]
impl RowCache for ConnectionSet {
    async fn read_entries(
        &self,
        spec: &CacheSpec,
        keys: &[&Key],
        verified: VerifiedEpoch,
        min_progress: u64,
    ) -> Result<Option<(Tag, Vec<Cached>)>> {
        let (epochs, field) =
            (self.names().epochs(), format_field(&spec.resource, spec.layout_id, spec.shape_id));
        let mut is_separate = self.separate_shapes.read().contains(&field);
        loop {
            let mut pipelines = self.start_pipelines();
            pipelines.push(&epochs, cmd("HMGET").arg(&epochs).arg(&field).arg(PROGRESS_FIELD).take());
            for chunk in self.chunk_keys(&self.list_entry_names(spec, is_separate, keys.iter().copied())) {
                pipelines.push(&chunk[0], cmd("MGET").arg(chunk).take());
            }
            let mut replies = pipelines.send().await?.into_iter();
            let (epoch, progress): (Option<String>, Option<u64>) =
                redis::from_redis_value(replies.next().unwrap_or_default())?;
            let tag = epoch.and_then(|epoch| build_tag(&epoch, spec.shape_id, self.store_id, verified));
            // A proxy can move a connection to a Redis with older data without closing it.
            let Some(tag) = tag.filter(|_| progress >= Some(min_progress)) else { return Ok(None) };
            if tag.is_separate == is_separate {
                return Ok(Some((tag, decode_replies(spec, tag, keys.iter().copied(), replies)?)));
            }
            is_separate = tag.is_separate;
            if is_separate {
                self.separate_shapes.write().insert(field.clone());
            } else {
                self.separate_shapes.write().remove(&field);
            }
        }
    }

    async fn read_entry_ttl(&self, spec: &CacheSpec, tag: Tag, key: &Key) -> Result<Duration> {
        let (name, mut pipelines) =
            (&self.list_entry_names(spec, tag.is_separate, [key])[0], self.start_pipelines());
        pipelines.push(name, cmd("PTTL").arg(name).take());
        let millis: i64 = redis::from_redis_value(pipelines.send().await?.pop().unwrap_or_default())?;
        Ok(Duration::from_millis(millis.max(0) as u64))
    }

    async fn lease_entries(&self, spec: &CacheSpec, tag: Tag, keys: &[Key]) -> Result<Vec<Cached>> {
        let lease = format!("{LEASE}{}", id::generate_random());
        let mut pipelines = self.start_pipelines();
        for chunk in self.chunk_keys(keys) {
            let names = self.list_entry_names(spec, tag.is_separate, chunk);
            let mut script = cmd("EVAL");
            script.arg(include_str!("lua/lease.lua")).arg(names.len()).arg(&names);
            for key in chunk {
                script.arg(&encode_tag(spec.get_entry_tag(tag, key))[..]);
            }
            script.arg(&lease).arg(LEASE_TTL.as_millis() as u64);
            script.arg(if spec.kind == LookupKind::Row { EXISTS } else { b"" });
            pipelines.push(&names[0], script);
            pipelines.push(&names[0], cmd("MGET").arg(&names).take());
        }
        decode_replies(spec, tag, keys.iter(), pipelines.send().await?.into_iter().skip(1).step_by(2))
    }

    async fn fill_entries(&self, spec: &CacheSpec, tag: Tag, mut fills: &[Fill<'_>]) -> Result<()> {
        while !fills.is_empty() {
            let (mut count, mut byte_count) = (0, 0);
            while count < fills.len() && byte_count < FILL_BYTES {
                byte_count += fills[count].row.as_ref().map_or(0, Bytes::len);
                count += 1;
            }
            self.send_fills(spec, tag, &fills[..count]).await?;
            fills = &fills[count..];
        }
        Ok(())
    }

    async fn invalidate_entries(&self, resource: &str, state: &ResourceState, keys: &[Key]) -> Result<()> {
        let mut shape_ids = vec![None];
        shape_ids.extend(
            state.shapes.iter().filter(|(_, separation)| separation.is_some()).map(|(id, _)| Some(*id)),
        );
        for shape_id in shape_ids {
            for keys in keys.chunks(INVALIDATIONS_PER_ROUND_TRIP) {
                let names: Vec<_> =
                    keys.iter().map(|key| self.names().row(resource, shape_id, key)).collect();
                self.delete_keys(&names).await?;
            }
        }
        Ok(())
    }

    /// Only plain key names matter: a shape that returns to separate names gets a new tag.
    async fn invalidate_unlisted_shapes(
        &self,
        resource: &str,
        state: &ResourceState,
        keys: &[Key],
    ) -> Result<()> {
        let Some(epoch) = format_epoch(state, self.store_id).filter(|_| !state.shapes.is_empty()) else {
            return self.invalidate_entries(resource, state, keys).await;
        };
        for keys in keys.chunks(INVALIDATIONS_PER_ROUND_TRIP) {
            let names: Vec<_> = keys.iter().map(|key| self.names().row(resource, None, key)).collect();
            let mut pipelines = self.start_pipelines();
            for chunk in self.chunk_keys(&names) {
                let mut script = cmd("EVAL");
                script.arg(include_str!("lua/delete_other_shapes.lua")).arg(chunk.len()).arg(chunk);
                for shape_id in state.shapes.keys() {
                    script.arg(&encode_tag(compute_tag_id(&epoch, *shape_id))[..]);
                }
                pipelines.push(&chunk[0], script);
            }
            pipelines.send().await?;
        }
        Ok(())
    }

    async fn list_entry_keys(
        &self,
        resource: &str,
        cursor: &mut CacheCursor,
        count: usize,
    ) -> Result<Vec<Key>> {
        let mut scan = cmd("SCAN");
        scan.arg(cursor.offset)
            .arg("MATCH")
            .arg(self.names().build_resource_row_pattern(resource))
            .arg("COUNT")
            .arg(count);
        let (offset, names): (u64, Vec<String>) = self.run_on_primary(cursor.partition, &scan).await?;
        cursor.offset = offset;
        if offset == 0 {
            cursor.partition = (cursor.partition + 1) % self.count_primaries();
        }
        Ok(names.iter().filter_map(|name| self.names().parse_row(name)).collect())
    }
}
