//! Folding maps all strings that a collation treats as equal to one canonical key.
//!
//! A [`CollationProbe`] derives the folding from MySQL, and each snapshot includes it.

mod column;
mod contractions;
mod key;
mod probe;

pub use self::column::Folding;
pub use self::key::{KeyFolding, MAX_KEY_COLUMNS};
pub use self::probe::{CollationProbe, ProbeResult};
