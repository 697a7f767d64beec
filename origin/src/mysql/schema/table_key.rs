//! A resource's key, which is one column or several.

use anyhow::Result;
use nullgate_shared::folding::KeyFolding;
use nullgate_shared::key::{Key, KeyRule};
use serde::Serialize;

use super::key_column::{Identity, KeyColumn};
use super::value::Param;
use crate::config::ResourceConfig;

#[derive(Debug, Clone)]
pub struct TableKey {
    pub columns: Vec<KeyColumn>,
    /// Whether a unique index prevents any two rows of the table from having the same key.
    is_unique: bool,
    pub folding: KeyFolding,
}

/// The [`Identity`] of each column. Its JSON is part of the Redis layout.
#[derive(Serialize)]
#[serde(untagged)]
pub(super) enum Identities<'a> {
    One(Identity<'a>),
    Several(Vec<Identity<'a>>),
}

impl TableKey {
    pub fn new(columns: Vec<KeyColumn>, is_unique: bool) -> Self {
        let folding = KeyFolding::new(columns.iter().map(|column| column.folding.clone()).collect());
        Self { columns, is_unique, folding }
    }

    /// The key's only column, or `None` for a composite key.
    pub fn get_single_column(&self) -> Option<&KeyColumn> {
        self.columns.first().filter(|_| self.columns.len() == 1)
    }

    /// The key column whose index in the table is `index`, if any.
    pub fn find_column_at(&self, index: usize) -> Option<&KeyColumn> {
        self.columns.iter().find(|key| key.column.index == index)
    }

    pub(super) fn get_identity(&self) -> Identities<'_> {
        match self.get_single_column() {
            Some(only) => Identities::One(only.get_identity()),
            None => Identities::Several(self.columns.iter().map(KeyColumn::get_identity).collect()),
        }
    }

    /// Builds the validation rule from the columns' types and `config`.
    pub fn build_rule(&self, config: &ResourceConfig) -> Result<KeyRule> {
        self.columns.iter().map(|column| column.build_rule(config)).collect::<Result<_>>().map(KeyRule)
    }

    pub fn is_integer(&self) -> bool {
        self.get_single_column().is_some_and(KeyColumn::is_integer)
    }

    /// Whether no two rows can share a canonical key.
    pub fn is_exact(&self) -> bool {
        self.is_unique && self.columns.iter().all(KeyColumn::is_exact)
    }

    /// Whether `key` finds the same rows as every other spelling with its canonical form.
    pub fn represents_all_spellings(&self, key: &Key) -> bool {
        self.zip_parts(key).all(|(column, part)| column.represents_all_spellings(&part))
    }

    /// An SQL condition that is true while each column has the collation of its placeholder.
    pub fn build_collation_check(&self) -> String {
        self.columns.iter().map(KeyColumn::build_collation_check).collect::<Vec<_>>().join(" AND ")
    }

    /// The SQL condition that each column equals `operand(index in the key, column)`.
    pub fn build_equality(&self, operand: impl Fn(usize, &KeyColumn) -> String) -> String {
        let equals = |(index, column): (usize, &KeyColumn)| {
            format!("{} = {}", column.format_aliased(), operand(index, column))
        };
        self.columns.iter().enumerate().map(equals).collect::<Vec<_>>().join(" AND ")
    }

    /// Converts `key` to one parameter for each column.
    pub fn to_params(&self, key: &Key) -> impl Iterator<Item = Param> {
        self.zip_parts(key).map(|(column, part)| column.to_param(&part))
    }

    /// Converts the columns' `stored` values to a key without canonicalizing it. Returns `None` if any is NULL.
    pub fn decode_spelling(&self, stored: &[Param]) -> Option<Key> {
        if let Some(only) = self.get_single_column() {
            return only.decode_spelling(stored.first()?);
        }
        let parts = self.columns.iter().zip(stored).map(|(column, value)| column.decode_spelling(value));
        parts.collect::<Option<Vec<_>>>().map(Key::join)
    }

    /// Converts the columns' `stored` values to a canonical key. Returns `None` if any is NULL.
    pub fn decode_canonical_key(&self, stored: &[Param]) -> Option<Key> {
        Some(self.folding.canonicalize(&self.decode_spelling(stored)?).into_owned())
    }

    fn zip_parts(&self, key: &Key) -> impl Iterator<Item = (&KeyColumn, Key)> {
        self.columns.iter().zip(key.split_parts(self.columns.len()))
    }
}
