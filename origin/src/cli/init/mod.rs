//! `nullgate init`: a commented configuration from the schema, with nothing exposed.

mod columns;
mod section;

use std::collections::HashSet;
use std::fmt::Write as _;
use std::fs::OpenOptions;
use std::io::Write as _;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use toml::Value;
use url::Url;

use self::columns::ColumnClassifier;
use crate::config::{Config, MYSQL_URL, REDIS_URL, is_available_name};
use crate::mysql::MysqlServer;
use crate::telemetry::metrics::PositionReads;

/// Writes a new file, or adds `tables` to the one that is there.
pub async fn run(path: &Path, tables: &[String]) -> Result<()> {
    if path.exists() { add_to_file(path, tables).await } else { write_file(path, tables).await }
}

async fn write_file(path: &Path, tables: &[String]) -> Result<()> {
    let url = std::env::var(MYSQL_URL)
        .ok()
        .with_context(|| format!("set {MYSQL_URL}, as in mysql://user:password@host:3306/database"))?;
    let mysql = MysqlServer::new(&url.into(), Vec::new(), PositionReads::default())?;
    let redis_setting = match std::env::var(REDIS_URL) {
        Ok(url) => format!("redis_url = {}", Value::from(strip_password(url.parse().context(REDIS_URL)?))),
        Err(_) => "# redis_url = \"redis://127.0.0.1:6379\"".to_owned(),
    };
    let head = format!(
        include_str!("head.template"),
        mysql_url = Value::from(strip_password(mysql.get_url().clone())),
        redis_setting = redis_setting,
    );
    let (sections, count) = build_sections(&mysql, tables, HashSet::new()).await?;
    write_text(OpenOptions::new().write(true).create_new(true), path, &(head + &sections))?;
    println!(
        "Wrote {} with {count} private resource(s). Read it, then run `nullgate doctor`.",
        path.display()
    );
    Ok(())
}

async fn add_to_file(path: &Path, tables: &[String]) -> Result<()> {
    let file = path.display();
    ensure!(
        !tables.is_empty(),
        "{file} already exists; name the tables to add, as in `nullgate init orders`, or another file with --config"
    );
    let config = Config::load(path)?;
    if let Some((name, resource)) =
        config.resources.iter().find(|(_, resource)| tables.contains(&resource.table))
    {
        bail!("{file} already has the table `{}`, as the resource `{name}`", resource.table);
    }
    let mysql = MysqlServer::new(&config.mysql_url, Vec::new(), PositionReads::default())?;
    let (mut sections, count) =
        build_sections(&mysql, tables, config.resources.into_keys().collect()).await?;
    let existing = std::fs::read_to_string(path)?;
    if existing.contains("\r\n") {
        sections = sections.replace('\n', "\r\n");
    }
    // As when `resources` is an inline table.
    ensure!(
        (existing + &sections).parse::<toml::Table>().is_ok(),
        "{file} takes no further section; add this yourself:\n{sections}"
    );
    write_text(OpenOptions::new().append(true), path, &sections)?;
    println!("Added {count} private resource(s) to {file}. Read it, then run `nullgate doctor`.");
    Ok(())
}

fn write_text(options: &OpenOptions, path: &Path, text: &str) -> Result<()> {
    let written = options.open(path).and_then(|mut file| file.write_all(text.as_bytes()));
    written.with_context(|| format!("can't write {}", path.display()))
}

/// Returns the sections for `requested_tables`, or for all servable tables if that is empty, and their count.
/// An unservable table is an error if it was requested. Otherwise it is skipped, with a message on stderr.
async fn build_sections(
    mysql: &MysqlServer,
    requested_tables: &[String],
    mut used_names: HashSet<String>,
) -> Result<(String, usize)> {
    let (explorer, classifier) = (mysql.explore_schema(), ColumnClassifier::new()?);
    let visible = explorer.list_tables().await?;
    let (mut text, mut count) = (String::new(), 0);
    for table in if requested_tables.is_empty() { &visible } else { requested_tables } {
        match section::build_section(&explorer, table, &classifier).await? {
            Ok(settings) => {
                write!(text, "\n[resources.{}]\n{settings}", allocate_resource_name(table, &mut used_names))?;
                count += 1;
            }
            Err(reason) if !requested_tables.is_empty() => bail!(reason),
            Err(reason) => {
                eprintln!("skipped: {reason}");
                write!(text, "\n# Skipped: {}\n", join_lines(&reason.to_string()))?;
            }
        }
    }
    ensure!(count > 0, "`{}` has no table that can be served", explorer.database);
    Ok((text, count))
}

fn strip_password(mut url: Url) -> String {
    url.set_password(None).ok();
    url.into()
}

/// Joins the lines of `text`, since schema names go into TOML comments, which a line break would end.
fn join_lines(text: &str) -> String {
    text.split(char::is_control).map(str::trim).collect::<Vec<_>>().join(" ")
}

/// Derives a valid resource name from `table` that is not in `used_names`, and adds it to them.
fn allocate_resource_name(table: &str, used_names: &mut HashSet<String>) -> String {
    let sanitized: String = table
        .chars()
        .take(50)
        .map(|character| if character.is_ascii_alphanumeric() { character } else { '_' })
        .collect();
    let mut candidates =
        [sanitized.clone()].into_iter().chain((1..).map(|number| format!("table{number}_{sanitized}")));
    let name =
        candidates.find(|name| is_available_name(name) && !used_names.contains(name)).unwrap_or(sanitized);
    used_names.insert(name.clone());
    name
}
