//! RedisBloom's commands: loading, changing and dumping a filter.

use std::sync::Arc;

use anyhow::{Context, Result};
use nullgate_shared::filter::{Filter, FilterKind};
use nullgate_shared::journal::Change;
use redis::{Cmd, Value, cmd};

use super::connection_set::ConnectionSet;
use super::out_of_memory::run_even_if_full;
use super::staging::{CHUNK_BYTES, StagingKey};

pub async fn is_module_loaded(redis: &ConnectionSet) -> Result<bool> {
    let commands: Vec<Value> = redis.run_command(cmd("COMMAND").arg("INFO").arg("BF.SCANDUMP")).await?;
    Ok(commands.iter().any(|command| *command != Value::Nil))
}

fn format_command_name(kind: FilterKind, name: &str) -> String {
    format!("{}.{name}", if kind == FilterKind::Cuckoo { "CF" } else { "BF" })
}

fn start_command(kind: FilterKind, name: &str, key: &str) -> Cmd {
    cmd(&format_command_name(kind, name)).arg(key).take()
}

pub async fn upload_filter(redis: &Arc<ConnectionSet>, filter: &Filter) -> Result<StagingKey> {
    let (parts, key) = (filter.split_dump(), StagingKey::new(redis));
    let (header, layers) = parts.split_first().context("the filter's dump has no header")?;
    let load_command = format_command_name(filter.get_kind(), "LOADCHUNK");
    // The module addresses a chunk by its end offset, and counts the header as one byte.
    let mut end = 1;
    run_even_if_full(redis, &load_command, &key.name, (end, &header[..])).await?;
    key.set_ttl().await?;
    for layer in layers {
        for chunk in layer.chunks(CHUNK_BYTES) {
            end += chunk.len();
            run_even_if_full(redis, &load_command, &key.name, (end, chunk)).await?;
        }
    }
    Ok(key)
}

/// The commands that apply `changes`, in order, to the filter at `key`.
pub fn build_change_commands(key: &str, kind: FilterKind, changes: &[Change]) -> Vec<Cmd> {
    let mut commands = Vec::new();
    for chunk in changes.chunk_by(|left, right| left.is_add() == right.is_add()) {
        let items: Vec<_> = chunk.iter().map(|change| change.key().as_str()).collect();
        if chunk[0].is_add() {
            commands.push(start_command(kind, "INSERT", key).arg(("NOCREATE", "ITEMS", items)).take());
        } else if kind.supports_deletion() {
            commands.extend(items.into_iter().map(|item| start_command(kind, "DEL", key).arg(item).take()));
        }
    }
    commands
}

pub async fn dump_bloom_filter(redis: &ConnectionSet, key: &str) -> Result<Vec<u8>> {
    let (mut dump, mut cursor) = (Vec::new(), 0_i64);
    loop {
        let (next_cursor, chunk): (i64, Option<Vec<u8>>) =
            redis.run_command(cmd("BF.SCANDUMP").arg(key).arg(cursor)).await?;
        dump.extend(chunk.unwrap_or_default());
        if next_cursor == 0 {
            return Ok(dump);
        }
        cursor = next_cursor;
    }
}
