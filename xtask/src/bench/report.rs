//! The benchmark's result tables, for the terminal and the docs.

use std::cell::RefCell;

use anyhow::{Context, Result};
use xtask::stack::Stack;
use xtask::tools;

use super::Options;
use crate::docs;

const SETUP: &str = "Setup";
const RATIOS: &str = "Ratios";
pub const THROUGHPUT: &str = "Throughput";
pub const FLEET: &str = "Fleet";
pub const FILTERS: &str = "Filters";

#[derive(Clone, Copy)]
pub enum Goal {
    AtLeast(f64),
    AtMost(f64),
}

struct ResultTable {
    title: &'static str,
    headings: Vec<&'static str>,
    rows: Vec<Vec<String>>,
}

#[derive(Default)]
pub struct Report {
    tables: RefCell<Vec<ResultTable>>,
}

impl Report {
    /// Creates a report whose first table describes the machine, the servers and the runs.
    pub async fn new(stack: &Stack, options: &Options) -> Result<Self> {
        let processors = std::fs::read_to_string("/proc/cpuinfo")?;
        let model =
            processors.lines().find_map(|line| Some(line.strip_prefix("model name")?.split_once(": ")?.1));
        let redis =
            stack.redis.nodes[0].get_info_field("redis_version").await.context("Redis has no version")?;
        let module = if xtask::redis::get_module_path().is_some() {
            "with RedisBloom"
        } else {
            "without RedisBloom, which spares the peers work"
        };
        let workerd =
            String::from_utf8(tools::build_node_command("workerd")?.arg("--version").output()?.stdout)?;
        let report = Self::default();
        report.add_row(
            SETUP,
            [
                (
                    "Machine",
                    format!(
                        "{} cores, {}",
                        std::thread::available_parallelism()?,
                        model.unwrap_or("unknown")
                    ),
                ),
                (
                    "Servers",
                    format!(
                        "MySQL {}, Redis {redis} {module}, {}",
                        stack.mysql.query_text("VERSION()").await?,
                        workerd.lines().next().unwrap_or_default()
                    ),
                ),
                ("Runs", format!("median of {} runs of {} s", options.runs, options.seconds)),
            ],
        );
        Ok(report)
    }

    /// Appends `cells`, given as (heading, value), to the table `title`. The first row creates the table.
    pub fn add_row<const N: usize>(&self, title: &'static str, cells: [(&'static str, String); N]) {
        let (headings, row) = cells.into_iter().unzip();
        let mut tables = self.tables.borrow_mut();
        match tables.iter_mut().find(|table| table.title == title) {
            Some(table) => table.rows.push(row),
            None => tables.push(ResultTable { title, headings, rows: vec![row] }),
        }
    }

    /// Adds a measurement that has no goal.
    pub fn add_figure(&self, name: &str, value: String) {
        self.add_row("Figures", [("What", name.to_owned()), ("Measured", value)]);
    }

    /// Adds `ratio`. Only the terminal output shows `goal` and whether it is met.
    pub fn add_ratio(&self, name: &str, ratio: f64, goal: Goal) {
        let (goal, is_met) = match goal {
            Goal::AtLeast(minimum) => (format!("at least {minimum}"), ratio >= minimum),
            Goal::AtMost(maximum) => (format!("at most {maximum}"), ratio <= maximum),
        };
        let verdict = if is_met { "met" } else { "**missed**" };
        self.add_row(
            RATIOS,
            [
                ("Ratio", name.to_owned()),
                ("Measured", format_ratio(ratio)),
                ("Goal", goal),
                ("", verdict.to_owned()),
            ],
        );
    }

    pub fn print_tables(&self) {
        for ResultTable { title, headings, rows } in self.tables.borrow().iter() {
            println!("\n{title}\n\n{}", docs::create_table(headings.iter().copied()).add_rows(rows));
        }
    }

    /// Writes the tables into the docs, without goals or verdicts. With `keep_other_rows`, it merges them
    /// into the stored tables instead of replacing those.
    pub fn write_tables(&self, keep_other_rows: bool) -> Result<()> {
        for ResultTable { title, headings, rows } in self.tables.borrow().iter() {
            let page = if *title == FILTERS { "docs/filters.md" } else { "docs/benchmarks.md" };
            let column_count = if *title == RATIOS { 2 } else { headings.len() };
            let stored_rows = if keep_other_rows { docs::read_rows(page, title)? } else { Vec::new() };
            let mut table = docs::create_table(headings[..column_count].iter().copied());
            for row in merge_rows(title, stored_rows, rows) {
                table.add_row(row.iter().take(column_count));
            }
            docs::write_table(page, title, &table)?;
        }
        Ok(())
    }
}

/// Replaces each of `rows` that has the same label columns as one of `new_rows`, and appends the other new rows.
fn merge_rows(title: &str, mut rows: Vec<Vec<String>>, new_rows: &[Vec<String>]) -> Vec<Vec<String>> {
    let label_count = match title {
        // A different setup adds a row, since the stored one still describes the results that are kept.
        SETUP => 3,
        THROUGHPUT | FLEET => 2,
        _ => 1,
    };
    for new_row in new_rows {
        match rows.iter_mut().find(|row| row.starts_with(&new_row[..label_count])) {
            Some(row) => row.clone_from(new_row),
            None => rows.push(new_row.clone()),
        }
    }
    rows
}

/// Keeps more decimals for a small `ratio`, which would otherwise round to zero.
fn format_ratio(ratio: f64) -> String {
    if ratio.abs() < 0.1 { format!("{ratio:.4}") } else { format!("{ratio:.2}") }
}
