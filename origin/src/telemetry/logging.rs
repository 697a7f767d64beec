//! Log output, and the throttle for repeated warnings.

use std::io::IsTerminal;
use std::time::Duration;

use parking_lot::Mutex;
use tracing_subscriber::EnvFilter;

use crate::base::clock;
use crate::config::LogFormat;

const THROTTLE_INTERVAL: Duration = Duration::from_secs(5);

/// Logs to standard error, at `default_level` unless `NULLGATE_LOG` says otherwise.
pub fn init(format: LogFormat, default_level: &str) {
    let filter = EnvFilter::try_from_env("NULLGATE_LOG")
        .unwrap_or_else(|_| format!("nullgate={default_level}").into());
    let logger = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr);
    match format {
        LogFormat::Text => logger.with_ansi(std::io::stderr().is_terminal()).init(),
        LogFormat::Json => logger.json().flatten_event(true).init(),
    }
}

/// Formats the chain of causes of `error`, omitting those that a driver has already put in its own message.
pub fn describe_error(error: &anyhow::Error) -> String {
    let causes = error.chain().map(ToString::to_string);
    causes
        .reduce(|text, cause| if text.contains(&cause) { text } else { format!("{text}: {cause}") })
        .unwrap_or_default()
}

pub struct Throttle {
    /// When the next line may be written, and how many have been suppressed.
    state: Mutex<(Duration, u64)>,
}

impl Throttle {
    pub const fn new() -> Self {
        Self { state: Mutex::new((Duration::ZERO, 0)) }
    }

    /// If a line may be written now, returns the number suppressed since the last one.
    pub fn try_acquire(&self) -> Option<u64> {
        let now = clock::get_monotonic_time();
        let (next_allowed_at, suppressed_count) = &mut *self.state.lock();
        if now < *next_allowed_at {
            *suppressed_count += 1;
            return None;
        }
        *next_allowed_at = now + THROTTLE_INTERVAL;
        Some(std::mem::take(suppressed_count))
    }
}

/// Logs a warning that traffic or a retry loop can repeat. Each call site logs once per `THROTTLE_INTERVAL`.
macro_rules! warn_throttled {
    ($($fields:tt)*) => {{
        static THROTTLE: $crate::telemetry::logging::Throttle = $crate::telemetry::logging::Throttle::new();
        if let Some(suppressed_count) = THROTTLE.try_acquire() {
            tracing::warn!(held_back = suppressed_count, $($fields)*);
        }
    }};
}
pub(crate) use warn_throttled;
