//! The expected layout of a table's rows in the binlog, and how an `ALTER` changes it.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use anyhow::Result;

use super::column::{Column, is_same_column};
use super::column_grants::can_read_every_column;
use super::name::TableName;
use crate::mysql::connection::Connection;

#[derive(Debug, Clone)]
pub struct RowLayout {
    /// The columns that this account may see, in order.
    pub columns: Vec<LoggedColumn>,
    /// The possible numbers of columns in a row event, including hidden ones.
    pub column_count: RangeInclusive<usize>,
    /// Whether `columns` has every column of the table.
    is_complete: bool,
}

#[derive(Debug, Clone)]
pub struct LoggedColumn {
    pub name: String,
    pub index: usize,
    /// `None` if the column is known only from the text of an `ALTER`.
    pub definition: Option<Column>,
}

/// What one clause of an `ALTER` does to the columns.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ColumnChange {
    Add {
        name: String,
        placement: Placement,
    },
    Drop(String),
    /// The column keeps its position unless there is a `placement`.
    Redefine {
        old: String,
        new: String,
        placement: Option<Placement>,
    },
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Placement {
    First,
    After(String),
    Last,
}

impl RowLayout {
    pub async fn read(connection: &mut Connection, name: &TableName) -> Result<Self> {
        let columns = Column::read_all(connection, &name.database, &name.table).await?;
        let min_count = columns.last().map_or(0, |last| last.index + 1);
        let to_logged = |column: Column| LoggedColumn {
            name: column.name.clone(),
            index: column.index,
            definition: Some(column),
        };
        let columns = columns.into_iter().map(to_logged).collect();
        if !can_read_every_column(connection, name).await? {
            return Ok(Self { columns, column_count: min_count..=usize::MAX, is_complete: false });
        }
        // Each expression in an index has a hidden column, after all others. So has each of MariaDB's hash indexes.
        let query = sqlx::query_scalar(
            "SELECT COUNT(*) FROM information_schema.STATISTICS \
             WHERE TABLE_SCHEMA = ? AND TABLE_NAME = ? AND (COLUMN_NAME IS NULL OR INDEX_TYPE = 'HASH')",
        );
        let hidden_count: i64 =
            query.bind(&name.database).bind(&name.table).fetch_one(&mut connection.sql).await?;
        Ok(Self { columns, column_count: min_count..=min_count + hidden_count as usize, is_complete: true })
    }

    pub fn get_definitions(&self) -> Vec<Column> {
        self.columns.iter().filter_map(|column| column.definition.clone()).collect()
    }

    pub fn find_index(&self, name: &str) -> Option<usize> {
        self.columns.iter().find(|column| is_same_column(&column.name, name)).map(|column| column.index)
    }

    /// The layout after the changes of one `ALTER`, or `None` if they name a column that isn't known.
    /// Like MySQL, it first drops and renames, and then positions columns in the order of the clauses.
    pub fn apply_changes(&self, changes: &[ColumnChange]) -> Option<Self> {
        // A column that this account can't see is a `None`.
        let mut row = vec![None; *self.column_count.start()];
        for column in &self.columns {
            row[column.index] = Some(column.clone());
        }
        let new_column =
            |name: &String| Some(LoggedColumn { name: name.clone(), index: 0, definition: None });
        let find = |row: &[Option<LoggedColumn>], name: &str| {
            row.iter().position(|slot| slot.as_ref().is_some_and(|slot| is_same_column(&slot.name, name)))
        };

        let mut dropped = Vec::new();
        for change in changes {
            match change {
                ColumnChange::Drop(name) => dropped.push(self.find_index(name)?),
                ColumnChange::Redefine { old, new, .. } => row[self.find_index(old)?] = new_column(new),
                ColumnChange::Add { .. } => {}
            }
        }
        dropped.sort_unstable();
        dropped.dedup();
        for index in dropped.into_iter().rev() {
            row.remove(index);
        }

        for change in changes {
            let (name, placement) = match change {
                ColumnChange::Add { name, placement } => (name, placement),
                ColumnChange::Redefine { new, placement: Some(placement), .. } => {
                    row.remove(find(&row, new)?);
                    (new, placement)
                }
                _ => continue,
            };
            match placement {
                Placement::First => row.insert(0, new_column(name)),
                Placement::After(other) => row.insert(find(&row, other)? + 1, new_column(name)),
                Placement::Last if self.is_complete => row.push(new_column(name)),
                // Its index is unknown, since columns that this account can't see may precede it.
                Placement::Last => {}
            }
        }

        // A new index may add hidden columns.
        let column_count = row.len()..=usize::MAX;
        let assign_index =
            |(index, column): (usize, Option<LoggedColumn>)| Some(LoggedColumn { index, ..column? });
        let columns = row.into_iter().enumerate().filter_map(assign_index).collect();
        Some(Self { columns, column_count, is_complete: self.is_complete })
    }

    /// The index in `later` of the column at `index`, if it was neither dropped nor redefined.
    pub fn map_index(&self, index: usize, later: &Self) -> Option<usize> {
        let name = &self.columns.iter().find(|column| column.index == index)?.name;
        let is_kept = |column: &&LoggedColumn| column.name == *name && column.definition.is_some();
        later.columns.iter().find(is_kept).map(|column| column.index)
    }

    /// Whether both layouts have the same column name at each index that both know.
    pub fn is_compatible_with(&self, other: &Self) -> bool {
        let other_names: HashMap<_, _> =
            other.columns.iter().map(|column| (column.index, &column.name)).collect();
        self.columns.iter().all(|column| {
            other_names.get(&column.index).is_none_or(|name| is_same_column(name, &column.name))
        })
    }
}
