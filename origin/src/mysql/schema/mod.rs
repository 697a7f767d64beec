//! Tables, columns and keys, as `information_schema` describes them.

pub mod cascade;
pub mod collation;
pub mod column;
mod column_grants;
pub mod explorer;
mod foreign_key;
pub mod index;
pub mod key_column;
pub mod key_scope;
pub mod layout;
mod listing;
pub mod name;
pub mod programs;
pub(super) mod stats;
pub mod table;
pub mod table_key;
pub mod value;
