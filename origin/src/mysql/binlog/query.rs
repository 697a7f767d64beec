//! Reading a query event in the character set and the SQL mode of the session that sent it.

use std::borrow::Cow;
use std::collections::HashMap;

use anyhow::Result;
use mysql_common::binlog::events::QueryEvent;
use mysql_common::constants::SqlMode;
use mysql_common::io::ParseBuf;
use sqlx::AssertSqlSafe;

use super::event::Event;
use super::statement::Statement;
use crate::mysql::Pool;
use crate::mysql::identifier::quote;
use crate::mysql::lexer::Syntax;
use crate::mysql::release::Product;

/// Only a write in statement format is longer, and it then counts as opaque.
const MAX_STATEMENT_BYTES: usize = 1 << 20;
/// The ASCII code points that swe7 maps to letters.
const SWE7_LETTERS: &[u8] = br"@[\]^`{|}~";

pub(super) struct QueryReader {
    pool: Pool,
    product: Product,
    /// The character set of each collation, by the collation id that events contain.
    charsets: HashMap<u64, String>,
}

impl QueryReader {
    pub async fn new(pool: Pool, product: Product) -> Result<Self> {
        let table = match product {
            Product::Mysql => "COLLATIONS",
            // The other table lacks the collations that several character sets share.
            Product::Mariadb => "COLLATION_CHARACTER_SET_APPLICABILITY",
        };
        let query = sqlx::query_as(AssertSqlSafe(format!(
            "SELECT CAST(ID AS UNSIGNED), CAST(CHARACTER_SET_NAME AS CHAR) FROM information_schema.{table}"
        )));
        let charsets = pool.run(async |connection| Ok(query.fetch_all(&mut connection.sql).await?)).await?;
        Ok(Self { pool, product, charsets: charsets.into_iter().collect() })
    }

    /// Decodes and classifies the statement of `event`. It is opaque if either step fails.
    pub async fn read(&self, event: &Event) -> Result<Statement> {
        if event.is_truncated {
            return Ok(Statement::Opaque);
        }
        let query: QueryEvent = event.parse()?;
        // Nearly every transaction starts with this one.
        if query.query_raw() == b"BEGIN" {
            return Ok(Statement::Begin);
        }
        Ok(self.parse(&query).await.unwrap_or(Statement::Opaque))
    }

    async fn parse(&self, event: &QueryEvent<'_>) -> Option<Statement> {
        let (mode, collation_id) = find_session_settings(event.status_vars_raw())?;
        let text = self.decode(event.query_raw(), self.charsets.get(&collation_id.into())?).await?;
        Some(Statement::parse(&text, Syntax { product: self.product, mode }, &event.schema()))
    }

    async fn decode<'a>(&self, bytes: &'a [u8], charset: &str) -> Option<Cow<'a, str>> {
        match charset {
            _ if bytes.len() > MAX_STATEMENT_BYTES => None,
            "swe7" if bytes.iter().any(|byte| SWE7_LETTERS.contains(byte)) => None,
            _ if bytes.is_ascii() || charset.starts_with("utf8") => Some(String::from_utf8_lossy(bytes)),
            _ => self.convert(bytes, charset).await.ok()?.map(Cow::Owned),
        }
    }

    /// Has MySQL convert `bytes` from `charset`, since its mappings differ from other libraries'. Returns `None`
    /// if they are invalid, or if a letter has become a quote or a backslash, as a few do.
    async fn convert(&self, bytes: &[u8], charset: &str) -> Result<Option<String>> {
        let sql =
            format!("SELECT CONVERT(CONVERT(CAST(? AS BINARY) USING {}) USING utf8mb4)", quote(charset));
        let query = sqlx::query_scalar(AssertSqlSafe(sql)).bind(bytes.to_vec());
        let text: Option<String> =
            self.pool.run(async |connection| Ok(query.fetch_one(&mut connection.sql).await?)).await?;
        Ok(text.filter(|text| has_no_new_ascii(text, bytes)))
    }
}

/// The SQL mode and the client's collation id in a query event's `status_variables`. These have no lengths, so
/// each one that can precede the two must be known.
fn find_session_settings(status_variables: &[u8]) -> Option<(SqlMode, u16)> {
    const FLAGS: u8 = 0;
    const SQL_MODE: u8 = 1;
    const AUTO_INCREMENT: u8 = 3;
    const CHARSET: u8 = 4;
    const CATALOG: u8 = 6;
    /// MariaDB's `character_set_collations`, as pairs of two-byte ids.
    const DEFAULT_COLLATIONS: u8 = 131;
    let (mut input, mut mode) = (ParseBuf(status_variables), None);
    loop {
        let skipped_bytes = match input.checked_eat_u8()? {
            SQL_MODE => {
                mode = Some(SqlMode::from_bits_truncate(input.checked_eat_u64_le()?));
                0
            }
            CHARSET => return mode.zip(input.checked_eat_u16_le()),
            FLAGS | AUTO_INCREMENT => 4,
            CATALOG => input.checked_eat_u8()?.into(),
            DEFAULT_COLLATIONS => usize::from(input.checked_eat_u8()?) * 4,
            _ => return None,
        };
        input.checked_eat(skipped_bytes)?;
    }
}

/// Whether the ASCII characters of `converted` also occur in `original`, in the same order.
fn has_no_new_ascii(converted: &str, mut original: &[u8]) -> bool {
    for byte in converted.bytes().filter(u8::is_ascii) {
        let Some(index) = original.iter().position(|candidate| *candidate == byte) else { return false };
        original = &original[index + 1..];
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_charset_is_found_after_the_default_collations_of_mariadb_11() {
        let find_settings = |variable: &[u8]| {
            let (flags, mode, catalog) = ([0; 5], [1, 4, 0, 0, 0, 0, 0, 0, 0], b"\x06\x03std");
            find_session_settings(&[&flags[..], &mode, catalog, variable, &[4, 45, 0, 45, 0, 8, 0]].concat())
        };
        let expected = Some((SqlMode::MODE_ANSI_QUOTES, 45));
        assert_eq!(find_settings(&[]), expected);
        assert_eq!(find_settings(&[131, 2, 45, 0, 0, 9, 33, 0, 0, 8]), expected);
        assert_eq!(find_settings(&[200, 0]), None, "an unknown variable has an unknown length");
    }
}
