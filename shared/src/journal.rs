//! The journal: the changes to a filter since its snapshot, as a chain of entries.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize};

pub use crate::change::Change;
use crate::filter::DigestKind;

/// A random identifier. Unlike sequence numbers, these don't repeat after a Redis restore.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Id(pub u64);

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl From<Id> for String {
    fn from(id: Id) -> Self {
        id.to_string()
    }
}

impl TryFrom<String> for Id {
    type Error = std::num::ParseIntError;

    fn try_from(hex: String) -> Result<Self, Self::Error> {
        u64::from_str_radix(&hex, 16).map(Self)
    }
}

/// A filter's state: `generation` after `sequence` entries, the last of which has the id `entry`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    pub generation: Id,
    pub sequence: u64,
    pub entry: Id,
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "generation {} at entry {}", self.generation, self.sequence)
    }
}

impl Position {
    pub fn start(generation: Id) -> Self {
        Self { generation, sequence: 0, entry: generation }
    }
}

/// One batch of changes, in commit order. It applies only to a filter at the position `after`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub after: Position,
    pub id: Id,
    pub changes: Vec<Change>,
}

impl Entry {
    pub fn get_position(&self) -> Position {
        Position {
            generation: self.after.generation,
            sequence: self.after.sequence.wrapping_add(1),
            entry: self.id,
        }
    }
}

/// Consecutive entries merged for the edge, with one header and a digest for each key.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Delta {
    pub after: Position,
    pub end: Position,
    pub kind: DigestKind,
    #[serde(deserialize_with = "read_digests")]
    pub changes: Vec<Change<u64>>,
}

/// If this loop were inlined, V8 would optimise the entire reply deserializer, at 40 ms of CPU time.
#[inline(never)]
fn read_digests<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Change<u64>>, D::Error> {
    Vec::deserialize(deserializer)
}
