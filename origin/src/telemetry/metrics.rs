//! Prometheus metrics. Labels come from the configuration and from enums, never from a request.

use std::time::Duration;

use nullgate_shared::guard::{Guard, Outcome};
use nullgate_shared::layer::{Hop, Layer};
use prometheus_client::encoding::text::{encode, encode_registry};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::{Metric, Registry};

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const LATENCY_BUCKETS: [f64; 12] =
    [0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5];

pub type Labeled<M> = Family<Vec<(&'static str, String)>, M>;

pub struct Metrics {
    registry: Registry,
    answers: Labeled<Counter>,
    table_reads: Labeled<Counter>,
    table_keys: Labeled<Counter>,
    table_misses: Labeled<Counter>,
    false_positives: Labeled<Counter>,
    guard_requests: Labeled<Counter>,
    /// These two are not exported, since `guard_requests` has more detail.
    passed_on: Labeled<Counter>,
    would_refuse: Labeled<Counter>,
    latency: [Histogram; Layer::ALL.len()],
    /// Answers to requests that named no resource.
    pub unrouted: AnswerCounters,
    pub position_reads: PositionReads,
    pub edge_syncs: Counter,
    pub edge_forwards: Counter,
    pub edge_snapshots: Counter,
    pub edge_bytes: Counter,
    pub refused_connections: Counter,
    pub ignored_checks: Counter,
    pub unattributed_checks: Counter,
    pub resp_commands: Counter,
    pub resp_errors: Counter,
    pub reload_failed: Gauge,
}

/// Reads of the binlog position, by reader.
#[derive(Clone, Default)]
pub struct PositionReads {
    pub barrier: Counter,
    pub replicator: Counter,
}

#[derive(Default)]
pub struct ResourceMetrics {
    pub answers: AnswerCounters,
    pub table_reads: Counter,
    pub table_keys: Counter,
    pub table_misses: Counter,
    pub false_positives: Counter,
    /// Guarded requests and `BF.EXISTS` keys that were left to the application, and count as no layer's answer.
    pub passed_on: Counter,
    pub would_refuse: Counter,
}

/// One resource's answer counters by hop and layer, resolved once so that a request hashes no labels.
#[derive(Default)]
pub struct AnswerCounters([[Counter; Layer::ALL.len()]; Hop::ALL.len()]);

impl AnswerCounters {
    fn new(family: &Labeled<Counter>, resource: &str) -> Self {
        let get_counter = |hop: Hop, layer: Layer| {
            get_series(family, &[("hop", hop.name()), ("layer", layer.name()), ("resource", resource)])
        };
        Self(Hop::ALL.map(|hop| Layer::ALL.map(|layer| get_counter(hop, layer))))
    }

    pub fn get_counter(&self, hop: Hop, layer: Layer) -> &Counter {
        &self.0[hop as usize][layer as usize]
    }
}

/// One guard's request counters by hop and outcome, resolved once.
pub struct GuardCounters([[Counter; Outcome::ALL.len()]; Hop::ALL.len()]);

impl GuardCounters {
    pub fn get_counter(&self, hop: Hop, outcome: Outcome) -> &Counter {
        &self.0[hop as usize][outcome as usize]
    }
}

pub fn create_registry() -> Registry {
    Registry::with_prefix("nullgate")
}

/// Adds a new metric to `registry`, and returns it. A counter's name gets the suffix `_total`.
pub fn register_metric<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

/// The series of `family` with `labels`, which it creates if necessary.
pub fn get_series<M: Clone + Default>(family: &Labeled<M>, labels: &[(&'static str, &str)]) -> M {
    family.get_or_create_owned(&labels.iter().map(|(name, value)| (*name, (*value).to_owned())).collect())
}

impl Metrics {
    pub fn new() -> Self {
        let mut root = create_registry();
        let registry = &mut root;
        let answers = register_metric(registry, "answers", "Keys and refusals, by the layer that answered");
        let position_reads = register_metric(registry, "position_reads", "Reads of the binlog position");
        let edge_calls = register_metric(registry, "edge_calls", "Calls from the edge");
        let latency = Labeled::new_with_constructor(|| Histogram::new(LATENCY_BUCKETS));
        registry.register(
            "read_duration_seconds",
            "Time to answer a read, by its deepest layer",
            latency.clone(),
        );
        Self {
            table_reads: register_metric(registry, "table_reads", "SELECTs sent for rows"),
            table_keys: register_metric(registry, "table_keys", "Keys in those SELECTs"),
            table_misses: register_metric(registry, "table_misses", "Answers for which MySQL found no row"),
            false_positives: register_metric(
                registry,
                "false_positives",
                "Keys that the filter had and the table lacked",
            ),
            guard_requests: register_metric(
                registry,
                "guard_requests",
                "Requests that a guard matched, by outcome",
            ),
            passed_on: Labeled::default(),
            would_refuse: Labeled::default(),
            ignored_checks: register_metric(
                registry,
                "ignored_checks",
                "Checks that were skipped because a proxy is misconfigured",
            ),
            unattributed_checks: register_metric(
                registry,
                "unattributed_checks",
                "Checks that were skipped and may be a visitor's requests",
            ),
            resp_commands: register_metric(
                registry,
                "resp_commands",
                "Commands on the Redis-protocol listener",
            ),
            resp_errors: register_metric(
                registry,
                "resp_errors",
                "Error replies on the Redis-protocol listener",
            ),
            reload_failed: register_metric(
                registry,
                "reload_failed",
                "1 if the last SIGHUP kept the old configuration",
            ),
            latency: Layer::ALL
                .map(|layer| latency.get_or_create_owned(&vec![("layer", layer.name().to_owned())])),
            unrouted: AnswerCounters::new(&answers, ""),
            position_reads: PositionReads {
                barrier: get_series(&position_reads, &[("reader", "catch_up")]),
                replicator: get_series(&position_reads, &[("reader", "keeper")]),
            },
            edge_syncs: get_series(&edge_calls, &[("kind", "catch_up")]),
            edge_forwards: get_series(&edge_calls, &[("kind", "forward")]),
            edge_snapshots: get_series(&edge_calls, &[("kind", "snapshot")]),
            edge_bytes: register_metric(
                registry,
                "edge_sync_bytes",
                "Bytes of syncs and snapshots sent to the edge",
            ),
            refused_connections: register_metric(
                registry,
                "refused_connections",
                "Connections refused past max_connections",
            ),
            answers,
            registry: root,
        }
    }

    pub fn get_resource_metrics(&self, name: &str) -> ResourceMetrics {
        let get_counter = |family| get_series(family, &[("resource", name)]);
        ResourceMetrics {
            answers: AnswerCounters::new(&self.answers, name),
            table_reads: get_counter(&self.table_reads),
            table_keys: get_counter(&self.table_keys),
            table_misses: get_counter(&self.table_misses),
            passed_on: get_counter(&self.passed_on),
            would_refuse: get_counter(&self.would_refuse),
            false_positives: get_counter(&self.false_positives),
        }
    }

    pub fn get_guard_counters(&self, Guard { resource, template, .. }: &Guard) -> GuardCounters {
        let get_counter = |hop: Hop, outcome: Outcome| {
            let labels = [
                ("guard", &**template),
                ("hop", hop.name()),
                ("outcome", outcome.name()),
                ("resource", resource),
            ];
            get_series(&self.guard_requests, &labels)
        };
        GuardCounters(Hop::ALL.map(|hop| Outcome::ALL.map(|outcome| get_counter(hop, outcome))))
    }

    pub fn observe_read(&self, layer: Layer, latency: Duration) {
        self.latency[layer as usize].observe(latency.as_secs_f64());
    }

    /// These metrics and those of `status_metrics`, in the OpenMetrics text format.
    pub fn render(&self, status_metrics: &Registry) -> Result<String, std::fmt::Error> {
        let mut text = String::new();
        encode_registry(&mut text, &self.registry)?;
        encode(&mut text, status_metrics)?;
        Ok(text)
    }
}
