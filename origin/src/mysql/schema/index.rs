//! A table's indexes, and whether they support lookups and scans of a key.

use anyhow::Result;
use sqlx::MySqlConnection;

use super::column::Column;
use super::name::TableName;

#[derive(Debug)]
pub struct Index {
    is_unique: bool,
    parts: Vec<IndexPart>,
}

#[derive(Debug)]
struct IndexPart {
    /// `None` for an expression.
    column: Option<String>,
    /// Whether the index covers the whole value, and not a prefix of it.
    is_whole: bool,
    is_descending: bool,
}

/// A column that rows are sorted by.
#[derive(Debug, Clone)]
pub struct Sorted<C> {
    pub column: C,
    pub is_descending: bool,
}

impl Index {
    /// The B-trees that the optimiser may use, the primary key first.
    pub async fn read_all(sql: &mut MySqlConnection, table: &TableName) -> Result<Vec<Self>> {
        let query = sqlx::query_as(
            "SELECT SEQ_IN_INDEX = 1, NON_UNIQUE = 0, CAST(COLUMN_NAME AS CHAR), SUB_PART IS NULL, COLLATION <=> 'D' \
             FROM information_schema.STATISTICS \
             WHERE TABLE_SCHEMA = ? AND TABLE_NAME = ? AND INDEX_TYPE = 'BTREE' \
             /*!80000 AND IS_VISIBLE = 'YES' */ /*M! AND IGNORED = 'NO' */ \
             ORDER BY INDEX_NAME <> 'PRIMARY', INDEX_NAME, SEQ_IN_INDEX",
        );
        let parts = query.bind(&table.database).bind(&table.table).fetch_all(sql).await?;
        let mut indexes = Vec::new();
        for (is_first, is_unique, column, is_whole, is_descending) in parts {
            if is_first {
                indexes.push(Self { is_unique, parts: Vec::new() });
            }
            if let Some(index) = indexes.last_mut() {
                index.parts.push(IndexPart { column, is_whole, is_descending });
            }
        }
        Ok(indexes)
    }

    /// The columns that this index makes unique together, if it does.
    pub fn get_unique_columns(&self) -> Option<Vec<&str>> {
        let names = self.parts.iter().map(|part| part.column.as_deref().filter(|_| part.is_whole));
        names.collect::<Option<_>>().filter(|_| self.is_unique)
    }

    /// If this index makes `key` unique among the rows with given values in `fixed`, those of `fixed` that it has.
    pub(super) fn find_uniqueness_scope(&self, key: &[Column], fixed: &[Column]) -> Option<Vec<Column>> {
        let other_parts = self.parts.iter().filter(|part| part.find_sorted_column(key).is_none());
        let scope = other_parts.map(|part| Some(part.find_sorted_column(fixed)?.column));
        scope.collect::<Option<_>>().filter(|_| self.is_unique)
    }

    /// If MySQL can look up `key` with this index, given the values of `fixed`, those of `fixed` that precede it.
    pub(super) fn find_lookup_scope(&self, key: &[Column], fixed: &[Column]) -> Option<Vec<Column>> {
        let first_key_index = self.parts.iter().position(|part| part.find_column(key).is_some())?;
        self.parts[..first_key_index].iter().map(|part| part.find_column(fixed).cloned()).collect()
    }

    /// The columns of `key` in this index's order, if the index starts with all of them.
    pub(super) fn get_key_order(&self, key: &[Column]) -> Option<Vec<Sorted<Column>>> {
        self.parts.get(..key.len())?.iter().map(|part| part.find_sorted_column(key)).collect()
    }

    /// This index's columns, if they order the rows totally: it is unique, and none of them is nullable.
    pub(super) fn get_total_order(&self, columns: &[Column]) -> Option<Vec<Sorted<Column>>> {
        let find_non_null =
            |part: &IndexPart| part.find_sorted_column(columns).filter(|sorted| !sorted.column.nullable);
        self.parts.iter().map(find_non_null).collect::<Option<_>>().filter(|_| self.is_unique)
    }
}

#[cfg(test)]
impl Index {
    pub(super) fn from_unique_column(column: &Column) -> Self {
        let part = IndexPart { column: Some(column.name.clone()), is_whole: true, is_descending: false };
        Self { is_unique: true, parts: vec![part] }
    }
}

impl IndexPart {
    fn find_column<'a>(&self, columns: &'a [Column]) -> Option<&'a Column> {
        let name = self.column.as_ref()?;
        columns.iter().find(|column| column.is_named(name))
    }

    /// This part's entry in `columns` with its sort direction, unless only a prefix is indexed.
    fn find_sorted_column(&self, columns: &[Column]) -> Option<Sorted<Column>> {
        let column = self.find_column(columns).filter(|_| self.is_whole)?.clone();
        Some(Sorted { column, is_descending: self.is_descending })
    }
}
