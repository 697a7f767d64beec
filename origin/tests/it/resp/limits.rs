//! Malformed input, the limits, and what a pipeline costs the store.

use super::*;
use crate::probes::warm_cache;

#[tokio::test]
async fn malformed_or_oversized_input_gets_an_error_and_a_closed_connection() -> Result<()> {
    let (_stack, origin) = start_origin("", "").await?;
    for (is_authenticated, input, cause) in [
        (false, "POST / HTTP/1.1\r\n\r\n", "expected '*', got 'P'"),
        (false, "*11\r\n", "1 to 10 arguments"),
        (false, "*2\r\n$4\r\nAUTH\r\n$16384\r\n", "exceeds 16384 bytes"),
        (true, "*1000001\r\n", "1 to 1000000 arguments"),
        (true, "*1\r\n$16777216\r\n", "exceeds 16777216 bytes"),
        (true, "*1\r\n$4\r\nPING\r\n*1\r\n*1\r\n", "+PONG\r\n-ERR Protocol error: expected '$'"),
    ] {
        let mut stream =
            if is_authenticated { origin.resp.open_stream().await? } else { connect(&origin).await? };
        stream.write_all(input.as_bytes()).await?;
        let reply = read_until_closed(stream).await?;
        assert!(reply.contains("-ERR Protocol error") && reply.contains(cause), "{input:?}: {reply:?}");
    }
    let large = format!("ECHO {}", "a".repeat(9 << 20));
    let replies = send_pipeline(&origin, &["MULTI", &large, &large, "EXEC"]).await?;
    assert!(replies.contains("-ERR the transaction exceeds") && replies.contains("-EXECABORT"), "{replies}");
    let too_many_rows = format!("MGET{}", " users:1".repeat(100_001));
    assert!(send_pipeline(&origin, &[&too_many_rows]).await?.contains("at most 100000 rows"));
    Ok(())
}

#[tokio::test]
async fn connections_are_limited_and_unauthenticated_ones_time_out_despite_traffic() -> Result<()> {
    let (_stack, mut origin) = start_origin("max_connections = 8\nclient_timeout = '1s'\n", "").await?;
    let mut unauthenticated = connect(&origin).await?;
    let ping = encode_commands(&["PING"]);
    let is_closed = async || unauthenticated.write_all(&ping).await.is_err();
    wait_until(TIMEOUT, is_closed).await?;

    let mut streams = futures_util::future::try_join_all((0..8).map(|_| connect(&origin))).await?;
    assert_eq!(read_until_closed(connect(&origin).await?).await?, "-ERR max number of clients reached\r\n");
    for stream in streams.drain(..) {
        assert_eq!(read_until_closed(stream).await?, "");
    }
    let idle = origin.resp.open_stream().await?;
    origin.process.stop().await?;
    assert_eq!(read_until_closed(idle).await?, "");
    Ok(())
}

#[tokio::test]
async fn a_large_pipeline_never_deadlocks_and_a_client_that_never_reads_is_disconnected() -> Result<()> {
    let (_stack, origin) = start_origin("client_timeout = '3s'\n", "").await?;
    // In each direction, more than the sockets' buffers hold.
    let message = "a".repeat(1 << 16);
    let echo = format!("ECHO {message}");
    let replies = send_pipeline(&origin, &[echo.as_str()].repeat(400)).await?;
    assert!(replies == format!("$65536\r\n{message}\r\n").repeat(400), "{} bytes", replies.len());

    origin.process.reset_peak_memory()?;
    let memory_before = origin.process.get_peak_memory()?;
    let (mut stream, command) = (origin.resp.open_stream().await?, encode_commands(&[&echo]));
    let send_gigabyte = async {
        for _ in 0..16_384 {
            stream.write_all(&command).await?;
        }
        std::io::Result::Ok(())
    };
    assert!(tokio::time::timeout(TIMEOUT, send_gigabyte).await?.is_err());
    let growth = origin.process.get_peak_memory()? - memory_before;
    assert!(growth < 100_000_000, "{growth}");
    Ok(())
}

#[tokio::test]
async fn a_pipeline_of_cached_rows_costs_one_round_trip() -> Result<()> {
    let stack = start_single_redis_with_users().await?;
    let origin = stack.start_origin(&[RESP_CONFIG, USERS_CONFIG].concat()).await?;
    let commands: Vec<_> = (0..400).map(|index| format!("GET users:{}", 1 + index % 100)).collect();
    let commands: Vec<_> = commands.iter().map(String::as_str).collect();
    let expected = send_pipeline(&origin, &commands).await?;
    warm_cache(&origin, "/users/100").await?;
    let count_reads = async || stack.redis.nodes[0].count_calls("mget").await;
    // The audit reads the cache too, in some of the intervals.
    let is_one_read = async || {
        let before = count_reads().await.unwrap();
        assert_eq!(send_pipeline(&origin, &commands).await.unwrap(), expected);
        count_reads().await.unwrap() == before + 1
    };
    wait_until(TIMEOUT, is_one_read).await?;
    assert_eq!(count_lookup_selects(&origin).await?, 1);
    Ok(())
}
