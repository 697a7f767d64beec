//! The settings that `init` writes for one table.

use std::fmt::Write;

use anyhow::Result;
use toml::Value;

use super::columns::ColumnClassifier;
use crate::mysql::SchemaExplorer;
use crate::mysql::schema::column::Kind;
use crate::mysql::schema::index::Index;
use crate::mysql::schema::table::{Table, Unservable};

/// A Bloom filter takes over 3 bytes a key. Roaring takes at most 2, plus a container for each
/// 65,536 ids, and with ids this close on average the containers cost less than the difference.
const MAX_DENSE_GAP: i128 = 256;

/// The TOML settings for the table `name`, or why it can't be served.
pub async fn build_section(
    explorer: &SchemaExplorer<'_>,
    name: &str,
    classifier: &ColumnClassifier,
) -> Result<Result<String, Unservable>> {
    let table = match inspect_with_unique_key(explorer, name, classifier).await? {
        Ok(table) => table,
        Err(reason) => return Ok(Err(reason)),
    };
    let key = &table.key.columns[0].column;
    let mut settings =
        format!("table = {}\nkey = {}\ncolumns = [\n", quote_name(name), quote_name(&key.name));
    for column in &table.columns {
        let comment =
            if column.index == key.index || classifier.is_served_by_default(column) { "" } else { "# " };
        let warning = classifier.get_warning(column).map_or_default(|warning| format!("  # {warning}"));
        writeln!(settings, "    {comment}{},{warning}", quote_name(&column.name))?;
    }
    writeln!(settings, "]\npublic = false")?;
    if let Some(column) = table.columns.iter().find(|column| classifier.is_soft_delete_column(column)) {
        writeln!(
            settings,
            "# soft_delete = {}  # rows marked in this column count as missing",
            quote_name(&column.name)
        )?;
    }
    if matches!(key.kind, Kind::Hex { .. }) {
        writeln!(settings, "key_format = \"hex\"")?;
    }
    if matches!(key.kind, Kind::Uuid { .. }) && key.data_type == "binary" {
        writeln!(
            settings,
            "# key_format = \"swapped_uuid\"  # needed if the keys were stored with UUID_TO_BIN(uuid, 1)"
        )?;
    }
    if is_dense(explorer, &table).await? {
        writeln!(
            settings,
            "# filter = \"exact\"  # suggested: these keys are dense, so an exact set is the smaller"
        )?;
    }
    Ok(Ok(settings))
}

/// Quotes `name` as a TOML string on one line, since it may appear in a comment. A JSON string is valid TOML.
fn quote_name(name: &str) -> String {
    serde_json::Value::from(name).to_string().replace('\x7f', r"\u007f")
}

/// Inspects the table `name` with the first unique column that is usable as a key.
async fn inspect_with_unique_key(
    explorer: &SchemaExplorer<'_>,
    name: &str,
    classifier: &ColumnClassifier,
) -> Result<Result<Table, Unservable>> {
    let indexes = match explorer.list_indexes(name).await? {
        Ok(indexes) => indexes,
        Err(unservable) => return Ok(Err(unservable)),
    };
    let unique: Vec<_> = indexes.iter().filter_map(Index::get_unique_columns).collect();
    let single = unique.iter().filter(|columns| columns.len() == 1).map(|columns| columns[0]);
    let (secret, keys): (Vec<_>, Vec<_>) = single.partition(|column| classifier.is_secret(column));
    let mut first_error = None;
    for key in keys {
        match explorer.inspect_table(name, key).await? {
            Ok(table) => return Ok(Ok(table)),
            Err(unservable) => first_error = first_error.or(Some(unservable)),
        }
    }
    let reason = match (secret.first(), unique.first()) {
        (Some(secret), _) => {
            format!("its unique column `{secret}` may be a secret, which a URL would expose")
        }
        (None, Some(columns)) => format!(
            "its key spans columns. To use it, write `key = {}` yourself",
            Value::from(columns.clone())
        ),
        (None, None) => "it has no primary key and no unique index".to_owned(),
    };
    Ok(Err(first_error.unwrap_or(Unservable { table: name.to_owned(), reason, is_temporary: false })))
}

/// Whether the keys of `table` are integers at most [`MAX_DENSE_GAP`] apart on average.
/// For an empty table, whether the key is `AUTO_INCREMENT`.
async fn is_dense(explorer: &SchemaExplorer<'_>, table: &Table) -> Result<bool> {
    let Some(column) = table.key.get_single_column().filter(|column| column.is_integer()) else {
        return Ok(false);
    };
    let Some(span) = explorer.read_key_span(table, column).await? else {
        return Ok(column.column.auto_increment);
    };
    let rows = explorer.estimate_row_count(table).await?.max(1);
    Ok(span <= MAX_DENSE_GAP * i128::from(rows))
}
