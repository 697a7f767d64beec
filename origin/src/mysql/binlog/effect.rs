//! The effects of transactions on the resources.

use std::collections::HashMap;

use nullgate_shared::journal::Change;
use nullgate_shared::key::Key;

use super::alter::Alteration;
use crate::mysql::schema::name::TableName;

/// The most keys of one transaction that are buffered in memory. Only its deletes, and all keys of an XA
/// transaction, have to wait for its end.
const MAX_KEYS: usize = 100_000;

/// What must be invalidated because the binlog doesn't identify the changed keys, from least to most.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum InvalidationScope {
    #[default]
    None,
    /// Unknown rows changed, but no key was added.
    Cache,
    /// Like `Cache`, and unknown keys were deleted, which the filter still contains.
    Deletes,
    /// Unknown keys may have been added, for the given reason.
    Filter(&'static str),
}

/// What some transactions did to one resource.
#[derive(Debug, Default)]
pub struct Effect {
    /// Additions and removals of keys, in binlog order.
    pub changes: Vec<Change>,
    /// The keys whose cache entries must be invalidated.
    pub invalidated_keys: Vec<Key>,
    /// The keys of rows that changed only in columns which no known origin serves.
    pub unserved_change_keys: Vec<Key>,
    pub invalidation: InvalidationScope,
    /// Whether an added key may already be in the filter, after a minimal row image or a rollback.
    pub may_repeat_keys: bool,
    /// An `ALTER` of the table or of a cascading parent. It follows all row changes of this effect.
    pub alteration: Option<(TableName, Alteration)>,
    /// Whether the table had row events, even ones that concern no key.
    pub has_rows: bool,
    /// Whether a statement such as `OPTIMIZE TABLE` recreated the table with the same rows.
    pub is_recreated: bool,
    /// The number of removals of each key that were left out of the chunks taken so far.
    deferred_removals: HashMap<Key, usize>,
}

impl Effect {
    /// Widens the invalidation to at least `scope`.
    pub(super) fn invalidate(&mut self, scope: InvalidationScope) {
        self.invalidation = self.invalidation.max(scope);
    }

    /// Whether the whole filter is invalidated, so that individual keys no longer matter.
    pub fn invalidates_filter(&self) -> bool {
        matches!(self.invalidation, InvalidationScope::Filter(_))
    }

    /// Invalidates the cache entry of `key`, or the whole cache beyond `MAX_KEYS` keys.
    pub(super) fn invalidate_key(&mut self, key: Key) {
        self.invalidated_keys.push(key);
        if self.invalidated_keys.len() > MAX_KEYS {
            self.invalidated_keys = Vec::new();
            self.invalidate(InvalidationScope::Cache);
        }
    }

    /// Records that the row of `key` changed only in unserved columns.
    pub(super) fn record_unserved_change(&mut self, key: Key) {
        if self.unserved_change_keys.len() < MAX_KEYS {
            self.unserved_change_keys.push(key)
        } else {
            self.invalidate_key(key)
        }
    }

    /// Records `change` for the filter, and invalidates the cache entry of its key.
    pub(super) fn record_change(&mut self, change: Change) {
        self.invalidate_key(change.key().clone());
        if self.invalidation < InvalidationScope::Deletes || change.is_add() {
            self.changes.push(change);
        }
        if self.changes.len() > MAX_KEYS {
            // A skipped delete can't hide a row, so the filter stays usable.
            self.changes.retain(Change::is_add);
            self.invalidate(InvalidationScope::Deletes);
        }
        if self.changes.len() > MAX_KEYS {
            *self = Self {
                invalidation: InvalidationScope::Filter("a very large XA transaction"),
                ..Self::default()
            };
        }
    }

    /// For a rollback, which undid an unknown part of the changes so far. A filter may have keys that no row has,
    /// so the additions stay.
    pub(super) fn discard_removals(&mut self) {
        self.changes.retain(Change::is_add);
        self.deferred_removals.clear();
        self.may_repeat_keys = true;
    }

    /// Takes the changes so far, except removals that no later addition undid. Those are deferred until the
    /// commit: after a failure the transaction is read again, and no removal may be applied twice.
    fn take_chunk(&mut self) -> Self {
        let mut changes = Vec::new();
        for change in std::mem::take(&mut self.changes) {
            match change {
                Change::Remove(key) => *self.deferred_removals.entry(key).or_default() += 1,
                Change::Add(key) => {
                    changes.extend(std::iter::repeat_n(
                        Change::Remove(key.clone()),
                        self.deferred_removals.remove(&key).unwrap_or(0),
                    ));
                    changes.push(Change::Add(key));
                }
            }
        }
        if self.deferred_removals.len() > MAX_KEYS {
            self.deferred_removals = HashMap::new();
            self.invalidate(InvalidationScope::Deletes);
        }
        Self {
            changes,
            invalidated_keys: std::mem::take(&mut self.invalidated_keys),
            unserved_change_keys: std::mem::take(&mut self.unserved_change_keys),
            may_repeat_keys: self.may_repeat_keys,
            has_rows: self.has_rows,
            ..Self::default()
        }
    }

    /// Appends the effect of a `later` transaction or chunk, including its deferred removals.
    fn merge(&mut self, later: Self) {
        for (key, removal_count) in later.deferred_removals {
            self.changes.extend(std::iter::repeat_n(Change::Remove(key), removal_count));
        }
        self.changes.extend(later.changes);
        self.invalidated_keys.extend(later.invalidated_keys);
        self.unserved_change_keys.extend(later.unserved_change_keys);
        self.invalidate(later.invalidation);
        self.may_repeat_keys |= later.may_repeat_keys;
        self.has_rows |= later.has_rows;
        self.is_recreated |= later.is_recreated;
        self.alteration = later.alteration.or(self.alteration.take());
    }

    /// The changes, without those that cancel out. A replica applies a long list of changes in chunks, and must not
    /// drop a key that a later chunk would restore.
    pub fn compute_net_changes(&self) -> Vec<Change> {
        let mut balances = HashMap::<&Key, i64>::with_capacity(self.changes.len());
        for change in &self.changes {
            *balances.entry(change.key()).or_default() += if change.is_add() { 1 } else { -1 };
        }
        let mut net = Vec::new();
        for key in self.changes.iter().map(Change::key) {
            match balances.remove(key) {
                Some(1..) => net.push(Change::Add(key.clone())),
                Some(..0) => net.push(Change::Remove(key.clone())),
                Some(0) | None => {}
            }
        }
        net
    }
}

/// What some transactions did to each resource.
#[derive(Debug, Default)]
pub(super) struct Effects {
    pub by_resource: HashMap<String, Effect>,
}

impl Effects {
    pub(super) fn get_or_insert(&mut self, resource: &str) -> &mut Effect {
        self.by_resource.entry(resource.to_owned()).or_default()
    }

    pub(super) fn merge(&mut self, later: Self) {
        for (resource, later) in later.by_resource {
            self.by_resource.entry(resource).or_default().merge(later);
        }
    }

    /// Takes the effects of an unfinished transaction since its last chunk.
    pub(super) fn take_chunk(&mut self) -> Self {
        let chunks = self.by_resource.iter_mut().map(|(name, effect)| (name.clone(), effect.take_chunk()));
        Self { by_resource: chunks.collect() }
    }

    pub(super) fn count_keys(&self) -> usize {
        let keys = |effect: &Effect| {
            effect.invalidated_keys.len().max(effect.changes.len()) + effect.unserved_change_keys.len()
        };
        self.by_resource.values().map(keys).sum()
    }

    /// Whether later rows may have a different layout.
    pub(super) fn has_schema_change(&self) -> bool {
        self.by_resource.values().any(|effect| effect.invalidates_filter() || effect.alteration.is_some())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add(id: usize) -> Change {
        Change::Add(Key::integer(id as u64))
    }

    fn remove(id: usize) -> Change {
        Change::Remove(Key::integer(id as u64))
    }

    fn build_effect(changes: impl IntoIterator<Item = Change>) -> Effect {
        let mut effect = Effect::default();
        for change in changes {
            effect.record_change(change);
        }
        effect
    }

    #[test]
    fn net_changes_omit_changes_that_cancel_out() {
        let added_then_removed = [add(1), remove(1)];
        let removed_then_added = [remove(2), add(2)];
        let added_again = [add(3), remove(3), add(3)];
        let changes =
            added_then_removed.into_iter().chain(removed_then_added).chain(added_again).chain([remove(4)]);
        assert_eq!(build_effect(changes).compute_net_changes(), [add(3), remove(4)]);
    }

    #[test]
    fn a_chunk_includes_additions_and_defers_removals() {
        let mut open = build_effect([remove(1), remove(2), add(3), add(4)]);
        assert_eq!(open.take_chunk().compute_net_changes(), [add(3), add(4)]);
        open.record_change(add(1));
        open.record_change(remove(3));
        let second = open.take_chunk();
        assert_eq!((second.compute_net_changes(), second.changes), (vec![], vec![remove(1), add(1)]));
        open.record_change(add(3));
        let mut end = Effect::default();
        end.merge(open);
        assert_eq!(end.compute_net_changes(), [remove(2)]);
    }

    #[test]
    fn a_rollback_keeps_additions_and_only_later_removals() {
        let mut open = build_effect([remove(1)]);
        open.take_chunk();
        open.record_change(remove(2));
        open.record_change(add(3));
        open.discard_removals();
        open.record_change(remove(4));
        let mut end = Effect::default();
        end.merge(open);
        assert!(end.may_repeat_keys);
        assert_eq!(
            (end.invalidation, end.compute_net_changes()),
            (InvalidationScope::None, vec![add(3), remove(4)])
        );
    }

    #[test]
    fn too_many_deletes_are_dropped_and_too_many_inserts_invalidate_the_filter() {
        let purge = build_effect((0..=MAX_KEYS).map(remove).chain([add(7)]));
        assert_eq!(
            (purge.invalidation, purge.compute_net_changes()),
            (InvalidationScope::Deletes, vec![add(7)])
        );
        assert!(build_effect((0..=MAX_KEYS).map(add)).invalidates_filter());
    }
}
