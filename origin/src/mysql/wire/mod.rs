//! The part of MySQL's client protocol that following the binlog needs. The drivers buffer each message whole,
//! and one binlog event can be a gigabyte long.

mod error;
mod handshake;
mod packets;

pub use self::error::WireError;
pub use self::handshake::connect;
pub use self::packets::PacketStream;
