//! Decodes the forms that a key part has in rows and exports, but not in a URL.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use nullgate_shared::key::parse_exact_integer;
use uuid::Uuid;

use crate::mysql::schema::value::decode_uuid;

#[derive(Debug, Clone, Copy)]
pub enum KeyEncoding {
    /// An integer in any decimal notation.
    Integer,
    Base64,
    /// The stored bytes of a hex key: raw, as base64 or as hex.
    Hex,
    /// A UUID in any notation, or its 16 stored bytes: raw, as base64 or as hex.
    Uuid {
        is_swapped: bool,
    },
}

impl KeyEncoding {
    /// Returns each value that `text` may encode, in the form that `ColumnRule::parse` takes.
    pub fn decode(self, text: &[u8]) -> Vec<Vec<u8>> {
        match self {
            Self::Integer => {
                let integer = str::from_utf8(text).ok().and_then(parse_exact_integer);
                Vec::from_iter(integer.map(|integer| integer.to_string().into_bytes()))
            }
            Self::Base64 => Vec::from_iter(BASE64_STANDARD.decode(text).ok()),
            Self::Hex => list_stored_values(text).map(|bytes| hex::encode(bytes).into_bytes()).collect(),
            Self::Uuid { is_swapped } => {
                let stored_uuids = list_stored_values(text)
                    .filter_map(|bytes| Some(decode_uuid(bytes.try_into().ok()?, is_swapped)));
                let uuids = Uuid::try_parse_ascii(text.trim_ascii()).into_iter().chain(stored_uuids);
                uuids.map(|uuid| uuid.to_string().into_bytes()).collect()
            }
        }
    }
}

/// The bytes of a `BINARY` value that `text` may stand for. A row shows that type as base64 where it is not the
/// key, as in a foreign key column.
fn list_stored_values(text: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    [Some(text.to_vec()), BASE64_STANDARD.decode(text).ok(), hex::decode(text).ok()].into_iter().flatten()
}
