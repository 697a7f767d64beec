//! What a server reports of when a table last changed, including changes that its binlog lacks.

use serde::{Deserialize, Serialize};

/// Changes with a table's rows or definition. The default represents a missing table.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableVersion {
    /// In whole seconds since the Unix epoch, as is `updated_at`. DDL sets it.
    pub created_at: Option<i64>,
    /// `None` from a restart or some DDL until the next write.
    pub updated_at: Option<i64>,
    /// MariaDB's `TRUNCATE` changes neither time.
    pub is_empty: bool,
    /// Nor does truncating or exchanging a partition. `None` unless the table is partitioned.
    pub partitioned_row_estimate: Option<u64>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableStats {
    pub version: TableVersion,
    /// Whether a time is so recent that a further write may leave it unchanged.
    pub is_recent: bool,
    /// It includes uncommitted rows, drifts with rollbacks, and is recomputed in the background.
    pub row_estimate: u64,
}

impl TableStats {
    /// The version, unless a later write could leave it unchanged.
    pub fn get_final_version(&self) -> Option<TableVersion> {
        (!self.is_recent).then_some(self.version)
    }
}
