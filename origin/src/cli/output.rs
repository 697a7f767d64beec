//! Formatting that the commands share.

use std::time::Duration;

use comfy_table::{Table, presets};
use humantime::format_duration;

use crate::model::audit::PassReport;

pub fn create_table(header: impl IntoIterator<Item = &'static str>) -> Table {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header.into_iter().collect::<Vec<_>>());
    table
}

pub fn format_seconds(seconds: u64) -> String {
    format_duration(Duration::from_secs(seconds)).to_string()
}

pub fn describe_origins(count: usize) -> String {
    if count == 1 { "this origin".to_owned() } else { format!("all {count} origins") }
}

pub fn describe_pass(PassReport { checked, mismatch_count, .. }: &PassReport) -> String {
    format!("{} keys and {} cache entries checked, {mismatch_count} wrong", checked.filter, checked.cache)
}
