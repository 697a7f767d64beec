//! The columns that complete a key: `where` fixes each to one value, and an index has it beside the key.

use anyhow::{Context, Result, ensure};

use super::column::Column;
use super::index::Index;
use super::name::TableName;
use crate::config::ResourceConfig;
use crate::mysql::identifier::quote;

#[derive(Debug)]
pub struct KeyScope {
    /// Every statement on a key must test these. Empty if the key is unique and indexed by itself.
    pub columns: Vec<Column>,
    /// Whether at most one row in the scope has a given key.
    pub is_unique: bool,
}

impl KeyScope {
    /// The smallest scope of `key` under `config`. Fails unless the key is indexed in it, and unique if rows are
    /// served.
    pub(super) fn find(
        table: &TableName,
        columns: &[Column],
        indexes: &[Index],
        key: &[Column],
        config: &ResourceConfig,
    ) -> Result<Self> {
        let is_fixed = |column: &&Column| {
            config
                .conditions
                .iter()
                .any(|(name, allowed)| column.is_named(name) && allowed.as_slice().len() == 1)
        };
        let fixed: Vec<_> = columns.iter().filter(is_fixed).cloned().collect();
        let uniqueness_scope =
            indexes.iter().filter_map(|index| index.find_uniqueness_scope(key, &fixed)).min_by_key(Vec::len);
        let is_unique = uniqueness_scope.is_some();
        ensure!(
            is_unique || !config.serves_rows(),
            "the key {} has no unique index that covers the whole value, so it may not name one row. \
             To refuse its absent values in your application's URLs, leave out `columns` and add `guards`, \
             which need no unique key. To serve rows, choose a key that is unique, or give the other columns of \
             a unique index one value each in `where`",
            key.iter().map(|column| quote(&column.name)).collect::<Vec<_>>().join(", ")
        );
        let lookup_scope =
            indexes.iter().filter_map(|index| index.find_lookup_scope(key, &fixed)).min_by_key(Vec::len);
        let lookup_scope = lookup_scope.with_context(|| {
            format!(
                "no index starts with the key, or with columns that `where` fixes and then the key, so each lookup \
                 would read the whole table. This adds one, and lets writes go on:\n  \
                 ALTER TABLE {} ADD INDEX ({}), LOCK = NONE;",
                quote(&table.table),
                key.iter().map(Column::format_index_part).collect::<Vec<_>>().join(", ")
            )
        })?;
        let mut columns = [uniqueness_scope.unwrap_or_default(), lookup_scope].concat();
        columns.sort_by_key(|column| column.index);
        columns.dedup_by_key(|column| column.index);
        Ok(Self { columns, is_unique })
    }

    pub fn contains(&self, column: &Column) -> bool {
        self.columns.iter().any(|own| own.index == column.index)
    }
}
