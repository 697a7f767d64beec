//! The ways in which reading from MySQL fails.

const ER_SOURCE_FATAL_ERROR_READING_BINLOG: u16 = 1236;
/// `#` and a five-character SQL state, which precede the message after the handshake.
const SQL_STATE_BYTES: usize = 6;

#[derive(Debug, thiserror::Error)]
pub enum WireError {
    #[error("the connection to MySQL failed: {0}")]
    Io(#[from] std::io::Error),
    #[error("MySQL error {code}: {message}")]
    Server { code: u16, message: String },
    #[error("MySQL sent malformed data: {0}")]
    Malformed(String),
}

impl WireError {
    /// Parses a `message` that starts with the error marker. Any other is malformed.
    pub fn from_message(message: &[u8]) -> Self {
        let [0xff, low, high, text @ ..] = message else {
            return Self::Malformed(format!("an unexpected message of {} bytes", message.len()));
        };
        let text = text.get(SQL_STATE_BYTES..).filter(|_| text[0] == b'#').unwrap_or(text);
        Self::Server {
            code: u16::from_le_bytes([*low, *high]),
            message: String::from_utf8_lossy(text).into(),
        }
    }

    pub fn from_parse_error(error: impl ToString) -> Self {
        Self::Malformed(error.to_string())
    }

    /// Whether the binlog's content is the cause, so that the error would recur on a new connection.
    pub fn is_permanent(&self) -> bool {
        matches!(self, Self::Malformed(_) | Self::Server { code: ER_SOURCE_FATAL_ERROR_READING_BINLOG, .. })
    }
}
