//! A `nullgate serve` process.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::Value;
use tempfile::TempDir;

use crate::http::{HttpClient, format_batch_query};
use crate::process::{Process, Signal, find_free_port};
use crate::resp::{RESP_CONFIG, RespClient};
use crate::{tools, wait};

/// These credentials protect only loopback servers with generated rows.
pub const EDGE_SECRET: &str = "local-edge-secret-0123456789";
pub const INTERNAL_TOKEN: &str = "local-internal-token-0123456789";

/// The path of a binary for the integration tests to run instead of the one that Cargo builds for them.
pub const BINARY_VARIABLE: &str = "NULLGATE_TEST_BINARY";

/// Builds the origin and the benchmark's peers in release mode, and returns the output directory.
pub fn build_release() -> Result<PathBuf> {
    tools::run_command(&mut tools::build_cargo_command(
        "build --release --package nullgate --package peers",
    ))?;
    Ok(tools::get_target_directory().join("release"))
}

/// Like [`build_release`], but faster: at `opt-level` 1, reusing this crate's compiled dependencies.
pub fn build_dev() -> Result<PathBuf> {
    tools::run_command(&mut tools::build_cargo_command(
        "build --bin nullgate --bin peers --config profile.dev.package.nullgate.opt-level=1",
    ))?;
    Ok(tools::get_target_directory().join("debug"))
}

/// A configuration file in a temporary directory, and the binary that reads it.
pub struct Installation {
    pub binary: PathBuf,
    pub directory: TempDir,
    pub environment: Vec<(String, String)>,
}

impl Installation {
    /// Creates an installation without a configuration file.
    pub fn empty(binary: &Path) -> Result<Self> {
        let secrets = [("NULLGATE_EDGE_SECRET", EDGE_SECRET), ("NULLGATE_INTERNAL_TOKEN", INTERNAL_TOKEN)];
        let variables = secrets.map(|(name, value)| (name.to_owned(), value.to_owned())).into();
        Ok(Self { binary: binary.to_owned(), directory: tempfile::tempdir()?, environment: variables })
    }

    pub fn new(binary: &Path, config: &str) -> Result<Self> {
        let installation = Self::empty(binary)?;
        std::fs::write(installation.get_config_path(), config)?;
        Ok(installation)
    }

    pub fn with_variable(mut self, name: &str, value: &str) -> Self {
        self.environment.push((name.to_owned(), value.to_owned()));
        self
    }

    pub fn get_config_path(&self) -> PathBuf {
        self.directory.path().join("nullgate.toml")
    }

    /// Builds a `nullgate` command from space-separated `arguments`.
    pub fn build_command(&self, arguments: &str) -> Command {
        let mut command = Command::new(&self.binary);
        // A developer's environment could point to a real database.
        command.env_remove("NULLGATE_MYSQL_URL").env_remove("NULLGATE_REDIS_URL");
        command.current_dir(&self.directory).envs(self.environment.clone()).args(arguments.split(' '));
        command
    }

    /// Runs `nullgate` with `arguments` to completion. Returns its exit code, and stdout followed by stderr.
    pub async fn run_command(&self, arguments: &str) -> Result<(i32, String)> {
        let output = tokio::process::Command::from(self.build_command(arguments)).kill_on_drop(true).output();
        let Output { status, stdout, stderr } =
            tokio::time::timeout(Duration::from_secs(120), output).await??;
        Ok((
            status.code().context("nullgate was terminated by a signal")?,
            String::from_utf8([stdout, stderr].concat())?,
        ))
    }
}

pub struct Origin {
    pub process: Process,
    pub public: HttpClient,
    /// Sends `INTERNAL_TOKEN` with each request.
    pub internal: HttpClient,
    /// It connects only if the configuration has `RESP_CONFIG`.
    pub resp: RespClient,
    pub installation: Installation,
}

impl Origin {
    /// Adds free ports to the configuration, and waits until the origin listens.
    pub async fn start(installation: Installation) -> Result<Self> {
        let (public, internal, resp) = (find_free_port(), find_free_port(), find_free_port());
        let config = std::fs::read_to_string(installation.get_config_path())?;
        let mut listeners =
            format!("listen = \"127.0.0.1:{public}\"\ninternal_listen = \"127.0.0.1:{internal}\"\n");
        let has_resp = config.contains(RESP_CONFIG);
        if has_resp {
            listeners += &RESP_CONFIG.replace(":0", &format!(":{resp}"));
        }
        let config: Vec<_> = config.lines().filter(|line| !line.contains("listen =")).collect();
        std::fs::write(installation.get_config_path(), listeners + &config.join("\n") + "\n")?;

        let mut process =
            Process::spawn(installation.build_command("serve"), installation.directory.path().join("log"))?;
        process.wait_for_port(if has_resp { resp } else { internal }).await?;
        Ok(Self {
            process,
            public: HttpClient::new(public),
            internal: HttpClient::new(internal).with_bearer_token(INTERNAL_TOKEN),
            resp: RespClient::new(resp),
            installation,
        })
    }

    pub async fn restart(&mut self) -> Result<()> {
        self.process.restart()?;
        self.process.wait_for_port(self.internal.port).await
    }

    pub fn edit_config(&self, edit: impl FnOnce(String) -> String) -> Result<()> {
        let path = self.installation.get_config_path();
        Ok(std::fs::write(&path, edit(std::fs::read_to_string(&path)?))?)
    }

    /// Applies `edit` to the configuration, sends SIGHUP, and returns the log output up to the reload's
    /// result.
    pub async fn reload(&mut self, edit: impl FnOnce(String) -> String) -> Result<String> {
        self.edit_config(edit)?;
        let log_offset = self.process.read_log().len();
        self.process.send_signal(Signal::SIGHUP);
        let read_new_log = || self.process.read_log().split_off(log_offset);
        let has_result = async || {
            ["the configuration", "old configuration"].iter().any(|marker| read_new_log().contains(marker))
        };
        wait::wait_until(Duration::from_secs(30), has_result).await?;
        Ok(read_new_log())
    }

    /// Returns the JSON of `/status`, or `null` if the origin doesn't respond.
    pub async fn get_status(&self) -> Value {
        self.internal.get("/status").await.map_or_default(|reply| reply.json())
    }

    pub async fn get_resource_status(&self, name: &str) -> Value {
        let resources = self.get_status().await["resources"].as_array().cloned().unwrap_or_default();
        resources.into_iter().find(|resource| resource["name"] == name).unwrap_or_default()
    }

    pub async fn is_ready(&self) -> bool {
        self.internal.get("/readyz").await.is_ok_and(|reply| reply.status == 200)
    }

    /// Returns whether every resource has a current filter replica and no build is in progress.
    pub async fn is_protected(&self) -> bool {
        let status = self.get_status().await;
        let is_built = |resource: &Value| resource["build"].is_null();
        status["healthy"] == true
            && status["resources"].as_array().is_some_and(|all| all.iter().all(is_built))
    }

    pub async fn wait_until_protected(&self) -> Result<Duration> {
        wait::wait_until(Duration::from_secs(120), async || self.is_protected().await)
            .await
            .with_context(|| format!("the origin did not become protected:\n{}", self.process.read_log()))
    }

    /// Returns the fraction of `ids`, none of which has a row, that pass the filter of `resource`.
    pub async fn measure_false_positive_rate(
        &self,
        resource: &str,
        ids: impl IntoIterator<Item = u64>,
    ) -> Result<f64> {
        let ids: Vec<_> = ids.into_iter().collect();
        let before = self.sum_metric(&["nullgate_false_positives_total"]).await?;
        self.public
            .flood(
                8,
                ids.chunks(100).map(|ids| format!("/{resource}{}", format_batch_query(ids.iter().copied()))),
            )
            .await?;
        Ok((self.sum_metric(&["nullgate_false_positives_total"]).await? - before) / ids.len() as f64)
    }

    /// Returns the sum of the series whose name and labels contain all of `substrings`.
    pub async fn sum_metric(&self, substrings: &[&str]) -> Result<f64> {
        let text = self.internal.get("/metrics").await?.body;
        let series = text
            .lines()
            .filter(|line| !line.starts_with('#') && substrings.iter().all(|part| line.contains(part)));
        series.map(|line| Ok(line.rsplit(' ').next().unwrap_or_default().parse::<f64>()?)).sum()
    }
}
