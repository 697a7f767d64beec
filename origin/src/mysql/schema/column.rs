//! A column as the schema describes it.

use std::ops::RangeInclusive;

use anyhow::Result;
use serde::Serialize;
use sqlx::mysql::MySqlRow;
use sqlx::{MySqlConnection, Row};

use crate::mysql::connection::Connection;
use crate::mysql::identifier::quote;
use crate::mysql::release::Product;

/// The most characters that every row format can index.
const MAX_INDEX_PREFIX_CHARS: u64 = 191;

/// How a column's values are encoded as JSON. `docs/api.md` has the mapping.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub enum Kind {
    Integer {
        bits: u32,
        signed: bool,
    },
    /// `BIT` and `YEAR`, which MySQL returns as numbers only with a cast.
    Unsigned {
        max: u64,
    },
    Decimal,
    Float,
    Double,
    Text,
    Set,
    Json,
    Binary,
    /// A `BINARY(n)` key with `key_format = "hex"`.
    Hex {
        byte_count: usize,
    },
    /// A `BINARY(16)` key, or MariaDB's `UUID`. `swapped` is the flag of `UUID_TO_BIN`.
    Uuid {
        swapped: bool,
    },
    Date,
    Time,
    DateTime,
    Timestamp,
}

impl Kind {
    /// The range of values, or `None` for a non-integer kind.
    pub fn get_range(self) -> Option<RangeInclusive<i128>> {
        match self {
            Self::Integer { bits, signed: true } => Some(-(1 << (bits - 1))..=(1 << (bits - 1)) - 1),
            Self::Integer { bits, signed: false } => Some(0..=(1 << bits) - 1),
            Self::Unsigned { max } => Some(0..=max.into()),
            _ => None,
        }
    }
}

#[derive(Debug, Clone, Serialize)]
pub struct Column {
    pub name: String,
    /// The zero-based index in a binlog row.
    pub index: usize,
    pub kind: Kind,
    /// Such as `varchar`.
    pub data_type: String,
    /// Such as `varchar(40)`.
    pub declared_type: String,
    /// In characters for text, and in bytes for binary.
    pub max_length: Option<u64>,
    /// The character set and the collation.
    pub encoding: Option<(String, String)>,
    pub nullable: bool,
    pub has_default: bool,
    pub auto_increment: bool,
    pub generated: bool,
    pub is_virtual: bool,
}

/// MySQL ignores the case of column names.
pub fn is_same_column(left: &str, right: &str) -> bool {
    left.to_lowercase() == right.to_lowercase()
}

impl Column {
    /// The columns of a table that this account may see, in order.
    pub async fn read_all(connection: &mut Connection, database: &str, table: &str) -> Result<Vec<Self>> {
        let query = sqlx::query(
            "SELECT COLUMN_NAME, ORDINAL_POSITION, DATA_TYPE, COLUMN_TYPE, CHARACTER_MAXIMUM_LENGTH, NUMERIC_PRECISION, \
             CHARACTER_SET_NAME, COLLATION_NAME, IS_NULLABLE = 'YES', COLUMN_DEFAULT IS NOT NULL /*M! AND COLUMN_DEFAULT <> 'NULL' */, EXTRA \
             FROM information_schema.COLUMNS WHERE TABLE_SCHEMA = ? AND TABLE_NAME = ? ORDER BY ORDINAL_POSITION",
        );
        let rows = query.bind(database).bind(table).fetch_all(&mut connection.sql).await?;
        let mut columns = rows.iter().map(Self::from_row).collect::<Result<Vec<_>>>()?;
        if connection.release.product == Product::Mariadb {
            Self::detect_json_columns(&mut columns, &mut connection.sql, database, table).await?;
        }
        Ok(columns)
    }

    /// Sets the kind of MariaDB's `JSON` columns, each of which is a `LONGTEXT` with a `json_valid` check.
    async fn detect_json_columns(
        columns: &mut [Self],
        sql: &mut MySqlConnection,
        database: &str,
        table: &str,
    ) -> Result<()> {
        let query = sqlx::query_scalar(
            "SELECT CHECK_CLAUSE FROM information_schema.CHECK_CONSTRAINTS WHERE CONSTRAINT_SCHEMA = ? AND TABLE_NAME = ?",
        );
        let checks: Vec<String> = query.bind(database).bind(table).fetch_all(sql).await?;
        for column in columns {
            if column.data_type == "longtext"
                && checks.contains(&format!("json_valid({})", quote(&column.name)))
            {
                column.kind = Kind::Json;
            }
        }
        Ok(())
    }

    /// The types of `information_schema` differ between versions, hence the unchecked reads.
    fn from_row(row: &MySqlRow) -> Result<Self> {
        let text = |index: usize| row.try_get_unchecked::<Option<String>, _>(index);
        let number = |index: usize| row.try_get_unchecked::<Option<u64>, _>(index);
        let [name, data_type, declared_type, extra] =
            [0, 2, 3, 10].map(|index| text(index).map(Option::unwrap_or_default));
        let (data_type, declared_type, extra) = (data_type?, declared_type?, extra?);
        let encoding = text(6)?.zip(text(7)?);
        let integer = |bits| Kind::Integer { bits, signed: !declared_type.contains("unsigned") };
        let kind = match data_type.as_str() {
            "tinyint" => integer(8),
            "smallint" => integer(16),
            "mediumint" => integer(24),
            "int" => integer(32),
            "bigint" => integer(64),
            "bit" => Kind::Unsigned { max: u64::MAX >> (64 - number(5)?.unwrap_or(64)) },
            "year" => Kind::Unsigned { max: 2155 },
            "decimal" => Kind::Decimal,
            "float" => Kind::Float,
            "double" => Kind::Double,
            "set" => Kind::Set,
            "enum" | "inet4" | "inet6" => Kind::Text,
            "uuid" => Kind::Uuid { swapped: false },
            "json" => Kind::Json,
            "date" => Kind::Date,
            "time" => Kind::Time,
            "datetime" => Kind::DateTime,
            "timestamp" => Kind::Timestamp,
            _ if encoding.is_some() => Kind::Text,
            _ => Kind::Binary,
        };
        Ok(Self {
            name: name?,
            index: row.try_get_unchecked::<u64, _>(1)? as usize - 1,
            kind,
            data_type,
            declared_type,
            max_length: number(4)?,
            encoding,
            nullable: row.try_get(8)?,
            has_default: row.try_get(9)?,
            auto_increment: extra.contains("auto_increment"),
            generated: extra.contains("VIRTUAL GENERATED") || extra.contains("STORED GENERATED"),
            is_virtual: extra.contains("VIRTUAL GENERATED"),
        })
    }

    /// The quoted name, qualified by the alias of [`Table::format_aliased`](super::table::Table::format_aliased).
    pub fn format_aliased(&self) -> String {
        format!("t.{}", quote(&self.name))
    }

    pub fn is_named(&self, name: &str) -> bool {
        is_same_column(&self.name, name)
    }

    /// Whether the binlog format of the values is supported. MariaDB marks the unsupported ones, compressed
    /// columns and times in its oldest format, with a comment.
    pub fn has_supported_binlog_format(&self) -> bool {
        !self.declared_type.ends_with("*/")
    }

    /// The column in an index definition, with a prefix length if it is long.
    pub fn format_index_part(&self) -> String {
        let is_long = self.max_length.is_some_and(|length| length > MAX_INDEX_PREFIX_CHARS);
        quote(&self.name) + &if is_long { format!("({MAX_INDEX_PREFIX_CHARS})") } else { String::new() }
    }

    /// The members of an `ENUM` or a `SET`, or `None` for another type.
    pub fn parse_members(&self) -> Option<Vec<String>> {
        let list = self.declared_type.strip_prefix("enum('").or(self.declared_type.strip_prefix("set('"))?;
        Some(
            list.strip_suffix("')")?
                .split("','")
                .map(|member| member.replace("''", "'").replace("\\\\", "\\"))
                .collect(),
        )
    }
}
