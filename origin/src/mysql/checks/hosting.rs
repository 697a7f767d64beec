//! Where a server is hosted, which determines the advice for changing a setting.

use super::variables::Variables;
use crate::mysql::release::Product;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Hosting {
    SelfHosted(Product),
    Rds,
    Aurora,
    CloudSql,
    Azure,
}

impl Hosting {
    pub fn detect(variables: &Variables) -> Self {
        let version = variables.get("version");
        if !variables.get("aurora_version").is_empty() {
            Self::Aurora
        } else if variables.get("datadir").starts_with("/rdsdbdata") {
            Self::Rds
        } else if version.contains("-google") {
            Self::CloudSql
        } else if version.contains("-azure") {
            Self::Azure
        } else {
            Self::SelfHosted(variables.product)
        }
    }

    /// Advice for setting the global variable `name` to `value`, now and after a restart.
    pub fn format_set_advice(self, name: &str, value: &str) -> String {
        match self {
            Self::SelfHosted(Product::Mysql) => format!("Run:\n  SET PERSIST {name} = {value};"),
            Self::SelfHosted(Product::Mariadb) => {
                format!(
                    "Run:\n  SET GLOBAL {name} = {value};\nTo keep that, add {}",
                    format_option_lines(&[(name, value)])
                )
            }
            managed => managed.format_startup_option_advice(name, value),
        }
    }

    /// Advice for setting the variable `name`, which a running server can't change, to `value`.
    pub fn format_startup_option_advice(self, name: &str, value: &str) -> String {
        match self {
            Self::SelfHosted(_) => {
                format!("Restart it after adding {}", format_option_lines(&[(name, value)]))
            }
            Self::Rds => format!(
                "Set `{name}` to {value} in the instance's DB parameter group, which must be a custom one."
            ),
            Self::Aurora => {
                format!(
                    "Set `{name}` to {value} in a custom DB cluster parameter group, and reboot the writer."
                )
            }
            Self::CloudSql => {
                format!("Add the database flag `{name}` with the value {value}, and keep the other flags.")
            }
            Self::Azure => format!("Set the server parameter `{name}` to {value}."),
        }
    }

    pub fn format_enable_binlog_advice(self) -> String {
        match self {
            Self::SelfHosted(Product::Mysql) => {
                "Remove `skip-log-bin` and `disable-log-bin` from my.cnf, and restart it.".into()
            }
            Self::SelfHosted(Product::Mariadb) => {
                // MariaDB would otherwise keep every file until the disk is full.
                let lines = [
                    ("log_bin", "binlog"),
                    ("binlog_format", "ROW"),
                    ("binlog_expire_logs_seconds", "604800"),
                ];
                format!("Restart it after adding {}", format_option_lines(&lines))
            }
            Self::Rds => {
                "Turn on automated backups: set the backup retention period to 1 day or more.".into()
            }
            Self::Aurora => self.format_set_advice("binlog_format", "ROW"),
            Self::CloudSql => "Turn on point-in-time recovery, which restarts the instance.".into(),
            Self::Azure => self.format_set_advice("log_bin", "ON"),
        }
    }

    /// Advice for removing the replication source of a promoted server, as a clause of a sentence.
    pub fn get_reset_source_advice(self) -> &'static str {
        match self {
            Self::SelfHosted(_) => "have it forget its source with RESET REPLICA ALL",
            Self::Rds | Self::Aurora => {
                "have it forget its source with mysql.rds_reset_external_source, or rds_reset_external_master where it lacks that"
            }
            Self::CloudSql | Self::Azure => "finish the promotion in the provider's console",
        }
    }
}

fn format_option_lines(settings: &[(&str, &str)]) -> String {
    let lines: String = settings.iter().map(|(name, value)| format!("\n  {name} = {value}")).collect();
    format!("these lines to its option file, such as /etc/mysql/my.cnf:\n  [mysqld]{lines}")
}
