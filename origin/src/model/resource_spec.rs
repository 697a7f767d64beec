//! A resource as an origin announces it. Configurations differ during a rollout, and the leader replicates
//! what any origin needs.

use nullgate_shared::filter::FilterKind;
use serde::{Deserialize, Serialize};

use crate::config::{Conditions, KeyFormat, ResourceConfig};

/// The settings of a resource that affect replication. Its JSON is part of the Redis layout.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ResourceSpec {
    pub name: String,
    table: String,
    key: Vec<String>,
    key_format: Option<KeyFormat>,
    filter: FilterKind,
    error_rate: f64,
    columns: Vec<String>,
    soft_delete: Option<String>,
    #[serde(default, rename = "where")]
    conditions: Conditions,
}

impl ResourceSpec {
    pub fn new(name: &str, config: &ResourceConfig) -> Self {
        Self {
            name: name.to_owned(),
            table: config.table.clone(),
            key: config.key.clone(),
            key_format: config.key_format,
            filter: config.filter,
            error_rate: config.error_rate,
            columns: config.columns.clone(),
            soft_delete: config.soft_delete.clone(),
            conditions: config.conditions.clone(),
        }
    }

    /// A configuration with these settings, and the defaults for all others.
    pub fn to_config(&self) -> ResourceConfig {
        ResourceConfig {
            key: self.key.clone(),
            key_format: self.key_format,
            filter: self.filter,
            error_rate: self.error_rate,
            soft_delete: self.soft_delete.clone(),
            conditions: self.conditions.clone(),
            ..ResourceConfig::new(&self.table, "", self.columns.clone())
        }
    }

    pub fn has_same_keys_as(&self, other: &Self) -> bool {
        (&self.table, &self.key, self.key_format) == (&other.table, &other.key, other.key_format)
    }
}
