//! Foreign keys through which a change to another table changes this one, with no binlog event.

use std::collections::HashSet;

use anyhow::Result;
use serde::Serialize;

use super::column::{Column, is_same_column};
use super::foreign_key::{Reference, ReferentialRule, read_references};
use super::listing::build_missing_table_error;
use super::name::{InaccessibleTable, TableName};
use crate::mysql::connection::Connection;

/// A change to an ancestor table that can cascade to the table.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize)]
pub struct Cascade {
    pub ancestor: TableName,
    /// The index of the ancestor's column whose update cascades, or `None` for its deletes.
    pub column: Option<usize>,
    /// Whether the table can gain a key this way.
    pub changes_key: bool,
}

/// A change to a table that can happen without a binlog event for it.
#[derive(Clone, PartialEq, Eq, Hash)]
enum UnloggedChange {
    Delete,
    Update { column: Option<String>, changes_key: bool },
}

/// Finds every change to an ancestor that can cascade to `table`. `key` names the columns whose update can
/// add a key.
pub async fn find_cascades(
    connection: &mut Connection,
    table: &TableName,
    key: Vec<String>,
) -> Result<Vec<Cascade>> {
    let mut pending = vec![
        (table.clone(), UnloggedChange::Delete),
        (table.clone(), UnloggedChange::Update { column: None, changes_key: false }),
    ];
    for column in key {
        pending.push((table.clone(), UnloggedChange::Update { column: Some(column), changes_key: true }));
    }
    let mut visited = HashSet::new();
    let mut cascades = Vec::new();
    while let Some((child, effect)) = pending.pop() {
        if !visited.insert((child.clone(), effect.clone())) {
            continue;
        }
        for reference in read_references(connection, &child).await? {
            let Reference { column: own_column, parent: ancestor, parent_column, rules } = reference;
            let mut causes = Vec::new();
            match &effect {
                UnloggedChange::Delete if rules.on_delete == ReferentialRule::Cascade => {
                    causes.push(UnloggedChange::Delete)
                }
                UnloggedChange::Update { column, changes_key }
                    if column.as_ref().is_none_or(|name| is_same_column(name, &own_column)) =>
                {
                    if rules.on_delete == ReferentialRule::SetNull {
                        causes.push(UnloggedChange::Delete);
                    }
                    if rules.on_update != ReferentialRule::NoAction {
                        causes.push(UnloggedChange::Update {
                            column: Some(parent_column),
                            changes_key: *changes_key,
                        });
                    }
                }
                _ => {}
            }
            for cause in causes {
                let cascade = build_cascade(connection, &ancestor, &cause).await?;
                if !cascades.contains(&cascade) {
                    cascades.push(cascade);
                }
                pending.push((ancestor.clone(), cause));
            }
        }
    }
    Ok(cascades)
}

/// Resolves `cause`, a change to `ancestor`, to a column index. Fails if the account can't read `ancestor`.
async fn build_cascade(
    connection: &mut Connection,
    ancestor: &TableName,
    cause: &UnloggedChange,
) -> Result<Cascade> {
    // An inaccessible ancestor may have cascades of its own that would go undetected.
    let columns = Column::read_all(connection, &ancestor.database, &ancestor.table).await?;
    if columns.is_empty() {
        return Err(build_missing_table_error(&mut connection.sql, ancestor).await?);
    }
    let (column, changes_key) = match cause {
        UnloggedChange::Update { column: Some(name), changes_key } => {
            let column = columns
                .iter()
                .find(|column| column.is_named(name))
                .ok_or_else(|| InaccessibleTable(ancestor.clone()))?;
            (Some(column.index), *changes_key)
        }
        _ => (None, false),
    };
    Ok(Cascade { ancestor: ancestor.clone(), column, changes_key })
}
