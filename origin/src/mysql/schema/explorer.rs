//! Schema queries for `nullgate init`, on tables that are not configured yet.

use anyhow::Result;

use super::index::Index;
use super::key_column::KeyColumn;
use super::listing::list_tables;
use super::name::TableName;
use super::stats::read_table_stats;
use super::table::{Table, Unservable};
use crate::config::{KeyFormat, ResourceConfig};
use crate::mysql::Pool;
use crate::mysql::sql::scan::read_key_span;

pub struct SchemaExplorer<'a> {
    pool: &'a Pool,
    pub database: &'a str,
}

impl<'a> SchemaExplorer<'a> {
    pub(in crate::mysql) fn new(pool: &'a Pool, database: &'a str) -> Self {
        Self { pool, database }
    }

    /// The tables and views that this account can see.
    pub async fn list_tables(&self) -> Result<Vec<String>> {
        self.pool.run(async |connection| list_tables(&mut connection.sql, self.database).await).await
    }

    /// The indexes of `table`, the primary key first, or why no key of it can be served.
    pub async fn list_indexes(&self, table: &str) -> Result<Result<Vec<Index>, Unservable>> {
        let name = TableName { database: self.database.to_owned(), table: table.to_owned() };
        if let Err(unservable) = Table::check_table_type(self.pool, &name).await? {
            return Ok(Err(unservable));
        }
        self.pool.run(async |connection| Index::read_all(&mut connection.sql, &name).await).await.map(Ok)
    }

    /// The schema of `table` with the column `key` as its key, in hex if only that format fits.
    pub async fn inspect_table(&self, table: &str, key: &str) -> Result<Result<Table, Unservable>> {
        let mut config = ResourceConfig::new(table, key, Vec::new());
        let unservable = match Table::inspect(self.pool, self.database, &config).await? {
            Ok(table) => return Ok(Ok(table)),
            Err(unservable) => unservable,
        };
        config.key_format = Some(KeyFormat::Hex);
        Ok(Table::inspect(self.pool, self.database, &config).await?.or(Err(unservable)))
    }

    /// The highest value of the integer `column` minus its lowest, or `None` if the table is empty.
    pub async fn read_key_span(&self, table: &Table, column: &KeyColumn) -> Result<Option<i128>> {
        read_key_span(self.pool, table, column).await
    }

    pub async fn estimate_row_count(&self, table: &Table) -> Result<u64> {
        let name = &table.name.table;
        Ok(read_table_stats(self.pool, self.database, &[name]).await?[name].row_estimate)
    }
}
