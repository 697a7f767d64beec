//! A contiguous range of one generation's journal in memory, as the key digests that the edge receives.

use nullgate_shared::filter::DigestKind;
use nullgate_shared::journal::{Change, Delta, Entry, Position};

pub(super) struct DigestLog {
    pub kind: DigestKind,
    /// Whether removals are logged. If not, a removal may be of a key that another row still has.
    keeps_removals: bool,
    /// Consecutive positions, each with the number of `changes` up to it. Never empty.
    offsets: Vec<(Position, usize)>,
    changes: Vec<Change<u64>>,
}

impl DigestLog {
    pub fn new(start: Position, kind: DigestKind, keeps_removals: bool) -> Self {
        Self { kind, keeps_removals, offsets: vec![(start, 0)], changes: Vec::new() }
    }

    pub fn get_end(&self) -> Position {
        self.offsets[self.offsets.len() - 1].0
    }

    /// Appends `entry`, which must directly follow the log's end.
    pub fn push(&mut self, entry: &Entry) {
        let retained = entry.changes.iter().filter(|change| self.keeps_removals || change.is_add());
        self.changes.extend(retained.filter_map(|change| self.kind.digest_change(change)));
        self.offsets.push((entry.get_position(), self.changes.len()));
    }

    /// Drops the entries before `start`, if the log has that position.
    pub fn trim_before(&mut self, start: Position) {
        let Some(index) = self.find_index(start) else { return };
        let dropped_count = self.offsets[index].1;
        self.offsets = self.offsets[index..]
            .iter()
            .map(|(position, count)| (*position, count - dropped_count))
            .collect();
        self.changes = self.changes.split_off(dropped_count);
    }

    /// The number of changes between `from` and `to`, if the log has both in that order.
    pub fn count_changes(&self, from: Position, to: Position) -> Option<usize> {
        self.get_offsets_between(from, to).map(|offsets| offsets[offsets.len() - 1].1 - offsets[0].1)
    }

    /// Returns whole entries from `from` towards `to` until `change_budget` is exhausted, and subtracts their
    /// changes from it.
    pub fn build_delta(&self, from: Position, to: Position, change_budget: &mut usize) -> Option<Delta> {
        let offsets = self.get_offsets_between(from, to)?;
        let first = offsets[0].1;
        let count_within_budget = offsets.partition_point(|(_, count)| count - first < *change_budget);
        let (end, last) = offsets[count_within_budget.min(offsets.len() - 1)];
        *change_budget = change_budget.saturating_sub(last - first);
        Some(Delta { after: from, end, kind: self.kind, changes: self.changes[first..last].to_vec() })
    }

    fn get_offsets_between(&self, from: Position, to: Position) -> Option<&[(Position, usize)]> {
        self.offsets.get(self.find_index(from)?..=self.find_index(to)?).filter(|offsets| !offsets.is_empty())
    }

    fn find_index(&self, position: Position) -> Option<usize> {
        let index = position.sequence.checked_sub(self.offsets[0].0.sequence)? as usize;
        (self.offsets.get(index)?.0 == position).then_some(index)
    }
}

#[cfg(test)]
mod tests {
    use nullgate_shared::journal::Id;
    use nullgate_shared::key::Key;

    use super::*;

    /// Three entries. The first adds 10 and 11 and removes 1, and so on.
    fn build_log(keeps_removals: bool) -> (DigestLog, Vec<Position>) {
        let mut log = DigestLog::new(Position::start(Id(7)), DigestKind::Integer, keeps_removals);
        let mut positions = vec![log.get_end()];
        for n in 1..=3 {
            let [a, b, removed] = [10 * n, 10 * n + 1, n].map(Key::integer);
            let changes = vec![Change::Add(a), Change::Add(b), Change::Remove(removed)];
            log.push(&Entry { after: log.get_end(), id: Id(n), changes });
            positions.push(log.get_end());
        }
        (log, positions)
    }

    #[test]
    fn a_delta_has_whole_entries_until_the_change_budget_is_exhausted() {
        let (log, positions) = build_log(false);
        for (mut change_budget, end_index) in [(0, 0), (1, 1), (2, 1), (3, 2), (99, 3)] {
            let delta = log.build_delta(positions[0], positions[3], &mut change_budget).unwrap();
            assert_eq!((delta.end, delta.changes.len()), (positions[end_index], 2 * end_index));
        }
    }

    #[test]
    fn a_trimmed_log_has_deltas_only_from_its_new_start() {
        let (mut log, positions) = build_log(true);
        log.trim_before(positions[2]);
        let changes = log.build_delta(positions[2], positions[3], &mut 99).unwrap().changes;
        assert_eq!(changes, [Change::Add(30), Change::Add(31), Change::Remove(3)]);
        assert_eq!(
            [log.count_changes(positions[1], positions[3]), log.count_changes(positions[2], positions[3])],
            [None, Some(3)]
        );
    }

    #[test]
    fn a_position_of_another_history_or_after_the_target_gets_no_delta() {
        let (log, positions) = build_log(true);
        for from in [Position { entry: Id(99), ..positions[1] }, positions[3]] {
            assert_eq!(log.build_delta(from, positions[2], &mut 99), None);
        }
    }
}
