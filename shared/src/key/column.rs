//! Parses and validates the values of one key column.

use std::borrow::Cow;
use std::ops::RangeInclusive;

use regex_lite::Regex;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::text::Key;

/// The union of the ranges of all integer column types.
pub const ANY_INTEGER: RangeInclusive<i128> = i64::MIN as i128..=u64::MAX as i128;
/// The largest integer that JavaScript reads exactly.
pub const MAX_SAFE_INTEGER: i128 = (1 << 53) - 1;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ColumnRule {
    pub kind: KeyKind,
    /// The integers that are looked up. The column may be widened at any moment, so only the
    /// configuration narrows this.
    pub bounds: RangeInclusive<i128>,
    pub pattern: Option<Pattern>,
}

impl From<KeyKind> for ColumnRule {
    fn from(kind: KeyKind) -> Self {
        Self { kind, bounds: ANY_INTEGER, pattern: None }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum KeyKind {
    Integer {
        min: i128,
        max: i128,
    },
    /// `fold_case` is always true, and is part of the schema ids stored in Redis.
    Uuid {
        fold_case: bool,
    },
    Text {
        max_chars: usize,
        fold_case: bool,
    },
    Binary {
        max_bytes: usize,
    },
    /// A `BINARY(n)` as hex digits, in lower case in the key.
    Hex {
        byte_count: usize,
    },
}

impl KeyKind {
    pub fn folds_case(self) -> bool {
        matches!(self, Self::Hex { .. } | Self::Uuid { fold_case: true } | Self::Text { fold_case: true, .. })
    }

    /// Returns the bytes of `key` as a caller sends them.
    pub fn get_raw_bytes(self, key: &Key) -> Cow<'_, [u8]> {
        if let Self::Binary { .. } = self { key.unescape_bytes().into() } else { key.as_bytes().into() }
    }

    /// Rejects a key that is empty or too large for its column. Must run after the lookup: the column may
    /// just have been widened, and MySQL matches `bob` with any number of trailing spaces.
    pub fn check_size(self, key: &Key) -> Result<(), InvalidKey> {
        let (length, max_length, unit) = match self {
            Self::Integer { min, max }
                if key.as_integer().is_some_and(|value| value < min || value > max) =>
            {
                return Err(InvalidKey::OutOfRange { min, max });
            }
            Self::Integer { .. } | Self::Uuid { .. } | Self::Hex { .. } => return Ok(()),
            Self::Text { max_chars, .. } => (key.as_str().chars().count(), max_chars, "characters"),
            Self::Binary { max_bytes } => (key.unescape_bytes().len(), max_bytes, "bytes"),
        };
        (1..=max_length).contains(&length).ok_or(InvalidKey::Length { max_length, unit })
    }
}

/// Why an input is not a valid key. The messages never include the input.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum InvalidKey {
    #[error("the key must be a whole number in plain decimal, with no plus sign or leading zero")]
    NotAnInteger,
    #[error("the key must lie between {min} and {max}")]
    OutOfRange { min: i128, max: i128 },
    #[error("the key must be a UUID in the form 01234567-89ab-cdef-0123-456789abcdef")]
    NotAUuid,
    #[error("the key must be {digit_count} hex digits")]
    NotHex { digit_count: usize },
    #[error("the key must be 1 to {max_length} {unit} long")]
    Length { max_length: usize, unit: &'static str },
    #[error("the key must be UTF-8, percent-encoded")]
    NotUtf8,
    #[error("the key must match the pattern {0}")]
    Pattern(String),
    #[error("the key must have {0} parts, with `/` between them")]
    Parts(usize),
    #[error("part {number}: {cause}")]
    InPart { number: usize, cause: Box<Self> },
}

impl ColumnRule {
    /// Checks the syntax, `bounds` and `pattern`. [`KeyKind::check_size`] checks the column's length and range.
    pub fn parse(&self, raw_value: impl AsRef<[u8]>) -> Result<Key, InvalidKey> {
        let text = str::from_utf8(raw_value.as_ref()).map_err(|_| InvalidKey::NotUtf8);
        let key = match self.kind {
            KeyKind::Integer { min, max } => {
                let text = text?;
                if !is_plain_decimal(text) {
                    return Err(InvalidKey::NotAnInteger);
                }
                if !text.parse().is_ok_and(|value: i128| self.bounds.contains(&value)) {
                    return Err(InvalidKey::OutOfRange { min, max });
                }
                Key::text(text, false)
            }
            KeyKind::Uuid { fold_case } => {
                let text = text?;
                if !is_uuid(text) {
                    return Err(InvalidKey::NotAUuid);
                }
                Key::text(text, fold_case)
            }
            KeyKind::Hex { byte_count } => {
                let (text, digit_count) = (text?, 2 * byte_count);
                if text.len() != digit_count || !text.bytes().all(|byte| byte.is_ascii_hexdigit()) {
                    return Err(InvalidKey::NotHex { digit_count });
                }
                Key::text(text, true)
            }
            KeyKind::Text { fold_case, .. } => Key::text(text?, fold_case),
            KeyKind::Binary { .. } => Key::binary(raw_value.as_ref()),
        };
        match &self.pattern {
            Some(pattern) if !pattern.anchored.is_match(key.as_str()) => {
                Err(InvalidKey::Pattern(pattern.text.clone()))
            }
            _ => Ok(key),
        }
    }
}

pub(crate) fn is_uuid(text: &str) -> bool {
    // `Uuid` also reads braced, URN and bare forms, all of another length.
    text.len() == uuid::fmt::Hyphenated::LENGTH && Uuid::try_parse(text).is_ok()
}

/// MySQL parses `007` and `+7` as 7, but the filter would hash them differently.
fn is_plain_decimal(text: &str) -> bool {
    let digits = text.trim_prefix('-').as_bytes();
    text == "0" || matches!(digits, [b'1'..=b'9', rest @ ..] if rest.iter().all(u8::is_ascii_digit))
}

/// A regular expression that must match the whole key.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Pattern {
    text: String,
    anchored: Regex,
}

impl Pattern {
    /// For keys that are folded to lower case, where `[A-Z]` would otherwise match none.
    pub fn to_case_insensitive(&self) -> Result<Self, regex_lite::Error> {
        format!("(?i){}", self.text).try_into()
    }
}

impl TryFrom<String> for Pattern {
    type Error = regex_lite::Error;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        // Compiled alone first, since `a)|(b` is valid only inside the anchors, and escapes them.
        Regex::new(&text)?;
        let anchored = Regex::new(&format!("^(?:{text})$"))?;
        Ok(Self { text, anchored })
    }
}

impl From<Pattern> for String {
    fn from(pattern: Pattern) -> Self {
        pattern.text
    }
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use super::*;

    fn build_rule(kind: KeyKind) -> ColumnRule {
        kind.into()
    }

    #[test]
    fn integer_has_one_valid_notation() {
        let rule = ColumnRule {
            bounds: -5..=u64::MAX.into(),
            ..build_rule(KeyKind::Integer { min: -5, max: u64::MAX.into() })
        };
        for valid in ["0", "7", "-5", "18446744073709551615"] {
            assert_eq!(rule.parse(valid).unwrap().as_str(), valid);
        }
        for invalid in ["", "-", "-0", "007", "+7", "7.0", "7 ", "1e3", "0x7", "٧"] {
            assert_eq!(rule.parse(invalid), Err(InvalidKey::NotAnInteger), "{invalid:?}");
        }
        for out_of_range in ["-6", "18446744073709551616", &"9".repeat(60)] {
            assert_matches!(rule.parse(out_of_range), Err(InvalidKey::OutOfRange { .. }), "{out_of_range}");
        }
    }

    #[test]
    fn out_of_range_integer_is_parsed_and_rejected_by_the_size_check() {
        let kind = KeyKind::Integer { min: 0, max: 255 };
        let key = build_rule(kind).parse("256").unwrap();
        assert_eq!(kind.check_size(&key), Err(InvalidKey::OutOfRange { min: 0, max: 255 }));
    }

    #[test]
    fn a_uuid_is_hyphenated_and_folds_with_its_collation() {
        let upper = "550E8400-E29B-41D4-A716-446655440000";
        let folding = build_rule(KeyKind::Uuid { fold_case: true });
        assert_eq!(folding.parse(upper).unwrap().as_str(), upper.to_lowercase());
        assert_eq!(build_rule(KeyKind::Uuid { fold_case: false }).parse(upper).unwrap().as_str(), upper);
        assert_eq!(folding.parse(upper.replace('-', "")), Err(InvalidKey::NotAUuid));
    }

    #[test]
    fn text_is_measured_in_characters() {
        let kind = KeyKind::Text { max_chars: 3, fold_case: true };
        let check_length = |text: &str| kind.check_size(&build_rule(kind).parse(text).unwrap());
        let refusal = Err(InvalidKey::Length { max_length: 3, unit: "characters" });
        assert_eq!(["ÉvA", "four", ""].map(check_length), [Ok(()), refusal.clone(), refusal]);
    }

    #[test]
    fn binary_key_round_trips_and_valid_utf8_is_not_escaped() {
        let kind = KeyKind::Binary { max_bytes: 9 };
        assert_eq!(build_rule(kind).parse("né").unwrap().as_str(), "né");
        for bytes in [&b"\xff"[..], "\u{10ffff}".as_bytes(), b"a\xc3", b"\0\xc3\xa9\x80"] {
            assert_eq!(kind.get_raw_bytes(&build_rule(kind).parse(bytes).unwrap()), bytes);
        }
    }

    #[test]
    fn pattern_must_match_the_whole_key() {
        let pattern = Pattern::try_from("[a-z]+|x1".to_owned()).ok();
        let rule = ColumnRule { pattern, ..build_rule(KeyKind::Text { max_chars: 9, fold_case: true }) };
        assert!(rule.parse("Abc").is_ok());
        assert_matches!(rule.parse("abc1"), Err(InvalidKey::Pattern(_)));
        assert!(Pattern::try_from("a)|(b".to_owned()).is_err());
    }
}
