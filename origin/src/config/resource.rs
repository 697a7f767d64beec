//! One `[resources.NAME]` section.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Result, ensure};
use http::HeaderValue;
use nullgate_shared::content::has_directive;
use nullgate_shared::filter::FilterKind;
use nullgate_shared::folding::MAX_KEY_COLUMNS;
use nullgate_shared::key::Pattern;
use nullgate_shared::target::{MAX_NAME_BYTES, is_resource_name};
use serde::{Deserialize, Deserializer, Serialize};
use toml::Spanned;

use super::condition::Conditions;
use super::duration;
use super::resp::RespSettings;

/// Equal to the longest time for which a cached row may lag another program's update.
const MAX_STALENESS: Duration = Duration::from_secs(10);
const MAX_STALE_IF_ERROR: Duration = Duration::from_hours(24);
const MAX_TTL: Duration = Duration::from_hours(30 * 24);
const MAX_ALLOWED_VALUES: usize = 100;

/// The internal listener's own routes.
const RESERVED_NAMES: [&str; 4] = ["healthz", "readyz", "metrics", "status"];

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ResourceConfig {
    pub table: String,
    #[serde(deserialize_with = "deserialize_key_columns")]
    pub key: Vec<String>,
    /// Empty if the resource serves no rows, and only says which keys exist.
    #[serde(default)]
    pub columns: Vec<String>,
    #[serde(default)]
    pub writable: Vec<String>,
    #[serde(default)]
    pub public: bool,
    /// The templates of an application's URLs that ask for this key.
    #[serde(default)]
    pub guards: Vec<Spanned<String>>,
    pub min_key: Option<i128>,
    pub max_key: Option<i128>,
    pub pattern: Option<Pattern>,
    pub key_format: Option<KeyFormat>,
    pub soft_delete: Option<String>,
    #[serde(default, rename = "where")]
    pub conditions: Conditions,
    #[serde(default)]
    pub filter: FilterKind,
    #[serde(default = "default_error_rate")]
    pub error_rate: f64,
    #[serde(default, with = "duration")]
    pub max_staleness: Duration,
    #[serde(default, with = "duration")]
    pub stale_if_error: Duration,
    #[serde(default = "default_row_ttl", with = "duration")]
    pub row_ttl: Duration,
    #[serde(default = "default_absent_ttl", with = "duration")]
    pub absent_ttl: Duration,
    #[serde(default, deserialize_with = "deserialize_cache_control")]
    pub cache_control: Option<HeaderValue>,
    #[serde(default)]
    pub resp: RespSettings,
}

/// The format of a key column, where the schema does not determine it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum KeyFormat {
    /// A `CHAR(36)` for which no UUID is generated on insert.
    Text,
    /// A `BINARY(16)` filled by `UUID_TO_BIN(uuid, 1)`.
    SwappedUuid,
    /// A `BINARY(n)` that is written as hex digits.
    Hex,
}

fn deserialize_key_columns<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "`key` is the name of a column, or a list of names")]
    enum Names {
        One(String),
        Many(Vec<String>),
    }
    Ok(match Names::deserialize(deserializer)? {
        Names::One(name) => vec![name],
        Names::Many(names) => names,
    })
}

fn deserialize_cache_control<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<HeaderValue>, D::Error> {
    let value = HeaderValue::try_from(String::deserialize(deserializer)?).ok();
    match value.filter(|value| value.to_str().is_ok_and(|text| !text.trim().is_empty())) {
        None => Err(serde::de::Error::custom("`cache_control` is one line of ASCII, such as \"max-age=60\"")),
        valid => Ok(valid),
    }
}

fn default_row_ttl() -> Duration {
    Duration::from_hours(1)
}

fn default_absent_ttl() -> Duration {
    Duration::from_mins(2)
}

fn default_error_rate() -> f64 {
    0.0001
}

/// Whether `name` is a valid resource name that is not reserved.
pub fn is_available_name(name: &str) -> bool {
    is_resource_name(name) && !is_reserved_name(name)
}

pub fn is_reserved_name(name: &str) -> bool {
    RESERVED_NAMES.contains(&name)
}

impl ResourceConfig {
    /// A private, read-only resource with every default.
    pub fn new(table: &str, key: &str, columns: Vec<String>) -> Self {
        Self {
            table: table.to_owned(),
            key: vec![key.to_owned()],
            columns,
            writable: Vec::new(),
            public: false,
            guards: Vec::new(),
            min_key: None,
            max_key: None,
            pattern: None,
            key_format: None,
            soft_delete: None,
            conditions: Conditions::new(),
            filter: FilterKind::default(),
            error_rate: default_error_rate(),
            max_staleness: Duration::ZERO,
            stale_if_error: Duration::ZERO,
            row_ttl: default_row_ttl(),
            absent_ttl: default_absent_ttl(),
            cache_control: None,
            resp: RespSettings::default(),
        }
    }

    pub fn serves_rows(&self) -> bool {
        !self.columns.is_empty()
    }

    pub fn serves_rows_publicly(&self) -> bool {
        self.public && self.serves_rows()
    }

    /// Whether the edge may have a replica of this resource's filter.
    pub fn is_served_at_edge(&self) -> bool {
        self.serves_rows_publicly() || !self.guards.is_empty()
    }

    pub fn validate(&self, name: &str) -> Result<()> {
        ensure!(
            is_available_name(name),
            "a name starts with a letter, holds up to {MAX_NAME_BYTES} letters, digits, `_` and `-`, and is none of {}",
            RESERVED_NAMES.join(", ")
        );
        ensure!(
            (1..=MAX_KEY_COLUMNS).contains(&self.key.len()),
            "`key` names 1 to {MAX_KEY_COLUMNS} columns"
        );
        for (setting, columns) in [("key", &self.key), ("columns", &self.columns)] {
            let mut seen = HashSet::new();
            for column in columns {
                let is_new = seen.insert(column.to_lowercase());
                ensure!(is_new, "`{setting}` lists `{column}` twice");
            }
        }
        ensure!(self.serves_rows() || self.writable.is_empty(), "`writable` needs `columns`");
        let has_key_constraints = self.min_key.or(self.max_key).is_some() || self.pattern.is_some();
        ensure!(
            self.key.len() == 1 || !has_key_constraints,
            "`min_key`, `max_key` and `pattern` need a key of one column"
        );
        ensure!((1e-9..=0.1).contains(&self.error_rate), "`error_rate` must lie between 0.000000001 and 0.1");
        ensure!(self.max_staleness <= MAX_STALENESS, "`max_staleness` must be at most {MAX_STALENESS:?}");
        ensure!(self.stale_if_error <= MAX_STALE_IF_ERROR, "`stale_if_error` must be at most 24h");
        for (setting, ttl) in [("row_ttl", self.row_ttl), ("absent_ttl", self.absent_ttl)] {
            ensure!(
                (Duration::from_secs(1)..=MAX_TTL).contains(&ttl),
                "`{setting}` must lie between 1s and 30d"
            );
        }
        // These let a shared cache store the answer to a request with a token (RFC 9111, 3.5).
        let has_cache_directive =
            |name| self.cache_control.as_ref().is_some_and(|value| has_directive(value.as_bytes(), name));
        ensure!(
            self.public
                || has_cache_directive("private")
                || !["public", "s-maxage", "must-revalidate"].into_iter().any(has_cache_directive),
            "this `cache_control` lets shared caches keep rows that aren't `public`; use \"private, max-age=…\""
        );
        for (column, allowed) in &self.conditions {
            ensure!(
                (1..=MAX_ALLOWED_VALUES).contains(&allowed.as_slice().len()),
                "`where` needs 1 to {MAX_ALLOWED_VALUES} values for `{column}`"
            );
        }
        Ok(())
    }
}
