//! Sampling this origin's counters once a second, and exchanging the samples with the other origins.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use arc_swap::ArcSwap;
use nullgate_shared::guard::Guards;
use nullgate_shared::journal::Id;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::counts::{Counts, CountsByResource};
use super::history::{History, RETENTION, Sample};
use super::overview::Overview;
use super::report::{RecentTraffic, Report};
use super::top_counter::TopCounter;
use crate::app::registry::Registry;
use crate::app::status::GuardStatus;
use crate::base::{clock, id};
use crate::store::StoreClient;
use crate::telemetry::logging::warn_throttled;
use crate::telemetry::metrics::Metrics;

/// Up to this many samples are queued while the store is unreachable, and sent once it is back.
const MAX_UNSENT_SAMPLES: usize = 300;
/// All origins send at the start of a second, and read this much later.
const READ_DELAY: Duration = Duration::from_millis(400);
/// An overview omits the other origins if the store takes longer than this.
const REPORTS_TIMEOUT: Duration = Duration::from_millis(500);

pub struct Recorder {
    pub top: Arc<TopCounter>,
    origin: Id,
    registry: Arc<ArcSwap<Registry>>,
    guards: Arc<ArcSwap<Guards>>,
    metrics: Arc<Metrics>,
    client: Arc<StoreClient>,
    history: Mutex<History>,
    report: ArcSwap<Report>,
    unsent: Mutex<VecDeque<Sample>>,
    has_sampled: Notify,
}

impl Recorder {
    pub fn new(
        registry: Arc<ArcSwap<Registry>>,
        guards: Arc<ArcSwap<Guards>>,
        metrics: Arc<Metrics>,
        client: Arc<StoreClient>,
    ) -> Self {
        let report = RecentTraffic::default().build_report(clock::get_wall_time().as_secs(), Vec::new());
        Self {
            top: Arc::default(),
            origin: id::generate_random(),
            registry,
            guards,
            metrics,
            client,
            history: Mutex::default(),
            report: ArcSwap::from_pointee(report),
            unsent: Mutex::default(),
            has_sampled: Notify::new(),
        }
    }

    /// The traffic of all origins, with the history from the Unix time `since`.
    pub async fn build_overview(&self, since: u64) -> Overview {
        let read_reports = async { self.client.get_connection()?.read_traffic_reports(self.origin).await };
        let reports = timeout(REPORTS_TIMEOUT, read_reports).await.map_or_default(Result::unwrap_or_default);
        let others = reports.iter().filter_map(|report| serde_json::from_slice(report).ok()).collect();
        let mut own = Report::clone(&self.report.load());
        own.guards = self.list_guard_statuses();
        own.build_overview(others, &self.history.lock(), since)
    }

    fn list_guard_statuses(&self) -> Vec<GuardStatus> {
        GuardStatus::list_all(&self.guards.load(), &self.metrics)
    }

    /// Samples the counters once a second. It is separate from [`Self::run_exchange`], so that a blocked store
    /// loses no sample.
    pub async fn run_sampling(self: Arc<Self>) {
        let (mut totals, mut recent) = (CountsByResource::new(), RecentTraffic::default());
        loop {
            let now = clock::get_wall_time();
            let end = Duration::from_secs(now.as_secs() + 1);
            sleep(end - now).await;
            let at = end.as_secs();

            let latest = self.read_counters();
            let resources = compute_deltas(&totals, &latest);
            totals.extend(latest);
            let sample = Sample::new(self.origin, at, &resources);
            self.history.lock().add_sample(sample.clone(), at);
            recent.add_second(resources, self.top.take_lists());
            self.report.store(Arc::new(recent.build_report(at, self.list_guard_statuses())));
            let mut unsent = self.unsent.lock();
            if unsent.len() >= MAX_UNSENT_SAMPLES {
                unsent.pop_front();
            }
            unsent.push_back(sample);
            self.has_sampled.notify_one();
        }
    }

    fn read_counters(&self) -> CountsByResource {
        let mut counts =
            CountsByResource::from([(String::new(), Counts::from_answers(&self.metrics.unrouted))]);
        for (name, registration) in self.registry.load().iter() {
            counts.insert(name.clone(), Counts::from_resource(&registration.metrics));
        }
        counts
    }

    /// Sends this origin's samples to the store and receives those of the others, once per sample.
    pub async fn run_exchange(self: Arc<Self>) {
        let mut cursor = None;
        loop {
            // Receiving is independent of sending: a full store rejects new samples, but still has the earlier
            // ones.
            let received = self.receive_samples(&mut cursor).await;
            self.has_sampled.notified().await;
            if let Err(error) = received.and(self.send_samples().await) {
                warn_throttled!("can't share this origin's traffic with the others: {error:#}");
            }
            sleep(READ_DELAY).await;
        }
    }

    /// A sample whose sending fails is not sent again, since it may have arrived.
    async fn send_samples(&self) -> Result<()> {
        let connection = self.client.get_connection()?;
        let samples = std::mem::take(&mut *self.unsent.lock());
        let samples = samples.iter().map(serde_json::to_vec).collect::<Result<_, _>>()?;
        let report = serde_json::to_vec(&*self.report.load_full())?;
        connection.publish_traffic(self.origin, samples, RETENTION, report).await
    }

    /// Adds the other origins' samples after `cursor` to the history. It skips those that don't parse.
    async fn receive_samples(&self, cursor: &mut Option<String>) -> Result<()> {
        loop {
            let page = self.client.get_connection()?.read_traffic_samples(cursor).await?;
            if page.is_empty() {
                return Ok(());
            }
            let samples = page.iter().filter_map(|sample| serde_json::from_slice::<Sample>(sample).ok());
            for sample in samples.filter(|sample| sample.origin != self.origin) {
                self.history.lock().add_sample(sample, clock::get_wall_time().as_secs());
            }
        }
    }
}

/// The increase of each resource's counts from `earlier` to `later`. Unchanged resources are omitted.
fn compute_deltas(earlier: &CountsByResource, later: &CountsByResource) -> CountsByResource {
    let compute_delta = |(name, counts): (&String, &Counts)| {
        (name.clone(), counts.subtract(&earlier.get(name).copied().unwrap_or_default()))
    };
    later.iter().map(compute_delta).filter(|(_, delta)| *delta != Counts::default()).collect()
}
