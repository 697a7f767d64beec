//! Lossless conversion of column values between MySQL and JSON.

use anyhow::Result;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use nullgate_shared::key::MAX_SAFE_INTEGER;
use regex_lite::Regex;
use serde::Serialize;
use serde_json::value::RawValue;
use sqlx::mysql::{MySqlArguments, MySqlRow};
use sqlx::{Arguments, Row, ValueRef};
use uuid::Uuid;

use super::column::{Column, Kind};

/// A bound parameter.
#[derive(Debug, Clone, PartialEq)]
pub enum Param {
    Null,
    Integer(i128),
    Double(f64),
    Text(String),
    Bytes(Vec<u8>),
}

pub fn build_arguments(params: impl IntoIterator<Item = Param>) -> Result<MySqlArguments> {
    let mut arguments = MySqlArguments::default();
    for param in params {
        let added = match param {
            Param::Null => arguments.add(None::<String>),
            Param::Integer(value) if value > i64::MAX.into() => arguments.add(u64::try_from(value)?),
            Param::Integer(value) => arguments.add(i64::try_from(value)?),
            Param::Double(value) => arguments.add(value),
            Param::Text(value) => arguments.add(value),
            Param::Bytes(value) => arguments.add(value),
        };
        added.map_err(anyhow::Error::from_boxed)?;
    }
    Ok(arguments)
}

/// The expression that selects a column in the form that [`write_json`] reads.
pub fn build_selector(column: &Column) -> String {
    let name = column.format_aliased();
    match column.kind {
        Kind::Unsigned { .. } => format!("CAST({name} AS UNSIGNED)"),
        // As text, these keep zero dates, fractions and hours beyond 24.
        Kind::Date | Kind::Time | Kind::DateTime | Kind::Timestamp => format!("CAST({name} AS CHAR)"),
        _ => name,
    }
}

/// The SQL for a parameter that is written to `column`. A bare `?` would take the column's character set, and
/// a character outside it would fail the whole statement with an error that names no column.
pub fn get_placeholder(column: &Column) -> &'static str {
    if column.encoding.is_some() { "CONVERT(? USING utf8mb4)" } else { "?" }
}

pub fn read_integer(row: &MySqlRow, index: usize) -> Result<i128> {
    // The driver checks the type, so a column altered a moment ago is an error, never a wrong value.
    let unsigned = <u64 as sqlx::Type<sqlx::MySql>>::compatible(&row.try_get_raw(index)?.type_info());
    Ok(if unsigned { row.try_get::<u64, _>(index)?.into() } else { row.try_get::<i64, _>(index)?.into() })
}

/// Reads a UUID as bytes. MariaDB sends its native `UUID` type as text.
pub fn read_uuid_bytes(row: &MySqlRow, index: usize) -> Result<[u8; 16]> {
    let bytes: &[u8] = row.try_get_unchecked(index)?;
    Ok(bytes.try_into().or_else(|_| Uuid::try_parse_ascii(bytes).map(Uuid::into_bytes))?)
}

/// Appends the JSON of the value at `index` of `row` to `output`.
pub fn write_json(kind: Kind, row: &MySqlRow, index: usize, output: &mut Vec<u8>) -> Result<()> {
    fn append_json(output: &mut Vec<u8>, value: impl Serialize) -> Result<()> {
        Ok(serde_json::to_writer(output, &value)?)
    }
    if row.try_get_raw(index)?.is_null() {
        return append_json(output, ());
    }
    // Unchecked, because the driver treats text with a `_bin` collation as binary.
    let text = || row.try_get_unchecked::<&str, _>(index);
    let bytes = || row.try_get_unchecked::<&[u8], _>(index);
    match kind {
        Kind::Integer { .. } | Kind::Unsigned { .. } => match read_integer(row, index)? {
            safe if safe.abs() <= MAX_SAFE_INTEGER => append_json(output, safe as i64),
            large => append_json(output, large.to_string()),
        },
        Kind::Float => append_json(output, row.try_get::<f32, _>(index)?),
        Kind::Double => append_json(output, row.try_get::<f64, _>(index)?),
        Kind::Decimal => append_json(output, strip_leading_zeros(text()?)),
        Kind::Text | Kind::Date | Kind::Time => append_json(output, text()?),
        Kind::DateTime => append_json(output, text()?.replace(' ', "T")),
        Kind::Timestamp => append_json(output, text()?.replace(' ', "T") + "Z"),
        Kind::Set => {
            append_json(output, text()?.split(',').filter(|member| !member.is_empty()).collect::<Vec<_>>())
        }
        Kind::Json => append_json(output, serde_json::from_str::<&RawValue>(text()?)?),
        Kind::Binary => append_json(output, BASE64_STANDARD.encode(bytes()?)),
        Kind::Hex { .. } => append_json(output, hex::encode(bytes()?)),
        Kind::Uuid { swapped } => {
            append_json(output, decode_uuid(read_uuid_bytes(row, index)?, swapped).to_string())
        }
    }
}

/// Strips the padding of `ZEROFILL`, which is invalid in a JSON number.
fn strip_leading_zeros(mut decimal: &str) -> &str {
    while let [b'0', b'0'..=b'9', ..] = decimal.as_bytes() {
        decimal = &decimal[1..];
    }
    decimal
}

/// Parses `json` as a value for `column`. The error describes the expected form.
pub fn from_json(column: &Column, json: &RawValue) -> Result<Param, &'static str> {
    let (kind, json) = (column.kind, json.get());
    if json == "null" && (column.nullable || kind != Kind::Json) {
        return column.nullable.then_some(Param::Null).ok_or("a value other than null");
    }
    let string = serde_json::from_str::<String>(json).ok();
    // A number is parsed from its text, so that no conversion to a float rounds it.
    let digits = string.as_deref().unwrap_or(json);
    let (param, form) = match kind {
        Kind::Integer { .. } | Kind::Unsigned { .. } => {
            let value = json.parse::<bool>().map(i128::from).ok().or(digits.parse().ok());
            let fits = |value: &i128| kind.get_range().is_some_and(|range| range.contains(value));
            (value.filter(fits).map(Param::Integer), "a whole number within the column's range")
        }
        Kind::Decimal => {
            let digits = strip_leading_zeros(digits);
            let is_number = serde_json::from_str::<serde_json::Number>(digits).is_ok();
            (is_number.then(|| Param::Text(digits.to_owned())), "a decimal number, or one in a string")
        }
        Kind::Float | Kind::Double => {
            (json.parse().ok().filter(|value: &f64| value.is_finite()).map(Param::Double), "a number")
        }
        Kind::Text => match column.parse_members() {
            Some(allowed) => (
                string.filter(|member| allowed.contains(member)).map(Param::Text),
                "one of the enum's members",
            ),
            None => (string.map(Param::Text), "a string"),
        },
        Kind::Date => (parse_temporal(kind, string), "a date such as \"2027-01-02\""),
        Kind::Time => (parse_temporal(kind, string), "a time such as \"03:04:05\""),
        Kind::DateTime => (parse_temporal(kind, string), "a local time such as \"2027-01-02T03:04:05\""),
        Kind::Timestamp => (parse_temporal(kind, string), "an instant such as \"2027-01-02T03:04:05Z\""),
        Kind::Set => {
            let members = serde_json::from_str::<Vec<String>>(json).ok();
            // MySQL would read a comma as two members, and digits as a bit mask.
            let allowed = column.parse_members().unwrap_or_default();
            let members = members.filter(|members| members.iter().all(|member| allowed.contains(member)));
            (members.map(|members| Param::Text(members.join(","))), "an array of the set's members")
        }
        Kind::Json => (Some(Param::Text(json.to_owned())), "JSON"),
        Kind::Binary => {
            (string.and_then(|text| BASE64_STANDARD.decode(text).ok()).map(Param::Bytes), "a Base64 string")
        }
        Kind::Hex { byte_count } => {
            let bytes =
                string.and_then(|text| hex::decode(text).ok()).filter(|bytes| bytes.len() == byte_count);
            (bytes.map(Param::Bytes), "a string of two hex digits for each of the column's bytes")
        }
        Kind::Uuid { swapped } => (string.and_then(|text| parse_uuid_param(&text, swapped)), "a UUID"),
    };
    param.ok_or(form)
}

/// The regular expression for the only accepted form of `kind`. MySQL would also accept the ambiguous `01/02/03`.
pub fn get_temporal_pattern(kind: Kind) -> &'static str {
    match kind {
        Kind::Date => r"^[0-9]{4}-[0-9]{2}-[0-9]{2}$",
        Kind::Time => r"^-?[0-9]{2,3}:[0-9]{2}:[0-9]{2}(\.[0-9]{1,6})?$",
        Kind::DateTime => r"^[0-9]{4}-[0-9]{2}-[0-9]{2}[T ][0-9]{2}:[0-9]{2}:[0-9]{2}(\.[0-9]{1,6})?$",
        _ => {
            r"^[0-9]{4}-[0-9]{2}-[0-9]{2}[T ][0-9]{2}:[0-9]{2}:[0-9]{2}(\.[0-9]{1,6})?(Z|[-+][0-9]{2}:[0-9]{2})$"
        }
    }
}

fn parse_temporal(kind: Kind, text: Option<String>) -> Option<Param> {
    let form = Regex::new(get_temporal_pattern(kind)).ok()?;
    let text = text.filter(|text| form.is_match(text))?;
    // MySQL reads an offset but not a `Z`, and the zero date only without either.
    Some(Param::Text(text.replace('Z', if text.starts_with("0000") { "" } else { "+00:00" })))
}

/// Parses `text` into the stored bytes of a UUID. `swapped` is the flag of `UUID_TO_BIN`.
pub fn parse_uuid_param(text: &str, swapped: bool) -> Option<Param> {
    let bytes = Uuid::try_parse(text).ok()?.into_bytes();
    let stored = if swapped {
        [&bytes[6..8], &bytes[4..6], &bytes[..4], &bytes[8..]].concat()
    } else {
        bytes.to_vec()
    };
    Some(Param::Bytes(stored))
}

/// Decodes the stored `bytes` of a UUID. `swapped` is the flag of `UUID_TO_BIN`.
pub fn decode_uuid(mut bytes: [u8; 16], swapped: bool) -> Uuid {
    if swapped {
        // From high, middle, low to low, middle, high.
        bytes[..4].rotate_left(2);
        bytes[..8].rotate_left(4);
    }
    Uuid::from_bytes(bytes)
}
