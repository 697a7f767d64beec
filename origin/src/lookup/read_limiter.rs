//! The limit on concurrent table reads, and each table's share of it.

use std::collections::HashMap;
use std::time::Duration;

use nullgate_shared::problem::Problem;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::timeout;

/// How long a read may queue. Past this, a quick 503 serves the client better.
const QUEUE_TIMEOUT: Duration = Duration::from_millis(250);
/// A table may use this many times the number of free slots. A locked table thus stops at three quarters of the
/// slots, and a second at three quarters of the rest.
const MAX_USED_PER_FREE_SLOT: usize = 3;

pub(super) struct ReadLimiter {
    all: SlotPool,
    /// Half as many as `all`, so that a flood of unfiltered keys leaves capacity for keys that are in the filter.
    unfiltered: SlotPool,
}

pub(super) type Permit<'a> = (Option<Slot<'a>>, Slot<'a>);

impl ReadLimiter {
    /// `is_shared` says whether there is more than one table.
    pub fn new(max_reads: usize, is_shared: bool) -> Self {
        Self { all: SlotPool::new(max_reads, is_shared), unfiltered: SlotPool::new(max_reads / 2, is_shared) }
    }

    /// Waits up to [`QUEUE_TIMEOUT`] for a slot to read `table`. Unless `is_in_filter`, it needs an unfiltered slot
    /// too.
    pub async fn acquire_permit<'a>(
        &'a self,
        table: &'a str,
        is_in_filter: bool,
    ) -> Result<Permit<'a>, Problem> {
        let permit = async {
            let unfiltered_slot =
                if is_in_filter { None } else { Some(self.unfiltered.acquire_slot(table).await) };
            (unfiltered_slot, self.all.acquire_slot(table).await)
        };
        timeout(QUEUE_TIMEOUT, permit)
            .await
            .map_err(|_| Problem::overloaded("the database is at its limit of concurrent reads"))
    }
}

struct SlotPool {
    is_shared: bool,
    usage: Mutex<SlotUsage>,
    released: Notify,
}

struct SlotUsage {
    free_count: usize,
    by_table: HashMap<String, usize>,
}

pub(super) struct Slot<'a> {
    slots: &'a SlotPool,
    table: &'a str,
}

impl SlotPool {
    fn new(count: usize, is_shared: bool) -> Self {
        let usage = Mutex::new(SlotUsage { free_count: count, by_table: HashMap::new() });
        Self { is_shared, usage, released: Notify::new() }
    }

    async fn acquire_slot<'a>(&'a self, table: &'a str) -> Slot<'a> {
        loop {
            // Created before the attempt, so that a release between the attempt and the wait is not missed.
            let released = self.released.notified();
            if let Some(slot) = self.try_acquire_slot(table) {
                return slot;
            }
            released.await;
        }
    }

    /// `None` if no slot is free, or if `table` already uses its share.
    fn try_acquire_slot<'a>(&'a self, table: &'a str) -> Option<Slot<'a>> {
        let SlotUsage { free_count, by_table } = &mut *self.usage.lock();
        let used_count = by_table.entry(table.to_owned()).or_default();
        let is_within_share =
            *used_count == 0 || (*free_count > 1 && *used_count < MAX_USED_PER_FREE_SLOT * *free_count);
        if *free_count == 0 || (self.is_shared && !is_within_share) {
            return None;
        }
        *free_count -= 1;
        *used_count += 1;
        Some(Slot { slots: self, table })
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        let mut usage = self.slots.usage.lock();
        usage.free_count += 1;
        if let Some(used_count) = usage.by_table.get_mut(self.table) {
            *used_count -= 1;
        }
        drop(usage);
        self.slots.released.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn acquire_all_slots<'a>(slots: &'a SlotPool, table: &'a str) -> Vec<Slot<'a>> {
        std::iter::from_fn(|| slots.try_acquire_slot(table)).collect()
    }

    #[test]
    fn two_blocked_tables_leave_a_slot_for_a_third() {
        let slots = SlotPool::new(16, true);
        let acquired = ["a", "b", "c"].map(|table| acquire_all_slots(&slots, table));
        assert_eq!(acquired.each_ref().map(Vec::len), [12, 3, 1]);
        drop(acquired);
        assert_eq!(acquire_all_slots(&slots, "c").len(), 12);
        assert_eq!(acquire_all_slots(&SlotPool::new(2, true), "a").len(), 1);
        assert_eq!(acquire_all_slots(&SlotPool::new(16, false), "only").len(), 16);
    }
}
