//! One column of a key, and all conversions between its stored values and [`Key`]s.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use nullgate_shared::folding::Folding;
use nullgate_shared::journal::Id;
use nullgate_shared::key::{ANY_INTEGER, ColumnRule, Key, KeyKind};
use serde::Serialize;
use sqlx::mysql::MySqlRow;
use sqlx::{Row, ValueRef};

use super::collation::{CHARSET_NAMES, Collation};
use super::column::{Column, Kind};
use super::value::{Param, decode_uuid, parse_uuid_param, read_integer, read_uuid_bytes};
use crate::config::{KeyFormat, ResourceConfig};

#[derive(Debug, Clone)]
pub struct KeyColumn {
    pub column: Column,
    /// Every key that the column can store. A resource's [`ColumnRule`] may admit fewer.
    pub kind: KeyKind,
    /// Whether a UUID is generated for a new row that has no key.
    pub generates_uuids: bool,
    pub folding: Arc<Folding>,
    /// `None` unless the key is text.
    collation: Option<Arc<Collation>>,
}

/// The properties that determine the canonical keys. Its JSON is part of the Redis layout.
#[derive(Serialize)]
pub(super) struct Identity<'a> {
    column: &'a Column,
    kind: KeyKind,
    #[serde(skip_serializing_if = "Option::is_none")]
    folding: Option<Id>,
}

impl KeyColumn {
    /// Fails if `column` has a type that can't be a key, or that `format` doesn't apply to.
    pub fn new(
        mut column: Column,
        collation: Option<Arc<Collation>>,
        format: Option<KeyFormat>,
    ) -> Result<Self> {
        let name = &column.name;
        ensure!(
            !column.is_virtual,
            "the key `{name}` is a virtual column, which the binlog may leave out; make it STORED"
        );
        if let (Some((charset, _)), None) = (&column.encoding, &collation) {
            bail!("the key `{name}` is in {charset}, but a key is in {CHARSET_NAMES}");
        }
        let length = column.max_length.unwrap_or_default() as usize;
        let kind = match (column.kind, column.data_type.as_str(), format) {
            (kind @ Kind::Integer { .. }, _, None) => {
                let (min, max) = kind.get_range().unwrap_or(0..=0).into_inner();
                KeyKind::Integer { min, max }
            }
            (_, "uuid", None) => KeyKind::Uuid { fold_case: true },
            (_, "binary", None | Some(KeyFormat::SwappedUuid)) if length == 16 => {
                column.kind = Kind::Uuid { swapped: format.is_some() };
                KeyKind::Uuid { fold_case: true }
            }
            (_, "binary", Some(KeyFormat::Hex)) if length > 0 => {
                column.kind = Kind::Hex { byte_count: length };
                KeyKind::Hex { byte_count: length }
            }
            (_, "binary", None) if length > 0 => {
                bail!("the key `{name}` is {}, which needs `key_format = \"hex\"`", column.declared_type)
            }
            (
                _,
                "char" | "varchar" | "tinytext" | "text" | "mediumtext" | "longtext",
                None | Some(KeyFormat::Text),
            ) => {
                let fold_case = collation.as_ref().is_some_and(|collation| collation.ignores_case);
                KeyKind::Text { max_chars: length, fold_case }
            }
            (_, "varbinary", None | Some(KeyFormat::Text)) => KeyKind::Binary { max_bytes: length },
            (_, _, Some(_)) => bail!("`key_format` does not fit the key's type, {}", column.declared_type),
            _ => bail!(
                "the key `{name}` is {}, but a key is an integer, CHAR, VARCHAR, TEXT, VARBINARY, BINARY or UUID",
                column.declared_type
            ),
        };
        let is_uuid =
            matches!(kind, KeyKind::Uuid { .. }) || (column.declared_type == "char(36)" && format.is_none());
        let folding = collation.as_ref().map_or_default(|collation| collation.folding.clone());
        Ok(Self { column, kind, generates_uuids: is_uuid, folding, collation })
    }

    pub(super) fn get_identity(&self) -> Identity<'_> {
        let kind = match self.kind {
            // Stored filters were fingerprinted with this minimum. They still contain any lower ids.
            KeyKind::Integer { max, .. } if self.column.auto_increment => KeyKind::Integer { min: 1, max },
            other => other,
        };
        let folding = self.collation.as_ref().and_then(|collation| collation.folding_id);
        Identity { column: &self.column, kind, folding }
    }

    /// The properties that determine the canonical keys, excluding the column's index.
    pub(super) fn get_key_format(&self) -> impl Serialize {
        let Column { name, kind, declared_type, encoding, .. } = &self.column;
        (name, kind, declared_type, encoding, self.get_identity().folding)
    }

    /// Builds the validation rule from the column's type and `min_key`, `max_key` and `pattern`.
    pub(super) fn build_rule(&self, config: &ResourceConfig) -> Result<ColumnRule> {
        let (lowest, highest) = ANY_INTEGER.into_inner();
        let bounds =
            config.min_key.unwrap_or(lowest).max(lowest)..=config.max_key.unwrap_or(highest).min(highest);
        let kind = match (self.kind, config.min_key.or(config.max_key)) {
            (kind, None) => kind,
            (KeyKind::Integer { min, max }, Some(_)) => {
                let (min, max) = (min.max(*bounds.start()), max.min(*bounds.end()));
                ensure!(min <= max, "`min_key` and `max_key` leave no key that the column can hold");
                KeyKind::Integer { min, max }
            }
            _ => bail!("`min_key` and `max_key` need an integer key"),
        };
        let pattern = match &config.pattern {
            Some(pattern) if kind.folds_case() => Some(pattern.to_case_insensitive()?),
            other => other.clone(),
        };
        Ok(ColumnRule { kind, bounds, pattern })
    }

    pub fn is_integer(&self) -> bool {
        matches!(self.kind, KeyKind::Integer { .. })
    }

    /// Whether the key is variable-length text or bytes, as opposed to an integer or bytes of a fixed length.
    pub fn is_string(&self) -> bool {
        matches!(self.kind, KeyKind::Text { .. } | KeyKind::Binary { .. })
    }

    /// Whether no two rows can share a canonical key.
    pub(super) fn is_exact(&self) -> bool {
        self.collation.as_ref().is_none_or(|collation| collation.is_exact)
    }

    /// Whether `key` finds the same row as every other spelling with its canonical form. An index lookup finds
    /// nothing for a spelling that is too long, even if the collation treats it as equal.
    pub(super) fn represents_all_spellings(&self, key: &Key) -> bool {
        self.collation.as_ref().is_none_or(|collation| {
            collation.is_exact && collation.can_store(key.as_str()) && self.kind.check_size(key).is_ok()
        })
    }

    /// The column's quoted name, qualified by the table alias `t`.
    pub fn format_aliased(&self) -> String {
        self.column.format_aliased()
    }

    /// The SQL for a parameter that is compared with this column.
    pub fn get_placeholder(&self) -> &str {
        match &self.collation {
            Some(collation) => &collation.placeholder,
            None if self.is_string() => "CAST(? AS BINARY)",
            None => "?",
        }
    }

    /// The SQL for a parameter in a context where MySQL can't infer its type from a column.
    pub fn get_typed_placeholder(&self) -> &str {
        match self.kind {
            // This type fits signed and unsigned values, and a comparison with it can use the index.
            KeyKind::Integer { .. } => "CAST(? AS DECIMAL(20))",
            KeyKind::Uuid { .. } | KeyKind::Hex { .. } => "CAST(? AS BINARY)",
            KeyKind::Text { .. } | KeyKind::Binary { .. } => self.get_placeholder(),
        }
    }

    /// An SQL condition that is true while the column has the collation of its placeholder.
    pub(super) fn build_collation_check(&self) -> String {
        let typed_null = self.get_placeholder().replacen('?', "NULL", 1);
        if self.collation.is_some() {
            format!("COLLATION({}) = COLLATION({typed_null})", self.format_aliased())
        } else {
            "TRUE".to_owned()
        }
    }

    /// Converts `key` to a parameter. A key that MySQL would coerce into another becomes NULL, which matches
    /// no row.
    pub fn to_param(&self, key: &Key) -> Param {
        let param = match (&self.collation, self.column.kind) {
            (Some(collation), _) => collation.can_store(key.as_str()).then(|| Param::Text(key.to_string())),
            (None, Kind::Integer { .. }) => key.as_integer().map(Param::Integer),
            (None, Kind::Uuid { swapped }) => parse_uuid_param(key.as_str(), swapped),
            (None, Kind::Hex { .. }) => hex::decode(key.as_str()).ok().map(Param::Bytes),
            (None, _) => Some(Param::Bytes(self.kind.get_raw_bytes(key).into_owned())),
        };
        param.unwrap_or(Param::Null)
    }

    /// Reads the value at `index` of `row`, exactly as stored.
    pub fn read_value(&self, row: &MySqlRow, index: usize) -> Result<Param> {
        Ok(match self.column.kind {
            _ if row.try_get_raw(index)?.is_null() => Param::Null,
            Kind::Integer { .. } => Param::Integer(read_integer(row, index)?),
            Kind::Text => Param::Text(row.try_get_unchecked(index)?),
            Kind::Uuid { .. } => Param::Bytes(read_uuid_bytes(row, index)?.into()),
            _ => Param::Bytes(row.try_get_unchecked(index)?),
        })
    }

    /// Converts `stored` to a key without canonicalizing it. Returns `None` for NULL.
    pub fn decode_spelling(&self, stored: &Param) -> Option<Key> {
        let fold_case = self.kind.folds_case();
        match (stored, self.column.kind) {
            (Param::Integer(value), _) => Some(Key::integer(*value)),
            (Param::Text(text), _) => Some(Key::text(text, fold_case)),
            (Param::Bytes(bytes), Kind::Uuid { swapped }) => {
                let padded = std::array::from_fn(|index| get_padded_byte(bytes, index));
                Some(Key::text(&decode_uuid(padded, swapped).to_string(), true))
            }
            (Param::Bytes(bytes), Kind::Hex { byte_count }) => {
                let padded = Vec::from_fn(byte_count.max(bytes.len()), |index| get_padded_byte(bytes, index));
                Some(Key::text(&hex::encode(padded), false))
            }
            (Param::Bytes(bytes), _) => Some(match &self.collation {
                Some(collation) => Key::text(&collation.decode(bytes), fold_case),
                None => Key::binary(bytes),
            }),
            (Param::Null | Param::Double(_), _) => None,
        }
    }
}

/// The byte at `index` of a `BINARY` value, whose trailing zero bytes the binlog omits.
fn get_padded_byte(bytes: &[u8], index: usize) -> u8 {
    bytes.get(index).copied().unwrap_or(0)
}
