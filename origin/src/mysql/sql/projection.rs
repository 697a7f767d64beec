//! The columns and rows of its table that a resource exposes.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use bytes::Bytes;
use nullgate_shared::key::Key;
use sqlx::mysql::MySqlRow;
use sqlx::{MySqlConnection, Row};

use super::row_test::{self, RowCondition};
use super::select::{FIRST_SELECTOR_INDEX, Select};
use super::shape::Shape;
use crate::config::ResourceConfig;
use crate::model::cache::{CacheSpec, LookupKind};
use crate::mysql::schema::column::Column;
use crate::mysql::schema::table::Table;
use crate::mysql::schema::value::{build_selector, write_json};

/// An allowance for the JSON punctuation around a field, and for a number's digits.
const FIELD_SYNTAX_BYTES: usize = 24;

/// A column of the table under the name that the configuration gave it.
#[derive(Debug)]
pub struct Field {
    pub name: String,
    pub column: Column,
}

#[derive(Debug)]
pub struct Projection {
    pub table: Arc<Table>,
    pub fields: Vec<Field>,
    pub writable: Vec<Field>,
    /// The conditions of `soft_delete` and `where`.
    pub conditions: Vec<RowCondition>,
    pub shape: Shape,
    row_select: Select,
    existence_select: Select,
}

impl Projection {
    pub fn new(table: Arc<Table>, config: &ResourceConfig) -> Result<Self> {
        let fields = |names: &[String]| -> Result<Vec<Field>> {
            names
                .iter()
                .map(|name| Ok(Field { name: name.clone(), column: table.get_column(name)?.clone() }))
                .collect()
        };
        let (fields, writable) = (fields(&config.columns)?, fields(&config.writable)?);
        if let Some(field) = writable.iter().find(|field| field.column.generated) {
            bail!("`writable` lists `{}`, which is a generated column", field.name);
        }
        let scope = table.find_key_scope(config)?;
        let mut identifying_columns = table.key.columns.iter().map(|key| &key.column).chain(&scope.columns);
        ensure!(
            writable.is_empty() || !identifying_columns.any(|column| column.generated),
            "its key is a generated column, or `where` completes it with one, so it can't be `writable`; write through a resource with another key"
        );
        if let Some(field) = writable.iter().find(|field| scope.contains(&field.column)) {
            bail!(
                "`writable` lists `{}`, whose value in `where` identifies the row along with the key",
                field.name
            );
        }
        let conditions = RowCondition::build_all(&table, config, &scope)?;
        let shape = Shape::new(&table, config)?;
        let selectors: Vec<_> = fields.iter().map(|field| build_selector(&field.column)).collect();
        let condition = row_test::join_conditions(&conditions);
        let [row_select, existence_select] = [&selectors[..], &[]]
            .map(|selectors| Select::new(&table, selectors, &condition, scope.is_unique));
        Ok(Self { table, fields, writable, conditions, shape, row_select, existence_select })
    }

    /// How the results of lookups of `kind` are cached for the resource `name`.
    pub fn build_cache_spec(&self, name: &str, config: &ResourceConfig, kind: LookupKind) -> CacheSpec {
        let table = self.table.clone();
        CacheSpec {
            resource: name.to_owned(),
            kind,
            layout_id: table.layout_id,
            shape_id: self.shape.id,
            folding: table.key.folding.clone(),
            represents_all_spellings: Arc::new(move |key| table.key.represents_all_spellings(key)),
            row_ttl: config.row_ttl,
            absent_ttl: config.absent_ttl,
        }
    }

    /// Selects up to [`MAX_KEYS`](super::select::MAX_KEYS) keys. As each row arrives, calls `on_row` with the
    /// key that found it, and its JSON or the encoding error.
    pub(in crate::mysql) async fn select_each(
        &self,
        sql: &mut MySqlConnection,
        kind: LookupKind,
        keys: &[Key],
        mut on_row: impl FnMut(Key, Result<Bytes>),
    ) -> Result<()> {
        let select = if kind == LookupKind::Row { &self.row_select } else { &self.existence_select };
        let encode_row =
            |row: &MySqlRow| if kind == LookupKind::Row { self.to_json(row) } else { Ok(Bytes::new()) };
        select.run(sql, &self.table.key, keys, |key, row| on_row(key, encode_row(row))).await
    }

    /// Selects the JSON of the rows of `keys`. Fails if any row can't be encoded.
    pub(in crate::mysql) async fn select_rows(
        &self,
        sql: &mut MySqlConnection,
        kind: LookupKind,
        keys: &[Key],
    ) -> Result<HashMap<Key, Bytes>> {
        let mut rows = Vec::new();
        self.select_each(sql, kind, keys, |key, row| rows.push(row.map(|row| (key, row)))).await?;
        rows.into_iter().collect()
    }

    /// The SQL condition that a row is in the key's scope.
    pub(super) fn build_scope_condition(&self) -> String {
        row_test::join_conditions(self.conditions.iter().filter(|condition| condition.scope_value.is_some()))
    }

    /// Whether `key` has a row in its scope, even one that `soft_delete` or `where` hides.
    pub(in crate::mysql) async fn has_any_row(&self, sql: &mut MySqlConnection, key: &Key) -> Result<bool> {
        let (select, mut is_found) =
            (Select::new(&self.table, &[], &self.build_scope_condition(), false), false);
        select.run(sql, &self.table.key, std::slice::from_ref(key), |_, _| is_found = true).await?;
        Ok(is_found)
    }

    /// Prepares the SELECT, so that MySQL checks it and its privileges without running it.
    pub(in crate::mysql) async fn prepare(&self, sql: &mut MySqlConnection) -> Result<()> {
        self.row_select.prepare(sql).await
    }

    fn to_json(&self, row: &MySqlRow) -> Result<Bytes> {
        // A buffer that doubled as it grew would take twice what the byte budget counts.
        let length = |(index, field): (usize, &Field)| {
            let value =
                row.try_get_unchecked::<Option<&[u8]>, _>(FIRST_SELECTOR_INDEX + index).ok().flatten();
            field.name.len() + value.map_or(0, <[u8]>::len) + FIELD_SYNTAX_BYTES
        };
        let mut json = Vec::with_capacity(self.fields.iter().enumerate().map(length).sum());
        for (index, field) in self.fields.iter().enumerate() {
            json.push(if index == 0 { b'{' } else { b',' });
            serde_json::to_writer(&mut json, &field.name)?;
            json.push(b':');
            write_json(field.column.kind, row, FIRST_SELECTOR_INDEX + index, &mut json)?;
        }
        json.push(b'}');
        Ok(json.into())
    }
}
