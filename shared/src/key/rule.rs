//! Parses and validates the keys of a resource.

use serde::{Deserialize, Serialize};

use super::column::{ColumnRule, InvalidKey, KeyKind};
use super::text::Key;

/// A rule for each of the key's columns, in order.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct KeyRule(pub Vec<ColumnRule>);

impl From<KeyKind> for KeyRule {
    fn from(kind: KeyKind) -> Self {
        Self(vec![kind.into()])
    }
}

impl KeyRule {
    pub fn get_column_count(&self) -> usize {
        self.0.len()
    }

    /// Returns the rule of a single-column key, or `None` for a composite key.
    pub fn get_single_column(&self) -> Option<&ColumnRule> {
        self.0.first().filter(|_| self.get_column_count() == 1)
    }

    /// Parses one raw value per column.
    pub fn parse(&self, raw_values: &[impl AsRef<[u8]>]) -> Result<Key, InvalidKey> {
        if raw_values.len() != self.get_column_count() {
            return Err(InvalidKey::Parts(self.get_column_count()));
        }
        if let Some(only) = self.get_single_column() {
            return only.parse(&raw_values[0]);
        }
        let parts = self.0.iter().zip(raw_values).enumerate().map(|(index, (column, raw_value))| {
            column.parse(raw_value).map_err(|cause| self.wrap_part_error(index, cause))
        });
        parts.collect::<Result<Vec<_>, _>>().map(Key::join)
    }

    /// Parses `text`, in which `/` separates the parts of a composite key.
    pub fn parse_joined(&self, text: &str) -> Result<Key, InvalidKey> {
        if self.get_single_column().is_some() {
            self.parse(&[text])
        } else {
            self.parse(&Vec::from_iter(text.split('/')))
        }
    }

    /// [`KeyKind::check_size`] for each part.
    pub fn check_size(&self, key: &Key) -> Result<(), InvalidKey> {
        if let Some(only) = self.get_single_column() {
            return only.kind.check_size(key);
        }
        self.0.iter().zip(key.split_parts(self.get_column_count())).enumerate().try_for_each(
            |(index, (column, part))| {
                column.kind.check_size(&part).map_err(|cause| self.wrap_part_error(index, cause))
            },
        )
    }

    /// Returns the bytes of each part of `key` as a caller sends them.
    pub fn get_raw_parts(&self, key: &Key) -> Vec<Vec<u8>> {
        let parts = self.0.iter().zip(key.split_parts(self.get_column_count()));
        parts.map(|(column, part)| column.kind.get_raw_bytes(&part).into_owned()).collect()
    }

    pub(crate) fn wrap_part_error(&self, index: usize, cause: InvalidKey) -> InvalidKey {
        match self.get_single_column() {
            Some(_) => cause,
            None => InvalidKey::InPart { number: index + 1, cause: cause.into() },
        }
    }
}
