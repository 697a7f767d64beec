//! The kinds of database server that Nullgate runs on, and the command that starts each.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use clap::ValueEnum;

use crate::tools::{self, MARIADBD, MYSQLD};

pub const SERVER_VARIABLE: &str = "NULLGATE_TEST_SERVER";

/// Minimal settings, so that several servers start quickly and run concurrently.
const SETTINGS: &str = "--no-defaults --skip-name-resolve --innodb-doublewrite=OFF \
    --innodb-flush-log-at-trx-commit=2 --innodb-flush-method=fsync --innodb-use-native-aio=OFF --sync-binlog=0";
/// The tests read only the table statistics of `performance_schema`. Its other buffers double the startup time.
const MYSQL_SETTINGS: &str = "--innodb-redo-log-capacity=32M --innodb-log-buffer-size=8M --mysqlx=OFF \
    --performance-schema-digests-size=0 --performance-schema-error-size=0 \
    --performance-schema-events-stages-history-long-size=0 --performance-schema-events-waits-history-long-size=0 \
    --performance-schema-events-statements-history-long-size=0 --performance-schema-events-statements-history-size=0 \
    --performance-schema-events-transactions-history-long-size=0 --performance-schema-instrument=memory/%=OFF";
const MARIADB_SETTINGS: &str =
    "--innodb-log-file-size=16M --max-recursive-iterations=1000000 --max-allowed-packet=64M";

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Server {
    /// MySQL with GTIDs
    Gtids,
    /// MySQL with its defaults, so GTIDs are off
    NoGtids,
    Mariadb,
}

impl Server {
    pub fn from_env() -> Result<Self> {
        let Ok(name) = std::env::var(SERVER_VARIABLE) else { return Ok(Self::Gtids) };
        Self::from_str(&name, true).map_err(anyhow::Error::msg)
    }

    pub fn get_name(self) -> String {
        self.to_possible_value().map_or_default(|value| value.get_name().to_owned())
    }

    /// Returns `self`, or `NoGtids` instead of MariaDB. For tests of MySQL-only features.
    pub fn or_mysql(self) -> Self {
        if self == Self::Mariadb { Self::NoGtids } else { self }
    }

    /// Returns `for_mariadb` if this server is MariaDB, and `for_mysql` otherwise.
    pub fn select_variant<T>(self, for_mysql: T, for_mariadb: T) -> T {
        if self == Self::Mariadb { for_mariadb } else { for_mysql }
    }

    /// On MariaDB, replaces the MySQL-only collations in `sql` with their closest equivalents.
    pub fn translate_collations(self, sql: &str) -> String {
        let replacements = [
            ("cs_0900", "uca1400_czech_nopad"),
            ("hu_0900", "uca1400_hungarian_nopad"),
            ("tr_0900", "uca1400_turkish_nopad"),
            ("vi_0900", "uca1400_vietnamese_nopad"),
            ("ja_0900_as_cs", "thai_520_w2"),
            ("0900_bin", "nopad_bin"),
            ("0900", "uca1400_nopad"),
        ];
        let replacements = self.select_variant(&[][..], &replacements);
        replacements
            .iter()
            .fold(sql.to_owned(), |sql, (mysql_name, mariadb_name)| sql.replace(mysql_name, mariadb_name))
    }

    /// Returns the path of the server's executable, and installs it if necessary.
    pub fn resolve_program_path(self) -> Result<PathBuf> {
        self.select_variant(MYSQLD, MARIADBD).resolve_path()
    }

    /// Builds the command that runs a server on `data_directory`, with the binlog settings that Nullgate
    /// needs.
    pub fn build_command(self, data_directory: &Path) -> Result<Command> {
        let mut command = self.build_base_command(&self.resolve_program_path()?, data_directory)?;
        command.args(nix::unistd::geteuid().is_root().then_some("--user=root"));
        command.args(match self {
            Self::Gtids => &["--gtid-mode=ON", "--enforce-gtid-consistency=ON"][..],
            Self::NoGtids => &[],
            Self::Mariadb => {
                &["--log-bin=binlog", "--binlog-format=ROW", "--log-slave-updates", "--performance-schema"]
            }
        });
        Ok(command)
    }

    /// Returns an initialised data directory, created on first use. Copying it is faster than initialising
    /// one.
    pub fn get_data_template(self) -> Result<PathBuf> {
        let program = self.resolve_program_path()?;
        let version = String::from_utf8(
            self.build_command_with_libraries(&program)?.arg("--version").output()?.stdout,
        )?;
        let version = version.split_whitespace().skip_while(|word| *word != "Ver").nth(1).unwrap_or_default();
        tools::create_once(&format!("mysql-data-{version}"), |data_directory| {
            if self == Self::Mariadb {
                let mut install = self.build_base_command(
                    &get_base_directory(&program)?.join("bin/mariadb-install-db"),
                    data_directory,
                )?;
                install.args(["--auth-root-authentication-method=normal", "--skip-test-db"]);
                return tools::run_command(install.stdout(std::process::Stdio::null()));
            }
            tools::run_command(
                self.build_base_command(&program, data_directory)?
                    .args(["--initialize-insecure", "--log-error-verbosity=1"]),
            )?;
            // Each copy then generates its own server UUID.
            Ok(std::fs::remove_file(data_directory.join("auto.cnf"))?)
        })
    }

    /// Builds a command for `program` with the settings that initialisation and serving share.
    fn build_base_command(self, program: &Path, data_directory: &Path) -> Result<Command> {
        let mut command = self.build_command_with_libraries(program)?;
        command
            .args(SETTINGS.split_whitespace())
            .args(self.select_variant(MYSQL_SETTINGS, MARIADB_SETTINGS).split_whitespace());
        command.arg(format!("--datadir={}", data_directory.display()));
        if self == Self::Mariadb {
            command.arg(format!("--basedir={}", get_base_directory(program)?.display()));
        }
        Ok(command)
    }

    /// Builds a command for `program`. For MariaDB it sets the library path, because Debian's package is
    /// unpacked together with the libraries that this machine lacks.
    fn build_command_with_libraries(self, program: &Path) -> Result<Command> {
        let mut command = tools::build_command(program);
        if self == Self::Mariadb {
            command.env(
                "LD_LIBRARY_PATH",
                get_base_directory(program)?.join(format!("lib/{}-linux-gnu", std::env::consts::ARCH)),
            );
        }
        Ok(command)
    }
}

/// Returns the installation prefix of `program`: the parent of its `bin` directory.
fn get_base_directory(program: &Path) -> Result<&Path> {
    program.ancestors().nth(2).context("the server's executable is not in a `bin` directory")
}
