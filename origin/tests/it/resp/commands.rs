//! The replies to each command.

use super::*;

const FIRST_ROW: &str = "$52\r\n{\"id\":1,\"name\":\"user 1\",\"email\":\"user1@example.com\"}";

/// Sends the commands as one pipeline. Each reply must equal its expected text, or for an error start with it.
async fn assert_replies(stream: TcpStream, cases: &[(&str, &str)]) -> Result<()> {
    let commands: Vec<_> = cases.iter().map(|(command, _)| *command).collect();
    let output = exchange_commands(stream, &commands).await?;
    let mut rest = output.as_str();
    for (command, expected) in cases {
        let after = rest
            .strip_prefix(expected)
            .unwrap_or_else(|| panic!("{command}: expected {expected:?}, got {rest:?}"));
        let (suffix, next) = after.split_once("\r\n").unwrap();
        assert!(suffix.is_empty() || expected.starts_with('-'), "{command}: {rest:?}");
        rest = next;
    }
    assert_eq!(rest, "");
    Ok(())
}

#[tokio::test]
async fn each_command_replies_as_in_redis_and_an_undecidable_key_is_never_missing() -> Result<()> {
    let others = "[resources.ids]\ntable = 'users'\nkey = 'id'\nmax_key = 5\nresp.row_prefix = 'users:id:'\n\
        [resources.pairs]\ntable = 'users'\nkey = ['id', 'name']\n";
    let (_stack, origin) = start_origin("", others).await?;
    let long_key = format!("GET users:{}", "1".repeat(8_193));
    let cases = [
        ("bf.exists users 1", ":1"),
        ("BF.EXISTS users 150", ":0"),
        ("CF.MEXISTS users 007 1e2 abc 150", "*4\r\n:1\r\n:1\r\n:0\r\n:0"),
        ("GET users:1", FIRST_ROW),
        ("GET users:150", "$-1"),
        ("MGET users:abc users:01", &format!("*2\r\n$-1\r\n{FIRST_ROW}")),
        ("EXISTS users:1 users:150 users:1 users:id:2 users", ":4"),
        ("EXISTS users:id:6", ":1"),
        ("BF.MEXISTS pairs 1/user%201 1/nobody 1:user", "*3\r\n:1\r\n:0\r\n:1"),
        ("EXISTS pairs:1:user", "-ERR the key must have 2 parts"),
        (&long_key, "-ERR the key exceeds 8192 bytes"),
        ("GET users:id:1", "-ERR resource `ids` has no `columns`"),
        ("BF.RESERVE users 0.01 100", "+OK"),
        ("BF.ADD users 150", ":1"),
        ("BF.MADD users 150 151", "*2\r\n:1\r\n:1"),
        ("BF.INSERT users CAPACITY 9 ITEMS 150", "*1\r\n:1"),
        ("CF.DEL users 1", ":1"),
        ("BF.MEXISTS users 1 150", "*2\r\n:1\r\n:0"),
        ("UNLINK users:1 users", ":2"),
        ("BF.EXISTS posts 1", "-ERR no resource has the `resp.filter_key` 'posts'"),
        ("BF.ADD posts 1", "-ERR no resource"),
        ("DEL posts:1", "-ERR no resource"),
        ("MGET users:1 a\r\n+OK", r"-ERR no resource has a `resp.row_prefix` that starts 'a\r\n+OK'"),
        ("SETEX users:1 9 {}", "-ERR unknown command"),
        ("GET", "-ERR wrong number of arguments for 'GET'"),
        ("CLIENT TRACKING ON", "-ERR unknown subcommand"),
        ("EXEC", "-ERR EXEC without MULTI"),
        ("MULTI", "+OK"),
        ("GET users:150", "+QUEUED"),
        ("GET posts:1", "+QUEUED"),
        ("MULTI", "-ERR MULTI calls can not be nested"),
        ("EXEC", "*2\r\n$-1\r\n-ERR no resource has a `resp.row_prefix` that starts 'posts:1'"),
        ("MULTI", "+OK"),
        ("SET a b", "-ERR unknown command"),
        ("EXEC", "-EXECABORT"),
        ("MULTI", "+OK"),
        ("DISCARD", "+OK"),
        ("ECHO a", "$1\r\na"),
        ("QUIT", "+OK"),
    ];
    assert_replies(origin.resp.open_stream().await?, &cases).await?;

    let replies =
        send_pipeline(&origin, &["GET users:150", "HELLO 3", "GET users:150", "BF.MEXISTS users 1 150"])
            .await?;
    assert!(
        replies.starts_with("$-1\r\n%7\r\n") && replies.ends_with("_\r\n*2\r\n#t\r\n#f\r\n"),
        "{replies:?}"
    );
    let latin1 = redis::cmd("BF.EXISTS").arg("pairs").arg(b"1/\xe9").take();
    assert!(origin.resp.query::<bool>(&latin1).await?);
    Ok(())
}

#[tokio::test]
async fn only_the_handshake_is_answered_before_either_token_is_sent() -> Result<()> {
    const READ_TOKEN: &str = "a-read-token-0123456789";
    let stack = start_servers_with_users().await?;
    let installation = stack.install(&[RESP_CONFIG, USERS_CONFIG].concat())?;
    let origin = Origin::start(installation.with_variable("NULLGATE_READ_TOKEN", READ_TOKEN)).await?;
    let cases = [
        ("GET users:1", "-NOAUTH"),
        ("BF.EXISTS users 1", "-NOAUTH"),
        ("INFO", "-NOAUTH"),
        ("MULTI", "-NOAUTH"),
        ("HELLO 3", "-NOAUTH"),
        ("HELLO 4", "-NOPROTO"),
        ("HELLO 3 AUTH default wrong", "-WRONGPASS"),
        (&format!("AUTH {INTERNAL_TOKEN} wrong"), "-WRONGPASS"),
        ("PING", "-NOAUTH"),
        (&format!("AUTH anyone {READ_TOKEN}"), "+OK"),
        ("GET users:1", FIRST_ROW),
    ];
    assert_replies(connect(&origin).await?, &cases).await
}

#[tokio::test]
async fn a_direct_insert_shows_at_once_and_an_update_after_del() -> Result<()> {
    let (stack, origin) = start_origin("", RENAMED_KEYS_CONFIG).await?;
    for id in 1_000..1_200 {
        assert_eq!(origin.resp.run_command::<String>(&format!("GET user:{id}")).await?, "@@EMPTY@@");
        stack.mysql.run_sql(&format!("INSERT INTO users VALUES ({id}, 'new', NULL)")).await?;
        assert!(origin.resp.run_command::<bool>(&format!("BF.EXISTS bf:user_ids {id}")).await?, "{id}");
        stack.mysql.run_sql(&format!("UPDATE users SET name = 'version {id}' WHERE id = 1")).await?;
        origin.resp.run_command::<u64>("DEL user:1").await?;
        assert!(origin.resp.run_command::<String>("GET user:1").await?.contains(&format!("version {id}")));
    }
    Ok(())
}

#[tokio::test]
async fn a_pipeline_shares_one_barrier_and_counts_in_the_metrics_and_top() -> Result<()> {
    let (_stack, mut origin) = start_origin("", "filter = 'exact'\n").await?;
    let count_barriers = async || origin.sum_metric(&["position_reads_total", "catch_up"]).await;
    let commands = ["GET users:987654", "BF.EXISTS users 987654", "EXISTS users:987654"].repeat(100);
    let mut barrier_counts = Vec::new();
    for _ in 0..10 {
        let before = count_barriers().await?;
        assert_eq!(send_pipeline(&origin, &commands).await?, "$-1\r\n:0\r\n:0\r\n".repeat(100));
        barrier_counts.push(count_barriers().await? - before);
    }
    // A periodic barrier may fall into some of the intervals.
    assert!(barrier_counts.contains(&1.0), "{barrier_counts:?}");
    assert_eq!(count_lookup_selects(&origin).await?, 0);
    assert_eq!(origin.sum_metric(&["answers_total", "layer=\"filter\""]).await?, 3_000.0);
    assert_eq!(origin.sum_metric(&["resp_commands_total"]).await?, 3_010.0);
    let is_in_top = async || {
        let top = origin.internal.get("/status/traffic").await.unwrap().json()["top"].take();
        top["clients"][0]["misses"] == 3_000 && top["keys"][0]["key"] == "987654"
    };
    wait_until(TIMEOUT, is_in_top).await?;

    // An open connection follows a reload.
    assert!(origin.resp.run_command::<bool>("BF.EXISTS users 1").await?);
    origin.reload(|config| config + RENAMED_KEYS_CONFIG).await?;
    assert!(origin.resp.run_command::<bool>("BF.EXISTS bf:user_ids 1").await?);
    Ok(())
}
