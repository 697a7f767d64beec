//! What the audit knows of one resource. Its JSON is part of the Redis layout, so the next leader resumes from it.

use nullgate_shared::journal::Id;
use serde::{Deserialize, Serialize};

use super::table_stats::{TableStats, TableVersion};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct AuditState {
    pub logged: LoggedChanges,
    pub baseline: Option<Baseline>,
    /// The generation and the table's version at the start of the last complete pass.
    pub verified: Option<(Id, TableVersion)>,
    /// Set by a restart of MySQL, which clears the stats and so hides a run with the binlog off.
    pub needs_full_pass: bool,
    #[serde(flatten)]
    pub report: AuditReport,
}

/// Counters that increase whenever the binlog accounts for a change of the table's stats.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LoggedChanges {
    pub writes: u64,
    pub definitions: u64,
}

/// The last stats that the audit has processed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Baseline {
    pub stats: TableStats,
    /// As they were before the stats were read.
    pub logged: LoggedChanges,
    /// Whether an unlogged write was so recent that a further one may leave the stats unchanged.
    pub is_suspect: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AuditReport {
    pub checked: EntryCounts,
    pub mismatches: MismatchCounts,
    pub last_pass: Option<PassReport>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct EntryCounts {
    /// Keys of the table that were looked up in the filters.
    pub filter: u64,
    /// Cache entries that were compared with the table.
    pub cache: u64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MismatchCounts {
    pub filter: u64,
    pub cache: u64,
    /// Unlogged DDL.
    pub table: u64,
    /// Invalidations after new table stats that no comparison could confirm or rule out in time.
    pub unconfirmed: u64,
}

impl MismatchCounts {
    /// The number of confirmed mismatches.
    pub fn get_total(&self) -> u64 {
        self.filter + self.cache + self.table
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PassReport {
    /// In seconds since the Unix epoch.
    pub finished_at: u64,
    pub checked: EntryCounts,
    pub mismatch_count: u64,
}
