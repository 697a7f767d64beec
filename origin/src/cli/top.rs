//! `nullgate top`.

use anyhow::Result;
use comfy_table::Table;

use super::output::{create_table, describe_origins};
use super::running::RunningOrigin;
use crate::app::traffic::overview::{Limited, TopClient, TopKey};
use crate::config::Config;

pub async fn run(config: &Config, json: bool) -> Result<()> {
    let overview = RunningOrigin::new(config)?.get_traffic().await?;
    if json {
        println!("{}", serde_json::to_string_pretty(&overview.top)?);
        return Ok(());
    }
    println!(
        "The last minute at {} and the edge. Each count is a lower bound.",
        describe_origins(overview.origins)
    );

    let mut clients = create_table(["client", "requests", "misses", "429s"]);
    for TopClient { client, counts } in overview.top.clients {
        let counts = [counts.requests, counts.misses, counts.limited].map(|count| count.to_string());
        clients.add_row([client].into_iter().chain(counts));
    }
    print_table(&clients, "No requests.");

    let mut keys = create_table(["resource", "absent key", "misses"]);
    for TopKey { key, misses } in overview.top.keys {
        // Escaped, since a client chose the key and a terminal would interpret its control characters.
        keys.add_row([
            key.resource.escape_debug().to_string(),
            key.key.escape_debug().to_string(),
            misses.to_string(),
        ]);
    }
    print_table(&keys, "No absent keys.");

    let mut limited = create_table(["resource", "429s"]);
    for Limited { resource, requests } in overview.top.limited {
        limited.add_row([resource.unwrap_or_else(|| "(none named)".to_owned()), requests.to_string()]);
    }
    print_table(&limited, "No 429s.");
    Ok(())
}

fn print_table(table: &Table, empty_message: &str) {
    println!("\n{}", if table.is_empty() { empty_message.to_owned() } else { table.trim_fmt() });
}
