use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use nullgate_shared::layer::Hop;
use nullgate_shared::limit::{Client, Limiter, Limits, UserLimit};
use nullgate_shared::problem::Problem;
use proptest::prelude::*;

const WINDOW_MILLIS: u64 = 10_000;

fn build_limits(requests: u32) -> Limits {
    let window = Duration::from_millis(WINDOW_MILLIS);
    Limits { requests: requests.try_into().unwrap(), window, per_user: None, misses: None, allow: Vec::new() }
}

fn build_client(address: &str) -> Client {
    Client::new(&[], address.parse().unwrap(), None)
}

fn to_time(millis: u64) -> Duration {
    Duration::from_secs(1_800_000_000) + Duration::from_millis(millis)
}

fn get_retry_after(problem: &Problem) -> u64 {
    problem
        .build_headers(Hop::Edge)
        .iter()
        .find(|(name, _)| *name == "retry-after")
        .unwrap()
        .1
        .parse()
        .unwrap()
}

fn count_admitted(limiter: &mut Limiter, client: &Client, attempt_count: u32) -> usize {
    (0..attempt_count).filter(|_| limiter.admit(client, 1, to_time(0)).is_ok()).count()
}

proptest! {
    #![proptest_config(crate::build_seeded_config())]

    #[test]
    fn refusals_occur_only_over_the_limit_and_retry_after_is_accurate(steps in prop::collection::vec((0..1_500_u64, 1..6_u32), 1..200)) {
        let (mut limiter, client) = (Limiter::new(build_limits(20), 1), build_client("192.0.2.1"));
        let (mut now, mut passed) = (0, Vec::new());
        for (delay, cost) in steps {
            now += delay;
            let used_within = |span: u64, now: u64, passed: &[(u64, u32)]| passed.iter().filter(|(admitted_at, _)| now - admitted_at < span).map(|(_, cost)| cost).sum::<u32>();
            if let Err(refusal) = limiter.admit(&client, cost, to_time(now)) {
                prop_assert!(used_within(WINDOW_MILLIS, now, &passed) + cost > 20, "refused under the limit");
                let wait = get_retry_after(&refusal) * 1_000;
                prop_assert!(limiter.admit(&client, cost, to_time(now + wait - 1_000)).is_err(), "Retry-After is too long");
                now += wait;
                prop_assert!(limiter.admit(&client, cost, to_time(now)).is_ok(), "Retry-After is too short");
            }
            passed.push((now, cost));
            prop_assert!(used_within(WINDOW_MILLIS * 15 / 16, now, &passed) <= 20);
        }
    }
}

#[test]
fn a_client_is_its_ipv4_address_or_its_ipv6_64() {
    assert_eq!(build_client("::ffff:192.0.2.1"), build_client("192.0.2.1"));
    assert_ne!(build_client("::ffff:192.0.2.1"), build_client("::ffff:192.0.2.2"));
    assert_eq!(build_client("2001:db8:0:1::1"), build_client("2001:db8:0:1:ffff::2"));
    assert_ne!(build_client("2001:db8:0:1::1"), build_client("2001:db8:0:2::1"));
}

#[test]
fn an_allowed_range_is_never_limited() {
    let allowed =
        Client::new(&["10.0.0.0/8".parse().unwrap()], "::ffff:10.1.2.3".parse().unwrap(), Some(b"key"));
    assert_eq!(count_admitted(&mut Limiter::new(build_limits(5), 1), &allowed, 100), 100);
}

#[test]
fn the_user_limit_applies_on_top_of_the_address_limit() {
    let per_user = Some(UserLimit { header: "x-api-key".into(), requests: 3.try_into().unwrap() });
    let mut limiter = Limiter::new(Limits { per_user, ..build_limits(5) }, 1);
    let mut send = |address: &str, key: &str| {
        count_admitted(&mut limiter, &Client::new(&[], address.parse().unwrap(), Some(key.as_bytes())), 9)
    };
    assert_eq!(send("192.0.2.1", "a"), 3);
    assert_eq!(send("192.0.2.2", "a"), 0, "another address doesn't reset the limit of the key");
    assert_eq!(send("192.0.2.1", "b"), 2, "another key doesn't reset the limit of the address");
}

#[test]
fn miss_limit_blocks_an_enumerator_but_not_a_client_that_mostly_hits() {
    let mut limiter = Limiter::new(Limits { misses: Some(10.try_into().unwrap()), ..build_limits(1_000) }, 1);
    let mut send = |address: &str, hits_per_miss: u32| {
        let client = build_client(address);
        let served = (1..=300).filter(|request| {
            let passes = limiter.admit(&client, 1, to_time(0)).is_ok();
            limiter.record_misses(
                &client,
                u32::from(passes && request % (hits_per_miss + 1) == 0),
                to_time(0),
            );
            passes
        });
        served.count()
    };
    assert_eq!(send("192.0.2.1", 0), 10);
    assert_eq!(send("192.0.2.2", 2), 300);
}

#[test]
fn batch_larger_than_the_quota_returns_400() {
    let refusal =
        Limiter::new(build_limits(5), 1).admit(&build_client("192.0.2.1"), 6, to_time(0)).unwrap_err();
    assert!(refusal.status == 400 && refusal.detail.contains("at most 5"), "{refusal:?}");
}

#[test]
fn merging_cluster_totals_is_idempotent() {
    let (mut limiter, client) = (Limiter::new(build_limits(10), 1), build_client("192.0.2.1"));
    count_admitted(&mut limiter, &client, 3);
    let mut totals = limiter.take_report(to_time(0));
    count_admitted(&mut limiter, &client, 1);
    totals[0].counts[0].1 += 4;
    limiter.merge(&totals, to_time(0));
    limiter.merge(&totals, to_time(0));
    assert_eq!(count_admitted(&mut limiter, &client, 9), 10 - 3 - 1 - 4);
}

#[test]
fn ten_million_addresses_neither_evict_a_heavy_client_nor_block_a_new_one() {
    let memory = allocation_counter::measure(|| {
        let (mut limiter, heavy) = (Limiter::new(build_limits(100), 1), build_client("192.0.2.1"));
        assert_eq!(count_admitted(&mut limiter, &heavy, 200), 100);
        for address in 0..10_000_000 {
            let one_time_client = Client::new(&[], IpAddr::V4(Ipv4Addr::from_bits(address)), None);
            assert!(limiter.admit(&one_time_client, 1, to_time(0)).is_ok());
        }
        assert_eq!(count_admitted(&mut limiter, &heavy, 1), 0);
        assert_eq!(count_admitted(&mut limiter, &build_client("192.0.2.2"), 200), 100);
    });
    assert!(memory.bytes_max < 12_000_000, "{} bytes", memory.bytes_max);
}

#[test]
fn origin_preserves_reported_ticks_and_returns_totals_only_for_heavy_clients() {
    let [mut isolate, mut origin] = [1, 2].map(|seed| Limiter::new(build_limits(100), seed));
    let (heavy, light) = (build_client("192.0.2.1"), build_client("192.0.2.2"));
    assert_eq!([count_admitted(&mut isolate, &heavy, 60), count_admitted(&mut isolate, &light, 6)], [60, 6]);
    assert_eq!(
        count_admitted(&mut isolate, &build_client("192.0.2.3"), 50),
        50,
        "no other node sees this one"
    );
    origin.admit(&heavy, 40, to_time(5_000)).unwrap();

    let totals = origin.merge_reports(&isolate.take_report(to_time(5_000)), to_time(5_000));
    assert_eq!(
        totals.iter().map(|tally| Some(tally.subject)).collect::<Vec<_>>(),
        [heavy.get_address_subject()]
    );
    isolate.merge(&totals, to_time(5_000));
    for limiter in [&mut isolate, &mut origin] {
        assert_eq!(get_retry_after(&limiter.admit(&heavy, 1, to_time(5_000)).unwrap_err()), 5);
    }
    let for_redis = origin.take_report(to_time(5_000)).into_iter().flat_map(|tally| tally.counts);
    assert_eq!(for_redis.map(|(_, count)| count).sum::<u32>(), 156);
}

#[test]
fn a_request_that_the_origin_counts_a_tick_after_the_edge_counts_once() {
    let [mut isolate, mut origin] = [1, 2].map(|seed| Limiter::new(build_limits(100), seed));
    let client = build_client("192.0.2.1");
    isolate.admit(&client, 60, to_time(600)).unwrap();
    isolate.delegate_report(&client, 60, to_time(600));
    origin.admit(&client, 61, to_time(700)).unwrap();
    let totals = origin.merge_reports(&isolate.take_report(to_time(800)), to_time(900));
    isolate.merge(&totals, to_time(1_000));
    assert_eq!([40, 39].map(|cost| isolate.admit(&client, cost, to_time(1_000)).is_ok()), [false, true]);
}

#[test]
fn cluster_miss_totals_are_returned_with_request_totals() {
    let limits = Limits { misses: 100.try_into().ok(), ..build_limits(10_000) };
    let [mut isolate, mut origin] = [1, 2].map(|seed| Limiter::new(limits.clone(), seed));
    let client = build_client("192.0.2.1");
    for (limiter, requests, misses) in [(&mut origin, 499, 99), (&mut isolate, 1, 1)] {
        limiter.admit(&client, requests, to_time(0)).unwrap();
        limiter.record_misses(&client, misses, to_time(0));
    }
    let totals = origin.merge_reports(&isolate.take_report(to_time(0)), to_time(0));
    isolate.merge(&totals, to_time(0));
    assert_eq!(isolate.admit(&client, 1, to_time(0)), Ok(()));
}
