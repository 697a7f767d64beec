//! Guards map an application's URL to a key of a table.
//!
//! A guard must never refuse a request that the application would have served. So a URL is checked only if
//! every application parses it identically, and is refused only if all its candidate keys are absent.

mod candidate_keys;
mod guards;
mod outcome;
mod settings;
mod template;
mod url;

pub use self::guards::{GuardMatch, Guards, InvalidGuard};
pub use self::outcome::{Outcome, is_served_status};
pub use self::settings::{CHECK_PATH, Guard, GuardPolicy, NotFound, Settings};
