//! A table's foreign keys, with their rules.

use std::collections::HashMap;

use anyhow::{Result, bail, ensure};
use sqlx::{AssertSqlSafe, MySqlConnection, Row};

use super::column_grants::can_read_every_column;
use super::name::{InaccessibleTable, TableName};
use crate::mysql::connection::Connection;
use crate::mysql::errors::is_denied;
use crate::mysql::lexer::{Lexer, Syntax, Token, is_any_keyword};
use crate::mysql::release::Product;

/// What a change to the parent does to the child's rows.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum ReferentialRule {
    #[default]
    NoAction,
    Cascade,
    SetNull,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Rules {
    pub on_update: ReferentialRule,
    pub on_delete: ReferentialRule,
}

/// One column of a foreign key.
pub(super) struct Reference {
    pub column: String,
    pub parent: TableName,
    pub parent_column: String,
    pub rules: Rules,
}

impl ReferentialRule {
    /// Parses by the first word. InnoDB has no `SET DEFAULT`, and treating it as `SET NULL` is safe.
    fn from_sql(words: &str) -> Self {
        match words.split(' ').next() {
            Some("CASCADE") => Self::Cascade,
            Some("SET") => Self::SetNull,
            _ => Self::NoAction,
        }
    }
}

/// Reads the columns of each foreign key of `child` that can change its rows.
pub(super) async fn read_references(
    connection: &mut Connection,
    child: &TableName,
) -> Result<Vec<Reference>> {
    let sql = &mut connection.sql;
    let mut rules = match connection.release.product {
        Product::Mysql => read_rules(sql, child).await?,
        Product::Mariadb => parse_rules(&read_table_definition(sql, child).await?),
    };
    rules.retain(|_, rules| *rules != Rules::default());
    if rules.is_empty() {
        return Ok(Vec::new());
    }
    // A grant on single columns hides the foreign keys of the others.
    ensure!(can_read_every_column(connection, child).await?, InaccessibleTable(child.clone()));
    let query = sqlx::query_as(
        "SELECT CAST(CONSTRAINT_NAME AS CHAR), CAST(COLUMN_NAME AS CHAR), CAST(REFERENCED_TABLE_SCHEMA AS CHAR), \
         CAST(REFERENCED_TABLE_NAME AS CHAR), CAST(REFERENCED_COLUMN_NAME AS CHAR) FROM information_schema.KEY_COLUMN_USAGE \
         WHERE TABLE_SCHEMA = ? AND TABLE_NAME = ? AND REFERENCED_TABLE_NAME IS NOT NULL \
         ORDER BY CONSTRAINT_NAME, ORDINAL_POSITION",
    );
    let columns: Vec<(String, _, _, _, _)> =
        query.bind(&child.database).bind(&child.table).fetch_all(&mut connection.sql).await?;
    ensure!(
        rules.keys().all(|name| columns.iter().any(|column| column.0 == *name)),
        InaccessibleTable(child.clone())
    );
    let reference = |(name, column, database, table, parent_column)| {
        Some(Reference {
            column,
            parent: TableName { database, table },
            parent_column,
            rules: *rules.get(&name)?,
        })
    };
    Ok(columns.into_iter().filter_map(reference).collect())
}

/// Reads the rules of each foreign key of `child` from `information_schema`, by constraint name.
async fn read_rules(sql: &mut MySqlConnection, child: &TableName) -> Result<HashMap<String, Rules>> {
    let query = sqlx::query_as(
        "SELECT CAST(CONSTRAINT_NAME AS CHAR), CAST(UPDATE_RULE AS CHAR), CAST(DELETE_RULE AS CHAR) \
         FROM information_schema.REFERENTIAL_CONSTRAINTS WHERE CONSTRAINT_SCHEMA = ? AND TABLE_NAME = ?",
    );
    let rows: Vec<(String, String, String)> =
        query.bind(&child.database).bind(&child.table).fetch_all(sql).await?;
    let rules = |(name, on_update, on_delete): (_, String, String)| {
        (
            name,
            Rules {
                on_update: ReferentialRule::from_sql(&on_update),
                on_delete: ReferentialRule::from_sql(&on_delete),
            },
        )
    };
    Ok(rows.into_iter().map(rules).collect())
}

/// Runs `SHOW CREATE TABLE`, which MariaDB allows any reader. It lists the rules only for accounts that may write.
async fn read_table_definition(sql: &mut MySqlConnection, table: &TableName) -> Result<String> {
    let statement =
        format!("SET STATEMENT sql_quote_show_create = 1 FOR SHOW CREATE TABLE {}", table.to_quoted());
    match sqlx::raw_sql(AssertSqlSafe(statement)).fetch_one(sql).await.map_err(anyhow::Error::from) {
        Err(error) if is_denied(&error) => bail!(InaccessibleTable(table.clone())),
        row => Ok(row?.try_get(1)?),
    }
}

/// Parses the rules of each foreign key from `SHOW CREATE TABLE` output, by constraint name.
fn parse_rules(definition: &str) -> HashMap<String, Rules> {
    let tokens: Vec<_> = Lexer::new(definition, Syntax::default()).collect();
    let mut rules = HashMap::new();
    for constraint in tokens.split(|token| is_any_keyword(token, "CONSTRAINT")).skip(1) {
        let [Token::QuotedName(name), Token::Word("FOREIGN"), rest @ ..] = constraint else { continue };
        let action = |change| {
            let action = rest.windows(3).find_map(|words| match words {
                [Token::Word("ON"), Token::Word(on), Token::Word(action)] if *on == change => Some(*action),
                _ => None,
            });
            action.map_or_default(ReferentialRule::from_sql)
        };
        rules.insert(name.clone(), Rules { on_update: action("UPDATE"), on_delete: action("DELETE") });
    }
    rules
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_are_parsed_despite_keywords_in_names_and_comments() {
        let rules = parse_rules(
            "CREATE TABLE `t` (`a` timestamp ON UPDATE current_timestamp() COMMENT 'CONSTRAINT `x` FOREIGN', \
             CONSTRAINT `ON DELETE CASCADE` FOREIGN KEY (`a`,`b`) REFERENCES `p` (`a`,`b`) ON UPDATE SET NULL, \
             CONSTRAINT `y``` FOREIGN KEY (`c`) REFERENCES `p` (`c`) ON DELETE CASCADE ON UPDATE NO ACTION, \
             CONSTRAINT `z` CHECK (`c` > 0)) ENGINE=InnoDB",
        );
        let expected = [
            (
                "ON DELETE CASCADE".to_owned(),
                Rules { on_update: ReferentialRule::SetNull, on_delete: ReferentialRule::NoAction },
            ),
            (
                "y`".to_owned(),
                Rules { on_update: ReferentialRule::NoAction, on_delete: ReferentialRule::Cascade },
            ),
        ];
        assert_eq!(rules, expected.into());
    }
}
