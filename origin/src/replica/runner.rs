//! The task that runs the read barrier's rounds: it reads MySQL's position, waits until the leader has reached
//! it, and advances the replicas that far.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use futures_util::future::join_all;
use nullgate_shared::journal::Id;
use nullgate_shared::pacer::{Pacer, REFRESH_INTERVAL};
use nullgate_shared::replica::BarrierRound;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::barrier::{BARRIER_TIMEOUT, Outcome, ReadBarrier};
use super::health::Stage;
use super::resource::Catalog;
use crate::base::clock;
use crate::model::cache::VerifiedEpoch;
use crate::model::state::State;
use crate::mysql::{BinlogPosition, Source, Workload, is_refusal};
use crate::store::StoreClient;
use crate::telemetry::logging::warn_throttled;

pub(super) const ROUNDS_PER_SECOND: u32 = 200;
const BURST_ROUNDS: u32 = 10;
/// The callers that a round releases send their next requests within milliseconds. After a slow round, as with a
/// distant store, the next one waits for them, or all but the first would wait for two rounds.
const DELAY_AFTER_SLOW_ROUND: Duration = Duration::from_millis(5);
const SLOW_ROUND_DURATION: Duration = Duration::from_millis(25);
const RETRY_DELAY: Duration = Duration::from_millis(100);
const MIN_POLL_DELAY: Duration = Duration::from_millis(1);
const MAX_POLL_DELAY: Duration = Duration::from_millis(20);
/// A state that has reached MySQL's position is still read again this often, for new generations.
pub const STATE_TTL: Duration = Duration::from_millis(100);

pub struct BarrierRunner {
    barrier: Arc<ReadBarrier>,
    catalog: Arc<dyn Catalog>,
    source: Arc<dyn Source>,
    client: Arc<StoreClient>,
    local_commits: watch::Receiver<()>,
    pacer: Pacer,
    state_expires_at: Duration,
    stage: Stage,
    /// Whether the current round has applied a part of an import.
    has_progressed: bool,
    /// The MySQL position that the last round read. `None` if that read failed.
    position: Option<BinlogPosition>,
    /// The revision of the state as last read. `None` after a discontinuity in the positions.
    revision: Option<Id>,
    /// A binlog that was reset repeats its positions, and only a leader detects that. So after a discontinuity,
    /// no state is used until a leader has been seen to write one.
    needs_new_revision: bool,
}

impl BarrierRunner {
    /// `local_commits` is notified of each commit of a leader in this process.
    pub fn new(
        barrier: Arc<ReadBarrier>,
        catalog: Arc<dyn Catalog>,
        source: Arc<dyn Source>,
        client: Arc<StoreClient>,
        local_commits: watch::Receiver<()>,
    ) -> Self {
        Self {
            barrier,
            catalog,
            source,
            client,
            local_commits,
            pacer: Pacer::new(ROUNDS_PER_SECOND, BURST_ROUNDS),
            state_expires_at: Duration::ZERO,
            stage: Stage::Mysql,
            has_progressed: false,
            position: None,
            revision: None,
            needs_new_revision: false,
        }
    }

    pub async fn run(mut self) {
        loop {
            let round = self.barrier.start_round();
            let outcome = timeout(BARRIER_TIMEOUT, self.run_round(round)).await;
            match outcome.unwrap_or_else(|_| Err(self.describe_timeout())) {
                Ok(()) => {
                    self.barrier.complete_round(round);
                    self.wait_until_round_is_due(round).await;
                }
                Err(error) => {
                    let is_transient = self.has_progressed || is_refusal(&error);
                    let outcome = if is_transient { Outcome::FailedTransiently } else { Outcome::Failed };
                    self.barrier.fail_round(round, outcome, self.stage, &error);
                    warn_throttled!("a read barrier failed: {error:#}");
                    if self.stage == Stage::Mysql {
                        self.probe_source().await;
                    }
                    if !self.has_progressed {
                        sleep(RETRY_DELAY).await;
                    }
                }
            }
        }
    }

    /// Records whether MySQL is down. A failed position read doesn't show that: a large commit can block it.
    async fn probe_source(&self) {
        let outcome = timeout(BARRIER_TIMEOUT, self.source.ping(Workload::Rows)).await;
        self.barrier.set_source_down(!matches!(outcome, Ok(Ok(()))));
    }

    fn describe_timeout(&self) -> anyhow::Error {
        let cause = match self.stage {
            Stage::Mysql => "MySQL did not return its binlog position",
            Stage::Leader => "the leader did not reach MySQL's binlog position",
            Stage::Journal => "the store did not return the journal",
        };
        anyhow!("{cause} within {BARRIER_TIMEOUT:?}")
    }

    async fn wait_until_round_is_due(&mut self, last: BarrierRound) {
        let finished_at = clock::get_monotonic_time();
        if timeout(REFRESH_INTERVAL, self.barrier.wait_for_request(last)).await.is_err() {
            return;
        }
        let now = clock::get_monotonic_time();
        let is_slow = finished_at - last.started_at >= SLOW_ROUND_DURATION;
        let earliest_start = if is_slow { finished_at + DELAY_AFTER_SLOW_ROUND } else { now };
        let delay = self.pacer.get_next_start(now).max(earliest_start) - now;
        if !delay.is_zero() {
            timeout(delay, self.barrier.wait_for_urgent_request(last)).await.ok();
        }
        let key_count = self.barrier.take_waiting_key_count();
        if key_count > 0 {
            self.pacer.record_round(clock::get_monotonic_time(), key_count);
        }
    }

    async fn run_round(&mut self, round: BarrierRound) -> Result<()> {
        self.stage = Stage::Mysql;
        self.has_progressed = false;
        let position = self.read_position().await?;
        self.barrier.set_source_down(false);
        self.stage = Stage::Leader;
        let state = self.wait_for_state(&position).await?;
        self.stage = Stage::Journal;
        self.barrier.set_progress(position.get_progress());

        let (replicas, server_id) = (self.catalog.list_replicas(), position.get_server_id());
        for replica in &replicas {
            let epoch = state.resources.get(&replica.name).and_then(|resource| resource.epoch);
            replica.set_epoch(epoch.map(|epoch| VerifiedEpoch { epoch, server_id }));
        }
        let mut advances = Vec::new();
        for replica in &replicas {
            let resource = state.resources.get(&replica.name);
            if resource.is_some_and(|resource| resource.layout_id != Some(replica.layout_id)) {
                replica.mark_schema_stale();
            }
            match resource.filter(|resource| resource.key_id == Some(replica.key_id)) {
                Some(resource) => {
                    let head = resource.generation.as_ref().map(|generation| generation.head);
                    advances.push(replica.advance_to(&self.client, head, round));
                }
                // The leader has other keys under this name, or none.
                None => replica.discard_filter(),
            }
        }
        // Concurrent, so that the journals share one round trip.
        join_all(advances).await.into_iter().collect()
    }

    async fn read_position(&mut self) -> Result<BinlogPosition> {
        let previous = self.position.take();
        let position = self.source.read_position(Workload::Barrier).await?;
        if !previous.is_some_and(|previous| previous.is_comparable_to(&position)) {
            self.revision = None;
            self.needs_new_revision = position.can_repeat_after_reset();
            self.discard_epochs_of_other_servers(position.get_server_id());
        }
        self.position = Some(position.clone());
        Ok(position)
    }

    fn discard_epochs_of_other_servers(&self, server_id: Id) {
        for replica in self.catalog.list_replicas() {
            replica.set_epoch(replica.get_epoch().filter(|epoch| epoch.server_id == server_id));
        }
    }

    /// Returns a state whose checkpoint has reached `position`.
    async fn wait_for_state(&mut self, position: &BinlogPosition) -> Result<Arc<State>> {
        let cached = self.barrier.get_state();
        let is_ahead = |state: &State| {
            let checkpoint = BinlogPosition::import(&state.checkpoint);
            checkpoint.is_some_and(|checkpoint| {
                position.is_comparable_to(&checkpoint) && !position.includes(&checkpoint)
            })
        };
        // MySQL's history was truncated, so it may reach the old checkpoint again with other transactions.
        let is_truncated = cached.as_deref().is_some_and(is_ahead);
        let is_usable =
            |state: &State| position.is_reached_by(&state.checkpoint) && !(is_truncated && is_ahead(state));
        let cached = cached.filter(|state| is_usable(state) && !self.needs_new_revision);
        if let Some(state) = &cached
            && clock::get_monotonic_time() < self.state_expires_at
            && self.are_replicas_at(state)
        {
            return Ok(state.clone());
        }

        // The request shares the round trip of the first read, unless that read is expected to succeed.
        let (mut delay, mut read_count, request_index) = (MIN_POLL_DELAY, 0, u32::from(cached.is_some()));
        let client = self.client.clone();
        loop {
            self.local_commits.mark_unchanged();
            let request = async {
                if read_count == request_index {
                    client.get_connection()?.request_checkpoint(position.get_progress()).await?;
                }
                anyhow::Ok(())
            };
            let (requested, state) = tokio::join!(request, self.read_state());
            match (state, &cached) {
                (Ok(Some(state)), _) if is_usable(&state) && !self.needs_new_revision => return Ok(state),
                // MySQL has committed nothing since, so the replicas are correct whatever happened to the store.
                (Ok(None) | Err(_), Some(state)) => return Ok(state.clone()),
                (Err(error), None) => return Err(error),
                (Ok(Some(state)), _) => self.prefetch_journals(&state).await,
                (Ok(None), None) => {}
            }
            requested?;
            read_count += 1;
            timeout(delay, self.local_commits.changed()).await.ok();
            delay = MAX_POLL_DELAY.min(delay * 5 / 4);
        }
    }

    /// Keeps the replicas close to a leader that is applying an import, so that they don't start only when it ends.
    async fn prefetch_journals(&mut self, state: &State) {
        for replica in self.catalog.list_replicas() {
            self.has_progressed |= replica.prefetch_journal(&self.client, state).await;
        }
    }

    /// A replica that has just loaded may be ahead of the cached state.
    fn are_replicas_at(&self, state: &State) -> bool {
        let get_head = |name: &str| state.get_generation(name).map(|generation| generation.head);
        self.catalog
            .list_replicas()
            .iter()
            .all(|replica| replica.lock_filter().get_position() == get_head(&replica.name))
    }

    async fn read_state(&mut self) -> Result<Option<Arc<State>>> {
        let state = self.client.get_connection()?.read_state().await?;
        if let Some(state) = &state {
            let previous = self.revision.replace(state.revision);
            if previous.is_some_and(|previous| previous != state.revision) {
                self.needs_new_revision = false;
                self.barrier.health.record_leader_heartbeat();
            }
            self.barrier.set_state(state.clone());
            self.state_expires_at = clock::get_monotonic_time() + STATE_TTL;
        }
        Ok(state)
    }
}
