//! Counting clients and missed keys on each thread, so that no request waits for another.

use nullgate_shared::top::{TopLists, TopTracker};
use parking_lot::{Mutex, MutexGuard};
use thread_local::ThreadLocal;

use crate::base::id;

/// How many clients, and how many keys, of one second are retained.
const MAX_ENTRIES: usize = 64;

#[derive(Default)]
pub struct TopCounter(ThreadLocal<Mutex<TopTracker>>);

impl TopCounter {
    pub fn lock_thread_tracker(&self) -> MutexGuard<'_, TopTracker> {
        self.0.get_or(|| Mutex::new(TopTracker::new(id::generate_random().0))).lock()
    }

    /// What all threads have counted since the last call.
    pub(super) fn take_lists(&self) -> TopLists {
        let mut merged = TopTracker::new(id::generate_random().0);
        for top in self.0.iter() {
            let lists = top.lock().take(usize::MAX);
            merged.merge(&lists);
        }
        merged.take(MAX_ENTRIES)
    }
}
