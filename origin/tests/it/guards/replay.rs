//! `nullgate replay`.

use std::io::Write;

use super::*;

fn format_log_line(request: &str, status: u16) -> String {
    format!("192.0.2.1 - - [05/Jan/2027:10:00:00 +0000] \"{request} HTTP/1.1\" {status} 12 \"-\" \"agent\"\n")
}

fn compress_gzip(text: &str) -> Result<Vec<u8>> {
    let mut compressed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    compressed.write_all(text.as_bytes())?;
    Ok(compressed.finish()?)
}

#[tokio::test]
async fn a_replay_counts_each_guard_and_lists_what_the_application_served() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let installation = stack.install(&build_config(""))?;
    let run_replay = async |bytes: &[u8], code, phrases: &[&str]| {
        std::fs::write(installation.directory.path().join("access.log"), bytes)?;
        assert_output(&installation, "replay access.log", code, phrases).await
    };
    let scan: String = (1..=25_000)
        .map(|id| format_log_line(&format!("GET /?p={id}"), if id <= ROWS && id != 150 { 200 } else { 404 }))
        .collect();
    let before = stack.mysql.count_table_reads("users").await?;
    run_replay(scan.as_bytes(), 0, &["stopped 24801 of 25000", "served none"]).await?;
    assert!(stack.mysql.count_table_reads("users").await? - before < 110);

    let requests = [
        ("GET /?p=1", 200),
        ("GET /?p=007", 200),
        ("POST /?p=150", 200),
        ("GET /?p=900", 404),
        ("GET /posts/150/old", 301),
    ];
    let log = requests.map(|(request, status)| format_log_line(request, status)).concat().repeat(2);
    let expected_output =
        run_replay(log.as_bytes(), 1, &["stopped 4 of 10", "2     301  /posts/150/old"]).await?;
    let parse_counts = |guard| {
        expected_output
            .lines()
            .find(|line| line.contains(guard))
            .unwrap()
            .split_whitespace()
            .skip(2)
            .collect::<Vec<_>>()
    };
    assert_eq!(
        [parse_counts("/?p={id}"), parse_counts("{*rest}")],
        [["2", "2", "2", "0"], ["0", "0", "2", "2"]]
    );

    let crlf_log = format!("\u{feff}{}\r\n", log.replace('\n', "\r\n"));
    let (first, second) = log.split_at(100);
    for variant in [
        [compress_gzip(first)?, compress_gzip(second)?].concat(),
        crlf_log.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        crlf_log.into_bytes(),
        log.replace(" \"-\" \"agent\"", "").trim_end().into(),
        log.replace("agent", &"x".repeat(100_000)).into(),
        log.bytes().map(|byte| if byte == b'g' { 0xe9 } else { byte }).collect(),
    ] {
        assert_eq!(run_replay(&variant, 1, &[]).await?, expected_output);
    }
    run_replay(format!("{log}torn").as_bytes(), 1, &["skipped 1 line(s)", "line 11", "stopped 4 of 10"])
        .await?;
    run_replay(format_log_line("GET /about", 200).as_bytes(), 0, &["No request matched"]).await?;
    run_replay(b"{\"uri\": \"/\"}\n", 2, &["access.log", "common or combined"]).await?;
    run_replay(&compress_gzip(&scan)?[..5_000], 2, &["can't replay access.log"]).await?;
    assert_output(&installation, "replay missing.log", 2, &["missing.log"]).await.map(drop)
}
