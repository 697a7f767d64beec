//! A resource's `resp` setting: its names in the Redis protocol.

use std::collections::HashMap;

use anyhow::{Result, bail, ensure};
use serde::Deserialize;

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RespSettings {
    filter_key: Option<String>,
    row_prefix: Option<String>,
    /// The value of a key with no row. `None` replies with nil.
    pub null_sentinel: Option<String>,
}

impl RespSettings {
    pub fn get_filter_key(&self, resource: &str) -> String {
        self.filter_key.clone().unwrap_or_else(|| resource.to_owned())
    }

    pub fn get_row_prefix(&self, resource: &str) -> String {
        self.row_prefix.clone().unwrap_or_else(|| format!("{resource}:"))
    }
}

/// Fails if a name is empty, or if two of `resources` share one.
pub(super) fn validate_names<'a>(
    resources: impl Iterator<Item = (&'a String, &'a RespSettings)>,
) -> Result<()> {
    let mut owners = HashMap::new();
    for (resource, settings) in resources {
        let names = [
            ("filter_key", settings.get_filter_key(resource)),
            ("row_prefix", settings.get_row_prefix(resource)),
        ];
        for (setting, name) in names {
            ensure!(!name.is_empty(), "[resources.{resource}]: `resp.{setting}` is empty");
            if let Some(owner) = owners.insert((setting, name.clone()), resource) {
                bail!("[resources.{resource}]: `resp.{setting}` is {name:?}, as is that of `{owner}`");
            }
        }
    }
    Ok(())
}
