//! A key as a single string, which filters hash and row caches are keyed by.

use std::fmt;

use compact_str::{CompactString, ToCompactString};
use serde::{Deserialize, Serialize};

/// The first of the 256 code points that encode raw bytes in a binary key.
const BYTE_ESCAPES: u32 = 0x10_ff00;

/// A key as text. An integer, a UUID or a binary key has one spelling. A text key may have many, which
/// its [`Folding`](crate::folding::Folding) brings into one canonical form.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Key(CompactString);

impl Key {
    pub fn integer(value: impl Into<i128>) -> Self {
        Self(value.into().to_compact_string())
    }

    /// `fold_case` says that the column's collation ignores the case of ASCII letters.
    pub fn text(text: &str, fold_case: bool) -> Self {
        let mut canonical = CompactString::new(text);
        if fold_case {
            canonical.make_ascii_lowercase();
        }
        Self(canonical)
    }

    /// Bytes that aren't UTF-8 are escaped, and so are those that would read as an escape.
    pub fn binary(bytes: &[u8]) -> Self {
        let escape = |byte: &u8| char::from_u32(BYTE_ESCAPES + u32::from(*byte));
        let mut text = CompactString::default();
        for chunk in bytes.utf8_chunks() {
            for character in chunk.valid().chars() {
                if u32::from(character) < BYTE_ESCAPES {
                    text.push(character);
                } else {
                    text.extend(character.to_string().as_bytes().iter().filter_map(escape));
                }
            }
            text.extend(chunk.invalid().iter().filter_map(escape));
        }
        Self(text)
    }

    /// The key of one or more columns. Several parts are joined by `/`, with `%` and `/` percent-encoded
    /// within each.
    pub fn join(parts: impl IntoIterator<Item = Self>) -> Self {
        let mut parts = parts.into_iter();
        match (parts.next(), parts.next()) {
            (Some(only), None) => only,
            (first, second) => {
                let escape = |part: Self| part.0.replace('%', "%25").replace('/', "%2F");
                let escaped: Vec<_> = first.into_iter().chain(second).chain(parts).map(escape).collect();
                Self(escaped.join("/").into())
            }
        }
    }

    /// Joins each combination of one part per column. Returns `None` if there are more than `max_count`.
    pub fn join_combinations(mut columns: Vec<Vec<Self>>, max_count: usize) -> Option<Vec<Self>> {
        let count = columns.iter().map(Vec::len).fold(1, usize::saturating_mul);
        if count > max_count {
            return None;
        }
        if columns.len() == 1 {
            return columns.pop();
        }
        let join_combination = |mut index: usize| {
            let mut parts = Vec::with_capacity(columns.len());
            for candidates in &columns {
                parts.push(candidates[index % candidates.len()].clone());
                index /= candidates.len();
            }
            Self::join(parts)
        };
        Some((0..count).map(join_combination).collect())
    }

    /// Inverts [`Self::join`] for a key of `column_count` columns.
    pub fn split_parts(&self, column_count: usize) -> impl Iterator<Item = Self> {
        self.0.splitn(column_count, '/').map(move |part| match column_count {
            1 => Self(part.into()),
            _ => Self(part.replace("%2F", "/").replace("%25", "%").into()),
        })
    }

    pub(super) fn unescape_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.0.len());
        for character in self.0.chars() {
            match u32::from(character).checked_sub(BYTE_ESCAPES) {
                Some(byte) => bytes.push(byte as u8),
                None => bytes.extend(character.encode_utf8(&mut [0; 4]).as_bytes()),
            }
        }
        bytes
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn as_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }

    pub fn as_integer(&self) -> Option<i128> {
        self.0.parse().ok()
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn joined_parts_round_trip_and_a_single_part_is_not_escaped() {
        let join = |parts: &[&str]| Key::join(parts.iter().map(|part| Key::text(part, false)));
        assert_eq!([join(&["a/b%"]).as_str(), join(&["a", "b"]).as_str()], ["a/b%", "a/b"]);
        for parts in [&["a/b%2F"][..], &["a/b", "c"], &["a", "b/c"], &["%2F", "", "%25/"]] {
            let split: Vec<_> = join(parts).split_parts(parts.len()).map(|part| part.to_string()).collect();
            assert_eq!(split, parts);
        }
    }
}
