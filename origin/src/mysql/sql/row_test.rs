//! Which of a table's rows count as existing: those that `soft_delete` doesn't mark and `where` matches.

use anyhow::{Result, bail, ensure};

use crate::config::{AllowedValues, Literal, ResourceConfig};
use crate::mysql::schema::column::{Column, Kind};
use crate::mysql::schema::key_scope::KeyScope;
use crate::mysql::schema::table::Table;

/// A condition on one column that a row must satisfy.
#[derive(Debug)]
pub struct RowCondition {
    pub column: Column,
    condition: String,
    /// For `soft_delete`: the SQL value that a delete writes to the column.
    pub deleted_value: Option<&'static str>,
    /// For a column of the key's scope: its only allowed value, as SQL.
    pub scope_value: Option<String>,
}

impl RowCondition {
    /// Builds the conditions of `soft_delete` and `where`.
    pub fn build_all(table: &Table, config: &ResourceConfig, scope: &KeyScope) -> Result<Vec<Self>> {
        let soft_delete =
            config.soft_delete.iter().map(|name| Self::from_soft_delete(table.get_column(name)?));
        let matching = config
            .conditions
            .iter()
            .map(|(name, allowed)| Self::from_allowed_values(table.get_column(name)?, allowed, scope));
        soft_delete.chain(matching).collect()
    }

    /// The condition that `column` doesn't mark the row as deleted. Fails if its type is unsupported.
    pub fn from_soft_delete(column: &Column) -> Result<Self> {
        let name = column.format_aliased();
        let is_timestamp = ["_at", "At", "_time", "Time"].iter().any(|suffix| column.name.ends_with(suffix));
        let (condition, deleted_value) = match column.kind {
            Kind::Integer { bits: 32.., .. } if is_timestamp => {
                (format!("COALESCE({name} = 0, TRUE)"), "UNIX_TIMESTAMP()")
            }
            Kind::Integer { .. } | Kind::Unsigned { .. } => (format!("COALESCE({name} = 0, TRUE)"), "1"),
            Kind::Date if column.nullable => (format!("{name} IS NULL"), "CURRENT_DATE()"),
            Kind::DateTime | Kind::Timestamp if column.nullable => (format!("{name} IS NULL"), "NOW()"),
            _ => bail!(
                "`soft_delete` names `{}`, which is neither an integer nor a date that may be NULL",
                column.name
            ),
        };
        Ok(Self { column: column.clone(), condition, deleted_value: Some(deleted_value), scope_value: None })
    }

    fn from_allowed_values(column: &Column, allowed: &AllowedValues, scope: &KeyScope) -> Result<Self> {
        let values: Vec<_> =
            allowed.as_slice().iter().map(|value| format_literal(column, value)).collect::<Result<_>>()?;
        let condition = format!("{} IN ({})", column.format_aliased(), values.join(", "));
        let scope_value = values.into_iter().next().filter(|_| scope.contains(column));
        Ok(Self { column: column.clone(), condition, deleted_value: None, scope_value })
    }
}

/// The SQL conjunction of `conditions`.
pub fn join_conditions<'a>(conditions: impl IntoIterator<Item = &'a RowCondition>) -> String {
    let conditions = conditions.into_iter().map(|row_condition| row_condition.condition.clone());
    conditions.reduce(|all, next| format!("{all} AND {next}")).unwrap_or_else(|| "TRUE".to_owned())
}

/// Formats `value` as SQL. Fails unless it has the type of `column`: MySQL would coerce it and match
/// unintended rows.
fn format_literal(column: &Column, value: &Literal) -> Result<String> {
    let Column { name, declared_type, .. } = column;
    Ok(match (column.kind, value) {
        (Kind::Integer { .. } | Kind::Unsigned { .. }, Literal::Integer(number)) => number.to_string(),
        (Kind::Integer { .. } | Kind::Unsigned { .. }, Literal::Boolean(flag)) => u8::from(*flag).to_string(),
        (Kind::Text, Literal::Text(text)) => {
            ensure!(
                column.parse_members().is_none_or(|members| members.contains(text)),
                "`where` asks for `{text}` in `{name}`, which is {declared_type}"
            );
            // In hex it stays text under any `sql_mode`, and is compared by the column's collation.
            format!("_utf8mb4 X'{}'", hex::encode(text))
        }
        (Kind::Integer { .. } | Kind::Unsigned { .. }, _) => bail!("`where` needs an integer for `{name}`"),
        (Kind::Text, _) => bail!("`where` needs a text in quotes for `{name}`"),
        _ => bail!("`where` names `{name}`, which is neither an integer, a text nor an ENUM"),
    })
}
