//! The folding of a whole key, whose columns may each have another collation.

use std::borrow::Cow;
use std::sync::Arc;

use super::column::Folding;
use crate::key::Key;
use crate::reader::{FormatError, Reader, require};

/// As many as a MySQL index can have.
pub const MAX_KEY_COLUMNS: usize = 16;

/// A folding for each column, in order. The default has none, and changes no key.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct KeyFolding(Vec<Arc<Folding>>);

impl KeyFolding {
    pub fn new(columns: Vec<Arc<Folding>>) -> Self {
        if columns.iter().all(|folding| folding.is_identity()) { Self::default() } else { Self(columns) }
    }

    pub fn is_identity(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether only a table lookup can determine which row `key` matches.
    pub fn is_ambiguous(&self, key: &Key) -> bool {
        match self.0.as_slice() {
            [only] => only.is_ambiguous(key),
            _ => self.zip_parts(key).any(|(folding, part)| folding.is_ambiguous(&part)),
        }
    }

    /// Returns the canonical key, which the filter hashes and the row cache is keyed by.
    pub fn canonicalize<'a>(&self, key: &'a Key) -> Cow<'a, Key> {
        match self.0.as_slice() {
            [] => Cow::Borrowed(key),
            [only] => only.canonicalize(key),
            _ => {
                let folded =
                    self.zip_parts(key).map(|(folding, part)| folding.canonicalize(&part).into_owned());
                Cow::Owned(Key::join(folded))
            }
        }
    }

    /// Returns a much smaller folding that agrees with `self` whenever either yields an ASCII canonical key.
    pub(crate) fn reduce_for_ascii(&self) -> Self {
        Self::new(self.0.iter().map(|folding| Arc::new(folding.reduce_for_ascii())).collect())
    }

    fn zip_parts(&self, key: &Key) -> impl Iterator<Item = (&Arc<Folding>, Key)> {
        self.0.iter().zip(key.split_parts(self.0.len()))
    }

    /// Returns the memory usage in bytes.
    pub fn get_footprint(&self) -> u64 {
        self.0.iter().map(|folding| folding.get_footprint()).sum()
    }

    pub fn encode(&self) -> Vec<u8> {
        self.0.iter().flat_map(|folding| folding.encode()).collect()
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self, FormatError> {
        let (mut reader, mut columns) = (Reader(bytes), Vec::new());
        while !reader.0.is_empty() {
            require(columns.len() < MAX_KEY_COLUMNS, "too many foldings")?;
            columns.push(Arc::new(Folding::read(&mut reader)?));
        }
        Ok(Self::new(columns))
    }
}
