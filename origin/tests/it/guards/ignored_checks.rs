//! Which invalid checks count towards the alert `NullgateChecksIgnored`.

use super::*;

#[derive(Debug, PartialEq)]
pub struct UncheckedCounts {
    /// The alert's metric.
    pub ignored: u64,
    pub unattributed: u64,
}

pub async fn get_unchecked_counts(origin: &Origin) -> Result<UncheckedCounts> {
    Ok(UncheckedCounts {
        ignored: origin.sum_metric(&["nullgate_ignored_checks_total"]).await? as u64,
        unattributed: origin.sum_metric(&["nullgate_unattributed_checks_total"]).await? as u64,
    })
}

/// Sends each kind of malformed check, asserts that it fails open, and returns the request count.
pub async fn send_malformed_checks(sender: &HttpClient) -> Result<u64> {
    let requests = [
        (sender.clone(), "/_nullgate/check"),
        (sender.with_header("x-forwarded-uri", ABSENT_TARGET), "/_nullgate/check"),
        (sender.with_header("x-forwarded-method", "GET"), "/_nullgate/check"),
        (sender.with_forwarded_target(ABSENT_TARGET), "/_nullgate/check/"),
    ];
    for (api, path) in &requests {
        assert_eq!(api.get(path).await?.status, 200, "{path}");
    }
    Ok(requests.len() as u64)
}

#[tokio::test]
async fn ignored_checks_exclude_malformed_ones_from_an_untrusted_peer_and_the_log_names_it() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let origin = stack.start_origin(GUARDS).await?;
    let mut request_count = 0;
    for sender in [origin.public.clone(), origin.public.with_header("x-forwarded-for", "192.0.2.1")] {
        request_count += send_malformed_checks(&sender).await?;
    }
    let expected = UncheckedCounts { ignored: 0, unattributed: request_count };
    assert_eq!(get_unchecked_counts(&origin).await?, expected);
    let log = origin.process.read_log();
    assert!(log.contains("from 127.0.0.1") && log.contains("not in `trusted_proxies`"), "{log}");
    Ok(())
}

#[tokio::test]
async fn ignored_checks_count_only_what_a_trusted_proxy_cannot_have_forwarded() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let origin = stack.start_origin(&build_config("")).await?;
    let mut unattributed = 0;
    for forwarded_for in ["192.0.2.1", "127.0.0.1", "unix:", ""] {
        unattributed +=
            send_malformed_checks(&origin.public.with_header("x-forwarded-for", forwarded_for)).await?;
    }
    assert_eq!(get_unchecked_counts(&origin).await?, UncheckedCounts { ignored: 0, unattributed });
    assert!(origin.process.read_log().contains("X-Forwarded-Method"), "{}", origin.process.read_log());

    let ignored = send_malformed_checks(&origin.public).await?;
    assert_eq!(get_unchecked_counts(&origin).await?, UncheckedCounts { ignored, unattributed });
    // The visitors' requests must not have used up the throttle of this warning.
    assert!(
        origin.process.read_log().contains("the proxy is misconfigured"),
        "{}",
        origin.process.read_log()
    );
    Ok(())
}
