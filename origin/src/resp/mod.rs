//! The Redis-protocol listener. A connection parses the commands that have arrived, plans them into one pipeline,
//! and executes that on the same lookup as HTTP. `docs/redis-protocol.md` lists the commands.

mod command;
mod connection;
mod handshake;
mod key_group;
mod keyspace;
mod output;
mod parser;
mod pipeline;
mod reply;
mod server;
mod session;
mod transaction;

pub use self::server::{RespRoutes, RespServer};
