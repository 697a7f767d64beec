//! Tables of measurements in the docs. Each is between two `<!-- title -->` markers.

use anyhow::{Result, bail};
use comfy_table::{Table, presets};
use xtask::tools;

/// Creates an empty Markdown table with `headings`.
pub fn create_table<'a>(headings: impl IntoIterator<Item = &'a str>) -> Table {
    let mut table = Table::new();
    table.load_style(presets::ASCII_MARKDOWN).set_header(headings);
    table
}

/// Returns the cells of the table `title` in `page`, without its heading and separator rows.
pub fn read_rows(page: &str, title: &str) -> Result<Vec<Vec<String>>> {
    let [_, table, _] = split_page(page, title)?;
    let rows = table.lines().filter_map(|line| line.strip_circumfix('|', '|')).skip(2);
    Ok(rows.map(|row| row.split('|').map(|cell| cell.trim().to_owned()).collect()).collect())
}

/// Replaces the table `title` in `page` with `table`.
pub fn write_table(page: &str, title: &str, table: &Table) -> Result<()> {
    let [before, _, after] = split_page(page, title)?;
    Ok(std::fs::write(tools::get_workspace_root().join(page), format!("{before}\n\n{table}\n\n{after}"))?)
}

/// Splits `page` into the text through the first marker for `title`, the table, and the remaining text.
fn split_page(page: &str, title: &str) -> Result<[String; 3]> {
    let (text, marker) =
        (std::fs::read_to_string(tools::get_workspace_root().join(page))?, format!("<!-- {title} -->"));
    let [before, table, after] = text.split(&marker).collect::<Vec<_>>()[..] else {
        bail!("{page} must contain {marker} exactly twice")
    };
    Ok([format!("{before}{marker}"), table.to_owned(), format!("{marker}{after}")])
}
