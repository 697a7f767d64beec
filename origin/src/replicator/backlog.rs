//! The changes to a table's keys while its next generation is built.

use std::collections::HashSet;

use nullgate_shared::filter::FilterKind;
use nullgate_shared::journal::Change;
use nullgate_shared::key::Key;

/// Above this count `added_keys` is cleared. A repeated key may then take a second slot, which is harmless.
const MAX_ADDED_KEYS: usize = 500_000;

/// The scan finds every key that exists for its whole duration. The backlog has every key that was added later,
/// because it is opened before the first page is read, and records a change only once that is visible.
pub(super) struct Backlog {
    kind: FilterKind,
    /// `None` while no scan is running or finished. The next scan reads the results of those changes from the
    /// table.
    changes: Option<Vec<Change>>,
    added_keys: HashSet<Key>,
}

impl Backlog {
    pub fn new_closed(kind: FilterKind) -> Self {
        Self { kind, changes: None, added_keys: HashSet::new() }
    }

    pub fn new_open(kind: FilterKind) -> Self {
        Self { changes: Some(Vec::new()), ..Self::new_closed(kind) }
    }

    pub fn record_changes(&mut self, changes: &[Change]) {
        let Some(recorded) = &mut self.changes else { return };
        if self.kind.can_remove_absent_keys() {
            return recorded.extend_from_slice(changes);
        }
        // Removals are dropped, since a key may have been deleted before the scan reached it. Additions are
        // therefore deduplicated, or a key that is repeatedly inserted and deleted would take a slot each time.
        if self.added_keys.len() > MAX_ADDED_KEYS {
            self.added_keys.clear();
        }
        for change in changes.iter().filter(|change| change.is_add()) {
            let is_new = self.added_keys.insert(change.key().clone());
            if is_new {
                recorded.push(change.clone());
            }
        }
    }

    /// The changes since the last call.
    pub fn take_changes(&mut self) -> Vec<Change> {
        self.changes.as_mut().map_or_default(std::mem::take)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_insert_and_delete() -> [Change; 2] {
        [Change::Add(Key::integer(7)), Change::Remove(Key::integer(7))]
    }

    #[test]
    fn only_an_open_backlog_records_changes_and_each_is_taken_once() {
        let (mut closed, mut open) =
            (Backlog::new_closed(FilterKind::Bloom), Backlog::new_open(FilterKind::Bloom));
        closed.record_changes(&build_insert_and_delete());
        open.record_changes(&build_insert_and_delete());
        assert_eq!(
            [closed.take_changes(), open.take_changes(), open.take_changes()],
            [vec![], build_insert_and_delete().to_vec(), vec![]]
        );
    }

    #[test]
    fn a_cuckoo_filter_gets_each_key_once_and_no_delete() {
        let mut backlog = Backlog::new_open(FilterKind::Cuckoo);
        backlog.record_changes(&build_insert_and_delete());
        assert_eq!(backlog.take_changes(), [Change::Add(Key::integer(7))]);
        backlog.record_changes(&build_insert_and_delete());
        assert_eq!(backlog.take_changes(), []);
    }
}
