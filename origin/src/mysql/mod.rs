//! All access to MySQL or MariaDB. Other layers use a server through [`Source`]; none of them runs SQL,
//! handles GTIDs, or distinguishes the two products.

pub mod binlog;
#[cfg(test)]
pub mod fake;
pub mod schema;
pub mod sql;

mod checks;
mod connection;
mod endpoint;
mod errors;
mod grants;
mod gtid;
mod identifier;
mod identity;
mod lexer;
mod origin_lock;
mod point;
mod pool;
mod position;
mod primary;
mod release;
mod server;
mod source;
mod stream;
mod wire;
mod xid;

pub use self::checks::preflight::Preflight as ServerPreflight;
use self::endpoint::Endpoint;
pub use self::errors::{is_refusal, is_timeout};
pub use self::origin_lock::OriginLock;
use self::pool::Pool;
pub use self::position::BinlogPosition;
pub use self::schema::explorer::SchemaExplorer;
pub use self::server::MysqlServer;
pub use self::source::{ChangeStream, Effects, Resumption, Source, Workload};
