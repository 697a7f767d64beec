//! Finding a table in a database, and the error for a missing one.

use anyhow::{Result, bail};
use sqlx::{AssertSqlSafe, MySqlConnection};

use super::name::{InaccessibleTable, MissingTable, TableName, lowercase_name};
use crate::mysql::errors::is_denied;
use crate::mysql::identifier::quote;

/// From 0 to 1. `usres` and `users` score 0.8, and `posts` and `wp_posts` 0.62.
const MIN_SIMILARITY: f64 = 0.6;

/// The tables and views that this account can see.
pub async fn list_tables(sql: &mut MySqlConnection, database: &str) -> Result<Vec<String>> {
    let query = sqlx::query_scalar(
        "SELECT CAST(TABLE_NAME AS CHAR) FROM information_schema.TABLES WHERE TABLE_SCHEMA = ? ORDER BY 1",
    );
    Ok(query.bind(database).fetch_all(sql).await?)
}

/// Returns `name` as the server spells it. Fails unless the binlog accurately shows every change to that table.
pub async fn find_table(sql: &mut MySqlConnection, name: &TableName) -> Result<TableName> {
    let query = sqlx::query_as(
        "SELECT CAST(TABLE_SCHEMA AS CHAR), CAST(TABLE_NAME AS CHAR), CAST(TABLE_TYPE AS CHAR), CAST(ENGINE AS CHAR) \
         FROM information_schema.TABLES WHERE TABLE_SCHEMA = ? AND TABLE_NAME = ?",
    );
    let found: Option<(_, _, String, Option<String>)> =
        query.bind(&name.database).bind(&name.table).fetch_optional(&mut *sql).await?;
    let Some((database, table, kind, engine)) = found else {
        return Err(build_missing_table_error(sql, name).await?);
    };
    match (kind.as_str(), engine.as_deref()) {
        (_, None) => bail!("it is a view, and a view's changes aren't in the binlog"),
        ("SEQUENCE", _) => bail!("it is a sequence"),
        ("SYSTEM VERSIONED", _) => {
            bail!("it is system-versioned, and the binlog shows its past rows like present ones")
        }
        (_, Some("InnoDB")) => Ok(TableName { database, table }),
        (_, Some(engine)) => bail!(
            "its engine, {engine}, has no transactions. `ALTER TABLE … ENGINE = InnoDB` converts it, and blocks its \
             writes meanwhile"
        ),
    }
}

/// Builds the error for a missing table. It advises a grant only if one could help and a typo is unlikely.
pub(super) async fn build_missing_table_error(
    sql: &mut MySqlConnection,
    name: &TableName,
) -> Result<anyhow::Error> {
    let probe = sqlx::raw_sql(AssertSqlSafe(format!("SELECT 1 FROM {} LIMIT 0", name.to_quoted())));
    let may_be_hidden = probe.execute(&mut *sql).await.is_err_and(|error| is_denied(&error.into()));
    let visible = list_tables(sql, &name.database).await?;
    let hint = find_similar_name(&name.table, &visible)
        .map_or_default(|similar| format!(". Did you mean {}?", quote(similar)));
    let inaccessible = InaccessibleTable(name.clone());
    Ok(match (may_be_hidden, hint.is_empty()) {
        (true, true) => inaccessible.into(),
        (true, false) => anyhow::anyhow!("{inaccessible}{hint} If not, grant the account SELECT on it."),
        (false, _) => MissingTable { name: name.clone(), hint }.into(),
    })
}

/// The entry of `names` that is most similar to `requested`, if it reaches `MIN_SIMILARITY`.
fn find_similar_name<'a>(requested: &str, names: &'a [String]) -> Option<&'a str> {
    let similarity = |name: &str| {
        strsim::normalized_damerau_levenshtein(&lowercase_name(requested), &lowercase_name(name))
    };
    let best = names.iter().max_by(|left, right| similarity(left).total_cmp(&similarity(right)))?;
    (similarity(best) >= MIN_SIMILARITY).then_some(best)
}
