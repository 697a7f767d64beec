//! The origin's two clocks, in the form that the shared crate takes.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, SystemTime};

use tokio::time::Instant;

/// A smaller difference between the clocks is ignored.
const TOLERANCE: Duration = Duration::from_millis(10);

/// The store's time minus this machine's, in microseconds.
static OFFSET: AtomicI64 = AtomicI64::new(0);

/// Time since the process started, on tokio's clock, which tests can pause.
pub fn get_monotonic_time() -> Duration {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    START.elapsed()
}

/// Time since the Unix epoch on this machine's clock.
pub fn get_system_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// Time since the Unix epoch on the store's clock, for timestamps that several origins compare.
pub fn get_wall_time() -> Duration {
    Duration::from_micros(
        (get_system_time().as_micros() as u64).saturating_add_signed(OFFSET.load(Ordering::Relaxed)),
    )
}

/// Sets [`get_wall_time`] to `store_time`, which was just read in a request that took `round_trip`.
pub fn synchronize_wall_time(store_time: Duration, round_trip: Duration) {
    // The latency of the reply must not move the time.
    if get_wall_time().abs_diff(store_time) > round_trip + TOLERANCE {
        OFFSET.store(store_time.as_micros() as i64 - get_system_time().as_micros() as i64, Ordering::Relaxed);
    }
}
