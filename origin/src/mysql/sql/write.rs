//! INSERT, UPDATE and DELETE, each in a transaction that is rolled back if a value doesn't fit its column.

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use nullgate_shared::key::{Key, KeyRule};
use sqlx::mysql::MySqlQueryResult;
use sqlx::{AssertSqlSafe, Connection as _, Executor, MySqlConnection, Row, SqlSafeStr};
use uuid::Uuid;

use super::local_time;
use super::projection::Projection;
use super::row_test::{self, RowCondition};
use super::write_fault::{self, WriteFault};
use crate::model::cache::LookupKind;
use crate::mysql::Pool;
use crate::mysql::identifier::quote;
use crate::mysql::release::Product;
use crate::mysql::schema::column::Column;
use crate::mysql::schema::key_column::KeyColumn;
use crate::mysql::schema::value::{Param, build_arguments, get_placeholder};

pub type Values = Vec<(Column, Param)>;

pub enum Write {
    Create(Values),
    Update(Key, Values),
    Delete(Key),
}

pub struct Written {
    pub key: Key,
    /// `None` if the row is now deleted, or hidden by `soft_delete` or `where`.
    pub row: Option<Bytes>,
}

impl Write {
    /// Executes and commits the write. After an outer error it may or may not be committed. After an inner
    /// one, it is not.
    pub(in crate::mysql) async fn commit(
        mut self,
        pool: &Pool,
        projection: &Projection,
        rule: &KeyRule,
    ) -> Result<Result<Written, WriteFault>> {
        pool.run(async |connection| {
            if let (Product::Mariadb, Self::Create(values) | Self::Update(_, values)) =
                (connection.release.product, &mut self)
                && let Err(fault) = local_time::convert_timestamps(&mut connection.sql, values).await?
            {
                return Ok(Err(fault));
            }
            let mut transaction = connection.sql.begin().await?;
            let request_columns = match &self {
                Self::Create(values) | Self::Update(_, values) => {
                    values.iter().map(|(column, _)| column.name.clone()).collect()
                }
                Self::Delete(_) => Vec::new(),
            };
            let mut statements =
                Statements { sql: &mut transaction, projection, rule, request_columns: &request_columns };
            let outcome = match self {
                Self::Create(values) => statements.create(values).await,
                Self::Update(key, values) => statements.update(key, values).await,
                Self::Delete(key) => statements.delete(key).await,
            };
            let error = match outcome {
                Ok(written) => return Ok(transaction.commit().await.map(|()| Ok(written))?),
                Err(error) => error,
            };
            // The connection returns to the pool, so it must keep no lock or changed setting.
            transaction.rollback().await?;
            connection.sql.execute("SET time_zone = '+00:00'").await?;
            match error.downcast() {
                Ok(fault) => Ok(Err(fault)),
                Err(error) => {
                    write_fault::from_error(&projection.table, &request_columns, &error).map(Err).ok_or(error)
                }
            }
        })
        .await
    }
}

struct Statements<'a> {
    sql: &'a mut MySqlConnection,
    projection: &'a Projection,
    rule: &'a KeyRule,
    /// The columns that the request names.
    request_columns: &'a [String],
}

impl Statements<'_> {
    async fn create(&mut self, mut values: Values) -> Result<Written> {
        let table = &self.projection.table;
        for key in &table.key.columns {
            if find_key_value(key, &values).is_some() || key.column.auto_increment {
                continue;
            }
            // A UUID within a key of several columns is most likely another table's.
            if !(key.generates_uuids && table.key.get_single_column().is_some()) {
                bail!(WriteFault::from_columns(
                    &[key.column.name.as_str()],
                    "the key must be given, and writable"
                ));
            }
            let generated_key = Key::text(&Uuid::now_v7().to_string(), true);
            values.push((key.column.clone(), key.to_param(&generated_key)));
        }
        let statement = build_insert(self.projection, values.iter().map(|(column, _)| column));
        let insert_id =
            self.execute(statement, values.iter().map(|(_, value)| value.clone())).await?.last_insert_id();

        let get_stored = |key: &KeyColumn| match find_key_value(key, &values) {
            None | Some(Param::Null | Param::Integer(0)) if key.column.auto_increment => {
                Param::Integer(insert_id.into())
            }
            value => value.cloned().unwrap_or(Param::Null),
        };
        self.read_back(table.key.columns.iter().map(get_stored).collect()).await
    }

    async fn update(&mut self, key: Key, values: Values) -> Result<Written> {
        // A write to the column that hides a row may be meant to restore it.
        self.lock_row(&key, |test| values.iter().all(|(column, _)| column.index != test.column.index))
            .await?;
        let table_key = &self.projection.table.key;
        let old_key: Vec<_> = table_key.to_params(&key).collect();
        if !values.is_empty() {
            let statement = build_update(self.projection, values.iter().map(|(column, _)| column));
            self.execute(statement, values.iter().map(|(_, value)| value.clone()).chain(old_key.clone()))
                .await?;
        }
        let get_stored = |(column, old)| find_key_value(column, &values).cloned().unwrap_or(old);
        self.read_back(table_key.columns.iter().zip(old_key).map(get_stored).collect()).await
    }

    /// Runs an UPDATE instead if the resource has `soft_delete`.
    async fn delete(&mut self, key: Key) -> Result<Written> {
        self.lock_row(&key, |_| true).await?;
        let params: Vec<_> = self.projection.table.key.to_params(&key).collect();
        self.execute(build_delete(self.projection), params).await?;
        Ok(Written { key, row: None })
    }

    /// Locks the row of `key`. Fails with [`WriteFault::NoRow`] unless it satisfies the conditions that
    /// `applies` selects.
    async fn lock_row(&mut self, key: &Key, applies: impl Fn(&RowCondition) -> bool) -> Result<()> {
        let table = &self.projection.table;
        let condition =
            row_test::join_conditions(self.projection.conditions.iter().filter(|test| applies(test)));
        let statement = format!(
            "SELECT 1 FROM {} {} AND {condition} FOR UPDATE",
            table.format_aliased(),
            build_key_clause(self.projection)
        );
        let query = sqlx::query_with(AssertSqlSafe(statement), build_arguments(table.key.to_params(key))?);
        if query.fetch_optional(&mut *self.sql).await?.is_some() {
            return Ok(());
        }
        bail!(WriteFault::NoRow)
    }

    /// Executes `statement` in the server's time zone. Fails with a [`WriteFault`] if MySQL warns about a value.
    async fn execute(
        &mut self,
        statement: String,
        params: impl IntoIterator<Item = Param>,
    ) -> Result<MySqlQueryResult> {
        // Defaults, triggers and `NOW()` must fill a DATETIME as they do for the table's other writers.
        self.sql.execute("SET time_zone = @@global.time_zone").await?;
        let result = sqlx::query_with(AssertSqlSafe(statement), build_arguments(params)?)
            .execute(&mut *self.sql)
            .await?;
        // The key's unique index may have changed since the schema was read.
        ensure!(result.rows_affected() <= 1, "the key matches {} rows", result.rows_affected());
        // Even in strict mode, MySQL rounds a DECIMAL and truncates a DATE with only a note.
        for warning in self.sql.fetch_all("SHOW WARNINGS; SET time_zone = '+00:00'").await? {
            let (number, message) = (warning.try_get::<u32, _>(1)? as u16, warning.try_get(2)?);
            if let Some(fault) =
                write_fault::from_warning(&self.projection.table, self.request_columns, number, message)
            {
                bail!(fault);
            }
        }
        Ok(result)
    }

    /// Reads the written row. Fails if a lookup of `stored_key` would not find it, so that it is never committed.
    async fn read_back(&mut self, stored_key: Vec<Param>) -> Result<Written> {
        let table_key = &self.projection.table.key;
        let names: Vec<_> = table_key.columns.iter().map(|key| key.column.name.as_str()).collect();
        let build_key_fault = |reason: &str| WriteFault::from_columns(&names, reason);
        let key = table_key
            .decode_spelling(&stored_key)
            .with_context(|| build_key_fault("the key must be text or a number"))?;
        self.rule
            .parse(&self.rule.get_raw_parts(&key))
            .map_err(|invalid| build_key_fault(&invalid.to_string()))?;
        let row = self
            .projection
            .select_rows(self.sql, LookupKind::Row, std::slice::from_ref(&key))
            .await?
            .remove(&key);
        if row.is_none() {
            match self.lock_row(&key, |_| false).await {
                Err(error) if error.is::<WriteFault>() => {
                    bail!(build_key_fault("MySQL would store a different key"))
                }
                outcome => outcome?,
            }
        }
        Ok(Written { key, row })
    }
}

fn find_key_value<'v>(key: &KeyColumn, values: &'v Values) -> Option<&'v Param> {
    values.iter().find(|(column, _)| column.index == key.column.index).map(|(_, value)| value)
}

/// Matches at most one row. Rows outside the key's scope may have the same key.
fn build_key_clause(projection: &Projection) -> String {
    let equality = projection.table.key.build_equality(|_, column| column.get_placeholder().to_owned());
    format!("WHERE {equality} AND {}", projection.build_scope_condition())
}

/// It also sets the columns of the key's scope, so that the key finds the new row and no other.
fn build_insert<'a>(projection: &Projection, columns: impl Iterator<Item = &'a Column>) -> String {
    let scope_values = projection
        .conditions
        .iter()
        .filter_map(|condition| Some((quote(&condition.column.name), condition.scope_value.as_deref()?)));
    let (names, values): (Vec<_>, Vec<_>) =
        columns.map(|column| (quote(&column.name), get_placeholder(column))).chain(scope_values).unzip();
    format!(
        "INSERT INTO {} ({}) VALUES ({})",
        projection.table.name.to_quoted(),
        names.join(", "),
        values.join(", ")
    )
}

fn build_update<'a>(projection: &Projection, columns: impl Iterator<Item = &'a Column>) -> String {
    let assignments: Vec<_> =
        columns.map(|column| format!("{} = {}", column.format_aliased(), get_placeholder(column))).collect();
    format!(
        "UPDATE {} SET {} {}",
        projection.table.format_aliased(),
        assignments.join(", "),
        build_key_clause(projection)
    )
}

fn build_delete(projection: &Projection) -> String {
    let (table, key_clause) = (projection.table.format_aliased(), build_key_clause(projection));
    match projection.conditions.iter().find_map(|test| Some((&test.column, test.deleted_value?))) {
        Some((column, deleted_value)) => {
            format!("UPDATE {table} SET {} = {deleted_value} {key_clause}", column.format_aliased())
        }
        // MariaDB takes an alias only in this form.
        None => format!("DELETE t FROM {table} {key_clause}"),
    }
}

/// Prepares each kind of write, so that MySQL checks it and its privileges without running it.
pub(in crate::mysql) async fn prepare_all(sql: &mut MySqlConnection, projection: &Projection) -> Result<()> {
    let columns = || projection.writable.iter().map(|field| &field.column);
    for statement in
        [build_insert(projection, columns()), build_update(projection, columns()), build_delete(projection)]
    {
        sql.prepare(AssertSqlSafe(statement).into_sql_str()).await?;
    }
    Ok(())
}
