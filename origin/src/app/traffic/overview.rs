//! The traffic of all origins, as `/status/traffic` returns it to the status page and the commands.

use std::collections::BTreeMap;

use nullgate_shared::layer::Layer;
use nullgate_shared::top::{ClientCounts, MissedKey};
use serde::{Deserialize, Serialize};

use crate::app::status::GuardStatus;

/// Answers a second, by hop and layer. Zeros are left out.
pub type AnswerRates = BTreeMap<String, BTreeMap<Layer, f64>>;

#[derive(Debug, Serialize, Deserialize)]
pub struct Overview {
    /// In seconds since the Unix epoch, as are all times here.
    pub now: u64,
    /// How many origins are counted. Without a shared store, only the one that answers is.
    pub origins: usize,
    pub total: Rates,
    pub resources: BTreeMap<String, Rates>,
    pub last_flood: Option<Flood>,
    pub top: TopOverview,
    /// Since each origin started.
    pub guards: Vec<GuardStatus>,
    /// A second in which no origin ran is left out.
    pub history: Vec<(u64, AnswerRates)>,
}

/// Rates per second, averaged over the last few seconds.
#[derive(Debug, Serialize, Deserialize)]
pub struct Rates {
    pub condition: Condition,
    pub all: f64,
    /// Guarded requests and `BF.EXISTS` keys that were left to the application, and are in no layer's `answers`.
    pub passed_on: f64,
    /// Requests rejected by the rate limit, validation, a filter or a sentinel.
    pub turned_away: f64,
    pub shed: f64,
    pub table_reads: f64,
    /// Answers for which MySQL found no row.
    pub table_misses: f64,
    pub false_positives: f64,
    pub answers: AnswerRates,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Condition {
    Idle,
    Normal,
    Flood,
    FloodReachingMysql,
    Failing,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Flood {
    pub began: u64,
    /// Its last second so far.
    pub ended: u64,
    pub is_over: bool,
    /// The most refusals and absent keys in one second.
    pub peak: u64,
    /// The resource with the most of those in the peak second.
    pub resource: Option<String>,
    pub reached_mysql: bool,
}

/// Over the last minute, the highest counts first.
#[derive(Debug, Serialize, Deserialize)]
pub struct TopOverview {
    pub clients: Vec<TopClient>,
    pub keys: Vec<TopKey>,
    pub limited: Vec<Limited>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct TopClient {
    pub client: String,
    #[serde(flatten)]
    pub counts: ClientCounts,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct TopKey {
    #[serde(flatten)]
    pub key: MissedKey,
    pub misses: u64,
}

/// The 429s of one resource, or of the requests that named none.
#[derive(Debug, Serialize, Deserialize)]
pub struct Limited {
    pub resource: Option<String>,
    pub requests: u64,
}
