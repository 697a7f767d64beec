//! DDL syntax variants and rows that don't match the schema, verified against the table.

use std::collections::BTreeMap;

use encoding_rs::{BIG5, Encoding, GBK, SHIFT_JIS, UTF_8, WINDOWS_1252};
use fastrand::Rng;
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, OptsBuilder};
use sqlx::AssertSqlSafe;

use crate::app::*;

/// A client's character set, and a table that it can name. In GBK, `目录` is also valid UTF-8, and
/// the Big5 and Shift JIS names have a backslash or a backtick as a second byte.
const CLIENTS: [(&str, &Encoding, &str); 6] = [
    ("utf8mb4", UTF_8, "t"),
    ("utf8mb4", UTF_8, "目录"),
    ("gbk", GBK, "目录"),
    ("big5", BIG5, "功能"),
    ("sjis", SHIFT_JIS, "チ表"),
    ("latin1", WINDOWS_1252, "café"),
];

const SEPARATORS: [&str; 12] = [
    " ",
    "\n",
    "\t\r\x0b\x0c",
    "/**/",
    "/* it's `a` \"b\" */",
    "/*/ -- */",
    "/*!99999 , GRANT */",
    " --\n",
    " -- it's\n",
    " --\t/*\n",
    " --\x01 GRANT\n",
    "#`\n",
];

/// `T` is the served table, and `U` and `V` are spare tables. No statement produces row events.
const CHANGES: [&[&str]; 7] = [
    &["TRUNCATE T"],
    &["TRUNCATE TABLE T"],
    &["ALTER TABLE T TRUNCATE PARTITION p"],
    &["ALTER TABLE T MODIFY id INT FIRST , COMMENT TEXT"],
    &["ALTER TABLE T MODIFY id INT AFTER b , COMMENT TEXT"],
    &["RENAME TABLE V TO W , T TO V , U TO T , V TO U , W TO V"],
    &["DROP TABLE IF EXISTS W , T", "CREATE TABLE T LIKE U"],
];

const COLUMNS: &str = "(a INT NOT NULL DEFAULT 0, id INT PRIMARY KEY, b INT NOT NULL) PARTITION BY RANGE (id) (PARTITION p VALUES LESS THAN MAXVALUE)";
const MAX_ID: u64 = 40;

/// A session of another program, which sends its statements as raw bytes.
struct Client {
    connection: Conn,
    encoding: &'static Encoding,
    mode: &'static str,
}

impl Client {
    async fn connect(
        mysql: &Mysql,
        charset: &str,
        encoding: &'static Encoding,
        mode: &'static str,
    ) -> Result<Self> {
        let options = OptsBuilder::default().ip_or_hostname("127.0.0.1").tcp_port(mysql.port);
        let options = options.prefer_socket(false).user(Some("root")).db_name(Some("app"));
        let mut connection = Conn::new(options).await?;
        connection.query_drop(format!("SET NAMES {charset}, sql_mode = '{mode}'")).await?;
        Ok(Self { connection, encoding, mode })
    }

    async fn send(&mut self, statement: &str) -> Result<()> {
        let sent = self.connection.query_drop(&*self.encoding.encode(statement).0).await;
        sent.map_err(|error| anyhow::anyhow!("{statement:?}: {error}"))
    }

    fn render_statement(&self, template: &str, table: &str, random: &mut Rng) -> String {
        let mut statement = String::new();
        for word in template.split(' ') {
            statement += random.choice(SEPARATORS).unwrap();
            let word = match word {
                "T" => self.render_table_name(table, random),
                "U" | "V" | "W" => self.render_table_name(&format!("{table}_{word}"), random),
                "TEXT" if self.mode.contains("NO_BACKSLASH") => format!(r"'{table}\'"),
                "TEXT" => format!(r"'\'{table}'"),
                keyword if random.bool() => keyword.to_lowercase(),
                keyword => keyword.to_owned(),
            };
            statement += &if random.u8(..6) == 0 { format!("/*!50100 {word} */") } else { word };
        }
        statement
    }

    fn render_table_name(&self, table: &str, random: &mut Rng) -> String {
        let quotes = if self.mode.contains("ANSI_QUOTES") { &["", "`", "\""][..] } else { &["", "`"] };
        let (quote, database) =
            (random.choice(quotes).unwrap(), random.choice(["", "app.", "`app` . "]).unwrap());
        format!("{database}{quote}{table}{quote}")
    }
}

/// Waits until the origin has applied all commits and has a filter for `resource` again.
async fn wait_for_replication(origin: &Origin, resource: &str) -> Result<()> {
    let is_current = async || {
        origin
            .public
            .get(format!("/{resource}/-1"))
            .await
            .is_ok_and(|reply| reply.get_responder() == "origin filter")
    };
    wait_until(TIMEOUT, is_current).await.map(drop)
}

async fn assert_matches_table(
    origin: &Origin,
    mysql: &Mysql,
    resource: &str,
    table: &str,
    after: &str,
) -> Result<()> {
    let select = sqlx::query_as(AssertSqlSafe(format!("SELECT id, b FROM `{table}`"))).persistent(false);
    let rows: BTreeMap<i32, i32> = select.fetch_all(&mysql.pool).await?.into_iter().collect();
    let expected: Vec<_> =
        (1..=MAX_ID as i32).map(|id| json!(rows.get(&id).map(|b| json!({"b": b})))).collect();
    wait_for_replication(origin, resource).await?;
    let reply = origin.public.get(format!("/{resource}{}", format_batch_query(1..=MAX_ID))).await?;
    assert_eq!(reply.json()["items"], json!(expected), "after {after:?}");
    Ok(())
}

#[tokio::test]
async fn ddl_with_random_syntax_keeps_responses_correct_and_other_tables_unaffected() -> Result<()> {
    let stack = start_servers().await?;
    let mut config =
        HIGH_RATE_LIMIT_CONFIG.to_owned() + &format_resource("unrelated", "unrelated", "id", &["b"], "");
    stack.mysql.run_sql(&format!("CREATE TABLE unrelated {COLUMNS}")).await?;
    // MariaDB itself misreads some names in Big5 and Shift JIS.
    let clients = stack.mysql.server.select_variant(CLIENTS, [0, 1, 2, 1, 2, 5].map(|index| CLIENTS[index]));
    for (index, (.., table)) in clients.iter().enumerate() {
        for suffix in ["", "_U", "_V"] {
            stack.mysql.run_sql(&format!("CREATE TABLE IF NOT EXISTS `{table}{suffix}` {COLUMNS}")).await?;
        }
        config += &format_resource(&format!("r{index}"), table, "id", &["b"], "");
    }
    let origin = stack.start_origin(&config).await?;

    let mut random = Rng::with_seed(1);
    let cases = std::env::var("PROPTEST_CASES")
        .map_or(Ok(2 * CLIENTS.len() * CHANGES.len()), |cases| cases.parse())?;
    for case in 0..cases {
        let (charset, encoding, table) = clients[case % CLIENTS.len()];
        let resource = format!("r{}", case % CLIENTS.len());
        let mode =
            random.choice(["", "ANSI_QUOTES", "NO_BACKSLASH_ESCAPES", "ANSI_QUOTES,NO_BACKSLASH_ESCAPES"]);
        let mut client = Client::connect(&stack.mysql, charset, encoding, mode.unwrap()).await?;
        let add_row = async |suffix: &str, random: &mut Rng| {
            let (id, b) = (random.u64(1..=MAX_ID), 1_000 + case);
            stack.mysql.run_sql(&format!("REPLACE INTO `{table}{suffix}` (id, b) VALUES ({id}, {b})")).await
        };
        add_row("", &mut random).await?;
        add_row("_U", &mut random).await?;
        assert_matches_table(&origin, &stack.mysql, &resource, table, "an insert").await?;

        let mut sent = String::new();
        for template in CHANGES[case % CHANGES.len()] {
            let statement = client.render_statement(template, table, &mut random);
            client.send(&statement).await?;
            sent += &statement;
        }
        add_row("", &mut random).await?;
        assert_matches_table(&origin, &stack.mysql, &resource, table, &format!("{charset}: {sent}")).await?;
        assert_eq!(
            origin.get_resource_status("unrelated").await["builds_finished"],
            1,
            "{charset}: {sent:?}"
        );
    }
    Ok(())
}

#[tokio::test]
async fn a_comment_of_two_dashes_ends_with_its_line() -> Result<()> {
    let stack = start_servers().await?;
    stack.mysql.run_sql("CREATE TABLE t (a INT, id INT PRIMARY KEY, b INT)").await?;
    let origin = stack.start_origin(&format_resource("t", "t", "id", &["b"], "")).await?;
    stack.mysql.run_sql("--\nALTER TABLE t\n DROP COLUMN a").await?;
    stack.mysql.run_sql("INSERT INTO t VALUES (7, 99)").await?;
    assert_eq!(origin.public.get("/t/7").await?.json(), json!({"b": 99}));
    Ok(())
}

#[tokio::test]
async fn rows_are_never_decoded_by_a_schema_that_their_table_map_does_not_fit() -> Result<()> {
    let stack = start_servers().await?;
    stack
        .mysql
        .run_sql("CREATE TABLE t (a INT, id INT PRIMARY KEY, b INT, c BIGINT NOT NULL DEFAULT 0)")
        .await?;
    let origin =
        stack.start_origin(&(format_resource("t", "t", "id", &["b"], "") + HIGH_RATE_LIMIT_CONFIG)).await?;
    let changes = [
        "ALTER TABLE t DROP a",
        "ALTER TABLE t ADD a INT NOT NULL DEFAULT 0 FIRST",
        // Then the same number of columns: with other types, other NULLs, and only other names.
        "ALTER TABLE t MODIFY c BIGINT NOT NULL DEFAULT 0 AFTER a",
        "ALTER TABLE t MODIFY b INT AFTER c",
        "SET GLOBAL binlog_row_metadata = FULL; ALTER TABLE t MODIFY id INT FIRST, MODIFY a INT NOT NULL DEFAULT 0 AFTER b",
    ];
    for (id, change) in (1..).zip(changes) {
        stack.mysql.run_sql(&format!("SET sql_log_bin = 0; {change}")).await?;
        stack.mysql.run_sql(&format!("INSERT INTO t (id, b) VALUES ({id}, 99)")).await?;
        assert_eq!(origin.public.get(format!("/t/{id}")).await?.json(), json!({"b": 99}), "{change}");
        assert_matches_table(&origin, &stack.mysql, "t", "t", change).await?;
    }
    Ok(())
}

#[tokio::test]
async fn rows_whose_delete_is_rolled_back_stay_in_the_filter() -> Result<()> {
    let app = App::start_on_stack(
        start_servers_with_users().await?,
        &format!("{HIGH_RATE_LIMIT_CONFIG}{USERS_CONFIG}filter = \"exact\""),
    )
    .await?;
    // MySQL can't undo a write to MyISAM, so a version may log the rollback instead of dropping the rows.
    app.run_sql(
        "CREATE TABLE log (id INT) ENGINE = MyISAM; BEGIN; SAVEPOINT s; INSERT INTO log VALUES (1); \
         DELETE FROM users WHERE id = 1; ROLLBACK TO s; COMMIT",
    )
    .await?;
    app.wait_for_replication().await?;
    assert_eq!(app.origin.public.get("/users/1").await?.status, 200);
    Ok(())
}

#[tokio::test]
async fn an_xa_transaction_that_is_prepared_before_a_rebuild_is_visible_at_its_commit() -> Result<()> {
    let app = App::start().await?;
    let (generation, binlog_block) = (app.get_generation().await, app.proxy.block(Traffic::Binlog, ""));
    app.run_sql("ALTER TABLE users MODIFY id BIGINT AUTO_INCREMENT").await?;
    app.run_sql("XA START 'x'; INSERT INTO users VALUES (150, 'xa', NULL); XA END 'x'; XA PREPARE 'x'")
        .await?;
    drop(binlog_block);
    app.wait_for_rebuild(&generation).await?;
    app.run_sql("XA COMMIT 'x'").await?;
    assert_eq!(app.origin.public.get(ABSENT_USER).await?.status, 200);
    Ok(())
}

#[tokio::test]
async fn a_key_column_that_has_just_changed_hides_no_row() -> Result<()> {
    let stack = start_servers().await?;
    stack.mysql.run_sql("CREATE TABLE t (id INT PRIMARY KEY, k VARCHAR(3) COLLATE utf8mb4_bin UNIQUE, b VARBINARY(3) UNIQUE)").await?;
    let config = ["id", "k", "b"].map(|key| format_resource(key, "t", key, &["id"], "")).concat()
        + HIGH_RATE_LIMIT_CONFIG;
    let (origin, proxy) = start_origin_behind_proxy(&stack, &config).await?;
    let edge = start_warm_edge(&origin, "/id/1").await?;
    edge.warm_up("/k/a").await?;
    assert_eq!(edge.api.get("/id/5000000000").await?.status, 400);

    // Prevents a read barrier from propagating the change to the origin.
    let _binlog_block = proxy.block(Traffic::Binlog, "");
    let change = "ALTER TABLE t MODIFY id BIGINT, MODIFY k VARCHAR(9) COLLATE utf8mb4_general_ci, MODIFY b VARBINARY(9)";
    stack.mysql.run_sql(&format!("{change}; INSERT INTO t VALUES (5000000000, 'robert', 'robert')")).await?;
    for path in ["/id/5000000000", "/b/robert", "/k/ROBERT"] {
        for api in [&origin.public, &edge.api] {
            wait_until_served(api, path).await?;
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_column_that_the_account_can_not_see_costs_no_rebuild() -> Result<()> {
    // MariaDB needs a grant on the whole table.
    let stack = start_servers_on(Server::from_env()?.or_mysql(), &[]).await?;
    let schema = "CREATE TABLE t (id INT PRIMARY KEY, b INT, secret INT INVISIBLE); CREATE USER gate; \
        GRANT SELECT (id, b) ON t TO gate; GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO gate";
    stack.mysql.run_sql(schema).await?;
    let url = xtask::mysql::format_url(stack.mysql.port).replace("root", "gate");
    let installation = stack
        .install(&format_resource("t", "t", "id", &["b"], ""))?
        .with_variable("NULLGATE_MYSQL_URL", &url);
    let origin = Origin::start(installation).await?;
    origin.wait_until_protected().await?;
    stack.mysql.run_sql("INSERT INTO t VALUES (1, 2)").await?;
    assert_matches_table(&origin, &stack.mysql, "t", "t", "an insert").await?;
    assert_eq!(origin.get_resource_status("t").await["builds_finished"], 1);
    Ok(())
}
