//! The keys that a caller may mean by a value. The value has a row if any candidate has one.

use std::borrow::Cow;
use std::ops::Range;

use nullgate_shared::key::{ColumnRule, Key, KeyKind, KeyRule};
use percent_encoding::percent_decode;

use super::key_encoding::KeyEncoding;
use crate::mysql::schema::column::Kind;
use crate::mysql::schema::table_key::TableKey;

pub enum KeyInput<'a> {
    /// A key of one column, or the parts of a composite key joined by `/`.
    Scalar(KeyPart<'a>),
    Array(Vec<KeyPart<'a>>),
}

pub enum KeyPart<'a> {
    String(Cow<'a, [u8]>),
    /// The JSON literal, which no float has rounded.
    Number(&'a str),
}

/// The messages continue a sentence whose subject is the input.
#[derive(Debug, thiserror::Error)]
pub enum KeyInputError {
    #[error("is an array, but the key has one column; send a string or a number")]
    UnexpectedArray,
    #[error("must have {expected} parts, one for each key column, but its part count is {actual}")]
    PartCount { expected: usize, actual: usize },
    #[error("is not UTF-8, but its column holds text")]
    NotUtf8,
    #[error(
        "exceeds the request's limit on candidate keys, which each ambiguous part multiplies; send fewer keys"
    )]
    TooManyCandidates,
}

/// The candidate keys of several values, in one list.
#[derive(Default)]
pub struct CandidateKeys {
    keys: Vec<Key>,
    /// For each value, the index in `keys` after its last candidate.
    ends: Vec<usize>,
}

impl CandidateKeys {
    pub fn as_slice(&self) -> &[Key] {
        &self.keys
    }

    /// The range of each value's candidates in [`Self::as_slice`]. It is empty for a value that is invalid.
    pub fn iter_ranges(&self) -> impl Iterator<Item = Range<usize>> {
        let starts = std::iter::once(&0).chain(&self.ends);
        starts.zip(&self.ends).map(|(start, end)| *start..*end)
    }

    /// Appends a value with at most `max_count` distinct candidates, the literal one first. It has none if `rule`
    /// rejects a part. After an error, nothing is appended.
    pub fn push_value(
        &mut self,
        input: &KeyInput,
        rule: &KeyRule,
        table_key: &TableKey,
        max_count: usize,
    ) -> Result<(), KeyInputError> {
        match input.parse_unambiguous(rule).filter(|_| max_count > 0) {
            Some(key) => self.keys.push(key),
            None => self.keys.extend(input.list_candidates(rule, table_key, max_count)?),
        }
        self.ends.push(self.keys.len());
        Ok(())
    }
}

impl KeyInput<'_> {
    /// The key, if the input has the form of a URL and no [`KeyEncoding`] can yield another. It allocates nothing.
    fn parse_unambiguous(&self, rule: &KeyRule) -> Option<Key> {
        let (Self::Scalar(part), Some(column)) = (self, rule.get_single_column()) else { return None };
        match (column.kind, part) {
            (KeyKind::Binary { .. }, _) | (KeyKind::Text { .. }, KeyPart::Number(_)) => None,
            _ => column.parse(part.as_bytes()).ok(),
        }
    }

    fn list_candidates(
        &self,
        rule: &KeyRule,
        table_key: &TableKey,
        max_count: usize,
    ) -> Result<Vec<Key>, KeyInputError> {
        let parts = self.split_parts(rule.get_column_count())?;
        let columns = rule.0.iter().zip(&table_key.columns);
        let candidates =
            parts.iter().zip(columns).map(|(part, (rule, key))| part.parse(rule, key.column.kind));
        Key::join_combinations(candidates.collect::<Result<_, _>>()?, max_count)
            .ok_or(KeyInputError::TooManyCandidates)
    }

    fn split_parts(&self, column_count: usize) -> Result<Vec<PartTexts>, KeyInputError> {
        let parts: Vec<_> = match (self, column_count) {
            (Self::Array(_), 1) => return Err(KeyInputError::UnexpectedArray),
            (Self::Array(parts), _) => parts.iter().map(PartTexts::from).collect(),
            (Self::Scalar(KeyPart::String(joined)), 2..) => {
                joined.split(|byte| *byte == b'/').map(PartTexts::from_segment).collect()
            }
            (Self::Scalar(part), _) => vec![part.into()],
        };
        if parts.len() != column_count {
            return Err(KeyInputError::PartCount { expected: column_count, actual: parts.len() });
        }
        Ok(parts)
    }
}

impl<'a> From<&'a [u8]> for KeyPart<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        Self::String(bytes.into())
    }
}

impl KeyPart<'_> {
    fn as_bytes(&self) -> &[u8] {
        match self {
            Self::String(bytes) => bytes,
            Self::Number(literal) => literal.as_bytes(),
        }
    }
}

/// The texts that one part of the input may stand for, the literal one first.
struct PartTexts {
    texts: Vec<Vec<u8>>,
    is_number: bool,
}

impl From<&KeyPart<'_>> for PartTexts {
    fn from(part: &KeyPart) -> Self {
        Self { texts: vec![part.as_bytes().to_vec()], is_number: matches!(part, KeyPart::Number(_)) }
    }
}

impl PartTexts {
    /// A segment of a joined key is literal, or percent-encoded as in a URL, which is how it holds a slash.
    fn from_segment(segment: &[u8]) -> Self {
        Self { texts: vec![segment.into(), percent_decode(segment).collect()], is_number: false }
    }

    fn parse(&self, rule: &ColumnRule, column_kind: Kind) -> Result<Vec<Key>, KeyInputError> {
        let encoding = match rule.kind {
            KeyKind::Integer { .. } => Some(KeyEncoding::Integer),
            KeyKind::Uuid { .. } => {
                Some(KeyEncoding::Uuid { is_swapped: column_kind == Kind::Uuid { swapped: true } })
            }
            KeyKind::Hex { .. } => Some(KeyEncoding::Hex),
            KeyKind::Text { .. } | KeyKind::Binary { .. } if self.is_number => Some(KeyEncoding::Integer),
            KeyKind::Binary { .. } => Some(KeyEncoding::Base64),
            // In the caller's own character set, it may match a row.
            KeyKind::Text { .. } if str::from_utf8(&self.texts[0]).is_err() => {
                return Err(KeyInputError::NotUtf8);
            }
            KeyKind::Text { .. } => None,
        };
        let decoded =
            self.texts.iter().flat_map(|text| encoding.map_or_default(|encoding| encoding.decode(text)));
        let mut keys = Vec::new();
        for key in self.texts.iter().cloned().chain(decoded).filter_map(|text| rule.parse(text).ok()) {
            if !keys.contains(&key) {
                keys.push(key);
            }
        }
        Ok(keys)
    }
}
