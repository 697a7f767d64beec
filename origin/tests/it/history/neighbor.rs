//! A second deployment on the same Redis and namespace, with a MySQL server of its own.

use std::time::Duration;

use crate::app::*;

/// The `name` of all the neighbor's rows, which no writer of the first deployment uses.
const ROW_NAME: &str = "18446744073709551614";

pub struct Neighbor {
    pub origin: Origin,
    _mysql: Mysql,
}

/// The neighbor has users with even ids in the writers' range, and no tokens.
const ROW_COUNT: u64 = 20_000;

impl Neighbor {
    pub async fn start(stack: &Stack, config: &str) -> Result<Self> {
        let mysql = Mysql::start(&[]).await?;
        mysql.run_sql(&format!("{}; {TOKENS_TABLE}", xtask::mysql::USERS_TABLE)).await?;
        mysql.insert_rows("users (id, name)", &format!("2 * n, '{ROW_NAME}'"), ROW_COUNT).await?;
        let installation =
            stack.install(config)?.with_variable("NULLGATE_MYSQL_URL", &xtask::mysql::format_url(mysql.port));
        Ok(Self { origin: Origin::start(installation).await?, _mysql: mysql })
    }

    /// Makes the neighbor's origin the leader, until it next reads the first deployment's claim.
    pub async fn take_over(&self, redis: &Redis, duration: Duration) -> Result<()> {
        let key = format!("{LEADER_KEYS}:claims");
        // An origin remembers its claim's age, so only hiding the first deployment's claim lets another win.
        let hide_first_claim = async || {
            let stored: Vec<(String, String)> = redis.run_command(&format!("HGETALL {key}")).await?;
            let get_age = |json: &String| {
                let created_at = &json.parse::<serde_json::Value>().unwrap()["created_at"];
                (created_at["secs"].as_u64(), created_at["nanos"].as_u64())
            };
            let newest = stored.iter().map(|(_, json)| get_age(json)).max();
            for (field, _) in stored.iter().filter(|(_, json)| Some(get_age(json)) != newest) {
                redis.run_command::<()>(&format!("HDEL {key} {field}")).await?;
            }
            anyhow::Ok(())
        };
        let mut next_deletion_at = tokio::time::Instant::now();
        let is_leader = async || {
            // The neighbor may hold the lock, and needs it until its first commit.
            if next_deletion_at <= tokio::time::Instant::now() {
                next_deletion_at = tokio::time::Instant::now() + Duration::from_millis(1_500);
                redis.run_command::<()>(&format!("DEL {LEADER_KEYS}:lock")).await.ok();
            }
            hide_first_claim().await.is_ok() && self.origin.get_status().await["is_keeper"] == true
        };
        wait_until(TIMEOUT * 2, is_leader)
            .await
            .map_err(|error| error.context("the neighbor never became the leader"))?;
        tokio::time::sleep(duration).await;
        Ok(())
    }
}

/// Requests `path`, a key of the first deployment, from the neighbor's `api`, and expects its own data.
pub async fn assert_own_response(api: &HttpClient, path: &str) {
    let id = path.strip_prefix("/users/").and_then(|id| id.parse::<u64>().ok());
    let exists = id.is_some_and(|id| id % 2 == 0 && id <= 2 * ROW_COUNT);
    if let Some(reply) = api.get(path).await.ok().filter(|reply| reply.status != 503) {
        let expected = if exists { (200, json!(ROW_NAME)) } else { (404, json!(null)) };
        assert_eq!(
            (reply.status, reply.json()["name"].clone()),
            expected,
            "the neighbor's {path}: {reply:?}"
        );
    }
}
