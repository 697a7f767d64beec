//! CPU-bound work within async code.

/// Runs `work` without delaying the other tasks of this worker thread.
pub fn run_blocking<T>(work: impl FnOnce() -> T) -> T {
    // The paused clock of the unit tests needs the single-threaded runtime, where `block_in_place` panics.
    if cfg!(test) { work() } else { tokio::task::block_in_place(work) }
}
