//! What the JSON of a resource's rows depends on.

use anyhow::Result;
use nullgate_shared::journal::Id;

use crate::base::id;
use crate::config::ResourceConfig;
use crate::mysql::schema::column::{Column, Kind};
use crate::mysql::schema::table::Table;

/// JSON may escape a character as six bytes.
const MAX_BYTES_PER_CHARACTER: u64 = 6;
/// Enough for any number, time or UUID, and for the JSON punctuation around a field.
const FIELD_BYTES: u64 = 80;

#[derive(Debug)]
pub struct Shape {
    /// A fingerprint of the JSON's form, so that a row cached in another form is a miss.
    pub id: Id,
    /// The indexes of the columns that the response depends on. `None` means all, since the binlog may omit a
    /// virtual column.
    pub columns: Option<Vec<usize>>,
    /// An upper bound of a row's JSON, from the columns' types.
    pub max_row_bytes: u64,
}

impl Shape {
    pub fn new(table: &Table, config: &ResourceConfig) -> Result<Self> {
        let find = |name: &String| table.get_column(name);
        let served_columns: Vec<_> = config.columns.iter().map(find).collect::<Result<_>>()?;
        let mut id = id::compute_fingerprint(&(&config.columns, &config.soft_delete));
        if !config.conditions.is_empty() {
            id = id::compute_fingerprint(&(id, &config.conditions));
        }
        // An earlier release may have cached these with their leading zeros.
        if served_columns
            .iter()
            .any(|column| column.kind == Kind::Decimal && column.declared_type.contains("zerofill"))
        {
            id = id::compute_fingerprint(&(id, "unpadded"));
        }
        let condition_names = config.soft_delete.iter().chain(config.conditions.keys());
        let dependencies =
            served_columns.iter().copied().chain(condition_names.map(find).collect::<Result<Vec<_>>>()?);
        Ok(Self {
            id,
            columns: dependencies.map(|column| (!column.is_virtual).then_some(column.index)).collect(),
            max_row_bytes: served_columns.into_iter().map(compute_max_bytes).sum(),
        })
    }
}

fn compute_max_bytes(column: &Column) -> u64 {
    let max_chars = match column.kind {
        Kind::Text | Kind::Set | Kind::Json | Kind::Binary | Kind::Hex { .. } => {
            column.max_length.unwrap_or(u32::MAX.into())
        }
        _ => 0,
    };
    FIELD_BYTES + (column.name.len() as u64 + max_chars) * MAX_BYTES_PER_CHARACTER
}
