//! Bounds-checked reading of the binary formats.

/// Why stored bytes can't be used.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum FormatError {
    #[error("the data is truncated")]
    Truncated,
    #[error("the checksum does not match")]
    Checksum,
    #[error("format version {0} is not supported by this build")]
    Version(u16),
    #[error("malformed data: {0}")]
    Malformed(&'static str),
}

pub(crate) fn require(condition: bool, error_message: &'static str) -> Result<(), FormatError> {
    condition.ok_or(FormatError::Malformed(error_message))
}

/// Reads little-endian numbers off the front of a slice.
pub(crate) struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn read_bytes<const N: usize>(&mut self) -> Result<[u8; N], FormatError> {
        let (head, rest) = self.0.split_first_chunk().ok_or(FormatError::Truncated)?;
        self.0 = rest;
        Ok(*head)
    }

    /// Reads a UTF-8 string prefixed by its length as a `u16`.
    pub fn read_string(&mut self) -> Result<&'a str, FormatError> {
        let length = self.read_u16()?.into();
        let bytes = self.0.split_off(..length).ok_or(FormatError::Truncated)?;
        str::from_utf8(bytes).map_err(|_| FormatError::Malformed("a string is not valid UTF-8"))
    }

    pub fn read_u16(&mut self) -> Result<u16, FormatError> {
        self.read_bytes().map(u16::from_le_bytes)
    }

    pub fn read_u32(&mut self) -> Result<u32, FormatError> {
        self.read_bytes().map(u32::from_le_bytes)
    }

    pub fn read_u64(&mut self) -> Result<u64, FormatError> {
        self.read_bytes().map(u64::from_le_bytes)
    }
}
