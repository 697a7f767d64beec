//! The Redis-protocol listener: its commands, its limits, and real clients.

mod clients;
mod commands;
mod limits;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use xtask::origin::INTERNAL_TOKEN;
use xtask::resp::{RENAMED_KEYS_CONFIG, parse_command};

use crate::app::*;

/// `settings` are top-level ones, and `resource_settings` follow those of `users`.
async fn start_origin(settings: &str, resource_settings: &str) -> Result<(Stack, Origin)> {
    let stack = start_servers_with_users().await?;
    let origin =
        stack.start_origin(&[settings, RESP_CONFIG, USERS_CONFIG, resource_settings].concat()).await?;
    Ok((stack, origin))
}

fn encode_commands(command_lines: &[&str]) -> Vec<u8> {
    command_lines.iter().flat_map(|line| parse_command(line).get_packed_command()).collect()
}

async fn connect(origin: &Origin) -> Result<TcpStream> {
    Ok(TcpStream::connect(("127.0.0.1", origin.resp.port)).await?)
}

/// Fails unless the origin closes the connection.
async fn read_until_closed(mut stream: TcpStream) -> Result<String> {
    let mut replies = Vec::new();
    tokio::time::timeout(TIMEOUT, stream.read_to_end(&mut replies)).await??;
    Ok(String::from_utf8_lossy_owned(replies))
}

/// Sends all of `command_lines` before it reads any reply, and returns the encoded replies.
async fn exchange_commands(mut stream: TcpStream, command_lines: &[&str]) -> Result<String> {
    tokio::time::timeout(TIMEOUT, stream.write_all(&encode_commands(command_lines))).await??;
    stream.shutdown().await?;
    read_until_closed(stream).await
}

/// [`exchange_commands`] on a new, authenticated connection.
pub async fn send_pipeline(origin: &Origin, command_lines: &[&str]) -> Result<String> {
    exchange_commands(origin.resp.open_stream().await?, command_lines).await
}
