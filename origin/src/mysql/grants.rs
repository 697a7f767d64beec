//! The account's privileges, and the advice for a missing one.

use anyhow::{Result, bail};
use sqlx::MySqlConnection;

use super::connection::Connection;
use super::identifier::quote_text;
use super::release::Product;

/// The privileges needed to follow the binlog, as a clause of `GRANT`.
pub fn get_replication_privileges(product: Product) -> &'static str {
    match product {
        Product::Mysql => "REPLICATION SLAVE, REPLICATION CLIENT ON *.*",
        Product::Mariadb => "REPLICATION SLAVE, BINLOG MONITOR, SLAVE MONITOR, PROCESS ON *.*",
    }
}

/// The privileges needed to list every trigger, view and stored routine, and what else they allow.
fn get_program_privileges(product: Product) -> (&'static str, &'static str) {
    match product {
        Product::Mysql => ("TRIGGER, SHOW VIEW, SHOW_ROUTINE ON *.*", "create and drop triggers"),
        Product::Mariadb => {
            ("TRIGGER, SHOW VIEW, SELECT ON *.*", "read every table, and create and drop triggers")
        }
    }
}

/// Fails with the missing grant unless the account can list every trigger, view and stored routine.
pub async fn check_program_grants(connection: &mut Connection) -> Result<()> {
    if can_list_programs(&mut connection.sql).await? {
        return Ok(());
    }
    let (privileges, side_effect) = get_program_privileges(connection.release.product);
    bail!(
        "this account can't see where triggers, views and functions lead. So each such write on the server, as from \
         pt-table-checksum, rebuilds every filter.\nIf you have any, let it see them. The grant also lets it \
         {side_effect}. {}",
        format_grant_advice(&mut connection.sql, privileges).await?
    )
}

/// Whether `SHOW GRANTS` has the global privileges needed to list every trigger, view and stored routine.
pub async fn can_list_programs(sql: &mut MySqlConnection) -> Result<bool> {
    let grants: Vec<String> = sqlx::query_scalar("SHOW GRANTS").fetch_all(sql).await?;
    let global = grants.iter().filter_map(|grant| grant.strip_prefix("GRANT ")?.split_once(" ON *.* TO "));
    // A table or column name in a grant can contain ` ON *.* TO ` too, but such a name is quoted.
    let lists = global.map(|(list, _)| list).filter(|list| !list.contains(['`', '"']));
    let granted: Vec<_> = lists.flat_map(|list| list.split(',')).map(str::trim).collect();
    let has_privilege = |privilege| granted.contains(&privilege) || granted.contains(&"ALL PRIVILEGES");
    let is_partly_revoked = grants.iter().any(|grant| grant.starts_with("REVOKE "));
    Ok(has_privilege("TRIGGER")
        && has_privilege("SHOW VIEW")
        && (has_privilege("SHOW_ROUTINE") || has_privilege("SELECT"))
        && !is_partly_revoked)
}

/// Advice with the statement that grants `privileges` to the account of this connection.
pub async fn format_grant_advice(sql: &mut MySqlConnection, privileges: &str) -> Result<String> {
    let account: String = sqlx::query_scalar("SELECT CURRENT_USER()").fetch_one(sql).await?;
    let (user, host) = account.rsplit_once('@').unwrap_or((&account, "%"));
    Ok(format!("Run:\n  GRANT {privileges} TO {}@{};", quote_text(user), quote_text(host)))
}
