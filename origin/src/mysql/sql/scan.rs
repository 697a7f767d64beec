//! Reading every key of a table, a page at a time.

use anyhow::Result;
use nullgate_shared::key::Key;
use sqlx::AssertSqlSafe;
use sqlx::mysql::MySqlRow;

use super::select::INDEX_HINT;
use crate::mysql::Pool;
use crate::mysql::schema::column::Column;
use crate::mysql::schema::index::Sorted;
use crate::mysql::schema::key_column::KeyColumn;
use crate::mysql::schema::table::Table;
use crate::mysql::schema::value::{Param, build_arguments};

/// A page takes MySQL a few milliseconds, so it holds no lock or read view for long.
pub const KEYS_PER_PAGE: usize = 10_000;

/// The progress of a scan. A scan returns every key whose row keeps its position in the table's scan order
/// from the first page to the last, and may return others.
#[derive(Clone)]
pub struct ScanCursor {
    /// The last row's values in the scan order's columns. Empty before the first page.
    pub(in crate::mysql) after: Vec<Param>,
    pub(in crate::mysql) page_size: usize,
    pub(in crate::mysql) is_finished: bool,
}

impl ScanCursor {
    pub fn new(page_size: usize) -> Self {
        Self { after: Vec::new(), page_size, is_finished: false }
    }

    pub fn is_finished(&self) -> bool {
        self.is_finished
    }

    /// Returns the canonical keys of the next page, and advances the cursor past it.
    pub(in crate::mysql) async fn read_page(&mut self, pool: &Pool, table: &Table) -> Result<Vec<Key>> {
        let selected: Vec<_> = table.iter_scanned_columns().collect();
        // Each alternative of the condition takes one value more than the one before.
        let params = (1..=self.after.len()).flat_map(|count| self.after[..count].to_vec());
        let query = sqlx::query_with(AssertSqlSafe(self.build_statement(table)), build_arguments(params)?);
        let page = pool.run(async |connection| Ok(query.fetch_all(&mut connection.sql).await?)).await?;

        let (keys, values) = decode_keys(table, &selected, &page)?;
        let last_value = |sorted: &Sorted<KeyColumn>| {
            let index = selected.iter().position(|key| key.column.index == sorted.column.column.index)?;
            values.get(index).cloned()
        };
        self.after = table.scan_order.iter().filter_map(last_value).collect();
        self.is_finished = page.len() < self.page_size;
        Ok(keys)
    }

    fn build_statement(&self, table: &Table) -> String {
        let order = &table.scan_order;
        let mut conditions: Vec<_> =
            order.iter().map(|sorted| format!("{} IS NOT NULL", sorted.column.format_aliased())).collect();
        if !self.after.is_empty() {
            conditions.push(build_after_condition(order));
        }
        let sort = |sorted: &Sorted<KeyColumn>| {
            sorted.column.format_aliased() + if sorted.is_descending { " DESC" } else { "" }
        };
        format!(
            "SELECT {INDEX_HINT} {} FROM {} WHERE {} ORDER BY {} LIMIT {}",
            table.iter_scanned_columns().map(|column| column.format_aliased()).collect::<Vec<_>>().join(", "),
            table.format_aliased(),
            conditions.join(" AND "),
            order.iter().map(sort).collect::<Vec<_>>().join(", "),
            self.page_size
        )
    }
}

/// The expansion of `(a, b) > (?, ?)`, because MySQL can't use an index range for the row comparison.
fn build_after_condition(order: &[Sorted<KeyColumn>]) -> String {
    let (mut alternatives, mut equal_prefix) = (Vec::new(), String::new());
    for Sorted { column, is_descending } in order {
        let (name, value) = (column.format_aliased(), column.get_placeholder());
        alternatives.push(format!("{equal_prefix}{name} {} {value}", if *is_descending { '<' } else { '>' }));
        equal_prefix += &format!("{name} = {value} AND ");
    }
    format!("({})", alternatives.join(" OR "))
}

/// The keys of the `row_count` rows that come last in the table's [append order](Table::append_order).
pub(in crate::mysql) async fn read_latest_keys(
    pool: &Pool,
    table: &Table,
    row_count: usize,
) -> Result<Vec<Key>> {
    let is_index_descending = table.append_order.first().is_some_and(|first| first.is_descending);
    let sort = |sorted: &Sorted<Column>| {
        sorted.column.format_aliased()
            + if sorted.is_descending == is_index_descending { " DESC" } else { "" }
    };
    let statement = format!(
        "SELECT {INDEX_HINT} {} FROM {} ORDER BY {} LIMIT ?",
        table.key.columns.iter().map(KeyColumn::format_aliased).collect::<Vec<_>>().join(", "),
        table.format_aliased(),
        table.append_order.iter().map(sort).collect::<Vec<_>>().join(", ")
    );
    let query = sqlx::query(AssertSqlSafe(statement)).bind(row_count as u64);
    let rows = pool.run(async |connection| Ok(query.fetch_all(&mut connection.sql).await?)).await?;
    let columns: Vec<_> = table.key.columns.iter().collect();
    Ok(decode_keys(table, &columns, &rows)?.0)
}

/// The canonical keys of `rows`, and the last row's values. `columns` starts with the key's.
fn decode_keys(table: &Table, columns: &[&KeyColumn], rows: &[MySqlRow]) -> Result<(Vec<Key>, Vec<Param>)> {
    let (mut keys, mut values) = (Vec::with_capacity(rows.len()), Vec::new());
    for row in rows {
        values.clear();
        for (index, column) in columns.iter().enumerate() {
            values.push(column.read_value(row, index)?);
        }
        keys.extend(table.key.decode_canonical_key(&values));
    }
    Ok((keys, values))
}

/// The highest value of the integer `column` minus its lowest, or `None` if the table is empty.
pub(in crate::mysql) async fn read_key_span(
    pool: &Pool,
    table: &Table,
    column: &KeyColumn,
) -> Result<Option<i128>> {
    let (key, from) = (column.format_aliased(), table.format_aliased());
    let statement = format!("SELECT CAST(MIN({key}) AS CHAR), CAST(MAX({key}) AS CHAR) FROM {from}");
    let query = sqlx::query_as(AssertSqlSafe(statement));
    let bounds: (Option<String>, Option<String>) =
        pool.run(async |connection| Ok(query.fetch_one(&mut connection.sql).await?)).await?;
    let (Some(lowest), Some(highest)) = bounds else { return Ok(None) };
    Ok(Some(highest.parse::<i128>()? - lowest.parse::<i128>()?))
}
