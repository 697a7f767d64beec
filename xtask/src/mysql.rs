//! A private MySQL or MariaDB server with a database named `app`.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use sqlx::mysql::{MySqlPoolOptions, MySqlQueryResult};
use sqlx::{AssertSqlSafe, Connection, MySqlConnection, MySqlPool};
use tempfile::TempDir;

use crate::process::{Process, find_free_port};
use crate::server::Server;
use crate::stack::format_resource_section;
use crate::tools;
use crate::wait::wait_until;

pub const USERS_TABLE: &str = "CREATE TABLE users (id BIGINT UNSIGNED AUTO_INCREMENT PRIMARY KEY, name VARCHAR(100) NOT NULL, email VARCHAR(200))";

pub const TOKENS_TABLE: &str = "CREATE TABLE tokens (id CHAR(36) PRIMARY KEY, name VARCHAR(100) NOT NULL)";

const SOCKET_FILE: &str = "socket";

pub struct Mysql {
    pub server: Server,
    pub process: Process,
    pub port: u16,
    pub pool: MySqlPool,
    directory: TempDir,
}

impl Mysql {
    /// Starts the kind of server that `SERVER_VARIABLE` names. `flags` come last, so they override the
    /// defaults.
    pub async fn start(flags: &[String]) -> Result<Self> {
        Self::start_on(Server::from_env()?, flags).await
    }

    pub async fn start_on(server: Server, flags: &[String]) -> Result<Self> {
        let (directory, port) = (tempfile::tempdir()?, find_free_port());
        let data_directory = directory.path().join("data");
        tools::run_command(
            Command::new("cp").arg("-R").arg(server.get_data_template()?).arg(&data_directory),
        )?;
        let init_file = directory.path().join("init.sql");
        let collation = server.translate_collations("utf8mb4_0900_ai_ci");
        let init_sql = format!(
            "SET sql_log_bin = 0;\nCREATE DATABASE IF NOT EXISTS app COLLATE {collation};\n\
             CREATE USER IF NOT EXISTS root@'%';\nGRANT ALL ON *.* TO root@'%' WITH GRANT OPTION;\n"
        );
        std::fs::write(&init_file, init_sql)?;

        let mut command = server.build_command(&data_directory)?;
        command.args([
            "--bind-address=127.0.0.1".to_owned(),
            format!("--port={port}"),
            format!("--server-id={port}"),
            // At startup MariaDB deletes the temporary tables in `tmpdir`, which crashes another server that
            // uses them.
            format!("--tmpdir={}", directory.path().display()),
            format!("--init-file={}", init_file.display()),
        ]);
        command.arg(format!("--socket={}", directory.path().join(SOCKET_FILE).display())).args(flags);
        let process = Process::spawn(command, directory.path().join("log"))?;
        let pool = MySqlPoolOptions::new()
            .max_connections(8)
            .acquire_timeout(Duration::from_secs(5))
            .connect_lazy(&format_url(port))?;
        let mut mysql = Self { server, process, port, pool, directory };
        mysql.wait_until_ready().await?;
        Ok(mysql)
    }

    pub async fn restart_cleanly(&mut self) -> Result<()> {
        self.process.stop().await?;
        self.restart().await
    }

    /// Kills the server if it is running, as in a crash, and starts it again.
    pub async fn restart(&mut self) -> Result<()> {
        self.process.restart()?;
        self.wait_until_ready().await
    }

    async fn wait_until_ready(&mut self) -> Result<()> {
        let url = format_url(self.port);
        self.process.wait_until(async || MySqlConnection::connect(&url).await.is_ok()).await
    }

    pub fn get_data_directory(&self) -> PathBuf {
        self.directory.path().join("data")
    }

    pub fn get_socket_path(&self) -> PathBuf {
        self.directory.path().join(SOCKET_FILE)
    }

    /// Opens a connection outside the pool, for session settings and open transactions.
    pub async fn open_session(&self) -> Result<MySqlConnection> {
        Ok(MySqlConnection::connect(&format_url(self.port)).await?)
    }

    /// Runs `statements` in a new session.
    pub async fn run_sql(&self, statements: &str) -> Result<MySqlQueryResult> {
        execute(&mut self.open_session().await?, statements).await
    }

    /// Returns the output of `mysqldump app` with default options.
    pub async fn dump(&self) -> Result<Vec<u8>> {
        let output = self.build_client(tools::MYSQLDUMP.resolve_path()?).arg("app").output().await?;
        ensure!(output.status.success(), "mysqldump: {}", String::from_utf8_lossy(&output.stderr));
        Ok(output.stdout)
    }

    /// Loads `dump` with the `mysql` client, bypassing the binlog. A GTID server's dump disables the binlog
    /// itself.
    pub async fn restore(&self, dump: &[u8]) -> Result<()> {
        let path = self.directory.path().join("dump.sql");
        std::fs::write(&path, dump)?;
        let mut client = self.build_client(tools::MYSQLDUMP.resolve_path()?.with_file_name("mysql"));
        // The server rejects the dump's `GTID_PURGED` statement, and `--force` continues after that error.
        client.args(["--force", "app"]).stdin(std::fs::File::open(path)?);
        client.args((self.server != Server::Gtids).then_some("--init-command=SET sql_log_bin = 0"));
        let errors = String::from_utf8(client.output().await?.stderr)?;
        ensure!(errors.lines().all(|line| line.contains("GTID_PURGED")), "mysql: {errors}");
        Ok(())
    }

    fn build_client(&self, program: PathBuf) -> tokio::process::Command {
        let mut command = tokio::process::Command::from(tools::build_command(program));
        command.args(["--no-defaults", "--user=root", "--host=127.0.0.1", &format!("--port={}", self.port)]);
        command
    }

    pub async fn replicate_from(&self, source: &Self) -> Result<()> {
        let port = source.port;
        let auto_position = u8::from(self.server == Server::Gtids);
        let for_mysql = format!(
            "CHANGE REPLICATION SOURCE TO SOURCE_HOST = '127.0.0.1', SOURCE_PORT = {port}, SOURCE_USER = 'root', \
             SOURCE_AUTO_POSITION = {auto_position}"
        );
        let for_mariadb =
            format!("CHANGE MASTER TO MASTER_HOST = '127.0.0.1', MASTER_PORT = {port}, MASTER_USER = 'root'");
        self.run_sql(&(self.server.select_variant(for_mysql, for_mariadb) + "; START REPLICA"))
            .await
            .map(drop)
    }

    /// Until `unblock_commits`, commits are written to the binlog and then wait for a semi-sync
    /// acknowledgement that no replica sends.
    pub async fn block_commits(&self) -> Result<()> {
        if self.server != Server::Mariadb && self.query_text("@@rpl_semi_sync_source_enabled").await.is_err()
        {
            self.run_sql("INSTALL PLUGIN rpl_semi_sync_source SONAME 'semisync_source.so'").await?;
        }
        let semi_sync =
            self.server.select_variant("GLOBAL rpl_semi_sync_source", "GLOBAL rpl_semi_sync_master");
        let settings = format!(
            "SET {semi_sync}_wait_point = AFTER_SYNC, {semi_sync}_timeout = 60000, {semi_sync}_enabled = ON"
        );
        self.run_sql(&settings).await.map(drop)
    }

    pub async fn wait_for_blocked_commit(&self) -> Result<()> {
        let status_variable = self
            .server
            .select_variant("Rpl_semi_sync_source_wait_sessions", "Rpl_semi_sync_master_wait_sessions");
        wait_until(Duration::from_secs(30), async || {
            self.get_status(status_variable).await.is_ok_and(|count| count > 0)
        })
        .await
        .map(drop)
    }

    pub async fn unblock_commits(&self) -> Result<()> {
        let semi_sync = self.server.select_variant("rpl_semi_sync_source", "rpl_semi_sync_master");
        self.run_sql(&format!("SET GLOBAL {semi_sync}_enabled = OFF")).await.map(drop)
    }

    /// Evaluates the SQL `expression`, and returns its value as text.
    pub async fn query_text(&self, expression: &str) -> Result<String> {
        Ok(sqlx::query_scalar(AssertSqlSafe(format!("SELECT CAST(({expression}) AS CHAR)")))
            .fetch_one(&self.pool)
            .await?)
    }

    /// Inserts a row for each `n` in `1..=count`; `values` are expressions in `n`.
    pub async fn insert_rows(&self, table_and_columns: &str, values: &str, count: u64) -> Result<()> {
        const BATCH_ROWS: u64 = 50_000;
        let mut session = self.open_session().await?;
        execute(&mut session, &format!("/*!80000 SET cte_max_recursion_depth = {BATCH_ROWS} */")).await?;
        for start in (0..count).step_by(BATCH_ROWS as usize) {
            let (first, last) = (start + 1, count.min(start + BATCH_ROWS));
            let numbers = format!(
                "WITH RECURSIVE numbers (n) AS (SELECT {first} UNION ALL SELECT n + 1 FROM numbers WHERE n < {last})"
            );
            execute(
                &mut session,
                &format!("INSERT INTO {table_and_columns} {numbers} SELECT {values} FROM numbers"),
            )
            .await?;
        }
        Ok(())
    }

    pub async fn create_users(&self, count: u64) -> Result<()> {
        self.run_sql(USERS_TABLE).await?;
        self.insert_rows("users", "n, CONCAT('user ', n), CONCAT('user', n, '@example.com')", count).await
    }

    /// Creates `tokens` with `count` rows. The UUIDs ascend, as in version 7, which makes the inserts fast.
    pub async fn create_tokens(&self, count: u64) -> Result<()> {
        self.run_sql(TOKENS_TABLE).await?;
        self.insert_rows(
            "tokens",
            "CONCAT(LPAD(HEX(n), 8, '0'), INSERT(INSERT(INSERT(INSERT(LOWER(HEX(RANDOM_BYTES(12))), 13, 0, '-'), 9, 0, '-'), 5, 0, '-'), 1, 0, '-')), 'token'",
            count,
        )
        .await
    }

    /// Creates the tables `small0`, `small1`, … with the ids 1 and 2. Returns their public resources' configuration.
    pub async fn create_small_tables(&self, count: usize) -> Result<String> {
        let format_table = |index| {
            format!("CREATE TABLE small{index} (id SERIAL); INSERT INTO small{index} VALUES (1), (2);")
        };
        self.run_sql(&(0..count).map(format_table).collect::<String>()).await?;
        let format_section =
            |index| format_resource_section(&format!("small{index}"), &format!("small{index}"), "id");
        Ok((0..count).map(format_section).collect())
    }

    /// Inserts a row into each of the first `count` small tables every 20 ms, until a failure.
    pub async fn write_small_tables(&self, count: usize) -> Result<!> {
        let inserts: String =
            (0..count).map(|index| format!("INSERT INTO small{index} VALUES (NULL);")).collect();
        let mut session = self.open_session().await?;
        loop {
            execute(&mut session, &format!("BEGIN; {inserts} COMMIT")).await?;
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    /// Commits `megabytes` of row events in one compressed transaction, to the new table `name`.
    pub async fn commit_compressed_transaction(&self, name: &str, megabytes: u64) -> Result<()> {
        // The table stores nothing, and a tenth of each row is random, so that the compressed size is large too.
        let statements = format!(
            "SET binlog_transaction_compression = ON, cte_max_recursion_depth = 1000000; \
             CREATE TABLE {name} (body BLOB) ENGINE = BLACKHOLE; \
             INSERT INTO {name} WITH RECURSIVE t (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM t WHERE n < {megabytes} * 100) \
             SELECT REPEAT(RANDOM_BYTES(1000), 10) FROM t"
        );
        self.run_sql(&statements).await.map(drop)
    }

    /// Kills each connection that is running a statement with `fragment`, and returns their number.
    pub async fn kill_statements(&self, fragment: &str) -> Result<usize> {
        let query = sqlx::query_scalar(
            "SELECT CAST(ID AS UNSIGNED) FROM information_schema.PROCESSLIST \
             WHERE ID <> CONNECTION_ID() AND LOCATE(?, CONCAT_WS(' ', COMMAND, INFO))",
        );
        let ids: Vec<u64> = query.bind(fragment).fetch_all(&self.pool).await?;
        let mut killed_count = 0;
        for id in ids {
            // The connection may have closed meanwhile.
            killed_count += usize::from(self.run_sql(&format!("KILL {id}")).await.is_ok());
        }
        Ok(killed_count)
    }

    /// Returns how many statements have read `table`, by MySQL's count of read locks: each takes one.
    pub async fn count_table_reads(&self, table: &str) -> Result<u64> {
        let source = "performance_schema.table_lock_waits_summary_by_table";
        let count = format!(
            "SELECT COALESCE(SUM(COUNT_READ_EXTERNAL), 0) FROM {source} WHERE OBJECT_SCHEMA = 'app' AND OBJECT_NAME = '{table}'"
        );
        Ok(self.query_text(&count).await?.parse()?)
    }

    /// Returns the value of the global status `variable`.
    pub async fn get_status(&self, variable: &str) -> Result<u64> {
        let query = sqlx::query_as(AssertSqlSafe(format!("SHOW GLOBAL STATUS LIKE '{variable}'")));
        let (_, value): (String, String) = query.fetch_one(&self.pool).await?;
        Ok(value.parse()?)
    }
}

/// Returns one statement that inserts `thousands` * 1,000 users from `first_id` on. `thousands` is at most
/// 1,000.
pub fn build_import_statement(first_id: u64, thousands: u64) -> String {
    format!(
        "INSERT INTO users (id, name) WITH RECURSIVE t (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM t WHERE n < 999) \
         SELECT {first_id} + a.n * 1000 + b.n AS id, '' FROM t a, t b WHERE a.n < {thousands} ORDER BY id"
    )
}

pub fn format_url(port: u16) -> String {
    format!("mysql://root@127.0.0.1:{port}/app?ssl-mode=disabled")
}

pub async fn execute(session: &mut MySqlConnection, statements: &str) -> Result<MySqlQueryResult> {
    Ok(sqlx::raw_sql(AssertSqlSafe(statements)).execute(session).await?)
}
