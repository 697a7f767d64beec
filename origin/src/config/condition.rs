//! The `where` setting: the values that a row must have in some columns to count as existing.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The allowed values by column name. A row must meet all conditions.
pub type Conditions = BTreeMap<String, AllowedValues>;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged, expecting = "`where` gives each column a text, an integer or a boolean, or a list of them")]
pub enum AllowedValues {
    One(Literal),
    AnyOf(Vec<Literal>),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Literal {
    Boolean(bool),
    Integer(i64),
    Text(String),
}

impl AllowedValues {
    pub fn as_slice(&self) -> &[Literal] {
        match self {
            Self::One(value) => std::slice::from_ref(value),
            Self::AnyOf(values) => values,
        }
    }
}
