//! The snapshot format. `docs/formats.md` has the layout.

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

use crate::filter::{DigestKind, Filter, FilterKind, SmallBloom};
use crate::folding::KeyFolding;
use crate::journal::{Id, Position};
use crate::key::Key;
use crate::reader::{FormatError, Reader, require};

/// Snapshots without a folding are written as version 1, which more readers support.
const PLAIN_VERSION: u16 = 1;
const FOLDING_VERSION: u16 = 2;

/// Stored in the `FilterKind` field of the header. Only the edge receives such a snapshot.
const SMALL_BLOOM: u16 = 4;

const MAGIC: [u8; 8] = *b"NULLGATE";
const HEADER_BYTES: usize = 36;
const CHECKSUM_BYTES: usize = 8;

/// A filter's state at one journal position.
#[derive(Debug)]
pub struct Snapshot {
    pub position: Position,
    /// Contains canonical keys.
    pub filter: Filter,
    pub folding: KeyFolding,
}

/// The metadata needed before downloading a snapshot.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct SnapshotInfo {
    pub position: Position,
    pub bytes: u64,
    /// The memory usage once decoded, in bytes.
    pub footprint: u64,
}

impl SnapshotInfo {
    /// Returns the bytes of memory required to load the snapshot.
    pub fn get_required_memory(&self) -> u64 {
        self.footprint.max(self.bytes)
    }
}

impl Snapshot {
    /// `false` only if no row had a key equal to `key` under the column's collation.
    pub fn may_contain(&self, key: &Key) -> bool {
        self.folding.is_ambiguous(key) || self.filter.contains(&self.folding.canonicalize(key))
    }

    /// Keeps only as much of `folding` as the filter needs.
    pub fn new(position: Position, filter: Filter, folding: &KeyFolding) -> Self {
        let is_ascii_only = filter.get_digest_kind() == Some(DigestKind::AsciiHash);
        Self {
            position,
            filter,
            folding: if is_ascii_only { folding.reduce_for_ascii() } else { folding.clone() },
        }
    }

    /// Returns the memory usage in bytes.
    pub fn get_footprint(&self) -> u64 {
        self.filter.get_footprint() + self.folding.get_footprint()
    }

    /// Returns the format version that [`Self::encode`] writes.
    pub fn get_format_version(&self) -> u16 {
        if self.folding.is_identity() { PLAIN_VERSION } else { FOLDING_VERSION }
    }

    pub fn encode(&self) -> Vec<u8> {
        let Self { position: Position { generation, sequence, entry }, filter, folding } = self;
        let mut bytes = MAGIC.to_vec();
        let version = self.get_format_version();
        bytes.extend(version.to_le_bytes());
        let code = if let Filter::SmallBloom(_) = filter { SMALL_BLOOM } else { filter.get_kind() as u16 };
        bytes.extend(code.to_le_bytes());
        bytes.extend([generation.0, *sequence, entry.0].into_iter().flat_map(u64::to_le_bytes));
        filter.write_dump(&mut bytes);
        if version == FOLDING_VERSION {
            let folding = folding.encode();
            bytes.extend(&folding);
            bytes.extend((folding.len() as u32).to_le_bytes());
        }
        let checksum = xxh3_64(&bytes);
        bytes.reserve_exact(CHECKSUM_BYTES);
        bytes.extend(checksum.to_le_bytes());
        bytes
    }

    /// Takes ownership of `bytes`, so that a Bloom or cuckoo filter can reuse the buffer without a copy.
    pub fn decode(bytes: Vec<u8>) -> Result<Self, FormatError> {
        let mut decoder = Decoder { body: bytes, ..Decoder::default() };
        decoder.hash_received();
        decoder.finish()
    }
}

/// Decodes a snapshot incrementally, so that for a Bloom or cuckoo filter no step's cost grows with its size.
#[derive(Default)]
pub struct Decoder {
    header: Vec<u8>,
    /// The dump received so far, followed by the bytes that are the checksum if the input ends here.
    body: Vec<u8>,
    /// Has consumed `header` and `body[..hashed_bytes]`.
    hasher: Xxh3Default,
    hashed_bytes: usize,
}

impl Decoder {
    /// Decodes into `buffer`, which a Bloom or cuckoo filter then owns.
    pub fn with_buffer(mut buffer: Vec<u8>) -> Self {
        buffer.clear();
        Self { body: buffer, ..Self::default() }
    }

    pub fn get_received_bytes(&self) -> u64 {
        (self.header.len() + self.body.len()) as u64
    }

    pub fn into_buffer(self) -> Vec<u8> {
        self.body
    }

    /// Appends `length` bytes, written by `fill`. Rejects an unsupported format once the header is complete.
    pub fn extend(&mut self, length: usize, fill: impl FnOnce(&mut [u8])) -> Result<(), FormatError> {
        let start = self.body.len();
        self.body.resize(start + length, 0);
        fill(&mut self.body[start..]);
        self.hash_received();
        if self.header.len() == HEADER_BYTES { self.read_version().map(drop) } else { Ok(()) }
    }

    fn hash_received(&mut self) {
        let checksum_start = self.body.len().saturating_sub(CHECKSUM_BYTES);
        self.hasher.update(&self.body[self.hashed_bytes..checksum_start]);
        let header_bytes = checksum_start.min(HEADER_BYTES - self.header.len());
        self.header.extend(self.body.drain(..header_bytes));
        self.hashed_bytes = checksum_start - header_bytes;
    }

    /// Returns the version, and a reader over the rest of the header.
    fn read_version(&self) -> Result<(u16, Reader<'_>), FormatError> {
        let mut header = Reader(&self.header);
        require(header.read_bytes()? == MAGIC, "not a Nullgate snapshot")?;
        match header.read_u16()? {
            version @ (PLAIN_VERSION | FOLDING_VERSION) => Ok((version, header)),
            other => Err(FormatError::Version(other)),
        }
    }

    pub fn finish(mut self) -> Result<Snapshot, FormatError> {
        let (version, mut header) = self.read_version()?;
        if Reader(&self.body[self.hashed_bytes..]).read_u64()? != self.hasher.digest() {
            return Err(FormatError::Checksum);
        }
        let code = header.read_u16()?;
        let position = Position {
            generation: Id(header.read_u64()?),
            sequence: header.read_u64()?,
            entry: Id(header.read_u64()?),
        };
        self.body.truncate(self.hashed_bytes);
        let folding =
            if version == FOLDING_VERSION { take_folding(&mut self.body)? } else { KeyFolding::default() };
        let filter = match FilterKind::ALL.into_iter().find(|kind| *kind as u16 == code) {
            Some(kind) => Filter::from_dump(kind, self.body)?,
            None if code == SMALL_BLOOM => Filter::SmallBloom(SmallBloom::from_dump(self.body)?),
            None => return Err(FormatError::Malformed("unknown kind of filter")),
        };
        Ok(Snapshot { position, filter, folding })
    }
}

/// Removes the trailing folding and its length from `bytes`, which leaves the dump.
fn take_folding(bytes: &mut Vec<u8>) -> Result<KeyFolding, FormatError> {
    let (body, length) = bytes.split_last_chunk().ok_or(FormatError::Truncated)?;
    let start = body.len().checked_sub(u32::from_le_bytes(*length) as usize).ok_or(FormatError::Truncated)?;
    let folding = KeyFolding::decode(&body[start..])?;
    bytes.truncate(start);
    Ok(folding)
}
