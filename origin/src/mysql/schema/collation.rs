//! What a text key's character set can store, and which spellings its collation treats as equal.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use encoding_rs::WINDOWS_1252;
use nullgate_shared::folding::{CollationProbe, Folding, ProbeResult};
use nullgate_shared::journal::Id;
use sqlx::AssertSqlSafe;
use tokio::sync::Mutex;
use xxhash_rust::xxh3::xxh3_64;

use super::column::Column;
use crate::mysql::Pool;
use crate::mysql::identifier::quote;
use crate::mysql::release::Product;

/// The supported character sets. The binlog stores text in the column's own character set.
#[derive(Debug, Clone, Copy)]
enum Charset {
    Utf8mb4,
    Utf8mb3,
    Ascii,
    /// What MySQL calls latin1 is Windows-1252.
    Latin1,
}

/// MariaDB's collations for this language contract whole syllables, which the probe can't enumerate.
const UNSUPPORTED_LANGUAGE: &str = "myanmar";

pub const CHARSET_NAMES: &str = "utf8mb4, utf8mb3, ascii or latin1";

impl Charset {
    fn from_name(name: &str) -> Option<Self> {
        match name {
            "utf8mb4" => Some(Self::Utf8mb4),
            "utf8mb3" | "utf8" => Some(Self::Utf8mb3),
            "ascii" => Some(Self::Ascii),
            "latin1" => Some(Self::Latin1),
            _ => None,
        }
    }

    fn can_store(self, character: char) -> bool {
        match self {
            Self::Utf8mb4 => true,
            Self::Utf8mb3 => character.len_utf8() <= 3,
            Self::Ascii => character.is_ascii(),
            Self::Latin1 => {
                character.is_ascii() || (character <= '™' && !WINDOWS_1252.encode(&character.to_string()).2)
            }
        }
    }

    fn get_weight_unit_bytes(self) -> usize {
        if let Self::Utf8mb4 | Self::Utf8mb3 = self { 2 } else { 1 }
    }
}

#[derive(Debug)]
pub struct Collation {
    charset: Charset,
    /// The SQL for a parameter in this collation, so that a comparison can use the index.
    pub placeholder: String,
    pub folding: Arc<Folding>,
    /// `None` for the identity folding.
    pub folding_id: Option<Id>,
    /// Whether keys with one canonical form are always equal.
    pub is_exact: bool,
    /// Whether the case of every ASCII letter is ignored in every context. A name ending in `_ci` doesn't
    /// imply that: Turkish distinguishes `I` from `i`, and Czech `cH` from `ch`.
    pub ignores_case: bool,
}

impl Collation {
    /// Loads the collation of `column`. Returns `None` unless it is text in a supported character set.
    pub async fn load(pool: &Pool, column: &Column) -> Result<Option<Arc<Self>>> {
        // Probing takes a fraction of a second, and a product never redefines a collation name.
        static CACHE: Mutex<BTreeMap<(Product, String), Arc<Collation>>> = Mutex::const_new(BTreeMap::new());

        let Some((charset_name, name)) = &column.encoding else { return Ok(None) };
        let Some(charset) = Charset::from_name(charset_name) else { return Ok(None) };
        let cache_key = (pool.read_product().await?, name.clone());
        let mut cache = CACHE.lock().await;
        if !cache.contains_key(&cache_key) {
            // A bare `?` would take on the column's character set before it is converted.
            let placeholder = format!(
                "CONVERT(CONVERT(? USING utf8mb4) USING {}) COLLATE {}",
                quote(charset_name),
                quote(name)
            );
            cache.insert(cache_key.clone(), Arc::new(Self::probe(pool, charset, name, placeholder).await?));
        }
        Ok(cache.get(&cache_key).cloned())
    }

    /// Determines how the collation `name` compares text, by querying the server.
    async fn probe(pool: &Pool, charset: Charset, name: &str, placeholder: String) -> Result<Self> {
        let are_equal = async |left: &str, right: &str| {
            let query = sqlx::query_scalar(AssertSqlSafe(format!("SELECT {placeholder} = {placeholder}")));
            let query = query.bind(left.to_owned()).bind(right.to_owned());
            pool.run(async |connection| Ok(query.fetch_one(&mut connection.sql).await?)).await
        };
        let pairs = ('a'..='z').flat_map(|first| ('A'..='Z').flat_map(move |second| [first, second, '-']));
        let mixed_case: String = pairs.collect();
        let ignores_case = are_equal(&mixed_case, &mixed_case.to_lowercase()).await?;
        let trims_spaces = are_equal("a", "a ").await?;

        let ProbeResult { folding, is_exact } = if name.ends_with("_bin") {
            ProbeResult { folding: Folding::binary(trims_spaces), is_exact: true }
        } else if !name.contains(UNSUPPORTED_LANGUAGE)
            && let Some(result) = probe_weights(pool, charset, &placeholder, trims_spaces).await?
        {
            result
        } else {
            tracing::warn!("the weights of {name} can't be read, so MySQL is asked for every key in it");
            ProbeResult { folding: Folding::unknown(), is_exact: false }
        };
        let folding_id = (!folding.is_identity()).then(|| Id(xxh3_64(&folding.encode())));
        Ok(Self { charset, placeholder, folding: folding.into(), folding_id, is_exact, ignores_case })
    }

    pub fn can_store(&self, text: &str) -> bool {
        text.chars().all(|character| self.charset.can_store(character))
    }

    /// Decodes `stored`, a value from the binlog in the column's character set.
    pub fn decode<'a>(&self, stored: &'a [u8]) -> Cow<'a, str> {
        match self.charset {
            Charset::Latin1 => WINDOWS_1252.decode_without_bom_handling(stored).0,
            _ => String::from_utf8_lossy(stored),
        }
    }
}

/// Derives a folding from the collation's `WEIGHT_STRING`s. Returns `None` if they can't be interpreted.
async fn probe_weights(
    pool: &Pool,
    charset: Charset,
    placeholder: &str,
    trims_spaces: bool,
) -> Result<Option<ProbeResult>> {
    let probe = CollationProbe::new(|character| charset.can_store(character));
    let mut weight_strings = Vec::new();
    for text in probe.build_queries() {
        let query =
            sqlx::query_scalar(AssertSqlSafe(format!("SELECT WEIGHT_STRING({placeholder})"))).bind(text);
        let weights: Option<Vec<u8>> =
            pool.run(async |connection| Ok(query.fetch_one(&mut connection.sql).await?)).await?;
        weight_strings.push(weights.unwrap_or_default());
    }
    let derive = move || probe.derive_folding(&weight_strings, charset.get_weight_unit_bytes(), trims_spaces);
    Ok(tokio::task::spawn_blocking(derive).await?)
}
