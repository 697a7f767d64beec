//! One change to the set of a table's keys.

use serde::{Deserialize, Serialize};

use crate::key::Key;

/// `K` is a canonical key or its digest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Change<K = Key> {
    #[serde(rename = "+")]
    Add(K),
    #[serde(rename = "-")]
    Remove(K),
}

impl Change {
    pub fn key(&self) -> &Key {
        let (Self::Add(key) | Self::Remove(key)) = self;
        key
    }

    pub fn is_add(&self) -> bool {
        matches!(self, Self::Add(_))
    }
}
