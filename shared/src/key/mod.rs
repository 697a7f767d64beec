//! Keys, and the rules that turn a caller's text into one.

mod column;
mod number;
mod rule;
mod text;

pub(crate) use self::column::is_uuid;
pub use self::column::{ANY_INTEGER, ColumnRule, InvalidKey, KeyKind, MAX_SAFE_INTEGER, Pattern};
pub use self::number::parse_exact_integer;
pub use self::rule::KeyRule;
pub use self::text::Key;
