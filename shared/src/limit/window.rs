//! One subject's counts over the sliding window.

/// The number of ticks per window. A count expires with its tick, up to a sixteenth of a window early and
/// never late, so a client under its limit is never refused.
pub const TICKS_PER_WINDOW: u64 = 16;

#[derive(Debug, Default)]
pub(super) struct Window {
    newest_tick: u64,
    total: u64,
    /// Ring buffers indexed by tick. `counts` has the cluster-wide counts, as far as they are known.
    counts: [u32; TICKS_PER_WINDOW as usize],
    unreported: [u32; TICKS_PER_WINDOW as usize],
    pub is_queued: bool,
    /// The tick until which the subject is in every exchange.
    pub watched_until: u64,
}

fn get_slot(tick: u64) -> usize {
    (tick % TICKS_PER_WINDOW) as usize
}

impl Window {
    pub fn get_total(&self, tick: u64) -> u64 {
        self.total - self.get_expired_slots(tick).map(|slot| u64::from(self.counts[slot])).sum::<u64>()
    }

    pub fn add(&mut self, amount: u32, tick: u64) {
        self.advance(tick);
        self.add_to_slot(get_slot(self.newest_tick), amount);
    }

    /// Adds each count at its own tick. A future tick, from clock skew, is clamped to `now`.
    pub fn add_by_tick(&mut self, counts: &[(u64, u32)], now: u64) {
        self.advance(now);
        let oldest = *self.get_tick_range().start();
        for &(tick, amount) in counts.iter().filter(|(tick, _)| *tick >= oldest) {
            self.add_to_slot(get_slot(tick.min(self.newest_tick)), amount);
        }
    }

    fn add_to_slot(&mut self, slot: usize, amount: u32) {
        self.unreported[slot] = self.unreported[slot].saturating_add(amount);
        let amount = amount.min(u32::MAX - self.counts[slot]);
        self.counts[slot] += amount;
        self.total += u64::from(amount);
    }

    pub fn subtract(&mut self, amount: u32, tick: u64) {
        if self.get_tick_range().contains(&tick) {
            let amount = amount.min(self.counts[get_slot(tick)]);
            self.counts[get_slot(tick)] -= amount;
            self.total -= u64::from(amount);
        }
    }

    pub fn mark_reported(&mut self, amount: u32, tick: u64) {
        if self.get_tick_range().contains(&tick) {
            self.unreported[get_slot(tick)] = self.unreported[get_slot(tick)].saturating_sub(amount);
        }
    }

    pub fn get_counts(&self) -> Vec<(u64, u32)> {
        self.collect_by_tick(&self.counts)
    }

    pub fn take_unreported(&mut self) -> Vec<(u64, u32)> {
        self.is_queued = false;
        let unreported = std::mem::take(&mut self.unreported);
        self.collect_by_tick(&unreported)
    }

    fn collect_by_tick(&self, ring: &[u32]) -> Vec<(u64, u32)> {
        self.get_tick_range()
            .map(|tick| (tick, ring[get_slot(tick)]))
            .filter(|(_, count)| *count > 0)
            .collect()
    }

    /// Replaces the local counts with the cluster-wide `totals`, unless those are lower because reports were
    /// lost or are in flight. They can't be compared per tick: the origin may count a forwarded request one
    /// tick later than the edge.
    pub fn merge(&mut self, totals: &[(u64, u32)], now: u64) {
        self.advance(now);
        let (ticks, mut counts) = (self.get_tick_range(), self.unreported);
        for &(tick, total) in totals.iter().filter(|(tick, _)| ticks.contains(tick)) {
            counts[get_slot(tick)] = total.saturating_add(self.unreported[get_slot(tick)]);
        }
        let total = counts.iter().copied().map(u64::from).sum();
        if total >= self.total {
            self.counts = counts;
            self.total = total;
        }
    }

    fn get_tick_range(&self) -> std::ops::RangeInclusive<u64> {
        self.newest_tick.saturating_sub(TICKS_PER_WINDOW - 1)..=self.newest_tick
    }

    fn get_expired_slots(&self, tick: u64) -> impl Iterator<Item = usize> + use<> {
        (self.newest_tick + 1..tick + 1).take(TICKS_PER_WINDOW as usize).map(get_slot)
    }

    fn advance(&mut self, tick: u64) {
        for slot in self.get_expired_slots(tick) {
            self.total -= u64::from(std::mem::take(&mut self.counts[slot]));
            self.unreported[slot] = 0;
        }
        self.newest_tick = self.newest_tick.max(tick);
    }
}
