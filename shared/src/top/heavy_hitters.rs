//! The heavy hitters of a stream, in bounded memory (the Misra-Gries algorithm).

use std::cmp::Reverse;
use std::collections::HashMap;
use std::hash::Hash;

use foldhash::fast::FixedState;

/// An item with more than `2 / CAPACITY` of the total weight is never evicted permanently.
const CAPACITY: usize = 256;

pub trait Counts: Copy + Default {
    fn get_weight(&self) -> u64;
    fn add(&mut self, other: Self);
}

impl Counts for u64 {
    fn get_weight(&self) -> u64 {
        *self
    }

    fn add(&mut self, other: Self) {
        *self = self.saturating_add(other);
    }
}

#[derive(Default)]
struct Entry<C> {
    /// Counted since the item was last inserted, so never an overestimate.
    counts: C,
    /// The sum of the decrements that evictions have applied to the item's weight.
    decrement: u64,
}

impl<C: Counts> Entry<C> {
    fn get_residual_weight(&self) -> u64 {
        self.counts.get_weight() - self.decrement
    }
}

pub struct HeavyHitters<T, C>(HashMap<T, Entry<C>, FixedState>);

impl<T: Hash + Ord, C: Counts> HeavyHitters<T, C> {
    pub fn new(seed: u64) -> Self {
        Self(HashMap::with_hasher(FixedState::with_seed(seed)))
    }

    pub fn add(&mut self, item: T, counts: C) {
        self.0.entry(item).or_default().counts.add(counts);
        if self.0.len() >= CAPACITY {
            self.evict_lightest();
        }
    }

    /// Subtracts the median residual weight from every item, which evicts at least half of them.
    fn evict_lightest(&mut self) {
        let mut residuals: Vec<_> = self.0.values().map(Entry::get_residual_weight).collect();
        let (_, &mut median, _) = residuals.select_nth_unstable(CAPACITY / 2);
        self.0.retain(|_, entry| entry.get_residual_weight() > median);
        for entry in self.0.values_mut() {
            entry.decrement += median;
        }
    }

    /// Returns up to `max_count` items in descending order of weight, and clears all counts.
    pub fn take(&mut self, max_count: usize) -> Vec<(T, C)> {
        let mut items: Vec<_> = self.0.drain().map(|(item, entry)| (item, entry.counts)).collect();
        items.sort_unstable_by(|(a, a_counts), (b, b_counts)| {
            (Reverse(a_counts.get_weight()), a).cmp(&(Reverse(b_counts.get_weight()), b))
        });
        items.truncate(max_count);
        items
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn few_items_are_counted_exactly() {
        let mut hitters = HeavyHitters::new(1);
        for item in ["b", "a", "c", "b", "a", "b"] {
            hitters.add(item, 1);
        }
        assert_eq!(hitters.take(2), [("b", 3), ("a", 2)]);
        assert_eq!(hitters.take(2), []);
    }

    #[test]
    fn item_with_one_percent_of_a_million_is_found_whenever_it_first_appears() {
        let mut hitters = HeavyHitters::new(1);
        for item in 2..1_000_000 {
            hitters.add(item, 1);
            if item % 100 == 0 {
                hitters.add(item / 500_000, 1);
            }
            assert!(hitters.0.len() < CAPACITY);
        }
        let top = hitters.take(3);
        assert!(top[..2].iter().all(|(item, count)| *item < 2 && (4_900..=5_000).contains(count)), "{top:?}");
        assert_eq!(top[2].1, 1);
    }
}
