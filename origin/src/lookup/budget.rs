//! The limit on the bytes of rows and responses that an origin has in memory at once.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use nullgate_shared::problem::Problem;

/// Smaller rows aren't counted. The limits on connections and on a batch bound those.
const MIN_COUNTED_BYTES: usize = 1 << 10;
/// A larger reservation must leave an eighth of the budget free, so that small rows are served during a burst of
/// large ones.
pub(super) const LARGE_BYTES: usize = 16 << 10;

pub(super) struct ByteBudget {
    limit: usize,
    used: Arc<AtomicUsize>,
}

/// Bytes of the budget, which return to it when this is dropped.
#[derive(Default)]
pub struct Reservation(Option<(Arc<AtomicUsize>, usize)>);

struct ReservedBytes {
    bytes: Bytes,
    _reservation: Reservation,
}

pub(super) fn build_exhausted_problem() -> Problem {
    Problem::overloaded("the rows that are being served have reached `max_bytes_in_flight`")
}

impl ByteBudget {
    /// The outstanding reservations of `previous` count against `limit` too.
    pub fn new(limit: usize, previous: Option<&Self>) -> Self {
        Self { limit, used: previous.map_or_default(|previous| previous.used.clone()) }
    }

    /// Fails at once with a 503 if `bytes` doesn't fit. Sizes below `MIN_COUNTED_BYTES` always succeed.
    pub fn reserve(&self, bytes: usize) -> Result<Reservation, Problem> {
        if bytes < MIN_COUNTED_BYTES {
            return Ok(Reservation(None));
        }
        let limit = if bytes > LARGE_BYTES { self.limit - self.limit / 8 } else { self.limit };
        let add_within_limit = |used| Some(used + bytes).filter(|sum| *sum <= limit);
        self.used
            .try_update(Ordering::Relaxed, Ordering::Relaxed, add_within_limit)
            .map_err(|_| build_exhausted_problem())?;
        Ok(Reservation(Some((self.used.clone(), bytes))))
    }

    /// Returns `row` with a reservation of its size, which lasts until its last slice is dropped.
    pub fn track_row(&self, row: Bytes) -> Result<Bytes, Problem> {
        Ok(self.reserve(row.len())?.attach(row))
    }
}

impl Reservation {
    /// Keeps the reservation until the last slice of `bytes` is dropped.
    pub fn attach(self, bytes: Bytes) -> Bytes {
        if self.0.is_some() { Bytes::from_owner(ReservedBytes { bytes, _reservation: self }) } else { bytes }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if let Some((used, bytes)) = &self.0 {
            used.fetch_sub(*bytes, Ordering::Relaxed);
        }
    }
}

impl AsRef<[u8]> for ReservedBytes {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_rows_leave_capacity_for_small_ones_and_count_until_their_last_slice_is_dropped() {
        let budget = ByteBudget::new(800_000, None);
        let last_byte = budget.track_row(vec![0; 700_000].into()).unwrap().slice(699_999..);
        assert!(budget.reserve(LARGE_BYTES + 1).is_err());
        assert!(budget.reserve(LARGE_BYTES).is_ok());
        drop(last_byte);
        assert!(budget.reserve(700_000).is_ok());
    }
}
