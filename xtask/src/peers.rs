//! Starting the peers in `xtask/peers`: the alternative implementations that Nullgate is compared with.

use std::path::Path;

use anyhow::{Context, Result};
use xtask::process::{Process, Signal, find_free_port};
use xtask::stack::Stack;
use xtask::{mysql, redis, tools};

pub struct Peer {
    pub process: Process,
    pub port: u16,
}

impl Peer {
    pub async fn start_axum(binary_directory: &Path, stack: &Stack) -> Result<Self> {
        let port = find_free_port();
        let mut command = tools::build_command(binary_directory.join("peers"));
        command.args([
            port.to_string(),
            mysql::format_url(stack.mysql.port),
            redis::format_url(stack.redis.nodes[0].port),
        ]);
        let mut process = Process::spawn(command, stack.redis.nodes[0].directory.path().join("peers.log"))?;
        process.wait_for_port(port).await?;
        Ok(Self { process, port })
    }

    /// Starts the nginx + LuaJIT peer. Without RedisBloom it reads one bit of a bitmap instead, which is
    /// cheaper.
    pub async fn start_nginx(stack: &Stack) -> Result<Self> {
        let (port, redis_node) = (find_free_port(), &stack.redis.nodes[0]);
        let mut config = include_str!("../peers/nginx.conf")
            .replace("18020", &port.to_string())
            .replace("16379", &redis_node.port.to_string());
        if redis::get_module_path().is_none() {
            config = config.replace(
                r#"r["bf.exists"](r, "bf:user_ids", id)"#,
                r#"r:getbit("bf:user_ids", id % 4294967296)"#,
            );
        }
        std::fs::write(redis_node.directory.path().join("nginx.conf"), config)?;
        let mut command = tools::build_command("nginx");
        command.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(redis_node.directory.path());
        let start = async {
            let mut process = Process::spawn(command, redis_node.directory.path().join("nginx.log"))?;
            process.stop_signal = Signal::SIGTERM;
            process.wait_for_port(port).await.map(|()| Self { process, port })
        };
        start
            .await
            .context("the nginx peer needs Debian's nginx-light, libnginx-mod-http-lua and lua-nginx-redis")
    }
}
