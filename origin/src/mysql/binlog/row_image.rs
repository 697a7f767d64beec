//! Splitting a row event into each column's bytes. No value is decoded or copied.

use anyhow::{Context, Result, bail, ensure};
use mysql_common::binlog::decimal::decimal_bin_size;
use mysql_common::binlog::events::{RowsEventData, TableMapEvent};
use mysql_common::constants::ColumnType;
use mysql_common::io::ParseBuf;

const TRUNCATED_ROW_MESSAGE: &str = "a truncated row image";

/// One column of a row image.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Field<'a> {
    /// The image is minimal, and lacks the column.
    Omitted,
    Null,
    /// The bytes as logged, without a length prefix. An integer is little-endian.
    Value(&'a [u8]),
}

/// A row's fields by column index. An insert has no image `before`, and a delete none `after`.
#[derive(Clone, Copy)]
pub(super) struct RowChange<'a> {
    pub before: Option<&'a [Field<'a>]>,
    pub after: Option<&'a [Field<'a>]>,
}

impl<'a> RowChange<'a> {
    pub fn get_old_field(self, column: usize) -> Field<'a> {
        get_field(self.before, column)
    }

    /// The old field where a minimal image omits a column that an update doesn't set.
    pub fn get_new_field(self, column: usize) -> Field<'a> {
        match get_field(self.after, column) {
            Field::Omitted => self.get_old_field(column),
            field => field,
        }
    }

    /// Whether this is an update that certainly changed none of `columns`.
    pub fn keeps_columns(self, columns: &[usize]) -> bool {
        self.before.and(self.after).is_some()
            && columns.iter().all(|column| self.get_old_field(*column) == self.get_new_field(*column))
    }
}

fn get_field<'a>(image: Option<&[Field<'a>]>, column: usize) -> Field<'a> {
    image.and_then(|image| image.get(column).copied()).unwrap_or(Field::Omitted)
}

/// How the length of a column's value is determined.
#[derive(Clone, Copy)]
enum Width {
    Fixed(usize),
    /// By a prefix of this many bytes.
    Prefixed(usize),
}

/// Calls `visit` with each row of `rows`, whose table `map` describes.
pub(super) fn visit_rows(
    rows: &RowsEventData,
    map: &TableMapEvent,
    mut visit: impl FnMut(RowChange) -> Result<()>,
) -> Result<()> {
    let column_count = rows.num_columns() as usize;
    let [before_columns, after_columns] =
        [rows.columns_before_image(), rows.columns_after_image()].map(|bitmap| {
            let pair_with_width = |column| Ok((column, find_width(map, column)?));
            bitmap.map(|bitmap| {
                bitmap[..column_count].iter_ones().map(pair_with_width).collect::<Result<Vec<_>>>()
            })
        });
    let (before_columns, after_columns) = (before_columns.transpose()?, after_columns.transpose()?);
    let (mut before, mut after) = (vec![Field::Omitted; column_count], vec![Field::Omitted; column_count]);
    let mut input = ParseBuf(rows.rows_data());
    while !input.is_empty() {
        let unread_bytes = input.len();
        if let Some(columns) = &before_columns {
            read_image(&mut input, columns, &mut before).context(TRUNCATED_ROW_MESSAGE)?;
        }
        if let RowsEventData::PartialUpdateRowsEvent(_) = rows {
            skip_partial_json_flags(&mut input, map).context(TRUNCATED_ROW_MESSAGE)?;
        }
        if let Some(columns) = &after_columns {
            read_image(&mut input, columns, &mut after).context(TRUNCATED_ROW_MESSAGE)?;
        }
        ensure!(input.len() < unread_bytes, "a row image with no columns");
        visit(RowChange {
            before: before_columns.as_ref().map(|_| &before[..]),
            after: after_columns.as_ref().map(|_| &after[..]),
        })?;
    }
    Ok(())
}

/// Reads the fields of `columns` into `image`.
fn read_image<'a>(
    input: &mut ParseBuf<'a>,
    columns: &[(usize, Width)],
    image: &mut [Field<'a>],
) -> Option<()> {
    let null_bitmap = input.checked_eat(columns.len().div_ceil(8))?;
    for (bit, (column, width)) in columns.iter().enumerate() {
        let is_null = null_bitmap[bit / 8] & (1 << (bit % 8)) != 0;
        image[*column] = match *width {
            _ if is_null => Field::Null,
            Width::Fixed(length) => Field::Value(input.checked_eat(length)?),
            Width::Prefixed(prefix_bytes) => {
                let length = decode_unsigned(input.checked_eat(prefix_bytes)?);
                Field::Value(input.checked_eat(length as usize)?)
            }
        };
    }
    Some(())
}

/// Skips the flags that say which JSON values are diffs. A diff is framed like a value, and differs from it.
fn skip_partial_json_flags(input: &mut ParseBuf, map: &TableMapEvent) -> Option<()> {
    let has_flags = input.checked_eat_lenenc_int()? & 1 != 0;
    input.checked_eat(if has_flags { map.json_column_count().div_ceil(8) } else { 0 }).map(drop)
}

/// Decodes up to 8 little-endian `bytes`.
pub(super) fn decode_unsigned(bytes: &[u8]) -> u64 {
    bytes.iter().rfold(0, |value, byte| value << 8 | u64::from(*byte))
}

fn find_width(map: &TableMapEvent, column: usize) -> Result<Width> {
    use ColumnType::*;
    let column_type =
        map.get_column_type(column)?.with_context(|| format!("the table map lacks column {column}"))?;
    let metadata = map.get_column_metadata(column).unwrap_or_default();
    let [first, second] = [0, 1].map(|index| metadata.get(index).map_or(0, |byte| usize::from(*byte)));
    // For the temporal types, `first` is the number of fractional digits.
    let fraction_bytes = first.div_ceil(2);
    Ok(match column_type {
        MYSQL_TYPE_TINY | MYSQL_TYPE_YEAR => Width::Fixed(1),
        MYSQL_TYPE_SHORT => Width::Fixed(2),
        MYSQL_TYPE_INT24 | MYSQL_TYPE_NEWDATE | MYSQL_TYPE_TIME => Width::Fixed(3),
        MYSQL_TYPE_LONG | MYSQL_TYPE_FLOAT | MYSQL_TYPE_TIMESTAMP => Width::Fixed(4),
        MYSQL_TYPE_LONGLONG | MYSQL_TYPE_DOUBLE | MYSQL_TYPE_DATETIME => Width::Fixed(8),
        MYSQL_TYPE_TIME2 => Width::Fixed(3 + fraction_bytes),
        MYSQL_TYPE_TIMESTAMP2 => Width::Fixed(4 + fraction_bytes),
        MYSQL_TYPE_DATETIME2 => Width::Fixed(5 + fraction_bytes),
        MYSQL_TYPE_BIT => Width::Fixed(second + first.div_ceil(8)),
        MYSQL_TYPE_NEWDECIMAL => Width::Fixed(decimal_bin_size(first, second)),
        MYSQL_TYPE_ENUM | MYSQL_TYPE_SET => Width::Fixed(second),
        // The prefix has two bytes if the maximum length exceeds 255. `CHAR` stores its high bits inverted.
        MYSQL_TYPE_VARCHAR => Width::Prefixed(if second == 0 { 1 } else { 2 }),
        MYSQL_TYPE_STRING => Width::Prefixed(if first & 0x30 == 0x30 { 1 } else { 2 }),
        MYSQL_TYPE_BLOB | MYSQL_TYPE_JSON | MYSQL_TYPE_GEOMETRY | MYSQL_TYPE_VECTOR => Width::Prefixed(first),
        MYSQL_TYPE_TYPED_ARRAY => Width::Prefixed(4),
        other => bail!("a column of the type {other:?}"),
    })
}
