//! Row events: which keys were added, removed or updated.

use anyhow::{Result, ensure};
use mysql_common::binlog::events::{RowsEventData, TableMapEvent};
use nullgate_shared::journal::Change;
use nullgate_shared::key::Key;

use super::effect::{Effect, Effects, InvalidationScope};
use super::row_image::{Field, decode_unsigned, visit_rows};
use super::table_map;
use super::watch::{Watch, WatchedTable};
use crate::mysql::point::Point;
use crate::mysql::schema::cascade::Cascade;
use crate::mysql::schema::column::Kind;
use crate::mysql::schema::key_column::KeyColumn;
use crate::mysql::schema::name::TableName;
use crate::mysql::schema::table::Table;
use crate::mysql::schema::value::Param;

const UNDECODABLE_ROWS: InvalidationScope = InvalidationScope::Filter("a row event that does not decode");
const OVERSIZED_ROWS: InvalidationScope = InvalidationScope::Filter("a row event above 128 MiB");

/// A row event, with the table map that describes it.
pub(super) struct TableRows<'a> {
    pub rows: &'a RowsEventData<'a>,
    pub map: &'a TableMapEvent<'a>,
    /// Whether the event exceeded the size limit, so that its rows are missing.
    pub is_truncated: bool,
}

/// Adds the effects of `rows` on `watches` to `effects`. `committed_by` is the transaction whose commit makes
/// the rows visible, or `None` for an XA transaction, which commits later.
pub(super) fn read_effects(
    TableRows { rows, map, is_truncated }: TableRows,
    watches: &[Watch<'_>],
    ignore_case: bool,
    committed_by: Option<&Point>,
    effects: &mut Effects,
) {
    let (database, table) = (map.database_name(), map.table_name());
    let is_event_table = |name: &TableName| name.matches(&database, &table, ignore_case);

    for watch in watches {
        let Some(watched) = watch.table else { continue };
        let Some((_, layout)) = watched.layouts.iter().find(|(name, _)| is_event_table(name)) else {
            continue;
        };
        // These rows may have an older layout, and the pending scan will see them. It won't
        // see those of an XA transaction that is only prepared.
        let read_at = watch.schema_read_at.map(|read_at| &read_at.point);
        if read_at.zip(committed_by).is_some_and(|(read_at, transaction)| read_at.includes(transaction)) {
            // Any effect, even an empty one, makes the stream prove the transaction visible.
            effects.get_or_insert(watch.resource).has_rows = true;
            continue;
        }
        if !table_map::matches_layout(map, layout) {
            effects
                .get_or_insert(watch.resource)
                .invalidate(InvalidationScope::Filter("rows that don't fit the schema"));
            continue;
        }
        if is_truncated {
            effects.get_or_insert(watch.resource).invalidate(OVERSIZED_ROWS);
            continue;
        }
        if is_event_table(&watched.schema.name) {
            let effect = effects.get_or_insert(watch.resource);
            effect.has_rows = true;
            let outcome =
                if effect.invalidates_filter() { Ok(()) } else { read_keys(rows, map, watched, effect) };
            if outcome.is_err() {
                effect.invalidate(UNDECODABLE_ROWS);
            }
        }
        for cascade in watched.cascades.iter().filter(|cascade| is_event_table(&cascade.ancestor)) {
            effects.get_or_insert(watch.resource).invalidate(match triggers_cascade(rows, map, cascade) {
                Ok(false) => InvalidationScope::None,
                Ok(true) if cascade.changes_key => {
                    InvalidationScope::Filter("a foreign key cascaded into the key")
                }
                Ok(true) => InvalidationScope::Cache,
                Err(_) => UNDECODABLE_ROWS,
            });
        }
    }
}

/// Records in `effect` each key that `rows` add, remove or update.
fn read_keys(
    rows: &RowsEventData,
    map: &TableMapEvent,
    watched: &WatchedTable,
    effect: &mut Effect,
) -> Result<()> {
    let table = &watched.schema;
    visit_rows(rows, map, |row| {
        let old = read_key(table, watched.key.iter().map(|column| row.get_old_field(*column)))?;
        let lacks_old_key = row.before.is_some() && matches!(old, LoggedKey::Omitted);
        if lacks_old_key {
            effect.invalidate(InvalidationScope::Cache);
        }
        // A scan may miss a row that moves in its order, so the scan's backlog must contain the key.
        if row.keeps_columns(&watched.key) && row.keeps_columns(&watched.scan_order) {
            let keeps_served_columns =
                watched.served.as_ref().is_some_and(|served| row.keeps_columns(served));
            match old {
                LoggedKey::Complete(key) if keeps_served_columns => effect.record_unserved_change(key),
                LoggedKey::Complete(key) => effect.invalidate_key(key),
                LoggedKey::Null | LoggedKey::Omitted => {}
            }
            return Ok(());
        }
        if let LoggedKey::Complete(key) = old {
            effect.record_change(Change::Remove(key));
        }
        if row.after.is_some() {
            effect.may_repeat_keys |= lacks_old_key;
            match read_key(table, watched.key.iter().map(|column| row.get_new_field(*column)))? {
                LoggedKey::Complete(key) => effect.record_change(Change::Add(key)),
                LoggedKey::Null => {}
                LoggedKey::Omitted => {
                    effect.invalidate(InvalidationScope::Filter("a row image that lacks the new key"))
                }
            }
        }
        Ok(())
    })
}

/// A row's key as read from its images.
enum LoggedKey {
    Complete(Key),
    /// A column of it is NULL, so no request finds the row.
    Null,
    /// A minimal image lacks a column of it.
    Omitted,
}

/// The canonical key of `fields`, which has one field for each key column of `table`.
fn read_key<'a>(table: &Table, fields: impl Iterator<Item = Field<'a>>) -> Result<LoggedKey> {
    let mut stored = Vec::new();
    for (field, column) in fields.zip(&table.key.columns) {
        stored.push(match field {
            Field::Omitted => return Ok(LoggedKey::Omitted),
            Field::Null => Param::Null,
            Field::Value(bytes) => decode_value(bytes, column)?,
        });
    }
    Ok(table.key.decode_canonical_key(&stored).map_or(LoggedKey::Null, LoggedKey::Complete))
}

fn decode_value(bytes: &[u8], column: &KeyColumn) -> Result<Param> {
    let Kind::Integer { bits, signed } = column.column.kind else { return Ok(Param::Bytes(bytes.to_vec())) };
    ensure!(
        bytes.len() * 8 == bits as usize,
        "a key column of {bits} bits was logged in {} bytes",
        bytes.len()
    );
    let (value, unused_bits) = (decode_unsigned(bytes), 64 - bits);
    Ok(Param::Integer(if signed {
        ((value << unused_bits) as i64 >> unused_bits).into()
    } else {
        value.into()
    }))
}

/// Whether `rows`, which belong to the ancestor of `cascade`, contain the delete or update that cascades.
fn triggers_cascade(rows: &RowsEventData, map: &TableMapEvent, cascade: &Cascade) -> Result<bool> {
    let (has_before, has_after) =
        (rows.columns_before_image().is_some(), rows.columns_after_image().is_some());
    let Some(column) = cascade.column.filter(|_| has_before && has_after) else {
        return Ok(cascade.column.is_none() && !has_after);
    };
    let mut is_changed = false;
    visit_rows(rows, map, |row| {
        is_changed |= !row.keeps_columns(&[column]);
        Ok(())
    })?;
    Ok(is_changed)
}
