//! The candidate keys that an application might derive from one value in a URL.

use percent_encoding::{CONTROLS, utf8_percent_encode};
use uuid::Uuid;

use crate::key::{ColumnRule, InvalidKey, Key, KeyKind, MAX_SAFE_INTEGER};

/// WordPress truncates a slug to this length, and then matches the row with that prefix.
const MAX_SLUG_BYTES: usize = 200;

/// Path segments that frameworks commonly route alongside `/things/{key}`.
const COMMON_ROUTES: [&str; 16] = [
    "add",
    "all",
    "autocomplete",
    "create",
    "current",
    "edit",
    "export",
    "feed",
    "import",
    "index",
    "login",
    "logout",
    "me",
    "new",
    "search",
    "self",
];

/// A percent-decoded value from the path or the query.
pub(super) struct Value<'a> {
    pub bytes: &'a [u8],
    pub is_in_path: bool,
}

impl Value<'_> {
    /// WordPress parses a numeric slug as a date or a page, and Rails' FriendlyId as an id.
    fn may_be_a_number(&self) -> bool {
        self.is_in_path && self.bytes.iter().all(u8::is_ascii_digit)
    }
}

/// Returns every key that `value` might match, the literal one first. `None` if they can't be determined.
pub(super) fn list_candidate_keys(rule: &ColumnRule, value: &Value) -> Result<Option<Vec<Key>>, InvalidKey> {
    let literal = rule.parse(value.bytes)?;
    let variants = match rule.kind {
        KeyKind::Integer { .. } => literal.as_integer().and_then(list_integer_variants),
        KeyKind::Uuid { .. } | KeyKind::Hex { .. } => Some(Vec::new()),
        KeyKind::Text { .. } | KeyKind::Binary { .. }
            if rule.pattern.is_none() && value.may_be_a_number() =>
        {
            None
        }
        KeyKind::Text { .. } | KeyKind::Binary { .. } => {
            str::from_utf8(value.bytes).ok().and_then(|text| list_text_variants(text, value.is_in_path))
        }
    };
    let Some(variants) = variants else { return rule.kind.check_size(&literal).map(|()| None) };

    let mut keys = vec![literal];
    for variant in variants.iter().filter_map(|variant| ColumnRule::from(rule.kind).parse(variant).ok()) {
        if !keys.contains(&variant) {
            keys.push(variant);
        }
    }
    if !keys[1..].iter().any(|variant| rule.kind.check_size(variant).is_ok()) {
        rule.kind.check_size(&keys[0])?;
    }
    Ok(Some(keys))
}

/// Lists the other integers that an application may read `value` as, or `None` if it may read any.
/// PHP treats 0 as empty, and WordPress drops the sign. JavaScript rounds a large number, and sends either
/// its exact value or its shortest decimal form. PHP clamps it to `i64::MAX`.
fn list_integer_variants(value: i128) -> Option<Vec<String>> {
    match value {
        ..=0 => None,
        1..=MAX_SAFE_INTEGER => Some(Vec::new()),
        _ => {
            let rounded = value as f64;
            Some(vec![
                rounded.to_string(),
                (rounded as i128).to_string(),
                value.min(i64::MAX.into()).to_string(),
            ])
        }
    }
}

/// A dot in a path may start a format suffix, as in Rails, or be part of a file name. Applications differ in
/// how they trim, split and strip other punctuation.
/// Returns the other spellings that an application may look up, or `None` if they can't be determined.
fn list_text_variants(text: &str, is_in_path: bool) -> Option<Vec<String>> {
    let is_kept = |character: char| {
        character.is_alphanumeric()
            || matches!(character, '_' | '-' | '@')
            || (character == '.' && !is_in_path)
    };
    if !text.split(' ').all(|word| !word.is_empty() && word.chars().all(is_kept)) {
        return None;
    }
    let slug = slugify(text)?;
    if matches!(slug.as_str(), "" | "0") || COMMON_ROUTES.contains(&slug.as_str()) {
        return None;
    }
    let mut variants = vec![text.to_lowercase(), slug];
    // Django stores a UUID without its hyphens, and reads it with or without.
    if let Ok(uuid) = Uuid::try_parse(text) {
        variants.extend([uuid.simple().to_string(), uuid.hyphenated().to_string()]);
    }
    Some(variants)
}

/// Returns WordPress's slug for `text`: lower case, percent-encoded, with single hyphens between words.
/// `None` if the encoded `text` exceeds `MAX_SLUG_BYTES`.
fn slugify(text: &str) -> Option<String> {
    let encoded = utf8_percent_encode(&text.to_lowercase(), CONTROLS).to_string().to_ascii_lowercase();
    let kept = encoded.replace('@', "");
    let words: Vec<_> = kept.split([' ', '.', '-']).filter(|word| !word.is_empty()).collect();
    (encoded.len() <= MAX_SLUG_BYTES).then(|| words.join("-"))
}
