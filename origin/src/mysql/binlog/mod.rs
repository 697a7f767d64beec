//! Following the binlog, and reducing each transaction to its effect on the resources.

mod alter;
mod assembler;
mod connect;
mod cursor;
mod effect;
mod error;
mod event;
mod follower;
mod history;
mod mariadb;
mod mark;
mod parser;
mod payload;
mod query;
mod reader;
mod row_image;
mod rows;
mod statement;
mod table_map;
mod visibility;
mod watch;
mod write;

pub(super) use self::connect::check_access;
pub use self::effect::{Effect, InvalidationScope};
pub use self::error::BinlogError;
pub(super) use self::follower::Follower;
pub(super) use self::history::check_history;
pub use self::mark::BinlogMark;
pub(super) use self::visibility::sessions::{has_process_grant, is_idle};
pub(super) use self::visibility::{Commits, Visibility};
pub use self::watch::{Watch, WatchChange, WatchedTable};
