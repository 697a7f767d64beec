//! What each release stored in Redis is resumed or rebuilt, with no wrong answer.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use crate::app::*;

const CONFIG: &str = "[resources.users]\ntable = 'users'\nkey = 'id'\ncolumns = ['id', 'name']\npublic = true\n\
    filter = 'exact'\n";

/// Loads the fixture of `release`, with a checkpoint that is current, so that the state looks resumable.
async fn start_on_stored_keys(release: &str) -> Result<(Stack, Origin)> {
    let config = [HIGH_RATE_LIMIT_CONFIG, CONFIG].concat();
    let redis = Redis::start(Topology::Single, xtask::redis::get_module_path(), false, "");
    let (mysql, redis) = tokio::try_join!(Mysql::start_on(Server::Gtids, &[]), redis)?;
    let stack = add_users(Stack::new(get_binary_path(), mysql, redis)).await?;
    stack.start_origin(&config).await?.process.stop().await?;
    let current: String = stack.redis.run_command(&format!("HGET {LEADER_KEYS}:state document")).await?;
    let current: Value = current.parse()?;
    stack.redis.run_command::<()>("FLUSHALL").await?;

    let path = format!("{}/tests/fixtures/redis-{release}.json", env!("CARGO_MANIFEST_DIR"));
    let mut fixture = std::fs::read_to_string(path)?;
    for field in ["server", "checkpoint", "mark", "programs", "redis"] {
        fixture = fixture.replace(&format!("\"${field}\""), &current[field].to_string());
    }
    fixture =
        fixture.replace("\"$now\"", &current["resources"]["users"]["generation"]["built_at"].to_string());
    for arguments in serde_json::from_str::<Vec<Vec<Value>>>(&fixture)? {
        let mut command = redis::Cmd::new();
        for argument in arguments {
            match (argument.as_str(), argument["base64"].as_str()) {
                (Some(text), _) => command.arg(text),
                (_, Some(encoded)) => command.arg(BASE64_STANDARD.decode(encoded)?),
                _ => command.arg(argument.to_string()),
            };
        }
        stack.redis.nodes[0].query::<()>(&command).await?;
    }

    // The stored filter lacks the first row, and the stored cache has the old version of the second.
    stack
        .mysql
        .run_sql("INSERT INTO users VALUES (150, 'new', NULL); UPDATE users SET name = 'new' WHERE id = 1")
        .await?;
    let origin = Origin::start(stack.install(&config)?).await?;
    let is_protected = async || {
        let is_protected = origin.is_protected().await;
        for path in [ABSENT_USER, "/users/1"] {
            assert_eq!(origin.public.get(path).await.unwrap().json()["name"], "new", "{path}");
        }
        is_protected
    };
    wait_until(TIMEOUT, is_protected).await?;
    assert_eq!(origin.public.flood(4, format_user_paths(1..=ROWS)).await?.count_by_status(200), ROWS);
    assert_eq!(origin.public.get("/users/9000").await?.get_responder(), "origin filter");
    Ok((stack, origin))
}

#[tokio::test]
async fn the_keys_of_0_1_0_are_replaced_by_a_rebuild() -> Result<()> {
    let (stack, origin) = start_on_stored_keys("0.1.0").await?;
    assert!(origin.process.read_log().contains("building a new generation"));
    assert_eq!(stack.redis.list_keys(&format!("{LEADER_KEYS}:users:filter")).await?, [""; 0]);
    Ok(())
}

/// This also fails if a change to a fingerprinted type changes the id of an unchanged table.
#[tokio::test]
async fn the_keys_of_0_2_0_are_resumed_without_a_rebuild() -> Result<()> {
    let (_stack, origin) = start_on_stored_keys("0.2.0").await?;
    let log = origin.process.read_log();
    assert!(!log.contains("building a new generation"), "{log}");
    Ok(())
}
