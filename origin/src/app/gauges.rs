//! The metrics that are derived from the status at each scrape.

use std::sync::atomic::AtomicU64;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::status::{FilterStatus, ResourceStatus, Status};
use crate::telemetry::metrics::{Labeled, create_registry, get_series, register_metric};

type FloatGauge = Gauge<f64, AtomicU64>;

pub fn build_status_metrics(status: &Status) -> Registry {
    let mut registry = create_registry();
    for (name, help, value) in [
        ("healthy", "1 while `nullgate status` finds no fault", status.healthy),
        ("keeper", "1 on the origin that is the leader", status.is_leader),
    ] {
        register_metric::<Gauge>(&mut registry, name, help).set(value.into());
    }
    let help = "How long the last read barrier took, or how long they have been failing";
    register_metric::<FloatGauge>(&mut registry, "keeper_lag_seconds", help).set(status.lag_seconds);

    let protected: Labeled<Gauge> =
        register_metric(&mut registry, "protected", "1 while this origin's filter is current");
    let builds: Labeled<Counter> = register_metric(&mut registry, "rebuilds", "Generations built");
    for resource in &status.resources {
        let labels = [("resource", &*resource.name)];
        get_series(&protected, &labels).set(resource.protected.into());
        get_series(&builds, &labels).inc_by(resource.builds_finished);
    }
    register_audit_counters(&mut registry, status);
    register_filter_gauges(&mut registry, status);
    registry
}

fn register_filter_gauges(registry: &mut Registry, status: &Status) {
    let mut register_gauge = |name, help, get_value: fn(&FilterStatus) -> f64| {
        let family: Labeled<FloatGauge> = register_metric(registry, name, help);
        for resource in &status.resources {
            if let Some(filter) = &resource.filter {
                get_series(&family, &[("resource", &resource.name)]).set(get_value(filter));
            }
        }
    };
    register_gauge("filter_keys", "Keys in the filter", |filter| filter.keys as f64);
    register_gauge("filter_fill_ratio", "The fraction of its capacity that the filter uses", |filter| {
        filter.fill
    });
    register_gauge("snapshot_age_seconds", "Time since the snapshot was published", |filter| {
        filter.snapshot_age_seconds as f64
    });
    register_gauge("snapshot_bytes", "The snapshot's size", |filter| filter.snapshot_bytes as f64);
}

fn register_audit_counters(registry: &mut Registry, status: &Status) {
    let checked: Labeled<Counter> = register_metric(
        registry,
        "audit_checked",
        "Keys and cache entries that the audit compared with MySQL",
    );
    let mismatches = register_metric(
        registry,
        "audit_mismatches",
        "Differences from MySQL that the audit found and repaired",
    );
    for ResourceStatus { name, audit, .. } in &status.resources {
        for (family, kind, count) in [
            (&checked, "filter", audit.checked.filter),
            (&checked, "cache", audit.checked.cache),
            (&mismatches, "filter", audit.mismatches.filter),
            (&mismatches, "cache", audit.mismatches.cache),
            (&mismatches, "table", audit.mismatches.table),
            (&mismatches, "unconfirmed", audit.mismatches.unconfirmed),
        ] {
            get_series(family, &[("kind", kind), ("resource", name)]).inc_by(count);
        }
    }
}
