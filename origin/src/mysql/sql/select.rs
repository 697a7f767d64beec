//! The SELECT that looks many keys up at once.

use std::sync::Arc;

use anyhow::{Result, ensure};
use futures_util::TryStreamExt;
use nullgate_shared::key::Key;
use sqlx::mysql::MySqlRow;
use sqlx::{AssertSqlSafe, Executor, MySqlConnection, Row, SqlSafeStr, ValueRef};

use crate::mysql::checks::only_writer::READ_ONLY_MESSAGE;
use crate::mysql::release::IS_READ_ONLY;
use crate::mysql::schema::key_column::KeyColumn;
use crate::mysql::schema::table::Table;
use crate::mysql::schema::table_key::TableKey;
use crate::mysql::schema::value::{build_arguments, read_integer};

/// The most keys in one SELECT.
pub const MAX_KEYS: usize = 256;
/// The index of the caller's first expression in a result row.
pub(super) const FIRST_SELECTOR_INDEX: usize = 3;
/// After an import, MySQL's statistics may favor a table scan. This hint names no index, so it stays valid
/// after an `ALTER`. MariaDB 10.11 treats it as a comment.
pub(super) const INDEX_HINT: &str = "/*+ INDEX(t) */";

#[derive(Debug)]
pub(super) struct Select {
    /// For 1, 2, 4 … keys. Padding to these sizes limits the number of prepared statements.
    statements: Vec<Arc<str>>,
    is_unique: bool,
}

impl Select {
    /// Selects `selectors` of the rows that satisfy `condition`. `is_unique` says whether a key has at most one
    /// such row. If not, `selectors` must be empty.
    pub fn new(table: &Table, selectors: &[String], condition: &str, is_unique: bool) -> Self {
        let statement =
            |power: u32| build_statement(table, selectors, condition, is_unique, 1 << power).into();
        Self { statements: (0..=MAX_KEYS.ilog2()).map(statement).collect(), is_unique }
    }

    /// Selects up to [`MAX_KEYS`] keys, and calls `on_row` with each row as it arrives and the key that found it.
    /// Fails if the server is read-only or the key's collation has changed.
    pub async fn run(
        &self,
        sql: &mut MySqlConnection,
        table_key: &TableKey,
        keys: &[Key],
        mut on_row: impl FnMut(Key, &MySqlRow),
    ) -> Result<()> {
        let size = keys.len().next_power_of_two();
        let params =
            build_arguments(keys.iter().cycle().take(size).flat_map(|key| table_key.to_params(key)))?;
        let statement = AssertSqlSafe(self.statements[size.ilog2() as usize].clone());
        let mut rows = sqlx::query_with(statement, params).fetch(sql);
        while let Some(row) = rows.try_next().await? {
            ensure!(!row.try_get::<bool, _>(0)?, READ_ONLY_MESSAGE);
            ensure!(row.try_get::<bool, _>(2)?, "the key's collation has changed");
            let key = match get_in_list_column(table_key, self.is_unique) {
                _ if row.try_get_raw(1)?.is_null() => None,
                Some(column) => column.decode_spelling(&column.read_value(&row, 1)?),
                None => keys.get(read_integer(&row, 1)? as usize).cloned(),
            };
            if let Some(key) = key {
                on_row(key, &row);
            }
        }
        Ok(())
    }

    /// Prepares the SELECT, so that MySQL checks it and its privileges without running it.
    pub async fn prepare(&self, sql: &mut MySqlConnection) -> Result<()> {
        sql.prepare(AssertSqlSafe(self.statements[0].clone()).into_sql_str()).await?;
        Ok(())
    }
}

/// The key's column, if it is queried with `IN`. For text, `IN` would not show which spelling found
/// which row, and would scan the whole table for a spelling that is longer than the column.
fn get_in_list_column(key: &TableKey, is_unique: bool) -> Option<&KeyColumn> {
    key.get_single_column().filter(|column| is_unique && !column.is_string())
}

/// Builds the SELECT for `key_count` keys. Its outer joins make even an empty result report whether the server is
/// read-only and whether the collations are unchanged. A row's second value identifies the key that found it.
fn build_statement(
    table: &Table,
    selectors: &[String],
    condition: &str,
    is_unique: bool,
    key_count: usize,
) -> String {
    let (key, from) = (&table.key, table.format_aliased());
    let matches = key.build_equality(|part, _| format!("requested.part{part}"));
    let (found_by, source) = if let Some(column) = get_in_list_column(key, is_unique) {
        let (name, list) = (column.format_aliased(), vec![column.get_placeholder(); key_count].join(", "));
        (
            column.format_aliased(),
            format!("(SELECT 1) AS one LEFT JOIN {from} ON {name} IN ({list}) AND {condition}"),
        )
    } else if is_unique {
        (
            format!("IF({} IS NULL, NULL, requested.key_index)", key.columns[0].format_aliased()),
            format!("{} LEFT JOIN {from} ON {matches} AND {condition}", build_key_table(key, key_count)),
        )
    } else {
        // A million rows may share a key, and the first is enough. The join only brings in the columns'
        // collations, and without the limit MariaDB would read the whole table for it.
        let columns = key.columns.iter().map(KeyColumn::format_aliased).collect::<Vec<_>>().join(", ");
        (
            format!(
                "(SELECT {INDEX_HINT} requested.key_index FROM {from} WHERE {matches} AND {condition} LIMIT 1)"
            ),
            format!(
                "{} LEFT JOIN (SELECT {columns} FROM {from} LIMIT 0) AS t ON FALSE",
                build_key_table(key, key_count)
            ),
        )
    };
    let selected = [&[IS_READ_ONLY.to_owned(), found_by, key.build_collation_check()], selectors].concat();
    format!("SELECT {INDEX_HINT} {} FROM {source}", selected.join(", "))
}

/// A derived table of the parameters, with a row for each of `key_count` keys.
fn build_key_table(key: &TableKey, key_count: usize) -> String {
    let part =
        |(part, column): (usize, &KeyColumn)| format!("{} AS part{part}", column.get_typed_placeholder());
    let parts = key.columns.iter().enumerate().map(part).collect::<Vec<_>>().join(", ");
    let rows = Vec::from_fn(key_count, |key_index| format!("SELECT {key_index} AS key_index, {parts}"));
    format!("({}) AS requested", rows.join(" UNION ALL "))
}
