use std::assert_matches;
use std::num::NonZeroU32;
use std::time::Duration;

use nullgate_shared::guard::{Guard, GuardPolicy, Outcome, Settings};
use nullgate_shared::journal::Id;
use nullgate_shared::layer::Layer;
use nullgate_shared::limit::Limits;
use nullgate_shared::problem::Problem;
use nullgate_shared::protocol::{EDGE_BUDGET_BYTES, Policy, ReplicaUpdate, SyncReply};
use nullgate_shared::replica::{Arrival, BarrierRound};

use super::*;
use crate::fixtures::{START, build_add_delta, build_offer, build_policy, build_snapshot};
use crate::request::Request;
use crate::state::POLICY_TTL;

const NOW: Duration = Duration::from_secs(1_800_000_000);
const LIMIT: u32 = 5;

/// Runs one sync at `NOW`. The origin has `users` and `stale`, and returns `update()` for each replica.
fn run_sync(gate: &mut Gate, update: impl Fn() -> ReplicaUpdate) {
    let round = begin_sync(gate);
    finish_sync(gate, round, update);
}

fn begin_sync(gate: &mut Gate) -> BarrierRound {
    gate.schedule.request_sync(1);
    let start = gate.schedule.plan_sync(NOW).unwrap();
    gate.schedule.begin_sync(start, NOW).unwrap()
}

fn finish_sync(gate: &mut Gate, round: BarrierRound, update: impl Fn() -> ReplicaUpdate) {
    let requested = gate.take_sync_request(NOW).replicas.into_keys();
    let resources = [("users", Duration::ZERO), ("stale", Duration::from_secs(1))];
    let limits = Limits {
        requests: NonZeroU32::new(LIMIT).unwrap(),
        window: Duration::from_secs(10),
        per_user: None,
        misses: None,
        allow: Vec::new(),
    };
    let resources =
        resources.map(|(name, max_staleness)| (name.to_owned(), build_policy(max_staleness))).into();
    let reply = SyncReply {
        policy_version: Id(1),
        policy: Some(Policy {
            resources,
            limits,
            cors: Default::default(),
            guards: gate.guards.policy().clone(),
        }),
        replicas: requested.map(|name| (name, update())).collect(),
        subject_counts: Vec::new(),
    };
    gate.schedule.finish_sync(round, true, NOW);
    gate.apply_reply(round, reply, NOW);
}

fn build_current_update() -> ReplicaUpdate {
    ReplicaUpdate::Current
}

/// Returns a freshly synced gate whose filters contain id 1.
fn build_warm_gate() -> Gate {
    let mut gate = Gate::new(1);
    run_sync(&mut gate, build_current_update);
    for name in ["users", "stale"] {
        for _ in 0..20 {
            gate.count_miss(name, NOW);
        }
        gate.resources.get_mut(name).unwrap().install_snapshot(build_snapshot(&[1]));
    }
    run_sync(&mut gate, build_current_update);
    gate
}

fn build_request<'a>(method: &'a str, target: &'a str) -> Request<'a> {
    Request { method, target, address: Some("192.0.2.1"), header: &|_| None }
}

fn decide(gate: &mut Gate, method: &str, target: &str, waited: Option<Arrival>, now: Duration) -> Decision {
    gate.decide_and_count(&build_request(method, target), waited, now)
}

fn send_get(gate: &mut Gate, target: &str, now: Duration) -> Decision {
    decide(gate, "GET", target, None, now)
}

fn unwrap_problem(decision: Decision) -> Problem {
    let Decision::Refuse(problem) = decision else { panic!("{decision:?} is not a refusal") };
    problem
}

fn unwrap_status(decision: Decision) -> u16 {
    unwrap_problem(decision).status.as_u16()
}

/// Returns the decision on a request that has to wait, after its sync has finished.
fn decide_after_sync(gate: &mut Gate, target: &str) -> Decision {
    let Decision::Wait(_, arrival) = send_get(gate, target, NOW) else { panic!("{target} did not wait") };
    run_sync(gate, build_current_update);
    decide(gate, "GET", target, Some(arrival), NOW)
}

#[test]
fn cold_gate_refuses_only_requests_that_every_origin_would_refuse() {
    let gate = &mut Gate::new(1);
    assert_matches!(send_get(gate, "/users/x", NOW), Decision::Forward);
    assert_matches!(decide(gate, "OPTIONS", "/users/1", None, NOW), Decision::Forward);
    assert_eq!(unwrap_status(decide(gate, "DELETE", "/users/1", None, NOW)), 405);
    assert_eq!(unwrap_problem(send_get(gate, "/_users/1", NOW)), Problem::NO_ROUTE);
}

#[test]
fn miss_is_refused_only_after_a_later_sync() {
    let gate = &mut build_warm_gate();
    assert_eq!(unwrap_problem(decide_after_sync(gate, "/users/2")), Problem::row_not_found(Layer::Filter));
    assert_matches!(decide_after_sync(gate, "/users?keys=2,3"), Decision::AllAbsent(2));
    assert_eq!(unwrap_status(decide_after_sync(gate, "/users/256")), 400, "out of the column's range");
}

#[test]
fn key_added_by_the_sync_is_forwarded_even_if_out_of_range() {
    for id in [2, 256] {
        let (gate, target) = (&mut build_warm_gate(), format!("/users/{id}"));
        let Decision::Wait(_, arrival) = send_get(gate, &target, NOW) else { panic!("expected a wait") };
        run_sync(gate, || ReplicaUpdate::Apply {
            delta: build_add_delta(id, START),
            reaches_head: true,
            renewal: None,
        });
        assert_matches!(decide(gate, "GET", &target, Some(arrival), NOW), Decision::Forward, "{id}");
    }
}

#[test]
fn running_sync_is_not_fresh_for_a_later_request() {
    let gate = &mut build_warm_gate();
    let earlier = begin_sync(gate);
    let Decision::Wait(_, arrival) = send_get(gate, "/users/2", NOW) else { panic!("expected a wait") };
    finish_sync(gate, earlier, build_current_update);
    assert_matches!(decide(gate, "GET", "/users/2", Some(arrival), NOW), Decision::Wait(..));
}

#[test]
fn a_key_in_the_filter_and_an_unknown_resource_are_forwarded_at_once() {
    for target in ["/users/1", "/users?keys=2,1", "/posts/1"] {
        assert_matches!(send_get(&mut build_warm_gate(), target, NOW), Decision::Forward, "{target}");
    }
}

#[test]
fn miss_is_forwarded_when_its_sync_times_out() {
    let gate = &mut build_warm_gate();
    let Decision::Wait(_, arrival) = send_get(gate, "/users/2", NOW) else { panic!("expected a wait") };
    let later = NOW + Duration::from_secs(1);
    assert_matches!(decide(gate, "GET", "/users/2", Some(arrival), later), Decision::Forward);
}

#[test]
fn miss_is_forwarded_immediately_while_the_replica_lags_or_after_the_flood() {
    let gate = &mut build_warm_gate();
    assert_matches!(send_get(gate, "/users/2", NOW + Duration::from_secs(60)), Decision::Forward);
    assert!(
        gate.take_sync_request(NOW + Duration::from_secs(60)).replicas.is_empty(),
        "no journal is requested"
    );

    run_sync(gate, || ReplicaUpdate::Apply {
        delta: build_add_delta(5, START),
        reaches_head: false,
        renewal: None,
    });
    assert_matches!(send_get(gate, "/users/2", NOW), Decision::Forward);
    run_sync(gate, build_current_update);
    assert_matches!(send_get(gate, "/users/2", NOW), Decision::Wait(..));
}

#[test]
fn forwarded_request_counts_locally_unless_the_origin_refuses_it_and_is_never_reported() {
    let gate = &mut build_warm_gate();
    for _ in 0..LIMIT {
        assert_matches!(send_get(gate, "/users/1", NOW), Decision::Forward);
    }
    assert_eq!(unwrap_status(send_get(gate, "/users/1", NOW)), 429);
    gate.record_response(&build_request("GET", "/users/1"), Layer::Limit, NOW, NOW);
    assert_matches!(send_get(gate, "/users/1", NOW), Decision::Forward);
    let tallies = gate.take_sync_request(NOW).subject_counts;
    assert_eq!(tallies.iter().map(|tally| tally.counts.len()).collect::<Vec<_>>(), [0]);
}

#[test]
fn miss_within_max_staleness_does_not_wait() {
    let gate = &mut build_warm_gate();
    assert_eq!(unwrap_status(send_get(gate, "/stale/2", NOW + Duration::from_millis(999))), 404);
    assert_matches!(send_get(gate, "/stale/2", NOW + Duration::from_secs(1)), Decision::Wait(..));
}

#[test]
fn expired_policy_refuses_no_key() {
    let gate = &mut build_warm_gate();
    assert_eq!(unwrap_status(send_get(gate, "/users/x", NOW + POLICY_TTL)), 400);
    assert_matches!(send_get(gate, "/users/x", NOW + 2 * POLICY_TTL), Decision::Forward);
}

#[test]
fn a_request_that_waits_is_charged_and_counted_once() {
    let gate = &mut build_warm_gate();
    for _ in 0..LIMIT {
        assert_eq!(
            unwrap_problem(decide_after_sync(gate, "/users/2")),
            Problem::row_not_found(Layer::Filter)
        );
    }
    assert_eq!(unwrap_status(send_get(gate, "/users/2", NOW)), 429);
    let expected = [("users".to_owned(), Layer::Limit, 1), ("users".to_owned(), Layer::Filter, 1)];
    assert_eq!(gate.take_sync_request(NOW).answers, expected);
}

#[test]
fn only_the_snapshots_that_fit_together_are_loaded() {
    let gate = &mut build_warm_gate();
    run_sync(gate, || ReplicaUpdate::Load(build_offer(2, EDGE_BUDGET_BYTES * 2 / 3)));
    assert_eq!(gate.resources.values().filter(|resource| resource.download.is_some()).count(), 1);
    assert_matches!(send_get(gate, "/users/2", NOW), Decision::Forward);
}

#[test]
fn disabled_filter_is_evicted_for_a_new_snapshot() {
    let gate = &mut build_warm_gate();
    let large = || ReplicaUpdate::Load(build_offer(2, EDGE_BUDGET_BYTES * 2 / 3));
    run_sync(gate, large);
    gate.resources.get_mut("stale").unwrap().flood_detector = Default::default();
    run_sync(gate, large);
    assert_eq!(["stale", "users"].map(|name| gate.resources[name].download.is_some()), [false, true]);
}

/// Returns a warm gate with a guard for `users`.
fn build_guarding_gate(settings: Settings) -> Gate {
    let mut gate = build_warm_gate();
    let guard = Guard { template: "/?p={id}".into(), resource: "users".into(), key: vec!["id".into()] };
    let guards = GuardPolicy { guards: vec![guard], settings };
    let policy = Some(Policy { guards, ..gate.get_policy().unwrap().clone() });
    let reply =
        SyncReply { policy_version: Id(1), policy, replicas: Default::default(), subject_counts: Vec::new() };
    gate.apply_reply(BarrierRound { number: 0, started_at: NOW }, reply, NOW);
    run_sync(&mut gate, build_current_update);
    gate
}

fn decide_guarded(gate: &mut Gate, target: &str, waited: Option<Arrival>, now: Duration) -> GuardDecision {
    gate.decide_guarded(&Request { method: "GET", target, address: None, header: &|_| None }, waited, now)
}

#[test]
fn guard_refuses_only_after_a_later_sync_and_counts_each_request_once() {
    let gate = &mut build_guarding_gate(Settings::default());
    let GuardDecision::Wait(_, arrival) = decide_guarded(gate, "/?p=2", None, NOW) else {
        panic!("expected a wait")
    };
    run_sync(gate, build_current_update);
    assert_matches!(decide_guarded(gate, "/?p=2", Some(arrival), NOW), GuardDecision::Refuse(_));
    for target in ["/?p=1", "/?p=02", "/about"] {
        assert_matches!(decide_guarded(gate, target, None, NOW), GuardDecision::Pass, "{target}");
    }
    let outcomes = [Outcome::Passed, Outcome::Unsure, Outcome::Refused];
    assert_eq!(
        gate.take_sync_request(NOW).guarded,
        outcomes.map(|outcome| ("/?p={id}".to_owned(), outcome, 1))
    );
}

#[test]
fn guard_syncs_for_its_first_request_and_for_each_charged_request() {
    let limiting = build_guarding_gate(Settings { rate_limit: true, ..Settings::default() });
    for (mut gate, expects_sync) in
        [(Gate::new(1), true), (limiting, true), (build_guarding_gate(Settings::default()), false)]
    {
        assert_matches!(decide_guarded(&mut gate, "/?p=1", None, NOW), GuardDecision::Pass);
        assert_eq!(gate.schedule.plan_sync(NOW).is_some(), expects_sync);
    }
}

#[test]
fn guard_refuses_nothing_with_an_expired_policy() {
    let gate = &mut build_guarding_gate(Settings { refuse_malformed: true, ..Settings::default() });
    assert_matches!(decide_guarded(gate, "/?p=x", None, NOW + POLICY_TTL), GuardDecision::Refuse(_));
    assert_matches!(decide_guarded(gate, "/?p=x", None, NOW + 2 * POLICY_TTL), GuardDecision::Pass);
}
