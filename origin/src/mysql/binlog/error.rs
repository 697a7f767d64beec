//! Why the binlog could not be followed any further.

use crate::mysql::wire::WireError;

#[derive(Debug, thiserror::Error)]
pub enum BinlogError {
    /// The changes since the checkpoint can't be determined from the binlog, and a retry would fail too.
    #[error("the binlog can't be followed: {0}")]
    Lost(String),
    /// A new connection can resume from the checkpoint.
    #[error("{0:#}")]
    Interrupted(anyhow::Error),
}

impl From<WireError> for BinlogError {
    fn from(error: WireError) -> Self {
        if error.is_permanent() { Self::Lost(error.to_string()) } else { Self::Interrupted(error.into()) }
    }
}

impl From<anyhow::Error> for BinlogError {
    fn from(error: anyhow::Error) -> Self {
        Self::Interrupted(error)
    }
}
