//! A TCP proxy that adds network latency.

use std::time::Duration;

use anyhow::Result;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

/// Delays the bytes in each direction by half of `round_trip`. It doesn't limit bandwidth, or delay the TCP
/// handshake.
pub struct LatencyProxy {
    pub port: u16,
    _acceptor: JoinSet<()>,
}

impl LatencyProxy {
    pub async fn start(upstream_port: u16, round_trip: Duration) -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let (port, mut acceptor) = (listener.local_addr()?.port(), JoinSet::new());
        acceptor.spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(relay_connection(client, upstream_port, round_trip / 2));
            }
        });
        Ok(Self { port, _acceptor: acceptor })
    }
}

async fn relay_connection(mut client: TcpStream, upstream_port: u16, delay: Duration) -> Result<()> {
    let mut server = TcpStream::connect(("127.0.0.1", upstream_port)).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    tokio::try_join!(
        forward_delayed(from_client, to_server, delay),
        forward_delayed(from_server, to_client, delay)
    )
    .map(drop)
}

/// Copies bytes from `reader` to `writer`, each chunk `delay` after it was read.
async fn forward_delayed(mut reader: ReadHalf<'_>, mut writer: WriteHalf<'_>, delay: Duration) -> Result<()> {
    let (sender, mut in_flight) = mpsc::unbounded_channel();
    let read = async move {
        let mut buffer = Vec::with_capacity(1 << 16);
        while reader.read_buf(&mut buffer).await? > 0 {
            sender.send((Instant::now() + delay, buffer.clone()))?;
            buffer.clear();
        }
        anyhow::Ok(())
    };
    let write = async {
        while let Some((due_at, bytes)) = in_flight.recv().await {
            sleep_until(due_at).await;
            writer.write_all(&bytes).await?;
        }
        Ok(writer.shutdown().await?)
    };
    tokio::try_join!(read, write).map(drop)
}
