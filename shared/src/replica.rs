//! The filter replica: a snapshot with the later journal entries applied, and its freshness.

use std::time::Duration;

use crate::journal::{Delta, Entry, Position};
use crate::key::Key;
use crate::snapshot::Snapshot;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Membership {
    /// The filter contains the key, or the key is ambiguous under the collation.
    Maybe,
    /// No row had the key when the request arrived.
    Absent,
    /// The replica is stale or has no filter: wait until it is fresh and retry, or query the next layer.
    Unknown,
}

/// When a request arrived. Rounds are ordered against it by their number; only `max_staleness` relies on a
/// clock.
#[derive(Debug, Clone, Copy)]
pub struct Arrival {
    pub rounds_started: u64,
    pub at: Duration,
}

/// One read barrier round or edge sync. `number` counts from 1, and `started_at` is on the local clock.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct BarrierRound {
    pub number: u64,
    pub started_at: Duration,
}

/// The entry belongs to a different history than the replica, or preceding entries are missing.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("the journal does not continue from the replica's position")]
pub struct JournalGap;

#[derive(Debug, Default)]
pub struct FilterReplica {
    content: Option<Snapshot>,
    /// The latest round whose journal head `content` has reached.
    fresh_round: Option<BarrierRound>,
}

impl From<Snapshot> for FilterReplica {
    fn from(snapshot: Snapshot) -> Self {
        Self { content: Some(snapshot), fresh_round: None }
    }
}

impl FilterReplica {
    pub fn check_membership(&self, key: &Key, arrival: Arrival, max_staleness: Duration) -> Membership {
        match &self.content {
            Some(content) if content.may_contain(key) => Membership::Maybe,
            Some(_) if self.is_fresh(arrival, max_staleness) => Membership::Absent,
            _ => Membership::Unknown,
        }
    }

    /// Whether a round has finished that started after `arrival`, or less than `max_staleness` before it.
    pub fn is_fresh(&self, arrival: Arrival, max_staleness: Duration) -> bool {
        self.fresh_round.is_some_and(|BarrierRound { number, started_at }| {
            number > arrival.rounds_started || (started_at..started_at + max_staleness).contains(&arrival.at)
        })
    }

    /// Applies `entry`. Fails unless it directly follows the replica's position.
    pub fn apply(&mut self, entry: &Entry) -> Result<(), JournalGap> {
        let content =
            self.content.as_mut().filter(|content| content.position == entry.after).ok_or(JournalGap)?;
        for change in &entry.changes {
            content.filter.apply(change);
        }
        content.position = entry.get_position();
        Ok(())
    }

    /// Like [`Self::apply`], for the digests that the edge receives.
    pub fn apply_delta(&mut self, delta: &Delta) -> Result<(), JournalGap> {
        let is_applicable = |content: &&mut Snapshot| {
            content.position == delta.after && content.filter.get_digest_kind() == Some(delta.kind)
        };
        let content = self.content.as_mut().filter(is_applicable).ok_or(JournalGap)?;
        content.filter.apply_digests(&delta.changes);
        content.position = delta.end;
        Ok(())
    }

    /// Records that `round` found the journal ending at `head`. Has no effect unless the replica has reached
    /// `head`, or has no filter that could lag.
    pub fn mark_fresh(&mut self, round: BarrierRound, head: Option<Position>) {
        if self.content.is_none() || self.get_position() == head {
            self.fresh_round = Some(round);
        }
    }

    /// Copies the freshness of `other` if both replicas are at the same position.
    pub fn inherit_freshness(&mut self, other: &Self) {
        if let Some(round) = other.fresh_round.filter(|_| other.content.is_some()) {
            self.mark_fresh(round, other.get_position());
        }
    }

    /// `None` if the replica has no filter.
    pub fn get_position(&self) -> Option<Position> {
        self.content.as_ref().map(|content| content.position)
    }

    pub fn into_snapshot(self) -> Option<Snapshot> {
        self.content
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::filter::{Filter, FilterKind};
    use crate::journal::{Change, Id};

    const START: Position = Position { generation: Id(1), sequence: 0, entry: Id(1) };
    const ROUND: BarrierRound = BarrierRound { number: 7, started_at: Duration::from_secs(10) };

    fn build_empty_replica() -> FilterReplica {
        Snapshot {
            position: START,
            filter: Filter::new(FilterKind::Exact, 0, 0.0),
            folding: Default::default(),
        }
        .into()
    }

    fn check_id(replica: &FilterReplica, id: i32, rounds_started: u64) -> Membership {
        replica.check_membership(
            &Key::integer(id),
            Arrival { rounds_started, at: ROUND.started_at },
            Duration::ZERO,
        )
    }

    #[test]
    fn only_a_round_started_after_the_request_is_fresh_for_it() {
        let mut replica = build_empty_replica();
        replica.mark_fresh(ROUND, Some(START));
        assert_eq!(check_id(&replica, 1, 6), Membership::Absent);
        assert_eq!(check_id(&replica, 1, 7), Membership::Unknown);
    }

    #[test]
    fn max_staleness_counts_from_the_start_of_the_round() {
        let mut replica = build_empty_replica();
        replica.mark_fresh(ROUND, Some(START));
        let check_at = |second| {
            let arrival = Arrival { rounds_started: 7, at: Duration::from_secs(second) };
            replica.check_membership(&Key::integer(1), arrival, Duration::from_secs(2))
        };
        assert_eq!(check_at(11), Membership::Absent);
        assert_eq!(check_at(12), Membership::Unknown);
        assert_eq!(check_at(9), Membership::Unknown, "the clock was set back");
    }

    #[test]
    fn without_a_filter_no_key_is_absent() {
        let mut replica = FilterReplica::default();
        replica.mark_fresh(ROUND, Some(START));
        assert_eq!(check_id(&replica, 1, 0), Membership::Unknown);
    }

    #[test]
    fn replica_applies_only_the_entry_that_follows_its_position() {
        let mut replica = build_empty_replica();
        let first = Entry { after: START, id: Id(2), changes: vec![Change::Add(Key::integer(5))] };
        // After a restore, the replicator writes a different first entry and continues from it.
        let divergent = Entry { after: START, id: Id(3), changes: vec![Change::Add(Key::integer(6))] };
        let after_divergent = Entry { after: divergent.get_position(), id: Id(4), changes: vec![] };

        assert_eq!(replica.apply(&first), Ok(()));
        assert_eq!(check_id(&replica, 5, 0), Membership::Maybe);
        assert_eq!(replica.apply(&first), Err(JournalGap));
        assert_eq!(replica.apply(&after_divergent), Err(JournalGap));
        replica.mark_fresh(ROUND, Some(divergent.get_position()));
        assert_eq!(check_id(&replica, 6, 0), Membership::Unknown);
    }
}
