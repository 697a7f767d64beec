//! The tables that the follower watches, and their column indexes at the current point of the binlog.
//!
//! `information_schema` shows only the newest schema, which may be several `ALTER`s ahead of the binlog. So
//! column indexes are derived from the text of each `ALTER`, and compared with the schema once the stream has
//! reached the position at which that was read.
//!
//! A filter stays valid through an `ALTER` that only adds, drops, renames or changes other columns, indexes,
//! checks and table options. It is invalidated by any other clause, a change to a column of the key or the scan
//! order, a new primary key or cascading foreign key, and any `ALTER` if such a column is generated. A filter that
//! supports deletion is also invalidated by a dropped index, which may have kept the key unique.

use std::collections::HashMap;
use std::sync::Arc;

use super::alter::Alteration;
use crate::mysql::BinlogPosition;
use crate::mysql::schema::cascade::Cascade;
use crate::mysql::schema::layout::RowLayout;
use crate::mysql::schema::name::TableName;
use crate::mysql::schema::table::Table;

/// A resource whose changes the follower reports.
#[derive(Debug, Clone, Copy)]
pub struct Watch<'a> {
    pub resource: &'a str,
    pub name: &'a TableName,
    /// `None` while the table can't be served.
    pub table: Option<&'a WatchedTable>,
    /// The position at which `table` was read, while nothing is cached or filtered yet. Earlier rows are skipped.
    pub schema_read_at: Option<&'a BinlogPosition>,
}

/// How a watch differs from the one with which earlier rows were decoded.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WatchChange {
    /// Only in the columns that cached rows depend on.
    ServedColumns,
    /// The table was not watched, or had another layout.
    Table,
}

impl Watch<'_> {
    /// The tables whose schema matters to the resource.
    pub(super) fn iter_tables(&self) -> impl Iterator<Item = &TableName> {
        let ancestors = self.table.iter().flat_map(|table| &table.cascades).map(|cascade| &cascade.ancestor);
        [self.name].into_iter().chain(ancestors)
    }
}

/// A table's schema, with its column indexes adjusted for each `ALTER` that the stream has passed.
#[derive(Debug, Clone)]
pub struct WatchedTable {
    /// The schema as last read. The fields below have the current column indexes.
    pub schema: Arc<Table>,
    pub(super) layouts: HashMap<TableName, RowLayout>,
    pub(super) key: Vec<usize>,
    /// The other columns that a scan is ordered by.
    pub(super) scan_order: Vec<usize>,
    pub(super) cascades: Vec<Cascade>,
    /// The columns that cached rows depend on. `None` means all.
    pub(super) served: Option<Vec<usize>>,
}

impl WatchedTable {
    pub fn new(schema: Arc<Table>, served: Option<Vec<usize>>) -> Self {
        Self {
            layouts: schema.layouts.clone(),
            key: schema.key.columns.iter().map(|key| key.column.index).collect(),
            scan_order: schema.iter_non_key_scan_columns().map(|key| key.column.index).collect(),
            cascades: schema.cascades.clone(),
            served,
            schema,
        }
    }

    /// The table after `alteration` of `name`, which is this table or a cascading parent. `None` if a key may
    /// have changed.
    pub fn apply_alteration(&self, name: &TableName, alteration: &Alteration) -> Option<Self> {
        let before = self.layouts.get(name)?;
        let after = before.apply_changes(&alteration.columns)?;
        let map_index = |index: &usize| before.map_index(*index, &after);
        let mut next = self.clone();
        if *name == self.schema.name {
            next.key = self.key.iter().map(map_index).collect::<Option<_>>()?;
            next.scan_order = self.scan_order.iter().map(map_index).collect::<Option<_>>()?;
            if !alteration.columns.is_empty() {
                next.served = None;
            }
        }
        for cascade in next.cascades.iter_mut().filter(|cascade| cascade.ancestor == *name) {
            if let Some(index) = &mut cascade.column {
                *index = map_index(index)?;
            }
        }
        // An `ALTER` that copies the table recomputes generated columns, in its own time zone.
        if self.schema.iter_scanned_columns().any(|key| key.column.generated) {
            return None;
        }
        next.layouts.insert(name.clone(), after);
        Some(next)
    }

    pub(super) fn has_generated_columns(&self) -> bool {
        self.schema.columns.iter().any(|column| column.generated)
    }

    /// Whether `fresh` would have decoded the same keys and cascades from the rows that this has decoded.
    pub fn is_compatible_with(&self, fresh: &Self) -> bool {
        let is_same_layout = |(name, layout): (&TableName, &RowLayout)| {
            self.layouts.get(name).is_some_and(|current| current.is_compatible_with(layout))
        };
        self.schema.key_id == fresh.schema.key_id
            && self.key == fresh.key
            && self.scan_order == fresh.scan_order
            && fresh.cascades.iter().all(|cascade| self.cascades.contains(cascade))
            && fresh.layouts.iter().all(is_same_layout)
    }
}
