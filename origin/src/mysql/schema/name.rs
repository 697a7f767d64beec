//! The name of a table.

use serde::Serialize;

use crate::mysql::identifier::quote;

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize)]
pub struct TableName {
    pub database: String,
    pub table: String,
}

impl TableName {
    pub fn to_quoted(&self) -> String {
        format!("{}.{}", quote(&self.database), quote(&self.table))
    }

    /// Whether this names `table` in `database`. `ignore_case` is the server's `lower_case_table_names`.
    pub fn matches(&self, database: &str, table: &str, ignore_case: bool) -> bool {
        let is_equal =
            |left: &str, right| left == right || (ignore_case && is_same_ignoring_case(left, right));
        is_equal(&self.table, table) && is_equal(&self.database, database)
    }
}

/// Lowercases `name` as MySQL does, mapping each character to exactly one.
fn lowercase_chars(name: &str) -> impl Iterator<Item = char> {
    name.chars().filter_map(|character| character.to_lowercase().next())
}

pub fn lowercase_name(name: &str) -> String {
    lowercase_chars(name).collect()
}

pub fn is_same_ignoring_case(left: &str, right: &str) -> bool {
    lowercase_chars(left).eq(lowercase_chars(right))
}

/// A table that this account can't read. MySQL doesn't tell it whether such a table exists.
#[derive(Debug, thiserror::Error)]
#[error("{} does not exist, or this account may not read all of it", .0.to_quoted())]
pub struct InaccessibleTable(pub TableName);

#[derive(Debug, thiserror::Error)]
#[error("{} is locked by another session", .0.to_quoted())]
pub struct LockedTable(pub TableName);

/// A table that doesn't exist, although the account's grants would show it.
#[derive(Debug, thiserror::Error)]
#[error("{} does not exist{hint}", name.to_quoted())]
pub struct MissingTable {
    pub name: TableName,
    pub hint: String,
}
