//! The `nullgate` command.

mod doctor;
mod explain;
mod init;
mod job_client;
mod jobs;
mod lines;
mod output;
mod proxy_config;
mod replay;
mod running;
mod serve;
mod snapshot;
mod status;
mod top;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

use crate::config::Config;
use crate::telemetry::logging;

/// Keeps requests for absent keys away from MySQL: it guards an application, or serves rows itself.
///
/// Exits with 0 when all is well, 1 when `status`, `doctor`, `explain`, `verify` or `replay` finds a fault or
/// `snapshot contains` an absent key, and 2 when the command itself fails.
#[derive(Parser)]
#[command(name = "nullgate", version)]
struct Arguments {
    /// The configuration file
    #[arg(long, short, global = true, value_name = "FILE", default_value = "nullgate.toml")]
    config: PathBuf,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Write a configuration from the schema of the database at NULLGATE_MYSQL_URL, or add tables to one
    Init {
        /// The tables to include [default: all]
        tables: Vec<String>,
    },
    /// Check the servers and the tables, and print the fix for each fault
    Doctor,
    /// Run the origin; SIGHUP reloads its resources, guards and limits
    Serve,
    /// Show the traffic and the filters of the running origin
    Status {
        /// Print this origin's state and counters as JSON
        #[arg(long)]
        json: bool,
    },
    /// Show the last minute's heaviest clients, most-missed keys and 429s
    Top {
        /// Print them as JSON
        #[arg(long)]
        json: bool,
    },
    /// Show what the filter, the cache and MySQL say of a key, or of a guarded URL
    Explain {
        /// The key's resource, or a guarded URL with or without its host
        #[arg(value_name = "RESOURCE|URL")]
        subject: String,
        /// The key, not percent-encoded; a key of several columns has a value for each
        #[arg(allow_negative_numbers = true)]
        key: Vec<String>,
    },
    /// Print what makes a proxy ask the guards before it passes a request to the application
    ProxyConfig {
        /// The proxy in front of the application
        proxy: proxy_config::Proxy,
    },
    /// Report what the guards would have refused of the requests in access logs
    Replay {
        /// In the common or combined format, plain or gzipped; `-` is standard input
        #[arg(required = true, value_name = "LOG")]
        logs: Vec<PathBuf>,
    },
    /// Compare the filters and the cache with MySQL now, and repair what differs
    Verify(jobs::Selection),
    /// Build new filters and retire the cached rows
    Rebuild(jobs::Selection),
    /// Publish snapshots that hold all that MySQL has committed so far
    Publish {
        #[command(flatten)]
        selection: jobs::Selection,
        /// Also write the snapshot of the one selected resource to this file; `-` is standard output
        #[arg(long, value_name = "FILE")]
        out: Option<PathBuf>,
    },
    /// Read a snapshot that `publish --out` wrote, with no server
    #[command(subcommand)]
    Snapshot(snapshot::Command),
    /// Print a shell's completions for this command
    Completions {
        /// The shell that is to load them
        shell: clap_complete::Shell,
    },
}

pub async fn run() -> ExitCode {
    match run_command(Arguments::parse()).await {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::from(1),
        Err(error) => {
            eprintln!("nullgate: {}", logging::describe_error(&error));
            ExitCode::from(2)
        }
    }
}

/// Runs `command`, and returns `false` if it found a fault.
async fn run_command(Arguments { config: path, command }: Arguments) -> Result<bool> {
    let load_config = |log_level| {
        let config = Config::load(&path)?;
        logging::init(config.log_format, log_level);
        anyhow::Ok(config)
    };
    match command {
        Command::Init { tables } => init::run(&path, &tables).await?,
        Command::Doctor => return doctor::run(&load_config("off")?).await,
        Command::Serve => serve::run(&path, load_config("info")?).await?,
        Command::Status { json } => return status::run(&load_config("off")?, json).await,
        Command::Top { json } => top::run(&load_config("off")?, json).await?,
        Command::Explain { subject, key } => return explain::run(&load_config("off")?, subject, key).await,
        Command::Snapshot(command) => return snapshot::run(&command),
        Command::Completions { shell } => {
            clap_complete::generate(shell, &mut Arguments::command(), "nullgate", &mut std::io::stdout());
        }
        Command::ProxyConfig { proxy } => print!("{}", proxy_config::render(&load_config("off")?, proxy)?),
        Command::Replay { logs } => return replay::run(&load_config("off")?, &logs).await,
        Command::Verify(selection) => return jobs::verify(&load_config("error")?, &selection).await,
        Command::Rebuild(selection) => jobs::rebuild(&load_config("warn")?, &selection).await?,
        Command::Publish { selection, out } => {
            jobs::publish(&load_config("warn")?, &selection, out.as_deref()).await?
        }
    }
    Ok(true)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_and_option_has_help_text() {
        let mut commands = vec![Arguments::command()];
        while let Some(command) = commands.pop() {
            assert!(command.get_about().is_some(), "{command}");
            for argument in command.get_arguments() {
                assert!(argument.get_help().is_some(), "{command} {}", argument.get_id());
            }
            commands.extend(command.get_subcommands().cloned());
        }
    }
}
