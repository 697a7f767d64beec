//! The identifier of an XA transaction.

/// Formatted as in the binlog's statements, in lower case.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Xid(String);

impl Xid {
    /// `data` is the global transaction id, of `global_length` bytes, followed by the branch qualifier.
    pub fn new(format: i64, global_length: usize, data: &[u8]) -> Option<Self> {
        let (global, branch) = data.split_at_checked(global_length)?;
        Some(Self(format!("x'{}',x'{}',{format}", hex::encode(global), hex::encode(branch))))
    }

    pub fn from_logged_text(text: &str) -> Self {
        Self(text.to_ascii_lowercase())
    }
}
