//! Origins without `redis_url`. `cargo xtask test` also repeats the tests of each interface on that store.

use nullgate_shared::key::Key;
use nullgate_shared::snapshot::Snapshot;

use crate::app::*;

const READ_TOKEN: &str = "local-read-token-0123456789";

async fn start_stack() -> Result<Stack> {
    Ok(start_servers_with_users().await?.without_redis())
}

fn build_read_only_config() -> String {
    build_users_config().replace("writable", "# writable")
}

#[tokio::test]
async fn init_doctor_and_serve_need_only_a_mysql_url() -> Result<()> {
    let stack = start_stack().await?;
    let installation = Installation::empty(get_binary_path())?
        .with_variable("NULLGATE_MYSQL_URL", &xtask::mysql::format_url(stack.mysql.port));
    assert_output(&installation, "init", 0, &["1 private resource"]).await?;
    assert!(std::fs::read_to_string(installation.get_config_path())?.contains("\n# redis_url = "));
    assert_output(&installation, "doctor", 0, &["ok    in-memory store"]).await?;
    let origin = Origin::start(installation).await?;
    origin.wait_until_protected().await?;
    assert_eq!(origin.internal.get("/users/1").await?.json()["name"], "user 1");
    assert_eq!(origin.internal.get(ABSENT_USER).await?.get_responder(), "origin filter");
    assert!(origin.process.read_log().contains("the store is in-memory"), "{}", origin.process.read_log());
    assert_output(&origin.installation, "status", 0, &["The store is in-memory"]).await?;
    assert_output(&origin.installation, "top", 0, &["at this origin"]).await?;
    assert_eq!(origin.get_status().await["store"], "memory");
    assert_eq!(stack.redis.list_keys("*").await?, [""; 0]);
    Ok(())
}

#[tokio::test]
async fn jobs_reach_the_running_origin_and_publish_also_works_without_one() -> Result<()> {
    let stack = start_stack().await?;
    let installation = stack.install(&build_users_config())?.with_variable("NULLGATE_READ_TOKEN", READ_TOKEN);
    let mut origin = Origin::start(installation).await?;
    origin.wait_until_protected().await?;
    let assert_published = async |installation: &Installation, id: u64| {
        stack.mysql.run_sql(&format!("INSERT INTO users VALUES ({id}, '', NULL)")).await?;
        assert_output(installation, "publish --out file", 0, &["users: generation"]).await?;
        let snapshot = Snapshot::decode(std::fs::read(installation.directory.path().join("file"))?)?;
        assert_eq!([id, 150].map(|id| snapshot.filter.contains(&Key::integer(id))), [true, false]);
        anyhow::Ok(snapshot.position.generation.to_string())
    };
    let generation = assert_published(&origin.installation, 301).await?;
    assert_eq!(origin.get_resource_status("users").await["filter"]["generation"], generation);
    assert_output(&origin.installation, "verify", 0, &["users: ok: 200 keys"]).await?;
    assert_output(&origin.installation, "rebuild", 0, &["holds 200 keys"]).await?;
    wait_until(TIMEOUT, async || origin.get_resource_status("users").await["builds_finished"] == 2).await?;

    let request_job = async |token, job| {
        origin.internal.with_bearer_token(token).send("POST", "/_nullgate/jobs/users", json!(job)).await
    };
    for (token, job, expected) in
        [("", "publish", 401), (READ_TOKEN, "rebuild", 403), (READ_TOKEN, "publish", 200)]
    {
        assert_eq!(request_job(token, job).await?.status, expected, "{job}");
    }
    assert_eq!(origin.public.get("/_nullgate/snapshots/users").await?.status, 404);

    origin.process.stop().await?;
    assert_ne!(assert_published(&origin.installation, 302).await?, generation);
    assert_output(&origin.installation, "publish", 2, &["no origin answers"]).await?;
    assert_output(&origin.installation, "rebuild", 2, &["no origin answers"]).await.map(drop)
}

#[tokio::test]
async fn read_only_origins_follow_one_server_concurrently() -> Result<()> {
    let stack = start_stack().await?;
    let config = build_read_only_config();
    let origins = [stack.start_origin(&config).await?, stack.start_origin(&config).await?];
    for id in 301..=320 {
        stack.mysql.run_sql(&format!("INSERT INTO users VALUES ({id}, '', NULL)")).await?;
        for origin in &origins {
            assert_eq!(origin.public.get(format!("/users/{id}")).await?.status, 200);
        }
    }
    for origin in &origins {
        assert_eq!(origin.public.get(ABSENT_USER).await?.get_responder(), "origin filter");
        assert_eq!(origin.get_status().await["is_keeper"], true);
    }
    Ok(())
}

#[tokio::test]
async fn an_origin_with_writable_resources_requires_an_exclusive_lock() -> Result<()> {
    let mut stack = start_stack().await?;
    let assert_refused = async |stack: &Stack, config: &str| {
        assert_output(&stack.install(config)?, "serve", 2, &["writable", "Set `redis_url`"]).await.map(drop)
    };
    let read_only = build_read_only_config();
    let mut writer = stack.start_origin(&build_users_config()).await?;
    assert_refused(&stack, &build_users_config()).await?;
    writer.restart().await?;
    stack.mysql.restart_cleanly().await?;
    let lock_count =
        format!("SELECT COUNT(*) FROM information_schema.PROCESSLIST WHERE ID = {}", format_lock_owner());
    wait_until(TIMEOUT, async || stack.mysql.query_text(&lock_count).await.is_ok_and(|count| count == "1"))
        .await?;
    assert_refused(&stack, &read_only).await?;

    assert!(writer.reload(|file| file.replace("writable", "# writable")).await?.contains("reloaded"));
    let _reader = stack.start_origin(&read_only).await?;
    assert_refused(&stack, &build_users_config()).await?;
    let log = writer.reload(|file| file.replace("# writable", "writable")).await?;
    assert!(log.contains("keeping the old configuration") && log.contains("`redis_url`"), "{log}");
    stack.start_origin(&read_only).await.map(drop)
}

#[tokio::test]
async fn origins_that_conflict_after_a_lost_connection_refuse_writes_until_one_stops() -> Result<()> {
    let stack = start_stack().await?;
    let mut writer = stack.start_origin(&build_users_config()).await?;
    writer.process.send_signal(Signal::SIGSTOP);
    let lock_owner = stack.mysql.query_text(&format!("SELECT {}", format_lock_owner())).await?;
    stack.mysql.run_sql(&format!("KILL {lock_owner}")).await?;
    let mut reader = stack.start_origin(&build_read_only_config()).await?;
    writer.process.send_signal(Signal::SIGCONT);

    wait_until(TIMEOUT, async || writer.process.read_log().contains("Another origin conflicts")).await?;
    let refusal = writer.internal.send("DELETE", "/users/1", "").await?;
    assert!(refusal.status == 503 && refusal.body.contains("`redis_url`"), "{refusal:?}");
    assert_eq!(reader.public.get("/users/1").await?.status, 200);
    reader.process.stop().await?;
    wait_until(TIMEOUT, async || writer.internal.send("DELETE", "/users/1", "").await.unwrap().status == 204)
        .await
        .map(drop)
}

/// An SQL expression for the id of the connection that holds the writer lock.
fn format_lock_owner() -> String {
    format!("CAST(IS_USED_LOCK('nullgate:{:016x}:0') AS CHAR)", xxhash_rust::xxh3::xxh3_64(br#""app""#))
}
