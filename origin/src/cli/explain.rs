//! `nullgate explain`.

use anyhow::{Result, ensure};

use super::output::format_seconds;
use super::running::RunningOrigin;
use crate::app::explain::{ExplainRequest, Explanation};
use crate::config::Config;
use crate::http::EXPLAIN_PATH;
use crate::lookup::inspect::{CacheState, FilterState, Inspection, MysqlState};

/// A longer row is truncated.
const MAX_PREVIEW_CHARS: usize = 300;

/// Prints each layer's state. Returns `false` if a layer disagrees with MySQL or the read barrier failed.
pub async fn run(config: &Config, subject: String, key: Vec<String>) -> Result<bool> {
    let request = if key.is_empty() {
        build_url_request(&subject)?
    } else {
        ExplainRequest::Key { resource: subject, key }
    };
    let explanation: Explanation = RunningOrigin::new(config)?.post(EXPLAIN_PATH, &request).await?;
    let labelled = [
        ("guard", &explanation.guard),
        ("resource", &explanation.resource),
        ("answer", &explanation.no_lookup),
    ];
    for (label, text) in labelled {
        if let Some(text) = text {
            print_field(label, text);
        }
    }
    for Inspection { canonical, filter, cache, mysql, .. } in &explanation.keys {
        print_field("key", &canonical.as_str().escape_debug().to_string());
        print_field("filter", describe_filter(filter));
        print_field("cache", &describe_cache(cache));
        print_field("mysql", &describe_mysql(mysql));
    }
    if explanation.keys.iter().any(|key| !key.is_fresh) {
        print_field("FAULT", "the origin has not caught up with MySQL; `nullgate status` says why");
        return Ok(false);
    }
    let is_consistent = explanation.keys.iter().all(agrees_with_mysql);
    if !is_consistent {
        print_field(
            "FAULT",
            "a layer disagrees with MySQL. If it does so again, a write has bypassed the binlog: run `nullgate verify`",
        );
    } else if explanation.no_lookup.is_none() {
        print_field("answer", describe_answer(&explanation));
    }
    Ok(is_consistent)
}

fn build_url_request(url: &str) -> Result<ExplainRequest> {
    let url = url.split_once('#').map_or(url, |(sent, _)| sent);
    let target = match url.strip_prefix("https://").or(url.strip_prefix("http://")) {
        Some(rest) => {
            format!("/{}", rest.trim_start_matches(|next| next != '/' && next != '?').trim_prefix('/'))
        }
        None => url.to_owned(),
    };
    ensure!(
        target.starts_with('/'),
        "name a resource and a key, or a URL: nullgate explain users 7, or nullgate explain /users/7"
    );
    Ok(ExplainRequest::Url { target })
}

fn print_field(label: &str, text: &str) {
    println!("{label:<9} {text}");
}

fn describe_filter(filter: &FilterState) -> &'static str {
    match filter {
        FilterState::Absent => "absent",
        FilterState::Maybe => "may have a row",
        FilterState::Ambiguous => "can't tell: only MySQL knows which row this spelling finds",
        FilterState::Stale => "can't tell: it lacks the key, but has not caught up with MySQL",
        FilterState::NoFilter => "can't tell: this origin holds no filter; `nullgate status` says why",
    }
}

fn describe_cache(cache: &CacheState) -> String {
    match cache {
        CacheState::Row { row, expires_in } => {
            format!("a row, for another {}{}", format_seconds(expires_in.as_secs()), format_row_preview(row))
        }
        CacheState::Sentinel { expires_in } => {
            format!("a sentinel, for another {}", format_seconds(expires_in.as_secs()))
        }
        CacheState::BeingFilled => "being filled".to_owned(),
        CacheState::Nothing => "nothing".to_owned(),
        CacheState::Bypassed(reason) => format!("not in use: {reason}"),
    }
}

fn describe_mysql(mysql: &MysqlState) -> String {
    match mysql {
        MysqlState::Row(row) => format!("a row{}", format_row_preview(row)),
        MysqlState::Hidden => "a row that `soft_delete` or `where` counts as missing".to_owned(),
        MysqlState::NoRow => "no row".to_owned(),
        MysqlState::Failed(reason) => format!("no answer: {reason}"),
    }
}

fn format_row_preview(row: &str) -> String {
    match row.chars().count() {
        0 => String::new(),
        1..=MAX_PREVIEW_CHARS => format!(": {row}"),
        _ => format!(": {row:.MAX_PREVIEW_CHARS$}…"),
    }
}

/// `false` only for a definite contradiction, so a failed MySQL read counts as agreement.
fn agrees_with_mysql(Inspection { filter, cache, mysql, .. }: &Inspection) -> bool {
    match (filter, cache, mysql) {
        (FilterState::Absent, _, MysqlState::Row(_))
        | (_, CacheState::Sentinel { .. }, MysqlState::Row(_)) => false,
        (_, CacheState::Row { row: cached, .. }, MysqlState::Row(row)) => cached.is_empty() || cached == row,
        (_, CacheState::Row { .. }, MysqlState::Hidden | MysqlState::NoRow) => false,
        _ => true,
    }
}

/// The response that a read would get, from the first layer that can decide it.
fn describe_answer(explanation: &Explanation) -> &'static str {
    let has_row = |Inspection { filter, cache, mysql, .. }: &Inspection| match (filter, cache, mysql) {
        (FilterState::Absent, ..)
        | (_, CacheState::Sentinel { .. }, _)
        | (.., MysqlState::Hidden | MysqlState::NoRow) => Some(false),
        (_, CacheState::Row { .. }, _) | (.., MysqlState::Row(_)) => Some(true),
        (.., MysqlState::Failed(_)) => None,
    };
    let is_absent = explanation.keys.iter().all(|key| has_row(key) == Some(false));
    match (explanation.guard.is_some(), is_absent) {
        (true, true) if explanation.is_observing => "the guard would refuse it, but only observes",
        (true, true) => "the guard refuses it with 404",
        (true, false) => "it goes on to the application",
        (false, true) => "missing (404)",
        (false, false) if explanation.keys.iter().any(|key| has_row(key).is_none()) => {
            "no layer can tell (503)"
        }
        (false, false) => "found (200)",
    }
}
