//! Checking a table map event against the schema. This detects DDL that was misparsed or omitted from the
//! binlog.

use mysql_common::binlog::events::{OptionalMetadataField, TableMapEvent};
use mysql_common::constants::ColumnType;

use crate::mysql::schema::column::{Column, is_same_column};
use crate::mysql::schema::layout::RowLayout;

/// Whether the column count, types, nullability and names in `map` match `layout`.
pub(super) fn matches_layout(map: &TableMapEvent, layout: &RowLayout) -> bool {
    if !layout.column_count.contains(&(map.columns_count() as usize)) {
        return false;
    }
    let names = read_column_names(map);
    layout.columns.iter().all(|column| {
        let logged_type = map.get_raw_column_type(column.index).ok().flatten();
        let matches_definition = |definition: &Column| {
            logged_type.is_some_and(|logged_type| is_logged_as(definition, logged_type))
                && map.null_bitmask()[column.index] == definition.nullable
        };
        column.definition.as_ref().is_none_or(matches_definition)
            && names.get(column.index).is_none_or(|name| is_same_column(&column.name, name))
    })
}

/// The column names in `map`. Empty unless `binlog_row_metadata` is `FULL`.
fn read_column_names(map: &TableMapEvent) -> Vec<String> {
    let names = map.iter_optional_meta().find_map(|field| match field {
        Ok(OptionalMetadataField::ColumnName(names)) => {
            Some(names.iter_names().flatten().map(|name| name.name().into_owned()).collect())
        }
        _ => None,
    });
    names.unwrap_or_default()
}

/// Whether `logged` is a binlog type that the data type of `column` can have.
fn is_logged_as(column: &Column, logged: ColumnType) -> bool {
    use ColumnType::*;
    let expected: &[_] = match column.data_type.as_str() {
        "tinyint" => &[MYSQL_TYPE_TINY],
        "smallint" => &[MYSQL_TYPE_SHORT],
        "mediumint" => &[MYSQL_TYPE_INT24],
        "int" => &[MYSQL_TYPE_LONG],
        "bigint" => &[MYSQL_TYPE_LONGLONG],
        "decimal" => &[MYSQL_TYPE_NEWDECIMAL],
        "float" => &[MYSQL_TYPE_FLOAT],
        "double" => &[MYSQL_TYPE_DOUBLE],
        "bit" => &[MYSQL_TYPE_BIT],
        "year" => &[MYSQL_TYPE_YEAR],
        "date" => &[MYSQL_TYPE_DATE, MYSQL_TYPE_NEWDATE],
        "time" => &[MYSQL_TYPE_TIME2, MYSQL_TYPE_TIME],
        "datetime" => &[MYSQL_TYPE_DATETIME2, MYSQL_TYPE_DATETIME],
        "timestamp" => &[MYSQL_TYPE_TIMESTAMP2, MYSQL_TYPE_TIMESTAMP],
        "char" | "binary" | "enum" | "set" => &[MYSQL_TYPE_STRING],
        "varchar" | "varbinary" => &[MYSQL_TYPE_VARCHAR],
        "json" => &[MYSQL_TYPE_JSON],
        large if large.ends_with("text") || large.ends_with("blob") => &[MYSQL_TYPE_BLOB],
        // A wrong guess at a rare type would cost a rebuild for every write.
        _ => return true,
    };
    expected.contains(&logged)
}
