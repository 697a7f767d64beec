//! The binlog as a [`ChangeStream`]: the follower, the checkpoint, and the proofs that commits are visible.

use std::time::Duration;

use anyhow::anyhow;
use async_trait::async_trait;
use prometheus_client::metrics::counter::Counter;
use tokio::time::{sleep, timeout};

use super::binlog::{
    BinlogError, BinlogMark, Commits, Follower, Visibility, Watch, WatchChange, check_history,
};
use super::endpoint::Endpoint;
use super::pool::Pool;
use super::position::BinlogPosition;
use super::source::{ChangeStream, Effects, Resumption};
use crate::model::checkpoint::Checkpoint;

/// The binlog has a gap if transactions are still missing after this many polls in which the stream was idle
/// or returned later ones.
const MAX_OVERDUE_POLLS: u32 = 8;
const VISIBILITY_TIMEOUT: Duration = Duration::from_secs(30);
const VISIBILITY_DELAY_STEP: Duration = Duration::from_micros(250);
const MAX_VISIBILITY_DELAY: Duration = Duration::from_millis(50);

type Result<T> = std::result::Result<T, BinlogError>;

/// Compares one run of the server with a checkpoint.
pub(super) struct ServerProbe {
    pub endpoint: Endpoint,
    pub pool: Pool,
    pub position_reads: Counter,
}

impl ServerProbe {
    /// Fails unless the position continues the history of `checkpoint`.
    async fn read_position(&self, checkpoint: &BinlogPosition) -> Result<BinlogPosition> {
        self.position_reads.inc();
        let position = BinlogPosition::read(&self.pool).await?;
        if !position.is_comparable_to(checkpoint) {
            return Err(anyhow!("MySQL restarted, failed over or changed its gtid_mode").into());
        }
        if !position.includes(checkpoint) {
            return Err(BinlogError::Lost("MySQL's binlog was reset".into()));
        }
        Ok(position)
    }

    /// Waits until readers see `commits`, and advances `visible`. Returns the server's position.
    async fn wait_for_commits(
        &self,
        commits: &Commits,
        checkpoint: &BinlogPosition,
        visible: &mut Option<BinlogPosition>,
    ) -> Result<BinlogPosition> {
        let mut visibility = Visibility::new(commits, visible.as_ref());
        let poll = async {
            let mut delay = Duration::ZERO;
            loop {
                let now = self.read_position(checkpoint).await?;
                if let Some(position) = visibility.check(&self.endpoint, &self.pool, &now).await? {
                    *visible = Some(position);
                    return Ok(now);
                }
                if !delay.is_zero() {
                    sleep(delay).await;
                }
                delay = MAX_VISIBILITY_DELAY.min(delay + VISIBILITY_DELAY_STEP);
            }
        };
        let outcome = timeout(VISIBILITY_TIMEOUT, poll).await;
        outcome.map_err(|_| visibility.to_timeout_error())?
    }
}

pub(super) struct BinlogChangeStream {
    server: ServerProbe,
    follower: Follower,
    resumption: Resumption,
    checkpoint: BinlogPosition,
    /// The end of the last whole transaction that was received.
    received: BinlogPosition,
    received_commits: Commits,
    /// Readers are known to see all commits up to here.
    visible: Option<BinlogPosition>,
    /// A position that the server has reached, and that the stream therefore should.
    expected: BinlogPosition,
    overdue_polls: u32,
    earlier_commits_proof: Option<Visibility>,
}

impl BinlogChangeStream {
    pub async fn open(server: ServerProbe, stored: Option<&Checkpoint>) -> Result<Self> {
        server.position_reads.inc();
        let now = BinlogPosition::read(&server.pool).await?;
        let (mut resumption, mut checkpoint) = (Resumption::None, now.clone());
        let (mut mark, mut programs) = (None, None);
        if let Some(stored) = stored
            && let Some((position, stored_mark)) =
                BinlogPosition::import(stored).zip(BinlogMark::import(stored))
            && let Some(position_in_this_run) =
                check_history(&server.endpoint, &position, &stored_mark, &now).await?
        {
            resumption = if position.is_same_server_run(&now) {
                Resumption::SameRun
            } else {
                Resumption::AfterRestart
            };
            checkpoint = position_in_this_run;
            mark = Some(stored_mark);
            programs = stored.programs;
        }
        let mut visible = (resumption != Resumption::None).then(|| checkpoint.clone());
        if visible.is_none() {
            // Only a scan can find the rows of earlier commits, so it must see them.
            server.wait_for_commits(&Commits::before_start(now.clone()), &checkpoint, &mut visible).await?;
        }
        Ok(Self {
            follower: Follower::start(
                &server.endpoint,
                server.pool.clone(),
                &checkpoint,
                &now,
                mark,
                programs,
            )
            .await?,
            server,
            resumption,
            received: checkpoint.clone(),
            received_commits: Commits::up_to(checkpoint.clone()),
            visible,
            expected: checkpoint.clone(),
            checkpoint,
            overdue_polls: 0,
            earlier_commits_proof: None,
        })
    }

    async fn wait_for_received_commits(&mut self) -> Result<BinlogPosition> {
        self.server.wait_for_commits(&self.received_commits, &self.checkpoint, &mut self.visible).await
    }

    /// `now` must just have been read.
    async fn continue_proof(&mut self, now: &BinlogPosition) -> Result<()> {
        if let Some(proof) = &mut self.earlier_commits_proof
            && proof.check(&self.server.endpoint, &self.server.pool, now).await?.is_some()
        {
            self.earlier_commits_proof = None;
        }
        Ok(())
    }

    /// Fails once the stream is `MAX_OVERDUE_POLLS` overdue for `expected`, and may wait for those commits to be
    /// visible. Once the checkpoint has reached `expected`, `now` replaces it.
    async fn check_for_gap(&mut self, now: &BinlogPosition) -> Result<()> {
        if self.checkpoint.includes(&self.expected) {
            self.expected = now.clone();
            self.overdue_polls = 0;
        } else if self.follower.is_idle() || !self.expected.includes(&self.checkpoint) {
            // MySQL sends a transaction only once it has synced it.
            let commits = Commits::up_to(self.expected.clone());
            self.server.wait_for_commits(&commits, &self.checkpoint, &mut self.visible).await?;
            self.overdue_polls += 1;
        }
        if self.overdue_polls >= MAX_OVERDUE_POLLS {
            return Err(BinlogError::Lost("MySQL has transactions that its binlog lacks".into()));
        }
        Ok(())
    }
}

#[async_trait]
impl ChangeStream for BinlogChangeStream {
    fn get_resumption(&self) -> Resumption {
        self.resumption
    }

    async fn receive_effects(&mut self, watches: &[Watch<'_>]) -> Result<Option<Effects>> {
        let transactions = self.follower.receive_transactions(watches).await?;
        self.received = transactions.end;
        self.received_commits = transactions.commits;
        let can_defer = transactions.effects.is_empty()
            && self.received_commits.are_ordered()
            && !self.follower.needs_program_refresh();
        Ok((!can_defer).then_some(transactions.effects))
    }

    fn record_watch_change(&mut self, resource: &str, change: WatchChange) {
        self.follower.record_watch_change(resource, change);
    }

    async fn wait_until_visible(&mut self) -> Result<()> {
        self.wait_for_received_commits().await?;
        self.follower.refresh_programs().await
    }

    fn is_ahead_of_checkpoint(&self) -> bool {
        self.checkpoint != self.received
    }

    fn advance_checkpoint(&mut self) {
        self.checkpoint = self.received.clone();
    }

    fn get_checkpoint_position(&self) -> &BinlogPosition {
        &self.checkpoint
    }

    fn export_checkpoint(&self) -> Checkpoint {
        self.checkpoint.export(
            self.follower.get_mark().map(BinlogMark::export),
            self.follower.get_programs_id_at(&self.checkpoint),
        )
    }

    fn get_drained_mark(&self) -> Option<BinlogMark> {
        self.follower.get_drained_mark().cloned()
    }

    fn is_within_large_transaction(&self) -> bool {
        self.follower.is_within_large_transaction()
    }

    async fn poll_server(&mut self) -> Result<BinlogPosition> {
        let now = if self.is_ahead_of_checkpoint() {
            self.wait_for_received_commits().await?
        } else {
            self.server.read_position(&self.checkpoint).await?
        };
        self.advance_checkpoint();
        self.continue_proof(&now).await?;
        self.check_for_gap(&now).await?;
        self.follower.refresh_programs().await?;
        Ok(now)
    }

    async fn start_proof_of_earlier_commits(&mut self) -> Result<()> {
        let commits = Commits::unread_before(self.checkpoint.clone());
        self.earlier_commits_proof = Some(Visibility::new(&commits, self.visible.as_ref()));
        let now = self.server.read_position(&self.checkpoint).await?;
        self.continue_proof(&now).await
    }

    fn describe_unfinished_proof(&self) -> Option<&'static str> {
        self.earlier_commits_proof.as_ref().map(Visibility::describe_delay)
    }
}
