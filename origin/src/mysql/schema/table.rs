//! A resource's table, read from the schema and checked against Nullgate's requirements.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use nullgate_shared::filter::FilterKind;
use nullgate_shared::journal::Id;

use super::cascade::{self, Cascade};
use super::collation::Collation;
use super::column::Column;
use super::index::{Index, Sorted};
use super::key_column::KeyColumn;
use super::key_scope::KeyScope;
use super::layout::RowLayout;
use super::listing::find_table;
use super::name::{InaccessibleTable, LockedTable, MissingTable, TableName};
use super::table_key::TableKey;
use crate::base::id;
use crate::config::{KeyFormat, ResourceConfig};
use crate::mysql::Pool;
use crate::mysql::connection::Connection;
use crate::mysql::errors::{is_lock_timeout, is_missing_table};

const NO_SCAN_ORDER_MESSAGE: &str = "its keys can't be read page by page. That needs an index that starts with \
    the whole key, or a primary key of integers, text or bytes";

#[derive(Debug)]
pub struct Table {
    pub name: TableName,
    pub columns: Vec<Column>,
    pub key: TableKey,
    indexes: Vec<Index>,
    /// What a scan pages by: the key's columns, or the primary key's where no index sorts by those.
    pub scan_order: Vec<Sorted<KeyColumn>>,
    /// The order in which new rows most likely arrive: by the auto-increment column, or else the primary key.
    pub append_order: Vec<Sorted<Column>>,
    pub cascades: Vec<Cascade>,
    /// Of the table itself, and of the ancestors in `cascades`.
    pub layouts: HashMap<TableName, RowLayout>,
    pub filter: FilterKind,
    /// A fingerprint of the table's name and its canonical keys. An origin uses a filter only if the leader's
    /// `key_id` equals its own.
    pub key_id: Id,
    /// A fingerprint of everything that determines how the replicator decodes the binlog, and a row's JSON.
    pub layout_id: Id,
}

/// The schema was read, and the table can't be served safely until it changes.
#[derive(Debug, thiserror::Error)]
#[error("table `{table}` can't be served: {reason}")]
pub struct Unservable {
    pub table: String,
    pub reason: String,
    /// Whether the table is only missing or locked, as during a restore, so that the configuration may be right.
    pub is_temporary: bool,
}

impl Unservable {
    pub fn new(config: &ResourceConfig, reason: &anyhow::Error) -> Self {
        Self { table: config.table.clone(), reason: format!("{reason:#}"), is_temporary: false }
    }

    /// Converts `error`, a failure to read the schema of `config`, if a table lock caused it. Otherwise returns it.
    pub fn from_lock_timeout(config: &ResourceConfig, error: anyhow::Error) -> Result<Self> {
        let reason = match error.downcast_ref::<LockedTable>() {
            Some(locked) => locked.to_string(),
            None if is_lock_timeout(&error) => "another session has locked it".to_owned(),
            None => return Err(error),
        };
        Ok(Self { table: config.table.clone(), reason, is_temporary: true })
    }
}

/// A table and its key as `information_schema` describes them.
struct Schema {
    name: TableName,
    columns: Vec<Column>,
    key: Vec<Column>,
    is_unique: bool,
    indexes: Vec<Index>,
    scan_order: Vec<Sorted<Column>>,
    append_order: Vec<Sorted<Column>>,
    cascades: Vec<Cascade>,
    layouts: HashMap<TableName, RowLayout>,
}

/// Collations by column index.
type Collations = HashMap<usize, Arc<Collation>>;

impl Table {
    /// Reads and validates the table of `config`. The outer error is a failure to read the schema.
    pub(in crate::mysql) async fn inspect(
        pool: &Pool,
        database: &str,
        config: &ResourceConfig,
    ) -> Result<Result<Self, Unservable>> {
        let name = TableName { database: database.to_owned(), table: config.table.clone() };
        let read = async |connection: &mut Connection| Schema::read(connection, &name, config).await;
        let schema = match classify_errors(pool, &name, read).await? {
            Ok(schema) => schema,
            Err(unservable) => return Ok(Err(unservable)),
        };
        let mut collations = Collations::new();
        for column in schema.key.iter().chain(schema.scan_order.iter().map(|sorted| &sorted.column)) {
            collations.extend(Collation::load(pool, column).await?.map(|found| (column.index, found)));
        }
        Ok(Self::new(schema, &collations, config).map_err(|reason| Unservable::new(config, &reason)))
    }

    /// Checks that the table `name` exists, and that its type and engine are supported.
    pub(in crate::mysql) async fn check_table_type(
        pool: &Pool,
        name: &TableName,
    ) -> Result<Result<(), Unservable>> {
        classify_errors(pool, name, async |connection| find_table(&mut connection.sql, name).await.map(drop))
            .await
    }

    fn new(schema: Schema, collations: &Collations, config: &ResourceConfig) -> Result<Self> {
        let Schema {
            name,
            mut columns,
            key,
            is_unique,
            indexes,
            scan_order,
            append_order,
            cascades,
            layouts,
        } = schema;
        let as_key = |column: &Column, format| {
            KeyColumn::new(column.clone(), collations.get(&column.index).cloned(), format)
        };
        // In a composite key, `key_format` applies only to the columns whose type supports it.
        let format_fits_any = key.iter().any(|column| as_key(column, config.key_format).is_ok());
        let to_formatted_key = |column| match as_key(column, config.key_format) {
            Err(_) if format_fits_any => as_key(column, None),
            outcome => outcome,
        };
        let key = TableKey::new(key.iter().map(to_formatted_key).collect::<Result<_>>()?, is_unique);
        for column in &mut columns {
            if let Some(key) = key.find_column_at(column.index) {
                column.kind = key.column.kind;
            }
        }
        let to_sorted_key = |Sorted { column, is_descending }| {
            let column = as_key(&column, None).or_else(|_| as_key(&column, Some(KeyFormat::Hex)));
            let column = column.ok().context(NO_SCAN_ORDER_MESSAGE)?;
            Ok(Sorted { column, is_descending })
        };
        let scan_order = scan_order.into_iter().map(to_sorted_key).collect::<Result<_>>()?;
        let filter = match config.filter {
            FilterKind::Exact if !key.is_integer() => bail!("`filter = \"exact\"` needs an integer key"),
            // Deleting one of two rows that share a canonical key would remove the other's key too.
            _ if !key.is_exact() => FilterKind::Bloom,
            chosen => chosen,
        };
        let mut layout_id =
            id::compute_fingerprint(&(&name, &columns, key.get_identity(), &cascades, key.is_exact()));
        // These decide the key's scope, so origins must read the schema again when one changes.
        let has_key_column = |names: &Vec<&str>| {
            key.columns.iter().any(|key| names.iter().any(|name| key.column.is_named(name)))
        };
        let wider_indexes: Vec<_> =
            indexes.iter().filter_map(Index::get_unique_columns).filter(has_key_column).collect();
        if !is_unique && !wider_indexes.is_empty() {
            layout_id = id::compute_fingerprint(&(layout_id, wider_indexes));
        }
        let key_id = id::compute_fingerprint(&(
            &name,
            key.columns.iter().map(KeyColumn::get_key_format).collect::<Vec<_>>(),
        ));
        Ok(Self {
            name,
            columns,
            key,
            indexes,
            scan_order,
            append_order,
            cascades,
            layouts,
            filter,
            key_id,
            layout_id,
        })
    }

    /// The key's scope under `config`, whose `where` may differ from the one that this table was inspected with.
    pub fn find_key_scope(&self, config: &ResourceConfig) -> Result<KeyScope> {
        let key: Vec<_> = self.key.columns.iter().map(|key| key.column.clone()).collect();
        KeyScope::find(&self.name, &self.columns, &self.indexes, &key, config)
    }

    pub fn get_column(&self, name: &str) -> Result<&Column> {
        find_column(&self.columns, name)
    }

    /// The columns of the scan's order that are no part of the key.
    pub fn iter_non_key_scan_columns(&self) -> impl Iterator<Item = &KeyColumn> {
        let columns = self.scan_order.iter().map(|sorted| &sorted.column);
        columns.filter(|other| self.key.find_column_at(other.column.index).is_none())
    }

    /// The key's columns, then any others of the scan's order.
    pub fn iter_scanned_columns(&self) -> impl Iterator<Item = &KeyColumn> {
        self.key.columns.iter().chain(self.iter_non_key_scan_columns())
    }

    /// The quoted name with the alias `t`.
    pub fn format_aliased(&self) -> String {
        format!("{} AS t", self.name.to_quoted())
    }
}

#[cfg(test)]
impl Table {
    /// The table of `config` with the given columns, whose first is the primary key.
    pub(in crate::mysql) fn from_columns(
        database: &str,
        config: &ResourceConfig,
        columns: Vec<Column>,
    ) -> Result<Self> {
        let order = vec![Sorted { column: columns[0].clone(), is_descending: false }];
        let indexes = vec![Index::from_unique_column(&columns[0])];
        let schema = Schema {
            name: TableName { database: database.to_owned(), table: config.table.clone() },
            key: columns[..1].to_vec(),
            columns,
            is_unique: true,
            indexes,
            scan_order: order.clone(),
            append_order: order,
            cascades: Vec::new(),
            layouts: HashMap::new(),
        };
        Self::new(schema, &Collations::new(), config)
    }
}

impl Schema {
    async fn read(connection: &mut Connection, name: &TableName, config: &ResourceConfig) -> Result<Self> {
        let name = find_table(&mut connection.sql, name).await?;
        let layout = RowLayout::read(connection, &name).await?;
        let columns = layout.get_definitions();
        if let Some(column) = columns.iter().find(|column| !column.has_supported_binlog_format()) {
            bail!("`{}` is {}, which Nullgate can't read in the binlog", column.name, column.declared_type);
        }
        let key: Vec<_> =
            config.key.iter().map(|name| find_column(&columns, name).cloned()).collect::<Result<_>>()?;
        let indexes = Index::read_all(&mut connection.sql, &name).await?;
        KeyScope::find(&name, &columns, &indexes, &key, config)?;
        let is_unique = indexes.iter().any(|index| index.find_uniqueness_scope(&key, &[]).is_some());
        let key_order = indexes.iter().find_map(|index| index.get_key_order(&key));
        let total_order = indexes.iter().find_map(|index| index.get_total_order(&columns));
        let scan_order = key_order.or_else(|| total_order.clone()).context(NO_SCAN_ORDER_MESSAGE)?;
        let auto_increment = columns.iter().find(|column| column.auto_increment).map(std::slice::from_ref);
        let auto_increment_order = auto_increment
            .and_then(|auto_increment| indexes.iter().find_map(|index| index.get_key_order(auto_increment)));
        let append_order = auto_increment_order.or(total_order).unwrap_or_else(|| scan_order.clone());

        // A scan can miss a row that moves in the scan order, just as it can miss a new key.
        let watched = key.iter().chain(scan_order.iter().map(|sorted| &sorted.column));
        let cascades =
            cascade::find_cascades(connection, &name, watched.map(|column| column.name.clone()).collect())
                .await?;
        let mut layouts = HashMap::from([(name.clone(), layout)]);
        for Cascade { ancestor, .. } in &cascades {
            if !layouts.contains_key(ancestor) {
                layouts.insert(ancestor.clone(), RowLayout::read(connection, ancestor).await?);
            }
        }
        Ok(Self { name, columns, key, is_unique, indexes, scan_order, append_order, cascades, layouts })
    }
}

/// Runs `read`. A MySQL failure is the outer error, and any other makes the table [`Unservable`], with the
/// missing grant if it is inaccessible.
async fn classify_errors<T>(
    pool: &Pool,
    name: &TableName,
    read: impl AsyncFnOnce(&mut Connection) -> Result<T>,
) -> Result<Result<T, Unservable>> {
    let outcome = pool.run(async |connection| match read(connection).await {
        // A table can be dropped between two statements.
        Err(error) if error.is::<sqlx::Error>() && !is_missing_table(&error) => Err(error),
        result => Ok(result),
    });
    let error = match outcome.await? {
        Ok(found) => return Ok(Ok(found)),
        Err(error) => error,
    };
    let mut reason = format!("{error:#}");
    if let Some(InaccessibleTable(hidden)) = error.downcast_ref() {
        reason +=
            &format!(". {}", pool.format_grant_advice(&format!("SELECT ON {}", hidden.to_quoted())).await?);
    }
    Ok(Err(Unservable {
        table: name.table.clone(),
        reason,
        is_temporary: error.is::<MissingTable>() || is_missing_table(&error),
    }))
}

fn find_column<'a>(columns: &'a [Column], name: &str) -> Result<&'a Column> {
    columns.iter().find(|column| column.is_named(name)).with_context(|| {
        let column_names: Vec<_> = columns.iter().map(|column| column.name.as_str()).collect();
        format!("it has no column `{name}`, only {}", column_names.join(", "))
    })
}
