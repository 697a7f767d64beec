//! The request target: `/{resource}/{key}` or `/{resource}?keys=a,b,c`. `/` separates the parts of a
//! composite key.

use std::borrow::Cow;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode};

use crate::key::{InvalidKey, Key, KeyKind, KeyRule, is_uuid};
use crate::problem::{Problem, ProblemKind};

pub const MAX_TARGET_BYTES: usize = 8 * 1024;
pub const MAX_BATCH_KEYS: usize = 100;
pub const MAX_NAME_BYTES: usize = 64;

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

/// A request target, split but with its keys not yet validated.
#[derive(Debug, PartialEq, Eq)]
pub struct Target<'a> {
    pub resource: &'a str,
    raw_keys: RawKeys<'a>,
}

#[derive(Debug, PartialEq, Eq)]
enum RawKeys<'a> {
    One(&'a str),
    Batch(Vec<&'a str>),
}

/// The validated keys of a request.
#[derive(Debug, PartialEq, Eq)]
pub enum Keys {
    One(Key),
    Batch(Batch),
}

/// A `+` in a batch is a space, as in form encoding. But a caller may have meant a plus, so that reading is looked
/// up too, and a key is reported missing only if neither has a row.
#[derive(Debug, PartialEq, Eq)]
pub struct Batch {
    /// The requested keys, then the literal reading of each that has a `+`.
    candidates: Vec<Key>,
    /// For each literal reading, the index of its requested key.
    literal_owners: Vec<usize>,
}

impl Keys {
    pub fn get_requested(&self) -> &[Key] {
        &self.get_candidates()[..self.get_candidates().len() - self.get_literal_owners().len()]
    }

    /// The keys to look up, which start with the requested ones.
    pub fn get_candidates(&self) -> &[Key] {
        match self {
            Self::One(key) => std::slice::from_ref(key),
            Self::Batch(batch) => &batch.candidates,
        }
    }

    fn get_literal_owners(&self) -> &[usize] {
        if let Self::Batch(batch) = self { &batch.literal_owners } else { &[] }
    }

    /// After the lookup, rejects a key with no row if its literal reading has one, or if it doesn't fit its
    /// column. `is_missing` takes the index of a [candidate](Self::get_candidates).
    pub fn check_missing(&self, rule: &KeyRule, is_missing: impl Fn(usize) -> bool) -> Result<(), Problem> {
        let requested = self.get_requested();
        for (index, &owner) in (requested.len()..).zip(self.get_literal_owners()) {
            if is_missing(owner) && !is_missing(index) {
                let detail = format!(
                    "item {} of `keys` has a row only if its `+` is a plus: write %2B for a plus, %20 for a space",
                    owner + 1
                );
                return Err(Problem::new(ProblemKind::InvalidBatch, detail));
            }
        }
        let mut missing = requested.iter().enumerate().filter(|(index, _)| is_missing(*index));
        missing.try_for_each(|(index, key)| {
            let item = matches!(self, Self::Batch(_)).then_some(index);
            rule.check_size(key).map_err(|invalid| build_key_problem(item, &invalid))
        })
    }
}

/// Names start with a letter and are never percent-decoded, so none can resolve to `_nullgate` or `..`.
pub fn is_resource_name(name: &str) -> bool {
    name.len() <= MAX_NAME_BYTES
        && name.starts_with(|first: char| first.is_ascii_alphabetic())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-'))
}

pub fn is_read(method: &str) -> bool {
    matches!(method, "GET" | "HEAD")
}

/// The path at which a key is served.
pub fn format_key_path(resource: &str, rule: &KeyRule, key: &Key) -> String {
    let raw_keys = rule.get_raw_parts(key);
    let segments: Vec<_> = raw_keys.iter().map(|part| percent_encode(part, RESERVED).to_string()).collect();
    format!("/{resource}/{}", segments.join("/"))
}

impl<'a> Target<'a> {
    /// Splits a path with its query.
    pub fn parse(target: &'a str) -> Result<Self, Problem> {
        if target.len() > MAX_TARGET_BYTES {
            return Err(build_too_long_problem());
        }
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        // URL parsers treat it as a slash, so the forwarded request would differ from the checked one.
        if path.contains('\\') {
            return Err(Problem::bad_request("write a backslash as %5C"));
        }
        let mut segments = path.strip_prefix('/').unwrap_or_default().splitn(2, '/');
        let resource = segments.next().filter(|name| is_resource_name(name));
        let resource = resource.ok_or(Problem::NO_ROUTE)?;
        let raw_keys = match segments.next() {
            Some(key) => RawKeys::One(key),
            None => RawKeys::Batch(split_batch(query)?),
        };
        Ok(Self { resource, raw_keys })
    }

    pub(crate) fn count_max_keys(&self) -> usize {
        match &self.raw_keys {
            RawKeys::One(_) => 1,
            RawKeys::Batch(raw_keys) => count_max_keys(raw_keys),
        }
    }

    pub fn parse_keys(&self, rule: &KeyRule) -> Result<Keys, Problem> {
        match &self.raw_keys {
            RawKeys::One(raw_key) if raw_key.split('/').count() > rule.get_column_count() => {
                Err(Problem::NO_ROUTE)
            }
            RawKeys::One(raw_key) => decode_key(raw_key, rule, None).map(Keys::One),
            RawKeys::Batch(raw_keys) => decode_batch(raw_keys, rule).map(Keys::Batch),
        }
    }
}

fn decode_batch(raw_keys: &[&str], rule: &KeyRule) -> Result<Batch, Problem> {
    let (mut candidates, mut literals, mut literal_owners) = (Vec::new(), Vec::new(), Vec::new());
    let split_keys =
        raw_keys.iter().flat_map(|raw_key| split_encoded(raw_key, is_encoded_list(raw_key, rule)));
    for (index, raw_key) in split_keys.enumerate() {
        let literal = decode_key(raw_key, rule, Some(index));
        if !raw_key.contains('+') {
            candidates.push(literal?);
            continue;
        }
        candidates.push(decode_key(&raw_key.replace('+', " "), rule, Some(index))?);
        if let Ok(literal) = literal {
            literals.push(literal);
            literal_owners.push(index);
        }
    }
    candidates.extend(literals);
    Ok(Batch { candidates, literal_owners })
}

/// `item` is the key's index, if it is one of a batch.
fn decode_key(raw_key: &str, rule: &KeyRule, item: Option<usize>) -> Result<Key, Problem> {
    let bytes = |part| Cow::from(percent_decode_str(part));
    let key = if rule.get_single_column().is_some() {
        rule.parse(&[bytes(raw_key)])
    } else if item.is_some() && !raw_key.contains('/') {
        // Many clients encode every slash in a query. A slash within a part then fails the part count check.
        rule.parse(&bytes(raw_key).split(|byte| *byte == b'/').collect::<Vec<_>>())
    } else {
        rule.parse(&raw_key.split('/').map(bytes).collect::<Vec<_>>())
    };
    key.map_err(|invalid| build_key_problem(item, &invalid))
}

fn build_too_long_problem() -> Problem {
    Problem::new(
        ProblemKind::TargetTooLong,
        format!("the path and query must be at most {MAX_TARGET_BYTES} bytes"),
    )
}

fn build_key_problem(item: Option<usize>, invalid: &InvalidKey) -> Problem {
    let detail = match item {
        Some(index) => format!("item {} of `keys`: {invalid}", index + 1),
        None => invalid.to_string(),
    };
    Problem::new(ProblemKind::InvalidKey, detail)
}

/// Whether `%2C` separates keys. Many clients encode the separator, so it is treated as one wherever the key
/// can't contain a comma.
fn is_encoded_list(raw_key: &str, rule: &KeyRule) -> bool {
    rule.0.iter().all(|column| match column.kind {
        KeyKind::Integer { .. } | KeyKind::Uuid { .. } | KeyKind::Hex { .. } => true,
        KeyKind::Text { max_chars, .. } => {
            max_chars == uuid::fmt::Hyphenated::LENGTH && split_encoded(raw_key, true).all(is_uuid)
        }
        KeyKind::Binary { .. } => false,
    })
}

fn split_encoded(raw_key: &str, should_split: bool) -> impl Iterator<Item = &str> {
    let max_parts = if should_split && raw_key.contains('%') { usize::MAX } else { 1 };
    raw_key.splitn(max_parts, "%2C").flat_map(move |chunk| chunk.splitn(max_parts, "%2c"))
}

/// Returns an upper bound: until the key kind is known, an encoded comma must count as a separator.
fn count_max_keys(raw_keys: &[&str]) -> usize {
    raw_keys.iter().map(|raw_key| split_encoded(raw_key, true).count()).sum()
}

fn split_batch(query: &str) -> Result<Vec<&str>, Problem> {
    let lists = query.split('&').filter_map(|pair| pair.strip_prefix("keys="));
    let keys: Vec<_> = lists.flat_map(|list| list.split(',')).take(MAX_BATCH_KEYS + 1).collect();
    if keys.is_empty() {
        return Err(Problem::bad_request("name a key, as in /{resource}/{key} or /{resource}?keys=1,2,3"));
    }
    if count_max_keys(&keys) > MAX_BATCH_KEYS {
        return Err(Problem::new(
            ProblemKind::InvalidBatch,
            format!("a batch holds at most {MAX_BATCH_KEYS} keys"),
        ));
    }
    Ok(keys)
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: KeyKind = KeyKind::Text { max_chars: 40, fold_case: false };

    fn parse_keys(target: &str) -> Result<Vec<String>, Problem> {
        Ok(Target::parse(target)?
            .parse_keys(&TEXT.into())?
            .get_requested()
            .iter()
            .map(Key::to_string)
            .collect())
    }

    fn build_batch(candidates: Vec<Key>) -> Keys {
        Keys::Batch(Batch { candidates, literal_owners: Vec::new() })
    }

    #[test]
    fn plus_in_a_batch_is_a_space_and_never_hides_a_key_with_a_plus() {
        let (target, rule) = ("/tags?keys=c%2B,a+b", TEXT.into());
        assert_eq!(parse_keys(target).unwrap(), ["c+", "a b"]);
        let keys = Target::parse(target).unwrap().parse_keys(&rule).unwrap();
        let check_with_rows = |rows: &[&str]| {
            keys.check_missing(&rule, |index| !rows.contains(&keys.get_candidates()[index].as_str()))
        };
        for rows in [&[][..], &["a b"], &["a b", "a+b"]] {
            assert_eq!(check_with_rows(rows), Ok(()), "{rows:?}");
        }
        assert!(
            check_with_rows(&["a+b"]).unwrap_err().detail.starts_with("item 2 of `keys` has a row only if")
        );
    }

    #[test]
    fn keys_are_percent_decoded_after_splitting() {
        assert_eq!(parse_keys("/tags/na%C3%AFve%2F+?x=1").unwrap(), ["naïve/+"]);
        assert_eq!(parse_keys("/tags?x=1&keys=a%2Cb,c&keys=d").unwrap(), ["a,b", "c", "d"]);
    }

    #[test]
    fn encoded_comma_separates_keys_that_cannot_contain_a_comma() {
        let integers = KeyRule::from(KeyKind::Integer { min: 1, max: 9 });
        let target = Target::parse("/users?keys=1%2C2%2c3,4");
        assert_eq!(
            target.unwrap().parse_keys(&integers),
            Ok(build_batch((1..=4).map(Key::integer).collect()))
        );
    }

    #[test]
    fn encoded_comma_separates_uuids_in_a_36_character_column() {
        let rule = KeyRule::from(KeyKind::Text { max_chars: 36, fold_case: true });
        let count = |list: &str| {
            Target::parse(&format!("/tokens?keys={list}"))
                .unwrap()
                .parse_keys(&rule)
                .unwrap()
                .get_requested()
                .len()
        };
        let uuid = uuid::Uuid::nil();
        assert_eq!((count(&format!("{uuid}%2C{uuid}")), count("a%2Cb")), (2, 1));
    }

    #[test]
    fn a_key_of_the_wrong_length_is_refused_only_if_it_has_no_row() {
        let keys = Target::parse("/tags?keys=a,,b").unwrap().parse_keys(&TEXT.into()).unwrap();
        assert_eq!(keys.check_missing(&TEXT.into(), |index| index != 1), Ok(()));
        assert!(keys.check_missing(&TEXT.into(), |_| true).unwrap_err().detail.contains("item 2"));
    }

    #[test]
    fn key_round_trips_through_its_path() {
        let key = Key::text("a/b?c#d %用", false);
        assert_eq!(parse_keys(&format_key_path("tags", &TEXT.into(), &key)).unwrap(), [key.as_str()]);
    }

    #[test]
    fn target_cannot_escape_the_resource_routes() {
        for target in ["/_nullgate/sync", "/%5Fnullgate/sync", "//tags/a", "/../a", "/", "tags/a"] {
            assert_eq!(Target::parse(target), Err(Problem::NO_ROUTE), "{target}");
        }
        assert_eq!(parse_keys("/tags/a/b"), Err(Problem::NO_ROUTE));
    }

    #[test]
    fn a_key_of_two_columns_has_a_slash_between_its_parts() {
        let rule = KeyRule(vec![TEXT.into(), KeyKind::Integer { min: 1, max: 9 }.into()]);
        let parse_keys = |target| Target::parse(target)?.parse_keys(&rule);
        let key = |text, number| Key::join([Key::text(text, false), Key::integer(number)]);
        assert_eq!(parse_keys("/r/a%2Fb/7"), Ok(Keys::One(key("a/b", 7))));
        assert_eq!(format_key_path("r", &rule, &key("a/b", 7)), "/r/a%2Fb/7");
        assert_eq!(parse_keys("/r?keys=a%2Fb/1,c%2F2"), Ok(build_batch(vec![key("a/b", 1), key("c", 2)])));
        for (target, cause) in [("/r/a", "2 parts"), ("/r?keys=a%2Fb%2F1", "2 parts"), ("/r/a/x", "part 2")] {
            assert!(parse_keys(target).unwrap_err().detail.contains(cause), "{target}");
        }
    }

    #[test]
    fn invalid_target_error_states_the_cause() {
        let too_many = format!("/tags?keys={}a", "a,".repeat(MAX_BATCH_KEYS));
        for (target, cause) in [
            ("/tags/%FF", "UTF-8"),
            ("/tags", "name a key"),
            ("/x/..\\tags?keys=a,b", "%5C"),
            ("/tags?keys=a,%FF", "item 2"),
            (&too_many, "at most 100"),
            (&"/a".repeat(MAX_TARGET_BYTES), "8192"),
        ] {
            let problem = parse_keys(target).unwrap_err();
            assert!(problem.detail.contains(cause), "{target}: {problem:?}");
        }
    }
}
